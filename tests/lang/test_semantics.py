"""Values worked out by hand or with plain NumPy, which both the reference and the kernels must give."""

import math

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import tcjit as tc
from tcjit.lang.builtins import ARITY
from tcjit.lang.dtypes import BY_NAME, promote
from tests.harness.cases import assert_matches_reference, define_quietly

inf, nan = math.inf, math.nan


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)


def run(source, *inputs, device):
    """The kernel's results, after checking that the reference gives exactly the same."""
    kernel = define_quietly(source)
    results = kernel(*inputs, device=device)
    np.testing.assert_equal(results, kernel.reference(*inputs))
    return results


@pytest.mark.parametrize(
    ("a", "b", "promoted"),
    [
        ("int64", "float", "float32"),
        ("uint32", "int32", "int32"),
        ("uint64", "int8", "int64"),
        ("uint8", "uint16", "uint16"),
        ("bool", "int8", "int8"),
        ("bool", "uint8", "uint8"),
        ("half", "int64", "float16"),
        ("half", "bfloat16", "float32"),
        ("half", "double", "float64"),
    ],
)
def test_promotion(a, b, promoted):
    assert promote(BY_NAME[a], BY_NAME[b]).label == promote(BY_NAME[b], BY_NAME[a]).label == promoted


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        ("u + 1", "int32"),
        ("u + u", "uint8"),
        ("f * 2.5e-3 + 1", "float32"),
        ("d * 0.1", "float64"),
        ("h * (1.0 / 3) + 2", "float16"),
        ("exp(h) * N", "float16"),
        ("max(h, -inf)", "float16"),
        ("h * (1.0 / N)", "float32"),
        ("h + f", "float32"),
        ("pow(2, 3)", "float32"),
        ("fmax(u, 0)", "float32"),
        ("min(u, u)", "uint8"),
        ("abs(N)", "int32"),
        ("u > 0 ? 0 : f", "float32"),
        ("u < f", "bool"),
        ("4E-2", "float32"),
        ("byte(f)", "uint8"),
    ],
)
def test_expression_types(expression, dtype):
    source = f"def f(uint8 u, float f, double d, half h, float(N) x) -> y {{ y = {expression} }}"
    assert tc.define(source).__tcjit__.parsed.declared.tensors["y"].dtype.label == dtype


def test_tokens_and_precedence(device):
    source = """def f(float(N) input, float info) -> (a, b, c, d, e, lambda) {  # a comment
        a = 010 + 7. + .25 + 25e-2   b = 2 - 3 - 4 * 5 / 2 % 7
        c = 1 < 2 == 1  d = 1 > 2 ? 1 : 2 > 3 ? 2 : 3
        e = !(1 > 2) || 1 > 2 && 1 > 2
        lambda(j0)
            = -input(j0) * input.0 + info <=> anything(input)
    }"""
    results = run(source, f32(1, 2), 0.5, device=device)
    assert [each.tolist() for each in results] == [17.5, -4, True, 3, True, [-1.5, -3.5]]


def test_names_that_mean_something_in_generated_code(device):
    source = """def range(float(N) cuda, float(N) float32_, float select, float(N) __debug__) -> (KERNEL, unroll) {
        KERNEL(block) = cuda(block) + float32_(block) * select + __debug__(block)
        unroll +=! KERNEL(thread)
    }"""
    total, unroll = run(source, f32(1, 2), f32(3, 4), 2.0, f32(1, 1), device=device)
    assert (total.tolist(), unroll) == ([8, 11], 19)


def test_a_programs_own_name_wins_over_the_added_words(device):
    source = "def f(float(N) abs, float inf, float(N) half) -> (relu) { relu(int) = abs(int) + inf + half(int) }"
    assert run(source, f32(-1, 2), 10.0, f32(1, 1), device=device).tolist() == [10, 13]


