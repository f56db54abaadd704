import random
from dataclasses import replace

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.device import GPU_MODELS
from tcjit.codegen.ir.statements import Instruction, statements_in
from tcjit.codegen.planner.pins import Pins
from tcjit.codegen.planner.workspace import workspace
from tcjit.codegen.schedule import Schedule
from tcjit.runtime.binaries import toolchain
from tcjit.runtime.binaries.build import job_for
from tcjit.runtime.cpu.launch import cpu_model
from tcjit.runtime.cuda.device import gpu
from tests.harness.cases import (
    H100,
    SMALL_GPU,
    assert_matches_reference,
    choose,
    define_quietly,
    in_random_layout,
    interpret,
    on_gpu,
    plan_for,
)
from tests.harness.contractions import CHAINS, CONTRACTIONS, Problem, random_problem, tensor_choice
from tests.harness.interpreter import KernelFault, run_kernel
from tests.harness.places import DEVICES

PROBLEMS = CONTRACTIONS | CHAINS
HOPPER, AMPERE = DEVICES["hopper"], DEVICES["ampere"]
MATMUL = "def f(half(M,K) A, half(K,N) B) -> (Y) { Y(m,n) +=! A(m,k) * B(k,n) }"


def planned(problem, device, dtype="half", inputs=None):
    return plan_for(problem.kernel(dtype), inputs or problem.inputs(dtype), device)


def drawn(name, seed, device):
    problem, draw = PROBLEMS[name], random.Random(f"{name} {seed}")
    problem = problem.with_dynamic_lengths(draw) if seed == 2 else problem
    dtype = draw.choice(("half", "half", "bfloat16"))
    inputs = problem.inputs(dtype, seed)
    inputs = [in_random_layout(draw, each) for each in inputs] if seed % 5 == 4 else inputs
    plan = planned(problem, device, dtype, inputs)
    choice = tensor_choice(draw, plan, fuse=name in CHAINS)
    assert any(family.endswith(".chain" if name in CHAINS else ".mma") for family in choice)
    return problem.kernel(dtype), inputs, plan, choice


def default_names(text, shapes, device=H100, **pins):
    return list(choose(plan_for(define_quietly(text), shapes, device), Schedule.from_nested(pins)))


@pytest.mark.parametrize(
    ("name", "seed", "device"),
    [pytest.param(name, 0, HOPPER, id=f"{name}-hopper") for name in PROBLEMS]
    + [pytest.param(name, 1, AMPERE, id=f"{name}-ampere") for name in (*CONTRACTIONS, "all_in_half", "log_sum_exp")],
)
def test_random_schedules_in_the_interpreter(name, seed, device):
    kernel, inputs, plan, choice = drawn(name, seed, device)
    assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))


@pytest.mark.parametrize("seed", range(12))
def test_random_contractions_in_any_layout_and_at_dynamic_sizes(seed):
    draw = random.Random(seed)
    problem = random_problem(draw)
    problem = problem.with_dynamic_lengths(draw) if seed % 2 else problem
    inputs = [in_random_layout(draw, each) if seed % 3 == 0 else each for each in problem.inputs()]
    plan = planned(problem, draw.choice((HOPPER, AMPERE)), inputs=inputs)
    choice = tensor_choice(draw, plan)
    assert any(family.endswith((".mma", ".chain")) for family in choice)
    assert_matches_reference(problem.kernel(), inputs, interpret(plan, choice, inputs))


@pytest.mark.parametrize("where", ["fake", pytest.param("real", marks=pytest.mark.gpu)])
def test_one_attention_kernel_serves_every_length_of_a_bucket(where, request):
    if where == "fake":
        request.getfixturevalue("fake_cuda")
    problem = replace(CHAINS["sliding_window"], dynamic=(70, 150))
    kernel = define_quietly(
        str(problem.kernel()), dynamic=("L70", "L150"), options={"schedule": {"fuse": True, "tensor_cores": True}}
    )
    rng = np.random.default_rng(0)
    for queries, keys in [(50, 100), (33, 65), (64, 128)]:
        inputs = [rng.normal(size=(2, *shape)).astype(np.float16) for shape in ((queries, 32), (keys, 32), (keys, 24))]
        assert_matches_reference(kernel, inputs, kernel(*inputs, device="cuda"))
    assert "mma" in kernel.source(*inputs, target="cuda")
    assert len(kernel.__tcjit__.compiler.executables) == 1


def test_a_scatter_beside_a_chain_still_runs():
    problem = Problem(
        "half(40,32) X, half(48,32) C, int32(40) I",
        """S(m,n) +=! float(X(m,k)) * float(C(n,k))  H(m) max=! S(m,n)  H(I(m)) += 1
        Y(m) +=! exp(S(m,n) - H(m))""",
        {"I": lambda rng, shape: rng.integers(0, 40, shape)},
        results="H, Y",
    )
    plan = planned(problem, AMPERE)
    choice = tensor_choice(random.Random(0), plan)
    assert any(name.endswith(".chain") for name in choice)
    assert_matches_reference(problem.kernel(), problem.inputs(), interpret(plan, choice, problem.inputs()))


