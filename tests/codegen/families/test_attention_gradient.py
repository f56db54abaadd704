import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.planner.workspace import workspace
from tcjit.codegen.schedule import Schedule
from tests.harness.cases import H100, assert_matches_reference, choose, interpret, plan_for

ATTENTION = """def attention(half(H, S, D) Q, half(H, T, D) K, half(H, T, D) V) -> (O) {{
    Dot(h, s, t) +=! float(Q(h, s, d)) * float(K(h, t, d))
    Score(h, s, t) = {}
    Top(h, s) max=! Score(h, s, t)
    P(h, s, t) = exp(Score(h, s, t) - Top(h, s))
    Sum(h, s) +=! P(h, s, t)
    Acc(h, s, d) +=! float(half(P(h, s, t))) * float(V(h, t, d))
    O(h, s, d) = half(Acc(h, s, d) / Sum(h, s))
}}"""
SCORES = ["Dot(h, s, t) / 4", "t <= s ? Dot(h, s, t) / 4 : -inf"]


def inputs(*shape):
    return list(np.random.default_rng(0).normal(size=(4, *shape)).astype(np.float16))


@pytest.mark.parametrize("score", SCORES)
def test_the_backward_pass_stores_no_matrix_of_scores(score):
    plan = plan_for(tc.define(ATTENTION.format(score)).grad(), [(64, 2048, 64)] * 4, H100)
    assert workspace(plan, plan.lower(choose(plan)))[1] < 64 * 2048 * 2048 / 4


def test_its_chains_in_the_interpreter():
    gradient, given = tc.define(ATTENTION.format(SCORES[1])).grad(), inputs(1, 150, 16)
    plan = plan_for(gradient, given, H100)
    choice = choose(plan, Schedule.from_nested({"fuse": True, "tensor_cores": True}))
    assert "dQ.chain" in choice
    assert_matches_reference(gradient, given, interpret(plan, choice, given))


@pytest.mark.gpu
@pytest.mark.parametrize("score", SCORES)
def test_its_chains_on_the_gpu(score):
    gradient, given = tc.define(ATTENTION.format(score)).grad(), inputs(2, 700, 32)
    assert_matches_reference(gradient, given, gradient(*given, device="cuda"))
