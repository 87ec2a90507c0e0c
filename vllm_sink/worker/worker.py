"""The worker that converts its model after loading it.

The engine names this module in `worker_cls`, so a node without the package fails instead of serving stock
attention over recycled blocks.
"""

from typing import Any, ClassVar

from vllm.config import set_current_vllm_config
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu_worker import Worker

from vllm_sink.policy import SinkPolicy
from vllm_sink.startup.compatibility import check_versions, explaining_backend_refusals
from vllm_sink.worker.block_tables import Pins
from vllm_sink.worker.convert import convert_model
from vllm_sink.worker.flash_attention import SinkFlashAttentionImpl
from vllm_sink.worker.model_runner import SinkModelRunner
from vllm_sink.worker.ngram import BoundedNgramSpeculator
from vllm_sink.worker.rope import building_with_fixed_rope


class SinkWorker(Worker):
    sink_impl_cls: ClassVar[type] = SinkFlashAttentionImpl

    def load_model(self, **kwargs: Any) -> None:
        config = self.vllm_config
        check_versions(config)
        policy = SinkPolicy.of(config)
        assert policy is not None
        with building_with_fixed_rope(), explaining_backend_refusals():
            super().load_model(**kwargs)

        runner = self.model_runner
        # The worker builds its runner from a fixed class; the CPU's adds one method to the GPU's.
        runner.__class__ = type("SinkModelRunner", (SinkModelRunner, type(runner)), {})
        runner.sink_policy = policy
        if type(runner.speculator) is NgramGPUSpeculator:
            runner.speculator.__class__ = BoundedNgramSpeculator
        with set_current_vllm_config(config):
            runner.pins = Pins(runner.max_num_reqs, runner.max_num_tokens, self.device)
            conversion = (config, policy, runner.pins.by_row, self.sink_impl_cls)
            convert_model(runner.get_model(), config.model_config, *conversion)
            if (draft := runner.get_draft_model()) is not None:
                with runner.draft_context():
                    convert_model(draft, config.speculative_config.draft_model_config, *conversion)
