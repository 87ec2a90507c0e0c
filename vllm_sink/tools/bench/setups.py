"""The policy and its baselines as configurations of one dummy model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from vllm_sink.policy import Settings
from vllm_sink.tools.arguments import sink_flags
from vllm_sink.tools.bench.dummy import DummyModel
from vllm_sink.tools.output import note
from vllm_sink.tools.processes import has_gpu
from vllm_sink.tools.server import Server, serve

MODEL_NAME = "bench"
WINDOW, FULL = "sliding window", "full attention"
SHARED_PIN_CACHES = 2


@dataclass(frozen=True)
class Setup:
    description: str
    model: str
    flags: tuple[str, ...]

    def on_backend(self, name: str) -> "Setup":
        return Setup(
            f"{self.description}, on {name}", self.model, (*self.flags, f"--attention-backend={name}")
        )

    def serve(self) -> AbstractContextManager[Server]:
        note(f"Starting {self.description}")
        flags = (f"--served-model-name={MODEL_NAME}", "--disable-uvicorn-access-log", *self.flags)
        # Forking saves importing vLLM once more. A GPU server starts as it does for users.
        return serve(self.model, *flags, env=None if has_gpu() else {"VLLM_WORKER_MULTIPROC_METHOD": "fork"})


@dataclass(frozen=True)
class Setups:
    model: DummyModel
    cache: int
    flags: Sequence[str]

    def sink(self, limit: int | None = None, pin: int = Settings.sink_tokens) -> Setup:
        flags = sink_flags(pin, self.cache - pin)
        flags += [f"--kv-max-sink-tokens={SHARED_PIN_CACHES * self.cache}"]
        flags += [f"--kv-stream-limit={limit}"] if limit else []
        return self._setup(f"the sink policy with {pin} tokens pinned", flags)

    def window(self, limit: int) -> Setup:
        # Families differ in which of these keys they read.
        keys: dict[str, Any] = {
            "sliding_window": self.cache,
            "use_sliding_window": True,
            "max_window_layers": 0,
        }
        if layers := self.model.config.get("layer_types"):
            keys["layer_types"] = ["sliding_attention"] * len(layers)
        return self._stock(f"a {WINDOW}", limit, **keys)

    def full(self, limit: int) -> Setup:
        return self._stock(FULL, limit)

    def _stock(self, attention: str, limit: int, **keys: Any) -> Setup:
        flags = [f"--max-model-len={limit}"]
        return self._setup(f"stock vLLM with {attention}", flags, max_position_embeddings=limit, **keys)

    def _setup(self, description: str, flags: list[str], **keys: Any) -> Setup:
        return Setup(description, self.model.write(**keys), ("--load-format=dummy", *flags, *self.flags))
