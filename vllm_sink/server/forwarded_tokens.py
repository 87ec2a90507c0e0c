"""A decoder renders each chat itself, even if a router sends the prefiller's token ids along."""

from typing import Any

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.policy import SinkPolicy


def _trusts_forwarded_tokens(original: Original, renderer: Any) -> bool:
    return SinkPolicy.of(renderer.config) is None and original(renderer)


PATCH = Patch(
    reason="With NIXL, token ids in kv_transfer_params replace rendering, which chooses a chat's pin.",
    retire_when="A renderer can decline forwarded token ids.",
    is_required=True,
    wraps={"vllm.renderers.online_renderer:_has_prompt_token_id_reuse_connector": _trusts_forwarded_tokens},
)
