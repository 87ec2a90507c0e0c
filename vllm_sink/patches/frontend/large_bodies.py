"""Parse a large request body faster, and keep its token ids in a fifth of the memory.

Target: Starlette's `Request.json`, through which FastAPI reads every body.
Reason: `json.loads` stops every other stream while it runs, and its one int object a token stays alive as
long as the request. The value is unchanged.
Retire when: vLLM reads token ids into arrays.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from starlette.requests import Request

from vllm_sink.frontend import right_of_way
from vllm_sink.frontend.packed_ids import share_equal_ids
from vllm_sink.patches import wrap

LARGE_BODY_BYTES = 2**18


def install() -> None:
    wrap(Request, "json", _json)


async def _json(original: Callable[..., Any], self: Any) -> Any:
    if hasattr(self, "_json"):
        return self._json
    is_large = len(body := await self.body()) >= LARGE_BODY_BYTES
    right_of_way.announce(is_long=is_large)
    if is_large:
        await right_of_way.give_way()
        # Starlette words the errors, and accepts some things that strict JSON does not.
        with suppress(ValueError, RecursionError):
            self._json = msgspec.json.decode(body)
            if isinstance(self._json, dict):
                share_equal_ids(self._json.get("prompt"))
    return await original(self)
