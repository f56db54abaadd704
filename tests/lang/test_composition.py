"""Functions that call functions, `...` and `any`."""

import pickle
import re

import ml_dtypes
import numpy as np
import pytest

import tcjit as tc
from tests.harness.cases import assert_matches_reference
from tests.harness.differences import assert_matches_differences

SOFTMAX = """
def softmax(any(..., D) x) -> (y) {
    top(...) max=! x(..., d)
    total(...) +=! exp(x(..., d) - top(...))
    y(..., d) = x.dtype(exp(x(..., d) - top(...)) / total(...))
}
"""
GATE = f"""
def swish(v) = v * sigmoid(v)
{SOFTMAX}
def gate(float(N, K) x, float(E, K) w) -> (p) {{
    s(n, e) +=! swish(x(n, k)) * w(e, k)
    p = softmax(s)
}}
"""
MOMENTS = """
def moments(any(..., D) x) -> (mean, variance) {
    mean(...) +=! x(..., d) / D
    variance(...) +=! (x(..., d) - mean(...)) * (x(..., d) - mean(...)) / D
}
"""
PRODUCT = "def product(any(..., M, K) a, any(..., K, N) b) -> (c) { c(..., m, n) +=! a(..., m, k) * b(..., k, n) }\n"
# A composed program, the same written out, and the shapes of the inputs.
PAIRS = {
    "gate": (
        GATE,
        """def gate(float(N, K) x, float(E, K) w) -> (p) {
            s(n, e) +=! x(n, k) * sigmoid(x(n, k)) * w(e, k)
            top(i0) max=! s(i0, d)
            total(i0) +=! exp(s(i0, d) - top(i0))
            p(i0, d) = exp(s(i0, d) - top(i0)) / total(i0)
        }""",
        [(512, 256), (64, 256)],
    ),
    "attention": (
        f"""{SOFTMAX}{PRODUCT}def f(half(B, T, D) q, half(B, T, D) k, half(B, T, D) v) -> (o) {{
            s(b, m, d) +=! q(b, m, e) * k(b, d, e)
            p = softmax(s)
            o = product(p, v)
        }}""",
        """def f(half(B, T, D) q, half(B, T, D) k, half(B, T, D) v) -> (o) {
            s(b, m, d) +=! q(b, m, e) * k(b, d, e)
            top(i0, i1) max=! s(i0, i1, d)
            total(i0, i1) +=! exp(s(i0, i1, d) - top(i0, i1))
            p(i0, i1, d) = s.dtype(exp(s(i0, i1, d) - top(i0, i1)) / total(i0, i1))
            o(i0, m, n) +=! p(i0, m, k_2) * v(i0, k_2, n)
        }""",
        [(8, 1024, 64)] * 3,
    ),
    "two results": (
        f"""{MOMENTS}def f(float(N, D) x) -> (y) {{
            (mean, variance) = moments(x)
            y(n, d) = (x(n, d) - mean(n)) * rsqrt(variance(n))
        }}""",
        """def f(float(N, D) x) -> (y) {
            mean(i0) +=! x(i0, d) / D
            variance(i0) +=! (x(i0, d) - mean(i0)) * (x(i0, d) - mean(i0)) / D
            y(n, d) = (x(n, d) - mean(n)) * rsqrt(variance(n))
        }""",
        [(4096, 768)],
    ),
}


def values(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.uniform(-1, 1, shape).astype(dtype) for shape in shapes]


def numpy_softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("name", PAIRS)
def test_a_composed_program_compiles_to_the_code_of_one_written_out(name, target):
    composed, written, shapes = PAIRS[name]
    sources = [re.sub("#.*", "", tc.define(text).source(*shapes, target=target)) for text in (composed, written)]
    assert sources[0] == sources[1]


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 1, 3, 5)])
@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_any_rank_and_dtype(shape, dtype):
    (x,) = values(shape, dtype=dtype)
    found = tc.define(SOFTMAX)(x)
    assert found.dtype == dtype
    np.testing.assert_allclose(found.astype(float), numpy_softmax(x.astype(float)), rtol=1e-2)