def test_integer_division_rounds_down_and_never_traps(device):
    a, b = i32(7, -7, 7, -7, 5, -(2**31)), i32(2, 2, -2, -2, 0, -1)
    quotient, rest = run(
        "def f(int32(N) a, int32(N) b) -> (q, r) { q(i) = a(i) / b(i)  r(i) = a(i) % b(i) }", a, b, device=device
    )
    assert quotient.tolist() == [3, -4, -4, 3, 0, -(2**31)]
    assert rest.tolist() == [1, 1, -1, -1, 0, 0]


def test_float_modulo_follows_python(device):
    a, b = f32(5.5, -5.5, 5.5, -6), f32(2, 2, -2, 2)
    assert run("def f(float(N) a, float(N) b) -> r { r(i) = a(i) % b(i) }", a, b, device=device).tolist() == [
        1.5,
        0.5,
        -0.5,
        0,
    ]


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"])
def test_integer_arithmetic_wraps_in_its_type(dtype, device):
    limits = np.iinfo(dtype)
    x = np.array([limits.max, limits.min, 3, limits.max - 1], dtype)
    source = f"def f({dtype}(N) x) -> (y, s, m) {{ y(i) = x(i) * x(i) + x(i) - -x(i)  s +=! x(i)  m min=! x(i) }}"
    y, total, least = run(source, x, device=device)
    np.testing.assert_array_equal(y, x * x + x + x)
    assert (total, least) == (x.sum(dtype=dtype), limits.min)


def test_arithmetic_on_sizes_and_indices_is_exact(device):
    source = "def f(float(N) x) -> (a, b, c) { a = double(N * N * N)  b(i) = i * N / N + x(i)  c = N * N > 5 }"
    cube, same, large = run(source, np.zeros(100_000, np.float32), device=device)
    assert (cube, same[-1], large) == (1e15, 99_999, True)


def test_casts(device):
    source = """def f(float(N) x) -> (a, b, c, d, e) {
        a(i) = int32(x(i))  b(i) = uint8(x(i))  c(i) = bool(x(i))  d(i) = int8(int32(x(i)))  e(i) = uint64(x(i)) }"""
    a, b, c, d, e = run(source, f32(-1.9, 300.7, nan, inf, -1e20, 0), device=device)
    assert a.tolist() == [-1, 300, 0, 2**31 - 1, -(2**31), 0]
    assert b.tolist() == [0, 255, 0, 255, 0, 0]
    assert c.tolist() == [True] * 5 + [False]
    assert d.tolist() == [-1, 44, 0, -1, 0, 0]
    assert e.tolist() == [0, 300, 0, 2**64 - 1, 0, 0]


def test_literals_keep_their_digits_beside_double_data(device):
    source = "def f(double(N) x) -> (a, b) { a(i) = x(i) * 0.1  b(i) = x(i) * (x(i) > 0 ? 1.0 / 3 : 0) }"
    assert [each.item() for each in run(source, np.ones(1), device=device)] == [0.1, 1 / 3]


def test_literals_are_32_bits_everywhere_else(device):
    source = "def f() -> (a, b, c) { a = int32(0.29 * 100)  b = int32(16777217.0)  c = nextafter(1.0, 2.0) }"
    assert run(source, device=device) == (29, 16777216, 1 + 2**-23)


def test_a_choice_made_by_data_wraps_like_data(device):
    assert (
        run("def f(float(N) x) -> y { y(i) = (x(i) > 0 ? 2000000000 : 0) * 2 / 2 }", f32(1), device=device)
        == -147483648
    )


def test_nan_wins_in_min_and_max_but_not_in_fmax(device):
    source = """def f(float(N) x) -> (a, b, c, d, e) {
        a max=! x(i)  b min=! x(i)  c(i) = max(0, x(i))  d(i) = relu(x(i))  e(i) = fmax(x(i), 0) }"""
    np.testing.assert_equal(
        run(source, f32(1, nan, -2), device=device), (nan, nan, [1, nan, 0], [1, nan, 0], [1, 0, 0])
    )


