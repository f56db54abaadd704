"""Ragged ranges on the tensor cores: grouped products, and attention over packed sequences."""

import random

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.families.tensor.match import chain
from tcjit.codegen.schedule import Schedule
from tcjit.runtime.binaries import build, toolchain
from tests.harness.cases import (
    H100,
    as_options,
    assert_matches_reference,
    choose,
    interpret,
    plan_for,
    random_schedule,
    random_values,
)
from tests.harness.places import DEVICES, WHERE, run_pinned

PINS = {"tensor_cores": True, "fuse": True}
GROUPED = """def f({0}(T, K) x, {0}(G, N, K) w, int32(B) start) -> (y) {{
    s(t, n) +=! x(t, k) * w(g, n, k) where t in start(g):start(g + 1)
    y(t, n) = relu(s(t, n)) + 1 }}"""
PACKED = """def f({0}(H, T, D) q, {0}(H, T, D) k, {0}(H, T, D) v, int32(T) start) -> (o) {{
    z(h, s, t) +=! float(q(h, s, d)) * float(k(h, t, d))
    top(h, s) max=! z(h, s, t) where t in start(s):s + 1
    p(h, s, t) = exp(z(h, s, t) - top(h, s))
    total(h, s) +=! p(h, s, t) where t in start(s):s + 1
    acc(h, s, d) +=! float({0}(p(h, s, t))) * float(v(h, t, d)) where t in start(s):s + 1
    o(h, s, d) = {0}(acc(h, s, d) / total(h, s)) }}"""
STARTS = {
    "in order": [0, 70, 70, 150],
    "with gaps": [9, 20, 100, 141],
    "overlapping": [0, 90, 30, 140],
    "too many tiles": [0, 150, 0, 150],
    "no tiles": [7, 7, 7, 7],
}
rng = np.random.default_rng(0)


def run(kernel, inputs, where, suffix):
    if where == "cuda":
        return kernel(*inputs, device=0, options={"schedule": PINS})
    plan = plan_for(kernel, inputs, DEVICES[where])
    choice = choose(plan, Schedule.from_nested(PINS))
    assert [name.endswith(suffix) for name in choice] == [True]
    return interpret(plan, choice, inputs)


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("starts", STARTS)
def test_a_grouped_product(starts, where):
    dtype, dynamic = random.Random(starts + where).choice([("half", ()), ("bfloat16", ("T",)), ("float", ())])
    inputs = [random_values(rng, (150, 32), dtype), random_values(rng, (3, 24, 32), dtype), np.int32(STARTS[starts])]
    kernel = tc.define(GROUPED.format(dtype), dynamic=dynamic)
    assert_matches_reference(kernel, inputs, run(kernel, inputs, where, ".grouped.mma"))


@pytest.mark.parametrize("where", WHERE)
def test_a_group_that_ends_past_the_rows(where):
    inputs = [np.ones((150, 32), np.float16), np.ones((3, 24, 32), np.float16), np.int32([0, 9, 70, 151])]
    with pytest.raises(tc.IndexOutOfRange):
        run(tc.define(GROUPED.format("half")), inputs, where, ".grouped.mma")


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize(("dtype", "has_nan"), [("half", False), ("half", True), ("float", True)])
@pytest.mark.parametrize("few_rows", [0, 256])
def test_a_sequence_sees_nothing_of_the_others(dtype, has_nan, few_rows, where, monkeypatch, own_cache):
    monkeypatch.setattr(chain, "_FEW_ROWS", few_rows)
    inputs = [*(random_values(rng, (1, 100, 16), dtype) for _ in range(3)), np.int32([0] * 30 + [30] * 45 + [75] * 25)]
    inputs[1][0, 31, 1] = inputs[2][0, 28, 3] = np.nan if has_nan else 0
    kernel = tc.define(PACKED.format(dtype))
    assert_matches_reference(kernel, inputs, run(kernel, inputs, where, ".chain"))


