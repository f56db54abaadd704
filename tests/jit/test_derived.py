"""Derived programs, compiled."""

import pickle
from random import Random

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.planner.workspace import workspace
from tests.harness.cases import H100, SMALL_GPU, assert_matches_reference, choose, interpret, plan_for, random_choice
from tests.harness.differences import differentiable_case, random_seeds

NEAREST = """def nearest(float(N, D) X, float(M, D) C) -> (Best) {
    Dist(n, m) +=! (X(n, d) - C(m, d)) * (X(n, d) - C(m, d))
    Best(n) min=! Dist(n, m)
}"""
KERNEL_SUM = """def kernel_sum(float(N, D) X, float(M, D) C, float(M) W) -> (Y) {
    Dist(n, m) +=! (X(n, d) - C(m, d)) * (X(n, d) - C(m, d))
    K(n, m) = exp(-Dist(n, m))
    Y(n) +=! K(n, m) * W(m)
}"""
SOFTMAX = """def softmax(float(N, D) X) -> (Y) {
    Top(n) max=! X(n, d)
    Sum(n) +=! exp(X(n, d) - Top(n))
    Y(n, d) = exp(X(n, d) - Top(n)) / Sum(n)
}"""


def gradient_case(seed):
    case = differentiable_case(Random(seed), in_double=False)
    return case.kernel.grad(), [*case.inputs, *random_seeds(case.kernel, case.inputs, np.random.default_rng(seed))]


@pytest.mark.parametrize("seed", range(8))
def test_gradients_of_random_programs_in_the_interpreter(seed):
    gradient, inputs = gradient_case(seed)
    plan = plan_for(gradient, inputs, SMALL_GPU)
    assert_matches_reference(gradient, inputs, interpret(plan, random_choice(Random(seed), plan), inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8, 24))
def test_gradients_of_random_programs_on_the_gpu(seed):
    gradient, inputs = gradient_case(seed)
    assert_matches_reference(gradient, inputs, gradient(*inputs, device="cuda"))


def test_every_row_keeps_its_gradient_however_its_terms_round(device):
    rng = np.random.default_rng(0)
    x, centres = rng.normal(size=(300, 37)).astype(np.float32), rng.normal(size=(20, 37)).astype(np.float32)
    tripled, nearest = np.tile(centres, (3, 1)), ((x[:, None] - centres) ** 2).sum(2).argmin(1)
    found, of_centres = tc.define(NEAREST).grad()(x, tripled, np.ones(300, np.float32), device=device)
    np.testing.assert_allclose(found, 2 * (x - centres[nearest]), atol=1e-5)
    np.testing.assert_allclose(of_centres, np.tile(of_centres[:20], (3, 1)), atol=1e-5)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        (NEAREST, [(40000, 64), (40000, 64), (40000,)]),
        (NEAREST, [(8000, 3), (8000, 3), (8000,)]),
        (KERNEL_SUM, [(8000, 3), (8000, 3), (8000,), (8000,)]),
    ],
)
def test_a_large_temporary_is_recomputed(text, shapes):
    plan = plan_for(tc.define(text).grad(), shapes, H100)
    assert max(place.buffer.size for place in plan.layouts.values()) == np.prod(shapes[0])


def test_the_gradient_of_softmax_is_one_launch_that_stores_nothing():
    plan = plan_for(tc.define(SOFTMAX).grad(), [(8192, 1024)] * 2, H100)
    kernels = plan.lower(choose(plan))
    assert (len(kernels), workspace(plan, kernels)[1]) == (1, 0)


def test_products_of_16_bit_matrices_have_such_products_as_gradients():
    gradient = tc.define("""def f(half(M, K) X, half(N, K) W, half(N) B) -> (Y) {
        T(m, n) +=! float(X(m, k)) * float(W(n, k))
        Y(m, n) = half(tanh(T(m, n) + B(n)))
    }""").grad("X", "W")
    program = gradient.__tcjit__.parsed.declared
    sums = [statement.value for statement in program.statements if statement.reduced]
    assert [[factor.operands[0].dtype.is_narrow for factor in value.operands] for value in sums] == [[True, True]] * 3


def test_dynamic_sizes_stay_dynamic():
    forward = tc.define("def f(float(N) x, float(K) w) -> y { y(i) +=! x(i + k) * w(k) }", dynamic="N")
    gradient = pickle.loads(pickle.dumps(forward.grad("w")))
    for length in (20, 21, 27):
        found = gradient(*(np.ones(each, np.float32) for each in (length, 3, length - 2)))
        assert found.tolist() == [length - 2] * 3
    assert sum(map(len, gradient.__tcjit__.compiler.executables.values())) == 1


@pytest.mark.parametrize("reducer", ["max", "min", "+", "*"])
@pytest.mark.parametrize("first", ["t(n, m) = a(n) * b(m) + 1", "t(n, m) +=! (a(k) * b(m) + a(n))"])
def test_the_gradient_of_an_empty_range_is_zero(first, reducer, device):
    text = f"def best(float(N) a, float(M) b) -> (y) {{ {first}  y(n) {reducer}=! t(n, m) }}"
    gradient, ones = tc.define(text, dynamic="M").grad(), np.ones(2, np.float32)
    for kernel in (gradient, tc.define(str(gradient))):
        kernel(ones, ones[:1], ones, device=device)
        assert [tc.to_numpy(each).tolist() for each in kernel(ones, ones[:0], ones, device=device)] == [[0, 0], []]
    assert [each.tolist() for each in gradient.reference(ones, ones[:0], ones)] == [[0, 0], []]
