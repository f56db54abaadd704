"""Scatter, argmax, pad and scalar sizes in generated code."""

import random
import re

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.planner.workspace import workspace
from tcjit.codegen.schedule import Schedule
from tcjit.runtime.binaries import build, toolchain
from tcjit.runtime.cuda.device import gpu
from tests.harness.cases import (
    H100,
    SMALL_GPU,
    as_options,
    assert_matches_reference,
    choose,
    define_quietly,
    interpret,
    plan_for,
    random_choice,
    random_values,
)
from tests.harness.operators import OPERATORS, STRIDED, W, X, i32

HISTOGRAM = tc.define("def f(int32(N) x) -> (int32(100) h) { h(x(i)) +=! 1 }")
SAME = """def f(float(N, C, H, W) x, float(C, K, K) w) -> y {
    y(n, c, h, v) +=! pad(x(n, c, h + p - K / 2, v + q - K / 2), 0) * w(c, p, q) where h in 0:H, v in 0:W }"""


def default_ptx(text, *shapes):
    pytest.importorskip("numba_cuda")
    plan = plan_for(tc.define(text), shapes, H100)
    return toolchain.to_ptx(build.job_for(plan.lower(choose(plan))[-1], plan, fast_math=False))


@pytest.mark.parametrize("name", OPERATORS)
def test_default_schedules(name, device):
    text, inputs, expected = OPERATORS[name]
    np.testing.assert_array_equal(define_quietly(f"def f{text}")(*inputs, device=device), expected)


@pytest.mark.parametrize("name", OPERATORS)
def test_gpu_code_under_random_schedules(name):
    text, inputs, expected = OPERATORS[name]
    plan = plan_for(define_quietly(f"def f{text}"), inputs, SMALL_GPU)
    for seed in range(3):
        results = interpret(plan, random_choice(random.Random(seed), plan), inputs)
        np.testing.assert_array_equal(results if len(results) > 1 else results[0], expected)


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize(("dtype", "operator"), [("float", "+"), ("double", "max"), ("uint32", "min"), ("int64", "*")])
def test_many_threads_scatter_into_few_elements(dtype, operator, private, device):
    kernel = tc.define(f"def f({dtype}(N) x) -> ({dtype}(3) y) {{ y(i % 3) {operator}=! x(i) }}")
    x = (
        np.random.default_rng(0)
        .choice([-1, 1, 3], 3 << 19)
        .astype(kernel.__tcjit__.parsed.declared.tensors["x"].dtype.numpy)
    )
    got = kernel(x, device=device, options={"schedule": {"y.scatter": {"private": private, "blocks": 64}}})
    ufunc = {"+": np.add, "max": np.maximum, "min": np.minimum, "*": np.multiply}[operator]
    np.testing.assert_array_equal(got, ufunc.reduce(x.reshape(-1, 3)))


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("bad", [-1, 100, 2**31 - 1])
def test_a_bad_index_touches_nothing(bad, private, device):
    out, pins = np.full(102, 7, np.int32), {"schedule": {"h.scatter": {"private": private}}}
    with pytest.raises(IndexError, match=r"'h' is out of range in the statement 'h\(x\(i\)\)"):
        HISTOGRAM(i32(5, bad, 5), out=out[1:-1], device=device, options=pins)
    assert (out[0], out[1:-1].sum(), out[-1]) == (7, 2, 7)


def test_a_scatter_continues_from_out(device):
    kernel = define_quietly("def f(int32(N) x) -> (int32(3) h) { h(x(i)) += 1 }")
    out = i32(10, 0, 20, 0, 30, 0)
    kernel(i32(2, 0, 2), out=out[::2], device=device)
    assert out.tolist() == [11, 0, 20, 0, 32, 0]


def test_each_value_of_a_scalar_size_compiles_once(monkeypatch):
    kernel = tc.define(f"def f{STRIDED}")
    for turn in range(3):
        for stride in (1, 2, 3):
            np.testing.assert_array_equal(kernel(X, W, stride), np.correlate(X, W)[::stride], err_msg=str(turn))
        monkeypatch.setattr(build, "compiled", None)


def test_a_small_target_is_privatised_and_read_16_bytes_at_a_time():
    ptx = default_ptx("def f(uint8(N) x) -> (int32(256) h) { h(x(i)) +=! 1 }", (10**8,))
    assert re.search(r"(atom|red)\.shared\.add", ptx)
    assert re.search(r"ld\.global\.nc\.(v4\.\w32|v2\.\w64)", ptx)


def test_a_large_target_gets_wide_atomics():
    text = "def f(float(N, D) g, int32(N) ids) -> (float(50000, D) y) { y(ids(n), d) +=! g(n, d) }"
    assert "red.global.add.v4.f32" in default_ptx(text, (65536, 256), (65536,))


def test_a_padded_convolution_shares_wide_loads():
    ptx = default_ptx(SAME, (64, 96, 56, 56), (96, 7, 7))
    assert re.search(r"ld\.global\.nc\.v[24]", ptx)
    assert ptx.count("fma.rn") > 8 * ptx.count("ld.global")
    assert ".local" not in ptx


@pytest.mark.parametrize("dtype", ["float", "double"])
def test_an_argmin_over_distances_stores_none_of_them(dtype):
    text = f"""def f({dtype}(N, D) x, {dtype}(K, D) c) -> y {{
        t(n, k) +=! (x(n, d) - c(k, d)) * (x(n, d) - c(k, d))  y(n) argmin=! t(n, k) }}"""
    plan = plan_for(tc.define(text), [(10**6, 16), (10**4, 16)], H100)
    for choice in [choose(plan), *(random_choice(random.Random(seed), plan) for seed in range(4))]:
        assert workspace(plan, plan.lower(choice))[1] <= 64 * 10**6


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPERATORS)
def test_on_a_gpu_under_a_random_schedule(name):
    text, inputs, expected = OPERATORS[name]
    kernel = define_quietly(f"def f{text}")
    options = as_options(random_choice(random.Random(1), plan_for(kernel, inputs, gpu(0).model)))
    np.testing.assert_array_equal(kernel(*inputs, device=0, options=options), expected)


@pytest.mark.parametrize("target", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shared", [False, "v"])
@pytest.mark.parametrize(("dtype", "fill"), [("float", "-inf"), ("half", "-2.5"), ("int8", "-3"), ("double", "0")])
def test_padding_arrives_with_wide_loads(dtype, fill, shared, target):
    kernel = tc.define(f"""def f({dtype}(H, W) x) -> y {{
        y(h, v) max=! pad(x(h + p - 1, v + q - 16), {fill}) where h in 0:H, v in 0:W + 16, p in 0:3, q in 0:17 }}""")
    x = random_values(np.random.default_rng(0), (9, 64), dtype) - 5
    tiles = {"threads": {"h": 2, "v": 2}, "width": {"v": 16, "q": 17}, "shared": {"x": shared}, "double_buffer": True}
    plan = plan_for(kernel, [x], SMALL_GPU)
    if target == "cuda":
        results = kernel(x, device=0, options={"schedule": tiles})
    else:
        results = interpret(plan, choose(plan, Schedule.from_nested(tiles)), [x])
    assert_matches_reference(kernel, [x], results)
