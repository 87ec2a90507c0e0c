import math

import numpy as np
import pytest

from vllm_sink.tools.eval import perplexity_report, sweep_report
from vllm_sink.tools.eval.comparison import choose_sinks, compare, default_span, difference
from vllm_sink.tools.eval.perplexity import Run
from vllm_sink.tools.eval.sweep import judge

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
    assert choose_sinks([*runs, Run("full attention", TEXT - 1)], CACHE).sink_tokens == expected


@pytest.mark.parametrize(("num_tokens", "span"), [(300, 64), (16_384, 4096), (99_000, 4096), (2**22, 2**17)])
def test_the_table_has_a_readable_number_of_rows(num_tokens, span):
    assert default_span(num_tokens) == span


def test_references_are_reported_only_where_they_were_measured(tmp_path, capsys):
    hardest = np.flatnonzero(TEXT > 6)
    hardest = hardest[hardest >= 1024]
    runs = [
        Run("16 sinks", TEXT, 16, streams=40),
        Run("full attention", TEXT[:2046], streams=3),
        Run("recomputed window", TEXT[hardest] - 0.1, positions=hardest),
    ]
    result = compare("my [red]$model$", CACHE, runs, 1024)
    sweep = judge(result.model, ["--dtype", "float32"], runs[0], {CACHE - 16: runs[0]}, runs[1], 0.05)
    sinks, full, sampled = result.policies
    assert full.by_span[:2] == pytest.approx(sinks.by_span[:2], rel=0.01)
    assert full.by_span[2:] == [None, None]
    assert full.perplexity is sampled.by_span[0] is None
    # Not the perplexity of the sample, whose tokens are the hardest.
    assert sampled.perplexity == pytest.approx(sinks.perplexity * math.exp(-0.1))

    perplexity_report.print_tables(result)
    perplexity_report.draw(result, sweep, tmp_path / "plot.png")
    sweep_report.print_windows(sweep)
    sweep_report.print_recommendation(sweep)
    printed = capsys.readouterr().out
    assert f"~{sampled.perplexity:.2f}" in printed
    assert printed.splitlines()[-1] == (
        "vllm serve 'my [red]$model$' --dtype float32 --kv-policy sink --kv-sink-tokens 16 --kv-window 112"
    )
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def swept(max_loss, full=TEXT):
    """Window 200 loses 1% on average, but so unevenly that it may lose over 3%."""
    noise = np.random.default_rng(3).normal(0, 1, len(TEXT))
    losses = {
        100: TEXT + math.log(48.9 / 31.6),
        200: TEXT + 0.01 + noise - noise[416:].mean(),
        400: TEXT + 0.02,
    }
    runs = {window: Run("16 sinks", each, 16) for window, each in losses.items()}
    return judge("m", [], runs[100], runs, None if full is None else Run("full attention", full), max_loss)


@pytest.mark.parametrize(("max_loss", "window"), [(0.6, 100), (0.1, 200), (0.03, 400), (0.015, None)])
def test_the_smallest_window_whose_whole_interval_is_within_the_loss_is_recommended(max_loss, window):
    sweep = swept(max_loss)
    assert sweep.recommended_window == window
    assert {each.loss.num_tokens for each in sweep.windows} == {len(TEXT) - 416}


@pytest.mark.parametrize(
    ("full", "cause"),
    [(TEXT, "no window is shown to be within 1%"), (TEXT[:420], "too soon"), (None, "left out")],
)
def test_without_a_window_within_the_loss_nothing_is_recommended(full, cause, capsys):
    sweep_report.print_recommendation(sweep := swept(0.01, full))
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("No recommendation") and cause in line
    assert sweep.recommended is sweep.command is None
