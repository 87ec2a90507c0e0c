"""Refuses an HTTP body while it arrives, before any of it is parsed."""

from http import HTTPStatus
from typing import Any

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_sink.server.limits.json_census import JsonCensus
from vllm_sink.server.limits.renderer import LimitedRenderer
from vllm_sink.server.metrics.request_counts import count_refusal

# Most clients read the answer only once they have sent everything, so this much is read and dropped.
MAX_DROPPED_BYTES = 2**30
BODY_KEY = "vllm_sink.body"


class BodyLimits:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            renderer = scope["app"].state.online_renderer.renderer
            if isinstance(renderer, LimitedRenderer):
                scope[BODY_KEY] = body = Body(renderer, Headers(scope=scope), receive)
                receive = body.receive
        await self.app(scope, receive, send)


class Body:
    def __init__(self, renderer: Any, headers: Headers, receive: Receive) -> None:
        self.renderer = renderer
        self.num_bytes = 0
        self.census = JsonCensus()
        self._announced_bytes = int(headers.get("content-length", 0))
        self._is_upload = headers.get("content-type", "").startswith("multipart/")
        self._receive = receive

    async def receive(self) -> Message:
        message = await self._receive()
        if chunk := message.get("body"):
            self.num_bytes += len(chunk)
            if not self._is_upload:
                self.census.add(chunk)
            if excess := self._excess():
                count_refusal(self.renderer.config, "too_large")
                await self._drop_rest(message)
                problem = f"The request's body has more than {excess}, the limit of this server."
                raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)
        return message

    def _excess(self) -> str | None:
        census, sizes = self.census, self.renderer.sizes
        counts = (
            (max(self.num_bytes, self._announced_bytes), sizes.body_bytes, "bytes"),
            (census.objects, sizes.containers, "JSON objects (messages, content parts, tools and the like)"),
            (census.arrays, sizes.containers, "JSON arrays"),
            (census.strings, sizes.strings, "JSON strings"),
            (census.values, sizes.values, "JSON values (token ids and the like)"),
        )
        return next((f"{limit} {unit}" for count, limit, unit in counts if count > limit), None)

    async def _drop_rest(self, message: Message) -> None:
        num_dropped = 0
        while message.get("more_body") and num_dropped < MAX_DROPPED_BYTES:
            message = await self._receive()
            num_dropped += len(message.get("body", b""))
