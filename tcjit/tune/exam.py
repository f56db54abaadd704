"""The inputs that candidates run on, and what they must give."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tcjit.capacity import require_host_memory
from tcjit.codegen.plan import Plan
from tcjit.errors import IndexOutOfRange
from tcjit.lang import reference
from tcjit.lang.binding import Shape
from tcjit.lang.dtypes import Array, DType
from tcjit.lang.rounding import Estimate
from tcjit.tune.data import LaidOut, lay_out, random_inputs

UsersInputs = Callable[[Container[str]], dict[str, Array]]  # those of the named ones that have values

_USUAL_TERMS, _MOST_TERMS = 4_000_000, 200_000_000  # for the reference to evaluate


@dataclass(frozen=True)
class Stored:
    """An input's bytes, and where among them its first element is."""

    memory: Array
    first: int


@dataclass(frozen=True)
class Exam:
    inputs: Sequence[Stored | int | float]
    results: Mapping[str, tuple[Shape, DType]]
    wanted: Mapping[str, reference.Selection]  # the elements that are compared
    expected: Mapping[str, Estimate] | None  # None if even one element is too much for the reference


def set_exam(plan: Plan, users_inputs: UsersInputs, seed: int) -> tuple[Exam, dict[str, Array]]:
    """Also gives the caller's inputs that it kept: only index data, since people tune on ones, which hides bugs."""
    bound, program, rng = plan.bound, plan.bound.program, np.random.default_rng(seed)
    on_host = program.inputs + (() if plan.device.is_gpu else program.results)
    require_host_memory(sum(map(bound.nbytes, on_host)), "the data to tune on")
    wanted, terms = reference.affordable_sample(bound, _USUAL_TERMS, rng)
    results = {name: (bound.shape(name), bound.dtype(name)) for name in program.results}

    def argument(name: str, laid_out: LaidOut) -> Stored | int | float:
        if name in plan.variant.scalars:
            return float(laid_out.values) if bound.dtype(name).is_float else int(laid_out.values)
        return Stored(laid_out.memory, laid_out.first)

    def keeping(names: Container[str]) -> tuple[Exam, dict[str, Array]]:
        kept = users_inputs(names)
        inputs = random_inputs(bound, kept, rng)
        laid_out = {name: lay_out(values, plan.variant.layouts.get(name)) for name, values in inputs.items()}
        values = {name: each.values for name, each in laid_out.items()}
        expected = reference.estimate(bound, values, wanted, tf32=plan.tf32) if terms <= _MOST_TERMS else None
        return Exam([argument(*pair) for pair in laid_out.items()], results, wanted, expected), kept

    try:
        return keeping(program.index_tensors | plan.variant.scalars | set(program.scalar_sizes))
    except IndexOutOfRange:  # other data decides which reads happen
        return keeping(program.inputs)


def loosely(values: Array) -> Estimate:
    """What to expect where the default schedule's results stand in for the reference."""
    if values.dtype.kind in "biu":
        return Estimate(values)
    sizes = np.nan_to_num(np.abs(values.astype(np.float64)), posinf=0)
    return Estimate(values, (sizes + sizes.max(initial=0)) * (1e-3 if values.itemsize > 2 else 2e-2))
