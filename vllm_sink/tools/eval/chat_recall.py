"""Facts told in a chat and asked for later: inside the window, and ten windows on with recall off and on."""

import argparse
import random
from dataclasses import dataclass
from typing import Any

import httpx

from vllm_sink.policy import Settings
from vllm_sink.tools.arguments import sink_flags
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.eval.filler import sentence
from vllm_sink.tools.output import print_table, progress_bars, say, status_console
from vllm_sink.tools.server import failure_in, serve

DEFAULT_TRIALS = 20
WINDOWS_BACK = 10
MAX_ANSWER_TOKENS = 24

OWNERS = ("my", "my sister's", "my neighbour's", "our club's", "my uncle's")
THINGS = (
    *("order number", "locker code", "ticket number", "account number", "parcel number", "door code"),
    *("booking number", "invoice number", "alarm code", "membership number", "permit number", "safe code"),
    *("passport number", "voucher code", "library card number", "meter reading", "claim number", "gate code"),
    *("receipt number", "badge number"),
)

Message = dict[str, str]


@dataclass(frozen=True)
class Row:
    name: str
    answered: int
    """Answers that hold the whole code."""
    quoted: int | None
    """Requests in which the server recalled the message with the fact."""


@dataclass(frozen=True)
class ChatRecall:
    model: str
    window: int
    recall_tokens: int
    trials: int
    rows: list[Row]


@dataclass(frozen=True)
class Fact:
    name: str
    code: str

    @property
    def exchange(self) -> list[Message]:
        return _exchange(f"Please note that {self.name} is {self.code}.", "I have noted it.")

    @property
    def question(self) -> Message:
        return {"role": "user", "content": f"What is {self.name}?"}


def invent_facts(count: int, generator: random.Random) -> list[Fact]:
    names = [f"{owner} {thing}" for owner in OWNERS for thing in THINGS]
    if count > len(names):
        raise UserError(f"--chat has {len(names)} facts to tell. Lower --trials.")
    return [Fact(name, str(generator.randrange(10_000, 100_000))) for name in names[:count]]


def measure(args: argparse.Namespace) -> ChatRecall:
    sink_tokens = args.sinks[0] if args.sinks else Settings.sink_tokens
    window, trials = args.cache - sink_tokens, args.trials or DEFAULT_TRIALS
    recall_tokens = args.kv_recall_tokens or window // 4
    generator = random.Random(0)
    facts = invent_facts(trials, generator)
    flags = [*sink_flags(sink_tokens, window), "--kv-recall-tokens", str(recall_tokens), *args.vllm_flags]
    with status_console.status("Starting the server") as status, serve(args.model, *flags) as server:
        status.stop()
        try:
            rows = _quiz(server.client, facts, window, generator)
        except httpx.HTTPError as error:
            raise UserError(f"The server failed: {failure_in(server.log())}") from error
    return ChatRecall(args.model, window, recall_tokens, trials, rows)


def print_tables(result: ChatRecall) -> None:
    print_table(
        f"Facts given back: {result.model}, window {result.window:,}, {result.recall_tokens:,} recall tokens",
        ["the fact is", "answered", "found by the search"],
        (
            [
                row.name,
                f"{row.answered}/{result.trials}",
                "" if row.quoted is None else f"{row.quoted}/{result.trials}",
            ]
            for row in result.rows
        ),
    )
    say("Sinks are not memory. Recall is a search by words, which can miss.")


def _quiz(client: httpx.Client, facts: list[Fact], window: int, generator: random.Random) -> list[Row]:
    """All questions follow one history, so that the server computes it once."""
    history, told_at = _exchange("Hello.", "Hello."), {}
    for fact in facts:
        told_at[fact] = len(history)
        history += [*fact.exchange, *_small_talk(generator)]
    end = _count_tokens(client, history) + WINDOWS_BACK * window
    while (num_tokens := _count_tokens(client, history)) < end:
        # An exchange seldom passes 256 tokens.
        history += [
            message for _ in range((end - num_tokens) // 256 + 1) for message in _small_talk(generator)
        ]
    far, off = f"{WINDOWS_BACK} windows back", {"kv_recall_tokens": 0}
    rows = []
    with progress_bars() as bars:
        for name, is_retold, options in (
            ("in the window", True, off),
            (far, False, off),
            (f"{far}, with recall", False, {}),
        ):
            answered = quoted = 0
            for fact in bars.track(facts, description=f"{name:<30}"):
                retold = [*fact.exchange, *_small_talk(generator)] if is_retold else []
                body = _post(
                    client,
                    "/v1/chat/completions",
                    messages=[*history, *retold, fact.question],
                    max_tokens=MAX_ANSWER_TOKENS,
                    temperature=0,
                    vllm_xargs=options,
                )
                answered += fact.code in (body["choices"][0]["message"]["content"] or "")
                quoted += told_at[fact] in body["usage"].get("kv_recalled_messages", ())
            rows.append(Row(name, answered, None if options else quoted))
    return rows


def _exchange(said: str, reply: str) -> list[Message]:
    return [{"role": "user", "content": said}, {"role": "assistant", "content": reply}]


def _small_talk(generator: random.Random) -> list[Message]:
    return _exchange(sentence(generator), sentence(generator))


def _count_tokens(client: httpx.Client, messages: list[Message]) -> int:
    return _post(client, "/tokenize", messages=messages)["count"]


def _post(client: httpx.Client, path: str, **body: Any) -> dict[str, Any]:
    response = client.post(path, json=body)
    if response.is_client_error:
        raise UserError(f"The server refused the request: {response.json()['error']['message']}")
    return response.raise_for_status().json()
