import random
import threading
import time

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.device import DeviceModel
from tcjit.runtime.cpu.launch import cpu_model
from tests.harness.cases import (
    as_options,
    assert_matches_reference,
    choose,
    define_quietly,
    in_random_layout,
    plan_for,
    random_schedule,
)
from tests.harness.contractions import CONTRACTIONS

MATMUL = "def f(float(M,K) A, float(N,K) B) -> (C) { C(m,n) +=! A(m,k) * B(n,k) }"


def every_size(dtype):
    """Both signs of all exponents, subnormals and the ends of the range among them, and many near 0 and 1."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    spread = np.ldexp(rng.uniform(0.5, 1, 20_000), rng.integers(info.minexp - info.nmant, info.maxexp, 20_000))
    ends = [0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    reach = np.log(info.max) * 1.3
    sizes = np.concatenate([spread, rng.uniform(0, reach, 20_000), rng.uniform(0, 2, 20_000), ends]).astype(dtype)
    return np.concatenate([sizes, -sizes])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_log_and_tanh_are_within_four_units_of_the_last_place(dtype):
    kernel = tc.define(
        "def f(T(N) x) -> (a, b, c) { a(i) = exp(x(i))  b(i) = log(x(i))  c(i) = tanh(x(i)) }".replace(
            "T", dtype.__name__
        )
    )
    x = every_size(dtype)
    assert "load_lanes" in kernel.source(x)
    for got, function in zip(kernel(x), (np.exp, np.log, np.tanh), strict=True):
        with np.errstate(all="ignore"):
            exact = function(x.astype(np.longdouble))
            rounded = exact.astype(dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite])
        assert (np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))).max() <= 4
        np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(rounded[finite]))


@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 16), (32, 16), (64, 32)])
def test_a_large_product_packs_a_panel_and_fills_the_registers(vector_bytes, registers):
    device = DeviceModel("cpu", "a CPU", 4, (0, 0), 640 << 10, 1, 1 << 20, 3000, 0, vector_bytes, registers)
    [schedule] = choose(plan_for(tc.define(MATMUL), [(1024, 1024)] * 2, device)).values()
    sums = schedule.number("width", "m") * schedule.number("width", "n") * 4 // vector_bytes
    assert schedule["pack",]
    assert registers // 2 <= sums < registers


def packing_schedule(draw, family):
    for _ in range(200):
        pins = {
            ("pack",): True,
            ("reuse",): draw.choice(list(family.stage.operands)),
            ("tiles",): draw.choice((1, 3, 64)),
        }
        pins |= {("lanes",): draw.choice(list(family.stage.axes)), ("split",): draw.choice((1, 1, 3))}
        schedule = family.repair(random_schedule(draw, family) | pins)
        try:
            if schedule["pack",] and family.lower(schedule):
                return schedule
        except tc.ScheduleError:
            continue
    raise AssertionError("nothing was packed")


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", ["odd", "deep", "batched", "convolution", "gathered_depth", "gated"])
def test_packed_panels_in_any_layout_and_at_dynamic_sizes(name, seed):
    draw = random.Random(f"{name} {seed}")
    problem = CONTRACTIONS[name].with_dynamic_lengths(draw) if seed else CONTRACTIONS[name]
    kernel, inputs = problem.kernel("float"), [in_random_layout(draw, each) for each in problem.inputs("float")]
    plan = plan_for(kernel, inputs, cpu_model())
    choice = {family.name: packing_schedule(draw, family) for family in plan.families.values()}
    assert_matches_reference(kernel, inputs, kernel(*inputs, options=as_options(choice)))


def test_other_python_threads_run_during_a_call():
    kernel = define_quietly("def f(double(N) x) -> y { y(i) +=! erf(x(i) * x(j)) }")
    x, ticks, is_done = np.linspace(0, 1, 3000), [], threading.Event()
    kernel(x)

    def tick():
        while not is_done.wait(0.001):
            ticks.append(time.monotonic())

    ticker = threading.Thread(target=tick)
    ticker.start()
    began = time.monotonic()
    kernel(x)
    ended = time.monotonic()
    is_done.set()
    ticker.join()
    quarter = (ended - began) / 4
    assert any(began + quarter < each < ended - quarter for each in ticks)
