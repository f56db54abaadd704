"""Producers and consumers on Hopper, and what only its instructions allow: wide chains and 8-bit floats."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.ir.statements import If
from tcjit.codegen.schedule import Schedule
from tcjit.runtime.binaries import toolchain
from tcjit.runtime.binaries.build import job_for
from tcjit.runtime.cuda.device import gpu
from tests.harness.cases import H100, assert_matches_reference, choose, interpret, on_gpu, plan_for
from tests.harness.contractions import CHAINS, CONTRACTIONS, WIDE_CHAINS
from tests.harness.interpreter import KernelFault, run_kernel
from tests.harness.machine_code import disassembled, early_uses

PROBLEMS = CONTRACTIONS | CHAINS | WIDE_CHAINS
ALL = {"ping_pong": True, "overlap": True, "persistent": True}
SHORT = {"block": {"rows": 128, "columns": 32}, "warps": {"rows": 8}, "stages": 2, "parts": 1}
CASES = {
    "overlapped": ("causal_with_bias", SHORT | ALL | {"skip_masked": True}),
    "an odd number of bands": ("backward_along_rows", ALL | {"block": {"rows": 64}, "warps": {"rows": 4}}),
    "with no turns": ("sequence_lengths", SHORT | ALL | {"parts": 3}),
    "not overlapped": ("backward_along_columns", SHORT | ALL | {"overlap": False}),
    "lent tiles": ("backward_along_rows", SHORT | ALL),
    "three consumers": ("attention", ALL | {"block": {"rows": 192, "columns": 64}, "warps": {"rows": 12}}),
    "copied by threads": ("paged_with_bias_table", {"overlap": True}),
    "several steps": ("perceptron", SHORT | {"block": {"rows": 128, "columns": 32, "depth": 64}}),
    "values in the keys": ("values_in_the_keys", {"ping_pong": True, "overlap": True, "parts": 2}),
    "wide values": ("wide_values", {"ping_pong": True, "overlap": False}),
    "many tiles": ("many_tiles", {"persistent": True, "instruction": "wgmma"}),
    "a convolution": ("convolution", {"instruction": "wgmma"}),
    "8-bit floats": (
        "float8",
        {
            "float8": True,
            "ping_pong": True,
            "block": {"rows": 128, "depth": 64},
            "warps": {"rows": 8},
            "blocks_per_processor": 1,
        },
    ),
    "doubles": ("double", {}),
}


def chosen(case, device, batch=2):
    name, pins = CASES[case]
    problem = PROBLEMS[name]
    if batch != 2 and not problem.values:
        problem = replace(problem, parameters=problem.parameters.replace("(2,", f"({batch},"))
    plan = plan_for(problem.kernel(), inputs := problem.inputs(), device)
    switches = {"tensor_cores": True, "fuse": name not in CONTRACTIONS}
    choice = choose(plan, Schedule.from_nested(switches))
    for own in (each for each in choice if each.endswith((".mma", ".chain"))):
        choice = choose(plan, Schedule.from_nested(switches | {own: pins | {"specialise": True}}))
        assert choice[own]["specialise",]
    return problem.kernel(), inputs, plan, choice


@pytest.mark.parametrize("case", CASES)
def test_in_the_interpreter(case):
    kernel, inputs, plan, choice = chosen(case, replace(H100, processors=1))
    assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu(case):
    if gpu(0).model.compute_capability != (9, 0):
        pytest.skip("it needs Hopper")
    kernel, inputs, _, choice = chosen(case, gpu(0).model, batch=140)
    schedule = {family: each.to_nested() for family, each in choice.items()}
    assert_matches_reference(kernel, inputs, kernel(*map(on_gpu, inputs), options={"schedule": schedule}))


@pytest.mark.parametrize("without", ["vacancies", "first_arrivals", "pass_baton", "give_registers", "publish_shared"])
def test_the_interpreter_notices_what_is_missing(without, monkeypatch):
    def is_dropped(statement):
        name = getattr(statement, "name", "")
        return name == without or (name == "wait_for_arrival" and without in statement.places[0].buffer.name)

    def drop(body):
        kept = (replace(x, otherwise=drop(x.otherwise)) if isinstance(x, If) else x for x in body if not is_dropped(x))
        return tuple(replace(each, body=drop(each.body)) if hasattr(each, "body") else each for each in kept)

    monkeypatch.setattr(
        "tests.harness.cases.run_kernel",
        lambda kernel, given: run_kernel(replace(kernel, body=drop(kernel.body)), given),
    )
    _, inputs, plan, choice = chosen(
        "doubles" if without == "publish_shared" else "overlapped", replace(H100, processors=1)
    )
    with pytest.raises(KernelFault):
        interpret(plan, choice, inputs)


def test_registers_change_hands_in_the_machine_code():
    """nvJitLink would drop the instructions without a word."""
    _, _, plan, choice = chosen("8-bit floats", H100)
    job = job_for(plan.lower(choice)[-1], plan, fast_math=False)
    ptx = toolchain.to_ptx(job)
    assert "f32.e4m3.e5m2" in ptx and re.findall(r"setmaxnreg\.\w+\.sync\.aligned\.u32 (\d+)", ptx) == ["24", "240"]
    other = ptx.replace(".u32 240;", ".u32 232;")
    assert toolchain.to_cubin(ptx, (9, 0)) != toolchain.to_cubin(other, (9, 0))


def test_sums_are_not_read_before_their_products_end(tmp_path):
    """ptxas did so where it could unroll the steps, and the results were stored one by one."""
    kernel = tc.define("def f(half(B,I,F) X, half(I,O,F) W) -> (Y) { Y(b,o,f) +=! X(b,i,f) * W(i,o,f) }")
    plan = plan_for(kernel, [(256, 192, 576), (192, 192, 576)], H100)
    pins = {"specialise": True, "staged": False, "pack": True, "block": {"rows": 128, "columns": 64, "depth": 64}}
    job = job_for(plan.lower(choose(plan, Schedule.from_nested({"Y.mma": pins})))[-1], plan, fast_math=False)
    sass = disassembled(toolchain.build(job).code, tmp_path)
    assert not early_uses(sass)
    assert early_uses(sass.replace("gsb0, 0x0", "gsb0, 0x1"))


@pytest.mark.parametrize("case", ["overlapped", "several steps"])
def test_nor_are_those_of_a_chain(case, tmp_path):
    _, _, plan, choice = chosen(case, H100)
    sass = disassembled(toolchain.build(job_for(plan.lower(choice)[-1], plan, fast_math=False)).code, tmp_path)
    assert "gsb0, 0x1" in sass and not early_uses(sass)


def test_8_bit_sums_are_too_coarse_for_a_float_result():
    problem = CONTRACTIONS["float8"]
    for cast, is_offered in (("bfloat16", True), ("half", False), ("float", False)):
        own = replace(problem, body=problem.body.replace("bfloat16", cast))
        knobs = plan_for(own.kernel(), own.inputs(), H100).families["Y.mma"].knobs
        assert (("float8",) in {each.path for each in knobs}) is is_offered


@pytest.mark.parametrize("where", ["interpreter", pytest.param("real", marks=pytest.mark.gpu)])
def test_8_bit_products_of_small_whole_numbers_are_exact(where):
    kernel, inputs, plan, choice = chosen("8-bit floats", H100 if where == "interpreter" else gpu(0).model)
    left, right = (np.random.default_rng(at).integers(-2, 3, each.shape) for at, each in enumerate(inputs))
    inputs = [left.astype(inputs[0].dtype), right.astype(inputs[1].dtype)]
    options = {"schedule": {family: each.to_nested() for family, each in choice.items()}}
    [result] = (
        interpret(plan, choice, inputs) if where == "interpreter" else [kernel(*inputs, device="cuda", options=options)]
    )
    np.testing.assert_array_equal(result.astype(float), left @ right / 4)
