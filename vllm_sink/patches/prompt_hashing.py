"""Hash a long prompt's blocks with `PromptHasher`.

Target: `EngineCore.preprocess_add_request`, which accepts hashes that come with the request.
Reason: vLLM hashes every prompt from its start, in the one thread through which all requests enter.
Retire when: the engine remembers the hashes of earlier turns.
"""

from collections.abc import Callable
from typing import Any

from vllm_sink.patches import wrap
from vllm_sink.policy import SinkPolicy


def install() -> None:
    from vllm.v1.engine.core import EngineCore

    wrap(EngineCore, "preprocess_add_request", _preprocess)


def _preprocess(original: Callable[..., Any], core: Any, request: Any) -> Any:
    if not hasattr(core, "_prompt_hasher"):
        core._prompt_hasher = _make_hasher(core)
    if core._prompt_hasher is not None and request.block_hashes is None:
        request.block_hashes = core._prompt_hasher.hash_prompt(request)
    return original(core, request)


def _make_hasher(core: Any) -> Any:
    if core.prefix_hash_config is None or SinkPolicy.of(core.vllm_config) is None:
        return None
    from vllm_sink.scheduler.prompt_hashes import PromptHasher

    return PromptHasher(core.prefix_hash_config)
