"""Adds the `--kv-*` flags to vLLM's arguments, and applies `additional_config["kv_policy"]` to its config."""

import argparse
from typing import Any

from vllm_sink.compat.check import check_vllm
from vllm_sink.compat.patch import Original, Patch
from vllm_sink.policy import RESOLVED_KEY, SETTINGS_KEY, PolicyError, Settings
from vllm_sink.startup import flags

# vLLM ignores keys that it does not know, so these near misses would pass in silence.
_MISPLACED_KEYS = {RESOLVED_KEY, *map(flags.destination, flags.FLAGS)} - {SETTINGS_KEY}


def _add_flags(original: Original, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
    flags.add_to(parser)
    return original(parser, *args, **kwargs)


def read_settings(engine_args: Any) -> Settings | None:
    """None with the policy off."""
    additional = engine_args.additional_config
    if not isinstance(additional, dict):
        return None
    for key in additional.keys() & _MISPLACED_KEYS:
        raise PolicyError(f'Unknown additional_config key {key!r}. Settings go under "{SETTINGS_KEY}".')
    settings = Settings.parse(additional.get(SETTINGS_KEY, {}))
    if settings.name != "sink":
        return None
    check_vllm()
    return settings


def _check_model(original: Original, engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    is_on = read_settings(engine_args) is not None
    model_config = original(engine_args, *args, **kwargs)
    if is_on:
        from vllm_sink.startup.model_support import check_model

        check_model(model_config)
    return model_config


def _apply_policy(original: Original, engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    settings = read_settings(engine_args)
    if settings is None:
        return original(engine_args, *args, **kwargs)
    from vllm_sink.startup.compatibility import check_arguments, check_device
    from vllm_sink.startup.configure import apply_policy

    check_device()
    check_arguments(engine_args)
    vllm_config = original(engine_args, *args, **kwargs)
    apply_policy(vllm_config, settings)
    return vllm_config


PATCH = Patch(
    reason="vLLM has no hook for a plugin's flags, or for editing the finished config.",
    retire_when="Plugins can add flags and edit the config.",
    is_required=True,
    wraps={
        # The base method: `AsyncEngineArgs.add_cli_args` is already running when it loads plugins.
        "vllm.engine.arg_utils:EngineArgs.add_cli_args": _add_flags,
        "vllm.engine.arg_utils:EngineArgs.create_model_config": _check_model,
        "vllm.engine.arg_utils:EngineArgs.create_engine_config": _apply_policy,
    },
)
