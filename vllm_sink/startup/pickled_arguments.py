"""Makes unpickling `EngineArgs` load plugins, as building it does."""

from typing import Any

from vllm_sink.compat.check import check_vllm
from vllm_sink.compat.patch import Original, Patch
from vllm_sink.startup.engine_args import read_settings


def _reduce(original: Original, args: Any, protocol: int) -> Any:
    if read_settings(args) is not None:
        return _new_with_plugins, (type(args),), vars(args)
    return original(args, protocol)


def _new_with_plugins(cls: type) -> object:
    from vllm.plugins import load_general_plugins

    # This process may be on a node with another vLLM.
    check_vllm()
    load_general_plugins()
    return object.__new__(cls)


PATCH = Patch(
    reason="Ray Serve LLM builds the arguments and the config in one process and starts AsyncLLM from them "
    "in another. Nothing there loads plugins, so requests would go without pins, checks and metrics.",
    retire_when="AsyncLLM loads plugins itself.",
    is_required=True,
    wraps={"vllm.engine.arg_utils:EngineArgs.__reduce_ex__": _reduce},
)
