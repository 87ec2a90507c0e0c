"""Launches a Triton kernel without inspecting its arguments each time, which costs more than the launch."""

from typing import Any

import triton

Grid = tuple[int, int, int]


class Launcher:
    """A kernel with its last, constant arguments bound. The others must always have the same types.

    Triton also compiles for the alignment of tensors and the divisibility of integers. The kernel has to
    switch that off for every argument where it may vary.
    """

    def __init__(self, kernel: Any, *constants: Any, **options: Any) -> None:
        self._kernel, self._constants, self._options = kernel, constants, options
        self.compiled: Any = None

    def compile(self, *arguments: Any) -> None:
        if self.compiled is not None:
            return
        if triton.knobs.runtime.interpret:
            self.compiled = self._kernel
            return
        self.compiled = self._kernel.warmup(*arguments, *self._constants, grid=(1,), **self._options)
        # Naming a grid loads the code onto the device.
        self.compiled[1, 1, 1]

    def __call__(self, grid: Grid, *arguments: Any) -> None:
        if self.compiled is None:
            self.compile(*arguments)
        self.compiled[grid](*arguments, *self._constants)
