"""Repeat the policy's usage fields in response headers: some clients drop those fields when they stream."""

from typing import Any

from fastapi import FastAPI
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.server.report import Report, total

_STATE_KEY = "kv_policy_headers"
# Proxies such as nginx take 4 KiB of headers by default.
_MAX_LISTED = 256


def set_headers(raw_request: Any, reports: list[Report]) -> None:
    """The counts are those of the answer's start, since the headers go out before it."""
    fields = total([report.fields(report.num_prompt) for report in reports])
    headers = {f"x-{name.replace('_', '-')}": _as_text(value) for name, value in fields.items()}
    setattr(raw_request.state, _STATE_KEY, headers)


def _as_text(value: int | list[int]) -> str:
    return ",".join(map(str, value[-_MAX_LISTED:])) if isinstance(value, list) else str(value)


class ReportHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] == 200:
                MutableHeaders(scope=message).update(scope.get("state", {}).get(_STATE_KEY, {}))
            await send(message)

        await self._app(scope, receive, send_with_headers)


def _add_middleware(original: Original, args: Any, app: FastAPI, *more: Any, **kwargs: Any) -> None:
    app.add_middleware(ReportHeaders)
    original(args, app, *more, **kwargs)


PATCH = Patch(
    reason="vLLM's routes build their responses themselves, and its endpoint plugins are off unless the user "
    "names them.",
    retire_when="A handler can add response headers.",
    is_required=True,
    wraps={"vllm.entrypoints.launchers.app:init_entrypoints_middleware": _add_middleware},
)
