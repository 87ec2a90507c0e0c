import math

import numpy as np
import pytest
import torch
from commands import EXACT_AND_SMALL, STORY, run_command, write_story
from support.oracle import load_model, oracle_logprobs
from support.shared import shared_file
from support.tiny import byte_tokenizer, random_tokens, tiny_model

from vllm_sink.tools.eval import recall_report
from vllm_sink.tools.eval.perplexity import recomputed_windows, segments
from vllm_sink.tools.eval.recall import Quiz, Recall
from vllm_sink.tools.offline import Scores

CACHE, TRAINED_LENGTH = 16, 128
SHORT_SEGMENTS = {"eval.perplexity.MIN_SEGMENT_TOKENS": 100, "eval.perplexity.SEGMENT_HORIZONS": 1}
TOKENS = byte_tokenizer().encode(STORY)


@pytest.fixture(scope="module")
def model():
    return tiny_model(max_position_embeddings=TRAINED_LENGTH)


def oracle_losses(model, tokens, sink_tokens, window, **options):
    rows = oracle_logprobs(model, tokens[:-1], sink_tokens, window, **options)
    return -rows[range(len(rows)), tokens[1:]].numpy()


def prompt_losses(model, prompt, sink_tokens, window, **options):
    tokens = np.concatenate(prompt.parts).astype(int).tolist()
    return oracle_losses(model, tokens, prompt.pin or sink_tokens, window, **options)[-prompt.num_scored :]


@pytest.fixture(scope="module")
def evaluated(model, tmp_path_factory):
    """With a span of one token and several segments, from a file as Windows saves it."""
    folder = tmp_path_factory.mktemp("eval")
    (folder / "story.txt").write_text(STORY, encoding="utf-8-sig", newline="\r\n")
    flags = ["--cache", CACHE, "--sinks", 4, "--span", 1, "--recompute-windows", 64, "--json"]
    flags += ["--windows", 12, 40, "--max-loss", "1000%"]
    flags += ["--text", folder / "story.txt", "--plot", folder / "plot.png", *EXACT_AND_SMALL]
    result = run_command("eval", model, *flags, constants=SHORT_SEGMENTS).json()
    assert (folder / "plot.png").stat().st_size
    return {policy["name"]: policy for policy in result["policies"]} | result


@pytest.mark.parametrize(("name", "sink_tokens"), [("plain window", 0), ("4 sinks", 4)])
def test_each_token_matches_the_oracle_at_equal_capacity(model, evaluated, name, sink_tokens):
    expected = oracle_losses(model, TOKENS, sink_tokens, CACHE - sink_tokens)
    assert np.log(evaluated[name]["by_span"]) == pytest.approx(expected, abs=2e-4)
    assert evaluated[name]["perplexity"] == pytest.approx(math.exp(expected[CACHE:].mean()), rel=1e-4)


def test_full_attention_matches_transformers_up_to_the_trained_length(model, evaluated):
    tokens = torch.tensor(TOKENS[: TRAINED_LENGTH - 1])
    logits = load_model(model)(tokens[None, :-1]).logits[0].detach()
    expected = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none").numpy()
    reported = evaluated["full attention"]["by_span"]
    assert np.log(reported[: len(expected)]) == pytest.approx(expected, abs=2e-4)
    assert set(reported[len(expected) :]) == {None}


def test_a_recomputed_window_sees_one_cache_of_fresh_tokens(model, evaluated):
    reported = evaluated["recomputed window"]["by_span"]
    positions = [position for position, value in enumerate(reported) if value]
    assert len(positions) == 64
    assert positions[0] >= CACHE
    for position in positions[::8]:
        expected = oracle_losses(model, TOKENS[position - CACHE + 1 : position + 2], 0, CACHE)[-1]
        assert math.log(reported[position]) == pytest.approx(expected, abs=2e-4)


def test_the_recommendation_is_the_better_policy(evaluated):
    best = min(evaluated["plain window"], evaluated["4 sinks"], key=lambda policy: policy["perplexity"])
    assert evaluated["recommended"] == evaluated["baseline"] == best["name"]
    assert evaluated["command"].endswith(f"--kv-sink-tokens {best['sink_tokens']} --kv-window 12")


