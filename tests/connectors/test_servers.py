"""Chats through real servers that park them, or that split prefill from decode."""

import json

import pytest
from support.engine import Result
from support.exactness import assert_exact
from support.server import serve
from support.tiny import random_tokens, tiny_model

from connectors.sides import nixl_environment, transfer_config

pytestmark = pytest.mark.slow

WINDOW = 64
FLAGS = ["--kv-policy", "sink", "--kv-window", WINDOW, "--max-num-batched-tokens", 64]
MESSAGES = [
    {"role": "system", "content": "Answer in French, briefly."},
    *[{"role": "user", "content": "Tell me more."}, {"role": "assistant", "content": "Bien."}] * 5,
    {"role": "user", "content": "Go on."},
]


def test_metrics_count_parked_chats():
    with serve(tiny_model(), *FLAGS, "--kv-offloading-size", 0.01, "--num-gpu-blocks-override", 16) as server:
        prompts = [random_tokens(100, seed) for seed in range(6)]
        for prompt in prompts * 2:
            server.complete(prompt)
        # Six whole blocks a chat, of which the pin's and four of the window's are loaded.
        assert server.metric("vllm_sink_parked_blocks_total") == 6 * 6
        assert server.metric("vllm_sink_resumed_requests_total") == 6
        assert server.metric("vllm_sink_resumed_blocks_total") == 6 * 5
        assert server.metric("vllm_sink_computed_prompt_tokens_total") == 6 * (100 + 4)
        # vLLM's own figures travel beside ours.
        assert server.metric("vllm:external_prefix_cache_hits_total") == 6 * 96
        assert server.metric("vllm:kv_offload_cpu_cache_resident_perc") > 0


def side(role):
    config = json.dumps(transfer_config(role))
    return serve(tiny_model(), *FLAGS, "--kv-transfer-config", config, env=nixl_environment())


def chat(server, transfer, max_tokens):
    options = {"temperature": 0, "logprobs": True, "return_token_ids": True, "ignore_eos": True}
    return server.post(
        "/v1/chat/completions",
        messages=MESSAGES,
        max_tokens=max_tokens,
        kv_transfer_params=transfer,
        **options,
    )


def test_a_chat_keeps_its_pin_from_prefiller_to_decoder():
    with side("kv_producer") as prefiller, side("kv_consumer") as decoder:
        first = chat(prefiller, {"do_remote_decode": True}, 1).json()
        # Some routers forward the tokens too. The decoder must still find the chat's pin.
        transfer = {**first["kv_transfer_params"], "prompt_token_ids": first["prompt_token_ids"]}
        body = chat(decoder, transfer, 4).json()
        (choice,), pin = body["choices"], body["usage"]["kv_pinned_tokens"]
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        result = Result(body["prompt_token_ids"], choice["token_ids"], [], logprobs, 0)
        assert pin == first["usage"]["kv_pinned_tokens"] > 16
        assert_exact(tiny_model(), result, pin, WINDOW)
        assert decoder.metric("vllm_sink_computed_prompt_tokens_total") == 1

        transfer["kv_policy_settings"] = transfer["kv_policy_settings"].replace("window=64", "window=32")
        refusal = chat(decoder, transfer, 4)
        assert refusal.status_code == 400 and "window=64" in refusal.json()["error"]["message"]
