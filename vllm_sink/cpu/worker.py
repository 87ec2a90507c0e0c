"""The workers of CPU mode, without and with the policy."""

from typing import Any

# First, because it replaces parts of torch that the GPU model runner binds on import.
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_sink.cpu import delta_net, experts, lazy_buffers, operators
from vllm_sink.cpu.attention import SinkTorchPagedImpl
from vllm_sink.worker.worker import SinkWorker


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for stand_ins in (operators, experts, delta_net, lazy_buffers):
            stand_ins.install()
        super().__init__(*args, **kwargs)


class SinkCpuWorker(SinkWorker, TorchCpuWorker):
    sink_impl_cls = SinkTorchPagedImpl
