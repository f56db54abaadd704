"""Derived programs, on the reference evaluator."""

import pickle
import re
from random import Random

import numpy as np
import pytest

import tcjit as tc
from tcjit.lang.builtins import ARITY
from tests.harness.cases import define_quietly
from tests.harness.differences import assert_matches_differences, differentiable_case
from tests.harness.processes import run_python

rng = np.random.default_rng(0)


def values(*shape):
    return rng.uniform(-1, 1, shape)


def ids(*shape, below):
    return rng.integers(0, below, shape).astype(np.int32)


def kernel_of(text):
    """`d(` is short for `double(` in the header."""
    header, arrow, rest = text.partition("{")
    return define_quietly("def f" + re.sub(r"\bd\(", "double(", header) + arrow + rest)


CONVOLUTION = "(d(N, C, L) x, d(F, C, K) w) -> y {{ y(n, f, i) +=! {} * w(f, c, k) {} }}"
GATHERS = {
    **{
        f"convolution at {read}": (CONVOLUTION.format(read, where), [values(2, 3, 11), values(2, 3, 3)])
        for read, where in [
            ("x(n, c, i + k)", ""),
            ("x(n, c, i - k)", ""),
            ("x(n, c, 2 * i + k)", ""),
            ("x(n, c, 4 * i + k)", ""),
            ("x(n, c, K * i + k)", "where i in 0:L / K, k in 0:K"),
            ("x(n, c, i + 3 * k)", ""),
            ("x(n, c, 2 * i + 3 * k)", ""),
            ("x(n, c, L - 1 - 2 * i - k)", ""),
            ("x(n, c, 8 - 3 * i + k)", "where k in 1:3"),
            ("pad(x(n, c, i + k - 1), 0)", "where i in 0:L"),
            ("pad(x(n, c, 2 * i + k - 2), 1.5)", "where i in 0:L"),
            ("(i + k > 0 ? x(n, c, i + k - 1) : 0)", "where i in 0:L - 1, k in 0:K"),
            ("x(n, c, (i + k) / 2)", ""),
        ]
    },
    **{
        f"stride {stride}": (
            "(d(L) x, d(K) w, int s, int first) -> y { y(i) +=! x(first + s * i + k) * w(k) }",
            [values(12), values(3), stride, 0 if stride > 0 else 9],
        )
        for stride in (1, 2, -2, 5)
    },
    "max pool": ("(d(H, W) x) -> y { y(i, j) max=! x(2 * i + p, 2 * j + q) where p in 0:2, q in 0:3 }", [values(7, 8)]),
    "pool of a product": (
        "(d(H, K) a, d(K, W) b) -> y { t(i, j) +=! a(i, k) * b(k, j)"
        "  y(i, j) min=! t(2 * i + p, 2 * j + q - 1) where p in 0:2, q in 1:4 }",
        [values(5, 3), values(3, 7)],
    ),
    "trace": ("(d(N, N) x) -> y { y +=! exp(x(i, i)) }", [values(4, 4)]),
    "labels": ("(d(N, C) x, int32(N) t) -> y { y +=! exp(x(n, t(n))) }", [values(5, 3), ids(5, below=3)]),
    "fewer labels": ("(d(N, C) x, int32(M) t) -> y { y(n) = x(n, t(n)) }", [values(5, 3), ids(3, below=3)]),
    "a guard on two indices": (
        "(d(N) x, d(K) w) -> y { y(i) +=! k > i ? x(i + k) * w(k - 1) : 0 where i in 0:N - K, k in 0:K }",
        [values(7), values(3)],
    ),
    "concatenation": (
        "(d(N) a, d(M) b) -> y { y(i) = pad(a(i), b(i - N)) where i in 0:N + M }",
        [values(3), values(4)],
    ),
    "differences": ("(d(N) x) -> y { y(i) = x(i + 1) * x(i - 1) }", [values(6)]),
    "unequal lengths": ("(d(N) a, d(M) b) -> y { y(i) = a(i) * b(i) }", [values(3), values(5)]),
    "rewrites": (
        "(d(N) x, double a) -> (y, z) { y(i) = a * x(i)  z(i) = sin(y(i))  y(i) *= z(i) where i in 1:3"
        "  y(i) max= x(k) * z(i)  z(i) +=! y(i) * y(i) where i in 0:2 }",
        [values(5), values()],
    ),
    "one tensor as two results": ("(d(N) x) -> (y, z) { y(i) = exp(x(i))  z(i) = exp(x(i)) }", [values(3)]),
    "a term that is only broadcast": (
        "(d(N) x, d(M) w) -> y { y(i) +=! x(i) + k * w(i) where k in 0:4 }",
        [values(3)] * 2,
    ),
    "products with zeros": ("(d(N, K) x) -> y { y(n) *=! x(n, k) }", [np.triu(values(4, 5))]),
    "names of built-ins": (
        "(d(N) y1, d(inf) pad, d(N) dy) -> y { half(i) = y0(2 + y1(i)) * pad(i + 1)  y(dy1) = half(dy1) * dy(dy1) }",
        [values(4), values(5), values(4)],
    ),
    "softmax": (
        "(d(N, K) x, double t) -> y { m(n) max=! x(n, k)  e(n, k) = exp((x(n, k) - m(n)) / t)  s(n) +=! e(n, k)"
        "  y(n, k) = e(n, k) / s(n) }",
        [values(3, 4), np.array(0.7)],
    ),
    "a maximum that counts": (
        "(d(N, K) x) -> y { m(n) max=! x(n, k)  s(n) +=! exp(x(n, k) - m(n))  y(n) = log(s(n)) - m(n) }",
        [values(3, 4)],
    ),
    "a maximum over other axes": (
        "(d(N, N) x) -> y { m(n) max=! x(n, k)  s(n) +=! exp(x(n, k) - m(k))  y(n, k) = exp(x(n, k) - m(n)) / s(n) }",
        [values(3, 3)],
    ),
    "norm": (
        "(d(N, C, L) x, d(C) g) -> y { s(n) +=! x(n, c, l)  m(n) = s(n) / (C * L)  v(n) +=! pow(x(n, c, l) - m(n), 2)"
        "  y(n, c, l) = (x(n, c, l) - m(n)) * rsqrt(v(n)) * g(c) }",
        [values(2, 3, 4), values(3)],
    ),
}
SCATTER = "(d(N, D) x, int32(N) t, d(M, D) start) -> y {{ y(m, d) = start(m, d)  y(t(n), d) {} }}"
SCATTERS = {
    "embedding": (
        "(d(V, D) e, int32(N, L) t) -> y { y(n, d) +=! sin(e(t(n, l), d)) }",
        [values(4, 3), ids(5, 2, below=4)],
    ),
    "guarded ids": (
        "(d(V) e, int32(N) t) -> y { y(n) = (t(n) < V ? e(t(n)) : 1) * pad(e(t(n) - 2), 0.5) }",
        [values(3), np.arange(7, dtype=np.int32)],
    ),
    "wrapping": ("(d(N) x) -> y { y(i) = x((i + 2) % N) * x(0) where i in 0:2 * N }", [values(4)]),
    **{
        f"scatter {update}": (SCATTER.format(update), [values(9, 2), ids(9, below=3), values(4, 2)])
        for update in ("+= sin(x(n, d))", "*= x(n, d)", "*=! x(n, d)", "max= x(n, d)", "min=! x(n, d) * x(n, 0) + 1")
    },
}


