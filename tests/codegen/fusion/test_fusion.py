import random

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.planner.workspace import workspace
from tcjit.codegen.schedule import Schedule
from tests.harness.cases import H100, SMALL_GPU, assert_matches_reference, choose, interpret, plan_for, random_choice

PROGRAMS = {
    "epilogue": "(float(M, K) a, float(K, N) b) -> y { y(m, n) +=! a(m, k) * b(k, n)  y(m, n) = relu(y(m, n) - 1) }",
    "producer": "(float(M, K) a, float(K, N) b) -> y { t(m, k) = 2 * a(m, k)  y(m, n) +=! t(m, k) * b(k, n) }",
    "siblings": "(float(M, K) a) -> (v, s) { s(m) +=! a(m, k)  q(m) +=! a(m, k) * a(m, k)  v(m) = q(m) - s(m) * s(m) }",
    "independent": "(float(M, K) a, float(K, N) b) -> (y, z) { y(m) +=! a(m, k)  z(k, n) = b(k, n) + 1 }",
    "softmax": """(float(M, K) a) -> y {
        top(m) max=! a(m, k)  e(m, k) = exp(a(m, k) - top(m))  s(m) +=! e(m, k)  y(m, k) = e(m, k) / s(m) }""",
    "mlp": """(float(M, K) a, float(K, N) b, float(N, N) c) -> y {
        h(m, n) +=! a(m, k) * b(k, n)  h(m, n) = tanh(h(m, n))  y(m, o) +=! h(m, n) * c(n, o) }""",
}
PAIRWISE = {
    "nearest": "y(n) min=! d(n, m)",
    "gaussian": "g(n, m) = exp(-d(n, m))  y(n) +=! g(n, m) * c(m, 0)",
    "weighted": "g(n, m) = exp(-d(n, m))  y(n, o) +=! g(n, m) * c(m, o)",
    "log_sum_exp": "top(n) max=! d(n, m)  s(n) +=! exp(d(n, m) - top(n))  y(n) = log(s(n)) + top(n)",
    "total": "y +=! sqrt(d(n, m))",
}


def pairwise(name):
    distances = "d(n, m) +=! (x(n, k) - c(m, k)) * (x(n, k) - c(m, k))"
    return tc.define(f"def f(float(N, K) x, float(M, K) c) -> y {{ {distances}  {PAIRWISE[name]} }}")


def shapes_of(kernel, **sizes):
    program = kernel.__tcjit__.parsed.declared
    return [tuple(dim.hi.evaluate(sizes) for dim in program.tensors[name].box) for name in program.inputs]


def launches_and_workspace(plan, choice):
    kernels = plan.lower(choice)
    return len(kernels), workspace(plan, kernels)[1]


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_launch_and_no_workspace(name):
    kernel = tc.define(f"def f{PROGRAMS[name]}")
    plan = plan_for(kernel, shapes_of(kernel, M=256, K=64, N=32), H100)
    assert launches_and_workspace(plan, choose(plan)) == (1, 0)


@pytest.mark.parametrize("name", [*PROGRAMS, *PAIRWISE])
def test_fused_and_unfused_results_agree(name):
    kernel = tc.define(f"def f{PROGRAMS[name]}") if name in PROGRAMS else pairwise(name)
    rng = np.random.default_rng(0)
    inputs = [rng.random(shape, np.float32) for shape in shapes_of(kernel, M=37, K=5 if name in PAIRWISE else 70, N=43)]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    pinned = [choose(plan, Schedule({("fuse",): fuse})) for fuse in (True, False)]
    for choice in [*pinned, *(random_choice(random.Random(seed), plan) for seed in range(6))]:
        assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))


@pytest.mark.parametrize("name", PAIRWISE)
def test_pairwise_temporaries_are_never_stored_under_any_schedule(name):
    points = 10**6
    plan = plan_for(pairwise(name), [(points, 3), (points, 3)], H100)
    for choice in [choose(plan), *(random_choice(random.Random(seed), plan) for seed in range(10))]:
        assert launches_and_workspace(plan, choice)[1] <= 64 * points


def test_a_row_too_long_for_one_block_is_split_across_many():
    plan = plan_for(tc.define(f"def f{PROGRAMS['softmax']}"), [(1, 10**8)], H100)
    assert max(kernel.block.extent for kernel in plan.lower(choose(plan))) > H100.processors


def test_dead_temporaries_share_the_workspace():
    steps = " ".join(f"t{step + 1}(i, j) +=! t{step}(j, k) * t{step}(k, i)" for step in range(8))
    plan = plan_for(tc.define(f"def f(float(N, N) t0) -> t8 {{ {steps} }}"), [(2048, 2048)], H100)
    assert launches_and_workspace(plan, choose(plan, {("tensor_cores",): False})) == (8, 2 * 4 * 2048**2)
    assert list(choose(plan)) == [f"t{step + 1}.mma" for step in range(8)]  # a chain would repeat its products


@pytest.mark.gpu
@pytest.mark.large
def test_nearest_neighbours_among_a_million_points():
    inputs = list(np.random.default_rng(0).random((2, 10**6, 3), np.float32))
    kernel = pairwise("nearest")
    assert_matches_reference(kernel, inputs, kernel(*inputs, device="cuda"), most_terms=10**6)


@pytest.mark.parametrize("dtype", ["double", "int64"])
def test_a_position_among_64_bit_values_inside_another_reduction(dtype, device):
    kernel = tc.define(f"""def f({dtype}(N, K) x, {dtype}(M, K) c) -> y {{
        at(n, m) argmax=! x(n, k) - c(m, k)
        y(n) +=! at(n, m)
    }}""")
    x, c = np.random.default_rng(0).integers(-999, 999, (2, 100, 4)).astype(dtype)
    assert kernel(x, c, device=device).tolist() == (x[:, None] - c).argmax(2).sum(1).tolist()
