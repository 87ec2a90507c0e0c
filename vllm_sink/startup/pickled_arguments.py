"""Makes unpickling `EngineArgs` load plugins, as building it does."""

from typing import Any

from vllm.plugins import load_general_plugins

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.policy import SETTINGS_KEY


def _reduce(original: Original, args: Any, protocol: int) -> Any:
    if isinstance(args.additional_config, dict) and SETTINGS_KEY in args.additional_config:
        return _new_with_plugins, (type(args),), vars(args)
    return original(args, protocol)


def _new_with_plugins(cls: type) -> object:
    load_general_plugins()
    return object.__new__(cls)


PATCH = Patch(
    reason="Ray Serve LLM builds the arguments and the config in one process and starts AsyncLLM from them "
    "in another. Nothing there loads plugins, so requests would go without pins, checks and metrics.",
    retire_when="AsyncLLM loads plugins itself.",
    is_required=True,
    wraps={"vllm.engine.arg_utils:EngineArgs.__reduce_ex__": _reduce},
)
