"""The workers of CPU mode, without and with the policy."""

import os
from typing import Any, ClassVar

import torch
from vllm.utils.torch_utils import startup_omp_num_threads
from vllm.v1.worker import cpu_worker
from vllm.v1.worker.cpu.model_runner import CPUModelRunner

from vllm_sink.compat import index
from vllm_sink.compat.install import install

# First, because it replaces parts of torch that the GPU model runner binds on import.
from vllm_sink.compat.patch import Patch
from vllm_sink.cpu.attention import SinkTorchPagedBackend, TorchPagedImpl
from vllm_sink.cpu.host_copies import register_host_runtime
from vllm_sink.cpu.latent_attention import TorchLatentBackend, TorchLatentImpl
from vllm_sink.worker.model_runner import SinkModelRunner
from vllm_sink.worker.overriding import overriding
from vllm_sink.worker.worker import SinkWorker


class TorchCpuWorker(cpu_worker.CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        install(index.CPU_WORKER)
        register_host_runtime()
        super().__init__(*args, **kwargs)
        if "OMP_NUM_THREADS" not in os.environ:
            # PyTorch would count the host's cores, whatever the container's quota and the other workers.
            parallel = self.parallel_config
            share = startup_omp_num_threads(
                parallel.local_world_size * max(1, parallel.data_parallel_size_local)
            )
            torch.set_num_threads(min(share, torch.get_num_threads()))


class SinkCpuModelRunner(SinkModelRunner, CPUModelRunner):
    pass


class SinkCpuWorker(SinkWorker, TorchCpuWorker):
    sink_backends: ClassVar[dict[type, type]] = {
        **SinkWorker.sink_backends,
        TorchPagedImpl: SinkTorchPagedBackend,
        TorchLatentImpl: TorchLatentBackend,
    }

    def init_device(self) -> None:
        with overriding(cpu_worker, "CPUModelRunner", SinkCpuModelRunner):
            super().init_device()


PATCH = Patch(
    reason="vLLM's CPU worker builds its runner from a fixed class.",
    retire_when="It calls _make_model_runner.",
    is_required=True,
    changes=("vllm.v1.worker.cpu_worker:CPUModelRunner",),
)
