"""Patches `EngineArgs` to add the `--kv-*` flags and apply `additional_config["kv_policy"]`.

vLLM has no hook for a plugin's flags or for editing the finished config. Either would retire a part of this.
"""

import argparse
from collections.abc import Callable
from typing import Any

import vllm
from vllm.engine.arg_utils import EngineArgs

from vllm_sink import flags
from vllm_sink.patches import wrap
from vllm_sink.policy import RESOLVED_KEY, SETTINGS_KEY, PolicyError, Settings

SUPPORTED_VLLM = "0.36"
# vLLM ignores keys that it does not know, so these near misses would pass in silence.
_MISPLACED_KEYS = {RESOLVED_KEY, *map(flags.destination, flags.FLAGS)} - {SETTINGS_KEY}


def is_vllm_supported() -> bool:
    return vllm.__version__.startswith(SUPPORTED_VLLM + ".")


def _add_flags(original: Callable[..., Any], parser: argparse.ArgumentParser) -> Any:
    flags.add_to(parser)
    return original(parser)


def _read_settings(engine_args: Any) -> Settings | None:
    """None with the policy off."""
    additional = engine_args.additional_config
    if not isinstance(additional, dict):
        return None
    for key in additional.keys() & _MISPLACED_KEYS:
        raise PolicyError(f'Unknown additional_config key {key!r}. Settings go under "{SETTINGS_KEY}".')
    settings = Settings.parse(additional.get(SETTINGS_KEY, {}))
    if settings.name != "sink":
        return None
    if not is_vllm_supported():
        raise PolicyError(
            f"vllm-sink works inside vLLM {SUPPORTED_VLLM} only, and this is vLLM {vllm.__version__}. "
            f"Install 'vllm=={SUPPORTED_VLLM}.*'."
        )
    return settings


def _check_model(original: Callable[..., Any], engine_args: Any) -> Any:
    is_on = _read_settings(engine_args) is not None
    model_config = original(engine_args)
    if is_on:
        from vllm_sink.startup.model_support import check_model

        check_model(model_config)
    return model_config


def _apply_policy(original: Callable[..., Any], engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    settings = _read_settings(engine_args)
    if settings is None:
        return original(engine_args, *args, **kwargs)
    from vllm_sink.startup.compatibility import check_device
    from vllm_sink.startup.configure import apply_policy

    check_device()
    vllm_config = original(engine_args, *args, **kwargs)
    apply_policy(vllm_config, settings)
    return vllm_config


def install() -> None:
    # The base method: `AsyncEngineArgs.add_cli_args` is already running when it loads plugins.
    wrap(EngineArgs, "add_cli_args", _add_flags)
    wrap(EngineArgs, "create_model_config", _check_model)
    wrap(EngineArgs, "create_engine_config", _apply_policy)
