"""The work of ragged ranges: that it follows them, balances, and stays inside the tensors."""

import random

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.cost.gpu import estimate_us
from tcjit.codegen.fusion import balancing
from tcjit.codegen.ir.statements import For, statements_in
from tcjit.codegen.planner.workspace import workspace
from tests.harness.cases import H100, SMALL_GPU, as_options, assert_matches_reference, choose, interpret, plan_for
from tests.harness.forms.ragged import IN_ROW, RAGGED, SEGMENTS

SPMM = tc.define(f"def f{RAGGED['sparse product'][0]}")
SOFTMAX = tc.define(f"""def f{SEGMENTS} -> y {{ top(r) max=! v(e) {IN_ROW}  p(r, e) = exp(v(e) - top(r)) {IN_ROW}
    total(r) +=! p(r, e) {IN_ROW}  y(e) = p(r, e) / total(r) {IN_ROW} }}""")
ATTENTION = tc.define(f"""def f(int32(R) ptr, int32(E) col, float(N, D) q, float(N, D) k, float(N, D) v) -> y {{
    s(r, e) +=! q(r, d) * k(col(e), d) {IN_ROW}  top(r) max=! s(r, e) {IN_ROW}
    p(r, e) = exp(s(r, e) - top(r)) {IN_ROW}  total(r) +=! p(r, e) {IN_ROW}
    y(r, d) +=! p(r, e) / total(r) * v(col(e), d) {IN_ROW} }}""")
POOLING = tc.define(f"""def f(int32(R) ptr, float(E) v, float(E, D) x) -> y {{ top(r) max=! v(e) {IN_ROW}
    p(r, e) = exp(v(e) - top(r)) {IN_ROW}  y(r, d) +=! p(r, e) * x(e, d) {IN_ROW} }}""")
rng = np.random.default_rng(0)


def offsets(rows, entries):
    """A few rows have most of the entries."""
    ends = np.cumsum(rng.pareto(0.6, rows))
    return np.int32([0, *np.round(ends / ends[-1] * entries)])


def sparse_inputs(ptr, entries, width=4):
    return [
        ptr,
        rng.integers(0, 9, entries, np.int32),
        rng.random(entries, np.float32),
        rng.random((9, width), np.float32),
    ]


@pytest.mark.parametrize("is_gradient", [False, True])
@pytest.mark.parametrize("name", ["product", "softmax", "attention", "pooling"])
def test_time_and_memory_follow_the_entries(name, is_gradient):
    rows, entries = 200_000, 1_000_000
    if name == "product":
        kernel, shapes, result = SPMM, [(rows + 1,), (entries,), (entries,), (rows, 32)], (rows, 32)
    elif name == "attention":
        kernel, shapes, result = ATTENTION, [(rows + 1,), (entries,), *[(rows, 16)] * 3], (rows, 16)
    elif name == "pooling":
        kernel, shapes, result = POOLING, [(rows + 1,), (entries,), (entries, 4)], (rows, 4)
    else:
        kernel, shapes, result = SOFTMAX, [(rows + 1,), (entries,)], (entries,)
    plan = plan_for(kernel.grad(), [*shapes, result], H100) if is_gradient else plan_for(kernel, shapes, H100)
    kernels = plan.lower(choose(plan))
    assert estimate_us(kernels, H100) < 20_000  # rows times entries would take seconds
    assert workspace(plan, kernels)[1] < 64 << 20


@pytest.mark.parametrize("disorder", [False, True])
@pytest.mark.parametrize("name", ["product", "gradient", "softmax"])
def test_long_rows_are_cut_into_pieces(name, disorder, monkeypatch):
    monkeypatch.setattr(balancing, "LEAST_HULL", 0)
    monkeypatch.setattr(balancing, "_LEAST_CHUNKS", 2)
    inputs = sparse_inputs(ptr := offsets(70, 301), 301)
    ptr[-3] = 100 if disorder and name != "softmax" else ptr[-3]
    kernel = {"product": SPMM, "gradient": SPMM.grad(), "softmax": SOFTMAX}[name]
    inputs = inputs[::2] if name == "softmax" else inputs + [rng.random((70, 4), np.float32)] * (name == "gradient")
    plan = plan_for(kernel, inputs, SMALL_GPU)
    assert any("chunks" in each for each in plan.families)
    default = choose(plan)
    for choice in (default, {each: random.Random(1).choice(plan.families[each].seeds()) for each in default}):
        assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))


