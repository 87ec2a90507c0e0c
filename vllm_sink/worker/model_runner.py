"""Carries each request's pin from the scheduler to the attention kernels."""

from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_sink.compat.patch import Patch
from vllm_sink.policy import SinkPolicy
from vllm_sink.scheduler.block_manager import is_pinning
from vllm_sink.startup.model_support import scales_queries
from vllm_sink.worker.block_tables import Pins, SinkBlockTables
from vllm_sink.worker.latent_warm_up import warm_up_latent_layers
from vllm_sink.worker.media_positions import MediaPositions
from vllm_sink.worker.speculators import SINK_SPECULATORS
from vllm_sink.worker.warm_up import AttentionWarmUp

NULL_BLOCK_ID = 0


class SinkModelRunner(GPUModelRunner):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        policy = SinkPolicy.of(vllm_config)
        assert policy is not None
        self.sink_policy = policy
        self.pins = Pins(self.max_num_reqs, self.max_num_tokens, device)
        self.media_positions: MediaPositions | None = None
        if (model := vllm_config.model_config).uses_mrope:
            sizes = model.mrope_num_dims, self.max_num_reqs, self.max_num_tokens
            self.media_positions = MediaPositions(policy, *sizes, device)
        self.cache_ends: torch.Tensor | None = None
        # A full layer sees true positions, so its scale would have to follow them.
        if scales_queries(model) and not policy.full_layers:
            self.cache_ends = torch.zeros(self.max_num_tokens, dtype=torch.int64, device=device)
        if speculator_class := SINK_SPECULATORS.get(type(self.speculator)):
            self.speculator.__class__ = speculator_class

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        groups = self.kv_cache_config.kv_cache_groups
        # In place, because the speculator and the model state already hold this object.
        self.block_tables.__class__ = SinkBlockTables
        self.block_tables.pins = self.pins
        self.block_tables.is_pinning = torch.tensor(
            [is_pinning(group) for group in groups], dtype=torch.int32, device=self.device
        )

    def capture_model(self, *, profile_only: bool = False) -> int:
        """vLLM's last step of warm-up that may still compile. It runs with or without CUDA graphs."""
        if profile_only or not self.vllm_config.kernel_config.enable_jit_warmup:
            return super().capture_model(profile_only=profile_only)
        warm_up = AttentionWarmUp(self)
        graph_bytes = super().capture_model()
        warm_up.run()
        warm_up_latent_layers(self)
        return graph_bytes

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        requests = scheduler_output.scheduled_new_reqs
        if not requests:
            return
        for request in requests:
            slot = self.req_states.req_id_to_index[request.req_id]
            pin = self.sink_policy.pinned_tokens(request.sampling_params.extra_args)
            self.pins.by_slot.np[slot] = pin
            if self.media_positions:
                self.media_positions.set_pin(slot, pin)
        self.pins.by_slot.copy_to_uva()
        if any(map(self._has_jumped, requests)):
            # Its first window reads the null block. Only a NaN left by a warm-up could reach its output.
            for kv_cache in self.kv_caches:
                kv_cache[NULL_BLOCK_ID].zero_()

    def _remove_request(self, req_id: str) -> bool:
        if self.media_positions and (slot := self.req_states.req_id_to_index.get(req_id)) is not None:
            self.media_positions.remove(slot)
        return super()._remove_request(req_id)

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> InputBatch:
        batch = super().prepare_inputs(*args, **kwargs)
        pins = self.pins.by_row_on_host[: batch.num_reqs] = self.pins.by_slot.np[batch.idx_mapping_np]
        if self.cache_ends is not None:
            by_row = np.minimum(pins + self.sink_policy.window, self.sink_policy.trained_length) - 1
            by_token = by_row.repeat(batch.num_scheduled_tokens[: batch.num_reqs])
            async_tensor_h2d(by_token, out=self.cache_ends[: len(by_token)])
        if self.media_positions:
            self.media_positions.send_chunks(batch)
        return batch

    def _has_jumped(self, request: NewRequestData) -> bool:
        """Whether the block of the last token that counts as computed is missing."""
        last_token = request.num_computed_tokens - 1
        return last_token >= 0 and any(
            is_pinning(group) and block_ids[last_token // group.block_size] == NULL_BLOCK_ID
            for group, block_ids in zip(self.kv_cache_config.kv_cache_groups, request.block_ids, strict=True)
        )


PATCH = Patch(
    reason="The runner builds its block tables and its speculator from fixed classes.",
    retire_when="A subclass can choose those classes.",
    is_required=True,
    changes=(
        "vllm.v1.worker.gpu.block_table:BlockTables.__init__",
        "vllm.v1.worker.gpu.spec_decode.ngram.speculator:NgramGPUSpeculator.__init__",
        "vllm.v1.worker.gpu.spec_decode.suffix.speculator:SuffixSpeculator.__init__",
    ),
)
