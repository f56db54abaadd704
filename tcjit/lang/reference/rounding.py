"""Reference values together with how far a correct kernel may round away from them.

Each operation passes on the change that its operands' errors could make, and adds its own rounding. So the
tolerance follows the dtype, the length of a reduction and cancellation, with no figure chosen per program.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tcjit.lang import numerics
from tcjit.lang.dtypes import BY_LABEL, FLOAT8, Array, DType
from tcjit.lang.program import BIT_OPERATIONS, Program, Reducer, Statement, reads_in
from tcjit.support.graph import walk

# The relative error of one rounding, and the least error of one that underflows.
_ROUNDING = {
    DType.FLOAT8_E4M3: (2.0**-4, 2.0**-9),
    DType.FLOAT8_E5M2: (2.0**-3, 2.0**-16),
    DType.FLOAT16: (2.0**-11, 2.0**-24),
    DType.BFLOAT16: (2.0**-8, 2.0**-126),
    DType.FLOAT32: (2.0**-24, 2.0**-126),
    DType.FLOAT64: (2.0**-53, 2.0**-1022),
}
_EXACT = frozenset("neg abs fabs min max fmin fmax relu copysign floor ceil trunc round rint logb nextafter".split())
_ERRATIC = frozenset({*BIT_OPERATIONS, "bitcast", "random"})  # exact, but any change of an operand may change all
_BASIC = frozenset("cast add sub mul fma fdim fmod remainder mod".split())
_WITH_ZEROS = frozenset("j0 j1 y0 y1 lgamma".split())  # only their absolute error is small near a zero
_LIBRARY_ROUNDINGS = 32


@dataclass(frozen=True)
class Estimate:
    """`error` is None for exact values, and infinite where anything may come out."""

    value: Array
    error: Array | None = None

    @property
    def slack(self) -> Array:
        return np.zeros(()) if self.error is None else self.error

    def mismatches(self, got: Array) -> Array:
        """True for each element of `got` that no correct kernel would give."""
        with np.errstate(all="ignore"):
            gap = distance(got, self.value)
            return np.asarray((gap > 2 * self.slack) | ((self.slack == 0) & (got != self.value) & (got == got)))


def operation_error(op: str, operands: Sequence[Estimate], result: Array, dtype: DType) -> Array | None:
    if op == "select":
        return _choice_error(*operands)
    if op in _ERRATIC:
        doubt = sum((each.slack for each in operands), np.zeros(()))
        return np.where(doubt > 0, np.inf, 0) if doubt.any() else None
    values = [operand.value for operand in operands]
    error = None
    for position, operand in enumerate(operands):
        if operand.error is not None:
            moved = (
                numerics.apply(op, [*values[:position], end, *values[position + 1 :]], dtype) for end in _ends(operand)
            )
            change = np.maximum(*(distance(each, result) for each in moved))
            error = (0 if error is None else error) + np.where(np.isinf(operand.error), np.inf, change)
    widens = op == "cast" and values[0].dtype.itemsize < dtype.itemsize
    if not dtype.is_float or op in _EXACT or widens:
        return error
    size = np.abs(result.astype(np.float64)) + (op in _WITH_ZEROS)
    own = rounding_error(size, dtype, 1 if op in _BASIC else 4 if op in ("div", "sqrt") else _LIBRARY_ROUNDINGS)
    return own if error is None else error + own


def rounding_error(size: Array, dtype: DType, roundings: float | Array = 1) -> Array:
    relative, least = _ROUNDING[dtype]
    return np.where(np.isfinite(size), size * relative * roundings + least, 0)


def reduction_error(reducer: Reducer, terms: Estimate, axes: tuple[int, ...], count: int, dtype: DType) -> Array:
    """The error of combining `terms` along `axes` in any order, as part of a reduction of `count` terms."""
    slack = np.broadcast_to(terms.slack, terms.value.shape)
    if reducer in (Reducer.MIN, Reducer.MAX):
        return np.asarray(slack.max(axes, initial=0))
    if not dtype.is_float:
        return np.where(slack.any(axes), np.inf, 0)
    sizes = np.abs(terms.value.astype(np.float64))
    own = rounding_error(sizes.sum(axes) if reducer is Reducer.SUM else sizes.prod(axes), dtype, roundings_in(count))
    if reducer is Reducer.SUM:
        return np.asarray(slack.sum(axes) + own)
    return np.asarray(distance((sizes + slack).prod(axes), sizes.prod(axes)) + own)


def tensor_core_errors(program: Program, tf32: bool) -> dict[Statement, float]:
    """The sums whose terms a tensor core may shorten, each with the share of their sizes that is lost.

    tf32 cuts both factors to 10 bits. Up to 128 products of 8-bit floats are aligned to 14 bits of their sum.
    """
    written = {program.tensors[each.target].dtype for each in program.statements}
    errors, from_float8 = {}, set[str]()
    for statement in program.statements:
        has_float8 = any(node.dtype in FLOAT8 for node in walk([statement.value]))
        has_float8 |= any(read.tensor in from_float8 for read in reads_in([statement.value]))
        if statement.reducer is not Reducer.SUM:
            from_float8 |= {statement.target} if has_float8 else set()
        elif program.tensors[statement.target].dtype.computed_as is DType.FLOAT32:
            errors[statement] = 2.0**-7 if has_float8 and written & {DType.BFLOAT16, *FLOAT8} else 2.0**-9 * tf32
    return {statement: share for statement, share in errors.items() if share}


def share_of_sizes(share: float, terms: Estimate, axes: tuple[int, ...]) -> Array:
    return np.asarray(np.nan_to_num(np.abs(terms.value.astype(np.float64)).sum(axes), posinf=0) * share)


def roundings_in(count: int | Array) -> Array:
    """How many roundings count in a reduction. In a long one they mostly cancel, and add up as a random walk does."""
    return np.asarray(np.minimum(count, 8 * np.sqrt(count)))


def may_tie(terms: Estimate, best: Array) -> Array:
    """Which terms rounding could bring level with the one at `best` along the last axis."""
    slack = np.broadcast_to(terms.slack, terms.value.shape)
    room = 2 * (slack + np.take_along_axis(slack, best, -1))
    return np.asarray((distance(terms.value, np.take_along_axis(terms.value, best, -1)) <= room) & (room > 0))


def _ends(operand: Estimate) -> list[Array]:
    """The two values, of the operand's own type, at the ends of its error."""
    value, error = operand.value, operand.slack
    if value.dtype.kind == "b":
        return [value ^ (error > 0)] * 2
    if value.dtype.kind in "iu":
        step = np.ceil(np.minimum(error, 100)).astype(value.dtype)
        return [value - step, value + step]
    ends = [numerics.cast(value.astype(np.float64) + sign * error, BY_LABEL[value.dtype.name]) for sign in (-1, 1)]
    if value.dtype.itemsize <= 2:
        return ends
    return [
        np.where((error > 0) & (end == value) & np.isfinite(value), np.nextafter(value, toward), end)
        for end, toward in zip(ends, np.array([-np.inf, np.inf], value.dtype), strict=True)
    ]


def _choice_error(condition: Estimate, chosen: Estimate, other: Estimate) -> Array | None:
    if condition.error is None and chosen.error is None and other.error is None:
        return None
    either = distance(chosen.value, other.value) + chosen.slack + other.slack
    return np.where(condition.slack > 0, either, np.where(condition.value, chosen.slack, other.slack))


def distance(a: Array, b: Array) -> Array:
    a, b = a.astype(np.float64), b.astype(np.float64)
    gap = np.abs(a - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gap), np.inf, gap))
