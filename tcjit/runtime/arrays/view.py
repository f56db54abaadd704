"""The one description of an array that the runtime works with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd, prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from tcjit.codegen.ir.expr import WIDEST_ACCESS_BYTES
from tcjit.codegen.ir.stage import contiguous_strides
from tcjit.codegen.planner.variant import Layout
from tcjit.errors import ArgumentError
from tcjit.lang.binding import Shape
from tcjit.lang.dtypes import BY_LABEL, Array, DType


class Library:
    """An array library, as far as making results and temporaries goes."""

    # Whether its arrays may be dropped while work on their stream still uses them.
    # If not, tcjit works on them from the default stream, with temporaries of its own.
    frees_in_stream_order = True
    is_immutable = False  # if so, an update in place gives a new array

    def empty(self, shape: Shape, dtype: DType, ordinal: int | None) -> "View":
        raise NotImplementedError

    def finish(self, view: "View") -> Any:
        """What the caller gets for a view from `empty`, once the work that fills it is queued."""
        return view.owner


@dataclass(frozen=True)
class View:
    """A strided array of any library, on any device."""

    pointer: int
    shape: Shape
    strides: tuple[int, ...]  # in bytes
    dtype: DType
    gpu: int | None  # None for the host
    stream: int  # on which the library queues its work on this array
    library: Library
    owner: Any  # keeps the memory alive
    writable: bool = True

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def _moving(self) -> list[tuple[int, int]]:
        """The stride and length of each dimension whose stride matters."""
        return [pair for pair in zip(self.strides, self.shape, strict=True) if pair[1] > 1 and self.size]

    @property
    def is_aligned(self) -> bool:
        return gcd(self.pointer, *(stride for stride, _ in self._moving)) % self.dtype.itemsize == 0

    @property
    def is_contiguous(self) -> bool:
        return self._element_strides == contiguous_strides(self.shape) and self.is_aligned

    @property
    def _element_strides(self) -> tuple[int, ...]:
        dims = zip(self.strides, self.shape, contiguous_strides(self.shape), strict=True)
        return tuple(stride // self.dtype.itemsize if n > 1 and self.size else usual for stride, n, usual in dims)

    def in_parts(self) -> "View":
        """As kernels see it: a complex array has its parts in a last dimension."""
        if not self.dtype.is_complex:
            return self
        part = self.dtype.part
        return replace(self, shape=(*self.shape, 2), strides=(*self.strides, part.itemsize), dtype=part)

    def layout(self, for_gpu: bool) -> Layout | None:
        """None for the usual one. Only GPU code depends on alignment."""
        alignment = gcd(self.pointer, WIDEST_ACCESS_BYTES) if for_gpu else WIDEST_ACCESS_BYTES
        layout = Layout(self._element_strides, alignment)
        return None if layout == Layout(contiguous_strides(self.shape)) else layout

    @property
    def span(self) -> range:
        """The addresses from the lowest element to the end of the highest."""
        reaches = [stride * (length - 1) for stride, length in self._moving]
        start = self.pointer + sum(reach for reach in reaches if reach < 0)
        return range(start, start + sum(map(abs, reaches)) + self.dtype.itemsize * bool(self.size))

    def may_overlap(self, other: "View") -> bool:
        mine, theirs = self.span, other.span
        return max(mine.start, theirs.start) < min(mine.stop, theirs.stop)

    @property
    def is_broadcast(self) -> bool:
        return any(stride == 0 for stride, _ in self._moving)

    @property
    def may_overlap_itself(self) -> bool:
        covered = self.dtype.itemsize
        for stride, length in sorted((abs(stride), length) for stride, length in self._moving):
            if stride < covered:
                return True
            covered += stride * (length - 1)
        return False

    def as_numpy(self) -> Array:
        """The same memory, which must be on the host before any element is touched."""
        if not self.size:
            return np.empty(self.shape, self.dtype.numpy)
        interface = {
            "data": (self.pointer, not self.writable),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"V{self.dtype.itemsize}",
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner)).view(self.dtype.numpy)


def byte_strides(shape: Sequence[int], dtype: DType) -> tuple[int, ...]:
    return tuple(stride * dtype.itemsize for stride in contiguous_strides(shape))


def dtype_named(name: str) -> DType:
    if name not in BY_LABEL:
        raise ArgumentError(f"its dtype is {name}, and tcjit has {', '.join(map(str, DType))}")
    return BY_LABEL[name]
