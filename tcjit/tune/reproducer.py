"""A candidate that gives a wrong answer is a bug in tcjit, and leaves a script that reproduces it."""

import io
import pprint
from collections.abc import Mapping, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from tcjit.codegen.planner.pins import Pins
from tcjit.codegen.planner.plan import make_plan
from tcjit.codegen.planner.variant import Variant
from tcjit.codegen.schedule import Choice, Schedule
from tcjit.errors import FileError, TuningWarning
from tcjit.jit.comprehension import Comprehension, Placeholder, own_text, program_text
from tcjit.lang.binding import Shape
from tcjit.lang.dtypes import BY_NAME, Array
from tcjit.lang.syntax import Function
from tcjit.runtime.binaries import cache
from tcjit.runtime.binaries.build import compile_plan
from tcjit.runtime.cpu.launch import cpu_model
from tcjit.runtime.cuda.device import gpu
from tcjit.support.files import write_atomically
from tcjit.support.messages import warn
from tcjit.tune.measure.fixture import make_fixture
from tcjit.tune.measure.runner import Runner
from tcjit.tune.task import Task

_SCRIPT = """\
# On {device}, {detail}.
# Run this file to check that schedule again, on the same data. It raises WrongAnswer while the bug is there.
import tcjit as tc
from tcjit.codegen.planner.variant import Layout, Variant
from tcjit.tune.reproducer import reproduce


{definitions}
reproduce(
    program.__tcjit__.parsed.with_dynamic({dynamic}),
    inputs={inputs},
    variant={variant},
    on_gpu={on_gpu},
    fast_math={fast_math},
    tf32={tf32},
    seed={seed},
    script=__file__,
    schedule={schedule},
    largest_stored={largest_stored},
)
"""


_DEFINITION = """\
def {name}({parameters}):
    pass


{name}.__doc__ = (
{text}
)
{name} = tc.define({name}, results={results})"""


def _definition(name: str, function: Function) -> str:
    """After those of the kernels that it calls."""
    is_short = function.short_form
    text = own_text(function) if is_short else program_text(function)
    own = _DEFINITION.format(
        name=name,
        parameters=", ".join(each.name.text for each in function.inputs if is_short),
        text="\n".join(f"    {line!r}" for line in text.splitlines(keepends=True)),
        results=[each.name.text for each in function.results] if is_short else None,
    )
    return "\n\n\n".join([*starmap(_definition, function.kernels.items()), own])


def report_wrong_answer(
    parsed: Comprehension, task: Task, seed: int, kept: Mapping[str, Array], choice: Choice, detail: str
) -> None:
    """`kept` is the caller's data in the fixture, which goes in a file beside the script."""
    plan, bound, function = task.plan, task.plan.bound, parsed.function
    script = _SCRIPT.format(
        device=plan.device.name,
        detail=detail,
        definitions=_definition("program", function),
        inputs=[
            bound.sizes[name] if name in bound.program.scalar_sizes else (str(dtype), shape)
            for name in bound.program.inputs
            for shape, dtype in [bound.array_type(name)]
        ],
        dynamic=parsed.dynamic_names,
        variant=plan.variant,
        on_gpu=plan.device.is_gpu,
        fast_math=task.fast_math,
        tf32=plan.tf32,
        seed=seed,
        largest_stored=plan.largest_stored,
        schedule=pprint.pformat({name: each.to_nested() for name, each in choice.items()}, sort_dicts=False),
    )
    path = cache.root() / "bugs" / f"wrong_{cache.key_of(script)[:12]}.py"
    try:
        write_atomically(path, script.encode())
        if kept:
            np.savez(archive := io.BytesIO(), *kept.values(), names=list(kept))
            write_atomically(path.with_suffix(".npz"), archive.getvalue())
        where = f"this script reproduces it: {path}"
    except FileError:
        where = f"this script reproduces it:\n{script}"
    warn(f"a candidate was discarded because {detail}. That is a bug in tcjit; {where}", TuningWarning)


def reproduce(
    parsed: Comprehension,
    inputs: Sequence[tuple[str, Shape] | int],
    variant: Variant,
    on_gpu: bool,
    fast_math: bool,
    tf32: bool,
    seed: int,
    script: str,
    schedule: Mapping[str, Any],
    largest_stored: int | None,
) -> None:
    """Does in this process what the worker did."""
    given = [each if isinstance(each, int) else Placeholder(each[1], BY_NAME[each[0]]) for each in inputs]
    device, bound = gpu(0) if on_gpu else None, parsed.bind(parsed.describe(given))
    plan, kept = make_plan(bound, variant, device.model if device else cpu_model(), tf32, largest_stored), {}
    if (path := Path(script).with_suffix(".npz")).exists():
        with np.load(path) as archive:
            names = map(str, archive["names"])
            kept = {name: archive[f"arr_{at}"].view(bound.dtype(name).numpy) for at, name in enumerate(names)}
    fixture, _ = make_fixture(plan, lambda names: {name: each for name, each in kept.items() if name in names}, seed)
    runner, stand_in = Runner(0 if on_gpu else None), None
    runner.load(fixture)
    if fixture.needs_stand_in:
        stand_in = runner.stand_in(compile_plan(plan, Pins(plan, {}).choose(), fast_math, device))
    choice = {name: Schedule.from_nested(nested) for name, nested in schedule.items()}
    runner.check(compile_plan(plan, choice, fast_math, device), stand_in)
    print("The schedule passes its check.")
