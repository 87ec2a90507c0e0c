"""Seeded chats of any shape, and what the design owes each. It shares no code with the product's view."""

import random
import re
from dataclasses import dataclass

TOOL_TAG = "(tool)"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "f",
            "description": TOOL_TAG,
            "parameters": {"type": "object", "properties": {}},
        },
    }
]
SYSTEM_ROLES = ("system", "developer")


@dataclass
class Shape:
    """`filler(n)` is a text of about n tokens."""

    window: int
    filler: object
    is_orderly: bool = False
    """Speakers alternate, and no system message comes later."""
    is_small: bool = False
    """No input is too large, so there is no cause to refuse the chat."""


def random_chat(seed, shape):
    """The texts of message n open with "(n)" and close with "[n]"."""
    rng, messages = random.Random(seed), []
    is_wild = not shape.is_orderly and rng.random() < 0.7

    def add(role, **fields):
        shares = [0, 0.02, 0.05] if shape.is_small else [0, 0.02, 0.05, 0.1, 0.1, 0.3, 0.3, 0.6, 1.2]
        share = rng.choice(shares) if rng.random() < 0.5 else 0.02
        start, end = f"({len(messages)})", f"[{len(messages)}]"
        middle = shape.filler(int(share * shape.window)) + rng.choice(["", "", " ", "\n"])
        content = start + middle + end + rng.choice(["", "", "\n"])
        if role == "user" and rng.random() < 0.2:
            content = [{"type": "text", "text": text} for text in (start + middle, end)]
        messages.append({"role": role, "content": content, **fields})

    def maybe(chance, *roles):
        if is_wild and rng.random() < chance:
            add(rng.choice(roles))

    def reasoning():
        return {"reasoning": shape.filler(shape.window // 20)} if rng.random() < 0.3 else {}

    def tool_step():
        ids = [f"c{len(messages):04}{n:04}" for n in range(1 if shape.is_small else rng.choice([1, 1, 1, 2]))]
        calls = [{"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}} for id in ids]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls, **reasoning()})
        for id in ids:
            add("tool", tool_call_id=id)
        maybe(0.15, "user", *SYSTEM_ROLES)

    if rng.random() < 0.9:
        add("system")
    maybe(0.1, *SYSTEM_ROLES)
    maybe(0.1, "assistant")
    uses_tools = rng.random() < 0.7
    for turn in range(rng.choice([1, 2, 3, 6, 20])):
        if turn:
            add("assistant", **reasoning())
        maybe(0.2, "user", *SYSTEM_ROLES)
        add("user")
        if not shape.is_small:
            maybe(0.1, "user", *SYSTEM_ROLES)
        for _ in range(rng.choice([0, 0, 1, 3, 12]) if uses_tools else 0):
            tool_step()
    maybe(0.1, "assistant")
    return messages, TOOLS if uses_tools else None


def owed(messages):
    """The numbers of the messages that the answer must see, but for the opening."""
    roles = [message["role"] for message in messages]
    num_standing = next((n for n, role in enumerate(roles) if role not in SYSTEM_ROLES), len(roles))
    replies = [n for n, role in enumerate(roles) if role == "assistant"]
    newest = range(replies[-1] + 1 if replies else 0, len(roles))
    users = [n for n, role in enumerate(roles) if role == "user"]

    def reply_before(number):
        return max((n for n in replies if n < number), default=-1)

    begin_turns = [n for n in users if reply_before(n) < 0 or "tool_calls" not in messages[reply_before(n)]]
    task = [n for n in users if reply_before(n) == reply_before(begin_turns[-1])]
    return {*range(num_standing), *task, users[-1], *newest}


def opening_owed(messages):
    """The opening's messages, unless they were a task that a later one may have replaced."""
    roles = [message["role"] for message in messages]
    first_user = roles.index("user")
    end = next((n for n in range(first_user, len(roles)) if roles[n] == "assistant"), len(roles))
    ran_tools = end < len(roles) and "tool_calls" in messages[end]
    return set() if ran_tools else {n for n in range(end) if roles[n] not in SYSTEM_ROLES}


def whole_in(text):
    """The numbers of the messages whose start and end are both in a text."""
    starts, ends = (set(map(int, re.findall(pattern, text))) for pattern in (r"\((\d+)\)", r"\[(\d+)\]"))
    return starts & ends


def check_view(messages, whole, pinned, window, first_visible):
    """`whole` is the text that stock vLLM would render: some templates leave messages out themselves."""
    printed, seen = whole_in(whole), whole_in(pinned + window)
    assert owed(messages) & printed <= seen
    assert (TOOL_TAG in whole) == (TOOL_TAG in pinned + window)
    assert {n for n in printed if n >= first_visible} <= seen
