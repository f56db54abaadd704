"""Choosing the types in which operands are multiplied, so that nothing is rounded that the program does not round."""

from collections.abc import Sequence

from tcjit.codegen.families.tensor.match.factors import is_exact_product, product_with_quotients
from tcjit.codegen.families.tensor.match.formats import FOR_TF32, Split
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Op, Var
from tcjit.codegen.ir.stage import Sweep
from tcjit.lang.dtypes import FLOAT8, DType
from tcjit.support.graph import walk

Typed = tuple[DType, Split | None]  # of an operand's value
Factors = Sequence[Expr]

_LEAST_TERMS = 64  # from here on, dropping a third piece loses less than a float32 sum may


def exact_type(left: Factors, right: Factors) -> DType | None:
    """A 16-bit type that holds the products of both lots of factors exactly: if possible, one that they use."""
    halves, used = (DType.FLOAT16, DType.BFLOAT16), {node.dtype for node in walk([*left, *right])}
    exact = [dtype for dtype in halves if is_exact_product(left, dtype) and is_exact_product(right, dtype)]
    return max(exact, key=used.__contains__, default=None)


def as_float8(value: Expr) -> Expr | None:
    """What it was widened from."""
    while value.dtype not in FLOAT8 and value.dtype.is_float and isinstance(value, Op) and value.name == "cast":
        value = value.operands[0]
    return value if value.dtype in FLOAT8 else None


def in_pieces(factors: Factors) -> Typed:
    """As few bfloat16 pieces as hold their product."""
    if is_exact_product(factors, DType.BFLOAT16):
        return DType.BFLOAT16, None
    return DType.FLOAT32, Split(2 if is_exact_product(factors, DType.FLOAT16) else 3)


def operand_types(left: Factors, right: Factors, terms: int, tf32: bool) -> tuple[Typed, Typed] | None:
    dtype = left[0].dtype
    if not dtype.is_float:
        return _byte_types(product_with_quotients(left), product_with_quotients(right), terms)
    half = exact_type(left, right) if dtype is DType.FLOAT32 else None
    if half and any(node.dtype is half or node.dtype in FLOAT8 for node in walk([*left, *right])):
        return (half, None), (half, None)
    first, second = in_pieces(left), in_pieces(right)
    if dtype is DType.FLOAT64 or (tf32 and first[1] and second[1]):
        return (dtype, None), (dtype, None)
    if tf32:  # two pieces take as long as tf32 would, and the other operand need not be widened
        first, second = ((own, split and FOR_TF32) for own, split in (first, second))
    return first if first[1] or second[1] else (dtype, Split(1)), second  # small integers are summed as floats are


def _byte_types(left: Expr, right: Expr, terms: int) -> tuple[Typed, Typed] | None:
    """The sums have 32 bits and wrap, which suits a wider sum only if it cannot get that far."""
    first, second = (
        next((each for each in (DType.INT8, DType.UINT8) if each.limits[0] <= x.lo and x.hi <= each.limits[1]), None)
        for x in (left, right)
    )
    may_wrap = terms * max(-left.lo, left.hi) * max(-right.lo, right.hi) >= 2**31
    return ((first, None), (second, None)) if first and second and not (may_wrap and left.dtype.bits > 32) else None


def needs_two_pieces_only(result: Var, terms: Expr, epilogue: Sweep) -> bool:
    """Whether all that is made of a long sum is rounded to 16 bits, beside which a third piece cannot be seen."""
    writes = [each for each in epilogue.writes if result in al.variables([each.value])]
    return terms.lo >= _LEAST_TERMS and bool(writes) and all(each.target.dtype.is_narrow for each in writes)
