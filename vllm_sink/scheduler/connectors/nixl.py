"""Hands a prompt's pin and window from a prefiller to a decoder over NIXL.

The decoder computes the prompt's last token again, so it gets the window as it stood one token earlier.
vLLM's own connector sends the later one, and lacks a key at one prompt length in every block.
"""

import hashlib
import json
from array import array
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import connector
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_scheduler import NixlPullConnectorScheduler
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker import NixlPullConnectorWorker
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from vllm_sink.policy import RESOLVED_KEY, VERSION_KEY
from vllm_sink.scheduler.block_manager import SinkManager
from vllm_sink.scheduler.connectors.base import SinkConnector, blocks_to_resume

logger = init_logger("vllm.sink")

# The prefiller adds these to the `kv_transfer_params` that a router passes on to the decoder.
SETTINGS_PARAM, PROMPT_PARAM, MEDIA_PARAM = "kv_policy_settings", "kv_policy_prompt", "kv_policy_has_media"

BlockIds = tuple[list[int], ...]


def shared_settings(vllm_config: VllmConfig) -> str:
    """What both sides must agree on. It is text, because some routers turn every number into a float."""
    additional = vllm_config.additional_config
    settings = {
        **additional[RESOLVED_KEY],
        "block_size": vllm_config.cache_config.block_size,
        "plugin_version": additional[VERSION_KEY],
    }
    return " ".join(f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in settings.items())


class Handover(NixlPullConnectorScheduler):
    def __init__(self, vllm_config: VllmConfig, engine_id: str, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, engine_id, kv_cache_config)
        self._settings = shared_settings(vllm_config)
        self._loadable: dict[str, int] = {}
        """By request, because vLLM asks in every step for which one waits."""

    def _count_handed_over(self, request: Request) -> int:
        """Some drafters go back further than one token. vLLM then shortens the prefiller's prompt."""
        is_shortened = request.kv_transfer_params.get("_p_side_truncated")
        return max(request.num_prompt_tokens - (0 if is_shortened else max(self._prefill_backoff(), 1)), 0)

    def _describe_prompt(self, request: Request) -> str:
        """A digest of what the blocks depend on. Block hashes would not do: each engine seeds its own."""
        num_tokens = self._count_handed_over(request)
        # What token ids do not tell: media, embeddings, the adapter and the salt.
        keys, _ = generate_block_hash_extra_keys(request, 0, num_tokens, 0)
        digest = hashlib.sha256(repr((request.block_hashes.pinned_tokens, keys)).encode())
        digest.update(array("q", request.all_token_ids[:num_tokens]))
        return digest.hexdigest()

    def get_exchange_clipped_blocks(self, block_ids: BlockIds, clip_ssm: bool = True) -> BlockIds:
        """vLLM would keep only the window. It pairs the two sides' blocks from the end, which suits us."""
        return self.kv_cache_config.select_transfer_block_ids(block_ids) if block_ids else block_ids

    # On the prefiller.

    def request_finished(self, request: Request, block_ids: BlockIds) -> tuple[bool, dict[str, Any] | None]:
        self._loadable.pop(request.request_id, None)
        if not (request.kv_transfer_params or {}).get("do_remote_decode"):
            return super().request_finished(request, block_ids)
        managers = self._kv_cache_manager.coordinator.single_type_managers
        num_tokens = self._count_handed_over(request)
        # A prefiller that was asked for a long answer has moved on from the prompt's window.
        is_whole = 0 < num_tokens <= request.num_computed_tokens and all(
            manager.holds_exact_window(request, num_tokens)
            for manager in managers
            if isinstance(manager, SinkManager)
        )
        if is_whole:
            block_ids = tuple(
                [ids[index] for index in blocks_to_resume(manager, request, num_tokens)]
                for manager, ids in zip(managers, block_ids, strict=True)
            )
        else:
            block_ids = ()
            self._reqs_not_processed.add(request.request_id)
        is_held, params = super().request_finished(request, block_ids)
        if params is not None:
            params["remote_num_tokens"] = num_tokens if is_whole else 0
            params[SETTINGS_PARAM] = self._settings
            params[PROMPT_PARAM] = self._describe_prompt(request) if is_whole else None
            params[MEDIA_PARAM] = bool(request.mm_features)
        return is_held, params

    # On the decoder.

    def find_refusal(self, request: Request) -> str | None:
        params = request.kv_transfer_params or {}
        if not params.get("do_remote_prefill"):
            return None
        if not isinstance(theirs := params.get(SETTINGS_PARAM), str):
            return (
                "The prefiller does not run --kv-policy sink, or the router dropped some of its "
                "kv_transfer_params. Start both sides with the same --kv-* flags, and pass on every key."
            )
        if theirs != self._settings:
            ours = ", ".join(item for item in self._settings.split() if item not in theirs.split())
            return (
                f"The prefiller's settings differ from this decoder's, which has {ours}. "
                "Start both sides with the same --kv-* flags, model length, block size and vllm-sink."
            )
        if params.get(MEDIA_PARAM) and not request.mm_features:
            return "The prefiller saw media that this request lacks. Send both sides the same request."
        return None

    def _get_remote_prefill_token_count(self, request: Request) -> int:
        if request.request_id not in self._loadable:
            params = request.kv_transfer_params
            is_same = params.get(PROMPT_PARAM) == self._describe_prompt(request)
            if not is_same:
                logger.warning_once(
                    "A prefiller sent no blocks for this decoder's prompt and pin, so the decoder computes "
                    "them itself. Send both sides the same request, with max_tokens=1 for the prefiller."
                )
            is_loadable = is_same and params.get("remote_block_ids")
            self._loadable[request.request_id] = self._count_handed_over(request) if is_loadable else 0
        return self._loadable[request.request_id]


class HandoverWorker(NixlPullConnectorWorker):
    def _compat_backend_name(self) -> str:
        """It goes into the handshake's digest, so a decoder without the policy refuses us too."""
        return f"{super()._compat_backend_name()} {shared_settings(self.vllm_config)}"


class NixlConnector(SinkConnector, connector.NixlPullConnector):
    """It has the names of vLLM's class, because vLLM tells connectors apart by name."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        # The parent would only build the stock halves.
        connector.NixlBaseConnector.__init__(self, vllm_config, role, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            self.connector_scheduler = Handover(vllm_config, self.engine_id, kv_cache_config)
        else:
            self.connector_worker = HandoverWorker(vllm_config, self.engine_id, kv_cache_config)

    def find_refusal(self, request: Request) -> str | None:
        return self.connector_scheduler.find_refusal(request)


NixlPullConnector = NixlConnector

_NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"
# Which blocks the decoder asks for, how they are paired with the prefiller's, and who shortens a prompt.
RELIES_ON = (
    f"{_NIXL}.pull_scheduler:NixlPullConnectorScheduler",
    f"{_NIXL}.base_worker:NixlBaseConnectorWorker._apply_prefix_caching",
    f"{_NIXL}.base_scheduler:NixlBaseConnectorScheduler._truncate_request_for_prefill",
    f"{_NIXL}.metadata:compute_nixl_compatibility_hash",
)
