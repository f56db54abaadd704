"""Random inputs on which a program stays in range."""

from bisect import bisect_left
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tcjit.codegen.ir.expr import WIDEST_ACCESS_BYTES
from tcjit.codegen.planner.variant import Layout
from tcjit.errors import IndexOutOfRange
from tcjit.lang import numerics
from tcjit.lang.binding import Bound, Shape
from tcjit.lang.dtypes import Array, DType
from tcjit.lang.program import Program, indices_in, reads_in
from tcjit.lang.sizes import LONGEST
from tcjit.runtime.arrays.memory import host_empty

_LARGEST_INTEGER = 8  # small enough for long sums and products to stay informative
_PERIOD = 4_194_301  # copying is far faster than drawing; it is prime, so no likely slip in an address is a multiple


@dataclass(frozen=True)
class Stored:
    """An input's bytes, and where among them its first element is."""

    memory: Array
    first: int
    strides: tuple[int, ...] | None = None  # in bytes, unless it is contiguous


def lay_out(values: Array, layout: Layout | None) -> tuple[Array, Stored]:
    """A view and its memory, laid out as kernels expect. Elements that then share memory become equal."""
    if layout is None:
        return values, Stored(np.ascontiguousarray(values).reshape(-1).view(np.uint8), 0)
    strides = [stride * values.itemsize for stride in layout.strides]
    reaches = [stride * max(length - 1, 0) for stride, length in zip(strides, values.shape, strict=True)]
    first = -sum(reach for reach in reaches if reach < 0)
    first += (layout.alignment_bytes - first) % WIDEST_ACCESS_BYTES
    memory = np.zeros(first + sum(reach for reach in reaches if reach > 0) + values.itemsize, np.uint8)
    view: Array = np.ndarray(values.shape, values.dtype, memory, first, strides)
    view[...] = values
    return view, Stored(memory, first, tuple(strides))


def random_inputs(bound: Bound, given: Mapping[str, Array], rng: np.random.Generator) -> dict[str, Array]:
    """Every input: the given ones as they are, and random values for the rest."""
    return {name: given[name] if name in given else _random(bound, name, rng) for name in bound.program.inputs}


def _random(bound: Bound, name: str, rng: np.random.Generator) -> Array:
    shape, dtype = bound.shape(name), bound.dtype(name)
    values = host_empty(shape, dtype)
    flat, count = values.reshape(-1), min(values.size, _PERIOD)
    if name in bound.program.index_tensors:
        allowed = _index_values(bound, name)
        if values.size and _holds_offsets(bound.program, name):
            values[...] = _offsets(shape, allowed, rng)
            return values
        flat[:count] = numerics.cast(rng.integers(allowed.start, allowed.stop, count), dtype)
    else:
        flat[:count] = _uniform(count, dtype, rng)
    for start in range(_PERIOD, flat.size, _PERIOD):
        flat[start : start + _PERIOD] = flat[: min(_PERIOD, flat.size - start)]
    return values


def _holds_offsets(program: Program, name: str) -> bool:
    """Whether one of its elements starts a range, and another ends it."""
    ranges = (bounds for statement in program.statements for bounds in statement.bounds.values())
    return any(
        all(any(read.tensor == name and read.operands for read in reads_in([end])) for end in each) for each in ranges
    )


def _offsets(shape: Shape, allowed: range, rng: np.random.Generator) -> Array:
    """They rise along the last dimension, from the least that is allowed to the most."""
    offsets = np.sort(rng.integers(allowed.start, allowed.stop, shape))
    offsets[..., -1], offsets[..., 0] = allowed[-1], allowed[0]
    return offsets


@contextmanager
def blaming_random_inputs(bound: Bound, given: Container[str]) -> Iterator[None]:
    """Some programs need indices of a kind that cannot be guessed."""
    try:
        yield
    except IndexOutOfRange as fault:
        program = bound.program
        if not (guessed := [name for name in program.inputs if name in program.index_tensors and name not in given]):
            raise
        names = ", ".join(map(repr, guessed))
        note = f"note: {names} had random values; give real ones, as with --input {guessed[0]}=FILE.npy"
        raise IndexOutOfRange(f"{fault}\n{note}") from None


def _uniform(count: int, dtype: DType, rng: np.random.Generator) -> Array:
    values = rng.random(count, np.float64 if dtype is DType.FLOAT64 else np.float32)
    if dtype is DType.BOOL:
        return values < 0.5
    if not dtype.is_unsigned:
        values *= 2
        values -= 1
    return values if dtype.is_float else values * _LARGEST_INTEGER


def _index_values(bound: Bound, name: str) -> range:
    """The values that keep every subscript that reads this tensor in range, taking them to be monotonic in it."""
    uses, lengths = [], []
    for statement in bound.program.statements:
        corners = {index: np.array([r.start, r.stop - 1]) for index, r in bound.ranges(statement).items()}
        limited = [
            pair for read in statement.accesses for pair in zip(read.operands, bound.box(read.tensor), strict=True)
        ]
        for index, bounds in statement.bounds.items():
            hull = bound.ranges(statement)[index]
            limited += [(end, range(hull.start, hull.stop + 1)) for end in bounds]
        for subscript, valid in limited:
            direct = {inner.tensor for inner in reads_in([subscript])}
            lengths += [_LARGEST_INTEGER if len(valid) > LONGEST else len(valid)] if direct else []
            if name in direct:
                uses.append((subscript, {index: corners[index] for index in indices_in([subscript])}, valid))

    def fits(value: int) -> bool:
        found = [(bound.subscript_values(subscript, corners, value), valid) for subscript, corners, valid in uses]
        return all(valid.start <= values.min() and values.max() < valid.stop for values, valid in found)

    dtype = bound.dtype(name)
    most = min(2 ** (8 if dtype.is_narrow else 24) if dtype.is_float else dtype.limits[1], LONGEST)
    start = next((value for value in (0, *(2**power for power in range(31))) if value <= most and fits(value)), 0)
    # A subscript such as `x(i) % n` fits any value, so the longest dimension sets the scale.
    candidates = range(start, min(start + 4 * max(lengths, default=1) if uses else min(lengths, default=1), most + 1))
    return range(start, start + max(bisect_left(candidates, True, key=lambda value: not fits(value)), 1))
