import random

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.planner.workspace import workspace
from tcjit.codegen.schedule import Schedule
from tcjit.support.graph import walk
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


@pytest.mark.parametrize(
    ("between", "second", "launches"),
    [("", "y(at(1, e)) += 2 * x(e)", 2), ("", "y(at(1, 0)) += x(0)", 3), ("z(n) = y(n)", "y(at(1, e)) += x(e)", 4)],
    ids=["together", "one_array", "read_between"],
)
def test_scatters_into_one_target_need_no_copies(between, second, launches):
    kernel = tc.define(f"""def f(float(E) x, int32(2, E) at) -> (y{", z" * bool(between)}) {{
        y(n) = 1.0 where n in 0:9  y(at(0, e)) += x(e)  {between}  {second} }}""")
    rng = np.random.default_rng(0)
    inputs = [rng.random(300, np.float32), rng.integers(0, 9, (2, 300), np.int32)]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    assert len(plan.lower(choose(plan))) == launches
    for choice in [choose(plan), *(random_choice(random.Random(seed), plan) for seed in range(3))]:
        assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))


def test_small_powers_keep_their_special_values():
    exponents = [3, 8, -1, -2, -7, 0.5, -0.5, 1.5, -2.5]
    lines = "  ".join(f"y{at}(i) = pow(x(i), {each})" for at, each in enumerate(exponents))
    kernel = tc.define(f"def f(float(N) x) -> ({', '.join(f'y{at}' for at in range(len(exponents)))}) {{ {lines} }}")
    x = np.array([0, 1.7, 1e-30, 1e-44, 1e30, 3.4028235e38, np.inf, np.nan], np.float32)
    plan = plan_for(kernel, [x := np.concatenate([x, -x])], SMALL_GPU)
    for exponent, got in zip(exponents, interpret(plan, choose(plan), [x]), strict=True):
        with np.errstate(all="ignore"):
            expected = np.power(x.astype(np.float64), np.full(len(x), exponent)).astype(np.float32)
        np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-44)
        assert (np.signbit(got) == np.signbit(expected))[expected == expected].all()


def test_a_masked_quotient_does_not_divide_zero():
    kernel = tc.define("""def f(float(N) x, float(N) w) -> y {
        t(i) = x(i) > 0.5 ? x(i) + 1 : 0.0  y(i) = x(i) > 0.5 ? 3 * t(i) / w(i) : 0.0 }""")
    inputs = list(np.random.default_rng(0).random((2, 40), np.float32))
    plan = plan_for(kernel, inputs, SMALL_GPU)
    [write] = plan.families["y"].stage.root.writes
    assert sum(getattr(node, "name", "") == "select" for node in walk([write.value])) == 1
    assert_matches_reference(kernel, inputs, interpret(plan, choose(plan), inputs))


def test_sums_into_slices_share_one_sweep():
    kernel = tc.define("""def f(float(N, 2) p) -> (float(N, 2) y) {
        w(i, j) = exp(-p(i, 0) * p(j, 1))  y(i, 0) +=! w(i, j) * p(j, 0)  y(i, 1) += w(i, j) * p(j, 1) }""")
    plan = plan_for(kernel, [(4096, 2)], H100)
    sweeps = [sweep for name in choose(plan, {("fuse",): False}) for sweep in plan.families[name].stage.root.inner]
    assert [len(each.reductions) for each in sweeps] == [2]
