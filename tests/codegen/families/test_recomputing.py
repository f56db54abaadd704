"""Temporaries that are computed a tile at a time, inside the kernel that reduces over them."""

import random

import numpy as np
import pytest
from scipy.special import softmax

import tcjit as tc
from tcjit.codegen.schedule import Schedule
from tcjit.options.winners import Winner
from tcjit.runtime.cpu.launch import cpu_model
from tcjit.runtime.cuda.device import gpu
from tests.harness.cases import (
    H100,
    SMALL_GPU,
    as_options,
    assert_matches_reference,
    choose,
    interpret,
    plan_for,
    random_schedule,
    recomputing_plan,
)
from tests.harness.contractions import Problem, tensor_choice

SQUARES = "s(n, m) +=! (x(n, d) - c(m, d)) * (x(n, d) - c(m, d))"
BODIES = {
    "nearest": "s(n, m) +=! fabs(x(n, d) - c(m, d))  y(n) min=! s(n, m)",
    "density": f"{SQUARES}  y(n) +=! exp(-s(n, m) / 8)",
    "log_sum_exp": """s(n, m) +=! x(n, d) * c(m, d)
        top(n) max=! s(n, m)  z(n) +=! exp(s(n, m) - top(n))  y(n) = log(z(n)) + top(n)""",
    "two_sums": """s(n, m) +=! x(n, d) * c(m, d)  t(n, m) +=! fabs(x(n, d) + c(m, d))
        y(n) +=! tanh(s(n, m)) * t(n, m)""",
}
GATHERED = """def f(float(N, D) x, float(M, D) c, int32(D) ids) -> y {
    s(n, m) +=! x(n, ids(d)) * c(m, d)
    y(n, o) +=! tanh(s(n, m)) * c(m, o)
}"""


def gradient(name, **keywords):
    return tc.define(f"def f(float(N, D) x, float(M, D) c) -> y {{ {BODIES[name]} }}", **keywords).grad()


def shapes(n, m, d):
    return [(n, d), (m, d), (n,)]


def inputs(*sizes):
    """Multiples of a power of two, so that no comparison of distances depends on rounding."""
    rng = np.random.default_rng(0)
    return [(rng.integers(-32, 32, shape) / 32).astype(np.float32) for shape in shapes(*sizes)]


def choices(plan, seeds):
    default = choose(plan)
    recomputing = [name for name in plan.families if name.endswith(".recompute")]
    assert recomputing
    start = choose(plan, Schedule.from_nested({name: {"unroll": False} for name in recomputing}))
    drawn = (
        {name: random_schedule(random.Random(seed), plan.families[name]) for name in recomputing} for seed in seeds
    )
    return [default, *(start | each for each in drawn)]


@pytest.mark.parametrize("sizes", [(16384, 1024, 64), (20000, 20000, 300)])
@pytest.mark.parametrize("name", BODIES)
def test_a_gradient_stores_no_matrix_that_its_forward_pass_does_not(name, sizes):
    plan = plan_for(gradient(name), shapes(*sizes), H100)
    assert max(place.buffer.size for place in plan.layouts.values()) == sizes[0] * sizes[2]


def test_the_default_stages_what_the_temporary_is_computed_from():
    choice = choose(plan_for(gradient("nearest"), shapes(16384, 1024, 64), H100))
    for name in ("dx.recompute", "dc.recompute"):
        assert choice[name].to_nested()["inner"]["shared"].items() >= {("x", "n"), ("c", "m")}


def test_a_gradient_may_store_what_its_forward_pass_stores():
    text = f"def f(float(N, D) x, float(M, D) c) -> y {{ {SQUARES}  y(n, o) +=! exp(-s(n, m)) * c(m, o) }}"
    plan = plan_for(tc.define(text).grad(), [(4096, 64), (1024, 64), (4096, 64)], H100)
    assert not any(name.endswith(".recompute") for name in plan.families)


@pytest.mark.parametrize("name", BODIES)
def test_gpu_code(name):
    kernel, given = gradient(name), inputs(21, 19, 9)
    plan = recomputing_plan(kernel, given, SMALL_GPU, data_bytes=300)
    for choice in choices(plan, range(2)):
        assert_matches_reference(kernel, given, interpret(plan, choice, given))


def test_cpu_code():
    kernel, given = gradient("density", dynamic=("N", "D")), inputs(250, 271, 19)
    for choice in choices(plan_for(kernel, given, cpu_model()), range(1)):
        assert_matches_reference(kernel, given, kernel(*given, options=as_options(choice)))


