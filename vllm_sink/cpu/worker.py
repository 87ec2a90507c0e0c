"""The workers of CPU mode, without and with the policy."""

from typing import Any

import numpy as np
import torch

# First, because it replaces parts of torch that the GPU model runner binds on import.
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_sink.cpu import delta_net, experts, operators
from vllm_sink.cpu.attention import SinkTorchPagedImpl
from vllm_sink.engine.worker import SinkWorker


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for stand_ins in (operators, experts, delta_net):
            stand_ins.install()
        super().__init__(*args, **kwargs)

    def init_device(self) -> None:
        super().init_device()
        # As wide as the stream limit. NumPy's zeros take memory only where they are written.
        token_ids = self.model_runner.req_states.all_token_ids.gpu
        token_ids.set_(torch.from_numpy(np.zeros(token_ids.shape, np.int32)))


class SinkCpuWorker(SinkWorker, TorchCpuWorker):
    sink_impl_cls = SinkTorchPagedImpl
