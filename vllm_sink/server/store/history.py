"""A stored chat as recall searches it: all of its items, loaded or not."""

from collections.abc import Iterator, Sequence

from vllm.entrypoints.openai.responses.utils import construct_chat_messages_with_tool_call

from vllm_sink.server.message_parts import calls_of, texts_of
from vllm_sink.server.places import places
from vllm_sink.server.recall.history import Entry, entries
from vllm_sink.server.store.items import ADDITIONAL_TOOLS, as_input
from vllm_sink.server.store.stored_chat import PART_ITEMS, StoredChat
from vllm_sink.server.view.chat import Chat


class StoredHistory:
    def __init__(self, stored: StoredChat, chat: Chat) -> None:
        self._stored, self._chat = stored, chat

    def positions(self, indices: Sequence[int]) -> list[list[int]]:
        found = places(self._chat.kinds, indices, self._stored.input)
        return [[self._stored.loaded[number] for number in place] for place in found]

    def prefixes(self, end: int) -> Iterator[tuple[object, int]]:
        """The request's own items have no key yet."""
        return self._stored.prefixes(end)

    def read(self, start: int, end: int) -> Iterator[Entry]:
        standing = ("system", "developer")
        opening = zip(self._stored.loaded, self._stored.input, strict=True)
        start = max(start, next((at for at, item in opening if item.get("role") not in standing), end))
        for first in range(start, end, PART_ITEMS):
            for position, item in enumerate(self._stored.read(first, min(first + PART_ITEMS, end)), first):
                if item.get("type") not in (ADDITIONAL_TOOLS, "reasoning"):
                    for message in construct_chat_messages_with_tool_call(as_input([item])):
                        yield from entries(
                            position, message["role"], [*texts_of(message), *calls_of(message)]
                        )
