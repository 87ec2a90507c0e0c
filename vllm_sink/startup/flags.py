"""The `--kv-*` flags: shorthand for the keys of `additional_config["kv_policy"]`."""

import argparse
from typing import Any

from vllm_sink.policy import (
    OVERFLOW_MODES,
    PIN_MODES,
    POLICY_NAMES,
    SETTINGS_KEY,
    PolicyError,
    flag_for,
)
from vllm_sink.startup import store_flags


def layer_numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


FLAGS: dict[str, dict[str, Any]] = {
    "name": {
        "choices": POLICY_NAMES,
        "help": "'sink' pins each sequence's first tokens, keeps a window of recent ones and forgets the "
        "text between, so that streams run in constant KV memory. Default: 'full', which is stock vLLM.",
    },
    "sink_tokens": {"type": int, "help": "Tokens pinned at the start of every sequence. Default: 16."},
    "window": {
        "type": int,
        "help": "Recent tokens that each token sees. Default: --max-model-len minus --kv-sink-tokens.",
    },
    "stream_limit": {
        "type": int,
        "help": "Most tokens, prompt plus output, in one request. Costs 4 bytes of host memory a token for "
        "each of --max-num-seqs. Default: 1048576, or twice the cache if that is more.",
    },
    "pin": {
        "choices": PIN_MODES,
        "help": "What chats pin: 'system' (system prompt and tools), 'task' (the first user message too) or "
        "'none'. Default: 'auto', which pins the chat's opening and keeps an agent's current task in view.",
    },
    "max_sink_tokens": {
        "type": int,
        "help": "Ceiling on a request's pin. Default: the window or half the trained context, whichever is "
        "less. Never more than the KV cache holds.",
    },
    "overflow": {
        "choices": OVERFLOW_MODES,
        "help": "What may be out of view when an answer starts: 'all', 'none', or the default 'history' "
        "(anything but what a chat asks). 'clip' is 'history' that shortens oversized input, not refuses it.",
    },
    "recall_tokens": {
        "type": int,
        "help": "Search a chat's evicted messages for its newest one, and quote up to this many tokens of "
        "the best before it. Search can miss. Default: 0, which is off.",
    },
    "full_layers": {
        "type": layer_numbers,
        "nargs": "+",
        "metavar": "0,7,...",
        "help": "Layers that keep every token. The stream limit is then at most the trained context.",
    },
    "horizon_windows": {
        "type": int,
        "help": "Compute only this many windows of a long prompt: an approximation. Default: all that can "
        "influence the answer, which is exact.",
    },
}


def destination(key: str) -> str:
    return flag_for(key).removeprefix("--").replace("-", "_")


def add_to(parser: argparse.ArgumentParser) -> None:
    """The flags are resolved while parsing: vLLM hands its arguments to processes without plugins loaded."""
    group = parser.add_argument_group("KVPolicyConfig", "Attention sinks, from the vllm-sink plugin.")
    for key, options in FLAGS.items():
        # Suppressed defaults leave no trace in vLLM's arguments or logs while the flags are unused.
        group.add_argument(flag_for(key), default=argparse.SUPPRESS, **options)
    store_flags.add_to(group)
    parse = parser.parse_known_args

    def parse_and_resolve(*args: Any, **kwargs: Any) -> Any:
        namespace, unknown = parse(*args, **kwargs)
        _move_to_additional_config(namespace)
        store_flags.check(namespace)
        return namespace, unknown

    parser.parse_known_args = parse_and_resolve  # type: ignore[method-assign]


def _move_to_additional_config(args: argparse.Namespace) -> None:
    """The flags that were given override their keys."""
    given = {key: vars(args).pop(destination(key)) for key in FLAGS if destination(key) in args}
    if not given:
        return
    if "full_layers" in given:
        given["full_layers"] = [layer for layers in given["full_layers"] for layer in layers]
    settings = args.additional_config.get(SETTINGS_KEY, {})
    if not isinstance(settings, dict):
        raise PolicyError(f"additional_config's {SETTINGS_KEY} must be a mapping, not {settings!r}.")
    args.additional_config = {**args.additional_config, SETTINGS_KEY: {**settings, **given}}
