"""Stored chats across crashes, replicas and a lost database."""

import os
import signal

import openai
import pytest
from server.chatting import user
from support.tiny import tiny_model
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.common.startup import get_non_default_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

from store.postgres import PASSWORD, running_postgres
from store.storing import (
    SHORT_REPLY,
    TOOL,
    TOOL_CALL,
    assert_same_answer,
    exchanges,
    ok,
    resend,
    serve_store,
    turn,
)
from vllm_sink.policy import PolicyError
from vllm_sink.server.report import EVICTED, FIRST_VISIBLE, PINNED


def parse(*flags):
    return make_arg_parser(FlexibleArgumentParser()).parse_args(flags)


def test_the_url_is_in_no_argument_that_vllm_logs_or_hashes():
    args = parse("--kv-policy", "sink", "--kv-session-store", f"postgresql://a:{PASSWORD}@127.0.0.1/b")
    assert PASSWORD in args.kv_session_store.get_secret_value()
    assert PASSWORD not in f"{args} {get_non_default_args(args)}"
    assert args.additional_config == parse("--kv-policy", "sink").additional_config


def test_flags_that_would_do_nothing_are_refused():
    with pytest.raises(PolicyError, match="needs --kv-policy sink"):
        parse("--kv-session-store", "sqlite:///chats.db")
    with pytest.raises(PolicyError, match="needs --kv-session-store"):
        parse("--kv-policy", "sink", "--kv-session-days", "1")


def begin_a_task(server):
    """A long chat that ends in a tool call, its items, and the call's result."""
    items = [*exchanges(30), user("Is it on?")]
    response = turn(server, items, tools=[TOOL], **TOOL_CALL)
    (call,) = response["output"]
    result = [{"type": "function_call_output", "call_id": call["call_id"], "output": "7"}]
    return response, [*items, call], result


@pytest.mark.slow
def test_a_chat_outlives_kill_9(tmp_path):
    url = f"sqlite:///{tmp_path}/chats.db"
    with serve_store(url) as server:
        first, items, result = begin_a_task(server)
        os.killpg(server.child.process.pid, signal.SIGKILL)
    with serve_store(None, env={"KV_SESSION_STORE": url}) as server:
        stored = turn(server, result, first, tools=[TOOL])
        assert_same_answer(stored, resend(server, items + result, tools=[TOOL]))


@pytest.mark.slow
def test_two_servers_share_a_postgresql_and_outlive_its_crash():
    with (
        running_postgres() as postgres,
        serve_store(postgres.url, env={"VLLM_LOGGING_LEVEL": "DEBUG", "VLLM_SERVER_DEV_MODE": "1"}) as one,
        serve_store(postgres.url) as other,
    ):
        first, items, result = begin_a_task(one)
        forks = [turn(server, result, first, tools=[TOOL]) for server in (other, one)]
        for fork in forks:
            assert_same_answer(fork, resend(one, items + result, tools=[TOOL]))

        name = one.client.conversations.create().id
        body = {"model": "model", "input": "Slow.", "conversation": name, "max_output_tokens": 600}
        events = one.client.responses.create(**body, stream=True, extra_body={"ignore_eos": True})
        postgres.crash()
        with pytest.raises(openai.APIError, match="cannot be read or written"):
            list(events)
        failures = [
            one.post("/v1/responses", input="Hi.", **SHORT_REPLY),
            one.http.get("/v1/responses/resp_0"),
        ]
        assert [failure.status_code for failure in failures] == [503, 503]
        resend(one, "Unstored requests go on.")

        postgres.start()
        assert not other.client.conversations.items.list(name).data
        whole = [*items, *result, *forks[1]["output"], user("And?")]
        assert_same_answer(turn(other, "And?", forks[1], tools=[TOOL]), resend(one, whole, tools=[TOOL]))
        pages = [one.http.get(path) for path in ("/metrics", "/v1/models", "/server_info")]
        assert all(page.is_success for page in pages) and "The chat store failed" in one.log
        assert PASSWORD not in "".join([one.log, other.log, *(each.text for each in failures + pages)])


@pytest.mark.slow
def test_a_gpt_oss_chat_is_stored_too(tmp_path):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 16, "sliding_window": 32}
    model = tiny_model("gpt_oss", vocab_size=201088, max_position_embeddings=4096, **experts)
    with serve_store(f"sqlite:///{tmp_path}/chats.db", "--tool-call-parser", "openai", model=model) as server:
        items = [{"role": "system", "content": "Be brief."}, *exchanges(120)]
        name = ok(server.post("/v1/conversations", items=items))["id"]
        fields = {"max_output_tokens": 1, "temperature": 0}
        first = ok(server.post("/v1/responses", input="On.", conversation=name, **fields))
        stored = ok(server.post("/v1/responses", input="And?", conversation=name, **fields))["usage"]
        whole = [*items, user("On."), *first["output"], user("And?")]
        resent = ok(server.post("/v1/responses", input=whole, store=False, **fields))["usage"]
        assert stored["input_tokens"] < resent["input_tokens"] / 2
        assert all(stored[field] == resent[field] for field in (PINNED, EVICTED, FIRST_VISIBLE))
