"""Mixed signs, 16-bit temporaries and products that wrap."""

import itertools
import operator
import re
import warnings

import ml_dtypes
import numpy as np
import pytest

import tcjit as tc
from tests.harness.cases import H100, choose, plan_for

OPERATIONS = {
    "a < b": operator.lt,
    "a <= b": operator.le,
    "a > b": operator.gt,
    "a >= b": operator.ge,
    "a == b": operator.eq,
    "a != b": operator.ne,
    "a / b": lambda a, b: a // b if b else 0,
    "a % b": lambda a, b: a % b if b else 0,
    "min(a, b)": min,
    "max(a, b)": max,
}


def edges(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return [each for each in (low, low + 1, -7, -2, -1, 0, 1, 2, 7, high // 2, high // 2 + 1, high) if each >= low]


@pytest.mark.parametrize(
    "types",
    [
        ("uint8", "int8"),
        ("int8", "uint16"),
        ("uint32", "int32"),
        ("int32", "uint32"),
        ("uint64", "int64"),
        ("int16", "uint64"),
    ],
    ids="-".join,
)
def test_mixed_signs_act_on_true_values(types, device):
    pairs = list(itertools.product(*map(edges, types)))
    body = " ".join(f"y{at}_(i) = {text} where a = p(i), b = q(i)" for at, text in enumerate(OPERATIONS))
    results = ", ".join(f"y{at}_" for at in range(len(OPERATIONS)))
    kernel = tc.define(f"def f({types[0]}(N) p, {types[1]}(N) q) -> ({results}) {{ {body} }}")
    inputs = [np.array(values, dtype) for values, dtype in zip(zip(*pairs, strict=True), types, strict=True)]
    for found in (kernel(*inputs, device=device), kernel.reference(*inputs)):
        for (text, meaning), got in zip(OPERATIONS.items(), found, strict=True):
            wanted = [meaning(*pair) for pair in pairs]
            if text == "a / b":  # no type holds every quotient of a uint64 by 1 and -1
                wanted = [(each + 2**63) % 2**64 - 2**63 for each in wanted]
            assert tc.to_numpy(got).tolist() == wanted, text


@pytest.mark.parametrize(
    ("given", "value", "dtype", "wanted"),
    [
        ("uint32", "x(i) / 65536", "int32", 61035),
        ("uint32", "x(i) % 1000003", "int32", 4_000_000_000 % 1000003),
        ("uint32", "x(i) % 4000000001", "int64", 4_000_000_000),
        ("uint32", "x(i) / N", "int64", 4_000_000_000),
        ("uint32", "min(x(i), 5)", "int32", 5),
        ("uint32", "max(x(i), 5)", "int64", 4_000_000_000),
        ("uint32", "x(i) > i - 1", "bool", True),
        ("uint32", "x(i) == 4000000000", "bool", True),
        ("uint32", "x(i) + 1", "int32", 4_000_000_001 - 2**32),
        ("uint64", "x(i) / 10", "int64", (2**64 - 1) // 10),
        ("uint64", "x(i) / N", "uint64", 2**64 - 1),
        ("uint64", "x(i) > -1", "bool", True),
    ],
)
def test_a_type_widens_only_where_the_true_value_needs_it(given, value, dtype, wanted):
    x = np.array([4_000_000_000 if given == "uint32" else 2**64 - 1], given)
    got = tc.define(f"def f({given}(N) x) -> (y) {{ y(i) = {value} }}")(x)
    assert (got.dtype, got.item()) == (dtype, wanted)


def test_a_target_of_the_promoted_type_still_takes_a_widened_value():
    kernel = tc.define("def f(uint32(N) x) -> (int32(N) y) { y(i) = x(i) / N + 1 }")
    np.testing.assert_array_equal(kernel(np.uint32([8, 9])), np.int32([5, 5]), strict=True)


def test_a_signed_extreme_takes_unsigned_terms_at_their_true_values():
    text = "def f(int8(N) a, uint8(N, K) b) -> (y) {{ y(i) = a(i)  y(i) {}= b(i, k) }}"
    assert tc.define(text.format("min"))(np.int8([5, 5]), np.uint8([[200], [3]])).tolist() == [5, 3]
    with pytest.warns(tc.ProgramWarning, match="above 127 does not fit"):
        tc.define(text.format("max"))


@pytest.mark.parametrize(
    "body",
    [
        "s(n) +=! x(n, d) * x(n, d)  y(n, d) = x(n, d) * rsqrt(s(n) / D)",
        "s(n) +=! x(n, d) * x(n, d)  t(n) = s(n) + 1e-6  y(n, d) = x(n, d) * rsqrt(t(n) / D)",
        "s(n) = x(n, 0) - 5  s(n) += x(n, d) * x(n, d)  s(n) = s(n) * 4  y(n, d) = x(n, d) * rsqrt(s(n) / D) * 2",
        "s(n) = x(n, 0) - 5  s(n / 2) += x(n, d) * x(n, d)  y(n, d) = x(n, d) * rsqrt(pad(s(n), 0) / D)",
        "g(n, m) +=! x(n, d) * x(m, d)  y(n, d) = x(n, d) * rsqrt(g(n, n) / D)",
    ],
)
def test_a_hidden_sum_of_halves_does_not_overflow(body, device):
    kernel, x = tc.define(f"def rms(half(N, D) x) -> (y) {{ {body} }}"), np.full((1, 4096), 5, np.float16)
    for got in (kernel(x, device=device), kernel.reference(x)):
        np.testing.assert_array_equal(tc.to_numpy(got), np.ones_like(x), strict=True)


def test_the_short_form_and_its_gradient_keep_a_hidden_sum_in_float():
    @tc.define
    def rms(x):
        """
        s(n) +=! x(n, d) * x(n, d)
        y(n, d) = x(n, d) * rsqrt(s(n) / x.1)
        """

    x, dy = np.full((1, 4096), 5, np.float16), np.eye(1, 4096, dtype=np.float16)
    np.testing.assert_array_equal(rms(x), np.ones_like(x), strict=True)
    np.testing.assert_allclose(rms.grad()(x, dy), (dy.astype(float) - 1 / 4096) / 5, rtol=2e-3)


@pytest.mark.parametrize(
    ("body", "wanted"),
    [("y = s - 256", 1), ("y = bfloat16(s) - 256", 0), ("t = bfloat16(s)  y = t - 256", 0), ("t = s  y = t - 256", 1)],
)
def test_only_a_cast_rounds_a_hidden_sum(body, wanted):
    got = tc.define(f"def f(bfloat16(N) x) -> (y) {{ s +=! x(i)  {body} }}")(np.ones(257, ml_dtypes.bfloat16))
    assert (got.dtype, float(got)) == (ml_dtypes.bfloat16, wanted)


@pytest.mark.parametrize(
    "body",
    [
        "h(m, n) +=! a(m, k) * b(n, k)  y(m, p) +=! h(m, n) * b(p, n)",
        "h(m, n) +=! a(m, k) * b(n, k)  h(m, n) = relu(h(m, n) + 1)  y(m, p) +=! h(m, n) * b(p, n) / N",
        "h(m, n) +=! a(m, k) * b(n, k)  y(m, p) +=! relu(h(m, n)) * b(p, n)",
        "h(m, n) +=! a(m, k) * b(n, k)  g(m, n) = tanh(h(m, n))  y(m, p) +=! (n <= m ? g(m, n) : 0) * b(p, n)",
        "s(m,n) +=! a(m,k) * b(n,k)  t(m) max=! s(m,n)  e(m,n) = exp(s(m,n) - t(m))  y(m,p) +=! e(m,n) * b(n,p)",
    ],
)
def test_the_operands_of_products_still_reach_the_tensor_cores(body):
    kernel = tc.define(f"def f(half(N, N) a, half(N, N) b) -> (y) {{ {body} }}")
    plan = plan_for(kernel, [(1024, 1024)] * 2, H100)
    assert {"y.mma", "y.chain"} & set(choose(plan))


@pytest.mark.parametrize(
    ("result", "body", "fix"),
    [
        ("y", "y +=! a(i) * b(i)", "int32(a(i)) * int32(b(i))"),
        ("y", "y +=! int32(a(i) * b(i))", "int32(int32(a(i)) * int32(b(i)))"),
        ("int64 y", "y +=! a(i) * b(i)", "int32(a(i)) * int32(b(i))"),
        ("y", "y +=! a(i) * b(i) * 1.0", "int32(a(i)) * int32(b(i)) * 1.0"),
        ("y", "y +=! d * d where d = max(a(i), b(i))", "d * d where d = max(int32(a(i)), int32(b(i)))"),
        ("y", "p(i) = a(i) * b(i)  y +=! int32(p(i))", "int32(a(i)) * int32(b(i))"),
    ],
)
def test_the_help_for_a_wrapping_product_mends_it(result, body, fix):
    with pytest.warns(tc.ProgramWarning, match=re.escape(fix) + "$") as caught:
        tc.define(f"def f(int8(N) a, int8(N) b) -> ({result}) {{ {body} }}")
    assert len(caught) == 1
    x = np.full(3, 100, np.int8)
    assert tc.define(f"def f(int8(N) a, int8(N) b) -> ({result}) {{ y +=! {fix} }}")(x, x) == 30_000


def test_a_32_bit_product_in_a_64_bit_sum_is_warned_of():
    with pytest.warns(tc.ProgramWarning, match=re.escape("int64(a(i)) * int64(a(i))")):
        tc.define("def f(int32(N) a) -> (int64 y) { y +=! a(i) * a(i) }")


@pytest.mark.parametrize(
    "value", ["int32(a(i)) * b(i)", "int32(a(i) * (b(i) > 0))", "a(i) * b(i) % 7", "int32(a(i) * b(i) > 0)", "2 * a(i)"]
)
def test_a_product_that_cannot_surprise_gets_no_warning(value):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tc.define(f"def f(int8(N) a, int8(N) b) -> (y) {{ y +=! {value} }}")
    assert not caught