def test_dividing_by_a_row_constant_keeps_infinities_where_they_belong(device):
    kernel = tc.define("def f(float(N, D) x, float(N) s) -> y { y(n, d) = x(n, d) / s(n) }")
    x, s = np.tile(f32(0, 1e-40, 1, 1e38, inf), (6, 1)), f32(0, 1e-40, 3, 3e38, inf, nan)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(kernel(x, s, device=device), x / s[:, None], rtol=1e-6, atol=1e-44)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_converts_both_ways(dtype, device):
    name, every = np.dtype(dtype).name, np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        between = np.concatenate(
            [wide, wide * f32(1 + 2**-11), wide * f32(1 + 2**-8), wide * f32(0.77), f32(65520, 1e9)]
        )
        source = f"def f({name}(N) h, float(M) x) -> (up, down) {{ up(i) = float(h(i))  down(i) = {name}(x(i)) }}"
        up, down = tc.define(source)(every, between, device=device)
        np.testing.assert_array_equal(up, wide)
        np.testing.assert_array_equal(down.astype(np.float32), between.astype(dtype).astype(np.float32))


def test_16_bit_sums_are_carried_out_in_float(device):
    assert run("def f(half(N) x) -> s { s +=! x(i) }", np.ones(5000, np.float16), device=device) == 5000


def test_declared_result_types(device):
    source = "def f(int8(N) x, float(N) v) -> (int64 s, half(N) h) { s +=! x(i)  h(i) = v(i) }"
    total, half = run(source, np.full(4, 100, np.int8), f32(1, 2, 3, 4), device=device)
    assert (total, total.dtype, half.dtype) == (400, np.int64, np.float16)


def test_reducers(device):
    source = """def f(int32(N, K) m, int32(N) b) -> (s, p, lo, hi, any, all) {
        s(i) +=! m(i, k) + b(i)  p(i) *=! m(i, k)  lo(i) min=! m(i, k)  hi(i) max=! m(i, k)
        any(i) max=! m(i, k) > 5  all(i) *=! m(i, k) > 1  p(i) *= b(i) }"""
    results = run(source, np.array([[1, 2, 3], [4, 5, 6]], np.int32), i32(10, 2), device=device)
    assert [each.tolist() for each in results] == [[36, 21], [60, 240], [1, 4], [3, 6], [False, True], [False, True]]


def test_later_writes(device):
    source = """def f(float(N) x) -> (y, a, b) {
        y(i) = x(i)  y(j) +=! x(k) where j in 1:3  y(i) += 1 where i in 2:N
        a(i) = x(i)  b(i) = a(N - 1 - i)  a(i) = b(i) + a(i) }"""
    y, a, b = run(source, f32(1, 2, 3, 4), device=device)
    assert (y.tolist(), a.tolist(), b.tolist()) == ([1, 10, 11, 5], [5, 5, 5, 5], [4, 3, 2, 1])


def test_a_result_that_starts_past_zero_is_stored_from_position_zero(device):
    source = "def f(float(N) x) -> (d, y) { d(p) = x(p + 1) - x(p - 1)  y = d(1) }"
    differences, first = run(source, f32(0, 1, 4, 9, 16), device=device)
    assert (differences.tolist(), first) == ([4, 8, 12], 4)


def test_a_first_write_without_the_bang_continues_from_out(device):
    kernel, m = define_quietly("def f(float(N, K) m) -> y { y(i) max= m(i, k) }"), -np.ones((2, 3), np.float32)
    assert kernel(m, device=device).tolist() == [-1, -1]
    assert kernel(m, out=f32(5, -7), device=device).tolist() == [5, -1]


def test_guards_keep_bad_reads_from_counting(device):
    source = """def f(float(N) x, int32(M) at) -> (a, b) {
        a(i) = at(i) >= 0 && at(i) < N ? x(at(i)) : -1
        b(i) = at(i) < 0 || at(i) >= N || x(at(i)) > 1 }"""
    a, b = run(source, f32(1, 2), i32(1, -1, 2**31 - 1, 0), device=device)
    assert (a.tolist(), b.tolist()) == ([2, -1, -1, 1], [True, True, True, False])


