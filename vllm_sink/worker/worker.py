"""The worker that converts its model after loading it.

The engine names this module in `worker_cls`, so a node without the package fails instead of serving stock
attention over recycled blocks.
"""

from typing import Any, ClassVar

from vllm.config import set_current_vllm_config
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl
from vllm.v1.attention.backends.flash_attn_diffkv import FlashAttentionDiffKVImpl
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl
from vllm.v1.attention.backends.triton_attn_diffkv import TritonAttentionDiffKVImpl
from vllm.v1.worker.gpu_worker import Worker

from vllm_sink.kernels.sink_layer import Scratch
from vllm_sink.startup.compatibility import check_versions
from vllm_sink.worker.attention.choice import choosing_backends
from vllm_sink.worker.attention.flash import SinkFlashAttentionBackend, SinkFlashDiffKVBackend
from vllm_sink.worker.attention.pinning import Workspace
from vllm_sink.worker.attention.triton import SinkTritonBackend, SinkTritonDiffKVBackend
from vllm_sink.worker.convert import Conversion, convert_model
from vllm_sink.worker.media_positions import building_with
from vllm_sink.worker.model_runner import SinkModelRunner
from vllm_sink.worker.pinned_memory import pinning_exact_sizes
from vllm_sink.worker.rope import building_with_fixed_rope


class SinkWorker(Worker):
    sink_backends: ClassVar[dict[type, type]] = {
        FlashAttentionImpl: SinkFlashAttentionBackend,
        TritonAttentionImpl: SinkTritonBackend,
        FlashAttentionDiffKVImpl: SinkFlashDiffKVBackend,
        TritonAttentionDiffKVImpl: SinkTritonDiffKVBackend,
    }

    def _make_model_runner(self) -> SinkModelRunner:
        with pinning_exact_sizes():
            return SinkModelRunner(self.vllm_config, self.device)

    def load_model(self, **kwargs: Any) -> None:
        config, runner = self.vllm_config, self.model_runner
        check_versions(config)
        positions = runner.media_positions
        with (
            building_with_fixed_rope(),
            building_with(positions),
            choosing_backends(config),
            pinning_exact_sizes(),
        ):
            super().load_model(**kwargs)

        if runner.cache_ends is not None:
            # Only here, since it imports several models' code.
            from vllm_sink.worker.query_scale import scale_queries_in_cache

            scaling = getattr(config.model_config.hf_text_config, "llama_4_scaling", None)
            scale_queries_in_cache(runner.get_model(), runner.cache_ends, scaling)
        workspace = Workspace(Scratch(self.device), Scratch(self.device), runner.pins.by_row_on_host)
        conversion = Conversion(config, runner.sink_policy, runner.pins.by_row, workspace, self.sink_backends)
        with set_current_vllm_config(config):
            convert_model(
                runner.get_model(), config.model_config, conversion, positions and positions.distances
            )
            if (draft := runner.get_draft_model()) is not None:
                with runner.draft_context():
                    convert_model(draft, config.speculative_config.draft_model_config, conversion)
