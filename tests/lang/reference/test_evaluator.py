import numpy as np
import pytest

import tcjit as tc
from tcjit.lang.reference import evaluator
from tests.harness.cases import bind

rng = np.random.default_rng(0)


def estimate(source, *inputs, most_terms=10**7):
    bound = bind(tc.define(source), inputs)
    wanted, terms = evaluator.affordable_sample(bound, most_terms, rng)
    assert terms <= most_terms
    [(name, found)] = evaluator.estimate(bound, dict(zip(bound.program.inputs, inputs, strict=True)), wanted).items()
    return found, wanted[name]


def test_it_agrees_with_numpy_on_a_chain_of_statements():
    x, w = rng.random((5, 9)), rng.random(3)
    source = """def f(double(N, L) x, double(K) w) -> y {
        c(n, i) +=! x(n, i + k) * w(k)  top(n) max=! c(n, i)  y(i, n) = exp(c(n, i) - top(n)) }"""
    convolved = np.stack([np.correlate(row, w) for row in x])
    np.testing.assert_allclose(tc.define(source).reference(x, w), np.exp(convolved.T - convolved.max(1)))


def test_a_sample_has_the_edges_and_computes_only_what_it_needs():
    x, centres = rng.random(200_000, np.float32), rng.random(200_000, np.float32)
    source = "def f(float(N) x, float(M) c) -> y { d(n, m) = fabs(x(n) - c(m))  y(n) min=! d(n, m) }"
    found, [rows] = estimate(source, x, centres, most_terms=4 * 10**6)
    assert (rows[0], rows[-1]) == (0, 199_999)
    np.testing.assert_array_equal(found.value, np.abs(x[rows, None] - centres).min(1))


def test_a_reordered_long_half_sum_passes():
    x = rng.uniform(-1, 1, (8, 32768)).astype(np.float16)
    found, _ = estimate("def f(half(N, K) x) -> y { y(n) +=! x(n, k) }", x)
    assert not found.mismatches(np.cumsum(x[:, ::-1], 1, np.float32)[:, -1].astype(np.float16)).any()


@pytest.mark.parametrize("length", [16, 1024])
def test_one_dropped_term_fails(length):
    x = rng.uniform(0.25, 1, (8, length)).astype(np.float32) * rng.choice(np.float32([-1, 1]), (8, length))
    found, _ = estimate("def f(float(N, K) x) -> y { y(n) +=! x(n, k) }", x)
    assert not found.mismatches(x.sum(1)).any()
    assert found.mismatches(x[:, 1:].sum(1)).all()


def test_copies_and_integers_must_be_exact_and_nan_must_match():
    x = np.float32([1, np.nan, 3])
    found, _ = estimate("def f(float(N) x) -> y { y(i) = x(i) }", x)
    assert found.mismatches(np.float32([np.nextafter(x[0], 2), 0, np.nan])).all()
    assert not found.mismatches(x).any()
    found, _ = estimate("def f(int64(N) x) -> y { y +=! x(i) }", np.array([2**62, 1]))
    assert found.mismatches(np.array(2**62))


def test_a_bad_index_names_the_tensor_and_the_statement():
    kernel = tc.define("def f(float(N) table, int32(M) ids) -> y { y(i) = table(ids(i)) }")
    with pytest.raises(IndexError, match=r"'table' is out of range in the statement 'y\(i\) = table\(ids\(i\)\)'"):
        kernel.reference(np.ones(3, np.float32), np.int32([0, -1]))


def test_a_reduction_that_every_element_shares_does_not_shrink_the_sample():
    x = rng.random(300_000, np.float32)
    bound = bind(tc.define("def f(float(N) x) -> y { total +=! x(i)  z(i) = x(i) / total  y(i) = z(i) }"), [x])
    wanted, terms = evaluator.affordable_sample(bound, 10_000, rng)
    [at], shares = wanted["y"], []
    assert (len(at) > 1000, terms <= 310_000, (np.diff(at) > 0).all()) == (True, True, True)
    found = evaluator.estimate(bound, {"x": x}, wanted, progress=shares.append)["y"]
    np.testing.assert_allclose(found.value, x[at] / x.sum(), rtol=1e-5)
    assert (len(shares) > 3, shares[-1]) == (True, 1)
