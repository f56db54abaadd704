"""Rows that a cluster of blocks shares, and reductions down the columns in the same pass as the rows."""

import random
from dataclasses import replace

import pytest

import tcjit as tc
from tcjit.codegen.cost.gpu import estimate_us
from tcjit.codegen.device import GPU_MODELS
from tcjit.codegen.families.defaults import ranked_seeds
from tcjit.codegen.families.fused import family as fused
from tcjit.codegen.families.fused.columns import ColumnsFamily
from tcjit.codegen.fusion import grouping
from tcjit.codegen.planner import columns
from tcjit.codegen.schedule import Schedule
from tcjit.runtime.binaries import build, toolchain
from tcjit.runtime.cuda.device import gpu
from tests.harness.cases import (
    H100,
    SMALL_GPU,
    as_options,
    assert_matches_reference,
    choose,
    interpret,
    on_gpu,
    plan_for,
    random_call,
    random_schedule,
)

WITH_CLUSTERS = replace(SMALL_GPU, compute_capability=(9, 0), processors=32)

SOFTMAX = """def f(float(N,D) x) -> (y) {
    top(n) max=! x(n,d)  total(n) +=! exp(x(n,d) - top(n))  y(n,d) = exp(x(n,d) - top(n)) / total(n) }"""
NORM_BACKWARD = """def f(bfloat16(N,D) x, float(D) gain, bfloat16(N,D) dy) -> (dx, dgain, dbias) {
    sq(n) +=! float(x(n,d)) * x(n,d)  dot(n) +=! dy(n,d) * gain(d) * x(n,d)  r(n) = rsqrt(sq(n) / D + 0.1)
    dx(n,d) = r(n) * (dy(n,d) * gain(d) - x(n,d) * r(n) * r(n) * dot(n) / D)
    dgain(d) +=! float(dy(n,d)) * x(n,d) * r(n)  dbias(d) +=! float(dy(n,d)) }"""
ALONG_ROWS = {
    "softmax": SOFTMAX,
    "norm": """def f(half(B,N,D) x) -> (y, mean) {
        mean(b,n) +=! float(x(b,n,d)) / D  sq(b,n) +=! (x(b,n,d) - mean(b,n)) * (x(b,n,d) - mean(b,n))
        y(b,n,d) = (x(b,n,d) - mean(b,n)) * rsqrt(sq(b,n) + 1) }""",
    "narrow": "def f(int8(N,D) x) -> (y) { top(n) max=! x(n,d)  y(n,d) = x(n,d) == top(n) }",
    "argmax": "def f(float(N,D) x) -> (y) { at(n) argmax=! x(n,d)  y(n,d) = d == at(n) ? 0 : x(n,d) }",
    "kept": """def f(double(N,D) x) -> (y, z) {
        s(n) +=! x(n,d)  z(n,d) = x(n,d) * s(n)  y(n,d) = z(n,d) + z(n, D - 1 - d) }""",
}
ALONG_BOTH = {
    "norm_backward": NORM_BACKWARD,
    "margins": "def f(float(N,D) x) -> (r, c) { r(n) +=! x(n,d)  c(d) +=! x(n,d) }",
    "extremes": "def f(int32(B,N,D) x) -> (r, c) { c(d) min=! x(b,n,d)  r(b,n) max=! x(b,n,d) }",
    "of_a_result": """def f(float(N,D) x) -> (y, c) {
        s(n) +=! x(n,d) * x(n,d)  y(n,d) = x(n,d) / (1 + s(n))  c(d) +=! y(n,d) }""",
    "per_batch": "def f(float(B,N,D) x) -> (r, c) { r(b,n) +=! x(b,n,d)  c(b,d) +=! x(b,n,d) * x(b,n,d) }",
    "two_axes": "def f(float(N,B,D) x) -> (c) { s(n) max=! x(n,b,d)  c(b,d) +=! exp(x(n,b,d) - s(n)) }",
    "across": "def f(float(D,N) x) -> (s, c) { s(n) +=! x(d,n)  c(d) argmax=! x(d,n) * s(n) }",
}


def in_clusters(source, text, device):
    kernel, inputs, plan = random_call(source, text, device, {"B": (1, 2), "N": (2, 3, 6), "D": (33, 256, 700, 1001)})
    [family] = (each for each in plan.families.values() if isinstance(each, fused.FusedFamily))
    schedule = family.repair(random_schedule(source, family) | {("cluster",): source.randint(2, 8)})
    return kernel, inputs, plan, {family.name: schedule}


def with_columns(source, text, device):
    for _ in range(10):  # some layouts keep the columns' axes apart
        sizes = {"B": (2, 3), "N": (33, 64, 75), "D": (5, 32, 72, 130)}
        kernel, inputs, plan = random_call(source, text, device, sizes)
        for family in (each for each in plan.families.values() if isinstance(each, ColumnsFamily)):
            split = {("split",): source.choice((1, 2, 5, 64))}
            return kernel, inputs, plan, {family.name: family.repair(random_schedule(source, family) | split)}
    raise AssertionError("no kernel takes both rows and columns")


