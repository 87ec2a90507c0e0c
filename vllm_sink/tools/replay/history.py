"""The messages of a growing chat that its next turn depends on, so that a turn's cost does not grow.

The server's own code for stored chats says which those are.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from vllm_sink.server.template_ruler import TemplateRuler
from vllm_sink.server.view.carry import leave_out
from vllm_sink.server.view.ruler import Message, Unmeasurable
from vllm_sink.server.view.view import View

# Measuring a shorter chat's messages would cost more than leaving some out saves.
LONG_CACHES = 3.5
# Past this share of the stream limit, the server's own cut depends on all of the chat.
WHOLE_FROM_SHARE = 3 / 4


class History:
    def __init__(self, messages: Sequence[Message], may_leave_out: bool) -> None:
        self._all, self._may_leave_out = messages, may_leave_out
        self._end = 0
        self._keep_all()

    def _keep_all(self) -> None:
        self.messages = list(self._all[: self._end])
        self.num_left_out = self._num_tokens = self._seam = 0
        self.lacks_reminders = False
        """Whether old system messages are left out that the server would have cut itself."""

    def advance(self, end: int) -> None:
        self.messages += self._all[self._end : end]
        self._end = end

    def restore_if_near_limit(self, num_prompt: int, stream_limit: int) -> bool:
        if is_near := self.num_left_out and self._num_tokens + num_prompt > WHOLE_FROM_SHARE * stream_limit:
            self._keep_all()
            self._may_leave_out = False
        return bool(is_near)

    def shorten(self, view: View, num_prompt: int) -> None:
        """`view` is that of `messages`. gpt-oss's is of other messages, so its chats stay whole."""
        sent, settings = view.sent, view.settings
        if not (self._may_leave_out and isinstance(sent.ruler, TemplateRuler)):
            return
        if not view.is_changed and num_prompt < LONG_CACHES * settings.cache:
            return
        # No logits are computed, so no horizon is needed. A chat that must be whole is refused either way.
        overflow = "history" if settings.overflow == "none" else settings.overflow
        shallow = replace(view, settings=replace(settings, horizon=1, overflow=overflow))
        with suppress(Unmeasurable):
            if settings.overflow == "none" and sent.gathered:
                # Every one of those system messages counts in its pin.
                return
            if left_out := leave_out(shallow, self._seam, (), stride=settings.cache):
                dropped = left_out.messages
                self.lacks_reminders |= not sent.gathered.isdisjoint(dropped)
                self.messages = [each for index, each in enumerate(self.messages) if index not in dropped]
                self.num_left_out += len(dropped)
                self._num_tokens += left_out.num_tokens
                self._seam = left_out.steps[-1] + 1 - len(left_out.steps)
