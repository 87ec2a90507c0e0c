"""Attributes that are changed for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def overriding(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)
