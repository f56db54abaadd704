"""`exp`, `log` and `tanh` in plain arithmetic, which vectorises where a call to the C library would not.

Each reduces its argument by a power of two, and sums a series whose first omitted term is below the last bit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from llvmlite import binding, ir

from tcjit.codegen.primitives.common import F32, F64, I32, I64, Emit, call_llvm

# ln 2 in two parts. The first is so short that its product with any exponent is exact.
_LN2_HIGH = round(math.log(2) * 2**12) / 2**12
_LN2_LOW = 3.1946184945309415e-05


@dataclass(frozen=True)
class _Format:
    """An IEEE float's layout, and the terms that each series needs at its precision."""

    whole: ir.IntType
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int


_FORMATS = {F32: _Format(I32, 23, 127, 7, 5), F64: _Format(I64, 52, 1023, 13, 11)}


@cache
def _has_fma() -> bool:
    """Only x86 names it as a feature. The others all have it."""
    return bool(binding.get_host_cpu_features().get("fma", True))


def multiply_and_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """Fused everywhere or nowhere on one machine. `llvm.fmuladd` would leave that to each place."""
    return call_llvm(builder, "fma", a, b, c) if _has_fma() else builder.fadd(builder.fmul(a, b), c)


def _series(builder: ir.IRBuilder, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    total = x.type(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_and_add(builder, total, x, x.type(coefficient))
    return total


def _power_of_two(builder: ir.IRBuilder, exponent: ir.Value, real: ir.Type) -> ir.Value:
    form = _FORMATS[real]
    biased = builder.add(builder.sext(exponent, form.whole), form.whole(form.bias))
    return builder.bitcast(builder.shl(biased, form.whole(form.fraction_bits)), real)


def _reduced(builder: ir.IRBuilder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """`n` and `q`, such that `exp(x)` is `2^n * (1 + q)`. `x` must be a number whose `n` fits."""
    real = x.type
    n = call_llvm(builder, "rint", builder.fmul(x, real(1 / math.log(2))))
    rest = x
    for part in (_LN2_HIGH, _LN2_LOW):
        rest = multiply_and_add(builder, n, real(-part), rest)
    coefficients = [1 / math.factorial(power) for power in range(1, _FORMATS[real].exp_terms + 1)]
    return builder.fptosi(n, I32), builder.fmul(rest, _series(builder, rest, coefficients))


def _exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    real, form = x.type, _FORMATS[x.type]
    limit = real((form.bias + form.fraction_bits + 2) * 0.7)
    is_moderate = builder.fcmp_ordered("<", call_llvm(builder, "fabs", x), limit)
    n, q = _reduced(builder, builder.select(is_moderate, x, real(0)))
    # Two factors reach the results that are subnormal or overflow.
    half = builder.ashr(n, I32(1))
    first = _power_of_two(builder, half, real)
    result = builder.fmul(
        multiply_and_add(builder, q, first, first), _power_of_two(builder, builder.sub(n, half), real)
    )
    extreme = builder.select(builder.fcmp_ordered("<", x, real(0)), real(0), builder.fmul(x, real(math.inf)))
    return builder.select(is_moderate, result, extreme)


def _tanh(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    real, size = x.type, call_llvm(builder, "fabs", x)
    flat = real(_FORMATS[real].fraction_bits * 0.45)  # from here on, the result rounds to 1
    n, q = _reduced(builder, builder.fmul(builder.select(builder.fcmp_ordered("<", size, flat), size, flat), real(2)))
    power = _power_of_two(builder, n, real)
    grown = multiply_and_add(builder, power, q, builder.fsub(power, real(1)))
    result = call_llvm(builder, "copysign", builder.fdiv(grown, builder.fadd(grown, real(2))), x)
    return builder.select(builder.fcmp_unordered("uno", x, x), x, result)


def _log(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    real, form = x.type, _FORMATS[x.type]
    whole, shift = form.whole, form.whole(form.fraction_bits)
    is_subnormal = builder.fcmp_ordered("<", x, real(2.0 ** (1 - form.bias)))
    bits = builder.bitcast(builder.select(is_subnormal, builder.fmul(x, real(2.0**form.fraction_bits)), x), whole)
    # x is 2^exponent * m, with m between the square roots of a half and of two.
    exponent = builder.ashr(builder.sub(bits, builder.bitcast(real(0.5**0.5), whole)), shift)
    m = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), real)
    n = builder.sitofp(builder.trunc(builder.sub(exponent, builder.select(is_subnormal, shift, whole(0))), I32), real)
    s = builder.fdiv(builder.fsub(m, real(1)), builder.fadd(m, real(1)))
    near_one = builder.fmul(s, _series(builder, builder.fmul(s, s), [2 / (2 * k + 1) for k in range(form.log_terms)]))
    result = multiply_and_add(builder, n, real(math.log(2)), near_one)
    result = builder.select(builder.fcmp_ordered("<", x, real(math.inf)), result, x)
    result = builder.select(builder.fcmp_ordered("==", x, real(0)), real(-math.inf), result)
    return builder.select(builder.fcmp_ordered("<", x, real(0)), real(math.nan), result)


ELEMENTARY: dict[str, Emit] = {"exp": _exp, "log": _log, "tanh": _tanh}
