"""Arrays that tcjit allocates itself: NumPy's on the host, and plain memory on a GPU."""

import weakref
from math import prod

import numpy as np

from tcjit.errors import OutOfMemory
from tcjit.lang.binding import Shape
from tcjit.lang.dtypes import Array, DType
from tcjit.runtime.arrays.view import Library, View, byte_strides, dtype_named
from tcjit.runtime.cuda.device import Gpu, gpu
from tcjit.runtime.cuda.driver import LEGACY_STREAM
from tcjit.support.host_memory import require_host_memory
from tcjit.support.messages import format_bytes


class Allocation:
    """GPU memory that is freed in the order of the default stream, since any other may be destroyed before it."""

    def __init__(self, device: Gpu, nbytes: int) -> None:
        self.pointer = pointer = device.allocate(nbytes) if nbytes else 0
        self._exports = exports = list[bool]()
        if nbytes:
            weakref.finalize(self, lambda: device.free(pointer, is_exported=bool(exports))).atexit = False

    def mark_exported(self) -> None:
        self._exports[:] = [True]


def host_empty(shape: Shape, dtype: DType) -> Array:
    require_host_memory(prod(shape) * dtype.itemsize, "an array")
    try:
        return np.empty(shape, dtype.numpy)
    except (MemoryError, ValueError):
        raise host_out_of_memory(prod(shape) * dtype.itemsize) from None


def host_out_of_memory(nbytes: int) -> OutOfMemory:
    return OutOfMemory(f"out of memory on the host: {format_bytes(nbytes)} more was needed")


def numpy_view(array: Array, library: Library | None = None) -> View:
    pointer, read_only = array.__array_interface__["data"]
    dtype = dtype_named(array.dtype.name)
    return View(pointer, array.shape, array.strides, dtype, None, LEGACY_STREAM, library or PLAIN, array, not read_only)


class PlainMemory(Library):
    def empty(self, shape: Shape, dtype: DType, ordinal: int | None) -> View:
        if ordinal is None:
            return numpy_view(host_empty(shape, dtype), self)
        memory = Allocation(gpu(ordinal), prod(shape) * dtype.itemsize)
        return View(memory.pointer, shape, byte_strides(shape, dtype), dtype, ordinal, LEGACY_STREAM, self, memory)


PLAIN = PlainMemory()
