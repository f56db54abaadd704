"""The primitives of CPU kernels."""

import math
from functools import partial, reduce
from typing import Any

from llvmlite import ir

from tcjit.codegen.primitives import common
from tcjit.codegen.primitives.bits import BITS
from tcjit.codegen.primitives.common import F32, F64, I16, I32, Emit, call_external, call_llvm, primitive, same_type
from tcjit.codegen.primitives.elementary import ELEMENTARY, multiply_and_add
from tcjit.codegen.primitives.simd import SIMD

_LLVM = {name: name for name in "ceil copysign fabs floor fma rint round sqrt trunc".split()}
_LLVM |= {"fmax": "maxnum", "fmin": "minnum"}
# The loader finds a symbol `scipy.NAME` in scipy.special. Not every C library has these.
_SCIPY = {name: name for name in "erfcinv erfcx erfinv exp10 j0 j1 y0 y1".split()}
_SCIPY |= {"normcdf": "ndtr", "normcdfinv": "ndtri", "cyl_bessel_i0": "i0", "cyl_bessel_i1": "i1"}


def _library(builder: ir.IRBuilder, name: str, *values: ir.Value) -> ir.Value:
    dtype = values[0].type
    if name in ELEMENTARY:
        return ELEMENTARY[name](builder, *values)
    if name in _LLVM:
        return call_llvm(builder, _LLVM[name], *values)
    if name not in _SCIPY and name not in _COMPOSED:
        return call_external(builder, f"{name}f" if dtype == F32 else name, dtype, values)
    wide = [builder.fpext(value, F64) for value in values]
    return builder.fptrunc((_COMPOSED.get(name) or _scipy(name))(builder, *wide), dtype)


def _scipy(name: str) -> Emit:
    return lambda builder, x: call_external(builder, f"scipy.{_SCIPY[name]}", F64, [x, I32(0)])


def _bessel(name: str, at_infinity: float, at_minus_infinity: float) -> Emit:
    """SciPy gives NaN at both."""

    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        result = builder.select(
            builder.fcmp_ordered("==", x, F64(math.inf)), F64(at_infinity), _scipy(name)(builder, x)
        )
        return builder.select(builder.fcmp_ordered("==", x, F64(-math.inf)), F64(at_minus_infinity), result)

    return emit


def _norm(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
    return reduce(lambda a, b: _library(builder, "hypot", a, b), values)


def _reciprocal(name: str) -> Emit:
    return lambda builder, *values: builder.fdiv(F64(1), _library(builder, name, *values))


def _sinpi(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Folds into [-1/2, 1/2] exactly, so that whole numbers give exactly 0."""
    turn = _library(builder, "remainder", x, F64(2))
    mirrored = builder.fsub(_library(builder, "copysign", F64(1), turn), turn)
    folded = builder.select(builder.fcmp_ordered(">", _library(builder, "fabs", turn), F64(0.5)), mirrored, turn)
    return _library(builder, "sin", builder.fmul(folded, F64(math.pi)))


def _cospi(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _sinpi(builder, builder.fsub(F64(0.5), _library(builder, "fabs", _library(builder, "remainder", x, F64(2)))))


_COMPOSED: dict[str, Emit] = {
    "cospi": _cospi,
    "cyl_bessel_i0": _bessel("cyl_bessel_i0", math.inf, math.inf),
    "cyl_bessel_i1": _bessel("cyl_bessel_i1", math.inf, -math.inf),
    **{name: _bessel(name, 0, 0) for name in ("j0", "j1")},
    **{name: _bessel(name, 0, math.nan) for name in ("y0", "y1")},
    "norm3d": _norm,
    "norm4d": _norm,
    "rcbrt": _reciprocal("cbrt"),
    "rhypot": _reciprocal("hypot"),
    "rnorm3d": _reciprocal("norm3d"),
    "rnorm4d": _reciprocal("norm4d"),
    "rsqrt": _reciprocal("sqrt"),
    "sinpi": _sinpi,
}


# LLVM's own half conversions call into a run-time library on processors that lack the instructions.
def _from_float16(builder: ir.IRBuilder, _: Any, half: ir.Value) -> ir.Value:
    bits = builder.zext(half, I32)
    size = builder.and_(bits, I32(0x7FFF))
    normal = builder.add(builder.shl(size, I32(13)), I32((127 - 15) << 23))
    tiny = builder.bitcast(builder.fmul(builder.sitofp(size, F32), F32(2.0**-24)), I32)
    special = builder.or_(normal, I32(0x7F800000))
    result = builder.select(builder.icmp_unsigned("<", size, I32(0x400)), tiny, normal)
    result = builder.select(builder.icmp_unsigned(">=", size, I32(0x7C00)), special, result)
    return builder.bitcast(builder.or_(result, builder.shl(builder.and_(bits, I32(0x8000)), I32(16))), F32)


def _to_float16(builder: ir.IRBuilder, _: Any, x: ir.Value) -> ir.Value:
    bits = builder.bitcast(x, I32)
    size = builder.and_(bits, I32(0x7FFFFFFF))
    to_even = builder.add(builder.and_(builder.lshr(size, I32(13)), I32(1)), I32(0xFFF - ((127 - 15) << 23)))
    normal = builder.lshr(builder.add(size, to_even), I32(13))
    # Adding 0.5 rounds a subnormal half into the low bits of the sum.
    tiny = builder.sub(builder.bitcast(builder.fadd(builder.bitcast(size, F32), F32(0.5)), I32), I32(0x3F000000))
    result = builder.select(builder.icmp_unsigned("<", size, I32(113 << 23)), tiny, normal)
    result = builder.select(builder.icmp_unsigned(">=", size, I32(143 << 23)), I32(0x7C00), result)
    result = builder.select(builder.icmp_unsigned(">", size, I32(0x7F800000)), I32(0x7E00), result)
    return builder.trunc(builder.or_(result, builder.and_(builder.lshr(bits, I32(16)), I32(0x8000))), I16)


scratch = primitive("scratch", 2, common.array_typing, partial(common.stack_array, alignment=64))
fence = primitive("fence", 1, same_type, lambda builder, _, x: call_llvm(builder, "arithmetic.fence", x))
multiply_add = primitive("multiply_add", 3, same_type, lambda builder, _, *values: multiply_and_add(builder, *values))
from_float16 = primitive("from_float16", 1, common.from_half, _from_float16)
to_float16 = primitive("to_float16", 1, common.to_half, _to_float16)
atomic_add, atomic_mul, atomic_min, atomic_max = (
    common.atomic(name, lambda builder, address, value: builder.atomic_rmw("fadd", address, value, "monotonic"))
    for name in ("add", "mul", "min", "max")
)


def _built_in(name: str) -> Emit:
    return lambda builder, _, *values: _library(builder, name, *values)


def __getattr__(name: str) -> Any:
    return SIMD.get(name) or BITS.get(name) or common.lookup(name, globals(), _built_in)
