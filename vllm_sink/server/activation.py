"""Turns the server's side of the policy on, as the renderer of an engine that has it is built."""

import functools
from typing import Any

from vllm_sink.compat import index
from vllm_sink.compat.install import install
from vllm_sink.compat.patch import Original, Patch
from vllm_sink.policy import SinkPolicy


def _load_renderer(original: Original, registry: Any, renderer_mode: str, config: Any, tokenizer: Any) -> Any:
    if SinkPolicy.of(config) is None:
        return original(registry, renderer_mode, config, tokenizer)
    return _with_policy(registry.load_renderer_cls(renderer_mode))(config, tokenizer)


@functools.cache
def _with_policy(stock: type) -> type:
    from vllm_sink.server.renderer import SinkRenderer

    offered = [patch.renderer for patch in install(index.SERVER) if patch.renderer]
    mixins = [mixin for mixin in offered if issubclass(stock, mixin.__bases__)]
    # Ours come after `stock`, so a model's own renderer still has the first word. vLLM's render fingerprint
    # reads the class's name and module.
    return type(stock.__name__, (stock, *mixins, SinkRenderer), {"__module__": stock.__module__})


PATCH = Patch(
    reason="Every server builds a renderer first, whether it made its config or was sent one. An entry in "
    "the renderer registry would hold for one kind of tokenizer, and for engines without the policy "
    "too.",
    retire_when="A plugin hook receives the config and can choose the renderer's class.",
    is_required=True,
    wraps={"vllm.renderers.registry:RendererRegistry.load_renderer": _load_renderer},
)
