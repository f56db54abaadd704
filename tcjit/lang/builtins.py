"""The built-in functions."""

_UNARY = """acos acosh asin asinh atan atanh cbrt ceil cos cosh cospi cyl_bessel_i0 cyl_bessel_i1 erf erfc erfcinv
    erfcx erfinv exp exp10 exp2 expm1 fabs floor j0 j1 lgamma log log10 log1p log2 logb normcdf normcdfinv rcbrt round
    rsqrt sin sinh sinpi sqrt tan tanh tgamma trunc y0 y1 abs relu sigmoid"""
_BINARY = "atan2 copysign fdim fdivide fmax fmin fmod hypot nextafter pow remainder rhypot min max"

ARITY = {
    name: arity
    for arity, names in enumerate((_UNARY, _BINARY, "fma norm3d rnorm3d", "norm4d rnorm4d"), start=1)
    for name in names.split()
}

KEEP_INTEGERS = frozenset({"abs", "min", "max"})

# A program may use these for its own tensors, sizes and indices.
REDEFINABLE = frozenset({"j0", "j1", "y0", "y1", "abs", "relu", "sigmoid"})
