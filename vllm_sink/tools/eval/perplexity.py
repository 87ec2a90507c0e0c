"""Each token's loss under each policy. The loss at position t is that of token t + 1."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from vllm_sink.policy import MAX_STREAM_LIMIT
from vllm_sink.tools.arguments import sink_flags
from vllm_sink.tools.offline import Prompt, Scorer, Scores
from vllm_sink.tools.text import opening_tokens

FULL_ATTENTION = "full attention"
# A recomputed window scores its last sixteenth, so those tokens see nearly the whole cache.
RECOMPUTED_FRACTION = 16
MIN_COMPARED_TOKENS = 64
MIN_SEGMENT_TOKENS = 2**17
# Each segment repeats one horizon, so the repeats cost at most an eighth more.
SEGMENT_HORIZONS = 8


@dataclass(frozen=True)
class Run:
    name: str
    losses: np.ndarray
    sink_tokens: int | None = None
    """None for a reference, which is no setting of the server."""
    positions: np.ndarray | None = None
    """Where a sampled run has its losses, ascending. Other runs have them from position 0 on."""
    streams: int | None = None
    """How many fit the pool of the engine that made the run."""


def stream(scorer: Scorer, name: str, tokens: np.ndarray, sink_tokens: int, window: int) -> Run:
    config = scorer.config
    # A model's own local layers may see further than the window. A recurrent layer has no horizon.
    reach = max(window, config.get_sliding_window() or 0) - 1
    horizon = len(tokens) if config.is_hybrid else config.get_total_num_hidden_layers() * reach
    prompts = segments(tokens, sink_tokens, horizon, max(MIN_SEGMENT_TOKENS, SEGMENT_HORIZONS * horizon))
    limit = min(max(map(len, prompts)) + 1, MAX_STREAM_LIMIT)
    flags = [*sink_flags(sink_tokens, window), "--kv-stream-limit", str(limit)]
    losses = _store(scorer.score(name, flags, prompts))
    return Run(name, losses, sink_tokens, streams=scorer.streams[name])


def segments(tokens: np.ndarray, sink_tokens: int, horizon: int, length: int) -> list[Prompt]:
    """Requests of bounded size that score the text exactly as one stream would.

    A position depends only on the pinned tokens and the `horizon` tokens before it, so each request
    carries those ahead of the `length` positions that it scores.
    """
    prompts = []
    for start in range(0, len(tokens) - 1, length):
        stop = min(start + length + 1, len(tokens))
        resume = max(start - horizon, sink_tokens)
        prompts.append(Prompt((tokens[: min(sink_tokens, stop)], tokens[resume:stop]), stop - start - 1))
    return prompts


def longest_prompt(scorer: Scorer) -> int:
    """Under full attention. vLLM wants room for one generated token behind it."""
    return scorer.config.max_model_len - 1


def references(scorer: Scorer, tokens: np.ndarray, cache: int, num_windows: int, full: bool) -> list[Run]:
    """Full attention and recomputed windows, from one engine with the policy off."""
    longest = longest_prompt(scorer)
    whole = tokens[:longest]
    prompts = [Prompt((whole,), len(whole) - 1)] if full else []
    opening = opening_tokens(scorer.tokenizer)
    windows, positions = recomputed_windows(tokens, opening, min(cache, longest - 1), num_windows)
    if not (prompts := prompts + windows):
        return []
    flags = ["--max-model-len", str(max(map(len, prompts)) + 1)]
    losses = [-scores.logprobs for scores in scorer.score("references", flags, prompts)]
    runs = [Run(FULL_ATTENTION, losses.pop(0), streams=scorer.streams["references"])] if full else []
    return [*runs, Run("recomputed window", np.concatenate(losses), positions=positions)] if windows else runs


def recomputed_windows(
    tokens: np.ndarray, opening: Sequence[int], cache: int, num_windows: int
) -> tuple[list[Prompt], np.ndarray]:
    """Evenly spread windows past the first cache, each a fresh prompt, and the positions that they score."""
    num_scored = max(1, cache // RECOMPUTED_FRACTION)
    num_slots = (len(tokens) - 1 - cache) // num_scored
    num_windows = min(num_windows, num_slots)
    slots = [(2 * index + 1) * num_slots // (2 * num_windows) for index in range(num_windows)]
    stops = [cache + (slot + 1) * num_scored for slot in slots]
    prompts = [
        Prompt((opening, tokens[stop - cache + len(opening) : stop + 1]), num_scored) for stop in stops
    ]
    return prompts, np.array([range(stop - num_scored, stop) for stop in stops], int).ravel()


def _store(all_scores: Iterable[Scores]) -> np.ndarray:
    with tempfile.TemporaryFile() as file:
        for scores in all_scores:
            file.write((-scores.logprobs).tobytes())
        return np.memmap(file, np.float32, "r")
