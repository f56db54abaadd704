import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tcjit as tc
from tests.harness.cases import bind, define_quietly

pytestmark = pytest.mark.filterwarnings("ignore::tcjit.ProgramWarning")

HEADER = "def f(float(L) sig, float(T) taps, int32(T) pick) -> (y)"


def box_of(statement, lengths=(10, 3)):
    kernel = define_quietly(f"{HEADER} {{ {statement} }}")
    return bind(kernel, [lengths[:1], lengths[1:], lengths[1:]]).box("y")


@pytest.mark.parametrize(
    ("statement", "lo", "hi"),
    [
        ("y(p) +=! sig(p + t) * taps(t)", 0, 8),
        ("y(p) = sig(3 * p)", 0, 4),
        ("y(p) max=! sig(3 * p + t) where t in 0:2", 0, 3),
        ("y(p) = sig(p / 2)", 0, 20),
        ("y(p) = sig(L - 1 - p)", 0, 10),
        ("y(p) = sig(p) * taps(p)", 0, 3),
        ("y(p) = sig(pick(p))", 0, 3),
        ("y(p) = sig(p + 1) - sig(p - 1)", 1, 9),
        ("y(p) = sig(p + 2)", -2, 8),
        ("y(p) = sig(p + 2) where p in 0:L-2", 0, 8),
        ("y(p) +=! sig(p) * sig(p + t) * taps(t) where t in 0:T", 0, 8),
        ("y(p) = p > 0 ? sig(p - 1) : 0 where p in 0:L", 0, 10),
        ("y(p) = sig(p) + taps(p % T)", 0, 10),
        ("y(p) = sig(p) + taps(min(p, 2))", 0, 10),
        ("y(p) = sig(T * p)", 0, 4),
        ("y(p) = sig((1 - T) * p)", -4, 1),
        ("y(p) = sig(p + p / 2)", 0, 7),
        ("y(p) +=! sig(p + k - k / 2) where k in 0:4", 0, 8),
        ("y(p) = sig(p) + taps(p - 2 * (p / 2))", 0, 10),
        ("y(p) = p where exists sig(p)", 0, 10),
        ("y(p) = v where q = 2 * p, v = sig(q)", 0, 5),
        ("y(p) = 1 where p in min(L, T):max(L, T)", 3, 10),
        ("y(p) = 1 where p in 0:(L > 5 ? 2 : 4)", 0, 2),
        ("y(p) = 1 where p in 0:sig.0 / 4", 0, 2),
        ("z(p) = sig(p + 1) - sig(p - 1)  y(q) = z(q + 1)", 0, 8),
        ("y(p) = sig(p)  y(q) += taps(q)", 0, 10),
    ],
)
def test_inferred_range(statement, lo, hi):
    assert box_of(statement) == (range(lo, hi),)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("y(p) +=! sig(p) * sig(p + t) * taps(t)", "reaches 11"),
        ("y(p) +=! sig(p + t)", "cannot infer the range of 'p', 't'"),
        ("y(p) +=! taps(p + t) * sig(t)", "negative length"),
        ("y(p) = sig(p) + taps(p % 4)", "reaches 3"),
        ("y(p) = sig(p) + (L * 1000000000000 * 1000000000000 + p) % 7", "beyond 64 bits"),
        ("y = sig(-1)", "reaches -1"),
        ("y(p) = taps(p)  y(p) = 1 where p in 0:L", "outside the 0:3"),
        ("y(p) = 1 where p in 0:L * 1000000000", "the limit is 2147483647"),
    ],
)
def test_range_errors(statement, words):
    with pytest.raises(tc.Error, match=words):
        box_of(statement)


@pytest.mark.parametrize(
    ("layer", "length"),
    [("{1}(i) = {0}(2 * i) + {0}(2 * i + 1)", 2**6), ("{1}(i) +=! {0}(i + k) * w(k)  {1}(i) += {0}(i)", 2**30 - 48)],
)
def test_ranges_in_a_long_chain_do_not_grow_exponentially(layer, length):
    layers = " ".join(layer.format(f"t{level}", f"t{level + 1}") for level in range(24))
    bound = bind(tc.define(f"def f(float(N) t0, float(K) w) -> t24 {{ {layers} }}"), [(2**30,), (3,)])
    assert bound.shape("t24") == (length,)
    assert len(str(bound.program.tensors["t24"])) < 2000


def test_ranges_stay_symbolic():
    program = tc.define(f"{HEADER} {{ y(p) +=! sig(p + t) * taps(t) }}").__tcjit__.parsed.declared
    assert str(program.tensors["y"]) == "float32(L - T + 1) y"


@settings(max_examples=150)
@given(*[st.integers(-4, 4)] * 3, st.sampled_from([1, 1, 2, 3, -2]), st.integers(12, 30), st.integers(1, 3))
def test_inference_finds_the_widest_valid_interval(scale, step, shift, divisor, length, taps):
    subscript = f"({scale or 1} * p + {step} * t + {shift}) / {divisor}"
    valid = [
        p
        for p in range(-200, 200)
        if all(0 <= ((scale or 1) * p + step * t + shift) // divisor < length for t in range(taps))
    ]
    assert list(itertools.chain(*box_of(f"y(p) +=! sig({subscript}) * taps(t)", (length, taps)))) == valid


def test_empty_ranges_give_empty_results_and_identities(device):
    kernel = tc.define("def f(float(N, K) x) -> (s, m, e) { s(i) +=! x(i, k)  m(i) max=! x(i, k)  e(i, k) = x(i, k) }")
    total, top, same = kernel(np.zeros((2, 0), np.float32), device=device)
    assert total.tolist() == [0, 0]
    assert top.tolist() == [-np.inf, -np.inf]
    assert same.shape == (2, 0)
