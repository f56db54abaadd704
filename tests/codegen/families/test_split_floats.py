"""float32 on the tensor cores gives what ordinary float32 gives."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tcjit.codegen.device import GPU_MODELS
from tcjit.codegen.planner.workspace import workspace
from tcjit.codegen.schedule import Schedule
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
)
from tests.harness.contractions import tensor_choice

PRODUCT = "def f(float(M,K) A, float(K,N) B) -> (Y) { Y(m,n) +=! A(m,k) * B(k,n) }"
CHAIN = """def f(float(M,K) A, float(K,N) B, float(N,E) C) -> (Y) {
    H(m,n) +=! A(m,k) * B(k,n)  Y(m,e) +=! H(m,n) * C(n,e)
}"""
LARGEST, LEAST = np.finfo(np.float32).max, np.finfo(np.float32).smallest_subnormal
SPECIAL = [np.inf, -np.inf, np.nan, LARGEST, -LARGEST, 1e30, LEAST, 3 * LEAST, 1.2345678e-38, -7.654321e-36, 0, 1 / 3]
PLACES = ["hopper", "ampere", *(pytest.param(f"gpu{seed}", marks=pytest.mark.gpu) for seed in range(4))]


def run(place, text, inputs):
    """At a random schedule."""
    kernel, inputs = define_quietly(text), [np.float32(each) for each in inputs]
    model = {"hopper": H100, "ampere": SMALL_GPU}.get(place)
    plan = plan_for(kernel, inputs, replace(model, processors=2) if model else gpu(0).model)
    choice = tensor_choice(random.Random(place), plan)
    assert list(choice) == ["Y.chain" if text is CHAIN else "Y.mma"]
    if model:
        return interpret(plan, choice, inputs)[0]
    return kernel(*inputs, device="cuda", options={"schedule": as_options(choice)["schedule"] | {"fuse": True}})


def ordinary(left, right):
    with np.errstate(all="ignore"):
        return (np.float32(left)[:, :, None] * np.float32(right)).sum(1)


@pytest.mark.parametrize("place", PLACES)
def test_every_pair_of_special_values(place):
    left, right = np.zeros((len(SPECIAL), 24)), np.zeros((24, len(SPECIAL)))
    left[:, 17] = right[17] = SPECIAL
    np.testing.assert_allclose(run(place, PRODUCT, [left, right]), ordinary(left, right), rtol=3e-7, atol=LEAST)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("operand", range(3))
def test_special_values_in_each_operand_of_a_chain(place, operand):
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(0.01, 0.1, shape) for shape in ((20, 16), (16, 20), (20, 12))]
    if operand == 1:
        inputs[1][3, 5], inputs[1][4, 9] = 1e37, LEAST
    else:
        np.fill_diagonal(inputs[operand], SPECIAL)
    np.testing.assert_allclose(run(place, CHAIN, inputs), ordinary(ordinary(*inputs[:2]), inputs[2]), rtol=2e-6)


@pytest.mark.parametrize("place", PLACES)
def test_whole_numbers_and_permutations_stay_exact(place):
    rng = np.random.default_rng(1)
    left, right = rng.integers(-700, 700, (18, 32)), rng.integers(-700, 700, (32, 32))
    np.testing.assert_array_equal(run(place, PRODUCT, [left, right]), left @ right)
    values, order = np.float32(rng.normal(size=(18, 32)) * 2.0 ** rng.integers(-145, 50, (18, 32))), rng.permutation(32)
    np.testing.assert_array_equal(run(place, PRODUCT, [values, np.eye(32)[:, order]]), values[:, order])


def test_a_guard_of_the_whole_sum_keeps_the_tensor_cores():
    text = """def f(float(M,K) A, float(K,N) B, float(M,N) H) -> (Y) {
        Y(m,n) +=! H(m,n) > 0 && k != m ? A(m,k) * B(k,n) : 0
    }"""
    rng = np.random.default_rng(0)
    left, right, gate = (rng.integers(-9, 9, shape).astype(float) for shape in ((18, 24), (24, 16), (18, 16)))
    left[2, 2] = left[3, 5] = np.inf
    expected = np.where(gate > 0, ordinary(np.where(np.eye(18, 24), 0, left), right), 0)
    np.testing.assert_array_equal(run("hopper", text, [left, right, gate]), expected)


@pytest.mark.parametrize(
    ("term", "values", "expected"),
    [
        ("A(m,k) / C(m) * B(k,n)", (2.0**-135, 1, 2.0**-135), 16),
        ("A(m,k) * B(k,n) / C(k)", (2.0**80, 2.0**-80, 2.0**-60), 2.0**64),
    ],
)
def test_factors_that_are_moved_do_not_overflow(term, values, expected):
    text = f"""def f(float(N,N) A, float(N,N) B, float(N) C) -> (Y) {{
        S(m,n) +=! {term}  Y(m,n) = S(m,n) > 0 ? S(m,n) : 0
    }}"""
    inputs = [np.full(shape, value) for shape, value in zip(((16, 16), (16, 16), 16), values, strict=True)]
    np.testing.assert_array_equal(run("ampere", text, inputs), expected)


@pytest.mark.parametrize(
    ("activation", "taps"), [("max(H(h + p,f), 0)", 1), ("min(max(H(h + p,f), 0), 6)", 1), ("relu(H(h + p,f))", 3)]
)
def test_the_gradient_through_an_activation_keeps_the_tensor_cores(activation, taps):
    kernel = define_quietly(
        f"def f(float(N,F) H, float(P,F,G) W) -> (Y) {{ Y(h,g) +=! {activation} * W(p,f,g) }}"
    ).grad("H")
    rng = np.random.default_rng(0)
    inputs = [np.float32(rng.integers(-7, 8, shape)) for shape in ((20, 16), (taps, 16, 8), (21 - taps, 8))]
    plan = plan_for(kernel, inputs, SMALL_GPU)
    choice = choose(plan, Schedule({("tensor_cores",): True}))
    assert any(name.endswith(".mma") for name in choice)
    assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))


@pytest.mark.parametrize(("model", "columns"), [("RTX 4090", 256), ("H100", 4)])
def test_fuse_alone_selects_no_chain_that_does_not_pay(model, columns):
    kernel = define_quietly(
        "def f(float(M,K) A, float(N,K) B) -> (Y) { S(m,n) +=! A(m,k) * B(n,k)  Y(m) max=! S(m,n) }"
    )
    plan = plan_for(kernel, [(1 << 18, 64), (columns, 64)], GPU_MODELS[model])
    assert "Y.chain" not in choose(plan, Schedule({("fuse",): True}))
    assert "Y.chain" in choose(plan, Schedule({("fuse",): True, ("tensor_cores",): True}))


def test_the_pieces_of_a_huge_operand_are_not_stored():
    plan = plan_for(define_quietly(PRODUCT), [(8192, 10**6), (10**6, 8192)], H100)
    assert workspace(plan, plan.lower(choose(plan)))[1] < 4 << 30


def test_a_sum_whose_copies_must_agree_is_not_split():
    kernel = define_quietly(
        """def f(float(M,K) A, float(N,K) B) -> (Rows, Columns) {
            S(m,n) +=! A(m,k) * B(n,k)  Top(m) max=! S(m,n)
            Rows(m) = Top(m)  Columns(n) +=! S(m,n) == Top(m)
        }"""
    )
    plan = plan_for(kernel, [(30000, 64)] * 2, H100)
    assert not [name for name in choose(plan, Schedule({("tensor_cores",): True})) if name.endswith((".mma", ".chain"))]


@pytest.mark.parametrize(("ending", "is_chain"), [("log(Z(m)) + Top(m) - Own(m)", True), ("Own(m) == Top(m)", False)])
def test_a_picked_element_stops_a_chain_only_if_it_is_compared(ending, is_chain):
    kernel = define_quietly(
        f"""def f(float(M,K) A, float(N,K) B, int32(M) L) -> (Y) {{
            S(m,n) +=! A(m,k) * B(n,k)  Top(m) max=! S(m,n)  Z(m) +=! exp(S(m,n) - Top(m))
            Own(m) = S(m,L(m))  Y(m) = {ending}
        }}"""
    )
    plan = plan_for(kernel, [(8192, 1024), (50257, 1024), (8192,)], H100)
    assert any(name.endswith(".chain") for name in choose(plan)) == is_chain


def test_tf32_beside_bfloat16_keeps_its_large_tiles():
    kernel = define_quietly(PRODUCT.replace("float(K", "bfloat16(K"), options={"precision": {"tf32": True}})
    pins = Schedule.from_nested(
        {"block": {"rows": 128, "columns": 256, "depth": 32}, "warps": {"rows": 8}, "stages": 4}
    )
    assert list(choose(plan_for(kernel, [(4096, 4096)] * 2, H100), pins)) == ["Y.mma"]


@pytest.mark.gpu
@pytest.mark.parametrize("terms", [100, 200, 1000, 20000])
@pytest.mark.parametrize("kind", ["normal", "positive", "spread"])
def test_the_error_is_no_worse_than_that_of_a_float32_sum(kind, terms):
    rng = np.random.default_rng(terms)
    left, right = (rng.normal(size=shape) for shape in ((64, terms), (terms, 64)))
    change = {"normal": np.positive, "positive": np.abs, "spread": lambda x: x * 2 ** rng.uniform(-20, 20, x.shape)}
    left, right = np.float32(change[kind](left)), np.float32(change[kind](right))
    exact, in_order = np.float64(left) @ np.float64(right), np.zeros((64, 64), np.float32)
    for column, row in zip(np.float64(left.T), np.float64(right), strict=True):
        in_order = np.float32(in_order + np.outer(column, row))
    got = define_quietly(PRODUCT)(left, right, device="cuda", options={"schedule": {"tensor_cores": True}})
    assert np.linalg.norm(got - exact) <= np.linalg.norm(in_order - exact)
