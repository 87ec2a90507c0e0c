"""Where particular models meet particular parts of the engine."""

import pytest
import torch
from families import QWEN3_5, QWEN_VISION, SERVED, save_model, with_vision
from support.engine import Engine
from support.exactness import assert_exact
from support.tiny import random_tokens

SINKS, WINDOW = 5, 43
POLICY = {"sink_tokens": SINKS, "window": WINDOW}


@pytest.fixture(scope="module")
def hybrid_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("hybrid"), *SERVED["qwen3.5"])


@pytest.mark.parametrize("family", ["qwen3.5", "nemotron-h", pytest.param("lfm2", marks=pytest.mark.slow)])
def test_a_hybrid_resumes_from_cached_blocks_and_recurrent_state(family, tmp_path):
    model = save_model(tmp_path, *SERVED[family])
    with Engine(model, POLICY, language_model_only=True) as engine:
        (first,) = engine.generate([random_tokens(200)])
        (second,) = engine.generate([first.token_ids + random_tokens(40, seed=1)], max_tokens=2)
    assert second.num_cached_tokens >= 192
    assert_exact(model, second, SINKS, WINDOW)


def project_both_ways(worker):
    """The fused GPU kernel is written in Triton, so the interpreter can run it."""
    from vllm.forward_context import set_forward_context

    from vllm_sink.worker.rope.fused_qwen import adapt_fused_kernel

    block = next(m for m in worker.get_model().modules() if type(m).__name__ == "Qwen3NextAttention")
    positions = torch.tensor([0, 3, 2**20 + 1, 2**29 + 1])
    qkv = torch.randn(len(positions), 2 * block.q_size + 2 * block.kv_size).half()
    with torch.inference_mode(), set_forward_context(None, worker.vllm_config):
        plain = block._project_qkv_gate(qkv, positions)
        block.use_fused_qk_norm_rope_gate = True
        adapt_fused_kernel(block)
        return plain, block._project_qkv_gate(qkv, positions)


@pytest.mark.slow
def test_qwens_fused_kernel_gets_the_exact_table(hybrid_model):
    with Engine(hybrid_model, POLICY, dtype="float16", language_model_only=True) as engine:
        ((plain, fused),) = engine.call(lambda llm: llm.collective_rpc(project_both_ways))
    torch.testing.assert_close(fused, plain, atol=5e-3, rtol=2e-3)


@pytest.mark.slow
def test_dynamic_rope_stays_compiled(tmp_path):
    """Stock vLLM gives up torch.compile when the length limit lets dynamic RoPE rescale."""
    model = save_model(tmp_path, *SERVED["llama-dynamic"])
    with Engine(model, POLICY, env={"VLLM_CPU_CI_ENV": "1"}, compilation_config={"mode": 3}) as engine:
        (result,) = engine.generate([random_tokens(200)], prompt_logprobs=0, max_tokens=3)
        assert engine.call(lambda llm: llm.apply_model(lambda model: model.model.compiled)) == [True]
    assert_exact(model, result, SINKS, WINDOW)


@pytest.mark.slow
def test_dummy_weights_start(tmp_path):
    """Their activations underflow in float16, which must not look like a model that fits no rotation."""
    model = save_model(tmp_path, *SERVED["llama2"])
    with Engine(model, POLICY, load_format="dummy", dtype="float16", max_num_batched_tokens=8) as engine:
        assert len(engine.generate([random_tokens(9)], max_tokens=2)[0].output) == 2


@pytest.mark.slow
def test_a_hybrid_starts_with_its_own_draft_layer(tmp_path):
    """CPU mode cannot run it, but start-up learns the draft's rotation and converts its layer."""
    settings = with_vision({**QWEN3_5, "mtp_num_hidden_layers": 1}, **QWEN_VISION)
    options = {"load_format": "dummy", "speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    options["language_model_only"] = True
    with Engine(save_model(tmp_path, "qwen3_5", settings), POLICY, **options) as engine:
        assert engine.call(lambda llm: llm.collective_rpc(rotated_pairs_by_layer)) == [[4, 4]]


def rotated_pairs_by_layer(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    return [len(layer.impl.pinned.rotation.turns) for layer in layers if hasattr(layer, "impl")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "parallelism"), [("gemma3", "pipeline_parallel_size"), ("mixtral", "tensor_parallel_size")]
)
def test_each_rank_learns_its_own_layers(family, parallelism, tmp_path):
    """One Gemma stage has only a local layer, and the other no embedding. Mixtral's experts are sharded."""
    model = save_model(tmp_path, *SERVED[family])
    with Engine(model, POLICY, **{parallelism: 2}) as engine:
        (result,) = engine.generate([random_tokens(200)], prompt_logprobs=0, max_tokens=2)
    assert_exact(model, result, SINKS, WINDOW)
