"""Builds driver/ into one library that goes by the names of NVIDIA's driver and of NVML."""

import hashlib
import re
import subprocess
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

SOURCES = Path(__file__).parent / "driver"
PACKAGES = Path(sysconfig.get_path("purelib"))
# PyTorch's dependencies bring CUDA's headers and its runtime.
CUDA = PACKAGES / "nvidia/cu13"
NAME = "libcuda.so.1"
OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")


def build(cache):
    """The library's path. It is built once for each version of its sources."""
    sources = b"".join(path.read_bytes() for path in [*sorted(SOURCES.iterdir()), Path(__file__)])
    folder = cache / f"driver-{hashlib.sha256(sources + version('torch').encode()).hexdigest()[:12]}"
    if not (folder / NAME).exists():
        cache.mkdir(parents=True, exist_ok=True)
        # Built aside, because another test process may be doing the same.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _build_in(Path(scratch))
            folder.mkdir(exist_ok=True)
            for name in (*OTHER_NAMES, NAME):
                Path(scratch, name).replace(folder / name)
    return folder / NAME


def _build_in(folder):
    _run("g++", "-c", "-fPIC", "-std=c++20", f"-I{CUDA}/include", *SOURCES.glob("*.cpp"), cwd=folder)
    written = _symbols("--defined-only", *folder.glob("*.o"))
    idle = [f"int {name}() {{ return 0; }}" for name in sorted(_entry_points() - written)]
    (folder / "idle.c").write_text("\n".join(idle))
    _run("gcc", "-c", "-fPIC", "idle.c", cwd=folder)
    # -Bsymbolic keeps the library's calls to itself from reaching NVIDIA's runtime.
    _run("g++", "-shared", f"-Wl,-Bsymbolic,-soname,{NAME}", "-o", NAME, *folder.glob("*.o"), cwd=folder)
    for name in OTHER_NAMES:
        (folder / name).symlink_to(NAME)


def _entry_points():
    """Every function of the four libraries that PyTorch or vLLM may call."""
    runtime = _symbols("--dynamic", "--defined-only", CUDA / "lib/libcudart.so.13")
    used_by_torch = _symbols("--dynamic", "--undefined-only", PACKAGES / "torch/lib/libtorch_cuda.so")
    driver_header = _run("gcc", "-E", CUDA / "include/cuda.h")
    nvml_bindings = (PACKAGES / "vllm/third_party/pynvml.py").read_text()
    torch_allocator = (PACKAGES / "torch/lib/libc10_cuda.so").read_text("latin-1")
    return {
        *(name for name in runtime if name.lstrip("_").startswith("cuda")),
        *(name for name in used_by_torch if name.startswith("cublas")),
        *re.findall(r"\b(cu[A-Z]\w*)\s*\(", driver_header),
        *re.findall(r'"(nvml[A-Z]\w*)"', nvml_bindings),
        *re.findall(r"\0(nvml[A-Z]\w*)(?=\0)", torch_allocator),
        "nvmlInit",
    }


def _symbols(*arguments):
    return {line.partition("@")[0] for line in _run("nm", "--just-symbols", *arguments).split()}


def _run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout
