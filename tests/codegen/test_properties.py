"""Random programs at odd sizes, in random layouts, under random legal schedules, against the reference."""

import random

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

import tcjit as tc
from tcjit.codegen.schedule import Schedule
from tcjit.runtime.binaries import build, toolchain
from tcjit.runtime.cpu.launch import cpu_model
from tcjit.runtime.cuda.device import gpu
from tests.harness.cases import (
    SMALL_GPU,
    as_options,
    assert_matches_reference,
    choose,
    interpret,
    on_gpu,
    plan_for,
    random_case,
    random_choice,
    recomputing_plan,
)

randoms = st.randoms(use_true_random=True)


def draw(source, device):
    case = random_case(source)
    note(case)
    kernel = case.kernel
    plan = plan_for(kernel, case.inputs, device)
    choice = random_choice(source, plan)
    note(choice)
    return case, kernel, plan, choice


@settings(max_examples=300)
@given(randoms)
def test_gpu_code_under_random_schedules(source):
    case, kernel, plan, choice = draw(source, SMALL_GPU)
    assert_matches_reference(kernel, case.inputs, interpret(plan, choice, case.inputs))


@settings(max_examples=50)
@given(randoms)
def test_gpu_code_that_stores_as_little_as_it_can(source):
    case = random_case(source)
    plan = recomputing_plan(case.kernel, case.inputs, SMALL_GPU)
    assert_matches_reference(case.kernel, case.inputs, interpret(plan, random_choice(source, plan), case.inputs))


@settings(max_examples=40)
@given(randoms, st.booleans())
def test_gpu_code_under_default_schedules_fused_and_not(source, fuse):
    case = random_case(source)
    plan = plan_for(case.kernel, case.inputs, SMALL_GPU)
    choice = choose(plan, Schedule({("fuse",): fuse}))
    assert_matches_reference(case.kernel, case.inputs, interpret(plan, choice, case.inputs))


@settings(max_examples=30)
@given(randoms)
def test_cpu_code_under_random_schedules(source):
    case, kernel, _, choice = draw(source, cpu_model())
    assert_matches_reference(kernel, case.inputs, kernel(*case.copies, options=as_options(choice)))


@settings(max_examples=10)
@given(randoms)
def test_gpu_code_compiles(source):
    pytest.importorskip("numba_cuda")
    _, _, plan, choice = draw(source, SMALL_GPU)
    for kernel in plan.lower(choice):
        assert toolchain.build(build.job_for(kernel, plan, fast_math=False)).code.startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(160))
def test_on_a_gpu_under_random_schedules(seed):
    source = random.Random(seed)
    case = random_case(source)
    kernel = case.kernel
    options = as_options(random_choice(source, plan_for(kernel, case.inputs, gpu(0).model)))
    first, again = (kernel.__tcjit__.run(list(map(on_gpu, case.inputs)), options=options, device=0) for _ in range(2))
    assert_matches_reference(kernel, case.inputs, first)
    if not any(statement.scatter for statement in kernel.__tcjit__.parsed.declared.statements):
        assert [tc.to_numpy(each).tobytes() for each in first] == [tc.to_numpy(each).tobytes() for each in again]
