"""Long sums, values that are computed twice, and quotients whose last bit shows."""

import random
import re

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.schedule import Schedule
from tcjit.runtime.binaries import build, toolchain
from tcjit.runtime.cpu.launch import cpu_model
from tests.harness.cases import (
    H100,
    SMALL_GPU,
    as_options,
    assert_matches_reference,
    choose,
    interpret,
    plan_for,
    random_case,
    random_choice,
)

COLUMN_SUM = "def total(float(N, C) x) -> (s) { s(c) +=! x(n, c) }"
PRODUCT = "def gram(float(K, M) a, float(K, N) b) -> (c) { c(m, n) +=! a(k, m) * b(k, n) }"
LOWEST = np.finfo(np.float32).min


def run(text, *inputs, device, **keywords):
    results = tc.define(text)(*inputs, device=device, **keywords)
    return tuple(map(tc.to_numpy, results)) if isinstance(results, tuple) else tc.to_numpy(results)


def like(value, *shape, dtype=np.float32):
    return np.full(shape, value, dtype)


@pytest.mark.parametrize(
    "schedule",
    [{}, {"split": 1}, {"split": 1, "lanes": "n"}, {"split": 1, "repeat": {"n": 100_000}, "unroll": False}],
    ids=str,
)
def test_a_long_sum_does_not_drift(schedule, device):
    schedule = schedule | ({"threads": {"n": 1}} if schedule and device == "cuda" else {})
    got = run(COLUMN_SUM, like(0.1, 1_000_003, 16), device=device, options={"schedule": schedule})
    np.testing.assert_allclose(got, 100_000.3, rtol=1e-5)


def test_a_sum_does_not_stall(device):
    count = "def count(float one) -> (s) { s +=! k >= 0 ? one : 0 where k in 0:50000000 }"
    assert run(count, 1.0, device=device, options={"schedule": {"split": 1}}) == 50_000_000


