"""Chats that have no Jinja template: gpt-oss's Harmony and Mistral's own tokenizers."""

import shutil
from importlib.resources import files

import pytest
from openai_harmony import HarmonyEncodingName, load_harmony_encoding
from support.server import serve
from support.tiny import tiny_model

from server.chatting import (
    SYSTEM,
    TASK,
    TOOLS,
    ask,
    assistant,
    error_of,
    history,
    tool_round,
    traced_chat,
    usage_of,
    user,
)

pytestmark = pytest.mark.slow

WINDOW = 160
FLAGS = [
    "--kv-policy",
    "sink",
    "--kv-window",
    WINDOW,
    "--kv-max-sink-tokens",
    256,
    "--enable-auto-tool-choice",
]
DESCRIBED_TOOLS = [
    {"type": "function", "function": {**TOOLS[0]["function"], "description": "Reads a gauge."}}
]
TOO_LONG = "word " * WINDOW


def pinned_ids(body):
    return body["prompt_token_ids"][: body["usage"]["kv_pinned_tokens"]]


@pytest.fixture(scope="class")
def gpt_oss():
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 16, "sliding_window": 32}
    folder = tiny_model("gpt_oss", vocab_size=201088, max_position_embeddings=4096, **experts)
    with serve(folder, *FLAGS, "--tool-call-parser", "openai") as running:
        yield running


@pytest.fixture(scope="class")
def nemo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nemo")
    weights = tiny_model("mistral", vocab_size=131072, sliding_window=None)
    shutil.copytree(
        weights, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tokenizer*", "*.jinja")
    )
    shutil.copy(files("mistral_common") / "data" / "tekken_240718.json", folder / "tekken.json")
    with serve(folder, *FLAGS, "--tokenizer-mode", "mistral", "--tool-call-parser", "mistral") as running:
        yield running


class TestHarmony:
    def pinned_text(self, gpt_oss, messages, **fields):
        body = ask(gpt_oss, "chat", messages, return_token_ids=True, **fields).json()
        return load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS).decode(pinned_ids(body))

    def test_a_chat_pins_the_system_and_developer_messages(self, gpt_oss):
        (pin,) = {
            self.pinned_text(gpt_oss, history(turns), options={"kv_pin": "system"}) for turns in (0, 20)
        }
        assert "Current date" in pin and SYSTEM in pin and pin.endswith("<|end|>") and TASK not in pin

    def test_an_agent_pins_its_tools_and_task(self, gpt_oss):
        pin = self.pinned_text(gpt_oss, history(20), tools=DESCRIBED_TOOLS)
        assert "Reads a gauge." in pin and pin.endswith(f"{TASK}<|end|>")

    @pytest.mark.parametrize("tools", [None, DESCRIBED_TOOLS])
    def test_responses_pin_as_chats_do(self, gpt_oss, tools):
        chat, response = (usage_of(ask(gpt_oss, r, history(20), tools=tools)) for r in ("chat", "responses"))
        assert response["kv_pinned_tokens"] == chat["kv_pinned_tokens"]
        assert response["kv_evicted_tokens"] == response["total_tokens"] - chat["kv_pinned_tokens"] - WINDOW

    @pytest.mark.parametrize("route", ["chat", "responses"])
    def test_an_unseen_newest_message_is_refused_before_streaming(self, gpt_oss, route):
        assert "newest message" in error_of(ask(gpt_oss, route, history(1, newest=TOO_LONG), stream=True))

    def test_truncation_spares_the_pin(self, gpt_oss):
        pin = self.pinned_text(gpt_oss, history(20))
        for limit in (-1, 200):
            assert self.pinned_text(gpt_oss, history(20), truncate_prompt_tokens=limit) == pin

    def test_a_second_task_replaces_the_first_in_the_pin(self, gpt_oss):
        loop = [*tool_round("word " * 60, reasoning="Look."), *tool_round("word " * 60), *tool_round("4 bar")]
        messages = [*history(0)[:2], *tool_round("ok"), assistant("Done."), user("Now pump 5."), *loop]
        pin = self.pinned_text(gpt_oss, messages, tools=DESCRIBED_TOOLS)
        assert "Reads a gauge." in pin and pin.endswith("Now pump 5.<|end|>") and TASK not in pin
        chat, response = (
            usage_of(ask(gpt_oss, route, messages, tools=DESCRIBED_TOOLS)) for route in ("chat", "responses")
        )
        assert chat["kv_pinned_tokens"] == response["kv_pinned_tokens"]
        assert messages[chat["kv_first_visible_message"]] is loop[2]

    @pytest.mark.parametrize("route", ["chat", "responses"])
    def test_an_oversized_message_can_be_clipped(self, gpt_oss, route):
        usage = usage_of(
            ask(gpt_oss, route, history(0, newest=TOO_LONG * 5), options={"kv_overflow": "clip"})
        )
        assert usage["kv_evicted_tokens"] > 4 * WINDOW > usage["prompt"]


class TestMistralNemo:
    """Its tokenizer puts the system prompt and the tools at the last user message."""

    def test_an_agent_with_one_task_pins_its_tools_and_task(self, nemo):
        messages = [*history(0)[:2], *tool_round("word " * 60), *tool_round("word " * 60)]
        body = traced_chat(nemo, messages, tools=TOOLS)
        pin = nemo.post("/detokenize", tokens=pinned_ids(body)).json()["prompt"]
        assert "gauge" in pin and SYSTEM in pin and pin.rstrip(".").endswith(TASK.rstrip("."))
        assert body["usage"]["kv_evicted_tokens"] > 0

    def test_a_chat_is_served_while_the_window_holds_the_system_prompt(self, nemo):
        assert usage_of(ask(nemo, "chat", history(20)))["kv_evicted_tokens"] > 0
        assert "newest message" in error_of(ask(nemo, "chat", history(20, system=TOO_LONG)))

    def test_a_later_tool_loop_pins_the_tools_with_its_task(self, nemo):
        messages = [*history(20), assistant("Ready."), user("Go."), *tool_round("4 bar")]
        assert usage_of(ask(nemo, "chat", messages, tools=TOOLS))["kv_evicted_tokens"] > 0
        messages += tool_round("word " * 40)
        pin = nemo.post("/detokenize", tokens=pinned_ids(traced_chat(nemo, messages, tools=TOOLS))).json()[
            "prompt"
        ]
        assert "gauge" in pin and SYSTEM in pin and "Ready." in pin and pin.rstrip(".").endswith("Go")
        assert "kv_overflow" in error_of(ask(nemo, "chat", messages, tools=TOOLS, options={"kv_pin": "task"}))

    def test_the_first_message_in_view_is_found_among_token_ids(self, nemo):
        body = traced_chat(nemo, messages := history(20))
        window = nemo.post("/detokenize", tokens=body["prompt_token_ids"][-WINDOW:]).json()["prompt"]
        first = body["usage"]["kv_first_visible_message"]
        assert messages[first]["content"] in window and messages[first - 4]["content"] not in window