def run_on_gpu(kernel, inputs, choice):
    options = as_options(choice)
    arrays = [on_gpu(each) for each in inputs]
    first, again = (kernel.__tcjit__.run(arrays, options=options, device=0) for _ in range(2))
    assert [tc.to_numpy(each).tobytes() for each in first] == [tc.to_numpy(each).tobytes() for each in again]
    return first


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(fused, "_LONG_ROW", 0)
    monkeypatch.setattr(columns, "_LEAST_ROWS", 0)
    monkeypatch.setattr(grouping, "_MAX_POINTS_IN_ONE_BLOCK", 0)


CASES = [
    pytest.param(draw, text, id=name)
    for draw, texts in [(in_clusters, ALONG_ROWS), (with_columns, ALONG_BOTH)]
    for name, text in texts.items()
]


@pytest.mark.parametrize(("draw", "text"), CASES)
def test_random_schedules_in_the_interpreter(draw, text, at_any_size):
    for seed in range(4):
        kernel, inputs, plan, choice = draw(random.Random(seed), text, WITH_CLUSTERS)
        assert choose(plan, Schedule.from_nested(as_options(choice)["schedule"])) == choice
        assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("draw", "text"), CASES)
def test_random_schedules_on_a_gpu(draw, text, seed, at_any_size):
    if draw is in_clusters and not gpu(0).model.has_clusters:
        pytest.skip("no clusters")
    kernel, inputs, _, choice = draw(random.Random(seed), text, gpu(0).model)
    assert_matches_reference(kernel, inputs, run_on_gpu(kernel, inputs, choice))


def wide_loads(plan, choice):
    """In the PTX of the first kernel."""
    pytest.importorskip("numba_cuda")
    return toolchain.to_ptx(build.job_for(plan.lower(choice)[0], plan, fast_math=False)).count("ld.global.nc.v4")


def test_a_cluster_reads_a_long_row_once():
    plan = plan_for(tc.define(SOFTMAX), [(512, 150_000)], H100)
    schedule = next(each for each in ranked_seeds(plan.families["top.pair+y"]) if each.number("cluster") > 1)
    assert wide_loads(plan, {"top.pair+y": schedule}) == schedule.number("top.pair", "repeat", "d")


def test_rows_and_columns_share_their_loads():
    plan = plan_for(tc.define(ALONG_BOTH["margins"]), [(16384, 4096)], H100)
    [(name, schedule)] = (choice := choose(plan)).items()
    assert name == "r+c.columns"
    assert wide_loads(plan, choice) == schedule.number("r", "repeat", "d") * schedule.number("r", "repeat", "n")


def test_a_gpu_without_clusters_has_no_such_knob():
    plan = plan_for(tc.define(SOFTMAX), [(512, 150_000)], GPU_MODELS["A100"])
    with pytest.raises(tc.ScheduleError, match="no knob 'cluster'"):
        choose(plan, {("top.pair+y", "cluster"): 4})


def test_a_winner_without_the_knob_keeps_its_single_blocks():
    plan = plan_for(tc.define(SOFTMAX), [(512, 150_000)], H100)
    [(name, schedule)] = choose(plan, {("top.pair+y", "cluster"): 1}).items()
    older = Schedule({path: value for path, value in schedule.items() if path != ("cluster",)})
    assert choose(plan, winners={name: older}) == {name: schedule}


def test_separate_kernels_are_still_on_offer():
    plan = plan_for(tc.define(NORM_BACKWARD), [(16384, 4096), (4096,), (16384, 4096)], H100)
    assert list(choose(plan)) == ["r+dx+dbias.columns"]
    assert list(choose(plan, {("fuse",): False})) == ["r", "dx", "dbias"]
    winners = choose(plan, {("r+dx", "rows"): 1})
    assert list(winners) == ["r+dx", "dbias"]
    assert choose(plan, winners=winners) == winners


@pytest.mark.parametrize("read", ["s(N - 1 - n)", "s(n) * s(0)", "s(d)"])
def test_columns_that_read_other_rows_wait_for_them(read):
    text = f"def f(float(N,N) x) -> (s, c) {{ s(n) +=! x(n,d)  c(d) +=! x(n,d) * {read} }}"
    plan = plan_for(tc.define(text), [(4096, 4096)], H100)
    assert not any(isinstance(each, ColumnsFamily) for each in plan.families.values())


def test_a_fused_kernel_is_given_up_only_if_it_would_lose():
    text = "def f(float(N, K) x, float(K, K) w) -> y { t(n, j) +=! x(n, k) * w(k, j)  y(n, i) +=! t(n, j) * w(j, i) }"
    family = plan_for(tc.define(text), [(64, 256), (256, 256)], H100).families["t+y"]
    best_us = estimate_us(family.lower(ranked_seeds(family)[0]), H100)
    assert family.is_slower_than(best_us / 4)
    assert not family.is_slower_than(best_us)