@pytest.mark.parametrize("tile", [(1, 6, 1), (4, 2, 2), (1, 1, 4)], ids=str)
def test_tiles_that_start_at_an_offset_take_each_term_once(tile, device):
    inputs = sparse_inputs(np.int32([0, 1, 1, 8, 29, 57, 58, 61]), 61)
    plan = plan_for(SPMM, inputs, SMALL_GPU)
    [name] = choose(plan)
    pins = {(name, level, "e"): n for level, n in zip(("threads", "repeat", "width"), tile, strict=True)}
    choice = choose(plan, pins)
    got = (
        SPMM(*inputs, device=device, options=as_options(choice))
        if device == "cuda"
        else interpret(plan, choice, inputs)
    )
    assert_matches_reference(SPMM, inputs, got)


@pytest.mark.parametrize("kernel", [SOFTMAX, ATTENTION], ids=["softmax", "attention"])
def test_gradients_over_segments(kernel, device):
    ptr, col, entries, _ = sparse_inputs(offsets(40, 300), 300)
    inputs = [entries] * 2 if kernel is SOFTMAX else [col, *rng.random((4, 40, 4), np.float32)]
    assert_matches_reference(kernel.grad(), [ptr, *inputs], kernel.grad()(ptr, *inputs, device=device))


def test_garbage_lengths_and_empty_tensors(device):
    kernel = tc.define("def f(int32(R) s, int32(R) n, float(E) x) -> y { y(r) +=! x(s(r) + j) where j in 0:n(r) }")
    starts, x = np.ones(5000, np.int32), np.ones(6, np.float32)
    assert kernel(starts, 5 * starts, x, device=device).tolist() == [5] * 5000
    for bad, inputs in ((kernel, [starts, (2**31 - 1) * starts, x]), (SPMM, sparse_inputs(np.int32([0, 1]), 0))):
        with pytest.raises(tc.IndexOutOfRange):
            bad(*inputs, device=device)
        with pytest.raises(tc.IndexOutOfRange):
            bad.reference(*inputs)


def test_one_huge_row_among_short_ones(device):
    ptr = np.int32([*range(0, 60_000, 3), *range(1_060_000, 1_070_001, 5)])
    inputs = sparse_inputs(ptr, 1_070_000)
    assert_matches_reference(SPMM, inputs, SPMM(*inputs, device=device))


def test_a_mask_that_is_written_out_skips_its_terms_too():
    kernel = tc.define("def f(float(N, N) a, float(N) x) -> y { y(i) +=! k <= i ? a(i, k) * x(k) : 0 }")
    plan = plan_for(kernel, [(8192, 8192), (8192,)], H100)
    assert any(isinstance(each, For) and each.is_ragged for each in statements_in(plan.lower(choose(plan))[0].body))


@pytest.mark.parametrize("ptr", [[0, 132], [-1, 5], [200, 300], [0, 2**62], [-(2**63), 2**63 - 1]])
@pytest.mark.parametrize("body", ["y(r) +=! v(e)", "y(e) = v(e)", "y(r, j) argmax=! v(e)"])
def test_a_range_that_leaves_its_tensor(body, ptr, device):
    ranks = ", j ranks 0:2" * ("j" in body)
    kernel = tc.define(f"def f(int64(R) ptr, float(E) v) -> y {{ {body} {IN_ROW}{ranks} }}")
    inputs = [np.int64(ptr), np.ones(131, np.float32)]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    for run in (kernel.reference, lambda *x: kernel(*x, device=device), lambda *x: interpret(plan, choose(plan), x)):
        with pytest.raises(tc.IndexOutOfRange, match="the range of 'e'"):
            run(*inputs)


def test_a_bad_index_counts_only_inside_a_range(device):
    inputs = sparse_inputs(np.int32([0, 2, 5]), 8)
    inputs[1][5] = -1
    assert_matches_reference(SPMM, inputs, SPMM(*inputs, device=device))
    inputs[1][4] = 9
    with pytest.raises(tc.IndexOutOfRange, match="a subscript of 'x'"):
        SPMM(*inputs, device=device)


def test_a_bad_read_in_a_subscript_that_is_always_in_range(device):
    kernel = tc.define("""def f(int32(B) n, int32(B, T) ids, int32(V) to) -> (float(3, 3) y) {
        y(n(b), to(ids(b, t)) % 3) +=! 1.0 where t in 0:n(b) }""")
    ids, to = np.int32([[0, -1], [1, 2]]), np.int32([5, 0, 1])
    assert kernel(np.int32([1, 2]), ids, to, device=device).tolist() == [[0, 0, 0], [0, 0, 1], [1, 1, 0]]
    with pytest.raises(tc.IndexOutOfRange, match="'to'"):
        kernel(np.int32([2, 2]), ids, to, device=device)
