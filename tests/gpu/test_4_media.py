"""Streams of images and clips, under the default CUDA graphs and torch.compile."""

import pytest
from media.streams import Stream, errors, generate
from models.families import with_heads_of_32
from serving import SINKS, TOLERANCE
from support.devices import gpu_generation
from support.engine import Engine
from support.media_models import media_model

pytestmark = pytest.mark.gpu

WINDOW = 51


@pytest.mark.parametrize(
    ("family", "dtype", "flash_version", "control"),
    [
        ("qwen3-vl", "float16", None, "closes_gap"),
        ("gemma3", "float32", None, "sees_ahead"),
        ("gemma3", "float16", 4, "sees_ahead"),
    ],
)
def test_a_stream_matches_the_oracle(family, dtype, flash_version, control):
    if flash_version and int(gpu_generation()) not in (9, 10):
        pytest.skip("this GPU has no FlashAttention 4")
    model, stream = media_model(family, with_heads_of_32), Stream.of(family, 9)
    options = {"dtype": dtype, "block_size": 64, "max_num_batched_tokens": 72, "gpu_memory_utilization": 0.05}
    options["attention_config"] = {"flash_attn_version": flash_version}
    with Engine(model, {"sink_tokens": SINKS, "window": WINDOW}, on_gpu=True, **options) as engine:
        (result,) = generate(engine, stream, prompt_logprobs=0, max_tokens=WINDOW + 5)
    error = errors(model, stream, result, SINKS, WINDOW).mean()
    assert error < TOLERANCE
    assert error < errors(model, stream, result, SINKS, WINDOW, **{control: False}).mean() / 2
