"""Ragged ranges and the best K: inference, mistakes and gradients."""

import numpy as np
import pytest

import tcjit as tc
from tests.harness.cases import define_quietly
from tests.harness.differences import assert_matches_differences
from tests.harness.forms.ragged import RAGGED
from tests.harness.forms.ranks import RANKS

SMOOTH = {name: form for name, form in (RAGGED | RANKS).items() if np.float32 in [each.dtype for each in form[1]]}


@pytest.mark.parametrize("name", sorted(SMOOTH.keys() - {"nearest neighbours", "sort a vector"}))
def test_gradients(name):
    text, inputs, _ = SMOOTH[name]
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(-1, 1, x.shape) if x.dtype.kind == "f" else x for x in inputs]
    assert_matches_differences(define_quietly(f"def f{text}".replace("float", "double")), inputs, order=2)


def test_the_short_form_needs_no_equal_lengths_of_offsets():
    @tc.define
    def scaled_sums(ptr, x, scale):
        """y(r) +=! x(e) * scale(r) where e in ptr(r):ptr(r + 1)"""

    assert scaled_sums(np.int64([0, 1, 3]), np.ones(3), np.float64([2, 5])).tolist() == [2, 10]


def test_a_declared_type_gives_a_ragged_index_its_extent():
    kernel = tc.define("def f(int32(R) ptr, int n) -> (int32(n) y) { y(e) = r + 1 where e in ptr(r):ptr(r + 1) }")
    assert kernel(np.int32([1, 3, 4]), 6).tolist() == [0, 1, 1, 2, 0, 0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y(i) +=! x(j) * x(k) where j in 0:k, k in j:N, i in 0:1", "depends on '.' itself"),
        ("y(e) = 1 where e in 0:n(0)", "declare the lengths of 'y'"),
        ("y(i) +=! x(k) where k in 0:x(i)", "expected integral type"),
        ("y(i) = x(k) where k in 0:n(i)", "does not specify a reduction"),
        ("y(r) +=! x(k) where r ranks 0:2", "no best terms"),
        ("y(r) max=! x(k) * r where r ranks 0:2", "nowhere else"),
        ("y(r) max=! x(k) where r ranks 1:2", "from 0 up to a fixed number"),
        ("y(r) max=! x(k) where r ranks 0:n(0)", "from 0 up to a fixed number"),
        ("y(r) max=! x(k) * x(j) where r ranks 0:2", "exactly one reduction variable"),
        ("y(r, s) max=! x(k) where r ranks 0:2, s ranks 0:2", "only one 'ranks'"),
        ("y(r) max=! x(k) where r rank 0:2", "expected in, ranks or ="),
    ],
)
def test_mistakes(body, message):
    with pytest.raises(tc.ProgramError, match=message):
        tc.define(f"def f(float(N) x, int32(N) n) -> y {{ {body} }}")


def test_more_ranks_than_terms():
    kernel = tc.define("def f(float(N) x, int count) -> y { y(r) max=! x(k) where r ranks 0:count }")
    assert kernel(np.ones(3, np.float32), 0).shape == (0,)
    with pytest.raises(tc.ShapeError, match="ranks 4 terms, but 'k' gives only 3"):
        kernel(np.ones(3, np.float32), 4)