def test_calls_run_and_differentiate(device):
    kernel, (x, w) = tc.define(GATE.replace("float", "double")), values((4, 3), (5, 3))
    np.testing.assert_allclose(kernel(x, w, device=device), numpy_softmax(x / (1 + np.exp(-x)) @ w.T))
    assert_matches_differences(kernel, [x, w], order=2)
    assert_matches_differences(tc.define(SOFTMAX), values((2, 2, 3)))


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        # The callee's names are the caller's too.
        (
            "top(i, d) = x(i, d) * 2\n total = softmax(top)\n y = softmax(total)",
            lambda x: numpy_softmax(numpy_softmax(2 * x)),
        ),
        ("y(i, d) = x(i, d)\n y = softmax(y)", numpy_softmax),
        (
            "exp2x(i, d) = x(i, d)\n sigmoid(i) = x(i, 0)\n y(i) = swish(sigmoid(i))",
            lambda x: x[:, 0] / (1 + np.exp(-x[:, 0])),
        ),
        (
            "y(i, v) = swish(swish(x(i, v)) + v)",
            lambda x: (z := x / (1 + np.exp(-x)) + np.arange(3)) / (1 + np.exp(-z)),
        ),
        ("y(i, j) = x(i, j)\n for d in 0:2 { y = softmax(y) }", lambda x: numpy_softmax(numpy_softmax(x))),
        ("y = scaled(x, 2 * 3)", lambda x: 6 * x),
        ("t +=! x(i, j)\n y = scaled(x, t)", lambda x: x * x.sum()),
        ("y = doubled(x)", lambda x: 2 * x),
        ("a = doubled(x)\n y(i, j) = a(i, j) + x(i, j)", lambda x: 3 * x),
        ("y = twice(x)", lambda x: numpy_softmax(numpy_softmax(x))),
        ("y = shifted(x)", lambda x: np.pad(x, ((0, 0), (1, 0)))),
        ("y(...) +=! x(..., j) * x(..., j)", lambda x: (x * x).sum(1)),
        ("y(j, ...) = x(..., j)", lambda x: x.T),
        ("y +=! x(...)", lambda x: x.sum()),
    ],
)
def test_calls(text, wanted):
    helpers = f"""{SOFTMAX}
    def swish(v) = v * sigmoid(v)
    def scaled(any(...) x, double by) -> (y) {{ y(...) = x(...) * by }}
    def doubled(any(...) x) -> (x) {{ x(...) = x(...) * 2 }}
    def twice(any(...) x) -> (y) {{ p = softmax(x)  y = softmax(p) }}
    def shifted(double(N, D) x) -> (double(N, D + 1) y) {{ y(n, d + 1) = x(n, d) }}
    """
    (x,) = values((2, 3))
    kernel = tc.define(f"{helpers} def f(double(I, J) x) -> (y) {{ {text} }}", name="f")
    found = kernel(x)
    np.testing.assert_allclose(found, wanted(values((2, 3))[0]))
    assert_matches_reference(kernel, [x], [found])


def test_a_docstring_calls_the_kernels_that_it_sees():
    normalised = tc.define(SOFTMAX)

    @tc.define
    def times(a, b):
        """c(m, n) +=! a(m, k) * b(k, n)"""

    @tc.define
    def f(a, b):
        """
        s = times(a, b)
        p = normalised(s)
        """

    a, b = values((2, 3), (3, 4))
    for kernel in (f, pickle.loads(pickle.dumps(f))):
        np.testing.assert_allclose(kernel(a, b), numpy_softmax(a @ b))
    assert_matches_differences(f, [a, b])
    assert str(normalised).replace("softmax", "normalised") in str(f)
    with pytest.raises(tc.ShapeError):
        f(a, b[:2])


def test_a_callee_is_part_of_the_fingerprint():
    kernels = [
        tc.define(GATE),
        tc.define(GATE.replace("v * sigmoid", "2 * sigmoid")),
        tc.define(GATE.replace("v", "u")),
    ]
    first, changed, renamed = (each.__tcjit__.parsed.function.fingerprint for each in kernels)
    assert first == renamed != changed


def test_a_dynamic_size_of_a_generic_function():
    kernel = tc.define(SOFTMAX, dynamic="D")
    for x in values((2, 5), (2, 6), (7,)):
        np.testing.assert_allclose(kernel(x), numpy_softmax(x))