def test_no_inputs(device):
    assert (
        run("def f() -> (y) { y(i, j) = i == j where i in 0:2, j in 0:2 }", device=device).tolist()
        == np.eye(2).tolist()
    )


def test_macros_that_double_stay_small(device):
    macros = ", ".join(f"t{level + 1} = t{level} + t{level}" for level in range(40))
    assert run(f"def f(float(N) x) -> y {{ y(i) = t40 where t0 = x(i), {macros} }}", f32(1), device=device) == 2.0**40


def test_a_short_vector_select_that_avx_512_code_gets_wrong():
    source = (
        "def f(float(17) t) -> y { z(i) +=! float(int32(3 * (t(j) + t(j))) % 3) where i in 0:192  y(i) = fabs(z(i)) }"
    )
    pins = {"schedule": {"width": {"j": 1, "i": 16}, "lanes": "j"}}
    assert set(tc.define(source)(np.full(17, 1115.2219, np.float32), options=pins)) == {17}


KNOWN_VALUES = {
    "rint": 1,
    **{
        name: getattr(math, name)(0.75)
        for name in "acos asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2".split()
    },
    **{
        name: getattr(math, name)(0.75)
        for name in "expm1 fabs floor lgamma log log10 log1p log2 sin sinh sqrt tan tanh trunc".split()
    },
    **{name: getattr(scipy.special, name)(0.75) for name in "erfcinv erfcx erfinv j0 j1 y0 y1".split()},
    **{name: getattr(math, name)(0.75, -2) for name in "atan2 copysign fmod hypot nextafter pow remainder".split()},
    **dict(acosh=nan, cospi=-(0.5**0.5), sinpi=0.5**0.5, exp10=10**0.75, logb=-1, round=1, tgamma=math.gamma(0.75)),
    **dict(
        cyl_bessel_i0=1.1456467780440014, cyl_bessel_i1=0.4019924615809222, rcbrt=0.75 ** (-1 / 3), rsqrt=0.75**-0.5
    ),
    **dict(normcdf=0.7733726476231317, normcdfinv=0.6744897501960817, abs=0.75, relu=0.75, sigmoid=0.679178699175393),
    **dict(fdim=2.75, fdivide=-0.375, fmax=0.75, fmin=-2, max=0.75, min=-2, rhypot=4.5625**-0.5, fma=1.5),
    **dict(norm3d=13.5625**0.5, rnorm3d=13.5625**-0.5, norm4d=14.5625**0.5, rnorm4d=14.5625**-0.5),
}


def all_built_ins(dtype):
    calls = [f"r_{name}(i) = {name}({', '.join(f'{x}(i)' for x in 'abcd'[:arity])})" for name, arity in ARITY.items()]
    inputs = ", ".join(f"{dtype}(N) {x}" for x in "abcd")
    return tc.define(f"def f({inputs}) -> ({', '.join(f'r_{name}' for name in ARITY)}) {{ {' '.join(calls)} }}")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_built_in(dtype, device):
    a = np.array([0.75, 2.5, -2.5, 0.5, -0.3, 0, 1, 3.5, 17.25, -4, 1e-3, inf, -inf, nan], dtype)
    b = np.array([-2, 1, 1, 2, 0.3, 2, 0, 1, -3, 2, 5, 1, 2, 1], dtype)
    inputs = [a, b, np.full_like(a, 3), np.ones_like(a)]
    kernel = all_built_ins(dtype)
    results = dict(zip(ARITY, kernel(*inputs, device=device), strict=True))
    np.testing.assert_allclose([results[name][0] for name in ARITY], [KNOWN_VALUES[name] for name in ARITY], rtol=2e-6)
    assert results["round"][1:4].tolist() == [3, -3, 1]
    assert_matches_reference(kernel, inputs, list(results.values()))
