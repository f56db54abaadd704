"""The values that a call was given, checked against the program."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcjit.errors import ArgumentError, ShapeError
from tcjit.lang import numerics
from tcjit.lang.binding import Bound
from tcjit.lang.check.function import InputType
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Program
from tcjit.runtime.arrays.libraries import TORCH, view_of
from tcjit.runtime.arrays.memory import numpy_view
from tcjit.runtime.arrays.view import View, dtype_named
from tcjit.support.messages import counted

SHARED_RESULTS = "has the same memory for two results; give each its own array"


@dataclass(frozen=True)
class Scalar:
    """A scalar that is passed by value. `dtype` is set for NumPy's scalars, which have one."""

    value: Any  # a Python number
    dtype: DType | None = None
    shape = ()

    @property
    def input_type(self) -> InputType:
        if self.dtype:
            return InputType(self.dtype, 0)
        kinds = {bool: DType.BOOL, int: DType.INT64, float: DType.FLOAT64, complex: DType.COMPLEX128}
        return InputType(next(kinds[kind] for kind in kinds if isinstance(self.value, kind)), 0, is_number=True)


Argument = View | Scalar


@contextmanager
def about_argument(name: str) -> Iterator[None]:
    try:
        yield
    except ArgumentError as problem:
        raise ArgumentError(f"cannot use the argument '{name}': {problem}") from None


def read_argument(name: str, value: Any) -> Argument:
    with about_argument(name):
        if isinstance(value, np.generic):
            dtype = dtype_named(value.dtype.name)
            return Scalar(float(value) if dtype.is_narrow else value.item(), dtype)
        return Scalar(value) if isinstance(value, bool | int | float | complex) else view_of(value)


def input_type(argument: Any) -> InputType:
    return argument.input_type if isinstance(argument, Scalar) else InputType(argument.dtype, len(argument.shape))


def check_dtypes(program: Program, arguments: Sequence[Any]) -> None:
    for name, argument in zip(program.inputs, arguments, strict=True):
        wanted, is_scalar = program.as_written(name).dtype, isinstance(argument, Scalar)
        if is_scalar and isinstance(argument.value, complex) and not wanted.is_complex:
            raise ArgumentError(f"expected type {wanted} for '{name}', but got {argument.value!r}")
        if not is_scalar and argument.dtype not in (None, wanted):
            raise program.declarations[name].error(
                f"expected type {wanted} for '{name}', but got {argument.dtype}",
                f"convert the argument to {wanted}, or declare it as {argument.dtype}",
                ArgumentError,
            )


def in_memory_if_complex(bound: Bound, name: str, argument: Argument) -> Argument:
    """Only a real number is passed by value."""
    if isinstance(argument, Scalar) and name in bound.program.pairs:
        return numpy_view(np.array(argument.value, bound.array_type(name)[1].numpy))
    return argument


def scalar_value(name: str, value: bool | int | float, dtype: DType) -> int | float:
    """A number in the declared type, which must be able to hold it."""
    if not dtype.is_float:
        if isinstance(value, float) or not dtype.limits[0] <= value <= dtype.limits[1]:
            raise ArgumentError(f"expected type {dtype} for '{name}', but got {value!r}")
        return value
    if abs(value) < 1e38 and not dtype.is_narrow:
        return value
    widest = value if isinstance(value, float) or abs(value) < 2**1023 else math.inf if value > 0 else -math.inf
    return float(numerics.cast(np.array(widest, np.float64), dtype))


def read_outputs(bound: Bound, given: Sequence[Any], inputs: Sequence[Argument]) -> list[View | None]:
    """Where each result is to go: into out=, or into the input that it updates. None where it needs a new array."""
    program, results = bound.program, bound.program.results
    if len(given) != len(results):
        raise ArgumentError(f"expected {counted(len(results), 'output')} ({', '.join(results)}), but got {len(given)}")
    views = [None if array is None else _output(bound, name, array) for name, array in zip(results, given, strict=True)]
    for name in program.updated:
        at = results.index(name)
        views[at] = _updated(name, inputs[program.inputs.index(name)], views[at])
    if len({view.pointer for view in views if view and view.size}) < sum(bool(view and view.size) for view in views):
        source = "the call" if program.updated else "out="
        raise ArgumentError(f"{source} {SHARED_RESULTS}")
    return views


def _output(bound: Bound, name: str, array: Any) -> View:
    view = read_argument(f"out= for {name}", array)
    if isinstance(view, Scalar) or not view.writable:
        raise ArgumentError(f"out= for '{name}' cannot be written; pass a writable array, or leave out= away")
    shape, dtype = bound.array_type(name)
    if view.dtype is not dtype:
        raise ArgumentError(f"expected type {dtype} in out= for '{name}', but got {view.dtype}")
    if view.shape != shape:
        raise ShapeError(f"expected shape {shape} in out= for '{name}', but got {view.shape}")
    if view.is_broadcast:
        raise ArgumentError(f"out= for '{name}' is broadcast, so its elements share memory; pass a copy")
    return view


def _updated(name: str, view: Argument, out: View | None) -> View | None:
    problem = f"'{name}' is updated in place"
    if isinstance(view, Scalar):
        raise ArgumentError(f"{problem}, so it cannot be a number; pass an array of rank 0")
    if out and (out.pointer, out.strides) != (view.pointer, view.strides):
        raise ArgumentError(f"{problem}, so out= must have None for it, or that same array")
    if view.library.is_immutable:
        return None
    if view.is_broadcast:
        raise ArgumentError(f"{problem}, but is broadcast, so its elements share memory; pass a copy")
    if not view.writable:
        fix = "call resolve_conj() or resolve_neg() on it" if view.library is TORCH else "pass a writable array"
        raise ArgumentError(f"{problem}, but is read-only; {fix}")
    return view
