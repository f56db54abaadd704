"""Parts of a sum that get a kernel of their own: inner sums, costly operands, and products under a reduction."""

import random

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.cost.gpu import estimate_us
from tcjit.codegen.fusion import factoring, hoisting
from tcjit.codegen.planner import stored
from tcjit.runtime.cuda.device import gpu
from tests.harness.cases import (
    H100,
    SMALL_GPU,
    as_options,
    assert_matches_reference,
    choose,
    interpret,
    on_gpu,
    plan_for,
    random_call,
    random_case,
    random_choice,
)

QUADRATIC = "def f(float(N,K) x, float(K,K) a) -> (y) { y(n) +=! x(n,i) * a(i,j) * x(n,j) }"
SINE = "def f(float(N,K) x, float(M,K) w) -> (y) { y(n,m) +=! sin(30 * x(n,k)) * w(m,k) }"
SOFTPLUS = """def f(float(N,K) x, float(M,K) w) -> (y) {
    z(n,m) +=! x(n,k) * w(m,k)  y(n) +=! log1p(exp(z(n,m))) }"""
PROGRAMS = {
    "quadratic": QUADRATIC,
    "sine": SINE,
    "chain": "def f(float(N,K) a, float(K,M) b, float(M,K) c) -> (y) { y(n,l) +=! a(n,k) * b(k,m) * c(m,l) / 3 }",
    "wrapping": "def f(int8(N,K) a, int8(K,M) b, int8(M) c) -> (y) { y(n) +=! a(n,k) * b(k,m) * c(m) }",
    "widening": "def f(int8(N,K) a, int8(K,M) b, int32(M) c) -> (y) { y(n) +=! 50 * a(n,k) * b(k,m) * c(m) }",
    "scaled": "def f(float(N,K) x, double(M,K) w, float(M) s) -> (y) { y(n,m) +=! x(n,k) * w(m,k) * s(m) * 0.5 }",
    "padded": """def f(float(N,K) x, float(M) u, float(M) v) -> (y) {
        y(n,k) +=! pad(x(n + i - 2, k + j - 2), 0) * u(i) * v(j) where n in 0:N, k in 0:K }""",
    "guarded": """def f(float(N,K) x, float(M,K) w) -> (y) {
        y(n,m) +=! (k > 0 ? exp(x(n,k - 1)) : 0) * w(m,k) where k in 0:K }""",
    "under_a_guard": """def f(float(N,K) x, float(K,K) a) -> (y) {
        q(n) +=! exp(x(n,i)) * a(i,j) * x(n,j)  y(n) = n > 0 ? q(n - 1) : 0 where n in 0:N }""",
}
SIZES = {"N": (7, 24), "M": (5, 16), "K": (9, 32)}


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(factoring, "LEAST_WORK", 0)
    monkeypatch.setattr(factoring, "_LEAST_SAVING", 1)
    monkeypatch.setattr(hoisting, "_LAUNCHING", 0)
    monkeypatch.setattr(hoisting, "_STORING", 0)
    monkeypatch.setattr(stored, "_LEAST_DEPTH", 0)


@pytest.mark.parametrize("text", PROGRAMS.values(), ids=PROGRAMS)
def test_on_both_targets(text, at_any_size):
    for source in map(random.Random, range(3)):
        kernel, inputs, plan = random_call(source, text, SMALL_GPU, SIZES)
        assert_matches_reference(kernel, inputs, interpret(plan, random_choice(source, plan), inputs))
    assert_matches_reference(kernel, inputs, kernel(*inputs))


def test_random_programs(at_any_size):
    checked = 0
    for source in map(random.Random, range(150)):
        case = random_case(source)
        plan = plan_for(case.kernel, case.inputs, SMALL_GPU)
        if any(part in name for name in plan.families for part in (".factor", ".operand", ".product")):
            results = interpret(plan, random_choice(source, plan), case.inputs)
            assert_matches_reference(case.kernel, case.inputs, results)
            checked += 1
    assert checked >= 10


@pytest.mark.gpu
@pytest.mark.parametrize("text", PROGRAMS.values(), ids=PROGRAMS)
def test_on_a_gpu(text, at_any_size):
    kernel, inputs, plan = random_call(source := random.Random(0), text, gpu(0).model, SIZES)
    options = as_options(random_choice(source, plan))
    assert_matches_reference(kernel, inputs, kernel(*map(on_gpu, inputs), options=options))


def kernels_of(text, *shapes):
    return list(choose(plan_for(tc.define(text), shapes, H100)))


def test_a_quadratic_form_costs_what_its_two_steps_do():
    steps = QUADRATIC.replace("y(n) +=! x(n,i) * a(i,j) *", "t(n,j) +=! x(n,i) * a(i,j)  y(n) +=! t(n,j) *")
    plans = [plan_for(tc.define(text), [(16384, 512), (512, 512)], H100) for text in (QUADRATIC, steps)]
    at_once, in_steps = (estimate_us(plan.lower(choose(plan)), H100) for plan in plans)
    assert at_once == pytest.approx(in_steps, rel=0.05)


def test_sibling_sums_share_a_stored_operand():
    text = """def f(float(N,K) x, float(M,K) w) -> (y) {
        a(n,m) +=! sin(x(n,k)) * w(m,k)  b(n,m) max=! sin(x(n,k)) * w(m,k)  y(n,m) = a(n,m) / b(n,m) }"""
    assert [name for name in kernels_of(text, (65536, 256), (256, 256)) if "operand" in name] == ["y.operand0"]


def test_a_costly_operand_is_computed_once():
    assert kernels_of(SINE, (65536, 256), (256, 256)) == ["y.operand0", "y.mma"]


def test_nothing_is_stored_for_little_work():
    assert kernels_of(SINE, (64, 64), (64, 64)) == kernels_of(QUADRATIC, (64, 64), (64, 64)) == ["y"]


def test_a_stored_product_gives_the_same_sums():
    kernel, rng = tc.define(SOFTPLUS), np.random.default_rng(0)
    inputs = [rng.uniform(-1, 1, shape).astype(np.float32) for shape in [(70, 64), (33, 64)]]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    choice = choose(plan, {("y.product", "threads", "n"): 8})
    assert list(choice) == ["y.product", "y.stored"]
    assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))


def test_a_range_check_stays_under_its_guard(at_any_size):
    kernel = tc.define("""def f(float(V) x, int64(N,K) at, float(M,K) w, float(M) v) -> (y) {
        y(n) +=! (at(n,k) >= 0 ? exp(x(at(n,k))) : 0) * w(m,k) * v(m) }""")
    rng = np.random.default_rng(0)
    x, w, v = (rng.uniform(-1, 1, shape).astype(np.float32) for shape in [5, (6, 8), 6])
    inputs = [x, rng.integers(-1, 5, (9, 8)), w, v]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    assert_matches_reference(kernel, inputs, interpret(plan, choose(plan), inputs))
