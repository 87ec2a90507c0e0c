"""A patch that is declared optional must not be needed for any answer."""

import pytest
from support.server import serve
from support.tiny import random_tokens, tiny_model

from vllm_sink.compat.record import Record

FLAGS = ("--kv-policy", "sink", "--kv-window", 100, "--kv-sink-tokens", 4, "--num-gpu-blocks-override", 80)
ASK, REPLY = {"role": "user", "content": "Go on. " * 8}, {"role": "assistant", "content": "Yes."}
CHAT = [{"role": "system", "content": "Be brief."}, *[ASK, REPLY] * 8, ASK]


def skip_optional_patches():
    from vllm_sink.compat import install

    def is_skipped(module):
        if module in Record.load().optional:
            print("Skipped", module, flush=True)
            return True

    install.is_skipped = is_skipped


def answers(server):
    chat = server.post("/v1/chat/completions", messages=CHAT, max_tokens=12, temperature=0).json()
    assert "choices" in chat, chat
    (card,) = server.http.get("/v1/models").json()["data"]
    long_prompt = server.complete(random_tokens(40_000), max_tokens=8)
    return chat["choices"], chat["usage"], card["kv_max_sink_tokens"], long_prompt.output


@pytest.mark.slow
def test_a_server_answers_the_same_without_any_of_them():
    flags = (*FLAGS, "--max-num-batched-tokens", 128, "--max-num-seqs", 4)
    with serve(tiny_model(), *flags) as server:
        expected = answers(server)
    assert expected[1]["kv_evicted_tokens"] > 0
    with serve(tiny_model(), *flags, setup=skip_optional_patches) as server:
        assert answers(server) == expected
        # The fork server has applied some of CPU mode's already.
        for module in Record.load().optional:
            assert f"Skipped {module}" in server.log or module.startswith("cpu.")
