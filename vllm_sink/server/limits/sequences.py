"""Bounds what an HTTP request's sequences hold together: each has its own copy of the prompt and logprobs."""

import asyncio
import pickle
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.sampling_params import BeamSearchParams, SamplingParams

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.server.limits.renderer import LimitedRenderer
from vllm_sink.server.limits.sizes import MAX_LOGPROBS, MAX_SEQUENCES

# The engine keeps a token id in four bytes.
_TOKEN_BYTES = 4
# `echo` repeats the text in each choice, and a token of white space may stand for a hundred characters.
_MAX_CHARS_A_TOKEN = 16


@dataclass
class Tally:
    sequences: int = 0
    tokens: int = 0
    prompt_logprobs: int = 0

    def add(self, renderer: Any, num_prompt: int, num_chars: int, params: Any) -> None:
        is_beam_search = isinstance(params, BeamSearchParams)
        copies = params.beam_width if is_beam_search else params.n
        self.sequences += copies
        # Each copy carries the sampling parameters too, which may hold a large grammar.
        params_tokens = len(pickle.dumps(params)) // _TOKEN_BYTES if self.sequences > 1 else 0
        self.tokens += copies * max(num_prompt, num_chars // _MAX_CHARS_A_TOKEN, params_tokens)
        check_totals(renderer, self.sequences, self.tokens, "n")
        if not is_beam_search and (width := _logprobs_a_token(renderer, params.prompt_logprobs)):
            self.prompt_logprobs += copies * width * max(num_prompt - (params.prompt_logprob_start or 0), 0)
            if self.prompt_logprobs > (limit := _max_logprobs(renderer, width)):
                _refuse(renderer, f"{limit} prompt logprobs (tokens x n x {width} each)", "prompt_logprobs")


def check_totals(renderer: Any, num_sequences: int, num_tokens: int, parameter: str) -> None:
    if num_sequences > MAX_SEQUENCES:
        _refuse(renderer, f"{MAX_SEQUENCES} sequences (prompts x n)", parameter)
    if num_tokens > (limit := renderer.sizes.total_tokens):
        _refuse(renderer, f"{limit} tokens in all (prompt tokens x n)", parameter)


def _refuse(renderer: Any, excess: str, parameter: str) -> None:
    problem = f"The request needs more than {excess}, the limit of this server. Split it into several."
    renderer.admission.refuse("too_large", problem, parameter)


def _logprobs_a_token(renderer: Any, num_top: int | None) -> int:
    if num_top is None:
        return 0
    return renderer.model_config.get_vocab_size() if num_top == -1 else num_top + 1


def _max_logprobs(renderer: Any, width: int) -> int:
    """One sequence that fits the cache gets what it would without the policy."""
    return max(MAX_LOGPROBS, width * renderer.admission.policy.cache)


def cap_output(renderer: Any, params: SamplingParams) -> None:
    """vLLM keeps an answer's logprobs until it ends, even a streamed one's."""
    if (width := _logprobs_a_token(renderer, params.num_logprobs)) <= 1 or params.max_tokens is None:
        return
    cap = max(MAX_LOGPROBS // (width * params.n), renderer.admission.policy.cache)
    if params.min_tokens > cap:
        _refuse(renderer, f"{cap} output tokens with {width} logprobs each", "min_tokens")
    params.max_tokens = min(params.max_tokens, cap)


# One task serves one HTTP request.
_tallies: WeakKeyDictionary[Any, Tally] = WeakKeyDictionary()


def _count(
    original: Original, self: Any, request_id: str, inputs: Any, params: Any, lora_request: Any
) -> None:
    if params is not None and isinstance(renderer := getattr(self, "renderer", None), LimitedRenderer):
        # A response's prompts are the rounds of its tool loop, of which one exists at a time.
        if not isinstance(self, OpenAIServingResponses):
            tally = _tallies.setdefault(asyncio.current_task(), Tally())
            num_chars = len(self._extract_prompt_text(inputs) or "")
            tally.add(renderer, self._extract_prompt_len(inputs), num_chars, params)
        if isinstance(params, SamplingParams):
            cap_output(renderer, params)
    original(self, request_id, inputs, params, lora_request)


PATCH = Patch(
    reason="vLLM limits n, the number of prompts and the logprobs of a token, but not their product with the "
    "prompt's length. Logging is the one step in which every route shows each prompt with its parameters "
    "before any of them reaches the engine.",
    retire_when="vLLM limits a request's total size.",
    is_required=True,
    wraps={"vllm.entrypoints.serve.engine.serving:BaseServing._log_inputs": _count},
)
