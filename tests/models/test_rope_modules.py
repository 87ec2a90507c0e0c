"""The exact RoPE modules against the stock ones that they replace."""

from types import SimpleNamespace

import pytest
import torch
from families import LLAMA3, SERVED, YARN, longrope, make_model, rope
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import CompilationConfig, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.rotary_embedding import get_rope

from vllm_sink.kernels.rotation import turns_per_token
from vllm_sink.worker.rope.fit import best_fit, candidate_rotations
from vllm_sink.worker.rope.native import ExactNativeRope
from vllm_sink.worker.rope.probe import probe_positions
from vllm_sink.worker.rope.spectrum import Spectrum, UnsupportedRope, sample_positions
from vllm_sink.worker.rope.transformers import ExactTransformersRope

CPU = torch.device("cpu")
LENGTH = 64
NEAR = torch.arange(LENGTH)
NATIVE = {
    "default": rope(),
    "partial": rope(partial_rotary_factor=0.5),
    "llama3": LLAMA3,
    "yarn": YARN,
    "linear": rope("linear", factor=3.0),
    "ntk": rope("ntk", factor=2.0),
    "dynamic": rope("dynamic", factor=2.0, max_trained_positions=32),
    "dynamic-alpha": rope("dynamic", alpha=100.0),
    "longrope": longrope(8),
    "proportional": rope("proportional", partial_rotary_factor=0.5),
    "mrope": rope(mrope_section=[2, 3, 3]),
}


@pytest.fixture(scope="module")
def config():
    config = VllmConfig(
        device_config=DeviceConfig("cpu"), compilation_config=CompilationConfig(custom_ops=["none"])
    )
    config.model_config = SimpleNamespace(max_model_len=LENGTH)
    return config


@pytest.fixture(autouse=True)
def in_a_step(config):
    with set_current_vllm_config(config), set_forward_context(None, config):
        yield


def native(kind, neox=True, length=LENGTH):
    stock = get_rope(16, LENGTH, neox, NATIVE[kind]["rope_parameters"])
    return stock, ExactNativeRope(stock, length, CPU)


def turn(module, positions):
    """One query of two heads and one key, at each position."""
    query, key = torch.randn(48, generator=torch.Generator().manual_seed(0)).split([32, 16])
    return module(positions, query.repeat(len(positions), 1), key.repeat(len(positions), 1))


def scores(module, positions):
    query, key = turn(module, positions)
    return query[:, :16] @ key.T


@pytest.mark.parametrize("kind", NATIVE)
@pytest.mark.parametrize("offset", [0, 2**20, 2**24 + 1, 2**30 - LENGTH])
def test_native_scores_equal_stock_at_any_offset(kind, offset):
    stock, exact = native(kind)
    torch.testing.assert_close(scores(exact, NEAR + offset), scores(stock, NEAR), atol=5e-5, rtol=0)


@pytest.mark.parametrize("neox", [True, False])
def test_native_pairing_is_kept_and_recognised(neox):
    stock, exact = native("partial", neox)
    torch.testing.assert_close(turn(exact, NEAR), turn(stock, NEAR), atol=2e-5, rtol=0)
    positions = probe_positions(2**30)
    seen = [heads.view(len(positions), -1, 16) for heads in turn(exact, positions)]
    rotation, error = best_fit(candidate_rotations([exact.cos_sin.turns]), seen, positions)
    assert (len(rotation.turns), rotation.interleaved) == (4, not neox)
    assert error < 1e-6


def test_frequencies_are_the_models_own_to_the_last_bit():
    stock = get_rope(128, 4096, True, {"rope_type": "default", "rope_theta": 10_000.0})
    own = turns_per_token(stock._compute_inv_freq(stock.base))
    read = ExactNativeRope(stock, 4096, CPU).cos_sin.turns
    assert torch.equal(read[:32], own[:32])
    assert ((read - own).abs() <= own >> 22).all()


def test_turning_back_does_not_apply_yarns_magnitude_again():
    _, exact = native("yarn")
    assert exact.cos_sin.magnitude > 1.1
    keys = turn(exact, NEAR + 2**24)[1][:, None]
    rotation = candidate_rotations([exact.cos_sin.turns])[0]
    shifted = rotation.apply(keys, torch.full_like(NEAR, -(2**24)))
    torch.testing.assert_close(shifted.norm(dim=-1), keys.norm(dim=-1))
    torch.testing.assert_close(shifted, turn(exact, NEAR)[1][:, None])