def test_a_sum_of_squared_weights_is_not_rescaled_as_if_it_were_linear():
    problem = Problem(
        "half(16,32) X, half(200,32) C",
        "S(m,n) +=! X(m,k) * C(n,k)  T(m) max=! S(m,n)  P(m,n) = half(exp(S(m,n) - T(m)))  Y(m) +=! P(m,n) * P(m,n)",
    )
    plan = planned(problem, AMPERE)
    choice = tensor_choice(random.Random(0), plan)
    assert_matches_reference(problem.kernel(), problem.inputs(), interpret(plan, choice, problem.inputs()))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 2, 4])
@pytest.mark.parametrize("name", PROBLEMS)
def test_random_schedules_on_a_gpu(name, seed):
    kernel, inputs, _, choice = drawn(name, seed, gpu(0).model)
    schedule = {family: each.to_nested() for family, each in choice.items()}
    assert_matches_reference(kernel, inputs, kernel(*map(on_gpu, inputs), options={"schedule": schedule}))


@pytest.mark.gpu
def test_a_repeated_call_follows_its_arrays():
    problem = CONTRACTIONS["row_row"]
    kernel = define_quietly(str(problem.kernel()), options={"schedule": {"tensor_cores": True}})
    inputs = [list(map(on_gpu, problem.inputs(seed=seed))) for seed in range(3)]
    for given, result in [(each, kernel(*each)) for each in inputs * 2]:
        assert_matches_reference(kernel, given, result)


@pytest.mark.gpu
def test_quotients_and_roots_stay_exact_beside_wgmma():
    values = np.float32([0, -0.0, 1, 3, 7, 49, 1e-42, 2e38, 3e38, -5, 0.1, np.inf, -np.inf, np.nan, 1e-20, 1e20])
    tops, bottoms = np.tile(values, (64, 4)), np.tile(values[:, None], (4, 64))
    kernel = tc.define(
        """def f(half(M,K) A, half(N,K) B, float(M,N) X, float(M,N) Z) -> (Q, R) {
            S(m,n) +=! float(A(m,k)) * float(B(n,k))
            Q(m,n) = X(m,n) * S(m,n) / Z(m,n)
            R(m,n) = sqrt(X(m,n) * S(m,n))
        }""",
        options={"schedule": {"tensor_cores": True}},
    )
    quarters = np.full((64, 16), 0.25, np.float16)
    quotients, roots = kernel(quarters, quarters, tops, bottoms, device="cuda")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(quotients, tops / bottoms, rtol=2**-22, atol=2**-148)
        np.testing.assert_allclose(roots, np.sqrt(tops), rtol=2**-22)
    assert (quotients[4, 5], quotients[3, 3], roots[0, 5]) == (7, 1, 7)


@pytest.mark.parametrize("without", ["wait_for_copies", "wait_for_arrival", "wait_for_products", "Barrier"])
def test_the_interpreter_notices_a_missing_wait(without, monkeypatch):
    def drop(body):
        kept = [each for each in body if without not in (getattr(each, "name", ""), type(each).__name__)]
        return tuple(replace(each, body=drop(each.body)) if hasattr(each, "body") else each for each in kept)

    monkeypatch.setattr(
        "tests.harness.cases.run_kernel",
        lambda kernel, given: run_kernel(replace(kernel, body=drop(kernel.body)), given),
    )
    problem = CONTRACTIONS["convolution"]
    plan = planned(problem, HOPPER)
    with pytest.raises(KernelFault):
        interpret(plan, choose(plan, Schedule({("instruction",): "wgmma"})), problem.inputs())


@pytest.mark.parametrize(
    ("name", "device", "wanted"),
    [
        ("gated", H100, ["wgmma.mma_async", "cp.async.bulk.tensor", "tensor_map_2[128]"]),
        ("attention", H100, ["wgmma.mma_async", "ex2.approx"]),
        ("row_column", SMALL_GPU, ["mma.sync.aligned.m16n8k16", "ldmatrix.sync.aligned.m8n8.x4.trans", "cp.async.cg"]),
        ("tf32", SMALL_GPU, ["m16n8k8.row.col.f32.tf32.tf32"]),
    ],
)
def test_kernels_compile_to_the_instructions_of_their_gpu(name, device, wanted):
    plan = planned(PROBLEMS[name], device)
    pins = {("tensor_cores",): True, ("fuse",): True}
    [(family, schedule)] = choose(plan, Schedule(pins)).items()
    best = plan.families[family].seeds()[0] if device is H100 else schedule
    job = job_for(plan.families[family].lower(best)[0], plan, fast_math=False)
    ptx = toolchain.to_ptx(job)
    assert [text for text in wanted if text not in ptx] == []
    assert ".f64" not in ptx
    assert ".local" not in ptx
    assert device is not H100 or "div.rn" not in ptx
    assert toolchain.build(job).code.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("text", "device"),
    [
        (MATMUL, replace(SMALL_GPU, compute_capability=(7, 5))),
        (MATMUL, cpu_model()),
        (MATMUL.replace("half", "float"), GPU_MODELS["RTX 4090"]),
        (MATMUL.replace("half", "double"), GPU_MODELS["RTX 4090"]),
        (MATMUL.replace("half", "int16"), H100),
        (MATMUL.replace("+=!", "max=!"), H100),
    ],
    ids=["old GPU", "CPU", "slow for floats", "slow for doubles", "wide integers", "no sum"],
)
def test_what_tensor_cores_cannot_speed_up_stays_tiled(text, device):
    assert default_names(text, [(512, 512)] * 2, device) == ["Y"]


