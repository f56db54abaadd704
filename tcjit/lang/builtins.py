"""The built-in functions."""

import math

from tcjit.lang.dtypes import BY_NAME

_UNARY = """acos acosh asin asinh atan atanh cbrt ceil cos cosh cospi cyl_bessel_i0 cyl_bessel_i1 erf erfc erfcinv
    erfcx erfinv exp exp10 exp2 expm1 fabs floor j0 j1 lgamma log log10 log1p log2 logb normcdf normcdfinv rcbrt round
    rsqrt sin sinh sinpi sqrt tan tanh tgamma trunc y0 y1 abs relu sigmoid rint"""
_BINARY = "atan2 copysign fdim fdivide fmax fmin fmod hypot nextafter pow remainder rhypot min max"

ARITY = {
    name: arity
    for arity, names in enumerate((_UNARY, _BINARY, "fma norm3d rnorm3d", "norm4d rnorm4d"), start=1)
    for name in names.split()
}

KEEP_INTEGERS = frozenset({"abs", "min", "max"})

# Those that stand for an expression in others, with their parameters.
EXPANSIONS = {
    "silu": ("x", "x * sigmoid(x)"),
    "gelu": ("x", "0.5 * x * (1.0 + erf(x * 0.7071067811865476))"),
    "softplus": ("x", "x > 40.0 ? x : log1p(exp(x))"),
    "isnan": ("x", "x != x"),
    "isinf": ("x", "fabs(x) == inf"),
    "clamp": ("x lo hi", "min(max(x, lo), hi)"),
}
# A float at either end keeps all of its gradient, which a tie in min or max would halve.
FLOAT_CLAMP = "x >= lo && x <= hi ? x : min(max(x, lo), hi)"

SPECIAL_FORMS = frozenset("pad bitcast random complex real imag conj".split())  # each has a rule of its own

CONSTANTS = {"inf": math.inf, "pi": math.pi}

# A program may use these for its own tensors, sizes and indices, as it may all that are not in ARITY.
REDEFINABLE = frozenset({"j0", "j1", "y0", "y1", "abs", "relu", "sigmoid", "rint"})


def is_built_in(name: str) -> bool:
    """Whether a call of it means something in a program that does not define it."""
    return name in ARITY or name in EXPANSIONS or name in SPECIAL_FORMS or name in BY_NAME
