"""Admit an HTTP request as soon as it is rendered: once a stream has begun, its status cannot be 400."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.renderers import BaseRenderer
from vllm.renderers.online_renderer import OnlineRenderer

from vllm_sink.compat import targets
from vllm_sink.compat.patch import Original, Patch
from vllm_sink.policy import SinkPolicy
from vllm_sink.server.admission import Admission
from vllm_sink.server.headers import set_headers
from vllm_sink.server.options import OPTION_NAMES, OVERFLOW_ARG, RequestOptions, with_pin
from vllm_sink.server.prompt_notes import Admitted, Prompt, PromptNotes
from vllm_sink.server.renderer import ChatCall, calling
from vllm_sink.server.report import Report, reports_of
from vllm_sink.server.store.history import StoredHistory
from vllm_sink.server.store.stored_chat import stored_chat_of
from vllm_sink.server.system_merging import join_system, unmerged_messages

# In order of precedence; a request type has one or two of them.
_MAX_TOKENS_FIELDS = ("max_output_tokens", "max_completion_tokens", "max_tokens")


class HttpAdmission(Admission):
    def __init__(self, renderer: BaseRenderer, policy: SinkPolicy) -> None:
        super().__init__(renderer, policy)
        self._model_max_tokens = renderer.model_config.get_diff_sampling_param().get("max_tokens")

    def check_unrendered(self, body: Mapping[str, Any]) -> None:
        """The raw body shows what parsing hides: `true` read as 1, and options outside `vllm_xargs`."""
        for name in OPTION_NAMES:
            if name in body:
                message = f'{name} belongs inside vllm_xargs: "vllm_xargs": {{"{name}": ...}}.'
                self.refuse("bad_argument", message, name)
        if isinstance(extra_args := body.get("vllm_xargs"), Mapping):
            self.parse_options(extra_args)

    def prepare(self, request: Any) -> RequestOptions:
        """Before rendering, which would refuse a `max_tokens` above the stream limit."""
        if (_asked_max_tokens(request) or 0) > self.policy.stream_limit:
            _set_max_tokens(request, self.policy.stream_limit)
        if "truncation" in request.model_fields_set and getattr(request, "truncation", None) == "disabled":
            request.vllm_xargs = {OVERFLOW_ARG: "none", **(request.vllm_xargs or {})}
        options = self.parse_options(
            request.vllm_xargs, getattr(request, "prompt_logprobs", None) is not None
        )
        if not (stored := stored_chat_of(request)):
            return options
        # An earlier part of a stored chat is only measured, and gets no answer.
        return replace(
            options,
            num_left_out=stored.carry.num_messages,
            history_of=partial(StoredHistory, stored),
            read_media=stored.read_media,
            recall_tokens=options.recall_tokens if stored.is_complete else 0,
        )

    def admit_request(self, request: Any, options: RequestOptions, prompts: list[Prompt]) -> None:
        """Note each prompt's pin and length for the engine, and report them to the client."""
        if stored := stored_chat_of(request):
            with self._resending_media(prompts[0]):
                stored.settle(PromptNotes.of(prompts[0]).view, len(prompts[0].get("prompt_token_ids") or ()))
        asked = _asked_max_tokens(request)
        min_tokens = getattr(request, "min_tokens", None) or 0
        is_beam_search = getattr(request, "use_beam_search", False)
        admitted = [
            self.admit_noting(prompt, options, asked, min_tokens, is_beam_search) for prompt in prompts
        ]
        # Only a completion has several prompts. They share the request's length, which a beam search goes by.
        max_tokens = (min if is_beam_search else max)(each.max_tokens for each in admitted)
        if asked is None or max_tokens < asked:
            _set_max_tokens(request, max_tokens)
        if "_kv_body" not in vars(request):
            # It is only rendered here, and its parameters must take the pin to another server.
            request.vllm_xargs = with_pin(request.vllm_xargs, admitted[0].pin)
        request._kv_reports = [
            Report.of(
                self.policy, PromptNotes.of(prompt), self.granted(each.pin), _sent_messages(request), options
            )
            for prompt, each in zip(prompts, admitted, strict=True)
        ]
        if stored:
            request._kv_reports = list(map(stored.for_whole_chat, request._kv_reports))

    def admit_tokens(self, request: Any, prompt: Prompt) -> None:
        """The token-in, token-out route sends sampling parameters as they are."""
        params = request.sampling_params
        asked = params.max_tokens if request.is_sampling_param_provided("max_tokens") else None
        self.admit_noting(prompt, self.parse_options(params.extra_args), asked, params.min_tokens, False)

    def admit_noting(
        self,
        prompt: Prompt,
        options: RequestOptions,
        asked: int | None,
        min_tokens: int,
        is_beam_search: bool,
    ) -> Admitted:
        """A lower default in the model's generation config still holds."""
        admitted = self.admit(prompt, options, asked, min_tokens, is_beam_search)
        if asked is None and self._model_max_tokens:
            admitted = admitted._replace(max_tokens=min(admitted.max_tokens, self._model_max_tokens))
        notes = PromptNotes.of(prompt)
        notes.admitted = admitted
        notes.attach_to(prompt)
        return admitted


