"""What the server does with each turn of a chat, under each of several policies."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from vllm_sink.policy import SinkPolicy
from vllm_sink.server.message_parts import calls_of, copied, texts_of
from vllm_sink.server.metrics.request_counts import Reason
from vllm_sink.server.prompt_notes import Admitted, Prompt, PromptNotes
from vllm_sink.server.view.ruler import Message
from vllm_sink.tools.replay.chats import LoggedChat
from vllm_sink.tools.replay.frontend import Frontend, Refused, TrialAdmission, rendering
from vllm_sink.tools.replay.history import History
from vllm_sink.tools.replay.records import Malformed
from vllm_sink.tools.text import plain_encoder

Verdict = Literal["unchanged", "evicting", "cut", "refused"]


class Outcome(NamedTuple):
    verdict: Verdict
    pin: int | None
    """Of a refused turn, the pin above the ceiling that would get it served, if any would."""
    reason: Reason | None = None
    ends_early: bool = False
    """The logged reply is longer than the server would have let it be."""


class Trial:
    """A policy, and the same with a ceiling as high as the model's context allows."""

    def __init__(self, frontend: Frontend, policy: SinkPolicy) -> None:
        self.policy = policy
        self.admission = frontend.admission(policy)
        room = frontend.widest.cache - policy.window
        is_raisable = room > policy.max_sink_tokens
        self.roomy = frontend.admission(replace(policy, max_sink_tokens=room)) if is_raisable else None


async def replay_chat(
    frontend: Frontend, trials: Sequence[Trial], chat: LoggedChat
) -> AsyncIterator[list[Outcome]]:
    """For each turn, its outcome in each trial."""
    messages = chat.request.messages
    may_leave_out = chat.request.truncate_prompt_tokens is None and len(chat.turn_ends) > 1
    histories = [History(messages, may_leave_out) for _ in trials]
    for end in chat.turn_ends:
        turn = _Turn(frontend, chat.request, messages[end] if end < len(messages) else None)
        for history in histories:
            history.advance(end)
        yield [await turn.judge(trial, history) for trial, history in zip(trials, histories, strict=True)]


class _Turn:
    def __init__(self, frontend: Frontend, request: Any, reply: Message | None) -> None:
        self._frontend, self._request = frontend, request
        self._reply = "".join([*texts_of(reply), *calls_of(reply)] if reply else ()).encode(errors="replace")
        self._max_tokens = request.max_completion_tokens or vars(request)["max_tokens"]
        self._whole: Prompt | None = None
        """A rendering of all the messages. Admission fits it to another policy, mostly at no cost."""

    async def judge(self, trial: Trial, history: History) -> Outcome:
        admission, prompt = trial.admission, None
        try:
            prompt = await self._render(admission, history)
            if history.restore_if_near_limit(len(prompt["prompt_token_ids"]), trial.policy.stream_limit):
                return await self.judge(trial, history)
            outcome = self._served(admission, prompt, history)
            view = PromptNotes.of(prompt).view
        except Refused as refusal:
            if refusal.reason == "bad_argument":
                raise Malformed(f"the server refuses it: {refusal}") from None
            view = PromptNotes.of(prompt).view if prompt else None
            outcome = Outcome("refused", await self._needed_pin(trial, history), refusal.reason)
        if prompt and view:
            history.shorten(view, len(prompt["prompt_token_ids"]))
        return outcome

    async def _render(self, admission: TrialAdmission, history: History) -> Prompt:
        admission.num_left_out = history.num_left_out
        # Truncation edits a prompt for good.
        is_shared = not history.num_left_out and self._request.truncate_prompt_tokens is None
        if is_shared and self._whole:
            return self._whole
        request = self._request.model_copy(update={"messages": list(map(copied, history.messages))})
        prompt = await self._frontend.render(request, admission)
        if is_shared:
            self._whole = prompt
        return prompt

    def _admit(self, admission: TrialAdmission, prompt: Prompt) -> Admitted:
        request = self._request
        try:
            with rendering():
                options = admission.prepare(request)
                return admission.admit_noting(
                    prompt, options, self._max_tokens, request.min_tokens or 0, False
                )
        except Refused as refusal:
            if refusal.reason == "stream_limit":
                # It may have broken off between choosing another view and rendering that.
                self._whole = None
            raise

    def _served(self, admission: TrialAdmission, prompt: Prompt, history: History) -> Outcome:
        admitted = self._admit(admission, prompt)
        pin = admission.granted(admitted.pin)
        verdict: Verdict = "unchanged"
        if admitted.num_cut or history.lacks_reminders:
            verdict = "cut"
        elif admission.policy.evicted_tokens(admitted.num_prompt, pin):
            verdict = "evicting"
        return Outcome(
            verdict, min(pin, admitted.num_prompt), ends_early=self._ends_early(admitted.max_tokens)
        )

    def _ends_early(self, room: int) -> bool:
        # A text has no more tokens than bytes, so most replies need no counting.
        if room == self._max_tokens or len(self._reply) <= room:
            return False
        return len(plain_encoder(self._frontend.renderer.get_tokenizer())(self._reply.decode())) > room

    async def _needed_pin(self, trial: Trial, history: History) -> int | None:
        if trial.roomy is None:
            return None
        try:
            return trial.roomy.granted(self._admit(trial.roomy, await self._render(trial.roomy, history)).pin)
        except Refused:
            return None
