"""The typing rules of operators, built-ins and casts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from tcjit.lang import numerics
from tcjit.lang.check import mixed_signs
from tcjit.lang.dtypes import DType, promote
from tcjit.lang.program import Apply, Expr, Literal, Pad, Read, SizeValue, reads_in
from tcjit.lang.sizes import SIZE_OPERATIONS, Size


@dataclass(frozen=True)
class Typed:
    """An expression, and the type that the language gives it.

    `expr` may be computed in more than `type`: narrow floats in float32, float literals in float64,
    and arithmetic on sizes and indices in int64.
    """

    expr: Expr
    type: DType
    literal: bool = False
    promoted: DType | None = None  # where mixed signs made `type` wider than promotion alone; a target may have this

    @property
    def exact(self) -> bool:
        return self.type is DType.INT32 and self.expr.dtype is DType.INT64

    @property
    def float_literal(self) -> bool:
        return self.literal and self.type.is_float


@dataclass(frozen=True, eq=False)
class _FloatLiteral(Literal):
    """Beside double data it is `value`. Everywhere else it is `single`, which was worked out in 32 bits."""

    single: float


def of_size(size: Size, literal: bool = False) -> Typed:
    return Typed(SizeValue(DType.INT64, (), size), DType.INT32, literal)


def of_float(value: float, single: float | None = None) -> Typed:
    rounded = float(numerics.cast(np.array(value), DType.FLOAT32)) if single is None else single
    return Typed(_FloatLiteral(DType.FLOAT64, (), value, rounded), DType.FLOAT32, literal=True)


def common_type(values: Sequence[Typed], at_least: DType = DType.BOOL) -> DType:
    """Float literals, and `at_least`, only count where no operand brings a float type of its own."""
    if any(value.type.is_complex for value in values):
        return common_type([replace(value, type=value.type.part) for value in values]).as_complex
    dtype = reduce(promote, (value.type for value in values if not value.float_literal), DType.BOOL)
    if dtype.is_float:
        return dtype
    return DType.FLOAT32 if any(value.float_literal for value in values) else promote(dtype, at_least)


def convert(expr: Expr, dtype: DType) -> Expr:
    if isinstance(expr, _FloatLiteral) and dtype.part is not DType.FLOAT64:
        expr = Literal(DType.FLOAT32, (), expr.single)
    return expr if expr.dtype is dtype else Apply(dtype, (expr,), "cast")


def cast(value: Typed, dtype: DType) -> Typed:
    return Typed(convert(convert(value.expr, dtype), dtype.computed_as), dtype)


def arithmetic(op: str, values: Sequence[Typed], at_least: DType = DType.BOOL) -> Typed:
    if op in mixed_signs.OPERATIONS and (limits := _mixed_limits(values)):
        dtype = mixed_signs.result_type(op, limits[0], limits[1], common_type(values))
        expr = mixed_signs.on_true_values(op, [value.expr for value in values], limits)
        return _noting_promotion(Typed(convert(expr, dtype), dtype), values)
    return _noting_promotion(_arithmetic(op, values, at_least), values)


def _mixed_limits(values: Sequence[Typed]) -> list[mixed_signs.Limits]:
    """Each operand's limits, if one is unsigned and too large for the signed type that both promote to."""
    dtype = common_type(values)
    if dtype.is_float or dtype.is_unsigned or not any(v.type.is_unsigned and v.type.bits == dtype.bits for v in values):
        return []
    return [mixed_signs.limits_of(value.expr, value.type) for value in values]


def _noting_promotion(result: Typed, operands: Sequence[Typed]) -> Typed:
    if result.type.is_float:
        return result
    promoted = reduce(promote, (each.promoted or each.type for each in operands))
    return result if promoted is result.type else replace(result, promoted=promoted)


def _arithmetic(op: str, values: Sequence[Typed], at_least: DType) -> Typed:
    dtype = common_type(values, at_least)
    literal = all(value.literal for value in values)
    exprs = [value.expr for value in values]
    if dtype is DType.INT32 and all(value.exact for value in values):
        sizes = [expr.size for expr in exprs if isinstance(expr, SizeValue)]
        if len(sizes) == len(exprs):
            return of_size(SIZE_OPERATIONS[op](*sizes), literal)
        return Typed(Apply(DType.INT64, tuple(exprs), op), dtype, literal)
    if dtype is DType.BOOL:
        return Typed(convert(_apply(op, exprs, DType.INT32), dtype), dtype, literal)
    if not (literal and dtype.is_float):
        return Typed(_apply(op, exprs, dtype.computed_as), dtype, literal)
    if dtype.is_complex:
        return Typed(_apply(op, exprs, DType.COMPLEX128), dtype, literal)
    if all(isinstance(expr, SizeValue | _FloatLiteral) for expr in exprs):
        return of_float(*(_fold(op, exprs, width) for width in (DType.FLOAT64, DType.FLOAT32)))
    return Typed(_apply(op, exprs, DType.FLOAT64), dtype, literal)


def compare(op: str, values: Sequence[Typed]) -> Typed:
    if limits := _mixed_limits(values):
        return Typed(mixed_signs.on_true_values(op, [value.expr for value in values], limits), DType.BOOL)
    dtype = common_type(values).computed_as
    operands = [value.expr if value.exact and not dtype.is_float else convert(value.expr, dtype) for value in values]
    if operands[0].dtype is not operands[1].dtype or dtype is DType.BOOL:
        operands = [convert(operand, DType.INT64) for operand in operands]
    return Typed(Apply(DType.BOOL, tuple(operands), op), DType.BOOL, all(value.literal for value in values))


def choose(condition: Typed, arms: Sequence[Typed]) -> Typed:
    dtype = common_type(arms)
    literal = condition.literal and all(arm.literal for arm in arms)
    computed = dtype.computed_as
    if all(arm.exact for arm in arms) and not reads_in([condition.expr]):
        computed = DType.INT64
    elif dtype.is_float and all(arm.literal for arm in arms):
        computed = promote(dtype, DType.FLOAT64)  # so that the chosen literal keeps its digits beside double data
    operands = (condition.expr, *(convert(arm.expr, computed) for arm in arms))
    return _noting_promotion(Typed(Apply(computed, operands, "select"), dtype, literal), arms)


def pad(read: Read, arms: Sequence[Typed]) -> Typed:
    dtype = common_type(arms)
    return Typed(Pad(dtype.computed_as, tuple(convert(arm.expr, dtype.computed_as) for arm in arms), read), dtype)


def _apply(op: str, operands: Sequence[Expr], dtype: DType) -> Expr:
    return Apply(dtype, tuple(convert(operand, dtype) for operand in operands), op)


def _fold(op: str, constants: Sequence[Expr], dtype: DType) -> float:
    def value(expr: Expr) -> float:
        if isinstance(expr, SizeValue):
            return float(expr.size.evaluate({}))
        assert isinstance(expr, _FloatLiteral)
        return expr.value if dtype is DType.FLOAT64 else expr.single

    return float(numerics.apply(op, [numerics.cast(np.array(value(expr)), dtype) for expr in constants], dtype))
