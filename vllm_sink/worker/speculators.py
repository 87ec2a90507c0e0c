"""The policy's forms of the speculators that draft by searching earlier text."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from vllm_sink.policy import SALTED_ARG

# Each width compiles a kernel, so there are few of them.
WIDTH_RATIO = 8


class _BoundedScan(BaseSpeculator):
    """Scans as far as the batch's sequences reach, not as far as the stream limit."""

    _is_compiled = False

    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> torch.Tensor:
        widths = self._widths()
        if self._should_compile(kwargs.get("dummy_run", False)):
            # Each call overwrites the drafts of the one before.
            for width in widths:
                self.n_blocks = width
                super().propose(input_batch, *args, **kwargs)
            self._is_compiled = True
        # One more token has been sampled since the batch was formed.
        longest = int(input_batch.seq_lens_cpu_upper_bound.max()) + 1
        self.n_blocks = next((width for width in widths if width * self.block_l >= longest), widths[-1])
        return super().propose(input_batch, *args, **kwargs)

    def _should_compile(self, is_dummy_run: bool) -> bool:
        """A dummy run launches nothing. The first call that does is part of vLLM's warm-up."""
        return self.vllm_config.kernel_config.enable_jit_warmup and not (self._is_compiled or is_dummy_run)

    def _widths(self) -> list[int]:
        """The lengths of a scan, in blocks of `block_l` tokens. The last reaches the stream limit."""
        widths, widest = [1], self.scratch.shape[1]
        while widths[-1] < widest:
            widths.append(min(widths[-1] * WIDTH_RATIO, widest))
        return widths


class SinkNgramSpeculator(_BoundedScan, NgramGPUSpeculator):
    pass


class SinkSuffixSpeculator(_BoundedScan, SuffixSpeculator):
    """Keeps answers to salted requests out of the corpus from which all requests draft.

    Otherwise the speed of an answer would tell one tenant what another was told.
    """

    @functools.cached_property
    def _salted_ids(self) -> dict[int, str | None]:
        """By the worker's slot."""
        return {}

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        is_salted = SALTED_ARG in (new_req_data.sampling_params.extra_args or {})
        self._salted_ids[req_index] = new_req_data.req_id if is_salted else None

    def on_requests_finished(self, finished_req_ids: Iterable[str]) -> None:
        super().on_requests_finished(set(finished_req_ids).difference(self._salted_ids.values()))


SINK_SPECULATORS = {NgramGPUSpeculator: SinkNgramSpeculator, SuffixSpeculator: SinkSuffixSpeculator}
