"""Servers that are set otherwise than the shared one."""

import pytest
from support.server import serve

from server.chatting import (
    CACHE,
    LENGTH_ERROR,
    ROUTES,
    SINK_TOKENS,
    SYSTEM,
    WINDOW,
    ask,
    assistant,
    error_of,
    history,
    model,
    usage_of,
    user,
)


def test_the_servers_settings_apply_until_a_request_says_otherwise():
    flags = ["--kv-policy", "sink", "--kv-window", WINDOW, "--kv-pin", "none", "--kv-overflow", "none"]
    with serve(model(), *flags, "--override-generation-config", '{"max_new_tokens": 5}') as server:
        for route in ROUTES:
            assert error_of(ask(server, route, history(3))).startswith(f"{LENGTH_ERROR}{CACHE} ")
        options = {"kv_overflow": "history"}
        usage = usage_of(ask(server, "chat", history(3), options=options, max_tokens=None, ignore_eos=True))
        assert (usage["kv_pinned_tokens"], usage["output"]) == (SINK_TOKENS, 5)
        usage = usage_of(ask(server, "chat", history(3), options={**options, "kv_pin": "system"}))
        assert usage["kv_pinned_tokens"] > len(SYSTEM)


def install_patches():
    """As if the process held another engine with the policy on."""
    from vllm_sink.compat import index
    from vllm_sink.compat.install import install

    install(index.SERVER)


@pytest.mark.slow
def test_the_patches_leave_an_engine_without_the_policy_alone():
    with serve(model(), "--max-model-len", 300, setup=install_patches) as server:
        for route in ROUTES:
            for stream in (False, True):
                response = ask(server, route, history(1), options={"kv_sink_tokens": -1}, stream=stream)
                assert "kv_" not in str(usage_of(response))
            assert "--kv-" not in error_of(ask(server, route, history(1, newest="x" * 300)))
        assert usage_of(ask(server, "chat", history(9), truncate_prompt_tokens=-1))["prompt"] == 299
        (card,) = server.client.models.list().data
        assert card.max_model_len == 300 and not hasattr(card, "kv_stream_limit")


@pytest.mark.slow
def test_a_trained_model_obeys_a_300_token_system_prompt_after_ten_windows():
    window = 128
    rules = " ".join(f"Rule {number}: be polite and brief." for number in range(30))
    messages = [{"role": "system", "content": f"{rules} The pass code is 7431."}]
    for day in range(55):
        messages += [user(f"How is the weather on day {day}?"), assistant("It is mild and dry.")]
    messages += [user("What is the pass code?"), assistant("The pass code is")]
    flags = ["--kv-policy", "sink", "--kv-window", window, "--kv-max-sink-tokens", 512]
    with serve("HuggingFaceTB/SmolLM2-135M-Instruct", *flags, "--kv-cache-memory-bytes", 2**28) as server:
        fields = {"continue_final_message": True, "add_generation_prompt": False, "max_tokens": 6}
        pinned, unpinned = (
            ask(server, "chat", messages, options=options, **fields) for options in (None, {"kv_pin": "none"})
        )
    usage = usage_of(pinned)
    assert usage["kv_pinned_tokens"] > 300 and usage["kv_evicted_tokens"] > 10 * window
    assert "7431" in pinned.json()["choices"][0]["message"]["content"]
    assert "7431" not in unpinned.json()["choices"][0]["message"]["content"]
