"""The GPUs that the null device can pose as, by NVIDIA's published figures."""

from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    """90 stands for compute capability 9.0."""
    multiprocessors: int
    shared_kib: int
    """The most shared memory that a thread block may use."""
    memory_gib: int

    @property
    def environment(self):
        """What driver/gpu.cpp reads."""
        return {f"NULL_GPU_{field.upper()}": str(value) for field, value in asdict(self).items()}


GPUS = {
    "t4": Gpu("Tesla T4", 75, 40, 64, 15),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 80, 108, 163, 79),
    "l4": Gpu("NVIDIA L4", 89, 58, 99, 22),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 90, 132, 227, 79),
    "b200": Gpu("NVIDIA B200", 100, 148, 227, 178),
}
