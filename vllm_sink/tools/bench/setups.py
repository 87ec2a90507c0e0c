"""The policy and its baselines as configurations of one dummy model."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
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
# Host memory for each token of the cache: four times what Llama-3-8B's keys and values take.
HOST_BYTES_PER_TOKEN = 2**19


@dataclass(frozen=True)
class Setup:
    description: str
    model: str
    flags: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)

    def on_backend(self, name: str) -> "Setup":
        flags = (*self.flags, f"--attention-backend={name}")
        return replace(self, description=f"{self.description}, on {name}", flags=flags)

    def serve(self) -> AbstractContextManager[Server]:
        note(f"Starting {self.description}")
        flags = (f"--served-model-name={MODEL_NAME}", "--disable-uvicorn-access-log", *self.flags)
        # Forking saves importing vLLM once more. A GPU server starts as it does for users.
        env = {} if has_gpu() else {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
        return serve(self.model, *flags, env={**env, **self.env})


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

    def parking(self, limit: int) -> Setup:
        sink = self.sink(limit)
        flags = (f"--kv-offloading-size={self.cache * HOST_BYTES_PER_TOKEN / 2**30}", *sink.flags)
        # For the route that empties the prefix cache.
        return Setup("the sink policy with KV offloading", sink.model, flags, {"VLLM_SERVER_DEV_MODE": "1"})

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
