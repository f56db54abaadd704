"""The best K of costly scores, which are stored whole or a strip of rows at a time."""

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.loops import scores
from tcjit.codegen.planner.workspace import workspace
from tcjit.codegen.translate import ranking
from tests.harness.cases import H100, SMALL_GPU, assert_matches_reference, choose, interpret, plan_for

SCORES = "def f({0}(N, D) q, {0}(M, D) x) -> ({1}) {{ s(n, m) +=! q(n, d) * x(m, d)\n{2} }}"
BEST = "at(n, r) argmax=! s(n, m) where r ranks 0:3\n"
CASES = {
    "both": ("top, at", BEST + "top(n, r) max=! s(n, m) where r ranks 0:3"),
    "picked": ("y", BEST + "y(n, r) = half(s(n, at(n, r)))"),
    "normalised": (
        "y, at, z",
        """top(n) max=! s(n, m)  z(n) +=! exp(s(n, m) - top(n))  log_z(n) = top(n) + log(z(n))
        p(n, m) = s(n, m) - log_z(n)  at(n, r) argmax=! s(n, m) where r ranks 0:3  y(n, r) = p(n, at(n, r))""",
    ),
    "causal": ("at", "at(n, r) argmax=! s(n, m) where m in 0:n + 1, r ranks 0:3"),
    "columns_too": ("at, y", BEST + "y(m) +=! s(n, m)"),
    "along_rows": ("at", "at(m, r) argmin=! s(n, m) where r ranks 0:2"),
    "written_again": ("at", BEST + "at(n, r) = at(n, r) + 1"),
    "read_outside": ("at, y", "top(n) max=! s(n, m)  p(n, m) = s(n, m) - top(n)  y(n) = top(n) + top(0)\n" + BEST),
}
UNCUT = {"both_ways": ("at, back", BEST + "back(m, r) argmax=! s(n, m) where r ranks 0:3")}


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(ranking, "_COSTLY_TERMS", 2)
    monkeypatch.setattr(ranking, "_COSTLY_WORK", 0)
    monkeypatch.setattr(scores, "_SMALL_BYTES", 0)
    monkeypatch.setattr(scores, "AFFORDABLE_EXCESS", 1)


@pytest.mark.parametrize("name", CASES | UNCUT)
def test_values(name, at_any_size, device):
    kernel, rng = tc.define(SCORES.format("float", *(CASES | UNCUT)[name])), np.random.default_rng(0)
    inputs = [rng.integers(-3, 4, shape).astype("f") for shape in [(53, 3), (59, 3)]]  # with many ties
    plan = plan_for(kernel, inputs, SMALL_GPU)
    assert any(".strip" in each for each in plan.families) == (name in CASES)
    assert_matches_reference(kernel, inputs, kernel(*inputs, device=device))
    assert_matches_reference(kernel, inputs, interpret(plan, choose(plan), inputs))


def test_a_router_multiplies_on_the_tensor_cores():
    plan = plan_for(tc.define(SCORES.format("bfloat16", "at", BEST)), [(16384, 2048), (256, 2048)], H100)
    assert list(choose(plan)) == ["s.mma", "at.keys", "at"]


@pytest.mark.parametrize("name", ["both", "normalised", "causal"])
def test_a_search_holds_one_strip_of_its_scores(name):
    plan = plan_for(tc.define(SCORES.format("half", *CASES[name])), [(32768, 128), (65536, 128)], H100)
    kernels = plan.lower(choose(plan))
    assert any(each.name.endswith(".strip.mma") for each in kernels)
    assert workspace(plan, kernels)[1] < 3 * ranking.STRIP_BYTES


@pytest.mark.parametrize("length", [2048, 65536])
def test_a_window_takes_only_its_own_scores(length):
    best = "at(n, r) argmax=! s(n, m) where n in 0:N, m in n:min(n + 64, M), r ranks 0:3"
    plan = plan_for(tc.define(SCORES.format("half", "at", best)), [(length, 128)] * 2, H100)
    assert list(choose(plan)) == ["at.keys", "at"]


def test_short_distances_are_never_stored():
    plan = plan_for(tc.define(SCORES.format("float", "at", BEST)), [(4096, 8), (4096, 8)], H100)
    assert list(choose(plan)) == ["at.keys", "at"]
