import math

import numpy as np
import pytest

from vllm_sink.tools.eval import perplexity_report
from vllm_sink.tools.eval.comparison import compare, default_span, difference, recommend
from vllm_sink.tools.eval.perplexity import Run

CACHE = 128
TEXT = np.random.default_rng(0).exponential(3, 4095)


def test_the_interval_covers_the_truth_despite_correlated_tokens():
    generator, covered = np.random.default_rng(1), 0
    for _ in range(2000):
        noise = np.convolve(generator.normal(size=len(TEXT) + 9), np.ones(10) / 10, "valid")
        gap = difference(Run("a", TEXT + 0.1 + noise), Run("b", TEXT), CACHE)
        covered += gap.low < math.expm1(0.1) < gap.high
    assert 0.93 < covered / 2000 < 0.97


def test_tokens_before_the_cache_fills_do_not_dilute_a_difference():
    worse = TEXT + 0.2 * (np.arange(len(TEXT)) >= CACHE)
    assert difference(Run("a", worse), Run("b", TEXT), CACHE).change == pytest.approx(math.expm1(0.2))


@pytest.mark.parametrize(("advantage", "expected"), [(0.001, 16), (0.1, 4)])
def test_the_default_gives_way_only_to_a_measurably_better_policy(advantage, expected):
    noise = np.random.default_rng(2).normal(0, 0.3, len(TEXT))
    noise -= noise[CACHE:].mean()
    runs = [Run("0", TEXT + 1, 0), Run("4", TEXT + noise - advantage, 4), Run("16", TEXT, 16)]
    assert recommend([*runs, Run("full attention", TEXT - 1)], CACHE).sink_tokens == expected


@pytest.mark.parametrize(("num_tokens", "span"), [(300, 64), (16_384, 4096), (99_000, 4096), (2**22, 2**17)])
def test_the_table_has_a_readable_number_of_rows(num_tokens, span):
    assert default_span(num_tokens) == span


def test_references_are_reported_only_where_they_were_measured(tmp_path, capsys):
    hardest = np.flatnonzero(TEXT > 6)
    hardest = hardest[hardest >= 1024]
    runs = [
        Run("16 sinks", TEXT, 16),
        Run("full attention", TEXT[:2046]),
        Run("recomputed window", TEXT[hardest] - 0.1, positions=hardest),
    ]
    result = compare("my [red]$model$", CACHE, runs, 1024, ["--dtype", "float32"])
    sinks, full, sampled = result.policies
    assert full.by_span[:2] == pytest.approx(sinks.by_span[:2], rel=0.01)
    assert full.by_span[2:] == [None, None]
    assert full.perplexity is sampled.by_span[0] is None
    # Not the perplexity of the sample, whose tokens are the hardest.
    assert sampled.perplexity == pytest.approx(sinks.perplexity * math.exp(-0.1))

    perplexity_report.print_tables(result)
    perplexity_report.draw(result, tmp_path / "plot.png")
    perplexity_report.print_recommendation(result)
    printed = capsys.readouterr().out
    assert f"~{sampled.perplexity:.2f}" in printed
    assert printed.splitlines()[-1] == (
        "vllm serve 'my [red]$model$' --dtype float32 --kv-policy sink --kv-sink-tokens 16 --kv-window 112"
    )
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
