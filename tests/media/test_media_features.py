"""Media beside the engine's other features."""

import base64
import io

import pytest
import soundfile
import torch
from models.families import with_heads_of_32
from server.chatting import assistant, result_of, user
from support.cpu_flash_attention import use_flash_attention
from support.engine import Engine, EngineError, sampling_params, to_result
from support.exactness import TOLERANCE
from support.inside import impl_names, scheduler_of
from support.media_models import FAMILIES, SAMPLING_RATE, image, media_model, sound
from support.media_oracle import media_logprobs, processed
from support.oracle import load_model
from support.server import serve

from media.streams import Stream, error, generate
from media.watching import chat

pytestmark = pytest.mark.slow

SINKS, WINDOW = 5, 51
POLICY = {"sink_tokens": SINKS, "window": WINDOW}


@pytest.mark.parametrize("family", ["qwen3-vl", "gemma3"])
def test_a_request_that_fits_the_cache_gets_the_logprobs_of_stock(family):
    model, stream, logprobs = media_model(family, max_position_embeddings=96), Stream.of(family, 2), []
    for policy in ({**POLICY, "window": 90}, None):
        with Engine(model, policy) as engine:
            (result,) = generate(engine, stream, prompt_logprobs=0, max_tokens=3)
        logprobs.append(result.prompt_logprobs + result.output_logprobs)
    assert logprobs[0] == pytest.approx(logprobs[1], abs=TOLERANCE)


@pytest.mark.parametrize("family", ["qwen3-vl", "gemma3"])
def test_triton_attention(family):
    model, stream = media_model(family, with_heads_of_32), Stream.of(family, 5)
    with Engine(model, POLICY, attention_backend="TRITON_ATTN", max_num_batched_tokens=72) as engine:
        assert "SinkTritonImpl" in engine.call(impl_names)
        (result,) = generate(engine, stream, prompt_logprobs=0, max_tokens=3)
    assert error(model, stream, result, SINKS, WINDOW) < TOLERANCE


def test_gemmas_mask_on_flash_attention():
    model, stream = media_model("gemma3"), Stream.of("gemma3", 7)
    with Engine(model, POLICY, setup=lambda: use_flash_attention(4), max_num_batched_tokens=72) as engine:
        assert "SinkFlashAttentionImpl" in engine.call(impl_names)
        (result,) = generate(engine, stream, prompt_logprobs=0, max_tokens=3)
    assert error(model, stream, result, SINKS, WINDOW) < TOLERANCE
    assert error(model, stream, result, SINKS, WINDOW, sees_ahead=False) > 100 * TOLERANCE


@pytest.fixture(scope="module")
def model():
    return media_model("qwen3-vl", max_position_embeddings=96)


@pytest.fixture(scope="module")
def crowded(model):
    """It speculates, in a pool that is too small for all its streams."""
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    options = {"max_num_batched_tokens": 40, "num_gpu_blocks_override": 16, "speculative_config": ngram}
    with Engine(model, POLICY, **options) as engine:
        yield engine


def count_preemptions(llm):
    scheduler = scheduler_of(llm)
    preempt, llm.preempted = scheduler._preempt_request, []
    scheduler._preempt_request = lambda *args, **kwargs: (llm.preempted.append(1), preempt(*args, **kwargs))[
        1
    ]


def test_text_and_media_share_batches_under_speculation_and_preemption(crowded, model):
    streams = [Stream.of("qwen3-vl", count, first_seed=10 * count) for count in (0, 1, 1, 4, 2, 7)]
    crowded.call(count_preemptions)
    results = generate(crowded, *streams, max_tokens=70)
    assert crowded.call(lambda llm: llm.preempted)
    for stream, result in zip(streams, results, strict=True):
        assert error(model, stream, result, SINKS, WINDOW) < TOLERANCE


def test_an_offline_chat_takes_pil_images(crowded, model):
    def ask(llm):
        turns = [[{"type": "image_pil", "image_pil": image(seed)}] for seed in range(5)]
        said = [(("user", turn), ("assistant", "Ok")) for turn in turns]
        messages = [{"role": role, "content": content} for pair in said for role, content in pair][:-1]
        return to_result(llm.chat(messages, sampling_params(SINKS), use_tqdm=False)[0])

    turn = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|><|im_end|>\n<|im_start|>assistant\n"
    stream = Stream("Ok<|im_end|>\n".join([turn] * 5), {"image": list(map(image, range(5)))})
    assert error(model, stream, crowded.call(ask), SINKS, WINDOW) < TOLERANCE


def test_m_rope_is_exact_when_compiled(model):
    stream, options = Stream.of("qwen3-vl", 5), {"compilation_config": {"mode": 3}}
    with Engine(model, POLICY, env={"VLLM_CPU_CI_ENV": "1"}, **options) as engine:
        (result,) = generate(engine, stream, prompt_logprobs=0, max_tokens=3)
        assert engine.call(lambda llm: llm.apply_model(lambda m: m.language_model.model.compiled)) == [True]
    assert error(model, stream, result, SINKS, WINDOW) < TOLERANCE


def test_video_pruning_is_refused(model):
    with pytest.raises(EngineError, match="Drop --video-pruning-rate"):
        Engine(model, POLICY, video_pruning_rate=0.5).close()


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3-vl"])
def test_with_one_layer_the_oracle_is_transformers_on_the_pin_and_the_window_alone(family):
    model = media_model(family, num_hidden_layers=1)
    opening, rest = "Watch", Stream.of(family, 2, opening="", first_seed=4)
    old = Stream.of(family, 4, opening=opening)
    kept = processed(model, opening + rest.text, rest.media)
    whole = processed(model, old.text + rest.text, {k: old.media[k] + rest.media[k] for k in old.media})
    with torch.inference_mode():
        expected = load_model(model)(**kept).logits[0, -1].log_softmax(-1)
    window = kept["input_ids"].shape[1] - SINKS
    torch.testing.assert_close(media_logprobs(model, whole, SINKS, window)[-1], expected, atol=1e-4, rtol=0)


def test_a_chat_hears_clip_after_clip():
    def clip(seed):
        file = io.BytesIO()
        soundfile.write(file, sound(seed), SAMPLING_RATE, "FLOAT", format="WAV")
        audio = {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}
        return user([{"type": "input_audio", "input_audio": audio}])

    model, mark = (
        media_model("qwen2-audio", max_position_embeddings=96),
        FAMILIES["qwen2-audio"].marks["audio"],
    )
    messages = [message for seed in range(5) for message in (clip(seed), assistant("Ok"))][:-1]
    with serve(
        model, "--kv-policy", "sink", "--kv-window", WINDOW, "--enable-prompt-tokens-details"
    ) as server:
        body = chat(server, messages)
    turn = f"<|im_start|>user\n{mark}<|im_end|>\n<|im_start|>assistant\n"
    stream = Stream("Ok<|im_end|>\n".join([turn] * 5), {"audio": list(map(sound, range(5)))})
    assert body["usage"]["kv_evicted_tokens"] > 2 * WINDOW
    assert error(model, stream, result_of(body), body["usage"]["kv_pinned_tokens"], WINDOW) < TOLERANCE