@pytest.mark.filterwarnings("ignore:.*does not start at 0", "ignore:.*the shorter wins")
@pytest.mark.parametrize("name", GATHERS | SCATTERS)
def test_two_derivatives_match_finite_differences(name):
    text, inputs = (GATHERS | SCATTERS)[name]
    gradient = assert_matches_differences(kernel_of(text), inputs, order=2)
    if name in GATHERS:
        assert not any(statement.scatter for statement in gradient.__tcjit__.parsed.declared.statements)


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_match_finite_differences(seed):
    case = differentiable_case(Random(seed), in_double=True)
    assert_matches_differences(case.kernel, case.inputs, order=1 + seed % 2)


def random_subscripts(random):
    """Reads of every form, over ranges that do not fill the tensors."""

    def subscript():
        i, j = random.choices("ijk", k=2)
        a, b = random.choices(["1", "1", "2", "3", "-1", "-2"], k=2)
        forms = [
            i,
            i,
            i,
            f"{a} * {i} + 2",
            f"{a} * {i} + {b} * {j} + 1",
            f"({i} + {j}) / 2",
            f"t({i})",
            f"{i} % 2",
            "1",
        ]
        return random.choice(forms)

    def read():
        tensor, first, second = random.choice("xw"), subscript(), subscript()
        inside = " && ".join(f"{each} >= 0 && {each} < {size}" for each, size in ((first, "N"), (second, "M")))
        forms = ["pad({0}, 0)", "pad({0}, 0)", "pad({0}, 0.5)", "({1} ? {0} : 0)"]
        forms += ["{0}"] * 6 * ("*" not in first + second)
        return random.choice(forms).format(f"{tensor}({first}, {second})", inside)

    ranges = ", ".join(f"{each} in {random.choice(['0:T', '0:T', '1:T', '0:2'])}" for each in "ijk")
    value = random.choice(["{} * {}", "{} * {}", "sin({}) * {}", "{} + {}"]).format(read(), read())
    left = ", ".join(random.sample("ijk", random.randint(0, 3)))
    text = f"(d(N, M) x, d(N, M) w, int32(T) t) -> y {{ y({left}) +=! {value} where {ranges} }}"
    return kernel_of(text), [values(6, 5), values(6, 5), ids(4, below=5)]


