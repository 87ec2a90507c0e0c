"""Settle a request's pin and length, or refuse it with the cause. Every route ends here."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Self

from vllm.exceptions import VLLMValidationError
from vllm.renderers import BaseRenderer
from vllm.sampling_params import SamplingParams
from vllm.utils import length_from_prompt_token_ids_or_embeds

from vllm_sink.policy import PIN_ARG, REWIND_ARG, PolicyError, SinkPolicy
from vllm_sink.scheduler.capacity import granted_pin, pin_ceiling
from vllm_sink.scheduler.horizon import configured_reach
from vllm_sink.server import bounds
from vllm_sink.server.bounds import Bound
from vllm_sink.server.item_edges import item_across, item_ranges, unsent_hashes
from vllm_sink.server.metrics.request_counts import Reason, count_refusal, count_request
from vllm_sink.server.options import PIN_MODE_ARG, RequestOptions, with_pin
from vllm_sink.server.prompt_notes import Admitted, Prompt, PromptNotes
from vllm_sink.server.view.settings import ViewSettings
from vllm_sink.server.view.view import Question, View

ExtraArgs = Mapping[str, Any] | None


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

    def parse_options(self, extra_args: ExtraArgs, scores_prompt: bool = False) -> RequestOptions:
        try:
            return RequestOptions.parse(extra_args, self.ceiling, self.policy.window, scores_prompt)
        except PolicyError as error:
            self.refuse("bad_argument", str(error), "vllm_xargs")

    def view_settings(self, options: RequestOptions, may_truncate: bool) -> ViewSettings:
        """A request's own count stands alone, unless it names a mode too."""
        policy = self.policy
        overflow = options.overflow or policy.overflow
        return ViewSettings(
            window=policy.window,
            cache=policy.cache,
            ceiling=self.ceiling,
            stream_limit=policy.stream_limit,
            pin=options.pin or (policy.pin if options.sink_tokens is None else "none"),
            min_pin=self._pin_count(options),
            overflow="history" if may_truncate and overflow == "none" else overflow,
            horizon=None if options.scores_prompt else configured_reach(self.renderer.model_config, policy),
            recall_tokens=policy.recall_tokens if options.recall_tokens is None else options.recall_tokens,
            may_truncate=may_truncate,
            num_left_out=options.num_left_out,
        )

    def admit(
        self,
        prompt: Prompt,
        options: RequestOptions,
        max_tokens: int | None,
        min_tokens: int = 0,
        is_beam_search: bool = False,
    ) -> Admitted:
        """Also brings the prompt in line with the options, and makes its pending truncation, in place."""
        policy = self.policy
        with self._resending_media(prompt):
            view = self._settle_view(prompt, options)
            overflow = view.settings.overflow if view else options.overflow or policy.overflow
            pin, pin_bound = self._settle_pin(prompt, view, options, is_beam_search)
            if view and view.lacks_horizon(_length(prompt)):
                self.refuse_above_stream_limit(bounds.no_exact_cut(policy), "input_tokens")
            num_cut = (view.num_cut(_length(prompt)) if view else 0) + self._truncate(prompt, pin)
            num_prompt = _length(prompt)
            question = self._question(view, num_prompt, pin, is_length_open=max_tokens is None)
            is_unseen = question and question.num_tokens > policy.window
            if is_unseen and view and view.is_opening_unpinned and not (pin_bound or is_beam_search):
                # Too long for the pin and for the window, it is still seen whole while it fits both.
                pin, pin_bound, question = self.ceiling, bounds.long_opening(policy, self.ceiling), None
            strict = bounds.nothing_evicted(policy, self.granted(pin)) if overflow == "none" else None
            bound = bounds.tightest(
                item_bound := self._item_bound(prompt), pin_bound, bounds.stream_limit(policy), strict
            )
            for each in filter(None, (item_bound, bound)):
                if problem := each.problem(num_prompt, max(min_tokens, 1)):
                    self.refuse_length(each.reason, problem)
            if question and question.num_tokens > policy.window:
                self.refuse_length(*bounds.unseen_question(policy, question, self.ceiling))
        if max_tokens is None:
            max_tokens = max(policy.window - question.num_tokens if question else policy.cache, min_tokens)
        return Admitted(pin, min(max(max_tokens, 1), bound.num_tokens - num_prompt), num_prompt, num_cut)

    def engine_params(self, prompt: Prompt, params: SamplingParams) -> SamplingParams:
        """A copy of `params` as the engine must get them: the pin a count, the length finite."""
        if (admitted := PromptNotes.of(prompt).admitted) is None:
            options = self.parse_options(params.extra_args, params.prompt_logprobs is not None)
            admitted = self.admit(prompt, options, params.max_tokens, params.min_tokens)
        self._count(prompt, admitted)
        settled = copy.copy(params)
        settled.extra_args = with_pin(params.extra_args, self.granted(admitted.pin))
        settled.extra_args.pop(REWIND_ARG, None)
        if (view := PromptNotes.of(prompt).view) and view.note:
            settled.extra_args[REWIND_ARG] = view.num_rewound
        settled.max_tokens = min(admitted.max_tokens, params.max_tokens or admitted.max_tokens)
        return settled

    def endless_pin(self, prompt: Prompt, extra_args: ExtraArgs) -> int:
        """The pin of a request whose length is not known, which must therefore hold at any length."""
        options = self.parse_options(extra_args)
        pin, bound = self._settle_pin(prompt, self._settle_view(prompt, options), options, False)
        if bound:
            problem = f"Streamed input may grow past {bound.num_tokens} tokens."
            self.refuse(bound.reason, f"{problem} {bound.explanation}", "vllm_xargs")
        return pin

    @contextlib.contextmanager
    def explaining_stream_limit(self) -> Iterator[None]:
        """Add the cause to the renderer's own refusal of a prompt above the stream limit."""
        try:
            yield
        except VLLMValidationError as error:
            is_ours = bounds.CLOSING_WORDS in str(error)
            if is_ours or not str(error).startswith(bounds.opening_words(self.policy.stream_limit)):
                raise
            self.refuse_above_stream_limit(error.args[0], error.parameter)

    def refuse_above_stream_limit(self, problem: str, parameter: str | None) -> NoReturn:
        bound = bounds.stream_limit(self.policy)
        self.refuse_length(bound.reason, f"{problem} {bound.explanation}", parameter)

    def refuse_length(self, reason: Reason, message: str, parameter: str | None = "input_tokens") -> NoReturn:
        self.refuse(reason, f"{message} {bounds.CLOSING_WORDS}", parameter)

    def refuse(self, reason: Reason, message: str, parameter: str | None) -> NoReturn:
        count_refusal(self.renderer.config, reason)
        raise VLLMValidationError(message, parameter=parameter) from None

    def _settle_view(self, prompt: Prompt, options: RequestOptions) -> View | None:
        """Offline, a chat is rendered under the server's settings, before its own options are known."""
        notes = PromptNotes.of(prompt)
        if notes.view is None or notes.choose is None or notes.render is None:
            return None
        settings = self.view_settings(options, notes.view.settings.may_truncate)
        if settings != notes.view.settings:
            earlier, notes.view = notes.view, notes.choose(settings)
            if any(view.is_changed or view.note for view in (earlier, notes.view)):
                self.renderer.queue_mm_cache_invalidations(unsent_hashes(prompt))
                prompt.update(notes.render(notes.view))
                notes.num_truncated = 0
        return notes.view

    def _pin_count(self, options: RequestOptions) -> int:
        return self.policy.sink_tokens if options.sink_tokens is None else options.sink_tokens

    def _settle_pin(
        self, prompt: Prompt, view: View | None, options: RequestOptions, is_beam_search: bool
    ) -> tuple[int, Bound | None]:
        """The pin, and where it cannot be kept for good, how long the request may grow without loss."""
        policy = self.policy
        if PromptNotes.of(prompt).has_embeddings:
            return policy.sink_tokens, bounds.embeddings(policy)
        if view is None and options.pin in ("system", "task"):
            message = f"{PIN_MODE_ARG}={options.pin} needs messages. Pin a plain prompt with {PIN_ARG}."
            self.refuse("bad_argument", message, "vllm_xargs")
        if (pin := view.pin if view else self._pin_count(options)) is None:
            return policy.sink_tokens, bounds.unknown_pin(policy)
        pin = self._on_item_edge(prompt, pin)
        if is_beam_search and pin != policy.sink_tokens:
            return pin, bounds.beam_search(policy, pin)
        return pin, bounds.pin_ceiling(policy, pin, self.ceiling) if pin > self.ceiling else None

    def _on_item_edge(self, prompt: Prompt, pin: int) -> int:
        item = item_across(prompt, pin)
        if item.stop <= self.ceiling:
            return item.stop
        # A shorter pin would make a prompt evict that fits the cache.
        return item.start if pin <= self.ceiling and _length(prompt) > self.policy.cache else pin

    def _item_bound(self, prompt: Prompt) -> Bound | None:
        if (longest := max(map(len, item_ranges(prompt)), default=0)) <= self.policy.window:
            return None
        # Where an item's tokens all see each other, those that are pinned too would count twice.
        return bounds.large_item(self.policy, longest, not self.renderer.model_config.is_mm_prefix_lm)

    def _question(
        self, view: View | None, num_prompt: int, pin: int, is_length_open: bool
    ) -> Question | None:
        """What the window must hold. It is measured only where it could refuse or end the answer."""
        num_unpinned = num_prompt - self.granted(pin)
        if view is None or view.settings.overflow not in ("history", "clip"):
            return None
        if num_unpinned <= self.policy.window and not is_length_open:
            return None
        question = view.question(num_prompt)
        return question and question._replace(num_tokens=max(min(question.num_tokens, num_unpinned), 0))

    def _truncate(self, prompt: Prompt, pin: int) -> int:
        """Gives the tokens that truncation has dropped."""
        notes = PromptNotes.of(prompt)
        truncation = None if notes.has_embeddings else notes.truncation
        if truncation is None or _length(prompt) <= (num_kept := truncation.num_kept(self.policy, pin)):
            return notes.num_truncated
        if pin >= num_kept:
            self.refuse(
                "bad_argument",
                f"Truncating the prompt to {num_kept} tokens would leave no room beside its pin of {pin}. "
                f"Keep more tokens, or pin less with {PIN_MODE_ARG} or {PIN_ARG}.",
                "truncate_prompt_tokens",
            )
        dropped = range(pin, item_across(prompt, pin + _length(prompt) - num_kept).stop)
        self.renderer.queue_mm_cache_invalidations(unsent_hashes(prompt, dropped))
        truncation.cut(prompt, dropped)
        notes.num_truncated = len(dropped)
        return notes.num_truncated

    def _count(self, prompt: Prompt, admitted: Admitted) -> None:
        config, notes = self.renderer.config, PromptNotes.of(prompt)
        if admitted.num_cut or self.policy.evicted_tokens(admitted.num_prompt, self.granted(admitted.pin)):
            count_request(config, "evicted")
        if notes.num_truncated or (notes.view and notes.view.is_cut):
            count_request(config, "cut")
        if notes.view and notes.view.is_clipped:
            count_request(config, "clipped")

    @contextlib.contextmanager
    def _resending_media(self, prompt: Prompt) -> Iterator[None]:
        """Rendering noted the media as known to the engine, which never sees those of a refused request."""
        try:
            yield
        except VLLMValidationError:
            self.renderer.queue_mm_cache_invalidations(unsent_hashes(prompt))
            raise


def _length(prompt: Prompt) -> int:
    return length_from_prompt_token_ids_or_embeds(prompt.get("prompt_token_ids"), prompt.get("prompt_embeds"))
