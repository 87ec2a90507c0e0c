"""Admit an HTTP request as soon as it is rendered: once a stream has begun, its status cannot be 400."""

from collections.abc import Mapping
from typing import Any

from vllm.renderers import BaseRenderer

from vllm_sink.frontend.admission import Admission, Prompt
from vllm_sink.frontend.options import OPTION_NAMES, with_pin
from vllm_sink.frontend.source import Source
from vllm_sink.policy import SinkPolicy

# In order of precedence; a request type has one or two of them.
_MAX_TOKENS_FIELDS = ("max_output_tokens", "max_completion_tokens", "max_tokens")


class HttpAdmission(Admission):
    def __init__(self, renderer: BaseRenderer, policy: SinkPolicy) -> None:
        super().__init__(renderer, policy)
        self._model_max_tokens = renderer.model_config.get_diff_sampling_param().get("max_tokens")

    def check_unrendered(self, request: Any, body: Mapping[str, Any]) -> None:
        """The raw body shows what parsing hides: `true` read as 1, and options outside `vllm_xargs`."""
        for name in OPTION_NAMES:
            if name in body:
                message = f'{name} belongs inside vllm_xargs: "vllm_xargs": {{"{name}": ...}}.'
                self.refuse("bad_argument", message, name)
        if isinstance(extra_args := body.get("vllm_xargs"), Mapping):
            self.parse_options(extra_args)
        if (max_tokens := _asked_max_tokens(request) or 0) > self.policy.stream_limit:
            self.refuse_above_stream_limit(
                f"max_tokens={max_tokens} cannot be greater than {self.policy.stream_limit}.", "max_tokens"
            )

    def admit_request(self, request: Any, prompts: list[Prompt]) -> None:
        """Write the terms into the request, from which vLLM goes on to build its sampling parameters."""
        asked = _asked_max_tokens(request)
        min_tokens = getattr(request, "min_tokens", None) or 0
        is_beam_search = getattr(request, "use_beam_search", False)
        # Only a completion holds several prompts, and they share one pin and one max_tokens.
        for prompt in prompts:
            terms = self.admit(prompt, request.vllm_xargs, asked, min_tokens, is_beam_search)
            request.vllm_xargs = with_pin(request.vllm_xargs, terms.pin)
            if asked is None:
                setattr(request, _max_tokens_fields(request)[0], self._note_default(prompt, terms.max_tokens))

    def admit_tokens(self, request: Any, prompt: Prompt) -> None:
        """The token-in, token-out route sends sampling parameters as they are."""
        params = request.sampling_params
        asked = params.max_tokens if request.is_sampling_param_provided("max_tokens") else None
        terms = self.admit(prompt, params.extra_args, asked, params.min_tokens)
        if asked is None:
            self._note_default(prompt, terms.max_tokens)

    def _note_default(self, prompt: Prompt, max_tokens: int) -> int:
        """A lower default in the model's generation config still holds."""
        source = Source.of(prompt)
        source.default_max_tokens = min(max_tokens, self._model_max_tokens or max_tokens)
        source.attach_to(prompt)
        return source.default_max_tokens


def _asked_max_tokens(request: Any) -> int | None:
    values = (getattr(request, name) for name in _max_tokens_fields(request))
    return next((value for value in values if value is not None), None)


def _max_tokens_fields(request: Any) -> list[str]:
    return [name for name in _MAX_TOKENS_FIELDS if name in type(request).model_fields]
