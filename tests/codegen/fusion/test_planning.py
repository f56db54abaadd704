"""Plans follow dependences and not spelling, and take no pass over the data that they can do without."""

import itertools
import random
from unittest import mock

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.planner.workspace import workspace
from tcjit.codegen.printer import to_source
from tests.harness.cases import (
    H100,
    SMALL_GPU,
    assert_matches_reference,
    choose,
    interpret,
    plan_for,
    random_choice,
    recomputing_plan,
)

SOFTMAX = """def f(float(N, D) x) -> (y) {
    top(n) max=! x(n, d)  e(n, d) = exp(x(n, d) - top(n))  s(n) +=! e(n, d)  y(n, d) = e(n, d) / s(n) }"""
LOG_SUM_EXP = """def f(float(D, N) x) -> (top, y) {
    z(d, n) = x(d, n) / 2  top(n) max=! z(d, n)  s(n) +=! 3 * exp(z(d, n) - top(n))  y(n) = top(n) + log(s(n)) }"""
VARIANCE = """def f(float(N, D) x) -> (mean, var) {
    mean(n) +=! x(n, d) / D  var(n) +=! (x(n, d) - mean(n)) * (x(n, d) - mean(n)) / D }"""
SPREAD = """def f(float(N, D) x) -> (s) { low(n) min=! x(n, d)  s(n) +=! (low(n) - x(n, d)) * (low(n) - x(n, d)) }"""
ONE_PASS = {"softmax": SOFTMAX, "log_sum_exp": LOG_SUM_EXP, "variance": VARIANCE, "spread": SPREAD}

SCORES = "z(n, v) +=! x(n, k) * w(v, k)  top(n) max=! z(n, v)  s(n) +=! exp(z(n, v) - top(n))"
LOSSES = {
    name: f"""def f({{0}}(N, K) x, {{0}}(N, K) w, int64(N) label) -> (loss) {{{{
        {SCORES}  loss(n) = top(n) + log(s(n)) - {picked} }}}}"""
    for name, picked in {"cross_entropy": "z(n, label(n))", "contrastive": "z(n, n)"}.items()
}


def kernel_names(plan):
    return [family.name for family in plan.in_use(choose(plan))]


def awkward_rows(length):
    x = np.random.default_rng(0).standard_normal((12, length)).astype(np.float32)
    x[1] += 1e4
    x[2, : length // 2] = -np.inf
    x[3] = -np.inf
    x[4, -1], x[5, 0], x[6, -1] = np.inf, np.inf, np.nan
    x[7] = np.sort(x[7]) * 30
    x[8] = 0.1
    x[9, 0] = 1e6
    x[10] *= 1e-15
    return x


def in_float64(name, x):
    x = x.astype(np.float64)
    with np.errstate(all="ignore"):
        e = np.exp((z := x / 2 if name == "log_sum_exp" else x) - (top := z.max(1, keepdims=True)))
        return {
            "softmax": e / e.sum(1, keepdims=True),
            "log_sum_exp": top[:, 0] + np.log(3 * e.sum(1)),
            "variance": x.var(1),
            "spread": ((x - x.min(1, keepdims=True)) ** 2).sum(1),
        }[name]


def assert_right(name, x, got):
    floor = np.full(len(x), 1e-37)
    floor[8] = 1e-12  # the rounding of a constant row's mean, squared
    want = in_float64(name, x)
    for row in range(len(x)):
        np.testing.assert_allclose(got[row], want[row], rtol=2e-4, atol=floor[row], err_msg=f"row {row}")


def test_the_order_of_independent_statements_changes_nothing():
    first = ["a(n) max=! x(n, d)", "s(n) +=! exp(x(n, d) - a(n))", "y(n, d) = exp(x(n, d) - a(n)) / s(n)"]
    second = ["b(m) +=! z(m, e)", "t(m) max=! abs(z(m, e) - b(m))", "w(m, e) = z(m, e) / t(m)"]
    found = set()
    for places in itertools.combinations(range(6), 3):
        sources = iter(first), iter(second)
        body = "\n".join(next(sources[at in places]) for at in range(6))
        kernel = tc.define(f"def f(float(N, D) x, float(M, E) z) -> (y, w) {{ {body} }}")
        found.add(tuple(kernel_names(plan_for(kernel, [(4096, 512), (4096, 1024)], H100))))
    assert found == {("a+s+y", "b+t+w")}


def test_a_product_that_two_passes_read_is_computed_once():
    kernel = tc.define("""def f(float(N, K) x, float(C, K) w) -> (y) {
        t(n, c) +=! x(n, k) * w(c, k)  top(c) max=! t(n, c)  y(c) +=! abs(t(n, c) - top(c)) }""")
    plan = plan_for(kernel, [(50_000, 2000), (64, 2000)], H100)
    readers = [each for each in plan.lower(choose(plan)) if any(p.name == "x" for p in each.parameters)]
    assert len(readers) == 1


VARIATION = """def f(float(N, H, W) x) -> (y) {
    down(n) +=! abs(x(n, h + 1, w) - x(n, h, w))  across(n) +=! abs(x(n, h, w + 1) - x(n, h, w))
    y(n) = down(n) + across(n) }"""
CHAMFER = """def f(float(B, N, 3) p, float(B, M, 3) q) -> (y) {
    d(b, i, j) +=! abs(p(b, i, k) - q(b, j, k))  to_q(b, i) min=! d(b, i, j)  to_p(b, j) min=! d(b, i, j)
    y(b) +=! to_q(b, i)  y(b) += to_p(b, j) }"""


@pytest.mark.parametrize(
    ("text", "large", "small"),
    [(VARIATION, [(4, 2000, 3000)], [(3, 12, 17)]), (CHAMFER, [(8, 3000, 3), (8, 4000, 3)], [(2, 23, 3), (2, 29, 3)])],
    ids=["variation", "chamfer"],
)
def test_few_results_of_two_long_sums_fill_the_device(text, large, small):
    kernel = tc.define(text)
    plan = plan_for(kernel, large, H100)
    assert sum(each.block.extent >= H100.processors for each in plan.lower(choose(plan))) == 2
    inputs = [np.random.default_rng(0).random(shape, np.float32) for shape in small]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    for choice in [choose(plan), *(random_choice(random.Random(seed), plan) for seed in range(2))]:
        assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))


