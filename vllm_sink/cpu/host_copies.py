"""KV offloading in CPU mode. Both pools are in host memory, so each copy is done at once."""

import ctypes
import functools
import time
from typing import Any

import numpy as np
from vllm.platforms.interface import PlatformEnum
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory


class ImmediateStream(CopyStream):
    _seconds = 0.0

    def submit(self, batch: CopyBatch, num_ops: int) -> None:
        start = time.perf_counter()
        columns = (column[:num_ops].tolist() for column in (batch.dst_ptrs, batch.src_ptrs, batch.sizes))
        for target, source, size in zip(*columns, strict=True):
            ctypes.memmove(target, source, size)
        self._seconds = time.perf_counter() - start

    def done(self) -> bool:
        return True

    def elapsed_seconds(self) -> float:
        return self._seconds

    def synchronize(self, *_: Any) -> None:
        """Nothing is ever under way."""

    wait_for_compute = make_compute_wait = wait_for = abort = synchronize


class ImmediateEngine(CopyEngine):
    def __init__(self, device_to_cpu: bool) -> None:
        self.device_to_cpu = device_to_cpu

    def new_stream(self) -> CopyStream:
        return ImmediateStream()

    def new_batch(self, num_ops: int) -> CopyBatch:
        return CopyBatch(*np.empty((2, num_ops), np.uint64), np.empty(num_ops, np.int64))


class HostRuntime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(self, *, device_to_cpu: bool, **_: Any) -> CopyEngine:
        return ImmediateEngine(device_to_cpu)


@functools.cache
def register_host_runtime() -> None:
    DeviceRuntimeFactory.register(PlatformEnum.CPU, __name__, HostRuntime.__name__)
