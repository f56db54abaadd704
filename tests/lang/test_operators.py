"""The meaning of scatter, argmax, pad and scalar sizes, and the mistakes that are made with them."""

import numpy as np
import pytest

import tcjit as tc
from tcjit.lang.reference import evaluator
from tests.harness.cases import bind, define_quietly
from tests.harness.operators import OPERATORS, STRIDED, W, X, f32, i32


@pytest.mark.parametrize("name", OPERATORS)
def test_the_reference_agrees_with_numpy(name):
    text, inputs, expected = OPERATORS[name]
    np.testing.assert_array_equal(define_quietly(f"def f{text}").reference(*inputs), expected)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("y { y(n(i)) +=! 1 }", "unless the lengths of 'y' are known"),
        ("(int64(4) y) { y(n(i)) argmax=! x(k) }", "with 'argmax=!', a left-hand subscript must be a bare index"),
        ("(int64(4) y) { y(n(i)) argmax=! m(i, k) }", "must be a bare index"),
        ("(int32(bins) y) { y(n(i)) +=! 1 }", "undefined variable 'bins'"),
        ("(int32(4) y) { y(x(i)) +=! 1 }", "expected integral type"),
        ("(int32(4, 4) y) { y(n(i), j) +=! 1 where j in 0:5 }", "outside the 0:4 that its declaration gave"),
        ("(int32(4) y) { y(2 * i) +=! 1 }", "cannot infer the range of 'i'"),
        ("y { y(i) = n(i)  y(n(i)) += y(i) }", "cannot read its target"),
        ("y { y(i) = n(i)  y(y(i)) += 1 }", "cannot read its target"),
        ("y { y argmax=! m(i, k) }", "exactly one reduction variable, but this statement has 'i', 'k'"),
        ("y { y(i) argmin=! x(i) }", "has none"),
        ("y { y(i) argmax= m(i, k) }", "with the '!'"),
        ("(int32(N) y) { y(i) argmax=! m(i, k) }", "int64, which is wider"),
        ("y { y(i) = pad(x(i)) }", "'pad' takes 2 arguments"),
        ("y { y(i) = pad(2 * x(i), 0) }", "must be a read"),
        ("y { y(i) = pad(x(i - 1), 0) }", "cannot infer the range of 'i'"),
        ("y { y(i) = 1 where i in 0:s }", "expected integral type"),
    ],
)
def test_mistakes_are_explained(text, words):
    with pytest.raises(tc.ProgramError, match=words):
        tc.define(f"def f(float(N) x, int32(N) n, float(N, N) m, float s) -> {text}")


@pytest.mark.parametrize(
    ("text", "inputs", "words"),
    [
        ("(float(N) x) -> (float(N) y) { y(2 * i) +=! x(i) }", [W], "this write is out of range: .* reaches 4"),
        ("(float(N) x) -> y { y argmax=! x(i) }", [f32()], "the range of 'i' is empty"),
        ("(int32(N) x, int n) -> (int32(n) y) { y(x(i)) +=! 1 }", [i32(), -1], "length -1"),
        ("(int32(N) x, int n) -> (int32(n) y) { y(x(i)) +=! 1 }", [i32(0), 0], "'y' has no elements"),
        (STRIDED, [X, W, 0], "s is 0"),
        (STRIDED, [X, W, 1.5], "expected type int32"),
        (STRIDED, [X, W, ()], "acts as a size"),
        ("(float(N) x, float(M) z) -> y { y(i) = pad(x(int32(z(i + 1))), 0) where i in 0:M }", [X, W], "out of range"),
    ],
)
def test_bad_sizes_are_explained(text, inputs, words):
    with pytest.raises(tc.Error, match=words):
        tc.define(f"def f{text}").source(*inputs)


@pytest.mark.parametrize(
    ("body", "sizes"),
    [
        ("y(i) = x(a * i) + b", ("a",)),
        ("y(i) = x(t) where t = i / a + b", ("a", "b")),
        ("y(i) = x(i + a) where i in 0:b", ("b",)),
        ("y(i) = x(i) where i in 0:a - a + 2", ("a",)),
        ("y(i) = pad(x(i + a), b) where i in 0:N", ()),
        ("y(i) = x(i) + x(a) + x(i % b)", ()),
    ],
)
def test_only_scalars_that_bound_something_are_sizes(body, sizes):
    kernel = define_quietly(f"def f(float(N) x, int a, int64 b) -> y {{ {body} }}")
    assert kernel.__tcjit__.parsed.declared.scalar_sizes == sizes


def test_the_short_form_has_them_all():
    @tc.define
    def busiest(x, bins, step=2):
        """
        h(b) = 0 where b in 0:bins
        h(x(step * i)) += 1
        best argmax=! h(b) + pad(h(b + 1), 0)
        """

    assert busiest.reference(i32(0, 0, 3, 0, 3, 0, 2), 5) == 2


def test_a_bad_index_in_a_scatter_is_reported():
    kernel = tc.define("def f(int32(N) x) -> (int32(4) h) { h(x(i)) +=! 1 }")
    with pytest.raises(IndexError, match=r"'h' is out of range in the statement 'h\(x\(i\)\) \+=! 1'"):
        kernel.reference(i32(0, 4))


def estimate(text, inputs, most_terms=10**7):
    bound = bind(tc.define(f"def f{text}"), inputs)
    wanted, _ = evaluator.affordable_sample(bound, most_terms, np.random.default_rng(0))
    return evaluator.estimate(bound, dict(zip(bound.program.inputs, inputs, strict=True)), wanted), wanted


def test_a_sampled_scatter_notices_one_lost_term():
    text, inputs, expected = OPERATORS["scatter sum"]
    found, wanted = estimate(text, inputs, most_terms=150)
    assert len(wanted["y"][1]) < 8
    assert not found["y"].mismatches(evaluator.take(expected, wanted["y"])).any()
    assert found["y"].mismatches(evaluator.take(expected + 0.01, wanted["y"])).all()


def test_only_near_ties_leave_a_position_in_doubt():
    text = "(float(N, K) x) -> (y, int32(K) c) { y(n) argmax=! exp(x(n, k))  c(y(n)) +=! 1 }"
    found, _ = estimate(text, [np.float32([[1, 1 + 1e-7, 0], [1, 2, 0]])])
    assert found["y"].mismatches(np.array([0, 0])).tolist() == [False, True]
    assert found["c"].mismatches(np.array([1, 1, 5])).tolist() == [False, False, True]