def test_a_run_is_the_same_throughout_a_signature():
    with pytest.raises(tc.ShapeError):
        tc.define(PRODUCT)(*values((2, 3, 4), (3, 4, 5)))
    with pytest.raises(tc.Error, match="expected rank 3"):
        tc.define(PRODUCT)(*values((2, 3, 4), (4, 5)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def g(v) = g(v)\n def f(float(N) x) -> (y) { y(i) = g(x(i)) }", "'g' calls itself"),
        ("def g(float(N) x) -> (y) { y = f(x) }\n def f(float(N) x) -> (y) { y = g(x) }", "calls itself, through"),
        ("def f(any(...) x) -> (y) { y = f(x) }", "'f' calls itself"),
        ("def g(v) = v * k\n def f(float(N) x) -> (y) { y(k) = g(x(k)) }", "undefined variable 'k' in 'g'"),
        ("def g(v) = v\n def f(float(N) x) -> (y) { y(i) = g(x(i), 2) }", "takes 1 argument, but has 2"),
        (SOFTMAX + "def f(float(N) x) -> (y) { y(i) = softmax(x(i)) }", "a statement of its own"),
        (MOMENTS + "def f(float(N) x) -> (y) { y = moments(x) }", r"write '\(mean, variance\) = moments\(x\)'"),
        (
            PRODUCT + "def f(float(2, 3) x) -> (y) { y = product(x, x) }",
            "takes length 3 for 'b' in dimension 0, but this has 2",
        ),
        ("def g(half(N) x) -> (y) { y(i) = x(i) }\n def f(float(N) x) -> (y) { y = g(x) }", "takes float16"),
        ("def f(float(N) x, float(N, N) z) -> (y) { y(...) = x(...) + z(...) }", "same throughout a statement"),
        ("def f(float(N) x) -> (y) { y(...) = x(..., ...) }", "only once"),
        ("def f(float(N) x) -> (y) { y(i) = x(i) + ... }", "only for whole subscripts"),
        ("def f(float(N) x) -> (y, z) { (y, z) = exp(x) }", "only a function of tensors"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(tc.Error, match=message):
        tc.define(text, name="f")


def test_an_error_in_a_callee_shows_the_call():
    text = "def low(v) = v & 1\ndef f(float(N) x) -> (y) {\n    y(i) = low(x(i))\n}"
    with pytest.raises(tc.ProgramError, match=r"(?s):1:.*v & 1.*:3:.*low\(x\(i\)\)"):
        tc.define(text)


def test_calls_that_multiply_are_refused_quickly():
    levels = [f"def g{at + 1}(v) = g{at}(v) + g{at}(v + 1)" for at in range(28)]
    with pytest.raises(tc.ProgramError, match=r"limit|more than|at most"):
        tc.define("\n".join(["def g0(v) = v", *levels, "def f(float(N) x) -> (y) { y(i) = g28(x(i)) }"]))


_X = np.float32([1, 2, 4])
_SPREAD = "def g(float(N) x) -> (y) { k +=! int32(x(i)) * 0  y(i) = x(i) + k }"
_ADD_UP = "z(i) = 0.0 where i in 0:N  for t in 0:N { s = g(x, t)  z(i) = z(i) + s(i) }"


@pytest.mark.parametrize(
    ("helpers", "body", "wanted"),
    [
        # A callee's tensor does not capture the index, the macro or the loop of a function in between.
        (_SPREAD + "def h(float(N) x) -> (y) { u = g(x)  y +=! u(k) }", "z = h(x)", 7),
        (_SPREAD + "def h(float(N) x) -> (y) { u = g(x)  y(i) = u(i) * k where k = 2 }", "z = h(x)", [2, 4, 8]),
        (_SPREAD + "def h(float(N) x) -> (y) { for k in 0:N { y(k) = x(k) } }", "u = h(x)  z = g(u)", _X),
        # Each call in a loop starts afresh.
        ("def g(float(N) x, int k) -> (float(N) y) { y(k) = x(k) }", _ADD_UP, _X),
        ("def g(float(N) x, int k) -> (y) { y(i) = x(i)  y(at) +=! x(i) where at = k }", _ADD_UP, [7, 7, 7]),
        ("def g(float(N) x, int k) -> (y) { a += x(i)  y(i) = a * x(i) }", _ADD_UP, 21 * _X),
        (
            "def g(float(N) x, int k) -> (float(N) y) { for u in 1:N { y(u + 0) = x(u) }  y(i) += 1 }",
            _ADD_UP,
            [3, 9, 15],
        ),
        (
            "def g(float(N) x, int k) -> (y) { s +=! x(j) where j in 0:k  y(i) = s * x(i) }",
            _ADD_UP,
            4 * _X,
        ),
        (
            "def g(double(N) h, float(N) x) -> (y) { y(i) = h(i) + x(i) }",
            "z(i) = 0.0 where i in 0:N  for t in 0:2 { z = g(z, x) }",
            2 * _X,
        ),
        ("def g(float(N) x, float s) -> (y) { y(pi) = x(pi) * s }", "z = g(x, pi)", np.pi * _X),
        ("def g(float(N) x, int s) -> (y) { y(i) = x(i) * s }", "for pi in 0:3 { z = g(x, pi) }", 2 * _X),
        ("", "pad(i) = x(i)  z = linear_recurrence(pad, x)", [1, 4, 20]),
        (
            "def g(float(N) a, float(N) b) -> (a, b) { a(i) = a(i) + b(i)  b(i) = b(i) * 2 }",
            "z(i) = x(i)  u(i) = x(i)  for t in 0:2 { (z, u) = g(z, u) }",
            4 * _X,
        ),
        # One value is a tensor of rank 0, of the declared type.
        ("def g(any(...) v) -> (y) { y(...) = v.dtype(v(...) * 2) }", "z = g(x(2))", 8),
        ("def g(float(N) x, float s) -> (s) { s += x(i) }", "z = g(x, 1)", 8),
        ("def exp(any v) -> (y) { y = v }", "s = x(0)  z = exp(s)", np.e),
        (
            "def less(n) = n - 1  def g(float(N) x) -> (float(less(N)) y) { y(i) = x(i) where i in 0:less(N) }",
            "z = g(x)",
            [1, 2],
        ),
    ],
)
def test_a_callee_means_what_it_does_alone(helpers, body, wanted):
    kernel = tc.define(f"{helpers} def f(float(N) x) -> (z) {{ {body} }}", name="f")
    np.testing.assert_allclose(kernel.reference(_X), wanted, rtol=1e-6)


def test_a_result_cannot_replace_a_longer_tensor():
    kernel = tc.define("def f(any(K) x, any(N, K) w, any(N) b) -> (h) { h = relu(x)  h = linear(h, w, b) }")
    assert kernel.reference(_X, np.eye(3, dtype=np.float32), _X).tolist() == [2, 4, 8]
    with pytest.raises(tc.ShapeError, match="'linear' gives 0:2 in dimension 0, but 'h' already has 0:3"):
        kernel.reference(_X, np.eye(2, 3, dtype=np.float32), _X[:2])


@pytest.mark.parametrize("window", ["t + 1", "n(0)"])
def test_a_length_in_a_callee_cannot_vary(window):
    body = f"for t in 0:2 {{ s = max_pool2d(x, {window}, 1)  z(t) +=! s(i, j) }}"
    with pytest.raises(tc.ProgramError, match="'window' sets a length of 'y'"):
        tc.define(f"def f(float(M, N) x, int32(1) n) -> (z) {{ {body} }}")


def test_only_the_arguments_decide_the_rank_of_what_a_call_gives():
    @tc.define
    def f(x, s):
        """
        v = relu(x)
        gate = sigmoid(s)
        y(i) +=! v(i, j, k) * gate
        """

    assert f.reference(np.ones((2, 3, 2)), 0.0).tolist() == [3, 3]
    with pytest.raises(tc.ProgramError, match="undefined variable 'u'"):
        tc.define("def f(any(...) x) -> (y) { v = relu(x)  y(...) = u(...) * v(...) }")


def test_the_sizes_of_a_run_can_be_dynamic():
    kernel = tc.define(SOFTMAX, dynamic="N0")
    assert kernel.source((5, 3), target="cpu") == kernel.source((6, 3), target="cpu")


def test_a_shape_stands_for_integers_where_a_callee_needs_them():
    kernel = tc.define("""def part(any(D) x, any(2) ends) -> (y) { y +=! x(d) where d in ends(0):ends(1) }
        def f(any(N, C) x, any(N) t, any(2) ends) -> (y) { each = cross_entropy(x, t)  y = part(each, ends) }""")
    assert kernel.source((4, 8), (4,), (2,), target="cpu")


def test_printed_text_keeps_functions_of_one_name_apart():
    kernel = tc.define("""def scale(a, b) = a * b
        def f(float(T, D) x) -> (y) { q(t, d) = scale(x(t, d), 2)  y = attention(q, x, x) }""")
    x = np.float32([[1, 0], [0.5, 1]])
    np.testing.assert_array_equal(tc.define(str(kernel)).reference(x), kernel.reference(x))


@pytest.mark.parametrize(("dtype", "number"), [("int8", "300"), ("uint8", "-1"), ("int16", "200 * 200")])
def test_a_literal_has_to_fit_its_parameter(dtype, number):
    callee = f"def g(float(N) x, {dtype} s) -> (y) {{ y(i) = x(i) * s }}"
    with pytest.raises(tc.TypeMismatch, match="cannot hold"):
        tc.define(f"{callee} def f(float(N) x) -> (z) {{ z = g(x, {number}) }}")


def test_a_built_in_on_a_scalar_keeps_the_fingerprint_of_the_first_release():
    @tc.define
    def scaled(x, s):
        """u = relu(s)  y(i) = x(i) * u"""

    assert scaled.__tcjit__.parsed.function.fingerprint == "cc3ebf4bf82180a6"
