"""A model wide enough for packed weights, on this CPU and as it would run on others."""

import pytest
import torch
from support.engine import Engine, Remote
from support.exactness import TOLERANCE, oracle_errors
from support.tiny import random_tokens, tiny_model

POLICY = {"sink_tokens": 4, "window": 60}
AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2"}


def _leave_x86():
    from vllm_sink.cpu import linear

    linear.IS_X86 = False


def _kept_weights(llm):
    from vllm.model_executor.layers.linear import LinearBase

    model = llm.llm_engine.model_executor.driver_worker.model_runner.get_model()
    return sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, LinearBase))


@pytest.mark.parametrize(
    ("dtype", "options", "mean_error"),
    [
        ("float32", {}, TOLERANCE / 10),
        ("bfloat16", {}, 0.03),
        ("bfloat16", {"env": AVX2_ONLY}, 0.03),
        pytest.param("float16", {}, 0.004, marks=pytest.mark.slow),
        pytest.param("bfloat16", {"env": AVX2_ONLY, "setup": _leave_x86}, 0.03, marks=pytest.mark.slow),
    ],
)
def test_logprobs_follow_the_oracle(dtype, options, mean_error):
    model = tiny_model(hidden_size=256, intermediate_size=256, initializer_range=0.075)
    with Engine(model, POLICY, dtype=dtype, **options) as engine:
        prompts = [random_tokens(300), random_tokens(50, seed=1)]
        results = engine.generate(prompts, pins=[4, 40], prompt_logprobs=0, max_tokens=70)
        assert engine.call(_kept_weights) == 0
    for result, pin in zip(results, [4, 40], strict=True):
        assert oracle_errors(model, result, pin, POLICY["window"]).mean() < mean_error
        assert oracle_errors(model, result, 0, POLICY["window"]).mean() > 3 * mean_error


def _multiply(weight, bias, x):
    from vllm_sink.cpu.linear import choose_kernel

    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    choose_kernel(lambda *args: None, layer, remove_weight=False)
    return layer.cpu_linear(x, layer.weight, bias)


@pytest.mark.parametrize("env", [{}, AVX2_ONLY])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_bias_and_strided_rows_are_multiplied_rightly(dtype, env):
    torch.manual_seed(0)
    weight, bias, x = (
        t.to(dtype) for t in (torch.randn(301, 259) / 16, torch.randn(301), torch.randn(2, 5, 300))
    )
    with Remote(env) as child:
        result = child.call(lambda: _multiply(weight, bias, x[..., 7:266]))
    expected = x[..., 7:266].double() @ weight.double().T + bias
    torch.testing.assert_close(result, expected.to(dtype))
