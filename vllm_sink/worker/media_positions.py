"""M-RoPE positions without vLLM's table, which has three entries for every possible token of every request.

A request with media keeps its prompt's positions on the host while it prefills. The device holds only those
of its latest chunk and of the window before it.
"""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from vllm.config import ModelConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states import default

from vllm_sink.compat.patch import Patch
from vllm_sink.kernels.media_positions import FIELDS, place_tokens_kernel
from vllm_sink.policy import SinkPolicy
from vllm_sink.worker.overriding import overriding

TABLE_ADDRESS, START, STOP, DELTA, PIN_END = range(len(FIELDS))


class MediaPositions:
    """Takes the place of vLLM's `RopeState`."""

    def __init__(
        self, policy: SinkPolicy, num_axes: int, max_num_reqs: int, max_num_tokens: int, device: torch.device
    ) -> None:
        self._policy, self._device = policy, device
        # One column more, as in vLLM: torch.compile expects a slice that is never contiguous.
        self._positions = torch.zeros(num_axes, max_num_tokens + 1, dtype=torch.int64, device=device)
        self.distances = torch.zeros(max_num_tokens, dtype=torch.int32, device=device)
        self._requests = UvaBackedTensor((max_num_reqs, len(FIELDS)), dtype=torch.int64)
        self._has_changed = False
        self._prompts: dict[int, np.ndarray] = {}
        self._tables: dict[int, torch.Tensor] = {}

    def init_prefill_positions(
        self,
        slot: int,
        model: Any,
        token_ids: list[int],
        mm_features: list[Any],
        position_delta: int | None = None,
    ) -> None:
        """`position_delta` is for a decoder that lacks its prefiller's media, whose requests are refused."""
        if mm_features:
            positions, self._requests.np[slot, DELTA] = model.get_mrope_input_positions(
                token_ids, mm_features
            )
            floors = np.minimum.accumulate(positions.numpy().min(0)[::-1])[::-1]
            self._prompts[slot] = np.vstack((positions.numpy(), floors), dtype=np.int32, casting="unsafe")

    def set_pin(self, slot: int, pin: int) -> None:
        fields, prompt = self._requests.np[slot], self._prompts.get(slot)
        is_in_prompt = prompt is not None and 0 < pin <= prompt.shape[1]
        fields[PIN_END] = self._prompts[slot][:, :pin].max() + 1 if is_in_prompt else pin + fields[DELTA]
        self._has_changed = True

    def remove(self, slot: int) -> None:
        self._prompts.pop(slot, None)
        self._tables.pop(slot, None)
        self._requests.np[slot], self._has_changed = 0, True

    def send_chunks(self, batch: InputBatch) -> None:
        """The host knows exactly where a prefill stands, though not a decode."""
        for row in np.flatnonzero(batch.is_prefilling_np) if self._prompts else ():
            slot, first = int(batch.idx_mapping_np[row]), batch.num_computed_prefill_tokens_np[row]
            if (prompt := self._prompts.get(slot)) is None:
                continue
            start = max(first - (self._policy.window - 1), 0)
            stop = min(first + batch.num_scheduled_tokens[row], prompt.shape[1])
            table = self._tables[slot] = async_tensor_h2d(prompt[:, start:stop].copy(), self._device)
            self._requests.np[slot, [TABLE_ADDRESS, START, STOP]] = table.data_ptr(), start, stop
            self._has_changed = True
            if stop == prompt.shape[1]:
                del self._prompts[slot]

    def apply_staged_writes(self) -> None:
        """Left to `prepare_positions`, since vLLM's buffers allow one copy a step."""

    def get_prefill_delta(self, slot: int) -> int:
        return int(self._requests.np[slot, DELTA])

    def get_positions(self, num_tokens: int) -> torch.Tensor:
        return self._positions[:, :num_tokens]

    def prepare_positions(
        self, slots: torch.Tensor, query_starts: torch.Tensor, _: torch.Tensor, token_indices: torch.Tensor
    ) -> None:
        if self._has_changed:
            self._requests.copy_to_uva()
            self._has_changed = False
        place_tokens_kernel[(len(slots),)](
            slots,
            query_starts,
            token_indices,
            self._requests.gpu,
            self._positions,
            self.distances,
            POSITIONS_STRIDE=self._positions.stride(0),
            NUM_AXES=len(self._positions),
            WINDOW=self._policy.window,
            TRAINED_LENGTH=self._policy.trained_length,
            TILE=1024,
        )


def building_with(positions: MediaPositions | None) -> AbstractContextManager[None]:
    """Load the model inside this."""

    def get_rope_state(model_config: ModelConfig, *args: Any, **kwargs: Any) -> MediaPositions | None:
        return positions if model_config.uses_mrope else None

    return overriding(default, "get_rope_state", get_rope_state)


_WORKER = "vllm.v1.worker.gpu"
# The class whose methods these are, and the one that calls them.
RELIES_ON = (f"{_WORKER}.mm.rope:RopeState", f"{_WORKER}.model_states.default:DefaultModelState")
PATCH = Patch(
    reason="vLLM's table of M-RoPE positions would pin 12 GiB at the default stream limit.",
    retire_when="vLLM keeps positions for each request, and a plugin can read them.",
    is_required=True,
    changes=(f"{_WORKER}.model_states.default:get_rope_state",),
)
