"""The primitives that work on a number's bits, on both targets: `bitcast`, 8-bit floats and Philox."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from tcjit.codegen.primitives.common import F32, I32, I64, Emit, llvm_type, primitive, same_type
from tcjit.lang import philox
from tcjit.lang.dtypes import FLOAT8, Float8

I8 = ir.IntType(8)
# The typings of conversions to and from 8-bit floats, which travel as their bits.
to_byte, from_byte = lambda _: types.uint8(types.float32), lambda _: types.float32(types.uint8)


def _from_float8(layout: Float8) -> Emit:
    def emit(builder: ir.IRBuilder, _: Any, byte: ir.Value) -> ir.Value:
        bits = builder.zext(byte, I32)
        size = builder.and_(bits, I32(0x7F))
        normal = builder.add(builder.shl(size, I32(23 - layout.mantissa_bits)), I32(127 - layout.bias << 23))
        step = F32(2.0 ** (1 - layout.bias - layout.mantissa_bits))
        tiny = builder.bitcast(builder.fmul(builder.sitofp(size, F32), step), I32)
        special = builder.or_(normal, I32(0x7F800000 if layout.has_infinity else 0x7FC00000))
        result = builder.select(builder.icmp_unsigned("<", size, I32(1 << layout.mantissa_bits)), tiny, normal)
        result = builder.select(builder.icmp_unsigned(">", size, I32(layout.largest_code)), special, result)
        return builder.bitcast(builder.or_(result, builder.shl(builder.and_(bits, I32(0x80)), I32(24))), F32)

    return emit


def _to_float8(layout: Float8) -> Emit:
    def emit(builder: ir.IRBuilder, _: Any, x: ir.Value) -> ir.Value:
        bits, dropped = builder.bitcast(x, I32), 23 - layout.mantissa_bits
        size = builder.and_(bits, I32(0x7FFFFFFF))
        offset = I32((1 << dropped - 1) - 1 - (127 - layout.bias << 23))
        to_even = builder.add(builder.and_(builder.lshr(size, I32(dropped)), I32(1)), offset)
        normal = builder.lshr(builder.add(size, to_even), I32(dropped))
        # Adding a power of two rounds a subnormal into the low bits of the sum.
        power = dropped + 1 - layout.bias
        lifted = builder.bitcast(builder.fadd(builder.bitcast(size, F32), F32(2.0**power)), I32)
        is_tiny = builder.icmp_unsigned("<", size, I32(128 - layout.bias << 23))
        code, largest = (
            builder.select(is_tiny, builder.sub(lifted, I32(127 + power << 23)), normal),
            layout.largest_code,
        )
        code = builder.select(builder.icmp_unsigned(">", code, I32(largest)), I32(largest), code)
        code = builder.select(builder.icmp_unsigned(">", size, I32(0x7F800000)), I32(0x7F), code)
        return builder.trunc(builder.or_(code, builder.and_(builder.lshr(bits, I32(24)), I32(0x80))), I8)

    return emit


def _halves(builder: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
    return [builder.trunc(value, I32), builder.trunc(builder.lshr(value, I64(32)), I32)]


def _product(builder: ir.IRBuilder, word: ir.Value, factor: int) -> list[ir.Value]:
    """Its two halves. Left to itself, NVVM would multiply in 64 bits."""
    if not builder.module.triple.startswith("nvptx"):
        return _halves(builder, builder.mul(builder.zext(word, I64), I64(factor)))
    high = builder.module.declare_intrinsic("llvm.nvvm.mulhi.ui", fnty=ir.FunctionType(I32, [I32, I32]))
    return [builder.mul(word, I32(factor)), builder.call(high, [word, I32(factor)])]


def _philox(builder: ir.IRBuilder, key: ir.Value, high: ir.Value, low: ir.Value) -> Sequence[ir.Value]:
    """It is plain arithmetic, so that the compiler computes it once for four neighbouring points."""
    state, keys = [*_halves(builder, low), *_halves(builder, high)], _halves(builder, key)
    for _ in range(philox.ROUNDS):
        first, second = (_product(builder, *pair) for pair in zip(state[::2], philox.MULTIPLIERS, strict=True))
        mixed = zip((second[1], first[1]), state[1::2], keys, strict=True)
        upper, lower = (builder.xor(builder.xor(product, word), own) for product, word, own in mixed)
        state = [upper, second[0], lower, first[0]]
        keys = [builder.add(own, I32(step)) for own, step in zip(keys, philox.KEY_STEPS, strict=True)]
    return state


def _philox_key(builder: ir.IRBuilder, _: Any, *values: ir.Value) -> ir.Value:
    first, second = (builder.zext(word, I64) for word in _philox(builder, *values)[:2])
    return builder.or_(first, builder.shl(second, I64(32)))


def _philox_word(
    builder: ir.IRBuilder, _: Any, key: ir.Value, high: ir.Value, low: ir.Value, which: ir.Value
) -> ir.Value:
    words = _philox(builder, key, high, low)
    for bit in (1, 2):
        is_set = builder.icmp_unsigned("!=", builder.and_(which, I64(bit)), I64(0))
        words = [builder.select(is_set, odd, even) for even, odd in zip(words[::2], words[1::2], strict=True)]
    return builder.zext(words[0], I64)


def _bitcast(builder: ir.IRBuilder, signature: Any, _: ir.Value, value: ir.Value) -> ir.Value:
    return builder.bitcast(value, llvm_type(signature.return_type))


_DEFINITIONS: list[tuple[str, int, Callable[..., Any], Emit]] = [
    ("bitcast", 2, lambda dtype, x: dtype.dtype(dtype, types.unliteral(x)), _bitcast),
    ("philox_key", 3, same_type, _philox_key),
    ("philox_word", 4, same_type, _philox_word),
    *((f"from_{dtype}", 1, from_byte, _from_float8(layout)) for dtype, layout in FLOAT8.items()),
    *((f"to_{dtype}", 1, to_byte, _to_float8(layout)) for dtype, layout in FLOAT8.items()),
]
BITS = {each[0]: primitive(*each) for each in _DEFINITIONS}
