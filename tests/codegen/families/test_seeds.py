"""Seeds follow from which axes each read lacks or slides along."""

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.families.tiled.seeds.access_pattern import AccessPattern
from tcjit.codegen.families.tiled.seeds.reuse import reuse_drafts
from tests.harness.cases import H100, SMALL_GPU, assert_matches_reference, choose, interpret, plan_for

WINDOWS = """def f(float(H, W, D) a, float(R, S, D) b) -> (y) {
    y(i, j, p, q) +=! a(i, j, d) * b(i + p, j + q, d) where p in 0:5, q in 0:5, i in 0:H, j in 0:W }"""
FILTER_GRADIENT = "def f(float(N, H) x, float(N, W) g) -> (y) { y(p) +=! x(n, w + p) * g(n, w) }"


def test_a_window_over_two_images_slides_in_registers_and_stores_along_threads():
    plan = plan_for(tc.define(WINDOWS), [(512, 512, 32), (516, 516, 32)], H100)
    [schedule] = choose(plan).values()
    assert schedule["width", "p"] == schedule["threads", "q"] == 5
    assert schedule["width", "i"] > 1
    assert schedule["shared", "b"]


def test_a_filter_down_long_rows_slides_in_registers():
    kernel = tc.define("def f(float(T, A) x, float(K) w) -> (y) { y(t, a) +=! x(t + k, a) * w(k) }")
    [schedule] = choose(plan_for(kernel, [(4096, 4096), (13,)], H100)).values()
    assert schedule["width", "t"] > 1


def test_threads_follow_the_computed_subscript_of_a_scatter():
    kernel = tc.define("""def f(float(C, W) x) -> (y) {
        y(c, v) = 0.0 where c in 0:C, v in 0:W  y(c, min(int32(w * 0.7), W - 1)) += x(c, w) }""")
    family = plan_for(kernel, [(4096, 512)], H100).families["y.scatter"]
    assert all(each["threads", "w"] >= 32 and each["width", "w"] == 1 for each in family.seeds())


@pytest.mark.parametrize(
    ("text", "shapes"),
    [(WINDOWS, [(6, 9, 8), (10, 13, 8)]), (FILTER_GRADIENT, [(5, 67), (5, 61)])],
    ids=["windows", "filter_gradient"],
)
def test_every_grown_tile_is_right(text, shapes):
    kernel, rng = tc.define(text), np.random.default_rng(0)
    inputs = [rng.random(shape, np.float32) for shape in shapes]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    [family] = plan.families.values()
    grown = {family.repair(each.schedule) for each in reuse_drafts(family.stage, AccessPattern(family.stage), None)}
    assert len(grown) > 1
    for schedule in grown:
        assert_matches_reference(kernel, inputs, interpret(plan, {family.name: schedule}, inputs))
