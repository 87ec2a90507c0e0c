"""Puts the checks of a request's body in front of every HTTP route."""

from typing import Any

from fastapi import Depends, FastAPI
from starlette.requests import HTTPConnection

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.server.limits.body import BODY_KEY, BodyLimits
from vllm_sink.server.limits.fields import check_fields
from vllm_sink.server.limits.first_error import stop_at_first_error

# With fewer values, all the errors of a body fit in about 200 MiB.
MIN_VALUES_TO_FAIL_FAST = 2**14


async def _check_parsed(connection: HTTPConnection) -> None:
    """FastAPI runs a dependency after it has parsed the body, and before it validates it."""
    if (body := connection.scope.get(BODY_KEY)) is None:
        return
    if isinstance(fields := await _json(connection), dict):
        check_fields(body.renderer, fields, body.num_bytes)
    if body.census.values >= MIN_VALUES_TO_FAIL_FAST:
        stop_at_first_error(connection.scope["route"])


async def _json(request: Any) -> Any:
    """Starlette keeps it for the route. None where the route will refuse the body, or takes no JSON."""
    if "json" not in request.headers.get("content-type", "").partition(";")[0].lower():
        return None
    try:
        return await request.json()
    except ValueError:
        return None


def _guard_routes(original: Original, args: Any, app: FastAPI, *more: Any, **kwargs: Any) -> None:
    # The first middleware is the innermost: API keys are checked before it, and metrics see its refusals.
    app.add_middleware(BodyLimits)
    app.router.dependencies.append(Depends(_check_parsed))
    original(args, app, *more, **kwargs)


RELIES_ON = ("vllm.entrypoints.launchers.app:build_app",)
PATCH = Patch(
    reason="vLLM reads, parses and validates a body of any size, on the thread that serves every stream. Its "
    "endpoint plugins are off unless the user names them.",
    retire_when="vLLM limits the size of a request's body.",
    is_required=True,
    wraps={"vllm.entrypoints.launchers.app:register_api_routers": _guard_routes},
)
