"""Monkey-patches of vLLM, one a module. Importing a module patches nothing; its `install()` does."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Route calls of `owner.name` through `wrapper(original, *args, **kwargs)`."""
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
