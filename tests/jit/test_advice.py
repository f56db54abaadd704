"""The warning that shows a faster spelling."""

import re
import warnings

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
