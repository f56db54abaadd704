"""Small whole and half powers as products, which take a few instructions where the library's `pow` takes about 50."""

import numpy as np

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Const, Expr

# Each factor adds its error, and all of them stay within what a library function may have.
_MOST_FACTORS, _MOST_ROOTS = 8, 5


def power(base: Expr, exponent: Expr) -> Expr:
    """With the special values of C's `pow`. No partial product leaves the range unless the result does."""
    if isinstance(exponent, Const) and base.dtype.is_float:
        count, is_negative = abs(exponent.value), exponent.value < 0
        if count in range(1, _MOST_FACTORS + 1):
            return _product(al.op("div", al.const(1, base.dtype), base) if is_negative else base, int(count))
        if 2 * count in range(1, _MOST_ROOTS + 1):
            root = al.op("rsqrt" if is_negative else "sqrt", _without_negative_infinity(base))
            return _product(al.op("fabs", root), int(2 * count))
    return al.op("pow", base, exponent)


def _product(factor: Expr, count: int) -> Expr:
    if count == 1:
        return factor
    half = _product(factor, count // 2)
    square = al.op("mul", half, half)
    return al.op("mul", square, factor) if count % 2 else square


def _without_negative_infinity(x: Expr) -> Expr:
    """That becomes positive, and other negative numbers stay negative. A comparison would restrict rounding."""
    largest = al.const(float(np.finfo(x.dtype.numpy).max), x.dtype)
    return al.op("max", x, al.op("sub", al.op("mul", x, al.const(-0.5, x.dtype)), largest))
