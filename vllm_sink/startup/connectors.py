"""The KV connectors that can move a pin with its window. Every other one is refused."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform


@dataclass(frozen=True)
class _Connector:
    module: str
    """Holds our subclass, under the name of vLLM's class."""
    options: tuple[str, ...]
    """The keys of `kv_connector_extra_config` that leave the choice of blocks alone."""


OFFLOADING = "OffloadingConnector"
_NIXL = _Connector(
    "nixl", ("backends", "engine_ttl", "kv_lease_duration", "num_threads", "ucx_backend_params")
)
CONNECTORS = {
    OFFLOADING: _Connector("offloading", ("cpu_bytes_to_use", "eviction_policy")),
    "NixlConnector": _NIXL,
    "NixlPullConnector": _NIXL,
}


def find_requested_conflicts(engine_args: Any) -> Iterator[tuple[str, str]]:
    """Before vLLM imports a connector's package, or lets --kv-offloading-size replace another connector."""
    name = getattr(engine_args.kv_transfer_config, "kv_connector", None)
    if engine_args.kv_offloading_size is not None:
        if name not in (None, OFFLOADING):
            yield f"KV offloading beside {name}", "Drop --kv-offloading-size or --kv-transfer-config"
        if engine_args.kv_offloading_backend != "native":
            yield _refuse_connector(engine_args.kv_offloading_backend)
    if name not in (None, *CONNECTORS):
        yield _refuse_connector(str(name))


def _refuse_connector(name: str) -> tuple[str, str]:
    return (
        f"the KV connector {name}, which would lose the pinned blocks",
        "Use --kv-offloading-size with vLLM's native backend, or NixlConnector",
    )


def find_connector_conflicts(config: VllmConfig) -> Iterator[tuple[str, str]]:
    """Each as its cause and the way out. vLLM has turned --kv-offloading-size into a connector by now."""
    if (transfer := config.kv_transfer_config) is None:
        return
    name, module = transfer.kv_connector, transfer.kv_connector_module_path
    if name not in CONNECTORS or module:
        yield _refuse_connector(f"{module}.{name}" if module else str(name))
        return
    drop = "Drop --kv-offloading-size" if name == OFFLOADING else "Drop --kv-transfer-config"
    options = CONNECTORS[name].options
    for option in sorted(transfer.kv_connector_extra_config.keys() - options):
        yield (
            f"{name}'s option {option}, which is not tested with it",
            f"Leave only these in kv_connector_extra_config: {', '.join(options)}",
        )
    if name != OFFLOADING and transfer.kv_buffer_device != current_platform.device_type:
        yield "NIXL through a host buffer, which is not tested with it", "Drop kv_buffer_device"
    if transfer.enable_kv_checksum:
        yield "KV checksums, which expect no gap after the pin", "Drop enable_kv_checksum"
    if config.model_config.is_hybrid:
        yield f"{name} on a model with recurrent layers, whose state it does not move", drop
    if name == OFFLOADING and not config.cache_config.enable_prefix_caching:
        yield (
            "KV offloading without the prefix cache, whose blocks it parks",
            "Drop --no-enable-prefix-caching",
        )


def choose_connector(config: VllmConfig) -> None:
    # A copy, so that the user's object can configure another engine.
    transfer = config.kv_transfer_config = copy.deepcopy(config.kv_transfer_config)
    transfer.kv_connector_module_path = (
        f"vllm_sink.scheduler.connectors.{CONNECTORS[transfer.kv_connector].module}"
    )
    if transfer.kv_connector == OFFLOADING:
        transfer.kv_connector_extra_config["offload_prompt_only"] = False