@pytest.mark.parametrize("schedule", [{}, {"split": 1}], ids=str)
@pytest.mark.parametrize(("depth", "side"), [(1_000_000, 16), (20_000, 256)])
def test_a_long_product_does_not_drift(depth, side, schedule, device):
    a, b = like(0.3, depth, side), like(0.7, depth, side)
    np.testing.assert_allclose(run(PRODUCT, a, b, device=device, options={"schedule": schedule}), depth * 0.21, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", [{}, {"parts": 1}, {"parts": 1, "instruction": "mma"}], ids=str)
def test_a_long_product_on_tensor_cores_does_not_drift(schedule):
    text = "def gram(half(M, K) a, half(N, K) b) -> (c) { c(m, n) +=! float(a(m, k)) * float(b(n, k)) }"
    a, b = like(0.3, 128, 1 << 20, dtype=np.float16), like(0.7, 256, 1 << 20, dtype=np.float16)
    got = run(text, a, b, device="cuda", options={"schedule": {"tensor_cores": True} | schedule})
    np.testing.assert_allclose(got, (1 << 20) * float(a[0, 0]) * float(b[0, 0]), rtol=1e-5)


@pytest.mark.gpu
def test_a_long_row_of_scores_does_not_drift():
    text = """def f(half(M, K) a, half(N, K) b) -> (y) {
        s(m, n) +=! float(a(m, k)) * float(b(n, k))
        y(m) +=! exp(s(m, n)) }"""
    a, b = like(0.25, 256, 16, dtype=np.float16), like(0.125, 1 << 21, 16, dtype=np.float16)
    got = run(text, a, b, device="cuda", options={"schedule": {"tensor_cores": True, "parts": 1, "fuse": True}})
    np.testing.assert_allclose(got, (1 << 21) * np.exp(0.5), rtol=1e-5)


def test_a_gradient_does_not_drift(device):
    layer = tc.define("def f(float(N, C) x, float(C) w, float(C) b) -> (y) { y(n, c) = x(n, c) * w(c) + b(c) }")
    x = like(0.1, 1_000_000, 8)
    got = layer.grad("w", "b")(x, x[0], x[0], x, device=device)
    np.testing.assert_allclose(list(map(tc.to_numpy, got)), [[1e4] * 8, [1e5] * 8], rtol=1e-5)


def test_a_crowded_scatter_does_not_drift(device):
    text = "def f(float(N) w, int32(N) at) -> (float(3) y) { y(at(i)) +=! w(i) }"
    got = run(text, like(0.1, 2_000_000), like(1, 2_000_000, dtype=np.int32), device=device)
    np.testing.assert_allclose(got, np.float32([0, 2e5, 0]), rtol=1e-5, strict=True)


@pytest.mark.parametrize(("values", "total"), [([np.inf], np.inf), ([np.inf, -np.inf], np.nan), ([3e38, 3e38], np.inf)])
def test_a_sum_in_blocks_keeps_infinities(values, total, device):
    x = like(1, 100_000, 16)
    x[100 : 1000 * len(values) : 1000] = np.float32(values)[:, None]
    np.testing.assert_array_equal(run(COLUMN_SUM, x, device=device, options={"schedule": {"split": 1}}), total)


@pytest.fixture
def short_blocks(monkeypatch):
    """So that sizes which suit the interpreter take every path."""
    for module in ("tiled.tiling", "tiled.lowering", "tiled.accumulators"):
        monkeypatch.setattr(f"tcjit.codegen.families.{module}.BLOCK_TERMS", 4)
    for module in ("tiled.tiling", "tensor.matmul"):
        monkeypatch.setattr(f"tcjit.codegen.families.{module}.LONGEST_PLAIN_SUM", 8)
    monkeypatch.setattr("tcjit.codegen.families.tiled.accumulators.MAX_PLAIN_BLOCKS", 8)
    monkeypatch.setattr("tcjit.codegen.families.tensor.emit.matmul._BLOCK_DEPTH", 128)


@pytest.mark.parametrize(
    "pins",
    [
        {"repeat": {"k": 2}},
        {"repeat": {"k": 13}, "unroll": False, "split": 2},
        {"repeat": {"k": 3}, "width": {"m": 2, "n": 2}, "shared_totals": True},
        {"repeat": {"k": 2}, "shared": {"a": "m"}, "double_buffer": True, "split": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("dynamic", [(), "K"])
def test_gpu_code_for_sums_in_blocks_takes_each_term_once(pins, dynamic, short_blocks):
    kernel, rng = tc.define(PRODUCT, dynamic=dynamic), np.random.default_rng(0)
    inputs = [rng.integers(-3, 4, (83, side)).astype(np.float32) for side in (4, 16)]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    choice = {"c": plan.families["c"].repair(Schedule.from_nested({"threads": {"n": 2}} | pins))}
    assert "End a block" in build.job_for(plan.lower(choice)[0], plan, False).source
    np.testing.assert_array_equal(interpret(plan, choice, inputs)[0], inputs[0].T @ inputs[1])


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_are_right_in_blocks(seed, short_blocks, own_cache):
    chance = random.Random(seed)
    case = next(each for each in iter(lambda: random_case(chance), None) if "+=" in each.text)
    for device in (SMALL_GPU, cpu_model()) if seed < 8 else (SMALL_GPU,):
        plan = plan_for(case.kernel, case.inputs, device)
        choice = random_choice(chance, plan)
        if device.is_gpu:
            results = interpret(plan, choice, case.inputs)
        else:
            results = case.kernel(*case.copies, options=as_options(choice))
        assert_matches_reference(case.kernel, case.inputs, results)


@pytest.mark.parametrize("instruction", ["mma", "wgmma"])
def test_gpu_code_for_tensor_core_sums_in_blocks_takes_each_term_once(instruction, short_blocks):
    kernel = tc.define("def f(half(M, K) a, half(N, K) b) -> (c) { c(m, n) +=! float(a(m, k)) * float(b(n, k)) }")
    inputs = [np.random.default_rng(side).integers(-3, 4, (side, 600)).astype(np.float16) for side in (64, 16)]
    plan = plan_for(kernel, inputs, H100)
    pins = {"instruction": instruction, "parts": 2, "block": {"depth": 64}}
    choice = {"c.mma": plan.families["c.mma"].repair(Schedule.from_nested(pins))}
    assert "totals" in build.job_for(plan.lower(choice)[0], plan, False).source
    np.testing.assert_array_equal(interpret(plan, choice, inputs)[0], inputs[0].astype("f") @ inputs[1].T)


SCALED = {
    "named": ("z(n, k) = x(n, k) * t", "z(n, k)", "z(n, k) - m(n)"),
    "written twice": ("", "x(n, k) * t", "t * x(n, k) - m(n)"),
    "scaled after": ("", "x(n, k)", "x(n, k) * t - m(n) * t"),
    "divided": ("", "x(n, k) / (1 / t)", "x(n, k) / (1 / t) - m(n)"),
    "named quotient": ("z(n, k) = x(n, k) / (1 / t)", "z(n, k)", "z(n, k) - m(n)"),
    "two products": ("z(n, k) = x(n, k) * t + x(n, k) * 0.013", "z(n, k)", "-m(n) + z(n, k)"),
    "library": ("z(n, k) = exp(x(n, k) * -2.5e-37) * t", "z(n, k)", "z(n, k) - m(n)"),
}


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("spelling", SCALED)
def test_a_recomputed_value_cancels_its_own_maximum(spelling, fuse, device):
    first, term, shifted = SCALED[spelling]
    text = f"""def softmax(float(N, K) x, float t) -> (y) {{
        {first}
        m(n) max=! {term}
        s(n) +=! exp({shifted})
        y(n, k) = exp({shifted}) / s(n) }}"""
    x = like(LOWEST, 16, 256) * np.linspace(0.5, 1, 16, dtype=np.float32)[:, None]
    got = run(text, x, 128**-0.5, device=device, options={"schedule": {"fuse": fuse}})
    np.testing.assert_array_equal(got, 1 / 256)


def test_a_cross_product_with_itself_is_zero(device):
    text = """def f(float(N) a, float(N) b) -> (y, z) {
        y(i, j) = a(i) * b(j) - a(j) * b(i)
        z(i, j) = a(i) * b(j) + a(j) * b(i) }"""
    y, z = run(text, *np.random.default_rng(0).standard_normal((2, 50), np.float32), device=device)
    np.testing.assert_array_equal(y, -y.T)
    np.testing.assert_array_equal(z, z.T)


@pytest.mark.parametrize("fast_math", [False, True])
def test_only_the_source_fuses(fast_math):
    pytest.importorskip("numba_cuda")
    text = "def f(float(N) a, float(N) b) -> (y, z) { y(i) = a(i) * a(i) + b(i)  z(i) = a(i) * b(i) - b(i) * b(i) }"
    plan = plan_for(tc.define(text), [(1,), (1,)], H100)
    [kernel] = plan.lower(choose(plan))
    operations = re.findall(
        r"(fma|mul|sub)(\.rn)?(?:\.ftz)?\.f32", toolchain.to_ptx(build.job_for(kernel, plan, fast_math))
    )
    assert sorted(operations) == [("fma", ".rn"), ("mul", ".rn"), ("mul", ".rn"), ("sub", ".rn")]


NEAREST = """def f(float(N, P, Q) x, float(M, P, Q) c) -> (ties) {
    d(n, m) +=! x(n, p, q) * c(m, q, p)
    best(n) max=! d(n, m)
    ties(n) +=! int32(d(n, m) == best(n)) }"""


@pytest.mark.parametrize("seed", range(4))
def test_a_recomputed_sum_has_the_same_bits_under_any_schedules(seed, device):
    kernel, rng = tc.define(NEAREST), np.random.default_rng(seed)
    inputs = [rng.standard_normal((rows, 7, 7), np.float32) for rows in (200, 100)]
    plan = plan_for(kernel, inputs, H100 if device == "cuda" else cpu_model())
    assert "d" not in plan.layouts
    options = as_options(random_choice(random.Random(seed), plan)) if seed else None
    np.testing.assert_array_equal(tc.to_numpy(kernel(*inputs, device=device, options=options)), 1)


@pytest.mark.parametrize("seed", range(4))
def test_gpu_code_for_a_recomputed_sum_keeps_its_order(seed):
    kernel, rng = tc.define(NEAREST), np.random.default_rng(seed)
    inputs = [rng.standard_normal((rows, 3, 3), np.float32) for rows in (30, 20)]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    [ties] = interpret(plan, random_choice(random.Random(seed), plan), inputs)
    assert_matches_reference(kernel, inputs, ties)
    np.testing.assert_array_equal(ties, 1)


@pytest.mark.parametrize(
    "body",
    [
        "y(k) = trunc(q(k))",
        "y(k) = int32(q(k))",
        "y(k) = int32(q(k) >= 1) + int32(q(k) >= 2)",
        "r(k) = fabs(-q(k))  s(k) = r(k) * 1  y(k) = floor(s(k))",
        "s(j) max=! k <= j ? q(k) : 0 where j in 0:K  y(j) = floor(s(j))",
        "s(j) +=! j == k ? q(k) : 0 where j in 0:K  y(j) = floor(s(j))",
        "y(k) = x(int32(q(k)) - 1) / 41",
        "y(k) = q(k) % 1 + k + 1",
        "s(k) = 0.0 where k in 0:K  s(1 - k) += q(1 - k)  y(k) = floor(s(k))",
    ],
)
def test_a_quotient_that_reaches_a_step_is_exact(body, device):
    text = f"def bucket(float(K) x, float width) -> (y) {{ q(k) = x(k) / width  {body} }}"
    assert run(text, np.float32([41, 82]), 41.0, device=device).tolist() == [1, 2]


def test_a_mean_that_reaches_a_step_divides_exactly(device):
    text = "def f(float(N, K) x) -> (y) { s(n) +=! x(n, k) / 41  y(n) = floor(s(n)) }"
    assert run(text, np.float32([[41, 0], [41, 41]]), device=device).tolist() == [1, 2]


def test_the_gradient_of_a_moving_mean_neither_divides_nor_checks_each_term():
    text = "def f(float(N) x) -> (y) { y(n) +=! x(n + k) * x(n + k) / 7 where k in 0:7 }"
    source = tc.define(text).grad().source((100,), (94,))
    code = [line for line in source.splitlines() if not line.lstrip().startswith("#")]
    assert [line for line in code if " / " in line or "fault" in line] == [] and "0.14285" in source


def test_a_smooth_quotient_still_takes_a_reciprocal():
    text = "def f(float(N, K) x, float(N) s) -> (y) { q(n, k) = x(n, k) / s(n)  y(n, k) = q(n, k) + 1 }"
    assert "float32(1.0) / " in tc.define(text).source((8, 64), (8,))


@pytest.mark.parametrize("scale", [1e20, 1e-25])
@pytest.mark.parametrize("power", ["pow(t, 5)", "t * t"])
def test_a_scaled_value_is_not_raised_to_a_power_before_it_is_scaled(power, scale, monkeypatch):
    monkeypatch.setattr("tcjit.codegen.fusion.factoring.LEAST_WORK", 0)
    product = tc.define(f"""def f(float(M, K) x, float(M) s, float(K, N) w) -> (y) {{
        y(m, n) +=! {power} * w(k, n) where t = x(m, k) / s(m) }}""")
    x, w = np.random.default_rng(0).uniform(0.5, 1, (2, 64, 64)).astype("f")
    inputs = [x * np.float32(scale), np.full(64, scale, "f"), w]
    plan = plan_for(product, inputs, H100)
    for pins in ({("tensor_cores",): True}, {("tensor_cores",): False}):
        assert_matches_reference(product, inputs, interpret(plan, choose(plan, pins), inputs))