def test_each_windows_loss_matches_the_oracle_on_the_same_tokens(model, evaluated):
    sink_tokens, tokens = evaluated[evaluated["baseline"]]["sink_tokens"], TOKENS[: TRAINED_LENGTH - 1]
    full = oracle_losses(model, tokens, 0, TRAINED_LENGTH)
    small, large = evaluated["windows"]
    for row, window in ((small, 12), (large, 40)):
        gap = (oracle_losses(model, tokens, sink_tokens, window) - full)[sink_tokens + 40 :].mean()
        assert (row["window"], row["loss"]["change"]) == (window, pytest.approx(math.expm1(gap), abs=2e-4))


def test_streams_are_those_that_the_pool_holds(evaluated):
    # Blocks of 64 tokens at 512 bytes each, less the null block. A window may straddle two.
    blocks, pinned = 2**24 // (64 * 512) - 1, evaluated[evaluated["baseline"]]["sink_tokens"] > 0
    assert [row["streams"] for row in evaluated["windows"]] == [blocks // (2 + pinned)] * 2
    assert evaluated["full_attention"]["streams"] == blocks // (TRAINED_LENGTH // 64)


@pytest.mark.slow
def test_by_default_windows_are_swept_and_none_is_recommended_beyond_the_loss(tmp_path):
    model = tiny_model(max_position_embeddings=2 * TRAINED_LENGTH)
    caches = {"eval.DEFAULT_CACHE": CACHE, "eval.schedule.DEFAULT_CACHES": (CACHE, 32, 256)}
    flags = ["--text", write_story(tmp_path), "--sinks", 0, "--recompute-windows", 0, "--max-loss", "0%"]
    printed = run_command("eval", model, *flags, *EXACT_AND_SMALL, constants=caches).stdout.splitlines()
    assert [line.split()[0] for line in printed if line.endswith(" no")] == ["16", "32"]
    assert printed[-1].startswith("No recommendation: no window is shown to be within 0%")


@pytest.mark.slow
def test_segments_cover_local_layers_that_see_beyond_the_window(tmp_path):
    model = tiny_model("gemma2", head_dim=16, sliding_window=48, tie_word_embeddings=True)
    flags = ["--text", write_story(tmp_path), "--cache", CACHE, "--sinks", 0, "--span", 1, "--json"]
    flags += ["--no-full-attention", "--recompute-windows", 0, *EXACT_AND_SMALL]
    # The start method that vLLM falls back on where CUDA is initialised.
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    (policy,) = run_command("eval", model, *flags, constants=SHORT_SEGMENTS, env=env).json()["policies"]
    assert np.log(policy["by_span"]) == pytest.approx(oracle_losses(model, TOKENS, 0, CACHE), abs=2e-4)


def test_segments_need_the_whole_horizon(model):
    tokens, sink_tokens, window = random_tokens(60), 2, 4
    whole = oracle_losses(model, tokens, sink_tokens, window)

    def error(horizon):
        prompts = segments(np.array(tokens), sink_tokens, horizon, length=10)
        assert max(map(len, prompts)) <= sink_tokens + horizon + 11
        return abs(
            np.concatenate([prompt_losses(model, p, sink_tokens, window) for p in prompts]) - whole
        ).max()

    assert error(2 * (window - 1)) < 1e-5
    assert error(2 * (window - 1) - 1) > 1e-3


def test_recomputed_windows_keep_the_opening_token_and_never_overlap():
    prompts, positions = recomputed_windows(np.arange(100), [-1], cache=32, num_windows=1000)
    assert positions.tolist() == list(range(32, 98))
    assert np.concatenate(prompts[0].parts).tolist() == [-1, *range(3, 35)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--cache", 128, "--max-tokens", 256, "--", "--max-model-len", 64], "more than the 64 tokens"),
        (["--windows", 8, 100], "--windows 100 needs"),
        (["--cache", 16, "--", "--no-such-flag"], "--no-such-flag"),
        (["--cache", 16, "--", "--kv-window", 8], "sets the policy's flags itself"),
        (["--cache", 16, "--", "--kv-cache-memory-bytes", 20_000], "engine stopped: To serve at least one"),
        (
            [
                "--cache",
                16,
                "--no-full-attention",
                "--recompute-windows",
                0,
                "--",
                "--kv-cache-memory-bytes",
                20_000,
            ],
            "One stream needs",
        ),
    ],
)
def test_a_mistake_gets_one_line(model, tmp_path, flags, cause):
    assert cause in run_command("eval", model, "--text", write_story(tmp_path), *flags).refusal()


