"""The warning that shows a faster spelling."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

import tcjit as tc


def product(term, dtype="half"):
    return f"def f({dtype}(M,K) X, {dtype}(M,K) W, float(M,K) F) -> (Y) {{ Y(m,n) +=! {term} }}"


def advice(kernel, length=2048, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tc.PerformanceWarning)
        source = kernel.source(*[(length, length)] * 3, **{"gpu_model": "H100"} | keywords)
    return source, [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("term", "dtype", "factor", "better"),
    [
        ("(X(m,k) + 1) * W(n,k)", "half", "(X(m,k) + 1)", "float(half(X(m,k) + 1))"),
        ("float(W(n,k)) * F(m,k) / 3", "half", "F(m,k)", "float(half(F(m,k)))"),
    ],
)
def test_the_advised_spelling_needs_no_split_operands(term, dtype, factor, better):
    kernel = tc.define(product(term, dtype))
    source, [message] = advice(kernel)
    assert "not finite" in source
    assert re.search(r"write (.*), for an estimated", message)[1] == better
    assert advice(kernel)[1] == []
    source, messages = advice(tc.define(product(term.replace(factor, better), dtype)))
    assert "mma" in source and "not finite" not in source and messages == []


@pytest.mark.parametrize(
    ("term", "keywords"),
    [
        ("F(m,k) * W(n,k)", {"length": 64}),
        ("F(m,k) * W(n,k)", {"gpu_model": "T4"}),
        ("F(m,k) * W(n,k)", {"options": {"precision": {"tf32": True}}}),
        ("F(m,k) * W(n,k)", {"options": {"schedule": {"tensor_cores": False}}}),
        ("F(m,k) * F(n,k)", {}),
        ("fabs(F(m,k) - F(n,k)) * W(n,k)", {}),
    ],
)
def test_none_is_given_that_would_not_help(term, keywords):
    assert advice(tc.define(product(term)), **keywords)[1] == []


@pytest.mark.parametrize(("best_us", "count"), [(2900.0, 1), (1300.0, 0)])
def test_a_winner_without_tensor_cores_runs_and_says_once_if_they_are_far_faster(best_us, count):
    options = tc.Options.load(Path(__file__).parents[1] / "options/version_1.yaml")
    problem = replace(options.tuned[0].problem, inputs=("float32[4096,4096]",) * 2)
    options.tuned, options.schedule = [replace(options.tuned[0], problem=problem, best_us=best_us)], {}
    kernel = tc.define("def matmul(float(M,K) A, float(K,N) B) -> (C) { C(m,n) +=! A(m,k) * B(k,n) }", options=options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sources = [kernel.source(*[(4096, 4096)] * 2, gpu_model="H100") for _ in range(2)]
    assert "wgmma" not in sources[0]
    assert ["tune it again" in str(each.message) for each in caught] == [True] * count
