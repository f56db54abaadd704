"""Long rows, whose keys wait in a queue before they go into a thread's list."""

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.schedule import Schedule
from tests.harness.cases import SMALL_GPU, choose, interpret, plan_for

BEST = tc.define("def f(float(N, M) x) -> (at) { at(n, r) argmax=! x(n, m) where r ranks 0:5 }")
ROWS = {
    "random": np.random.default_rng(0).normal(size=(33, 701)),
    "rising": np.arange(33 * 701).reshape(33, 701),
    "level": np.ones((33, 701)),
    "special": np.random.default_rng(0).choice([-np.inf, -0.0, 0, np.nan], (33, 701), p=[0.99, 0.003, 0.003, 0.004]),
}


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("threads", [{"n": 32, "m": 1}, {"n": 16, "m": 4}], ids=str)
def test_queued_keys_all_count(rows, threads, device):
    x, pins = ROWS[rows].astype("f"), {"at.keys": {"threads": threads, "width": {"m": 4, "n": 1}, "split": 1}}
    plan = plan_for(BEST, [x], SMALL_GPU)
    choice = choose(plan, Schedule.from_nested(pins))
    assert plan.lower(choice)[0].shared_bytes
    [got] = interpret(plan, choice, [x]) if device == "cpu" else [BEST(x, device=device, options={"schedule": pins})]
    np.testing.assert_array_equal(got, np.argsort(np.where(np.isnan(x), -np.inf, -x), 1, kind="stable")[:, :5])
