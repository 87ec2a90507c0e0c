"""Validates a large body up to its first error.

Pydantic reports every wrong item of a list, once for each type that the item might have had. That takes up to
10 KB an item, and one wrong token id makes all the others wrong as strings.
"""

from contextvars import ContextVar
from functools import cached_property
from typing import Any

from fastapi.routing import APIRoute
from pydantic import TypeAdapter
from pydantic_core import SchemaValidator

_is_large: ContextVar[bool] = ContextVar("is_large", default=False)


def stop_at_first_error(route: APIRoute) -> None:
    """For the current request. The route's other requests keep their full list of errors."""
    for field in route.dependant.body_params:
        if not isinstance(field._type_adapter, _Adapter):
            field._type_adapter = _Adapter(field._type_adapter)
    _is_large.set(True)


class _Adapter:
    def __init__(self, stock: TypeAdapter) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def validate_python(self, value: Any, **kwargs: Any) -> Any:
        return (self._validator if _is_large.get() else self._stock).validate_python(value, **kwargs)

    @cached_property
    def _validator(self) -> SchemaValidator:
        self._stock.rebuild()
        # Each model's own validator would be used in place of the changed schema.
        return SchemaValidator(_failing_fast(self._stock.core_schema), _use_prebuilt=False)


def _failing_fast(schema: Any) -> Any:
    if type(schema) in (list, tuple):
        return type(schema)(map(_failing_fast, schema))
    if type(schema) is not dict:
        return schema
    copied = {key: _failing_fast(value) for key, value in schema.items()}
    return copied | {"fail_fast": True} if copied.get("type") in ("list", "dict") else copied
