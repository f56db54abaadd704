"""The typing rules of bit operators, `bitcast` and `random`."""

from collections.abc import Sequence

from tcjit.errors import TypeMismatch
from tcjit.lang.check import promotion
from tcjit.lang.check.promotion import Typed, convert
from tcjit.lang.dtypes import DType
from tcjit.lang.program import BIT_OPERATIONS, Apply, SizeValue
from tcjit.lang.sizes import Size
from tcjit.lang.source import Span

_BY_SYMBOL = {symbol: name for name, symbol in BIT_OPERATIONS.items()}
SYMBOLS = frozenset({*_BY_SYMBOL, "~"})


def bit_operation(symbol: str, values: Sequence[Typed], span: Span) -> Typed:
    if wrong := next((each.type for each in values if each.type.is_float), None):
        fix = "for a power, write pow(x, y)" if symbol == "^" else "convert it, or take its bits with bitcast"
        fix += "; to join comparisons, write && or ||" * (symbol in "&|")
        raise span.error(f"'{symbol}' takes integers, but has a {wrong}", fix, TypeMismatch)
    if symbol == "~":
        return _inverted(values[0])
    op, (left, right) = _BY_SYMBOL[symbol], values
    if op.startswith("shift") and DType.BOOL in (left.type, right.type):
        raise span.error(f"'{symbol}' takes integers, but has a bool", "convert it with int32(...)", TypeMismatch)
    if left.exact and right.exact:
        return _on_indices(op, left, right)
    left, right = _like(left, right, op), right if op.startswith("shift") else _like(right, left, op)
    if op.startswith("shift"):
        return Typed(Apply(left.type, (convert(left.expr, left.type), convert(right.expr, DType.INT64)), op), left.type)
    return promotion.arithmetic(op, [left, right])


def _inverted(value: Typed) -> Typed:
    if value.type is DType.BOOL:
        return Typed(Apply(DType.BOOL, (value.expr,), "not"), DType.BOOL, value.literal)
    if value.exact:
        return promotion.arithmetic("sub", [_whole(-1), value])
    return promotion.arithmetic("bit_xor", [value, promotion.cast(_whole(-1), value.type)])


def _whole(value: int) -> Typed:
    return promotion.of_size(Size.of(value), literal=True)


def _constant(value: Typed) -> int | None:
    return value.expr.size.constant if isinstance(value.expr, SizeValue) else None


def _like(value: Typed, other: Typed, op: str) -> Typed:
    """A literal that fits takes the other operand's type, and so does a mask such as `~0xF`."""
    constant, (lowest, highest) = _constant(value), other.type.limits
    lowest = ~highest if op == "bit_and" else lowest
    fits = value.literal and constant is not None and lowest <= constant <= highest and other.type is not DType.BOOL
    return promotion.cast(value, other.type) if fits else value


def _on_indices(op: str, left: Typed, right: Typed) -> Typed:
    """Where it can, this gives the same in arithmetic, so that `k >> 1` bounds `k` as `k / 2` does."""
    literal, first, second = left.literal and right.literal, _constant(left), _constant(right)
    if op.startswith("shift") and second is not None and 0 <= second < 63:
        return promotion.arithmetic("mul" if op == "shift_left" else "div", [left, _whole(1 << second)])
    if not op.startswith("shift") and first is not None and second is not None:
        value = {"bit_and": first & second, "bit_or": first | second, "bit_xor": first ^ second}[op]
        return promotion.of_size(Size.of(value), literal)
    for masked, mask in ((left, second), (right, first)) if op == "bit_and" else ():
        if mask is not None and 0 < mask < 2**62 and mask & (mask + 1) == 0:
            return promotion.arithmetic("mod", [masked, _whole(mask + 1)])
    return Typed(Apply(DType.INT64, (left.expr, right.expr), op), DType.INT32, literal)


def bitcast(value: Typed, dtype: DType, span: Span) -> Typed:
    if value.type.bits != dtype.bits or dtype is DType.BOOL:
        message = f"'bitcast' cannot make {dtype} of {value.type}: it takes two types of one width, other than bool"
        raise span.error(message, "convert the value first", TypeMismatch)
    bits = value.expr
    is_widened = isinstance(bits, Apply) and bits.op == "cast" and bits.operands[0].dtype is value.type
    bits = bits.operands[0] if is_widened and value.type.is_narrow else convert(bits, value.type)
    return Typed(convert(bits if value.type is dtype else Apply(dtype, (bits,), "bitcast"), dtype.computed_as), dtype)


def random(values: Sequence[Typed]) -> Typed:
    return Typed(
        Apply(DType.FLOAT32, tuple(convert(each.expr, DType.INT64) for each in values), "random"), DType.FLOAT32
    )
