"""Running GPU code in the interpreter as one of two small devices, or on a real GPU."""

from dataclasses import replace

import pytest

from tcjit.codegen.schedule import Schedule
from tcjit.runtime.cuda.device import gpu
from tests.harness.cases import H100, SMALL_GPU, choose, copy_of, interpret, on_gpu, plan_for

# With so few multiprocessors, a persistent block gets several tiles of a small problem.
DEVICES = {"hopper": replace(H100, processors=2), "ampere": replace(SMALL_GPU, processors=2)}
WHERE = [*DEVICES, pytest.param("cuda", marks=pytest.mark.gpu)]


def run_pinned(kernel, inputs, where, pins):
    if where == "cuda":
        return kernel(*inputs, device=0, options={"schedule": pins})
    plan = plan_for(kernel, inputs, DEVICES[where])
    return interpret(plan, choose(plan, Schedule.from_nested(pins)), inputs)


def run_chosen(kernel, inputs, where, choice_for):
    """`choice_for` is given the plan. The inputs are left as they are."""
    plan = plan_for(kernel, inputs, gpu(0).model if where == "cuda" else DEVICES[where])
    choice = choice_for(plan)
    if where == "cuda":
        return kernel(*map(on_gpu, inputs), options={"schedule": {x: own.to_nested() for x, own in choice.items()}})
    return interpret(plan, choice, list(map(copy_of, inputs)))
