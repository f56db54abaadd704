"""Taking a term apart into its factors, and telling which values a 16-bit type holds exactly."""

from collections.abc import Iterable, Iterator
from functools import reduce

import numpy as np

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Const, Expr, Op
from tcjit.lang import numerics
from tcjit.lang.dtypes import FLOAT8, Array, DType
from tcjit.support.graph import fold, walk

ONE: Expr = al.const(1, DType.FLOAT32)
_EXACT_OPERATIONS = frozenset("neg fabs min max fmin fmax copysign floor ceil trunc round rint".split())
_SIGNIFICANT_BITS = {DType.FLOAT16: 11, DType.BFLOAT16: 8}


def factors(term: Expr) -> Iterator[Expr]:
    """Their product is `term`."""
    pending, one = [term], al.const(1, term.dtype)
    while pending:
        match pending.pop():
            case Op(name="mul", operands=(left, right)) as node if not al.is_power(node):
                pending += [right, left]
            case Op(name="div", operands=(dividend, divisor)) if term.dtype.is_float and dividend is not one:
                pending += [al.op("div", one, divisor), dividend]
            case Op(name="neg", operands=(operand,)):
                pending += [al.const(-1, term.dtype), operand]
            case Op(name="rounded", operands=(operand,)):
                pending.append(operand)
            case other:
                yield other


def summands(term: Expr) -> Iterator[tuple[Expr, bool]]:
    """What `term` adds up, each with whether it is subtracted."""
    pending = [(term, False)]
    while pending:
        match pending.pop():
            case Op(name="add" | "sub" as name, operands=(left, right)), negated:
                pending += [(right, negated != (name == "sub")), (left, negated)]
            case Op(name="neg", operands=(operand,)), negated:
                pending.append((operand, not negated))
            case other:
                yield other


def product(values: Iterable[Expr]) -> Expr:
    rest = [value for value in values if value is not ONE]
    return reduce(lambda a, b: al.op("mul", a, b), rest) if rest else ONE


def product_with_quotients(values: Iterable[Expr]) -> Expr:
    """It divides where `factors` took the reciprocal of a variable, which could be out of range."""
    dividends, divisors = list[Expr](), list[Expr]()
    for factor in values:
        match factor:
            case Op(name="div", operands=(Const(value=1), by)) if by.dtype.is_float and constant_value(by) is None:
                divisors.append(by)
            case _:
                dividends.append(factor)
    start = al.const(1, divisors[0].dtype) if divisors and not dividends else product(dividends)
    return reduce(lambda so_far, by: al.op("div", so_far, by), divisors, start)


def zero(dtype: DType) -> Expr:
    return al.cast(al.const(0, dtype.computed_as), dtype)


def total(terms: Iterable[tuple[Expr, bool]]) -> Expr:
    """The inverse of `summands`."""
    (first, negated), *rest = sorted(terms, key=lambda term: term[1])
    start = al.op("neg", first) if negated else first
    return reduce(lambda so_far, term: al.op("sub" if term[1] else "add", so_far, term[0]), rest, start)


def constant_value(value: Expr) -> float | None:
    def visit(node: Expr, operands: list[Array]) -> Array:
        if isinstance(node, Op):
            return operands[0] if node.name == "rounded" else numerics.apply(node.name, operands, node.dtype)
        assert isinstance(node, Const)
        return np.array(node.value, node.dtype.numpy)

    return float(fold(value, visit)) if all(isinstance(node, Const | Op) for node in walk([value])) else None


def _holds(dtype: DType, value: float) -> bool:
    """A bfloat16 is half of a float32. Its NumPy type takes most of a second to import."""
    rounded = numerics.cast(np.array(value), DType.FLOAT32 if dtype is DType.BFLOAT16 else dtype)
    return float(rounded) == value and not (dtype is DType.BFLOAT16 and rounded.view(np.uint32) & 0xFFFF)


def is_exact_in(value: Expr, dtype: DType) -> bool:
    """Whether rounding `value` to a 16-bit type is certain to change nothing."""

    def visit(node: Expr, exact: list[bool]) -> bool:
        if not node.dtype.is_float:
            return max(-node.lo, node.hi) <= 1 << _SIGNIFICANT_BITS[dtype]
        if node.dtype.is_narrow:
            return node.dtype is dtype or node.dtype in FLOAT8
        if isinstance(node, Const):
            return _holds(dtype, node.value)
        return isinstance(node, Op) and node.name in ("cast", "select", *_EXACT_OPERATIONS) and all(exact)

    return fold(value, visit)


def is_exact_product(values: Iterable[Expr], dtype: DType) -> bool:
    """A mask or a sign may multiply a 16-bit value, and leaves it one."""

    def is_sign(value: Expr) -> bool:
        match value:
            case Op(name="cast", operands=(whole,)) if not whole.dtype.is_float:
                return whole.lo >= -1 and whole.hi <= 1
            case Op(name="select", operands=(_, *arms)):
                return all(map(is_sign, arms))
        return isinstance(value, Const) and value.value in (-1, 0, 1)

    others = [value for value in values if not is_sign(value)]
    return len(others) <= 1 and all(is_exact_in(value, dtype) for value in others)
