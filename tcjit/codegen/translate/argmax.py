"""`argmax` and `argmin` as ordinary maxima of unsigned keys, which tile, split and fuse as any other does."""

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Expr, Var
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer

_NARROW, _WIDE = DType.UINT32, DType.UINT64


def order_key(reducer: Reducer, value: Expr) -> Expr:
    """Larger for a value that wins, largest for NaN, and equal for equal values. It has 32 bits if that is enough."""
    if value.dtype.is_float:
        return al.op("order_key", value if reducer is Reducer.MAX else al.op("neg", value))
    dtype = _WIDE if value.dtype.bits == 64 else _NARROW
    key = al.cast(value, dtype)
    if not value.dtype.is_unsigned:
        key = al.op("add", key, al.const(2 ** (dtype.bits - 1), dtype))
    return key if reducer is Reducer.MAX else al.op("sub", al.const(dtype.limits[1], dtype), key)


def key_near(key: Expr, top: Expr) -> Expr:
    """32 bits that tell the largest of some 64-bit keys from all the others.

    A test for equality would not do: `top` comes from another pass, which may have rounded differently.
    """
    above, below = (al.cast(al.op("sub", *pair), DType.FLOAT32) for pair in ((key, top), (top, key)))
    return al.op("order_key", al.select(al.compare("ge", key, top), above, al.op("neg", below)))


def position_of_largest(key: Expr, axis: Var) -> Expr:
    """The position rides in the low half of the key, counted down, so that the first of equals wins."""
    high = al.op("mul", al.cast(key, _WIDE), al.const(2**32, _WIDE))
    best = al.reduction(Reducer.MAX, [axis], al.op("add", high, al.cast(al.sub(axis.hi, axis), _WIDE)))
    return al.sub(axis.hi, al.cast(al.cast(best, _NARROW), INDEX))
