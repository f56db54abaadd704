"""Each form of the language in the reference, on both targets, under random schedules and at dynamic sizes."""

import random

import numpy as np
import pytest

from tcjit.runtime.binaries import build, toolchain
from tcjit.runtime.cpu.launch import cpu_model
from tcjit.runtime.cuda.device import gpu
from tests.harness.cases import H100, SMALL_GPU, as_options, choose, define_quietly, interpret, plan_for, random_choice
from tests.harness.differences import as_tuple
from tests.harness.forms import FORMS


def kernel_of(name, is_dynamic=False):
    text = f"def f{FORMS[name][0]}"
    sizes = define_quietly(text).__tcjit__.parsed.declared.size_names
    return define_quietly(text, dynamic=sizes if is_dynamic else ())


def inputs_of(name):
    return [np.array(each) if isinstance(each, np.ndarray) else each for each in FORMS[name][1]]


def assert_as_expected(name, results):
    for got, want in zip(as_tuple(results), as_tuple(FORMS[name][2]), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        is_narrow = want.dtype.isbuiltin != 1
        np.testing.assert_array_equal(*(each.astype(np.float32) if is_narrow else each for each in (got, want)))


@pytest.mark.parametrize("name", FORMS)
def test_the_reference(name):
    assert_as_expected(name, kernel_of(name).reference(*inputs_of(name)))


@pytest.mark.parametrize("name", FORMS)
def test_the_default_schedule(name, device):
    assert_as_expected(name, kernel_of(name)(*inputs_of(name), device=device))


@pytest.mark.parametrize("name", FORMS)
def test_a_random_schedule_at_dynamic_sizes(name, device):
    kernel = kernel_of(name, is_dynamic=True)
    plan = plan_for(kernel, inputs_of(name), cpu_model() if device == "cpu" else gpu(0).model)
    options = as_options(random_choice(random.Random(0), plan))
    assert_as_expected(name, kernel(*inputs_of(name), device=device, options=options))


@pytest.mark.parametrize("name", FORMS)
def test_gpu_code_under_random_schedules(name):
    for seed in range(1, 4):
        plan = plan_for(kernel_of(name, is_dynamic=seed == 3), inputs_of(name), SMALL_GPU)
        assert_as_expected(name, tuple(interpret(plan, random_choice(random.Random(seed), plan), inputs_of(name))))


@pytest.mark.parametrize("name", FORMS)
def test_gpu_code_compiles(name):
    pytest.importorskip("numba_cuda")
    for device in (H100, SMALL_GPU) if "float8" in FORMS[name][0] else (H100,):
        plan = plan_for(kernel_of(name), inputs_of(name), device)
        for kernel in plan.lower(choose(plan)):
            assert toolchain.build(build.job_for(kernel, plan, fast_math=False)).code.startswith(b"\x7fELF")