@pytest.mark.parametrize("dtype", ["float", "half"])
@pytest.mark.parametrize("name", LOSSES)
def test_one_picked_score_does_not_store_them_all(name, dtype):
    plan = plan_for(tc.define(LOSSES[name].format(dtype)), [(30_000, 128), (30_000, 128), (30_000,)], H100)
    pieces = 2 * 30_000 * 128 * 6 if dtype == "float" else 0  # three bfloat16 for each element of both operands
    assert workspace(plan, plan.lower(choose(plan)))[1] < pieces + (16 << 20)


@pytest.mark.parametrize("name", LOSSES)
def test_picked_scores_are_right_and_their_subscripts_are_checked(name):
    kernel, rng = tc.define(LOSSES[name].format("float")), np.random.default_rng(0)
    inputs = [rng.random((41, 3), np.float32), rng.random((41, 3), np.float32), rng.integers(0, 41, 41)]
    plan = recomputing_plan(kernel, inputs, SMALL_GPU, data_bytes=1500)
    assert "z" not in plan.layouts
    for choice in [choose(plan), *(random_choice(random.Random(seed), plan) for seed in range(3))]:
        assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))
    if name == "cross_entropy":
        inputs[2][7] = 41
        with pytest.raises(tc.IndexOutOfRange):
            interpret(plan, choose(plan), inputs)


@pytest.mark.parametrize("dynamic", [(), ("D",)], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", ONE_PASS)
def test_two_reductions_in_one_pass_agree_with_two_passes(name, dynamic):
    kernel, x = tc.define(ONE_PASS[name], dynamic=dynamic), awkward_rows(203)
    inputs = [x.T.copy() if name == "log_sum_exp" else x]
    with mock.patch("tcjit.codegen.fusion.one_pass._ROW_POINTS", 16):
        plan = plan_for(kernel, inputs, SMALL_GPU)
    source = "".join(to_source(each, SMALL_GPU) for each in plan.lower(choose(plan)))
    assert "pair_first" in source or "sample" in source
    for choice in [choose(plan), *(random_choice(random.Random(seed), plan) for seed in range(4))]:
        assert_right(name, x, interpret(plan, choice, inputs)[-1])


@pytest.mark.parametrize("schedule", [{}, {"fuse": True}, {"fuse": False}], ids=str)
@pytest.mark.parametrize("name", ONE_PASS)
def test_long_rows(name, schedule, device):
    x = awkward_rows(300_007)
    results = tc.define(ONE_PASS[name], options={"schedule": schedule})(
        x.T.copy() if name == "log_sum_exp" else x, device=device
    )
    assert_right(name, x, tc.to_numpy(results[-1] if isinstance(results, tuple) else results))
