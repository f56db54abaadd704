"""Large windows in two passes."""

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.cost.gpu import estimate_us
from tcjit.codegen.fusion import separating
from tests.harness.cases import H100, SMALL_GPU, assert_matches_reference, choose, interpret, plan_for

SEPARABLE = {
    "box": "y(h, w) +=! x(h + p, w + q) / 30 where p in 0:5, q in 0:6",
    "filter": "y(h, w) +=! g(p) * x(h + p, w + q) * g(q + 1) where p in 0:5, q in 0:6",
    "padded": "y(h, w) max=! pad(x(h - p + 2, w + q - 2), -inf) where h in 0:H, w in 0:W, p in 0:5, q in 0:5",
    "strided": "y(h, w) min=! x(2 * h + p, w + q) * x(2 * h + p, w + q) where p in 0:8, q in 0:7",
    "run": "y(h, w) +=! x(h, w + q) where q in 0:20",
    "backwards": "y(h, w) +=! w - q >= 0 ? x(h, w - q) : 0 where w in 0:W, q in 0:20",
}
WHOLE = {
    "coupled": "y(h, w) +=! x(h + p, w + q) * g((p + q) % 7) where p in 0:5, q in 0:6",
    "about_the_centre": "y(h, w) +=! fabs(x(h + p, w + q) - x(h, w)) where p in 0:5, q in 0:6",
    "with_its_tap": "y(h, w) +=! int64(x(h, w + q) > 0) + q where q in 0:20",
    "gaps": "y(h, w) +=! x(6 * h + p, 6 * w + q) where p in 0:5, q in 0:5",
}


def kernel_of(statement, **keywords):
    return tc.define(f"def f(float(H, W) x, float(7) g) -> (y) {{ {statement} }}", **keywords)


@pytest.mark.parametrize("name", SEPARABLE | WHOLE)
def test_values(name, device, monkeypatch):
    monkeypatch.setattr(separating, "_LEAST_SAVING", 4)
    monkeypatch.setattr(separating, "LEAST_WORK", 0)
    kernel = kernel_of((SEPARABLE | WHOLE)[name], dynamic=["H"] * (name in ("filter", "run")))
    inputs = [np.random.default_rng(0).normal(size=shape).astype("f") for shape in [(37, 83), 7]]
    inputs[0][5, 40] = np.nan
    plan = plan_for(kernel, inputs, SMALL_GPU)
    assert ("y.pass" in plan.families) == (name in SEPARABLE)
    assert_matches_reference(kernel, inputs, interpret(plan, choose(plan), inputs))
    assert_matches_reference(kernel, inputs, kernel(*inputs, device=device))


@pytest.mark.parametrize(("side", "passes"), [(7, 1), (31, 2)])
def test_only_a_large_window_is_worth_a_pass(side, passes):
    kernel = kernel_of(f"y(h, w) +=! x(h + p, w + q) where p in 0:{side}, q in 0:{side}")
    assert len(choose(plan_for(kernel, [(4096, 4096), (7,)], H100))) == passes


def test_the_gradient_of_a_trailing_window_takes_linear_time():
    gradient = kernel_of("y(h, w) +=! x(h, q) where w in 0:W, q in max(w - 99, 0):w + 1").grad()
    plans = (plan_for(gradient, [(1024, length), (7,), (1024, length)], H100) for length in (4096, 32768))
    short, long = (estimate_us(plan.lower(choose(plan)), H100) for plan in plans)
    assert long < 12 * short
