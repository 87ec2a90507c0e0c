"""How a change to vLLM is declared.

A module that changes vLLM ends in `PATCH = Patch(...)` and is listed in `index.py`. Importing it changes
nothing. A module that copies vLLM's code, or depends on its inner workings, names that code in a tuple
`RELIES_ON`. Targets are written as "package.module:function" or "package.module:Class.method".
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Original = Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Patch:
    reason: str
    retire_when: str
    is_required: bool
    """Whether right answers need it. If a target has changed, the policy is refused; else it is skipped."""
    wraps: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Calls of each target go to its wrapper, as `wrapper(original, *args, **kwargs)`."""
    renderer: type | None = None
    """A class to mix into the renderer of each engine that has the policy on."""
    changes: tuple[str, ...] = ()
    """Targets that are changed in another way: by `set_up`, or by the module itself for a limited time."""
    set_up: Callable[[], object] | None = None

    def apply(self) -> None:
        for target, wrapper in self.wraps.items():
            wrap(target, wrapper)
        if self.set_up:
            self.set_up()


def owner_of(target: str) -> tuple[Any, str]:
    """The module or class that holds a target, and the target's name there."""
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


def wrap(target: str, wrapper: Callable[..., Any]) -> None:
    owner, name = owner_of(target)
    attribute = inspect.getattr_static(owner, name)
    descriptor = type(attribute) if isinstance(attribute, staticmethod | classmethod) else None
    original = attribute.__func__ if descriptor else attribute

    async def patched_coroutine(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(original, *args, **kwargs)

    def patched_function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    is_coroutine = inspect.iscoroutinefunction(original)
    patched = functools.wraps(original)(patched_coroutine if is_coroutine else patched_function)
    setattr(owner, name, descriptor(patched) if descriptor else patched)
