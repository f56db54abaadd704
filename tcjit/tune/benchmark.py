"""What `Kernel.benchmark` and `tcjit bench` share: the tuner's timers, in this process, on a call's own kernels."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np

from tcjit.codegen.planner.variant import Variant
from tcjit.errors import ArgumentError
from tcjit.jit.comprehension import Described, Placeholder, as_given, host_values
from tcjit.jit.function import JitFunction
from tcjit.lang.binding import Bound
from tcjit.lang.dtypes import Array, DType
from tcjit.options.options import OptionsLike
from tcjit.runtime.call.arguments import read_argument, read_outputs
from tcjit.runtime.call.placement import choose_device
from tcjit.runtime.cpu.launch import cpu_model
from tcjit.runtime.cuda.device import gpu
from tcjit.runtime.cuda.faults import faults
from tcjit.runtime.recipe import Recipe
from tcjit.support.host_memory import require_host_memory
from tcjit.support.messages import counted
from tcjit.tune.measure.fixture import Case, Fixture
from tcjit.tune.measure.peaks import peaks_of
from tcjit.tune.measure.random_inputs import Stored, blaming_random_inputs, lay_out, random_inputs
from tcjit.tune.measure.rivals import Rivals, compare
from tcjit.tune.measure.runner import Runner
from tcjit.tune.measure.work import float_operations, has_fixed_ranges, least_bytes
from tcjit.tune.report.benchmark import Benchmark, LaunchTime


def benchmark(
    function: JitFunction, inputs: Sequence[Any], options: OptionsLike, device: Any, rivals: Rivals | None = None
) -> Benchmark:
    if rivals and not callable(rivals[1]):
        raise ArgumentError(f"against= takes a function of the same inputs, not {type(rivals[1]).__name__}")
    compiler, described = function.compiler, function.parsed.describe(inputs)
    bound = function.parsed.bind(described)
    program = bound.program
    require_host_memory(sum(map(bound.nbytes, program.inputs)), "the data to time on")
    values = random_inputs(bound, known := host_values(bound, described, program.inputs), np.random.default_rng(0))
    numbers = compiler.unset_numbers(described)

    def filled(name: str, given: Any, outline: Described) -> Any:
        if not isinstance(outline, Placeholder):
            return given
        return as_given(bound, name, values[name])[()] if name in numbers else as_given(bound, name, values[name])

    inputs = list(map(filled, program.inputs, inputs, described))
    arguments = list(map(read_argument, program.inputs, inputs))
    ordinal = choose_device(program, arguments, read_outputs(bound, [None] * len(program.results), arguments), device)
    model = cpu_model() if ordinal is None else gpu(ordinal).model
    bound, variant, _ = compiler.specialise(arguments, model)
    recipe = compiler.executable(bound, variant, ordinal, compiler.select(options)).recipe
    with blaming_random_inputs(bound, known):
        launches = _time_launches(recipe, bound, variant, values, ordinal)
    calls = compare(rivals, inputs, program.results, ordinal is not None) if rivals else []

    time_us, exact = sum(each.time_us for each in launches), Bound(program, bound.sizes)
    is_counted = time_us and has_fixed_ranges(bound)
    gb_s, gflop_s = (count(bound) / time_us / 1e3 if is_counted else None for count in (least_bytes, float_operations))
    is_double = any(each.value.dtype is DType.FLOAT64 for each in program.statements)
    return Benchmark(
        function.name,
        tuple(map(exact.describe, program.inputs)),
        f"{model.name}, {counted(model.processors, 'thread')}" if ordinal is None else str(gpu(ordinal)),
        time_us,
        launches,
        recipe.workspace_bytes,
        gb_s,
        gflop_s,
        peaks_of(model, DType.FLOAT64 if is_double else DType.FLOAT32),
        *calls,
    )


def _time_launches(
    recipe: Recipe, bound: Bound, variant: Variant, values: dict[str, Array], ordinal: int | None
) -> tuple[LaunchTime, ...]:
    """A launch's time is what it adds to those before it. The launches of a loop go together."""
    runs = groupby(enumerate(recipe.launches), lambda each: each[1].loops[:1] or each[0])
    groups = [[launch for _, launch in run] for _, run in runs]
    if not groups:
        return ()
    sizes = variant.in_bucket(bound)[1]  # the recipe may have been planned at others of its bucket
    recipe = replace(recipe, sizes={name: sizes[name] for name in recipe.sizes})
    if ordinal is None:
        require_host_memory(
            sum(map(bound.nbytes, variant.arrays(bound))) + recipe.workspace_bytes, "the data to time on"
        )
    else:
        gpu(ordinal).synchronize()
    faults.raise_pending()
    context = nullcontext() if ordinal is None else gpu(ordinal).current()
    with context, closing((runner := Runner(ordinal, is_guest=True)).backend):
        runner.load(_fixture(bound, variant, values))
        times = runner.profile(recipe, list(accumulate(map(len, groups))))
    rising = [0.0, *reversed(list(accumulate(reversed(times), min)))]  # noise must not make a share negative
    names = (("a loop of " if each[0].loops else "") + ", ".join(x.name for x in each) for each in groups)
    spans = (end - start for start, end in pairwise(rising))
    return tuple(LaunchTime(name, span, span / times[-1]) for name, span in zip(names, spans, strict=True))


def _fixture(bound: Bound, variant: Variant, values: dict[str, Array]) -> Fixture:
    def argument(name: str) -> Stored | int | float:
        if name in variant.scalars:
            return float(values[name]) if bound.dtype(name).is_float else int(values[name])
        return lay_out(values[name], variant.layouts.get(name))[1]

    program = bound.program
    results = {name: (bound.shape(name), bound.dtype(name)) for name in program.results}
    updated = {name: program.inputs.index(name) for name in program.updated}
    return Fixture([Case(list(map(argument, program.inputs)), {}, None)], results, updated)
