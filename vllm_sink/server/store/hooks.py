"""Opens the store for a server that has one, and sends it the turns of stored chats."""

import functools
import threading
import time
from contextlib import suppress
from typing import Any

from fastapi import FastAPI, HTTPException
from vllm import envs

from vllm_sink.compat import targets
from vllm_sink.compat.patch import Original, Patch
from vllm_sink.policy import PolicyError
from vllm_sink.startup.store_flags import StoreSettings

SWEEP_SECONDS = 600


def _add_routes(original: Original, app: FastAPI) -> None:
    if settings := StoreSettings.of(app.state.args):
        if envs.VLLM_ENABLE_RESPONSES_API_STORE:
            raise PolicyError("--kv-session-store replaces VLLM_ENABLE_RESPONSES_API_STORE. Unset that.")
        # A server without a store does not import SQLAlchemy.
        from vllm_sink.server.store.chats import Chats
        from vllm_sink.server.store.database import Database
        from vllm_sink.server.store.routes import router

        app.state.kv_chats = chats = Chats(Database(settings.url.get_secret_value()), settings.days)
        threading.Thread(target=_sweep, args=(chats,), name="chat-expiry", daemon=True).start()
        # First, so that ours is the route that retrieves a response.
        app.include_router(router)
    original(app)


def _sweep(chats: Any) -> None:
    while True:
        # The failure has been logged.
        with suppress(HTTPException):
            chats.delete_expired()
        time.sleep(SWEEP_SECONDS)


async def _serve(original: Original, self: Any, request: Any, raw_request: Any = None) -> Any:
    # Ray Serve makes requests that belong to no application.
    app = raw_request and raw_request.scope.get("app")
    chats = app and getattr(app.state, "kv_chats", None)
    has_history = request.previous_response_id is not None or _names_conversation(request)
    if not chats or (request.store is False and not has_history):
        return await original(self, request, raw_request)
    from vllm_sink.server.store.routes import api_key_of
    from vllm_sink.server.store.turns import StoredTurn

    turn = StoredTurn(chats, self.renderer, api_key_of(raw_request), request, await raw_request.body())
    return await turn.serve(functools.partial(original, self, raw_request=raw_request))


async def _refuse_conversation(original: Original, self: Any, request: Any, **kwargs: Any) -> Any:
    """vLLM would ignore the field, and answer without the history."""
    if self.kv_admission and _names_conversation(request):
        problem = "conversation needs POST /v1/responses, on a server started with --kv-session-store."
        self.kv_admission.refuse("bad_argument", problem, "conversation")
    return await original(self, request, **kwargs)


def _names_conversation(request: Any) -> bool:
    return request.model_extra.get("conversation") is not None


RELIES_ON = (f"{targets.RESPONSES}.responses_stream_generator",)
PATCH = Patch(
    reason="vLLM's own store of responses is a process's memory, grows with the square of a chat's length, "
    "and drops tool calls and system messages. It has no conversations.",
    retire_when="vLLM takes a store from a plugin.",
    is_required=True,
    wraps={
        "vllm.entrypoints.generate.api_router:register_generate_api_routers": _add_routes,
        f"{targets.RESPONSES}._create_responses": _serve,
        f"{targets.ONLINE_RENDERER}.render_responses": _refuse_conversation,
    },
)
