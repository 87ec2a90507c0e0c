"""The runs that `eval --text` makes: the references, each sink count at one cache, then each window."""

import argparse
from dataclasses import dataclass

import numpy as np

from vllm_sink.tools.errors import UserError
from vllm_sink.tools.eval.comparison import Comparison, choose_sinks, compare
from vllm_sink.tools.eval.perplexity import (
    FULL_ATTENTION,
    MIN_COMPARED_TOKENS,
    Run,
    longest_prompt,
    references,
    stream,
)
from vllm_sink.tools.offline import Scorer
from vllm_sink.tools.text import read_pieces, tokenize

DEFAULT_SINKS = (1, 4, 16, 64)
DEFAULT_CACHES = (256, 512, 1024, 2048, 4096)
DEFAULT_RECOMPUTED_WINDOWS = 32


@dataclass(frozen=True)
class Runs:
    comparison: Comparison
    chosen: Run
    """The run whose sink count the windows are swept with."""
    by_window: dict[int, Run]
    full: Run | None


def measure(args: argparse.Namespace) -> Runs:
    cache = args.cache
    scorer, tokens = _load(args)
    sink_counts = {0, *(args.sinks or [count for count in DEFAULT_SINKS if count <= cache // 2])}
    # A window's loss shows only where full attention reaches too.
    compared = tokens[: longest_prompt(scorer)]
    if args.windows:
        _check_windows(max(args.windows), max(sink_counts), len(compared))
    num_samples = DEFAULT_RECOMPUTED_WINDOWS if args.recompute_windows is None else args.recompute_windows
    # First, because full attention is the likeliest not to fit.
    measured = references(scorer, tokens, cache, num_samples, full=not args.no_full_attention)
    runs = [stream(scorer, _name(count), tokens, count, cache - count) for count in sorted(sink_counts)]
    chosen = choose_sinks(runs, cache)
    sinks = chosen.sink_tokens or 0
    full = next((run for run in measured if run.name == FULL_ATTENTION), None)
    windows = args.windows or _default_windows(args, sinks, len(compared))
    by_window = {
        window: chosen
        if sinks + window == cache
        else stream(scorer, f"window {window:,}", compared, sinks, window)
        for window in (sorted(set(windows)) if full else ())
    }
    return Runs(compare(args.model, cache, runs + measured, args.span), chosen, by_window, full)


def _load(args: argparse.Namespace) -> tuple[Scorer, np.ndarray]:
    cache, needed = args.cache, args.cache + max(args.cache, MIN_COMPARED_TOKENS + 1)
    if args.max_tokens and args.max_tokens < needed:
        raise UserError(f"--max-tokens must be at least {needed} for a --cache of {cache}.")
    pieces = read_pieces(args.text, args.encoding)
    scorer = Scorer(args.model, args.vllm_flags)
    context = scorer.config.max_model_len
    if cache > context:
        raise UserError(f"--cache {cache} is more than the {context} tokens that the model sees.")
    tokens = tokenize(pieces, scorer.tokenizer, args.max_tokens)
    if len(tokens) < needed:
        raise UserError(
            f"{args.text} is too short: it has {len(tokens)} tokens, and a --cache of {cache} needs {needed}."
        )
    return scorer, tokens


def _name(sink_tokens: int) -> str:
    return {0: "plain window", 1: "1 sink"}.get(sink_tokens, f"{sink_tokens} sinks")


def _check_windows(window: int, sink_tokens: int, num_compared: int) -> None:
    if (needed := sink_tokens + window + MIN_COMPARED_TOKENS + 1) > num_compared:
        raise UserError(
            f"--windows {window} needs {needed} tokens under full attention, and the text and the model's "
            f"context give {num_compared}. Lower it, or score more text."
        )


def _default_windows(args: argparse.Namespace, sink_tokens: int, num_compared: int) -> list[int]:
    """They leave half of the tokens to compare on. A `--cache` that is given stands alone."""
    fitting = [cache for cache in DEFAULT_CACHES if sink_tokens < cache <= (num_compared + 1) // 2]
    caches = fitting if fitting and not args.is_cache_given else [args.cache]
    return [cache - sink_tokens for cache in caches]
