"""Find a chat's message in the list that the client sent.

Routes split and join messages, but the assistant and the others take the same turns in both lists.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from vllm_sink.server.view.chat import CALL, REPLY, Chat


def places(kinds: str, indices: Sequence[int], sent: Sequence[Any]) -> list[range]:
    """For ascending `indices`: the one item that each is, or else all of its turn."""
    found, turns = [], _turns(kinds, sent)
    ours = theirs = range(len(kinds), len(kinds))
    for index in reversed(indices):
        while index < ours.start:
            ours, theirs = next(turns, (range(0), range(0)))
        is_matched = len(ours) == len(theirs) > 0
        found.append(theirs[index - ours.start :][:1] if is_matched else theirs)
    return found[::-1]


def items_of(chat: Chat, indices: list[int], sent: Sequence[Any]) -> list[int]:
    """The two lists are mostly the same, which spares a walk back through a long chat."""
    if len(chat) == len(sent) and all(chat.messages[index] == sent[index] for index in indices):
        return indices
    return sorted({item for place in places(chat.kinds, indices, sent) for item in place})


def first_from(kinds: str, index: int, sent: Sequence[Any]) -> int:
    """The first item from which on all lie in the messages from `index` on."""
    if index in (0, len(kinds)):
        return len(sent) if index else 0
    before, _ = places(kinds, [index - 1, index], sent)
    return before.stop


def _turns(kinds: str, sent: Sequence[Any]) -> Iterator[tuple[range, range]]:
    """From the last to the first."""
    ours = groupby(reversed(kinds), key=(REPLY, CALL).__contains__)
    theirs = groupby(reversed(sent), key=is_assistants)
    our_end, their_end = len(kinds), len(sent)
    for (_, our_turn), (_, their_turn) in zip(ours, theirs, strict=False):
        our_start, their_start = our_end - len(list(our_turn)), their_end - len(list(their_turn))
        yield range(our_start, our_end), range(their_start, their_end)
        our_end, their_end = our_start, their_start


def is_assistants(item: Any) -> bool:
    """The items of a Responses request that have no role are the assistant's, but for its tools' outputs."""
    fields = item if isinstance(item, dict) else vars(item)
    if role := fields.get("role"):
        return role == "assistant"
    return not str(fields.get("type")).endswith(("_output", "_response"))
