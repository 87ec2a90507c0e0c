"""Patches that only a front end with the policy on needs.

A process can hold engines with and without the policy, so each patch still checks the engine it serves.
"""

import functools
import importlib
import pkgutil


@functools.cache
def install() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}").install()
