"""Left operands that each thread computes for itself, from a tile of packed or unrounded values."""

import random

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.families.tensor.layout import IN_REGISTERS
from tcjit.codegen.ir.statements import Move, statements_in
from tests.harness.cases import H100, assert_matches_reference, choose, interpret, plan_for
from tests.harness.contractions import Problem
from tests.harness.places import DEVICES, WHERE, run_chosen, run_pinned

BITS = {"W": lambda rng, shape: rng.integers(-(2**31), 2**31, shape)}
NIBBLE = "where q = W(n,k>>1) >> 4*(k&1) & 15"
PROBLEMS = {
    "nibbles": Problem(
        "half(5,384) X, uint8(72,192) W, half(72,3) S", f"Y(m,n) +=! X(m,k) * half((q - 8) * S(n,k/128)) {NIBBLE}", BITS
    ),
    "uneven_depth": Problem(
        "half(9,168) X, uint8(70,84) W, half(70) Z", f"Y(m,n) +=! X(m,k) * half(1 / (q + 9 + Z(n))) {NIBBLE}", BITS
    ),
    "left_in_float": Problem(
        "half(7,256) X, uint8(64,128) W, float(64,8) S", f"Y(m,n) +=! X(m,k) * (q * S(n,k/32)) {NIBBLE}", BITS
    ),
    "words_down_columns": Problem(
        "half(16,256) X, int32(32,80) W, half(2,80) S, half(2,80) Z",
        "Y(m,n) +=! X(m,k) * half(((W(k/8,n) >> 4*(k%8) & 15) - Z(k/128,n)) * S(k/128,n))",
        BITS,
    ),
    "words_along_rows": Problem(
        "half(6,100) X, int32(100,16) W, half(128) S",
        "Y(m,n) +=! X(m,k) * half(((W(k,n/8) >> 4*(n%8) & 15) - 8) * S(n))",
        BITS,
    ),
    "table": Problem("half(8,192) X, uint8(66,96) W, half(16) C", f"Y(m,n) +=! X(m,k) * C(q) {NIBBLE}", BITS),
    "gated_bytes": Problem(
        "half(3,208) X, int8(80,208) W, int8(80,208) U",
        "A(m,n) +=! float(X(m,k)) * W(n,k)  B(m,n) +=! float(X(m,k)) * U(n,k)  Y(m,n) = silu(A(m,n) / 64) * B(m,n)",
        BITS,
    ),
    "float8_of_an_expert": Problem(
        "half(2,8,144) X, float8_e4m3(3,65,144) W, int32(2) E",
        "Y(b,m,n) +=! float(X(b,m,k)) * W(E(b),n,k)",
        {"E": lambda rng, shape: rng.integers(0, 3, shape)},
    ),
    "prologue": Problem("float(130,76) X, half(76) G, half(24,76) W", "Y(m,n) +=! half(relu(X(m,k)) * G(k)) * W(n,k)"),
    "odd_depth": Problem("float(67,72) X, half(67,20) W", "Y(m,n) +=! half(exp(X(k,m))) * W(k,n)"),
}


def in_registers(plan, draw):
    """A random legal schedule of that kind."""
    family = plan.families["Y.mma"]
    seeds = [each for each in family.seeds() if each[IN_REGISTERS]]
    while True:
        knobs = (each for each in family.knobs if draw.random() < 0.5 and each.path not in (IN_REGISTERS, ("swap",)))
        drawn = {each.path: draw.choice(each.choices) for each in knobs} | {("parts",): draw.choice((1, 1, 2))}
        try:
            family.lower(schedule := family.repair(draw.choice(seeds) | drawn))
        except tc.ScheduleError:
            continue
        return schedule


def run(kernel, inputs, where, draw):
    return run_chosen(kernel, inputs, where, lambda plan: {"Y.mma": in_registers(plan, draw)})


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("name", PROBLEMS)
def test_random_schedules(name, where):
    problem, draw = PROBLEMS[name], random.Random(name + where)
    for dtype in ("half", "bfloat16") if where == "cuda" else [draw.choice(("half", "bfloat16"))]:
        kernel, inputs = problem.kernel(dtype), problem.inputs(dtype)
        assert_matches_reference(kernel, inputs, run(kernel, inputs, where, draw))


