import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import run_command
from models.attention_variants import VARIANTS
from models.families import GQA, SERVED, save_model
from safetensors.numpy import save_file
from support.engine import Engine, EngineError
from support.oracle import load_model
from support.tiny import random_tokens, tiny_model

from vllm_sink.tools.plan import size

POOL_BYTES, PIN, WINDOW = 2**24, 21, 100
POLICY = {"sink_tokens": PIN, "window": WINDOW}
MODELS = {
    **{
        name: SERVED[name] for name in ("llama3", "gemma2", "gemma4", "qwen3-next", "nemotron-h", "falcon-h1")
    },
    **{name: VARIANTS[name] for name in ("deepseek-v3", "llama4", "mimo-v2")},
}
QUICK = ("llama3", "nemotron-h")


def plan(model, *flags, memory="1GiB"):
    return run_command("plan", model, "--gpu-memory", memory, *flags)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in MODELS]
)
def test_the_count_is_that_of_a_real_engine(name, tmp_path):
    model, ranks = save_model(tmp_path, *MODELS[name]), 2 if name == "falcon-h1" else 1
    flags = ["--pin", 5, "--windows", 43, "--json", "--", "--kv-cache-memory-bytes", POOL_BYTES]
    _, row = plan(model, *flags, "--dtype", "float32", "--tensor-parallel-size", ranks).json()["rows"]
    options = {"kv_cache_memory_bytes": POOL_BYTES, "block_size": None, "tensor_parallel_size": ranks}
    with Engine(model, {"sink_tokens": 5, "window": 43}, **options) as engine:
        logged = re.search(r"([\d,]+) KV bytes a stream, ([\d,]+) streams fit", engine.log)
    assert logged.groups() == (f"{row['stream_bytes']:,}", f"{row['streams']:,}")


@pytest.mark.parametrize("model_type", ["gpt2", "hunyuan_v1_dense"])
def test_a_model_is_refused_as_at_start_up(model_type, tmp_path):
    model = save_model(tmp_path, model_type, GQA)
    with pytest.raises(EngineError) as refusal:
        Engine(model, POLICY).close()
    assert plan(model).refusal().removeprefix("vllm-sink: ") == str(refusal.value).removeprefix(
        "PolicyError: "
    )


@pytest.mark.parametrize("place", ["idle_chats", pytest.param("parked_chats", marks=pytest.mark.slow)])
def test_as_many_chats_as_it_counts_stay_warm_beside_their_shared_pin(place):
    model, opening = tiny_model(), random_tokens(64)
    options = {"kv_cache_memory_bytes": 2**20, "max_num_batched_tokens": 64, "block_size": 16}
    options |= {"kv_offloading_size": 2**-9} if place == "parked_chats" else {}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    asked = ["--shared-pin", len(opening), "--pin", PIN, "--windows", WINDOW, "--json"]
    count = plan(model, *asked, "--", *flags, "--dtype=float32").json()["rows"][1][place]

    def num_warm(engine, num_chats):
        chats = [opening + random_tokens(384, seed=f"{num_chats} {n}") for n in range(num_chats)]
        turns = [engine.generate([chat], pins=[len(opening) + PIN])[0] for chat in chats * 2]
        return sum(turn.num_cached_tokens > 400 for turn in turns)

    with Engine(model, {"window": WINDOW}, **options) as engine:
        assert num_warm(engine, count) == count >= 4
        assert num_warm(engine, count + count // 2) < count


def test_full_attention_is_counted_at_the_length_of_the_users_streams():
    whole, _, _ = plan(tiny_model(), "--windows", WINDOW, 400, "--json").json()["rows"]
    full, small, large = plan(
        tiny_model(), "--windows", WINDOW, 400, "--stream-length", 320, "--json"
    ).json()["rows"]
    assert (
        full["stream_bytes"]
        == large["stream_bytes"]
        == whole["stream_bytes"] * 320 // 512
        > small["stream_bytes"]
    )


def test_a_pin_above_the_default_ceiling_is_pointed_out():
    printed = " ".join(plan(tiny_model(), "--shared-pin", 104, "--windows", WINDOW, 200).stdout.split())
    assert re.findall(r"window of (\d+), a chat may pin only (\d+).*?-tokens (\d+)", printed) == [
        ("100", "100", "120")
    ]


def test_the_default_windows_include_those_that_need_a_higher_ceiling():
    model = tiny_model(max_position_embeddings=8192)
    rows = plan(model, "--pin", 1500, "--json").json()["rows"][1:]
    assert [(row["window"], row["default_ceiling"]) for row in rows] == [(1008, 1008), (4080, 4080)]


def test_the_config_alone_gives_weights_pool_and_full_attention(tmp_path):
    shutil.copy(Path(tiny_model(), "config.json"), tmp_path)
    flags = ["--reserve", "24MiB", "--json", "--", "--dtype", "bfloat16", "--tensor-parallel-size", 2]
    result = plan(tmp_path, *flags).json()
    assert result["weight_bytes"] == load_model(tiny_model()).num_parameters() * 2 // 2
    assert result["pool_bytes"] == 1000 * 2**20 - result["weight_bytes"]
    # Two layers, keys and values, one head of 16 channels on each GPU, two bytes each.
    token_bytes = 2 * 2 * 16 * 2
    full, windowed = result["rows"]
    assert full["stream_bytes"] == 512 * token_bytes
    assert full["streams"] == (result["pool_bytes"] - 64 * token_bytes) // full["stream_bytes"]
    assert windowed["streams"] > full["streams"]


def test_quantized_weights_are_sized_from_their_files(tmp_path):
    config = json.loads(Path(tiny_model(), "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "Add --weights" in plan(tmp_path).refusal()
    save_file({"weight": np.zeros(12_345, np.int8)}, tmp_path / "model.safetensors")
    assert plan(tmp_path, "--json").json()["weight_bytes"] == 12_345


def test_default_windows_fit_a_model_whose_layers_all_slide():
    model = tiny_model("mistral", sliding_window=4096, max_position_embeddings=32768)
    assert [row["window"] for row in plan(model, "--json").json()["rows"]] == [None, 1008, 4080]


@pytest.mark.parametrize(
    ("memory", "flags", "sequences"),
    [("24GiB", [], 256), ("80GiB", [], 1024), ("80GiB", ["--max-num-seqs=88"], 88)],
)
def test_host_memory_follows_the_sequences_that_the_gpu_would_serve(memory, flags, sequences):
    _, row = plan(tiny_model(), "--windows", WINDOW, "--json", "--", *flags, memory=memory).json()["rows"]
    assert row["host_bytes"] == 4 * sequences * 2**20


def test_a_row_that_would_not_start_says_so():
    flags = ["--windows", 16, "--", "--kv-cache-memory-bytes", 120_000, "--max-num-batched-tokens", 16]
    rows = plan(tiny_model(), *flags).stdout.splitlines()
    assert "does not start" in next(row for row in rows if "full attention" in row)
    assert "does not start" not in next(row for row in rows if "window 16" in row)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--weights", "2GiB"], "leave no room"),
        (["--windows", 4096], "more than the 512"),
        (["--stream-length", 513], "at most the 512"),
        (["--", "--pipeline-parallel-size", 2], "cannot size pipeline stages"),
    ],
)
def test_a_mistake_gets_one_line(flags, cause):
    assert cause in plan(tiny_model(), *flags).refusal()


def test_sizes():
    assert [size("80GiB"), size("24 GB"), size("1.5tib")] == [80 * 2**30, 24 * 10**9, 3 * 2**39]