def test_pins_choose_between_the_families():
    shapes = [(1024, 1024)] * 2
    assert default_names(MATMUL, shapes) == default_names(MATMUL, shapes, stages=3) == ["Y.mma"]
    assert (
        default_names(MATMUL, shapes, tensor_cores=False) == default_names(MATMUL, shapes, threads={"m": 16}) == ["Y"]
    )
    with pytest.raises(tc.ScheduleError, match="bytes of shared memory, and the limit"):
        default_names(MATMUL, shapes, block={"rows": 128, "columns": 256, "depth": 128}, stages=8)
    with pytest.raises(tc.ScheduleError, match=r"no knob 'block\.row'.*block\.rows"):
        default_names(MATMUL, shapes, block={"row": 128})


def test_a_stored_tiled_winner_is_still_used():
    plan = plan_for(define_quietly(MATMUL), [(1024, 1024)] * 2, H100)
    winner = choose(plan, Schedule({("tensor_cores",): False}))
    assert choose(plan, Schedule(), winner) == winner


@pytest.mark.parametrize("name", ["attention", "causal_with_bias", "soft_cap", "scale_of_either_sign"])
@pytest.mark.parametrize("device", [H100, SMALL_GPU], ids=["hopper", "ampere"])
def test_attention_needs_no_more_than_linear_memory(name, device):
    problem = CHAINS[name]
    for length in (4096, 32768):
        text = str(problem.kernel()).replace("70", str(length)).replace("150", str(length))
        shapes = [tuple(length if n in (70, 150) else n for n in each.shape) for each in problem.inputs()]
        plan = plan_for(define_quietly(text), shapes, device)
        assert [len(Pins(plan, {}).alternatives(region)) for region in plan.regions] == [1]
        assert workspace(plan, plan.lower(choose(plan)))[1] <= 2048 * length


def test_scores_that_are_a_result_are_stored():
    problem = replace(CHAINS["attention"], results="S, Y")
    plan = planned(problem, HOPPER)
    choice = choose(plan, Schedule({("tensor_cores",): True}))
    assert not any(name.endswith(".chain") for name in choice)
    assert_matches_reference(problem.kernel(), problem.inputs(), interpret(plan, choice, problem.inputs()))


@pytest.mark.parametrize(
    ("name", "ids", "tensor"),
    [
        ("gathered", 1, "A"),
        ("gathered_depth", 1, "A"),
        ("paged_with_bias_table", 3, "[KV]"),
        ("paged_with_bias_table", 5, "B"),
    ],
)
@pytest.mark.parametrize("bad", [-1, 9])
def test_a_bad_index_is_reported(name, ids, tensor, bad):
    problem = PROBLEMS[name]
    inputs, plan = problem.inputs(), planned(problem, AMPERE)
    inputs[ids].flat[-1] = bad
    with pytest.raises(tc.IndexOutOfRange, match=f"'{tensor}'"):
        interpret(plan, tensor_choice(random.Random(bad), plan), inputs)


def test_infinities_beside_the_edge_do_not_leak_into_the_padding():
    problem = Problem("half(17,24) A, half(24,18) B", "Y(m,n) +=! A(m,k) * B(k,n)")
    left, right = (np.ones_like(each) for each in problem.inputs())
    left[-1, -1] = right[-1, -1] = np.inf
    plan = planned(problem, AMPERE)
    [result] = interpret(plan, choose(plan, Schedule({("block", "depth"): 32})), [left, right])
    expected = np.full((17, 18), 24.0)
    expected[-1] = expected[:, -1] = np.inf
    np.testing.assert_array_equal(result, expected)


def test_an_awkward_operand_is_packed_only_when_that_pays():
    def instructions(size):
        plan = plan_for(define_quietly(MATMUL), [(size, size)] * 2, H100)
        kernels = plan.lower(choose(plan))
        return len(kernels), {each.name for each in statements_in(kernels[-1].body) if isinstance(each, Instruction)}

    assert instructions(4096)[0] == 1
    launches, names = instructions(4001)
    assert launches == 3
    assert "copy_box" in names


@pytest.mark.parametrize(
    ("name", "sums", "rounds"), [("added", 1, 3), ("added_across_layouts", 1, 1), ("added_and_kept", 2, 1)]
)
def test_products_that_are_only_added_share_their_sums(name, sums, rounds):
    contraction = planned(CONTRACTIONS[name], HOPPER).families["Y.mma"].contraction
    assert (len({each.result for each in contraction.products}), len(contraction.rounds)) == (sums, rounds)
