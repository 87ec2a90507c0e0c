import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import run_command
from safetensors.numpy import save_file
from support.engine import Engine
from support.oracle import load_model
from support.tiny import tiny_model

from vllm_sink.tools.plan import size

POOL_BYTES, PIN, WINDOW = 2**24, 21, 100
LOCAL, GLOBAL = "sliding_attention", "full_attention"
MODELS = {
    "llama": {},
    "gemma2": {
        "head_dim": 32,
        "tie_word_embeddings": True,
        "sliding_window": 24,
        "num_hidden_layers": 3,
        "layer_types": [LOCAL, GLOBAL, LOCAL],
    },
}


def plan(model, *flags, memory="1GiB"):
    return run_command("plan", model, "--gpu-memory", memory, *flags)


@pytest.mark.parametrize("model_type", MODELS)
def test_the_count_is_that_of_a_real_engine(model_type):
    model = tiny_model(model_type, **MODELS[model_type])
    flags = ["--pin", PIN, "--windows", WINDOW, "--json", "--", "--kv-cache-memory-bytes", POOL_BYTES]
    _, row = plan(model, *flags, "--dtype", "float32").json()["rows"]
    policy = {"sink_tokens": PIN, "window": WINDOW}
    with Engine(model, policy, kv_cache_memory_bytes=POOL_BYTES, block_size=None) as engine:
        logged = re.search(r"([\d,]+) KV bytes a stream, ([\d,]+) streams fit", engine.log)
    assert logged.groups() == (f"{row['stream_bytes']:,}", f"{row['streams']:,}")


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
        (["--", "--pipeline-parallel-size", 2], "cannot size pipeline stages"),
    ],
)
def test_a_mistake_gets_one_line(flags, cause):
    assert cause in plan(tiny_model(), *flags).refusal()


def test_sizes():
    assert [size("80GiB"), size("24 GB"), size("1.5tib")] == [80 * 2**30, 24 * 10**9, 3 * 2**39]
