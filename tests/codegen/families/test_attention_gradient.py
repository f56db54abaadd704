import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.planner.workspace import workspace
from tcjit.codegen.schedule import Schedule
from tcjit.jit.derived import derive, for_training
from tcjit.tune.training import result_placeholders
from tests.harness.cases import H100, assert_matches_reference, bind, choose, interpret, plan_for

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


@pytest.mark.parametrize("width", [64, 128])
def test_training_takes_one_chain_forward_and_two_back_that_skip_masked_tiles(width):
    function, shapes = tc.define(ATTENTION.format(SCORES[1])).__tcjit__, [(32, 4096, width)] * 3
    forward = for_training(function, function.parsed.describe(shapes), "QKV", None)
    backward = derive(function, None, saved=forward.saves.statements)
    further = result_placeholders(bind(tc.Kernel(forward), shapes))
    assert [each.shape for each in further[1:]] == [(32, 4096), (32, 4096), shapes[0]]
    for kernel, given, count in ((forward, shapes, 1), (backward, [*shapes, *further], 2)):
        chains = [x for name, x in choose(plan_for(tc.Kernel(kernel), given, H100)).items() if name.endswith(".chain")]
        assert [(each[("skip_masked",)], each[("instruction",)]) for each in chains] == [(True, "wgmma")] * count


def with_a_bias(*shape):
    text = ATTENTION.format("t <= s ? Dot(h, s, t) / 4 + Bias(s, t) : -inf").replace(" V)", " V, half(S, T) Bias)")
    given = inputs(*shape)
    return tc.define(text).grad(), [*given[:3], inputs(shape[1], shape[1])[0], given[3]]


def test_a_bias_that_a_batch_shares_stores_no_scores():
    text = ATTENTION.format("Dot(h, s, t) + Bias(s, t)").replace(" V)", " V, half(S, T) Bias)")
    plan = plan_for(tc.define(text).grad(), [*[(64, 1024, 64)] * 3, (1024, 1024), (64, 1024, 64)], H100)
    assert workspace(plan, plan.lower(choose(plan)))[1] < 64 * 1024 * 1024


def test_its_chains_in_the_interpreter():
    gradient, given = with_a_bias(2, 150, 16)
    plan = plan_for(gradient, given, H100)
    choice = choose(plan, Schedule.from_nested({"fuse": True, "tensor_cores": True}))
    assert {"dQ.chain", "dBias.mma"} <= choice.keys()
    assert not [name for name in choice if name.startswith("P.")]
    assert_matches_reference(gradient, given, interpret(plan, choice, given))


@pytest.mark.gpu
@pytest.mark.parametrize("score", SCORES)
def test_its_chains_on_the_gpu(score):
    gradient, given = tc.define(ATTENTION.format(score)).grad(), inputs(2, 700, 32)
    assert_matches_reference(gradient, given, gradient(*given, device="cuda"))


@pytest.mark.gpu
def test_the_gradient_of_a_bias_on_the_gpu():
    gradient, given = with_a_bias(3, 700, 32)
    assert_matches_reference(gradient, given, gradient(*given, device="cuda"))
