"""Patching that needs nothing from vllm_sink, so that any version of it can be rehearsed."""

import functools


def wrap(owner, name, wrapper):
    """From now on, `owner.name(...)` calls `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args, **kwargs):
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
