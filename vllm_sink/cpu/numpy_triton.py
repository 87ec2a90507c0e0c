"""Runs a simple Triton kernel's own source on NumPy, many times faster than Triton's interpreter.

The interpreter spends its time on Triton's type system. Here a kernel is called as a Python function whose
`tl` is `_Language`, and NumPy's rules stand in for Triton's. They differ in dividing negative integers and in
mixing integers with floats, so a kernel comes here only once a test has compared its results.
"""

import ctypes
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

_DTYPES: dict[torch.dtype, np.dtype] = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int32", "int64", "uint32", "uint64", "float32", "float64")
}


class _PointerType(NamedTuple):
    element: type


class _Block(np.ndarray):
    """A Triton tensor, or with no dimensions a scalar."""

    def to(self, dtype: Any) -> Any:
        if isinstance(dtype, _PointerType):
            return _Pointer(np.dtype(dtype.element), int(self))
        return self.astype(dtype)

    def _not_in_place(self, other: Any) -> Any:
        """`x += y` makes a new tensor in Triton."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __iand__ = __ior__ = __ixor__ = _not_in_place  # type: ignore[assignment]


def _block(values: Any, dtype: Any = None) -> _Block:
    return np.asarray(values, dtype).view(_Block)


@functools.cache
def _memory(dtype: np.dtype) -> np.ndarray:
    """The process's addresses as one array, from the second element on: a buffer cannot start at zero."""
    return np.frombuffer((ctypes.c_char * 2**57).from_address(dtype.itemsize), dtype)


class _Pointer:
    """To one element, or with `offsets` to a block of them."""

    __slots__ = ("address", "dtype", "offsets")
    # So that `block + pointer` comes to `__radd__`.
    __array_ufunc__ = None

    def __init__(self, dtype: np.dtype, address: int, offsets: np.ndarray | None = None) -> None:
        self.dtype, self.address, self.offsets = dtype, address, offsets

    def __add__(self, other: Any) -> "_Pointer":
        if isinstance(other, int) or not other.ndim:
            return _Pointer(self.dtype, self.address + int(other) * self.dtype.itemsize, self.offsets)
        offsets = np.asarray(other) if self.offsets is None else self.offsets + np.asarray(other)
        return _Pointer(self.dtype, self.address, offsets)

    __radd__ = __add__

    def __sub__(self, other: Any) -> "_Pointer":
        return self + -other

    def indices(self) -> Any:
        """Into `_memory`."""
        first = self.address // self.dtype.itemsize - 1
        return first if self.offsets is None else np.add(self.offsets, first, dtype=np.int64)


def _spread(values: Any, shape: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(values)
    return values if values.shape == shape else np.full(shape, values)


def _elementwise(function: Callable[..., Any]) -> Any:
    return staticmethod(lambda *operands: _block(function(*operands)))


class _Language:
    """What these kernels use of `triton.language`."""

    int1, int32, int64, uint32, uint64 = np.bool_, np.int32, np.int64, np.uint32, np.uint64
    float32, float64 = np.float32, np.float64
    pointer_type = _PointerType
    range = range
    where, log = _elementwise(np.where), _elementwise(np.log)
    minimum, maximum = _elementwise(np.minimum), _elementwise(np.maximum)

    def __init__(self) -> None:
        self.grid: tuple[int, ...] = ()
        self.program: tuple[_Block, ...] = ()

    def program_id(self, axis: int) -> _Block:
        return self.program[axis]

    def num_programs(self, axis: int) -> int:
        return self.grid[axis]

    @staticmethod
    @functools.cache
    def arange(start: int, end: int) -> _Block:
        return _block(np.arange(start, end, dtype=np.int32))

    @staticmethod
    def cast(values: Any, dtype: Any) -> Any:
        return _block(values).to(dtype)

    @staticmethod
    def cdiv(dividend: Any, divisor: Any) -> Any:
        return (dividend + divisor - 1) // divisor

    @staticmethod
    def multiple_of(values: Any, factor: int) -> Any:
        return values

    @staticmethod
    def min(values: _Block, axis: int | None = None) -> _Block:
        return _block(np.fmin.reduce(values, axis))

    @staticmethod
    def max(values: _Block, axis: int | None = None, return_indices: bool = False) -> Any:
        if return_indices:
            return _block(values.max(axis)), _block(values.argmax(axis), np.int32)
        return _block(np.fmax.reduce(values, axis))

    @staticmethod
    def load(pointer: _Pointer, mask: Any = None, other: Any = 0) -> _Block:
        memory, indices = _memory(pointer.dtype), pointer.indices()
        if mask is None:
            return _block(memory[indices])
        if pointer.offsets is None:
            return _block(memory[indices] if mask else other, pointer.dtype)
        mask, values = _spread(mask, indices.shape), np.full(indices.shape, other, pointer.dtype)
        values[mask] = memory[indices[mask]]
        return values.view(_Block)

    @staticmethod
    def store(pointer: _Pointer, values: Any, mask: Any = True) -> None:
        memory, indices = _memory(pointer.dtype), pointer.indices()
        if pointer.offsets is not None:
            mask = _spread(mask, indices.shape)
            memory[indices[mask]] = _spread(values, indices.shape)[mask]
        elif mask:
            memory[indices] = values


class NumpyKernel:
    """Is launched as the kernel is. A launch with a type that NumPy lacks goes to the interpreter."""

    def __init__(self, kernel: Any) -> None:
        self.arg_names = kernel.arg_names
        self._kernel, self._language = kernel, _Language()
        # A wrapper from `triton.heuristics` holds the kernel as `fn`, and the functions of its arguments.
        self._heuristics = getattr(kernel, "values", {})
        self._function = self._translate(kernel.fn if self._heuristics else kernel)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("A kernel is launched with a grid.")

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: Any, *args: Any, **kwargs: Any) -> None:
        given = {**dict(zip(self.arg_names, args, strict=False)), **kwargs}
        if any(isinstance(value, torch.Tensor) and value.dtype not in _DTYPES for value in given.values()):
            self._kernel[grid](*args, **kwargs)
            return
        given |= {name: choose(given) for name, choose in self._heuristics.items()}
        # Options such as `num_warps` are no arguments.
        arguments = {name: _argument(given[name]) for name in self.arg_names if name in given}
        language = self._language
        language.grid = grid(given) if callable(grid) else grid
        ids = [[_block(index, np.int32) for index in range(size)] for size in language.grid]
        with np.errstate(all="ignore"):
            for language.program in itertools.product(*ids):
                self._function(**arguments)

    def _translate(self, value: Any) -> Any:
        """What a global of a kernel's module becomes here."""
        if value is tl:
            return self._language
        if isinstance(value, tl.constexpr):
            return value.value
        if not isinstance(value, InterpretedFunction):
            return value
        code, scope = value.fn.__code__, value.fn.__globals__
        used = {name: self._translate(scope[name]) for name in code.co_names if name in scope}
        return types.FunctionType(code, used, argdefs=value.fn.__defaults__)


def _argument(value: Any) -> Any:
    return _Pointer(_DTYPES[value.dtype], value.data_ptr()) if isinstance(value, torch.Tensor) else value
