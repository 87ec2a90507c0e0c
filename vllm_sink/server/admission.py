"""Settle a request's pin and length, or refuse it with the cause. Every route ends here."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from vllm.exceptions import VLLMValidationError
from vllm.renderers import BaseRenderer
from vllm.sampling_params import SamplingParams
from vllm.utils import length_from_prompt_token_ids_or_embeds

from vllm_sink.policy import PIN_ARG, PolicyError, SinkPolicy
from vllm_sink.scheduler.capacity import granted_pin, pin_ceiling
from vllm_sink.server import bounds
from vllm_sink.server.bounds import Bound
from vllm_sink.server.metrics.request_counts import Reason, count_refusal
from vllm_sink.server.options import OVERFLOW_ARG, PIN_MODE_ARG, RequestOptions, with_pin
from vllm_sink.server.prompt_notes import PromptNotes

Prompt = dict[str, Any]
ExtraArgs = Mapping[str, Any] | None


@dataclass(frozen=True)
class Admitted:
    pin: int
    """As asked for. Above the ceiling it is admitted only if the request ends before any of it is evicted."""
    max_tokens: int


class Admission:
    def __init__(self, renderer: BaseRenderer, policy: SinkPolicy) -> None:
        self.renderer = renderer
        self.policy = policy

    @classmethod
    def of(cls, renderer: BaseRenderer) -> Self | None:
        """None where the renderer's engine has the policy off."""
        policy = SinkPolicy.of(renderer.config)
        return cls(renderer, policy) if policy else None

    @property
    def ceiling(self) -> int:
        return pin_ceiling(self.renderer.config)

    def granted(self, pin: int) -> int:
        return granted_pin(self.renderer.config, pin)

    def admit(
        self,
        prompt: Prompt,
        extra_args: ExtraArgs,
        max_tokens: int | None,
        min_tokens: int = 0,
        is_beam_search: bool = False,
    ) -> Admitted:
        """Also makes the prompt's pending truncation, in place."""
        with self._resending_media(prompt):
            options = self.parse_options(extra_args)
            pin, pin_bound = self._settle_pin(prompt, options, is_beam_search)
            self._truncate(prompt, pin)
            bound = min(filter(None, (pin_bound, bounds.stream_limit(self.policy))))
            if problem := bound.problem(_length(prompt), max(max_tokens or min_tokens, 1)):
                self.refuse(bound.reason, problem, "input_tokens")
            self._check_overflow(prompt, self.granted(pin), options.overflow or self.policy.overflow)
        if max_tokens is None:
            max_tokens = min(max(self.policy.cache, min_tokens), bound.num_tokens - _length(prompt))
        return Admitted(pin, max_tokens)

    def engine_params(self, prompt: Prompt, params: SamplingParams) -> SamplingParams:
        """A copy of `params` as the engine must get them: the pin a count, the length finite."""
        limits = (params.max_tokens, PromptNotes.of(prompt).default_max_tokens)
        max_tokens = min((limit for limit in limits if limit is not None), default=None)
        admitted = self.admit(prompt, params.extra_args, max_tokens, params.min_tokens)
        settled = copy.copy(params)
        settled.extra_args = with_pin(params.extra_args, self.granted(admitted.pin))
        settled.max_tokens = admitted.max_tokens
        return settled

    def endless_pin(self, prompt: Prompt, extra_args: ExtraArgs) -> int:
        """The pin of a request whose length is not known, which must therefore hold at any length."""
        pin, bound = self._settle_pin(prompt, self.parse_options(extra_args), is_beam_search=False)
        if bound:
            problem = f"Streamed input may grow past {bound.num_tokens} tokens."
            self.refuse(bound.reason, f"{problem} {bound.explanation}", "vllm_xargs")
        return pin

    def parse_options(self, extra_args: ExtraArgs) -> RequestOptions:
        try:
            return RequestOptions.parse(extra_args, most_in_view=self.ceiling + self.policy.window)
        except PolicyError as error:
            self.refuse("bad_argument", str(error), "vllm_xargs")

    @contextlib.contextmanager
    def explaining_stream_limit(self) -> Iterator[None]:
        """Add the cause to the renderer's own refusal of a prompt above the stream limit."""
        try:
            yield
        except VLLMValidationError as error:
            if not str(error).startswith(bounds.opening_words(self.policy.stream_limit)):
                raise
            self.refuse_above_stream_limit(error.args[0], error.parameter)

    def refuse_above_stream_limit(self, problem: str, parameter: str | None) -> NoReturn:
        bound = bounds.stream_limit(self.policy)
        self.refuse(bound.reason, f"{problem} {bound.explanation}", parameter)

    def refuse(self, reason: Reason, message: str, parameter: str | None) -> NoReturn:
        count_refusal(self.renderer.config, reason)
        raise VLLMValidationError(message, parameter=parameter) from None

    def _settle_pin(
        self, prompt: Prompt, options: RequestOptions, is_beam_search: bool
    ) -> tuple[int, Bound | None]:
        """The pin, and where it cannot be kept for good, how long the request may grow without loss."""
        policy = self.policy
        count = policy.sink_tokens if options.sink_tokens is None else options.sink_tokens
        if _has_media(prompt):
            return policy.sink_tokens, bounds.media(policy)
        if (found := self._chat_pin(prompt, options)) is None:
            return policy.sink_tokens, bounds.unknown_pin(policy)
        pin = max(count, found)
        if is_beam_search and pin != policy.sink_tokens:
            return pin, bounds.beam_search(policy, pin)
        return pin, bounds.pin_ceiling(policy, pin, self.ceiling) if pin > self.ceiling else None

    def _chat_pin(self, prompt: Prompt, options: RequestOptions) -> int | None:
        """A request's own count stands alone, unless it names a mode too."""
        chat = PromptNotes.of(prompt).chat
        if chat is None and options.pin in ("system", "task"):
            message = f"{PIN_MODE_ARG}={options.pin} needs messages. Pin a plain prompt with {PIN_ARG}."
            self.refuse("bad_argument", message, "vllm_xargs")
        if chat is None or (options.sink_tokens is not None and options.pin is None):
            return 0
        return chat.pinned_tokens(options.pin or self.policy.pin)

    def _check_overflow(self, prompt: Prompt, pin: int, mode: str) -> None:
        num_prompt, window, chat = _length(prompt), self.policy.window, PromptNotes.of(prompt).chat
        if mode == "all" or not self.policy.evicted_tokens(num_prompt, pin):
            return
        if mode == "none":
            problem = f"your prompt contains {num_prompt} input tokens, and none may be out of view"
        elif chat is None or (newest := min(chat.newest_tokens or num_prompt, num_prompt - pin)) <= window:
            return
        else:
            problem = (
                f"the newest message takes {newest} tokens with what the chat template puts around it, "
                f"and the model would see only the last {window} (--kv-window)"
            )
        self.refuse(
            "overflow",
            f"{bounds.opening_words(pin + window)} However, {problem}. Please reduce the length of the "
            f"input prompt, or accept the loss with {OVERFLOW_ARG}=all (--kv-overflow).",
            "input_tokens",
        )

    def _truncate(self, prompt: Prompt, pin: int) -> None:
        truncation = None if _has_media(prompt) else PromptNotes.of(prompt).truncation
        if truncation is None or _length(prompt) <= (num_kept := truncation.num_kept(self.policy, pin)):
            return
        if pin >= num_kept:
            self.refuse(
                "bad_argument",
                f"Truncating the prompt to {num_kept} tokens would leave no room beside its pin of {pin}. "
                f"Keep more tokens, or pin less with {PIN_MODE_ARG} or {PIN_ARG}.",
                "truncate_prompt_tokens",
            )
        truncation.cut(prompt, pin, num_dropped=_length(prompt) - num_kept)

    @contextlib.contextmanager
    def _resending_media(self, prompt: Prompt) -> Iterator[None]:
        """Rendering noted the media as known to the engine, which never sees those of a refused request."""
        try:
            yield
        except VLLMValidationError:
            for hashes in prompt.get("mm_hashes", {}).values():
                self.renderer.queue_mm_cache_invalidations(hashes)
            raise


def _has_media(prompt: Prompt) -> bool:
    return prompt.get("type") == "multimodal"


def _length(prompt: Prompt) -> int:
    return length_from_prompt_token_ids_or_embeds(prompt.get("prompt_token_ids"), prompt.get("prompt_embeds"))