@pytest.mark.parametrize(
    ("text", "shapes", "name"),
    [
        (GROUPED, [(32768, 2048), (64, 1536, 2048), (65,)], "y.grouped.mma"),
        (PACKED, [*[(16, 16384, 128)] * 3, (16384,)], "o.chain"),
    ],
)
def test_large_ones_take_the_tensor_cores_by_default(text, shapes, name):
    pytest.importorskip("numba_cuda")
    plan = plan_for(tc.define(text.format("bfloat16")), shapes, H100)
    assert list(choice := choose(plan)) == [name]
    assert all(toolchain.build(build.job_for(each, plan, False)).code for each in plan.lower(choice))


def test_two_grouped_products_under_one_gate():
    kernel = tc.define("""def f(half(T, K) x, half(G, N, K) u, half(G, N, K) v, int32(B) start) -> (y) {
        a(t, n) +=! x(t, k) * u(g, n, k) where t in start(g):start(g + 1)
        b(t, n) +=! x(t, k) * v(g, n, k) where t in start(g):start(g + 1)
        y(t, n) = silu(a(t, n)) * b(t, n) }""")
    inputs = [
        *(random_values(rng, shape, "half") for shape in [(150, 32), *[(3, 24, 32)] * 2]),
        np.int32([3, 9, 70, 150]),
    ]
    plan = plan_for(kernel, inputs, DEVICES["hopper"])
    choice = choose(plan, Schedule.from_nested(PINS))
    assert {"a.grouped.mma", "b.grouped.mma"} < set(choice)
    assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))


@pytest.mark.parametrize("where", WHERE)
def test_a_block_skips_the_tiles_on_both_sides_of_its_sequences(where):
    """Some of the tiles between them are cut by no mask."""
    kernel, start = tc.define(PACKED.format("half")), np.int32([0] * 45 + [45] * 130 + [175] * 25)
    inputs = [*(random_values(rng, (1, 200, 16), "half") for _ in range(3)), start]
    pins = PINS | {"o.chain": {"block": {"rows": 16, "columns": 16}, "warps": {"rows": 1}, "instruction": "mma"}}
    plan = plan_for(kernel, inputs, DEVICES.get(where, H100))
    assert len(plan.families["o.chain"]._mask.margins) == 2
    if where == "cuda":
        results = kernel(*inputs, device=0, options={"schedule": pins})
    else:
        results = interpret(plan, choose(plan, Schedule.from_nested(pins)), inputs)
    assert_matches_reference(kernel, inputs, results)


@pytest.mark.parametrize("where", WHERE)
def test_operands_that_share_a_byte_and_a_scale(where):
    kernel = tc.define("""def f(half(M, K) x, uint8(N, K / 2) w, half(N, K / 32) scale) -> (y) {
        y(m, n) +=! x(m, k) * half((q - 8) * scale(n, k / 32)) where q = w(n, k / 2) >> 4 * (k % 2) & 0xF }""")
    weights = rng.integers(0, 256, (70, 48)).astype(np.uint8)
    inputs = [random_values(rng, (16, 96), "half"), weights, random_values(rng, (70, 3), "half")]
    pins = {"tensor_cores": True, "y.mma": {"pack": False}}
    assert_matches_reference(kernel, inputs, run_pinned(kernel, inputs, where, pins))


