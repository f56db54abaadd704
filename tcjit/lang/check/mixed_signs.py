"""Comparisons, `/`, `%`, `min` and `max` of an unsigned integer and a signed one, on their true values.

Below 64 bits, `int64` holds both operands. No type holds both a `uint64` and a negative number, so there the sign is
taken apart from the magnitude.
"""

from collections.abc import Sequence

from tcjit.lang.dtypes import DType
from tcjit.lang.program import COMPARISONS, Apply, Expr, Literal, SizeValue, cast

OPERATIONS = {*COMPARISONS, "div", "mod", "min", "max"}

Limits = tuple[int, int]  # the least and the greatest value

_SIGNED, _UNSIGNED = DType.INT64, DType.UINT64
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def limits_of(expr: Expr, dtype: DType) -> Limits:
    if not isinstance(expr, SizeValue):
        return dtype.limits
    if (value := expr.size.constant) is not None:
        return value, value
    return 0 if expr.size.never_negative else dtype.limits[0], dtype.limits[1]


def result_type(op: str, left: Limits, right: Limits, promoted: DType) -> DType:
    """The promoted type, or the first wider one that holds every result."""
    if op == "div":
        divisors = [each for each in (*right, -1, 1) if each and right[0] <= each <= right[1]]
        ends = [0, *(dividend // divisor for dividend in left for divisor in divisors)]
    elif op == "mod":
        ends = [min(right[0] + 1, 0), max(right[1] - 1, 0)]
    else:
        ends = list(map(min if op == "min" else max, left, right))
    wider = (each for each in (promoted, DType.INT16, DType.INT32, _SIGNED, _UNSIGNED) if each.bits >= promoted.bits)
    return next((each for each in wider if each.limits[0] <= min(ends) and max(ends) <= each.limits[1]), _SIGNED)


def on_true_values(op: str, operands: Sequence[Expr], limits: Sequence[Limits]) -> Expr:
    """A bool for a comparison, and otherwise an integer that converts to the `result_type`."""
    if all(operand.dtype is not _UNSIGNED for operand in operands):
        bits = max(each.dtype.bits for each in operands)
        return _apply(op, *(cast(operand, DType.INT32 if bits < 32 else _SIGNED) for operand in operands))
    if all(lowest >= 0 for lowest, _ in limits):
        return _apply(op, *(cast(operand, _UNSIGNED) for operand in operands))
    is_unsigned_first = operands[0].dtype is _UNSIGNED
    unsigned, signed = operands if is_unsigned_first else operands[::-1]
    signed = cast(signed, _SIGNED)
    is_negative, bits_of_signed = _apply("lt", signed, _number(0, _SIGNED)), cast(signed, _UNSIGNED)
    if op in COMPARISONS:
        op = op if is_unsigned_first else _MIRRORED.get(op, op)
        test = _apply(op, unsigned, bits_of_signed)
        if op in ("gt", "ge", "ne"):
            return _apply("or", test, is_negative)
        return _apply("and", test, _apply("not", is_negative))
    if op == "min":
        return _apply(op, cast(_apply(op, unsigned, _number(_SIGNED.limits[1], _UNSIGNED)), _SIGNED), signed)
    if op == "max":
        return _apply(op, unsigned, cast(_apply(op, signed, _number(0, _SIGNED)), _UNSIGNED))
    magnitude = cast(_apply("abs", signed), _UNSIGNED)
    dividend, divisor = (unsigned, magnitude) if is_unsigned_first else (magnitude, unsigned)
    quotient, rest = _apply("div", dividend, divisor), _apply("mod", dividend, divisor)
    rounds_down = _apply("and", _apply("ne", rest, _number(0, _UNSIGNED)), is_negative)
    if op == "mod":
        return _apply("select", rounds_down, _apply("sub", *[rest, divisor][:: 1 if is_unsigned_first else -1]), rest)
    magnitude = _apply("add", quotient, cast(rounds_down, _UNSIGNED))
    return _apply("select", is_negative, _apply("neg", magnitude), quotient)


def _apply(op: str, *operands: Expr) -> Expr:
    return Apply(DType.BOOL if op in COMPARISONS else operands[-1].dtype, operands, op)


def _number(value: int, dtype: DType) -> Expr:
    return Literal(dtype, (), value)
