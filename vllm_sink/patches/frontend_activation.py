"""Patches `BaseRenderer.__init__` to install the front-end patches once an engine has the policy on.

Every front end builds a renderer first, whether it made its config or was sent one. A plugin hook that
receives the config would retire this.
"""

from collections.abc import Callable
from typing import Any

from vllm_sink.patches import frontend, wrap
from vllm_sink.policy import SinkPolicy


def _activate(original: Callable[..., Any], renderer: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    if SinkPolicy.of(config) is not None:
        frontend.install()
    original(renderer, config, *args, **kwargs)


def install() -> None:
    from vllm.renderers.base import BaseRenderer

    wrap(BaseRenderer, "__init__", _activate)