def test_native_longrope_takes_short_factors_for_a_short_cache():
    stock, exact = native("longrope", length=32)
    assert stock.use_long_rope
    torch.testing.assert_close(exact.table(NEAR[:32], torch.float32)[1], stock.long_short_cos_sin_cache[:32])


def test_native_takes_mrope_positions_of_text():
    stock, exact = native("mrope")
    query, key = torch.randn(2, LENGTH, 16)
    expected = stock(NEAR.repeat(3, 1), query, key)
    torch.testing.assert_close(exact(NEAR.repeat(3, 1), query, key), expected, atol=2e-5, rtol=0)


def test_native_rotates_a_query_without_a_key():
    stock, exact = native("default")
    query = torch.randn(LENGTH, 32)
    torch.testing.assert_close(exact(NEAR, query.clone()), stock(NEAR, query), atol=2e-5, rtol=0)


def test_native_leaves_the_shared_stock_module_alone():
    stock, _ = native("dynamic", length=4 * LENGTH)
    assert stock.max_position_embeddings == len(stock.cos_sin_cache) == LENGTH


def test_reading_the_table_directly_is_refused():
    with pytest.raises(UnsupportedRope, match="reads vLLM's RoPE table"):
        _ = native("default")[1].cos_sin_cache


def test_angles_that_bend_with_position_are_refused():
    positions = sample_positions(100)
    angles = positions.clamp(max=80)[:, None] * torch.tensor([1.0, 0.1])
    with pytest.raises(UnsupportedRope, match="not proportional"):
        Spectrum.read(positions, angles.cos(), angles.sin())


class CosineCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator is torch.ops.aten.cos.default
        return operator(*args, **kwargs or {})


def test_native_table_is_made_once_a_step(config):
    _, exact = native("default")
    positions = NEAR.clone()
    with CosineCounter() as cosines:
        first_step = [turn(exact, positions) for _layer in range(8)]
    assert cosines.count == 1
    positions += 1
    with set_forward_context(None, config):
        torch.testing.assert_close(turn(exact, positions)[0][:-1], first_step[0][0][1:])


@pytest.mark.parametrize(
    ("kind", "neox"), [("yarn", True), ("yarn", False), ("partial", True), ("partial", False)]
)
def test_native_compiles_to_one_graph_for_any_batch(kind, neox):
    _, exact = native(kind, neox)
    compiled = torch.compile(exact, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(turn(compiled, NEAR + 2**24), turn(exact, NEAR + 2**24))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(turn(compiled, NEAR[:7] + 5), turn(exact, NEAR[:7] + 5))


def transformers(family, dtype=torch.float32):
    stock = make_model(*SERVED[family]).get_decoder().rotary_emb
    return stock, ExactTransformersRope(stock, LENGTH, CPU, SimpleNamespace(dtype=dtype, uses_mrope=False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "layer_type"),
    [
        *((name, ()) for name in ("llama3", "llama-dynamic", "qwen2-yarn", "phi4-mini", "gpt-j", "cohere2")),
        ("gemma3", ("sliding_attention",)),
        ("gemma3", ("full_attention",)),
        ("olmo3", ("full_attention",)),
    ],
)
def test_transformers_outputs_keep_their_values_layout_and_dtype(family, layer_type, dtype):
    stock, exact = transformers(family, dtype)
    arguments = torch.zeros(1, dtype=dtype), NEAR[None], *layer_type
    tolerance = max(1e-5, torch.finfo(dtype).eps)
    torch.testing.assert_close(exact(*arguments), stock(*arguments), atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", ["llama-dynamic", "phi3"])
def test_transformers_frequencies_do_not_follow_the_batch(family):
    """Stock modules rescale everything by the furthest position in the call."""
    _, exact = transformers(family)
    compiled = torch.compile(exact, fullgraph=True, backend="aot_eager")
    alone = exact(torch.zeros(1), torch.tensor([[5]]))[0]
    beside_a_long_stream = compiled(torch.zeros(1), torch.tensor([[5, 2**24]]))[0]
    torch.testing.assert_close(beside_a_long_stream[:, :1], alone)