def test_dynamic_axes_that_are_shorter_than_their_tiles():
    kernel, given = gradient("density", dynamic=("N", "M", "D")), inputs(18, 21, 9)
    plan = recomputing_plan(kernel, given, SMALL_GPU, data_bytes=300)
    for choice in choices(plan, range(3)):
        assert_matches_reference(kernel, given, interpret(plan, choice, given))


def test_a_bad_index_inside_the_temporary_is_reported():
    kernel, ids = tc.define(GATHERED), np.arange(8, dtype=np.int32)
    given = [*inputs(20, 18, 8)[:2], ids]
    plan = recomputing_plan(kernel, given, SMALL_GPU)
    for choice in choices(plan, range(2)):
        ids[5] = 2
        assert_matches_reference(kernel, given, interpret(plan, choice, given))
        ids[5] = 8
        with pytest.raises(tc.IndexOutOfRange, match="ids"):
            interpret(plan, choice, given)


def wide_chain(width):
    return Problem(
        f"half(20,24) X, half(24,40) A, half({width},40) B",
        "H(m,n) +=! X(m,k) * A(k,n)  Y(m,e) +=! half(tanh(H(m,n))) * B(e,n)",
    )


@pytest.mark.parametrize("width", [264, 300, 512])
def test_a_chain_that_is_wider_than_a_block(width):
    kernel, given = wide_chain(width).kernel(), wide_chain(width).inputs()
    plan = recomputing_plan(kernel, given, H100)
    choice = tensor_choice(random.Random(width), plan)
    assert list(choice) == ["Y.chain"]
    assert_matches_reference(kernel, given, interpret(plan, choice, given))


def test_a_stored_product_is_not_repeated_for_a_wide_chain():
    assert "Y.chain" not in plan_for(wide_chain(512).kernel(), wide_chain(512).inputs(), H100).families


def contrastive():
    body = BODIES["log_sum_exp"].replace("x(n, d) * c(m, d)", "float(x(n, d)) * float(c(m, d))")
    return tc.define(f"def f(half(N, D) x, half(M, D) c) -> y {{ {body} }}").grad()


def test_a_wide_16_bit_gradient_stays_on_the_tensor_cores():
    assert {"dx.chain", "dc.chain"} <= set(choose(plan_for(contrastive(), shapes(32768, 32768, 512), H100)))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [300, 320])
def test_wide_chains_on_a_gpu(width):
    *points, weights = inputs(8000, 7001, width)
    given = [*((each / 4).astype(np.float16) for each in points), weights]
    assert "dx.chain" in choose(plan_for(contrastive(), given, gpu(0).model))
    found = contrastive()(*given, device="cuda")
    x, c = (each.astype(np.float64) for each in given[:2])
    shares = softmax(x @ c.T, axis=1) * weights[:, None]
    for gradient, wanted in zip(found, (shares @ c, shares.T @ x), strict=True):
        assert np.linalg.norm(gradient - wanted) < 3e-3 * np.linalg.norm(wanted)


def test_winners_and_pins_that_name_the_stored_matrix_still_apply(own_cache):
    compiler = gradient("density").__tcjit__.compiler
    call = compiler.specialise(compiler.parsed.describe(shapes(2048, 1024, 64)), H100)

    def chosen(options):
        return compiler.lower(*call, compiler.select(options)).choice

    def as_winner(choice):
        options, selection = tc.Options(), compiler.select()
        problem = selection.problem(selection.plan(*call))
        options.tuned = [Winner(problem, "f", selection.function.identity[1], choice, 2, 1)]
        return options

    recomputing, storing = chosen(None), chosen({"schedule": {"recompute": False}})
    assert set(recomputing) == {"dx.recompute", "dc.recompute"} and "ds" in storing
    assert chosen({"schedule": {"recompute": True}}) == recomputing
    assert [chosen(as_winner(each)) for each in (recomputing, storing)] == [recomputing, storing]
    assert "ds" in chosen({"schedule": {"dx": {"shared": {"ds": "n"}}}})


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", BODIES)
def test_on_a_gpu(name, seed):
    kernel, given = gradient(name, dynamic=("N", "M") if seed == 2 else ()), inputs(400, 301, 12)
    choice = choices(plan_for(kernel, given, gpu(0).model), range(seed, 2 * seed))[-1]
    assert_matches_reference(kernel, given, kernel(*given, options=as_options(choice), device="cuda"))
