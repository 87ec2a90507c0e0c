"""The part of a server that renders and admits chats, with no engine behind it."""

import argparse
import asyncio
import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from starlette.datastructures import State
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.launchers.render.app_state import init_render_app_state
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import VLLMValidationError

from vllm_sink.policy import SETTINGS_KEY, SinkPolicy
from vllm_sink.server.http_admission import HttpAdmission
from vllm_sink.server.metrics.request_counts import Reason
from vllm_sink.server.options import RequestOptions
from vllm_sink.server.prompt_notes import Chooser, Prompt
from vllm_sink.server.renderer import SinkRenderer
from vllm_sink.server.view.chat import Chat
from vllm_sink.tools.loading import loading
from vllm_sink.tools.replay.records import Malformed


class Refused(VLLMValidationError):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@contextmanager
def rendering() -> Iterator[None]:
    try:
        yield
    except Refused:
        raise
    except Exception as error:  # A template is a program, and may raise anything.
        raise Malformed(f"the server cannot render it: {error}") from error


class TrialAdmission(HttpAdmission):
    """One of several policies that share a renderer. Its pool is taken to hold any pin up to the ceiling."""

    num_left_out = 0
    """Messages of the chat at hand that are not sent."""

    @property
    def ceiling(self) -> int:
        return self.policy.max_sink_tokens

    def granted(self, pin: int) -> int:
        return min(pin, self.ceiling)

    def prepare(self, request: Any) -> RequestOptions:
        return replace(super().prepare(request), num_left_out=self.num_left_out)

    def admit_request(self, request: Any, options: RequestOptions, prompts: list[Prompt]) -> None:
        """Left to the caller, who admits one rendering under many policies."""

    def refuse(self, reason: Reason, message: str, parameter: str | None) -> NoReturn:
        raise Refused(reason, message)


class _ReplayRenderer(SinkRenderer):
    """Drops two precautions that only a live server needs. They took most of a turn's time."""

    async def run_off_loop(self, function: Callable[[], Any], *_: object, **__: object) -> Any:
        """There are no other streams to stall."""
        return function()

    async def render_chat_async(self, *args: Any, **kwargs: Any) -> Any:
        return self.render_chat(*args, **kwargs)

    def view_chooser(self, chat: Chat, options: RequestOptions, cache_salt: object) -> Chooser:
        """A server measures each pin afresh, because a template may print the time."""
        ruler = chat.ruler
        for name in ("count_head", "count_preamble"):
            setattr(ruler, name, partial(ruler.remember, getattr(ruler, name)))
        return super().view_chooser(chat, options, cache_salt)


class Frontend:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        config = self._config(None)
        state = State()
        with loading(arguments.model):
            asyncio.run(init_render_app_state(config, state, arguments))
        self._online = state.online_renderer
        # Tools are printed whether or not a parser for their calls is named.
        self._online.enable_auto_tools = True
        self.renderer = self._online.renderer
        live = type(self.renderer)
        self.renderer.__class__ = type(
            live.__name__, (_ReplayRenderer, live), {"__module__": live.__module__}
        )
        self.widest: SinkPolicy = self.renderer.admission.policy
        """Its cache is all that the model sees."""

    def policy(self, window: int) -> SinkPolicy:
        policy = SinkPolicy.of(self._config(window))
        assert policy is not None
        return policy

    def admission(self, policy: SinkPolicy) -> TrialAdmission:
        return TrialAdmission(self.renderer, policy)

    async def render(self, request: Any, admission: TrialAdmission) -> Prompt:
        self._online.kv_admission = self.renderer.admission = admission
        with rendering():
            rendered = await self._online.render_chat(request)
            if isinstance(rendered, ErrorResponse):
                raise ValueError(rendered.error.message)
        return rendered[1][0]

    def _config(self, window: int | None) -> Any:
        arguments = copy.deepcopy(self._arguments)
        arguments.additional_config[SETTINGS_KEY]["window"] = window
        with loading(arguments.model):
            return EngineArgs.from_cli_args(arguments).create_engine_config()
