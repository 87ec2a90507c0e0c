"""Imports of PyTorch, Transformers and vLLM, which are most of a command's start-up."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """They make a million objects that never die. Python would scan those as they come, and vLLM again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run_vllm() -> None:
    """The `vllm` command, a few seconds sooner."""
    with lasting_imports():
        import vllm.entrypoints.cli.launch
        import vllm.entrypoints.cli.main

    vllm.entrypoints.cli.main.main()


if __name__ == "__main__":
    run_vllm()
