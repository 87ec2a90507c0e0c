"""Launches a Triton kernel without inspecting its arguments each time, which costs more than the launch."""

from collections.abc import Callable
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
        self._launch: Callable[[Grid, tuple], None] | None = None

    def compile(self, *arguments: Any) -> None:
        if self._launch is not None:
            return
        if triton.knobs.runtime.interpret:
            self._launch = lambda grid, arguments: self._kernel[grid](*arguments, *self._constants)
            return
        compiled = self._kernel.warmup(*arguments, *self._constants, grid=(1,), **self._options)
        # Naming a grid loads the code onto the device.
        compiled[1, 1, 1]
        driver, constants = triton.runtime.driver.active, self._constants
        device, get_stream = driver.get_current_device(), driver.get_current_stream

        def launch(grid: Grid, arguments: tuple) -> None:
            # As Triton itself calls it, less the hooks and the description that it builds for them.
            code = compiled.function, compiled.packed_metadata
            compiled.run(*grid, get_stream(device), *code, None, None, None, *arguments, *constants)

        self._launch = launch

    def __call__(self, grid: Grid, *arguments: Any) -> None:
        if self._launch is None:
            self.compile(*arguments)
        self._launch(grid, arguments)  # type: ignore[misc]
