"""Target: how `EngineArgs` is pickled, so that unpickling it loads plugins as building it does.

Reason: Ray Serve LLM builds the arguments and the config in a task on a GPU and starts `AsyncLLM` from them
in another process. Nothing there loads plugins, so requests would go without pins, checks and metrics.
Retired by: `AsyncLLM.__init__` calling `load_general_plugins()`.
"""

from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.plugins import load_general_plugins

from vllm_sink.policy import SETTINGS_KEY


def install() -> None:
    EngineArgs.__reduce_ex__ = _reduce


def _reduce(args: EngineArgs, protocol: int) -> Any:
    if isinstance(args.additional_config, dict) and SETTINGS_KEY in args.additional_config:
        return _new_with_plugins, (type(args),), vars(args)
    return object.__reduce_ex__(args, protocol)


def _new_with_plugins(cls: type) -> object:
    load_general_plugins()
    return object.__new__(cls)
