"""A product whose rows are scattered is stored first."""

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.translate import definitions
from tests.harness.cases import H100, SMALL_GPU, assert_matches_reference, choose, interpret, plan_for

COMBINE = """def f(half(T, K) h, int32(T) token, float(T) gate, half(G, N, K) w, int32(B) start) -> (float(9, N) y) {{
    {} }}"""
CASES = {
    "dense": "y(token(t), n) +=! h(t, k) * w(0, n, k) where t in 2:T - 3",
    "named": "m(t, n) +=! h(t, k) * w(0, n, k) where t in 2:T - 3  y(token(t), n) +=! relu(m(t, n))",
    "grouped": "y(token(t), n) +=! gate(t) * h(t, k) * w(g, n, k) where t in start(g):start(g + 1)",
    "continued": """y(i, n) = 1 where i in 0:9, n in 0:N
        y(token(t), n) += h(t, k) * w(g, n, k) where t in start(g):start(g + 1)""",
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_faults(name, device, monkeypatch):
    monkeypatch.setattr(definitions, "_TERMS_FOR_TILES", 0)
    kernel, rng = tc.define(COMBINE.format(CASES[name])), np.random.default_rng(0)
    h, w = (rng.normal(size=shape).astype(np.float16) for shape in [(30, 48), (3, 5, 48)])
    token = np.int32([-1, 99, *rng.integers(0, 9, 25), 99, -1, 9])  # the bad ones are in no group
    inputs = [h, token, rng.random(30, np.float32), w, np.int32([2, 20, 11, 27])]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    assert {"y.product", "m"} & plan.families.keys()
    for run in (lambda: kernel(*inputs, device=device), lambda: interpret(plan, choose(plan), inputs)):
        token[15] = 3
        assert_matches_reference(kernel, inputs, run())
        token[15] = 9
        with pytest.raises(tc.IndexOutOfRange):
            run()


def test_a_row_in_no_group_may_have_a_bad_read_in_its_subscript(device, monkeypatch):
    monkeypatch.setattr(definitions, "_TERMS_FOR_TILES", 0)
    kernel = tc.define(COMBINE.format(CASES["grouped"].replace("token(t)", "token(token(t)) % 9")))
    h, w = np.ones((6, 48), np.float16), np.ones((1, 5, 48), np.float16)
    inputs = [h, np.int32([-1, 2, 3, 1, 1, 99]), np.ones(6, "f"), w, np.int32([1, 5])]
    assert "y.product" in plan_for(kernel, inputs, SMALL_GPU).families
    assert_matches_reference(kernel, inputs, kernel(*inputs, device=device))


@pytest.mark.parametrize("name", CASES)
def test_a_large_one_takes_the_tensor_cores(name):
    shapes = [(16384, 1024), (16384,), (16384,), (32, 2048, 1024), (33,)]
    assert any(each.endswith(".mma") for each in choose(plan_for(tc.define(COMBINE.format(CASES[name])), shapes, H100)))
