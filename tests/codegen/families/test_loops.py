"""Loops in one kernel, as parallel scans, and with launches in each step."""

import random

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.planner.pins import Pins
from tcjit.codegen.planner.workspace import workspace
from tests.codegen.test_forms import assert_as_expected, inputs_of, kernel_of
from tests.harness.cases import (
    H100,
    SMALL_GPU,
    assert_matches_reference,
    choose,
    interpret,
    plan_for,
    random_schedule,
)
from tests.harness.forms.loops import LOOPS

STEPWISE = {("fuse",): False}
LINEAR = tc.define("def f(float(B, T) a, float(B, T) x) -> (h) { h(b, t) = a(b, t) * pad(h(b, t - 1), 0) + x(b, t) }")
CUMSUM = tc.define("def f(float(B, T) x) -> (c) { c(b, t) +=! x(b, k) where k in 0:t + 1 }")
SCANS = [
    {"step_threads": 8, "unroll": 4},
    {"step_threads": 64, "unroll": 2},
    {"step_threads": 1, "split": 5},
    {"step_threads": 64, "unroll": 1, "split": 3},
]
rng = np.random.default_rng(0)


def scanned(kernel, inputs, knobs, device):
    """On a real GPU, or else in the interpreter."""
    if device == "cuda":
        return kernel(
            *inputs, device=device, options={"schedule": {f"{kernel.__tcjit__.parsed.declared.results[0]}.loop": knobs}}
        )
    plan = plan_for(kernel, inputs, SMALL_GPU)
    [family] = plan.in_use({})
    return interpret(plan, choose(plan, {(family.name, knob): value for knob, value in knobs.items()}), inputs)[0]


@pytest.mark.parametrize("name", LOOPS)
def test_launches_in_each_step(name, device):
    kernel = kernel_of(name, is_dynamic=len(name) % 2)
    assert_as_expected(name, kernel(*inputs_of(name), device=device, options={"schedule": {"fuse": False}}))


@pytest.mark.parametrize("name", LOOPS)
def test_gpu_code_with_launches_in_each_step(name):
    plan, draw = plan_for(kernel_of(name), inputs_of(name), SMALL_GPU), random.Random(0)
    families = [each for region in plan.regions for each in Pins(plan, STEPWISE).alternatives(region)[0]]
    choice = {family.name: random_schedule(draw, family) for family in families}
    assert_as_expected(name, tuple(interpret(plan, choice, inputs_of(name))))


@pytest.mark.parametrize("knobs", SCANS, ids=str)
@pytest.mark.parametrize(
    "step",
    [
        "a(b, t) * pad(h(b, t - 1), 0) + x(b, t)",
        "x(b, t) - pad(h(b, t + 1), 3) / (a(b, t) + 2)",
        "max(pad(h(b, t - 1), -inf) + a(b, t), x(b, t))",
        "a(b, t) > 0.9 ? x(b, t) : pad(h(b, t - 1), 0) + x(b, t)",
        "x(b, t) + 0.5 * pad(h(b, t - 1), 0) - 0.25 * pad(h(b, t - 3), 0)",
    ],
)
def test_a_step_that_composes_is_scanned(step, knobs, device):
    kernel = tc.define(f"def f(float(B, T) a, float(B, T) x) -> (h) {{ h(b, t) = {step} }}")
    inputs = list(rng.uniform(-1, 1, (2, 3, 333)).astype("f"))
    assert_matches_reference(kernel, inputs, scanned(kernel, inputs, knobs, device))


@pytest.mark.parametrize("knobs", SCANS, ids=str)
def test_a_scan_keeps_zeros_and_infinities_where_its_products_leave_the_range(knobs, device):
    a, x = np.float32([[1e30], [1e-30], [0.5]]).repeat(300, 1), np.zeros((3, 300), "f")
    x[0, -1], x[1, 3], x[2, 100] = 1, np.inf, np.nan
    np.testing.assert_array_equal(scanned(LINEAR, [a, x], knobs, device), LINEAR.reference(a, x))


@pytest.mark.parametrize("knobs", SCANS, ids=str)
def test_a_scan_forgets_what_a_step_drops(knobs, device):
    kernel = tc.define("def f(bool(T) s, float(T) x) -> (h) { h(t) = s(t) ? x(t) : pad(h(t - 1), 0) + x(t) }")
    starts, x = np.arange(300) % 70 == 0, np.ones(300, "f")
    x[[5, 100]] = np.nan, np.inf
    np.testing.assert_array_equal(scanned(kernel, [starts, x], knobs, device), kernel.reference(starts, x))


@pytest.mark.parametrize(
    ("shape", "is_scan", "is_split"),
    [((256, 131072), True, False), ((1, 1 << 27), True, True), ((1 << 20, 8), False, False)],
)
def test_few_rows_get_a_parallel_scan(shape, is_scan, is_split):
    [schedule] = choose(plan_for(LINEAR, [shape] * 2, H100)).values()
    assert (schedule.number("step_threads") > 1, schedule.number("split") > 1) == (is_scan, is_split)


@pytest.mark.parametrize(
    "name", ["a selective scan", "a selective scan in one line", "Viterbi scores with their pointers"]
)
def test_a_loop_with_rows_is_one_kernel_with_no_workspace(name):
    plan = plan_for(kernel_of(name), inputs_of(name), H100)
    kernels = plan.lower(choose(plan))
    assert [each.launches for each in kernels] == [1]
    assert workspace(plan, kernels)[1] == 0


def test_a_state_too_large_for_a_block_takes_launches():
    plan = plan_for(kernel_of("a stencil with no independent axis"), [(2048, 2048), 100], H100)
    assert max(each.launches for each in plan.lower(choose(plan))) == 100


def test_code_does_not_grow_with_the_steps():
    lengths = [
        len(LINEAR.source((65536, steps), (65536, steps), target="cuda").splitlines()) for steps in (1024, 32768)
    ]
    assert lengths[0] == lengths[1]


def test_a_long_running_sum_does_not_drift(device):
    x = np.full((1, 1 << 22), 0.1, "f")
    np.testing.assert_allclose(CUMSUM(x, device=device), np.cumsum(x, 1, dtype="d"), rtol=1e-7)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    "body",
    [
        "s = 0.0  for t in 0:T { s += x(at(t))  y(t) = s }",
        "y(t) = x(t)  for t in 0:T { y(at(t)) += 1 }",
        "y(t) = x(t)  for t in 0:T { y(t) += at(t) != 1 ? y(t - 1) : 0 }",
    ],
)
def test_a_bad_subscript_in_a_step_is_reported(body, fuse):
    kernel = tc.define(f"def f(float(T) x, int32(T) at) -> (y) {{ {body} }}", options={"schedule": {"fuse": fuse}})
    inputs = [np.ones(40, "f"), np.int32([40, *[1] * 39])]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    for run in (
        kernel.reference,
        lambda *xs: kernel(*xs, device="cpu"),
        lambda *xs: interpret(plan, choose(plan, {("fuse",): fuse}), xs),
    ):
        with pytest.raises(IndexError, match=r"a subscript of '[xy]'"):
            run(*inputs)


@pytest.mark.gpu
@pytest.mark.graph
def test_launches_in_each_step_are_captured_in_a_graph():
    torch = pytest.importorskip("torch")
    a, x = torch.rand(2, 5, 40, device="cuda")
    options = {"schedule": {"fuse": False}}
    LINEAR(a, x, options=options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        h = LINEAR(a, x, options=options)
    x.normal_()
    graph.replay()
    assert_matches_reference(LINEAR, [a, x], h)
