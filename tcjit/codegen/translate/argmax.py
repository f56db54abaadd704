"""Terms as unsigned keys, whose maximum tiles, splits and fuses as any other does. That gives `argmax` and `argmin`."""

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Expr, Op, Var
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


def value_of(reducer: Reducer, key: Expr, dtype: DType) -> Expr:
    """The inverse of `order_key`."""
    middle, none = al.const(2 ** (key.dtype.bits - 1), key.dtype), al.const(0, key.dtype)
    if dtype.is_float:
        bits = al.select(al.compare("ge", key, middle), al.op("sub", key, middle), al.op("sub", none, key))
        return (
            al.bitcast(bits, dtype)
            if reducer is Reducer.MAX
            else al.op("sub", al.const(0, dtype), al.bitcast(bits, dtype))
        )
    key = key if reducer is Reducer.MAX else al.op("sub", al.const(key.dtype.limits[1], key.dtype), key)
    return al.cast(key if dtype.is_unsigned else al.op("sub", key, middle), dtype)


def key_near(key: Expr, top: Expr) -> Expr:
    """32 bits that tell the largest of some 64-bit keys from all the others.

    A test for equality would not do: `top` comes from another pass, which may have rounded differently.
    """
    above, below = (al.cast(al.op("sub", *pair), DType.FLOAT32) for pair in ((key, top), (top, key)))
    return al.op("order_key", al.select(al.compare("ge", key, top), above, al.op("neg", below)))


def with_position(key: Expr, axis: Var) -> Expr:
    """The position rides in the low half, counted down so that the first of equals wins, and never down to 0."""
    return with_low_half(key, al.sub(axis.extent, axis))


def with_low_half(key: Expr, low: Expr) -> Expr:
    return al.op("add", al.op("mul", al.cast(key, _WIDE), al.const(2**32, _WIDE)), al.cast(low, _WIDE))


def float_and_low_half(packed: Expr) -> tuple[Expr, Expr] | None:
    """The inverse of `with_low_half`, if its key is that of a float of 32 bits."""
    match packed:
        case Op(name="add", operands=(Op(name="mul", operands=(Op(name="cast", operands=(key,)), _)), low)):
            if isinstance(key, Op) and key.name == "order_key" and packed is with_low_half(key, low):
                return key.operands[0], low
    return None


def position_in(packed: Expr, axis: Var) -> Expr:
    return al.sub(axis.extent, al.cast(al.cast(packed, _NARROW), INDEX))


def key_in(packed: Expr) -> Expr:
    return al.cast(al.op("shift_right", packed, al.const(32, _WIDE)), _NARROW)