@pytest.mark.filterwarnings("ignore:.*does not start at 0")
@pytest.mark.parametrize("seed", range(40))
def test_random_subscripts_match_finite_differences(seed):
    assert_matches_differences(*random_subscripts(Random(seed)), order=1 + seed % 2)


@pytest.mark.parametrize("name", ["softmax", "norm", "embedding", "scatter max= x(n, d)", "products with zeros"])
def test_an_empty_batch(name):
    text, inputs = (GATHERS | SCATTERS)[name]
    kernel = kernel_of(text)
    tensors = kernel.__tcjit__.parsed.declared.tensors.values()
    emptied = [x[:0] if "(N" in str(tensor) else x for x, tensor in zip(inputs, tensors, strict=False)]
    assert_matches_differences(kernel, emptied)


@pytest.mark.parametrize("name", [*ARITY, "%"])
def test_every_builtin(name):
    names = "abce"[: ARITY.get(name, 2)]
    reads = [f"{each}(i)" for each in names]
    value = " % ".join(reads) if name == "%" else f"{name}({', '.join(reads)})"
    kernel = kernel_of(f"({', '.join(f'd(N) {each}' for each in names)}) -> y {{ y(i) = {value} }}")
    inputs = [np.random.default_rng(at).uniform(-3, 3, 60) for at in range(len(names))]
    is_defined = np.abs(kernel.reference(*inputs)) < 50
    assert is_defined.sum() > 5
    assert_matches_differences(kernel, [each[is_defined] for each in inputs], order=2)


def gradients(text, *inputs):
    kernel, inputs = kernel_of(text), [np.array(each, float) for each in inputs]
    return np.array(kernel.grad().reference(*inputs, np.ones_like(kernel.reference(*inputs)))).tolist()


def test_ties_share_the_gradient_equally():
    assert gradients("(d(N) x) -> y { y max=! x(i) }", [4, 1, 4, 4, 4]) == [0.25, 0, 0.25, 0.25, 0.25]
    assert gradients("(d(N) x) -> y { y min=! x(i) / 4 + 1 }", [1, 2, 1, 1, 1]) == [1 / 16, 0, 1 / 16, 1 / 16, 1 / 16]
    assert gradients("(d(N) x) -> (d(2) y) { y(i / 2) max=! x(i) }", [1, 1, 2, 3]) == [0.5, 0.5, 0, 1]
    assert gradients("(d(N) a, d(N) b) -> y { y(i) = max(a(i), b(i)) }", [1, 2], [1, 0]) == [[0.5, 1], [0.5, 0]]


@pytest.mark.parametrize(
    "body",
    [
        "y(i) = x(i) > 0 ? 4 * sqrt(x(i)) : 0",
        "r(i) = sqrt(x(i))  t(i) = 4 * r(i)  y(i) = x(i) > 0 ? t(i) : 0",
        "r(i) = sqrt(x(i))  y(i, k) = x(i) <= 0 ? 0 : r(i) where k in 0:4",
    ],
)
def test_the_arm_that_is_not_chosen_gives_exactly_zero(body):
    assert gradients(f"(d(N) x) -> y {{ {body} }}", [-1, 0, 4]) == [0, 0, 1]


