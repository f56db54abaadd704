"""The typing rules of complex numbers."""

from collections.abc import Sequence

from tcjit.errors import TypeMismatch
from tcjit.lang.check import promotion
from tcjit.lang.check.promotion import Typed
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Apply
from tcjit.lang.sizes import Size
from tcjit.lang.source import Span

_TAKEN_BY = "+ - * / == != ?: abs exp log sqrt real imag conj pad".split()


def require_defined(operation: str, operands: Sequence[Typed], span: Span) -> None:
    """`operation` is an operator's symbol, or the name of a built-in or of a real type."""
    for value in (each for each in operands if each.type.is_complex and operation not in _TAKEN_BY):
        message = f"'{operation}' takes real numbers, but has a {value.type}"
        raise span.error(message, "take its real(...), imag(...) or abs(...) first", TypeMismatch)


def from_parts(parts: Sequence[Typed]) -> Typed:
    dtype, is_literal = promotion.common_type(parts, DType.FLOAT32).as_complex, all(each.literal for each in parts)
    computed = DType.COMPLEX128 if is_literal else dtype  # as a float literal does, it keeps its digits
    operands = tuple(promotion.convert(each.expr, computed.part) for each in parts)
    return Typed(Apply(computed, operands, "complex"), dtype, is_literal)


def part_of(name: str, value: Typed) -> Typed:
    """`real`, `imag`, `conj` or `abs`. The first three take real numbers too."""
    if not value.type.is_complex:
        return promotion.cast(promotion.of_size(Size.of(0)), value.type) if name == "imag" else value
    if name == "conj":
        return Typed(Apply(value.expr.dtype, (value.expr,), name), value.type, value.literal)
    return Typed(Apply(value.expr.dtype.part, (value.expr,), name), value.type.part, value.literal)