@pytest.mark.parametrize("command", ["eval", "inspect"])
def test_a_short_text_gets_one_line(model, tmp_path, command):
    (tmp_path / "short.txt").write_text("Too short.")
    flags = ["--cache", 16] if command == "eval" else []
    line = run_command(command, model, "--text", tmp_path / "short.txt", *flags).refusal()
    assert "too short: it has 10 tokens" in line


@pytest.mark.parametrize("command", ["eval", "inspect", "plan"])
def test_an_unknown_model_gets_one_line(tmp_path, command):
    flags = ["--gpu-memory", "80GiB"] if command == "plan" else ["--text", write_story(tmp_path)]
    assert (
        "Cannot load the model ./no-such-model" in run_command(command, "./no-such-model", *flags).refusal()
    )


def test_facts_lie_where_their_place_says(capsys):
    tokenizer, sink_tokens, window = byte_tokenizer(), 4, 200
    quiz = Quiz(tokenizer, sink_tokens, window, trials=1, longest=2**20)
    (fact,) = quiz.facts
    scores = [Scores(np.log([0.5, 0.5]), np.array([True, far <= window])) for far in quiz.distances]
    series = quiz.grade("not pinned", scores, pinned=False)
    statement = tokenizer.decode(fact.statement)
    assert {point.place for point in series.points} == {"window", "evicted"}
    for point, loose, pinned in zip(series.points, quiz.prompts(False), quiz.prompts(True), strict=True):
        tokens = np.concatenate(loose.parts).tolist()
        assert tokenizer.decode(tokens[-point.distance :]).startswith(statement)
        assert (statement in tokenizer.decode(tokens[-window:])) == (point.place == "window")
        assert len(tokens) - point.distance >= sink_tokens
        assert tokenizer.decode(tokens[: pinned.pin]).endswith(statement)
        assert statement.startswith(tokenizer.decode(fact.question + tokens[-loose.num_scored :]))
        assert (point.recalled, point.probability) == (point.place == "window", 0.25)

    recall_report.print_tables(Recall("model", sink_tokens, window, [], 1, [series]))
    assert "0/1  0.25" in capsys.readouterr().out


def test_recall_matches_the_oracle_with_pins_and_full_layers():
    model, sink_tokens, window = tiny_model(), 4, 112
    flags = ["--cache", sink_tokens + window, "--sinks", sink_tokens, "--trials", 1, "--kv-full-layers", 1]
    result = run_command("eval", model, "--recall", *flags, "--json", *EXACT_AND_SMALL).json()
    quiz = Quiz(byte_tokenizer(), sink_tokens, window, trials=1, longest=511)
    for series, pinned, layers in zip(result["series"], [False, True, False], [(), (), (1,)], strict=True):
        expected = [
            -prompt_losses(model, prompt, sink_tokens, window, full_layers=layers).sum()
            for prompt in quiz.prompts(pinned)
        ]
        assert np.log([point["probability"] for point in series["points"]]) == pytest.approx(
            expected, abs=1e-3
        )


@pytest.mark.slow
def test_chat_recall_reports_what_the_search_found():
    flags = ["--recall", "--chat", "--cache", 500, "--kv-recall-tokens", 250, "--trials", 3, "--json"]
    rows = run_command("eval", tiny_model(), *flags, *EXACT_AND_SMALL).json()["rows"]
    assert [(row["answered"], row["quoted"]) for row in rows] == [(0, None), (0, None), (0, 3)]


@pytest.mark.slow
def test_real_text_in_pieces_gives_the_tokens_of_the_whole():
    from vllm_sink.tools.loading import load_tokenizer
    from vllm_sink.tools.text import read_pieces, tokenize

    book = shared_file("data/news-from-nowhere.txt")
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert tokenize(read_pieces(book), tokenizer).tolist() == tokenizer.encode(book.read_text("utf-8"))
