"""The settings of the sink policy, their validation, and the arithmetic of what a token sees."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

SETTINGS_KEY = "kv_policy"
RESOLVED_KEY = "kv_policy_resolved"
VERSION_KEY = "kv_policy_plugin_version"
PIN_ARG = "kv_sink_tokens"
# Set by the server alone: the next turn will go back this much further than the rewind margin.
REWIND_ARG = "kv_rewound_tokens"
# The scheduler sets this beside the pin, because vLLM does not send `cache_salt` to the workers.
SALTED_ARG = "kv_is_salted"

POLICY_NAMES = ("full", "sink")
PIN_MODES = ("auto", "none", "system", "task")
OVERFLOW_MODES = ("history", "clip", "all", "none")

MIN_DEFAULT_STREAM_LIMIT = 2**20
# The second and third axes of a CUDA launch grid end here.
MAX_GRID_HEIGHT = 65535
# vLLM copies a prompt to the worker, and counts its tokens for penalties, with one row of a grid for every
# 1,024 tokens. A longer prompt would stop the engine.
MAX_STREAM_LIMIT = MAX_GRID_HEIGHT * 1024


class PolicyError(ValueError):
    """A setting or combination that cannot be served exactly. The message names the way out."""


def flag_for(key: str) -> str:
    return "--kv-policy" if key == "name" else "--kv-" + key.replace("_", "-")


def is_count(value: object, minimum: int = 0) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= minimum


@dataclass(frozen=True)
class Settings:
    """What the user wrote under `additional_config["kv_policy"]`. None means "derive it"."""

    name: str = "full"
    sink_tokens: int = 16
    window: int | None = None
    stream_limit: int | None = None
    pin: str = "auto"
    max_sink_tokens: int | None = None
    overflow: str = "history"
    full_layers: tuple[int, ...] = ()
    horizon_windows: int | None = None
    recall_tokens: int = 0

    @classmethod
    def parse(cls, given: object) -> Self:
        if not isinstance(given, Mapping):
            raise PolicyError(f'{SETTINGS_KEY} must be a mapping such as {{"name": "sink"}}, not {given!r}.')
        known = [field.name for field in fields(cls)]
        if unknown := [key for key in given if key not in known]:
            raise PolicyError(f"Unknown {SETTINGS_KEY} key {unknown[0]!r}. The keys are {', '.join(known)}.")
        values = {key: value for key, value in given.items() if value is not None}
        for key, value in values.items():
            _check_setting(key, value)
        if values.get("name") != "sink" and (orphans := [key for key in values if key != "name"]):
            raise PolicyError(
                f"{flag_for(orphans[0])} has no effect without the sink policy. "
                "Add --kv-policy sink, or drop the setting."
            )
        values["full_layers"] = tuple(sorted(set(values.get("full_layers", ()))))
        return cls(**values)

    def resolve(self, max_model_len: int, trained_length: int, num_layers: int) -> "SinkPolicy":
        """Fill in the defaults that depend on the model."""
        window = self.window or max(max_model_len - self.sink_tokens, 1)
        cache = self.sink_tokens + window
        if cache > max_model_len:
            raise PolicyError(
                f"--kv-sink-tokens {self.sink_tokens} plus --kv-window {window} is {cache} tokens, more than "
                f"the {max_model_len} that the model sees (--max-model-len). Lower one of them."
            )
        if self.full_layers and self.full_layers[-1] >= num_layers:
            raise PolicyError(
                f"--kv-full-layers names layer {self.full_layers[-1]}, "
                f"but the model's layers are 0 to {num_layers - 1}."
            )
        if self.full_layers and self.horizon_windows:
            raise PolicyError(
                "--kv-horizon-windows skips tokens that --kv-full-layers must keep. Drop one of the two."
            )
        if self.max_sink_tokens is not None and self.max_sink_tokens < self.sink_tokens:
            raise PolicyError(
                f"--kv-max-sink-tokens {self.max_sink_tokens} is below --kv-sink-tokens {self.sink_tokens}. "
                "Raise the first or lower the second."
            )
        if self.recall_tokens > window:
            raise PolicyError(
                f"--kv-recall-tokens {self.recall_tokens} must fit in --kv-window {window}. Lower the first."
            )
        ceiling = default_ceiling(self.sink_tokens, window, trained_length)
        return SinkPolicy(
            sink_tokens=self.sink_tokens,
            window=window,
            trained_length=trained_length,
            stream_limit=self._resolve_stream_limit(cache, max_model_len, trained_length),
            max_sink_tokens=ceiling if self.max_sink_tokens is None else self.max_sink_tokens,
            pin=self.pin,
            overflow=self.overflow,
            full_layers=self.full_layers,
            horizon_windows=self.horizon_windows,
            recall_tokens=self.recall_tokens,
        )

    def _resolve_stream_limit(self, cache: int, max_model_len: int, trained_length: int) -> int:
        if self.stream_limit is None:
            return max_model_len if self.full_layers else max(MIN_DEFAULT_STREAM_LIMIT, 2 * cache)
        if not cache <= self.stream_limit <= MAX_STREAM_LIMIT:
            raise PolicyError(
                f"--kv-stream-limit must be between the cache size ({cache} tokens) and {MAX_STREAM_LIMIT}, "
                f"the longest prompt that vLLM's GPU kernels can be launched for, not {self.stream_limit}."
            )
        if self.full_layers and self.stream_limit > trained_length:
            raise PolicyError(
                f"--kv-full-layers keeps every token at its own position, so --kv-stream-limit cannot pass "
                f"the trained context of {trained_length} tokens. Lower it, or drop --kv-full-layers."
            )
        return self.stream_limit


def _check_setting(key: str, value: object) -> None:
    choices = {"name": POLICY_NAMES, "pin": PIN_MODES, "overflow": OVERFLOW_MODES}.get(key)
    if choices:
        valid, expected = value in choices, "one of " + ", ".join(choices)
    elif key == "full_layers":
        valid = isinstance(value, list | tuple) and all(map(is_count, value))
        expected = "a list of layer numbers, counted from 0"
    else:
        minimum = 0 if key.endswith("_tokens") else 1
        valid, expected = is_count(value, minimum), f"an integer of at least {minimum}"
    if not valid:
        raise PolicyError(f"{flag_for(key)} must be {expected}, not {value!r}.")


@dataclass(frozen=True)
class SinkPolicy:
    """The settings resolved against a model. Every process reads it from the engine's config.

    The token at index t attends to t - window + 1 .. t at their true distances, and to the pinned tokens
    that have left that window as if it stood at position min(t, pinned + window - 1, trained_length - 1).
    """

    sink_tokens: int
    window: int
    trained_length: int
    stream_limit: int
    max_sink_tokens: int
    pin: str = "auto"
    overflow: str = "history"
    full_layers: tuple[int, ...] = ()
    horizon_windows: int | None = None
    recall_tokens: int = 0

    @classmethod
    def of(cls, vllm_config: Any) -> Self | None:
        """The policy of an engine, or None where it is off."""
        additional = vllm_config.additional_config
        resolved = additional.get(RESOLVED_KEY) if isinstance(additional, dict) else None
        return cls(**{**resolved, "full_layers": tuple(resolved["full_layers"])}) if resolved else None

    def to_config(self) -> dict[str, Any]:
        return {RESOLVED_KEY: asdict(self)}

    @property
    def cache(self) -> int:
        """Tokens in view of a request that keeps the server's pin."""
        return self.sink_tokens + self.window

    def pinned_tokens(self, extra_args: Mapping[str, Any] | None) -> int:
        """The pin that a request asks for. The server refuses bad values; the engine must survive them."""
        pin: Any = (extra_args or {}).get(PIN_ARG)
        return pin if is_count(pin) else self.sink_tokens

    def is_global(self, layer_window: int | None, shared_window: int | None) -> bool:
        """Whether a layer gets the policy's window and pin, or keeps a shorter window of its own.

        A window that all layers share counts as the model's context: start-up fitted the cache inside it.
        """
        return layer_window is None or layer_window == shared_window or layer_window >= self.trained_length

    def evicted_tokens(self, num_tokens: int, pinned: int) -> int:
        """How many of a stream's tokens its last token cannot see."""
        return max(0, num_tokens - pinned - self.window)

    def first_pin_dependent_token(self, pinned: int) -> int:
        """Tokens before this index get plain causal attention, as under any longer pin."""
        return pinned + self.window


def default_ceiling(sink_tokens: int, window: int, trained_length: int) -> int:
    return max(sink_tokens, min(window, trained_length // 2))


def rewind_margin(window: int) -> int:
    """How many tokens before a prompt's or a reply's end a later request may differ and still hit."""
    return max(256, window // 8)


def rewound_tokens(extra_args: Mapping[str, Any] | None) -> int:
    """What a request adds to its rewind margin."""
    num_tokens: Any = (extra_args or {}).get(REWIND_ARG)
    return num_tokens if is_count(num_tokens) else 0