@pytest.mark.parametrize("where", ["hopper", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gradient_of_packed_sequences_is_chains_with_no_atomics(where):
    q, k, v, do = (rng.normal(size=(1, 100, 16)).astype(np.float16) / 2 for _ in range(4))
    inputs = [q, k, v, np.int32([0] * 30 + [30] * 45 + [75] * 25), do]
    gradient = tc.define(PACKED.format("half")).grad()
    choice = choose(plan := plan_for(gradient, inputs, DEVICES["hopper"]), Schedule.from_nested(PINS))
    assert "dv.chain" in choice
    found = run(gradient, inputs, where, "") if where == "cuda" else interpret(plan, choice, inputs)
    masked = PACKED.format("float").replace(" where t in start(s):s + 1", "")
    masked = masked.replace("    top(", "    z(h, s, t) = start(s) <= t && t <= s ? z(h, s, t) : -inf\n    top(")
    wanted = tc.define(masked).grad().reference(*(x if x.ndim == 1 else np.float32(x) for x in inputs))
    np.testing.assert_allclose(np.float32(found), wanted, atol=4e-3)


SUMS_OF_GROUPS = """def f({0}(T, K) x, {0}(T, N) d, int32(B) start) -> (y) {{
    y(g, n, k) +=! x(t, k) * d(t, n) where t in start(g):start(g + 1) }}"""
GATHERED = """def f(half(S, K) x, int32(T) token, half(G, N, K) w, int32(B) start) -> (y) {
    y(t, n) +=! x(token(t), k) * w(g, n, k) where t in start(g):start(g + 1) }"""


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("starts", STARTS)
def test_a_product_for_each_range_of_the_depth(starts, where):
    dtype, dynamic = random.Random(starts + where).choice([("half", ()), ("bfloat16", ("T",)), ("double", ())])
    inputs = [random_values(rng, (150, 32), dtype), random_values(rng, (150, 24), dtype), np.int32(STARTS[starts])]
    inputs[0][15, 3] = inputs[1][145, 5] = np.nan  # which the other groups must not see
    kernel = tc.define(SUMS_OF_GROUPS.format(dtype), dynamic=dynamic)
    assert_matches_reference(kernel, inputs, run(kernel, inputs, where, ".mma"))
    with pytest.raises(tc.IndexOutOfRange):
        run(kernel, [*inputs[:2], np.int32([0, 9, 70, 151])], where, ".mma")


@pytest.mark.parametrize("seed", range(4))
def test_a_block_sparse_product(seed, device):
    kernel = tc.define("""def f(int32(R) ptr, int32(E) col, half(E, 16, 24) block, half(N, F) x) -> (y) {
        y(r, i, f) +=! block(e, i, j) * x(24 * col(e) + j, f) where e in ptr(r):ptr(r + 1) }""")
    ptr, col = np.int32([1, 1, 13, 14, 3, 19]), np.int32([-1, *rng.integers(0, 4, 18), 99])
    inputs = [ptr, col, random_values(rng, (20, 16, 24), "half"), random_values(rng, (96, 40), "half")]
    plan = plan_for(kernel, inputs, H100 if device == "cuda" else DEVICES["hopper"])
    choice = {"y.mma": random_schedule(random.Random(seed), plan.families["y.mma"])}
    found = (
        kernel(*inputs, device=0, options=as_options(choice)) if device == "cuda" else interpret(plan, choice, inputs)
    )
    assert_matches_reference(kernel, inputs, found)


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("starts", ["with gaps", "overlapping"])
def test_a_grouped_product_checks_only_the_gathers_of_its_rows(starts, where):
    token = np.int32([*rng.integers(0, 40, 141), *[-1] * 9])
    inputs = [random_values(rng, (40, 32), "half"), token, random_values(rng, (3, 24, 32), "half")]
    inputs.append(np.int32(STARTS[starts]))
    assert_matches_reference(kernel := tc.define(GATHERED), inputs, run(kernel, inputs, where, ".grouped.mma"))
    for row in (10, 50):
        with pytest.raises(tc.IndexOutOfRange):
            run(kernel, [inputs[0], np.where(np.arange(150) == row, 40, token), *inputs[2:]], where, ".grouped.mma")


def test_both_gradients_of_a_grouped_product_take_the_tensor_cores():
    gradient = tc.define(GROUPED.format("bfloat16")).grad()
    plan = plan_for(gradient, [(32768, 2048), (64, 1536, 2048), (65,), (32768, 1536)], H100)
    assert {"dx.grouped.mma", "dw.mma"} <= (choice := choose(plan)).keys()
    assert not plan.families["dw.mma"].contraction.is_split
    assert all(toolchain.build(build.job_for(each, plan, False)).code for each in plan.lower(choice))
