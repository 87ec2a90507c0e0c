"""`vllm-sink bench` and `benchmarks/`: inputs, baselines and reports. No test judges a time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.tokenizers import get_tokenizer
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_sink.policy import SinkPolicy
from vllm_sink.tools import bench, cli
from vllm_sink.tools.bench import report, serving
from vllm_sink.tools.bench.dummy import SHAPES, dummy_model
from vllm_sink.tools.bench.load import attention_backend
from vllm_sink.tools.bench.report import Row
from vllm_sink.tools.bench.setups import Setups
from vllm_sink.tools.errors import UserError


def config_of(setup):
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    args = parser.parse_args(["--model", setup.model, *setup.flags])
    return AsyncEngineArgs.from_cli_args(args).create_engine_config()


def test_the_default_gpu_shape_is_llama_3_8b():
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with dummy_model("llama-3-8b") as model, torch.device("meta"):
        assert (
            AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model.write())).num_parameters()
            == 8_030_261_248
        )


@pytest.mark.parametrize(
    "family",
    [
        {},
        {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "layer_types": ["full_attention"] * 32,
        },
    ],
)
def test_the_baselines_are_stock_vllm_with_the_same_cache(family, tmp_path):
    shape = json.loads((SHAPES / "llama-3-8b.json").read_text()) | family
    (tmp_path / "config.json").write_text(json.dumps(shape), encoding="utf-8-sig")
    with dummy_model(str(tmp_path)) as model:
        setups = Setups(model, 4096, [])
        sink, pin, window, full = map(
            config_of, (setups.sink(2**22), setups.sink(pin=2048), setups.window(2**22), setups.full(2**17))
        )
    assert [SinkPolicy.of(config).cache for config in (sink, pin)] == [4096, 4096]
    assert [SinkPolicy.of(config) for config in (window, full)] == [None, None]
    assert [config.cache_config.sliding_window for config in (window, full)] == [4096, None]
    assert [config.model_config.max_model_len for config in (sink, window, full)] == [2**22, 2**22, 2**17]


def test_a_chat_has_the_stated_length(dummy):
    tokenizer = get_tokenizer(dummy.write())
    assert len(tokenizer.apply_chat_template(dummy.chat(9, "any", 32), return_dict=False)) == 9 * 32


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--rows turn", "no rows named turn"),
        ("--cache 1000", "multiple of 256"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(argv, message):
    with pytest.raises(UserError, match=message):
        bench.run(cli.parse(["bench", *argv.split()]))


@pytest.mark.parametrize(("content", "message"), [("{", "not JSON"), ("[]", "not a model's config")])
def test_a_bad_config_is_refused(tmp_path, content, message):
    (tmp_path / "shape.json").write_text(content)
    with pytest.raises(UserError, match=message), dummy_model(str(tmp_path / "shape.json")):
        pass


def test_a_miss_is_reported_as_a_miss(tmp_path, capsys):
    rows = [
        Row("slow", 103, "stock", 100, "ms", at_most=1.02),
        Row("soon", 10, "stock", 40, "ms", at_least=3, sooner=True),
        Row("free", 1, "stock", 2, "B"),
    ]
    results = report.as_json({}, rows)["rows"]
    assert [(row["ratio"], row["met"]) for row in results] == [(1.03, False), (4, True), (0.5, None)]
    report.print_rows("title", rows)
    assert capsys.readouterr().out.count("MISSED") == 1
    report.plot_rows(tmp_path / "rows.svg", "title", rows)
    assert "4x sooner" in (tmp_path / "rows.svg").read_text()


def run_bench(tmp_path, suite, *argv):
    program = ["benchmarks"] if suite == "host" else ["vllm_sink.tools", "bench", suite]
    command = [sys.executable, "-m", *program, "--json", *argv]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Baseline" in done.stderr
    assert (tmp_path / f"bench-{suite}.png").read_bytes().startswith(b"\x89PNG")
    rows = json.loads(done.stdout)["rows"]
    assert all(row["value"] > 0 and row["baseline"] > 0 for row in rows)
    return rows


@pytest.mark.slow
def test_the_serving_suite_measures_every_row(tmp_path):
    assert tuple(serving.GROUPS) == bench.GROUPS["serving"]
    rows = run_bench(tmp_path, "serving", "--batches", "2")
    assert len(rows) == 15
    (held,) = [row for row in rows if row["measure"] == "Streams held at 8k tokens"]
    assert (held["value"] > 40, held["baseline"]) == (True, 1)


@pytest.mark.slow
def test_the_host_suite_measures_every_row(tmp_path):
    rows = run_bench(tmp_path, "host", "--shrink", "32")
    assert len(rows) == 26
    assert [row["met"] for row in rows if row["unit"] in ("tokens", "blocks")] == [True, True]


@pytest.mark.slow
@pytest.mark.extra
def test_baselines_run_on_the_policys_backend_and_on_their_own(monkeypatch):
    sink, started = Setups.sink, []
    monkeypatch.setattr(
        Setups, "sink", lambda *args, **kwargs: sink(*args, **kwargs).on_backend("TRITON_ATTN")
    )
    monkeypatch.setattr(
        serving, "attention_backend", lambda server: started.append(attention_backend(server)) or started[-1]
    )
    with dummy_model("tiny") as model:
        same, default = serving.measure(model, 128, [1], ["--dtype=float32"], ["shared"])
    assert started == ["TRITON_ATTN", "CUSTOM", "TRITON_ATTN"]
    assert (same.value, "CUSTOM" in same.against) == (default.value, False)
    assert default.against.endswith(", on CUSTOM")


@pytest.mark.slow
def test_the_locomo_benchmark_finds_evidence_by_recall(tmp_path):
    texts = ["Hi.", "Hi.", "I adopted a parrot.", *(f"Nice day, number {day}." for day in range(60))]
    turns = [{"speaker": "AB"[n % 2], "dia_id": f"D1:{n}", "text": text} for n, text in enumerate(texts)]
    asked = [("Who has a parrot?", "D1:2"), ("Which pet?", "D1:2"), ("And last?", "D1:62"), ("Lost?", "D9:9")]
    questions = [{"question": question, "evidence": [evidence]} for question, evidence in asked]
    chat = {"speaker_a": "A", "speaker_b": "B", "session_1_date_time": "May", "session_1": turns}
    (tmp_path / "chats.json").write_text(json.dumps([{"conversation": chat, "qa": questions}]))
    command = [
        sys.executable,
        "-m",
        "benchmarks.locomo",
        tmp_path / "chats.json",
        "--window=256",
        "--recall-tokens=96",
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout) == {"questions": 3, "window": 1 / 3, "recall": 2 / 3}