@pytest.mark.parametrize(
    "body",
    [
        "y(n, k) = exp(x(n, k) - m(n)) / s(n)",
        "y(n) = m(n) + log(s(n))",
        "y(n, k) = x(n, k) - m(n) - log(s(n))",
        "e(n, k) = k <= n ? exp(2 * (x(n, k) - m(n))) : 0  t(n) +=! e(n, k)  y(n, k) = e(n, k) / t(n)",
    ],
)
def test_a_maximum_that_only_keeps_exponentials_in_range_gets_no_gradient(body):
    kernel = kernel_of(f"(d(N, K) x) -> y {{ m(n) max=! x(n, k)  s(n) +=! exp(x(n, k) - m(n))  {body} }}")
    assert "==" not in str(assert_matches_differences(kernel, [values(3, 4)], order=2))


def test_the_text_is_readable_and_the_same_in_every_process():
    text = "def mm(float(M, K) A, float(K, N) B) -> C { C(m, n) +=! A(m, k) * B(k, n) }"
    assert str(tc.define(text).grad("B")).splitlines() == [
        "def mm_grad(float(M, K) A, float(K, N) B, float(M, N) dC) -> (float(K, N) dB) {",
        "    dB(k, n) +=! dC(m, n) * A(m, k)",
        "}",
    ]
    twice = kernel_of(GATHERS["pool of a product"][0]).grad().grad()
    script = f"import tcjit; print(tcjit.define({str(kernel_of(GATHERS['pool of a product'][0]))!r}).grad().grad())"
    assert run_python("-c", script, PYTHONHASHSEED="1").strip() == str(twice)


def test_what_cannot_be_differentiated_is_named():
    kernel = kernel_of(SCATTERS["embedding"][0])
    for wrt, message in [
        (["t"], "'t' is int32"),
        (["E"], "did you mean 'e'"),
        ("ee", "twice"),
        ([values(2)], "ndarray"),
    ]:
        with pytest.raises(tc.ArgumentError, match=message):
            kernel.grad(*wrt)
    with pytest.raises(tc.ArgumentError, match=r"no floating-point result.*'best' is int64"):
        kernel_of("(d(N) x) -> best { best argmax=! x(i) }").grad()
    with pytest.raises(tc.ArgumentError, match=r"no floating-point input.*'t' is int32"):
        kernel_of("(int32(N) t) -> y { y(i) = 0.5 * t(i) }").grad()


def test_a_gradient_must_have_its_results_shape():
    gradient = kernel_of(GATHERS["max pool"][0]).grad()
    with pytest.raises(tc.ShapeError, match=r"'dy' must have the shape of 'y', \(3, 3\)"):
        gradient.reference(values(7, 8), values(4, 3))


def test_an_integer_result_may_be_given_a_gradient_or_not():
    gradient, x = kernel_of("(d(N) x) -> (at, top) { at argmax=! x(i)  top = x(at) }").grad(), np.array([1.0, 3, 2])
    assert gradient.reference(x, 2.0).tolist() == gradient.reference(x, None, 2.0).tolist() == [0, 2, 0]


@tc.define
def scaled(X, W, scale=2.0):
    """Y(n) +=! scale * X(n, k) * W(k)"""


def test_the_short_form_is_derived_for_the_types_of_each_call():
    gradient = pickle.loads(pickle.dumps(scaled.grad("W")))
    assert "float(N, K) X, float(K) W" in str(gradient)
    for dtype in (np.float16, np.float64):
        x, w, seed = (np.ones(shape, dtype) for shape in [(3, 2), 2, 3])
        found = gradient.reference(x, w, dY=seed)
        assert (found.dtype, found.tolist()) == (dtype, [6, 6])
    assert "double(N, K) X" in str(gradient)
    assert gradient.grad("X").reference(x, w, 3.0, seed, w).tolist() == [[3, 3]] * 3
    with pytest.raises(tc.ShapeError):
        gradient.reference(x, seed, 1.0, seed)
