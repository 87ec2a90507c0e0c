"""Check and send a long prompt's ids as an array.

Target: `BaseRenderer.validate_token_ids` and `core_client._with_packed_prompt`.
Reason: their three passes over a million Python ints stop every other stream for 30 ms on each turn. What is
refused and what is sent are unchanged.
Retire when: the front end keeps prompts in arrays, as the engine does.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from vllm.renderers.base import BaseRenderer
from vllm.v1.engine import core_client

from vllm_sink.frontend.packed_ids import pack_long_list
from vllm_sink.patches import wrap


def install() -> None:
    wrap(BaseRenderer, "validate_token_ids", _validate)
    wrap(core_client, "_with_packed_prompt", _pack)


def _validate(original: Callable[..., None], self: Any, token_ids: Any, **kwargs: Any) -> None:
    packed = pack_long_list(token_ids)
    original(self, token_ids if packed is None else [int(packed.min()), int(packed.max())], **kwargs)


def _pack(original: Callable[..., Any], request: Any) -> Any:
    packed = pack_long_list(request.prompt_token_ids)
    return original(request) if packed is None else msgspec.structs.replace(request, prompt_token_ids=packed)