def _asked_max_tokens(request: Any) -> int | None:
    # Not `getattr`, which would warn that a chat's `max_tokens` is deprecated.
    values = (vars(request)[name] for name in _max_tokens_fields(request))
    return next((value for value in values if value is not None), None)


def _set_max_tokens(request: Any, max_tokens: int) -> None:
    setattr(request, _max_tokens_fields(request)[0], max_tokens)


def _max_tokens_fields(request: Any) -> list[str]:
    return [name for name in _MAX_TOKENS_FIELDS if name in type(request).model_fields]


def _sent_messages(request: Any) -> list[Any]:
    """The body has them as the client listed them, where a route converts its request into a chat's."""
    body = {**vars(request), **vars(request).get("_kv_body", {})}
    sent = body.get("input" if isinstance(request, ResponsesRequest) else "messages")
    return sent if isinstance(sent, list) else [{"role": "user"}]


def _add_admission(original: Original, self: OnlineRenderer, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self.kv_admission = HttpAdmission.of(self.renderer)


async def _serve(original: Original, self: Any, request: Any, raw_request: Any = None) -> Any:
    if not (admission := self.online_renderer.kv_admission):
        return await original(self, request, raw_request)
    # Starlette keeps a parsed body there. Batch jobs and Ray have none, and asking for it would block.
    request._kv_body = getattr(raw_request, "_json", None) or request.model_extra or {}
    admission.check_unrendered(request._kv_body)
    response = await original(self, request, raw_request)
    if raw_request is not None:
        set_headers(raw_request, reports_of(request))
    return response


async def _admit_batch(original: Original, self: Any, request: Any) -> Any:
    rendered = await original(self, request)
    if isinstance(rendered, tuple):
        request._kv_reports = [report for single in rendered[0] for report in reports_of(single)]
    return rendered


async def _admit_chat(
    original: Original, self: OnlineRenderer, request: Any, messages: list[Any], *args: Any, **kwargs: Any
) -> Any:
    admission = self.kv_admission
    if (
        not admission
        or not isinstance(request, ChatCompletionRequest | ResponsesRequest)
        or only_counts(kwargs)
    ):
        with calling(ChatCall(only_counts=only_counts(kwargs))):
            return await original(self, request, messages, *args, **kwargs)
    options, unmerged = admission.prepare(request), unmerged_messages(request)
    with calling(ChatCall(options, merge_system=join_system if unmerged else None)):
        conversation, prompts = await original(self, request, unmerged or messages, *args, **kwargs)
    # Admission renders and tokenises parts of the chat, which must not stall other streams.
    admit = partial(admission.admit_request, request, options, prompts)
    await self.renderer.run_off_loop(admit, len(prompts[0].get("prompt") or ""), "mm_hashes" in prompts[0])
    return conversation, prompts


def only_counts(kwargs: dict[str, Any]) -> bool:
    """The routes that only count tokens bring their own tokenising parameters."""
    return kwargs.get("tok_params") is not None


async def _admit_completion(original: Original, self: OnlineRenderer, request: Any, **kwargs: Any) -> Any:
    if not (admission := self.kv_admission):
        return await original(self, request, **kwargs)
    options = admission.prepare(request)
    prompts = await original(self, request, **kwargs)
    if not isinstance(prompts, ErrorResponse):
        admission.admit_request(request, options, prompts)
    return prompts


async def _admit_tokens(
    original: Original, self: ServingTokens, request: Any, *args: Any, **kwargs: Any
) -> Any:
    prompt = await original(self, request, *args, **kwargs)
    if admission := self.online_renderer.kv_admission:
        admission.admit_tokens(request, prompt)
    return prompt


PATCH = Patch(
    reason="vLLM lets a request into the engine only after a stream's headers are sent, too late for an "
    "HTTP 400. By then it has replaced an omitted max_tokens with all of the stream limit.",
    retire_when="A plugin hook runs between rendering and the start of the response.",
    is_required=True,
    wraps={
        f"{targets.ONLINE_RENDERER}.__init__": _add_admission,
        f"{targets.CHAT}.create_chat_completion": _serve,
        f"{targets.CHAT_BATCH}.create_batch_chat_completion": _serve,
        f"{targets.CHAT_BATCH}.render_batch_chat_request": _admit_batch,
        f"{targets.COMPLETION}.create_completion": _serve,
        f"{targets.RESPONSES}.create_responses": _serve,
        f"{targets.ONLINE_RENDERER}.preprocess_chat": _admit_chat,
        f"{targets.ONLINE_RENDERER}.render_completion": _admit_completion,
        f"{targets.TOKENS}.build_engine_input": _admit_tokens,
    },
)
