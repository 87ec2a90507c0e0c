"""vLLM's engine features with the policy on, against the oracle."""

import asyncio
import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.engine import Engine, Remote, Result, sampling_params
from support.exactness import TOLERANCE, assert_exact, oracle_error, oracle_errors
from support.inside import scheduler_of
from support.oracle import load_model
from support.tiny import DEFAULTS, random_tokens, tiny_model

SINKS, WINDOW = 5, 40
POLICY = {"sink_tokens": SINKS, "window": WINDOW}
# The last passes the horizon.
PROMPTS = [random_tokens(length, length) for length in (30, 150, 700)]
PINS = [SINKS, 20, 9]


def assert_all_exact(engine, model, max_tokens=24, **options):
    for pin, result in zip(PINS, engine.generate(PROMPTS, pins=PINS, max_tokens=max_tokens), strict=True):
        assert_exact(model, result, pin, WINDOW, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        pytest.param({"pipeline_parallel_size": 2, "async_scheduling": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_parallel_workers(options):
    model = tiny_model()
    with Engine(model, POLICY, max_num_batched_tokens=64, **options) as engine:
        assert_all_exact(engine, model)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_torch_compile(model_type):
    model = tiny_model(model_type, head_dim=16)
    with Engine(model, POLICY, compilation_config={"mode": 3}) as engine:
        assert engine.call(lambda llm: int(llm.llm_engine.vllm_config.compilation_config.mode)) > 0
        assert_all_exact(engine, model)


def test_lora_and_base_requests(tmp_path):
    from vllm.lora.request import LoRARequest

    model, rank = tiny_model(), 8
    merged, weights = copy.deepcopy(load_model(model)), {}
    for name, module in merged.named_modules():
        if name.endswith(("q_proj", "k_proj")):
            down, up = torch.randn(rank, module.in_features) / 8, torch.randn(module.out_features, rank) / 8
            down, up = down.bfloat16().float(), up.bfloat16().float()
            weights |= {
                f"base_model.model.{name}.lora_A.weight": down,
                f"base_model.model.{name}.lora_B.weight": up,
            }
            module.weight.data += up @ down
    save_file(weights, tmp_path / "adapter_model.safetensors")
    adapter = {"r": rank, "lora_alpha": rank, "target_modules": ["q_proj", "k_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    with Engine(model, POLICY, enable_lora=True, max_lora_rank=rank) as engine:
        request = LoRARequest("adapter", 1, str(tmp_path))
        adapted = engine.generate(PROMPTS, max_tokens=10, lora_request=request)
        plain = engine.generate(PROMPTS, max_tokens=10)
    for with_adapter, without in zip(adapted, plain, strict=True):
        assert_exact(merged, with_adapter, SINKS, WINDOW)
        assert_exact(model, without, SINKS, WINDOW)
        assert oracle_error(model, with_adapter, SINKS, WINDOW) > 100 * TOLERANCE


def test_weights_quantised_to_fp8(tmp_path):
    model = tiny_model()
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    dequantised, weights = copy.deepcopy(load_model(model)), load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[name].abs().amax(dim=1, keepdim=True) / 448
        weights[name], weights[f"{name}_scale"] = (weights[name] / scale).to(torch.float8_e4m3fn), scale
        dequantised.get_parameter(name).data = weights[name].float() * scale
    save_file(weights, tmp_path / "model.safetensors")
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
    config = copy.deepcopy(dequantised.config)
    config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"all": scheme},
        "ignore": ["lm_head"],
    }
    config.save_pretrained(tmp_path)
    # vLLM takes quantised weights with 16-bit activations only.
    with Engine(tmp_path, POLICY, linear_backend="torch", dtype="float16") as engine:
        (result,) = engine.generate(PROMPTS[1:2], max_tokens=10, prompt_logprobs=0)
    assert (
        oracle_error(dequantised, result, SINKS, WINDOW)
        < 0.02
        < oracle_error(model, result, SINKS, WINDOW) / 5
    )


def test_full_layers_keep_everything():
    model = tiny_model(num_hidden_layers=3)
    with Engine(model, {**POLICY, "full_layers": [1]}, max_num_batched_tokens=64) as engine:
        assert engine.call(lambda llm: scheduler_of(llm).max_model_len) == DEFAULTS["max_position_embeddings"]
        prompt = random_tokens(480)
        for pin in (SINKS, 20, SINKS):
            (result,) = engine.generate([prompt], pins=[pin], max_tokens=8)
            assert_exact(model, result, pin, WINDOW, full_layers=[1])
    assert result.num_cached_tokens >= 480 - 16
    assert oracle_error(model, result, SINKS, WINDOW) > 100 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"dtype": "float16"}, {"dtype": "bfloat16"}, {"kv_cache_dtype": "fp8"}], ids=str
)
def test_low_precision_error_does_not_grow_over_ten_thousand_evictions(options):
    model = tiny_model()
    with Engine(model, POLICY, **options) as engine:
        (result,) = engine.generate([random_tokens(10_500)], prompt_logprobs=0)
    errors = oracle_errors(model, result, SINKS, WINDOW)
    assert errors[-2000:].mean() < 1.2 * errors[100:2100].mean() < 0.15


def stream_input(model, chunks, pin):
    """The tokens and logprobs of all turns."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.engine.protocol import StreamingInput
    from vllm.sampling_params import RequestOutputKind
    from vllm.v1.engine.async_llm import AsyncLLM

    params = sampling_params(pin, max_tokens=6, output_kind=RequestOutputKind.DELTA)

    async def inputs():
        for chunk in chunks:
            yield StreamingInput({"prompt_token_ids": chunk})

    async def run():
        policy = {"kv_policy": {"name": "sink", **POLICY}}
        args = AsyncEngineArgs(
            model, dtype="float32", block_size=16, kv_cache_memory_bytes=2**26, additional_config=policy
        )
        engine, chosen = AsyncLLM.from_engine_args(args), []
        async for output in engine.generate(inputs(), params, "session"):
            completion = output.outputs[0]
            chosen += [
                (id_, entry[id_].logprob)
                for id_, entry in zip(completion.token_ids, completion.logprobs or (), strict=True)
            ]
        engine.shutdown()
        return chosen

    return asyncio.run(run())


def test_streaming_input():
    model, pin = tiny_model(), 20
    chunks = [random_tokens(length, length) for length in (8, 70, 3, 900, 20)]
    with Remote() as child:
        chosen = child.call(stream_input, model, chunks, pin)
    assert len(chosen) == 6 * len(chunks)
    history = []
    for turn, chunk in enumerate(chunks):
        tokens, logprobs = map(list, zip(*chosen[6 * turn : 6 * turn + 6], strict=True))
        assert_exact(model, Result(history + chunk, tokens, [], logprobs, 0), pin, WINDOW)
        # vLLM drops each turn's last sampled token.
        history += chunk + tokens[:-1]
