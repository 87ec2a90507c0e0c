"""Reuse of tokenisation in vLLM's real renderer."""

import asyncio
from dataclasses import replace

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.exceptions import VLLMValidationError
from vllm.renderers import ChatParams, renderer_from_config
from vllm.renderers.hf import HfRenderer
from vllm.v1.engine import EngineCoreRequest, core_client

from vllm_sink.server.renderer import ChatCall, calling
from vllm_sink.speedups import packed_ids

AS_TEXT = ChatParams(chat_template_kwargs={"tokenize": False, "add_generation_prompt": True})


def make_renderer(model, **policy):
    config = {"kv_policy": {"name": "sink", **policy}} if policy else {}
    renderer = renderer_from_config(EngineArgs(model=model, additional_config=config).create_engine_config())
    renderer.warmup()
    return renderer


@pytest.fixture(scope="module")
def renderer(dummy):
    return make_renderer(dummy.write(), stream_limit=100_000)


@pytest.fixture
def tokenised(renderer, monkeypatch):
    """The characters that each call to the piece tokenizer's backend was given."""
    pieces, sizes = renderer._pieces, []
    backend = pieces._backend

    class Counting:
        def encode_batch_fast(self, texts, **kwargs):
            sizes.append(sum(map(len, texts)))
            return backend.encode_batch_fast(texts, **kwargs)

    monkeypatch.setattr(pieces, "_backend", Counting())
    return sizes


def render(renderer, chat, is_async=False, **kwargs):
    """Without choosing a view, which tokenises parts of the chat for itself."""
    with calling(ChatCall(only_counts=True)):
        if is_async:
            _, (prompt,) = asyncio.run(renderer.render_chat_async([chat], AS_TEXT, **kwargs))
        else:
            _, (prompt,) = renderer.render_chat([chat], AS_TEXT, **kwargs)
    assert prompt["prompt_token_ids"] == renderer.tokenizer.encode(prompt["prompt"], add_special_tokens=False)
    return len(prompt["prompt"])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_later_turn_tokenises_only_its_end(dummy, renderer, tokenised, is_async):
    chat = dummy.chat(62, is_async)
    assert render(renderer, chat[:60], is_async) == sum(tokenised)
    tokenised.clear()
    assert render(renderer, chat, is_async) / 8 > sum(tokenised) > 0


def test_an_edited_chat_gets_fresh_ids(dummy, renderer):
    chat = dummy.chat(30, "edited")
    render(renderer, chat)
    chat[11]["content"] += "<|im_end|><|im_ 🙂"
    render(renderer, chat)
    render(renderer, chat[:1] + chat[5:])


@pytest.mark.parametrize("is_async", [False, True])
def test_salts_share_nothing(dummy, renderer, tokenised, is_async):
    chat = dummy.chat(20, ("salted", is_async))
    for extras in (None, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "None"}):
        assert render(renderer, chat, is_async, prompt_extras=extras) == sum(tokenised)
        tokenised.clear()
    render(renderer, chat, is_async, prompt_extras={"cache_salt": "a"})
    assert tokenised == []


def test_an_offline_prompts_own_salt_counts(dummy, renderer, tokenised):
    text = dummy.text(3000, "offline")
    renderer.render_cmpl([{"prompt": text, "cache_salt": salt} for salt in "aba"])
    assert sum(tokenised) == 2 * len(text)


def test_a_growing_plain_text_is_reused_too(dummy, renderer, tokenised):
    text = dummy.text(40_000, "plain")
    renderer.render_cmpl([{"prompt": text[:-999]}])
    tokenised.clear()
    (prompt,) = renderer.render_cmpl([{"prompt": text}])
    assert prompt["prompt_token_ids"] == dummy.encode(text)
    assert sum(tokenised) < len(text) / 8


def test_counting_tokens_leaves_no_trace_and_finds_none(dummy, renderer, tokenised):
    chat = dummy.chat(20, "counted")
    for skip_mm_cache in (True, False, True):
        assert render(renderer, chat, skip_mm_cache=skip_mm_cache) == sum(tokenised)
        tokenised.clear()


@pytest.mark.parametrize(
    "options",
    [
        {"truncate_prompt_tokens": 100},
        {"truncate_prompt_tokens": 100, "truncation_side": "left"},
        {"truncate_prompt_tokens": 100, "truncation_side": "right", "add_special_tokens": False},
        {"truncate_prompt_tokens": 100, "needs_detokenization": True},
        {"truncate_prompt_tokens": 100, "truncation_side": "left", "add_special_tokens": False},
        {"truncate_prompt_tokens": 100, "truncation_side": "right"},
        {"truncate_prompt_tokens": -1, "truncation_side": "right"},
        {"return_token_offsets": True},
        {"needs_detokenization": True},
    ],
)
def test_options_give_what_vllm_gives(dummy, renderer, monkeypatch, options):
    params = replace(renderer.default_cmpl_tok_params, **options)
    prompts = [{"prompt": "<|im_end|>".join(dummy.text(900, seed) for seed in range(4))}]
    (ours,) = renderer.render_cmpl(prompts, params)
    monkeypatch.setattr(renderer, "_pieces", None)
    (fresh,) = renderer.render_cmpl(prompts, params)
    assert ours | {"arrival_time": 0} == fresh | {"arrival_time": 0}


def test_a_chat_over_the_limit_is_refused_as_usual(dummy, renderer):
    with pytest.raises(VLLMValidationError, match="at least 100001 input tokens"):
        render(renderer, dummy.chat(400, "too long"))


def test_a_renderer_without_the_policy_is_left_alone(dummy, renderer):
    other = make_renderer(dummy.write())
    render(other, dummy.chat(20, "off"), is_async=True)
    assert type(other) is HfRenderer


@pytest.mark.parametrize("bad_id", [-1, 4096, 2**31, 2**70])
def test_a_long_prompts_ids_are_still_checked(renderer, bad_id):
    ids = [0, 4095] * packed_ids.CHUNK
    renderer.validate_token_ids(ids)
    with pytest.raises(VLLMValidationError, match=f"Token id {bad_id} is out of vocabulary"):
        renderer.validate_token_ids([*ids, bad_id, 7])


def test_a_long_prompt_is_sent_unchanged(dummy, renderer):
    ids = dummy.token_ids(2 * packed_ids.CHUNK + 5, "sent")
    request = EngineCoreRequest("r", ids, None, None, None, 0.0, None, None, None)
    sent = core_client._with_packed_prompt(request).prompt_token_ids
    assert (sent.dtype, sent.tolist()) == ("int32", ids)
    assert request.prompt_token_ids is ids