@pytest.mark.parametrize("where", WHERE)
def test_only_real_elements_of_a_tile_can_be_out_of_range(where):
    problem = Problem(
        "half(8,80) X, uint8(66,80) W, half(9) C",
        "Y(m,n) +=! X(m,k) * C(W(n,k) - 1)",
        {"W": lambda rng, shape: rng.integers(1, 10, shape)},
    )
    kernel, inputs = problem.kernel(), problem.inputs()
    assert_matches_reference(kernel, inputs, run(kernel, inputs, where, random.Random(0)))
    inputs[1][65, 79] = 0
    with pytest.raises(tc.IndexOutOfRange):
        tc.to_numpy(run(kernel, inputs, where, random.Random(0)))
        tc.synchronize()


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("where", WHERE[:2])
def test_packing_the_other_operand_may_leave_no_plain_source(where, swap):
    problem = Problem(
        "float(16,3,20) W, int8(70,3,20) X, half(70,3) S", "Y(n,m) +=! half(W(n,g,k)) * half(X(m,g,k) * S(m,g))"
    )
    plan = plan_for(problem.kernel(), problem.inputs(), DEVICES[where])
    family = plan.families["Y.mma"]
    schedule = family.repair(family.seeds()[-1] | {IN_REGISTERS: True, ("pack",): True, ("swap",): swap})
    assert_matches_reference(problem.kernel(), problem.inputs(), interpret(plan, {"Y.mma": schedule}, problem.inputs()))


def test_a_step_may_not_end_inside_an_element():
    problem = Problem(
        "float(8,544) X, int32(34,64) W", "Y(m,n) +=! X(m,k) * (0.3 * (W(k/16,n) >> 2*(k%16) & 3) + 0.1)", tf32=True
    )
    plan = plan_for(problem.kernel(), problem.inputs(), H100)
    with pytest.raises(tc.ScheduleError, match="whole elements of W"):
        plan.families["Y.mma"].lower(in_registers(plan, random.Random(0)) | {("block", "depth"): 136})


INT4 = f"""def f(half(M,K) X, uint8(N,K/2) W, half(N,K/128) S) -> (Y) {{
    Y(m,n) +=! X(m,k) * half((q - 8) * S(n,k/128)) {NIBBLE} }}"""


def test_a_few_rows_decode_the_weights_in_registers_by_default():
    [(name, schedule)] = choose(plan_for(tc.define(INT4), [(12, 5120), (9984, 2560), (9984, 40)], H100)).items()
    assert name == "Y.mma" and schedule[IN_REGISTERS]


def test_one_row_loads_packed_weights_widely():
    plan = plan_for(tc.define(INT4), [(1, 5120), (9984, 2560), (9984, 40)], H100)
    moves = (x for kernel in plan.lower(choose(plan)) for x in statements_in(kernel.body) if isinstance(x, Move))
    assert {each.lanes for each in moves if each.source.buffer.name == "W"} <= {4, 8}


@pytest.mark.parametrize("where", WHERE[1:])
@pytest.mark.parametrize("pins", [{}, {"width": {"k": 6}, "threads": {"k": 4}}, {"width": {"k": 16, "n": 3}}])
def test_one_row_of_packed_weights(pins, where):
    rng, kernel = np.random.default_rng(0), tc.define(INT4)
    inputs = [np.float16(rng.normal(size=(1, 384))), np.uint8(rng.integers(0, 256, (7, 192))), np.ones((7, 3), "f2")]
    assert_matches_reference(kernel, inputs, run_pinned(kernel, inputs, where, pins))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_every_small_integer_converts_exactly(dtype, device):
    values = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)
    text = f"def f({dtype}(N) X) -> (Y, Z) {{ Y(i) = float(X(i))  Z(i) = float((int32(X(i)) & 1023) - 300) }}"
    plain, moved = tc.define(text)(values, device=device)
    assert tc.to_numpy(plain).tobytes() == np.float32(values).tobytes()
    assert tc.to_numpy(moved).tobytes() == np.float32((np.int32(values) & 1023) - 300).tobytes()
