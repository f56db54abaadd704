"""Work that moves into a product's own kernel: an update in place, and the activation that the next product reads."""

import random

import pytest

import tcjit as tc
from tcjit.codegen.planner.workspace import workspace
from tests.harness.cases import (
    H100,
    assert_matches_reference,
    choose,
    plan_for,
    random_schedule,
)
from tests.harness.contractions import Problem, tensor_choice
from tests.harness.places import WHERE, run_chosen

UPDATES = {
    "even": Problem("half(128,64) A, half(64,64) B, float(128,64) C", "C(m,n) += float(A(m,k)) * B(n,k)", results="C"),
    "uneven": Problem("half(70,300) A, half(45,300) B, half(70,45) C", "C(m,n) += A(m,k) * B(n,k)", results="C"),
    "decayed": Problem(
        "float(3,40,72) A, float(3,72,24) B, float(3,40,24) C",
        "S(b,m,n) +=! A(b,m,k) * B(b,k,n)  C(b,m,n) = 0.9 * C(b,m,n) + S(b,m,n)",
        results="C",
    ),
}
MLP = """def f(bfloat16(T,D) X, bfloat16(F,D) Up, bfloat16(F) Bias, bfloat16(E,F) Down) -> (Y) {{
    H(t,f) +=! X(t,d) * Up(f,d)  {}  Y(t,e) +=! {} * Down(e,f) }}"""
SPELLINGS = [
    ("A(t,f) = bfloat16(gelu(H(t,f) + Bias(f)))", "A(t,f)"),
    ("A(t,f) = gelu(H(t,f) + Bias(f))", "bfloat16(A(t,f))"),
    ("", "bfloat16(gelu(H(t,f) + Bias(f)))"),
]


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("name", UPDATES)
def test_a_product_adds_to_its_target_in_place(name, where):
    kernel, inputs, draw = UPDATES[name].kernel(), UPDATES[name].inputs(), random.Random(name + where)
    results = run_chosen(kernel, inputs, where, lambda plan: {"C.mma": random_schedule(draw, plan.families["C.mma"])})
    assert_matches_reference(kernel, inputs, results)


def test_that_takes_one_kernel_and_no_workspace():
    text = "def f(half(M,K) A, half(N,K) B, float(M,N) C) -> (C) { C(m,n) += float(A(m,k)) * B(n,k) }"
    plan = plan_for(tc.define(text), [(4096, 512), (2048, 512), (4096, 2048)], H100)
    [kernel] = plan.lower(choose(plan))
    assert workspace(plan, [kernel])[1] == 0


def test_a_product_of_its_own_target_is_not_written_in_place():
    problem = Problem("half(64,64) B, half(64,64) C", "S(m,n) +=! C(m,k) * B(n,k)  C(m,n) += S(m,n)", results="C")
    plan = plan_for(problem.kernel(), problem.inputs(), H100)
    assert "C.mma" not in plan.families and "C.new.mma" in plan.families


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_two_layers_take_two_kernels_however_they_are_spelled(spelling):
    plan = plan_for(tc.define(MLP.format(*spelling)), [(8192, 768), (3072, 768), (3072,), (768, 3072)], H100)
    kernels = plan.lower(choose(plan))
    assert len(kernels) == 2 and workspace(plan, kernels)[1] < 1.01 * 2 * 8192 * 3072


@pytest.mark.parametrize("where", WHERE[1:])
def test_an_activation_in_the_first_product(where):
    problem = Problem(
        "half(40,64) X, half(72,64) Up, half(72) Bias, half(260,72) Down",
        "H(t,f) +=! X(t,d) * Up(f,d)  Y(t,e) +=! half(relu(H(t,f) + Bias(f))) * Down(e,f)",
    )

    def choice_for(plan):
        choice = tensor_choice(random.Random(where), plan, fuse=False)
        assert "Y.rounded0.mma" in choice
        return choice

    assert_matches_reference(
        problem.kernel(), problem.inputs(), run_chosen(problem.kernel(), problem.inputs(), where, choice_for)
    )
