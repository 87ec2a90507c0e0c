"""Measure a chat by rendering a few of its messages with a mark between them.

No template is parsed and none is known by name. Counting up to a mark, where comparing with the real
prompt would be simpler, keeps the pin whole when a template prints the time.
"""

import bisect
import json
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from vllm.logger import init_logger
from vllm.renderers import BaseRenderer, ChatParams, TokenizeParams

from vllm_sink.server.chat import Chat

logger = init_logger("vllm." + __name__)

Message = dict[str, Any]
# Renderers give text, or token ids where they have no template (Mistral's tokenizers).
Rendering = str | list[int]

# No message can hold it; its fixed ends make every replica count alike.
MARK = f"qzx{secrets.token_hex(6)}xzq"
SEARCH_STEP = 128
LATER_TURN = ({"role": "assistant", "content": "."}, {"role": "user", "content": "."})


class TemplateChat(Chat):
    def __init__(
        self,
        renderer: BaseRenderer,
        messages: Sequence[Message],
        params: ChatParams,
        add_special_tokens: bool,
        cache_salt: str | None,
    ) -> None:
        super().__init__(messages, has_tools=bool(params.chat_template_kwargs.get("tools")))
        self._renderer = renderer
        self._params = params
        self._add_special_tokens = add_special_tokens
        self._cache_salt = cache_salt

    def role(self, index: int) -> str:
        return self.messages[index]["role"]

    def count_head(self, task: int | None) -> int | None:
        head = self._system_and_mark() if task is None else self._through_marked(task)
        # Some templates move the system prompt and tools on to the last user message.
        later = LATER_TURN if self.last_user != self.first_user else ()
        return self._measure([*head, *later], self._count_before)

    def count_tail(self, start: int, end: int) -> int | None:
        probe = [*self._system_and_mark(), self._marked_reply(start), *self.messages[start:end]]
        return self._measure(probe, self._count_after)

    def newest_span(self) -> tuple[int, int]:
        """Tools that travel with the last user message cannot be pinned, so the window must hold them."""
        start, end = super().newest_span()
        last_user = self.last_user
        if last_user and last_user != self.first_user and last_user < start and self._moves_preamble():
            return last_user, end
        return start, end

    def _moves_preamble(self) -> bool:
        return self._measure(self._system_and_mark(), self._count_before) != self.count_head(None)

    def _system_and_mark(self) -> list[Message]:
        return [*self.messages[: self.num_system_messages], {"role": "user", "content": MARK}]

    def _through_marked(self, index: int) -> list[Message]:
        content = self.messages[index].get("content") or ""
        marked = content + MARK if isinstance(content, str) else [*content, {"type": "text", "text": MARK}]
        return [*self.messages[:index], {**self.messages[index], "content": marked}]

    def _marked_reply(self, start: int) -> Message:
        """An assistant message that may precede message `start`: tool results need their calls."""
        calls = self.messages[start - 1].get("tool_calls") if self.role(start) == "tool" else None
        if not calls:
            return {"role": "assistant", "content": MARK}
        arguments = json.dumps({"mark": MARK})
        marked = [
            {**call, "function": {**call.get("function", {}), "arguments": arguments}} for call in calls
        ]
        return {"role": "assistant", "content": "", "tool_calls": marked}

    def _measure(self, probe: list[Message], count: Callable[[Rendering], int]) -> int | None:
        options = {"add_generation_prompt": True, "continue_final_message": False}
        params = replace(self._params, chat_template_kwargs=self._params.chat_template_kwargs | options)
        try:
            _, prompt = self._renderer.render_messages(probe, params)
            return count(prompt.get("prompt_token_ids") or prompt["prompt"])
        except Exception as error:  # A template is a program, and may raise anything.
            logger.warning_once(
                "Cannot find the parts of a chat with this template: %s.", type(error).__name__
            )
            return None

    def _count_before(self, rendering: Rendering) -> int:
        if isinstance(rendering, str):
            return self._count_text(rendering[: rendering.rindex(MARK)], self._add_special_tokens)
        return self._find_mark(rendering)[0]

    def _count_after(self, rendering: Rendering) -> int:
        if isinstance(rendering, str):
            return self._count_text(rendering[rendering.rindex(MARK) + len(MARK) :], add_special_tokens=False)
        return len(rendering) - self._find_mark(rendering)[1]

    def _count_text(self, text: str, add_special_tokens: bool) -> int:
        params = TokenizeParams(max_total_tokens=None, add_special_tokens=add_special_tokens)
        extras = {"cache_salt": self._cache_salt}
        (tokenized,) = self._renderer.render_cmpl([{"prompt": text}], params, prompt_extras=extras)
        return len(tokenized["prompt_token_ids"])

    def _find_mark(self, ids: list[int]) -> tuple[int, int]:
        """The span of the tokens that spell the last mark."""
        decode = self._renderer.get_tokenizer().decode
        for offset in reversed(range(0, len(ids), SEARCH_STEP)):
            piece = ids[offset : offset + SEARCH_STEP + len(MARK)]
            if MARK in decode(piece):
                break
        else:
            raise ValueError("The renderer dropped the mark.")
        indices = range(len(piece) + 1)
        start = bisect.bisect(indices, False, key=lambda index: MARK not in decode(piece[index:])) - 1
        end = next(index for index in indices[start:] if MARK in decode(piece[start:index]))
        return offset + start, offset + end
