"""What each operation means, in NumPy. Floats are computed as float64 and then rounded."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tcjit.lang import philox
from tcjit.lang.dtypes import FLOAT8, Array, DType
from tcjit.lang.program import COMPARISONS, Reducer

UFUNCS: dict[Reducer, np.ufunc] = {
    Reducer.SUM: np.add,
    Reducer.PRODUCT: np.multiply,
    Reducer.MIN: np.minimum,
    Reducer.MAX: np.maximum,
}


def apply(op: str, operands: Sequence[Array], dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        if op == "cast":
            return cast(operands[0], dtype)
        if op == "bitcast":
            return np.asarray(operands[0]).view(dtype.numpy)
        if op == "div" and not dtype.is_float:
            return np.asarray(np.floor_divide(*operands))
        if dtype.is_float and op not in ("select", "nextafter", "random"):
            operands = [operand.astype(np.float64) for operand in operands]
        return np.asarray(_OPERATIONS[op](*operands)).astype(dtype.numpy, copy=False)


def cast(values: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        if dtype is DType.BOOL:
            return np.asarray(values != 0)
        if dtype.is_narrow:
            values = values.astype(np.float32)
        if dtype in FLOAT8:
            values = np.asarray(np.clip(values, -FLOAT8[dtype].largest, FLOAT8[dtype].largest))
        if dtype.is_float or values.dtype.kind in "biu":
            return values.astype(dtype.numpy, copy=False)
        lowest, highest = dtype.limits
        wide = np.trunc(values.astype(np.float64))
        inside = np.where((wide >= lowest) & (wide < float(highest + 1)), wide, 0).astype(dtype.numpy)
        bounds = np.array([lowest, highest], dtype.numpy)
        return np.where(wide < lowest, bounds[0], np.where(wide >= float(highest + 1), bounds[1], inside))


def _special(name: str) -> Callable[[Array], Any]:
    def function(x: Array) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(x)

    return function


def _dying_out(name: str) -> Callable[[Array], Any]:
    """SciPy gives NaN at infinity. The Y functions have no value below zero."""
    return lambda x: np.where((np.abs(x) if name[0] == "j" else x) == np.inf, 0, _special(name)(x))


def _round(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _remainder(x: Array, y: Array) -> Any:
    size = np.abs(y)
    left = np.fmod(np.abs(x), 2 * size)
    nearest = np.where(2 * left <= size, left, np.where(2 * (left - size) < size, left - size, left - 2 * size))
    return np.copysign(1, x) * nearest


def _sinpi(x: Array) -> Any:
    whole = np.rint(x)
    return np.sin(np.pi * (x - whole)) * (1 - 2 * np.mod(whole, 2))


def _shift(ufunc: np.ufunc) -> Callable[[Array, Array], Any]:
    """NumPy shifts all out at the width, and beyond it."""
    return lambda x, count: ufunc(x, np.minimum(count.astype(np.uint64), 64).astype(x.dtype))


def _norm(*parts: Array) -> Any:
    return reduce(np.hypot, parts)


def _reciprocal(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: 1 / function(*operands)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in """abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 fabs
        floor fmax fmin fmod hypot log log10 log1p log2 mod nextafter pow rint sin sinh sqrt tan tanh trunc""".split()
    },
    **{name: _special(name) for name in "erf erfc erfcinv erfcx erfinv exp10".split()},
    **{name: _dying_out(name) for name in "j0 j1 y0 y1".split()},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", *COMPARISONS)},
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "select": np.where,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "shift_left": _shift(np.left_shift),
    "shift_right": _shift(np.right_shift),
    "random": philox.uniform,
    "cospi": lambda x: _sinpi(0.5 - np.abs(np.fmod(x, 2))),
    "cyl_bessel_i0": lambda x: np.where(np.isinf(x), np.inf, _special("i0")(x)),
    "cyl_bessel_i1": lambda x: np.where(np.isinf(x), x, _special("i1")(x)),
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "fdivide": np.divide,
    "fma": lambda x, y, z: x * y + z,
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, _special("gammaln")(x)),
    "logb": lambda x: np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log2(np.abs(x))),
    "norm3d": _norm,
    "norm4d": _norm,
    "normcdf": _special("ndtr"),
    "normcdfinv": _special("ndtri"),
    "rcbrt": _reciprocal(np.cbrt),
    "relu": lambda x: np.maximum(x, 0),
    "remainder": _remainder,
    "rhypot": _reciprocal(_norm),
    "rnorm3d": _reciprocal(_norm),
    "rnorm4d": _reciprocal(_norm),
    "round": _round,
    "rsqrt": _reciprocal(np.sqrt),
    "sigmoid": _special("expit"),
    "sinpi": _sinpi,
    "tgamma": _special("gamma"),
}
