"""N-gram speculation that scans as far as the batch's sequences reach, not as far as the stream limit."""

from typing import Any

import torch
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

# Each width compiles a kernel, so there are few of them.
WIDTH_RATIO = 8


class BoundedNgramSpeculator(NgramGPUSpeculator):
    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> torch.Tensor:
        # One more token has been sampled since the batch was formed.
        longest = int(input_batch.seq_lens_cpu_upper_bound.max()) + 1
        width = 1
        while width * self.block_l < longest:
            width *= WIDTH_RATIO
        self.n_blocks = min(width, self.scratch.shape[1])
        return super().propose(input_batch, *args, **kwargs)
