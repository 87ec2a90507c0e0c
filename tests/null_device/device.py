"""Calls into the null device, for the process that runs on it."""

import ctypes

import numpy as np
import torch

from null_device.library import NAME

_library = ctypes.CDLL(NAME)
_library.null_device_pinned_bytes.restype = ctypes.c_size_t


def start_trace(path):
    _library.null_device_start_trace(bytes(path))


def write(line):
    """Add a line to the trace, if it has started."""
    _library.null_device_write(line.encode())


def enqueue(line):
    """Add a line as a launch would: during a capture it goes into the graph, and appears at each replay."""
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    _library.null_device_enqueue(stream, line.encode())


def pinned_bytes():
    return _library.null_device_pinned_bytes()


def store(tensor, values):
    """Fill an integer tensor on the device as a kernel would have, leaving no mark in the trace."""
    assert tensor.is_contiguous()
    array = np.full(tensor.shape, values, f"i{tensor.element_size()}")
    ctypes.memmove(tensor.data_ptr(), array.ctypes.data, array.nbytes)
