"""vLLM joins a chat's system messages in two cases. The view needs them apart, to drop old ones."""

from collections.abc import Callable
from typing import Any

from vllm.renderers import BaseRenderer, ChatParams
from vllm.renderers.hf import HfRenderer, _detect_developer_role_support, resolve_chat_template

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.server.view.ruler import Message, Messages

Merge = Callable[[Messages], list[Message]]


def merge_of(renderer: BaseRenderer, params: ChatParams, messages: Messages) -> Merge | None:
    """One developer message makes vLLM join them all, for a template that lacks the role."""
    if not isinstance(renderer, HfRenderer) or not _has_role(messages, "developer"):
        return None
    tools = params.chat_template_kwargs.get("tools")
    template = resolve_chat_template(
        renderer.get_tokenizer(), params.chat_template, tools, model_config=renderer.model_config
    )
    return None if template is None or _detect_developer_role_support(template) else _keep_joining


def _keep_joining(messages: Messages) -> list[Message]:
    """Part of a chat may have lost that message. An empty one prints nothing."""
    is_needed = _has_role(messages, "system") and not _has_role(messages, "developer")
    return [*([{"role": "developer", "content": ""}] if is_needed else []), *messages]


def _has_role(messages: Messages, role: str) -> bool:
    return any(message["role"] == role for message in messages)


def unmerged_messages(request: Any) -> list[Message] | None:
    """None unless the Anthropic route has joined later system messages to the request's first."""
    return vars(request).get("_kv_unmerged_messages")


def join_system(messages: Messages) -> list[Message]:
    """As the Anthropic route does."""
    system = "".join(message["content"] for message in messages if message["role"] == "system")
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": system}, *others] if system else others


def _convert(original: Original, cls: type, sent: Any, **kwargs: Any) -> Any:
    request = original(cls, sent, **kwargs)
    if kwargs.get("merge_inline_system") and any(message.role == "system" for message in sent.messages):
        request._kv_unmerged_messages = original(
            cls, sent, **{**kwargs, "merge_inline_system": False}
        ).messages
    return request


RELIES_ON = (
    "vllm.entrypoints.anthropic.serving:AnthropicServingMessages._convert_system_message",
    "vllm.renderers.hf:safe_apply_chat_template",
    "vllm.renderers.hf:_consolidate_system_messages",
)
PATCH = Patch(
    reason="For a template that takes one system message, the Anthropic route joins them all before "
    "rendering. A reminder on each of an agent's steps would then grow the pin until the chat is refused.",
    retire_when="The renderer joins them.",
    is_required=True,
    wraps={
        "vllm.entrypoints.anthropic.serving:AnthropicServingMessages.to_chat_completion_request": _convert
    },
)
