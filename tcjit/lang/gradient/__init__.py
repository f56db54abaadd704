"""Reverse-mode differentiation, from a checked program to the text of another."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from tcjit.errors import ArgumentError
from tcjit.lang.gradient import terms
from tcjit.lang.gradient.backward import Backward
from tcjit.lang.gradient.forward import Forward
from tcjit.lang.gradient.invariance import only_shifts
from tcjit.lang.gradient.inversion import primed
from tcjit.lang.gradient.loops.backward import LoopBackward
from tcjit.lang.gradient.loops.forward import LoopForward
from tcjit.lang.gradient.loops.scans import ScopedSteps
from tcjit.lang.gradient.loops.tidying import finished
from tcjit.lang.gradient.ordering import in_order
from tcjit.lang.gradient.printing import Printer
from tcjit.lang.gradient.saved import can_be_saved
from tcjit.lang.gradient.steps import Step, StepList
from tcjit.lang.program import Program, Reducer
from tcjit.lang.sizes import Range, Size
from tcjit.support.graph import walk
from tcjit.support.messages import suggest


def differentiable(program: Program, tensors: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in tensors if program.tensors[name].dtype.is_float)


def differentiate(program: Program, wrt: Sequence[str] = (), of: Sequence[str] = (), saved: Sequence[int] = ()) -> str:
    """A function of the inputs and the gradients `of` some results, which gives the gradients of the inputs `wrt`.

    Both default to all that are floating-point. Last, it takes the values of the `saved` statements.
    """
    derivation = _Derivation(program, wrt, of)
    builder, gradients, declared = derivation.builder, derivation.gradients, derivation.declared
    for name in (derivation.forward.made[program.statements[at]] for at in saved):
        step = builder.steps.pop(name)
        builder.inputs[name] = step.dtype, step.axes
        declared[name] = [_declarable(builder, name, dim, found) for dim, found in enumerate(step.axes.values())]
    names, body = finished(builder, gradients) if isinstance(builder, ScopedSteps) else _ordered(builder, gradients)
    name = re.sub(r"^(?=\d)|\W", "_", program.name, flags=re.ASCII)  # a short form's may be any text
    return Printer(builder, declared, names).function(f"{name}_grad", derivation.wanted, body)


def worth_having(program: Program, wrt: Sequence[str], offered: Sequence[int]) -> tuple[int, ...]:
    """Of some statements, those whose values the gradient can take, and would use if it had them all."""
    derivation = _Derivation(program, wrt, ())
    forward, steps = derivation.forward, derivation.builder.steps
    results = [forward.current[name] for name in program.results]
    numbers = {
        forward.made[program.statements[at]]: at for at in offered if can_be_saved(program, program.statements[at])
    }
    for name in list(numbers):
        # An extreme may be compared with terms that are computed again, and then round otherwise.
        if steps[name].reducer is not Reducer.SUM and not only_shifts(steps[name], derivation.steps, results):
            del numbers[name]
    sources = [access.label for _, value in derivation.gradients.values() for access in terms.accesses([value])]
    used = walk(sources, lambda name: steps[name].sources if name in steps and name not in numbers else ())
    return tuple(sorted(numbers[name] for name in used if name in numbers))


class _Derivation:
    """The steps of both passes."""

    def __init__(self, program: Program, wrt: Sequence[str], of: Sequence[str]) -> None:
        wrt, of = wrt or differentiable(program, program.inputs), of or differentiable(program, program.results)
        _refuse_the_undifferentiable(program, wrt, of)
        has_loops = any(statement.loops for statement in program.statements)
        self.forward = forward = LoopForward(program, ScopedSteps()) if has_loops else Forward(program, StepList())
        self.builder = builder = forward.builder
        self.steps = list(builder.steps.values())  # of the forward pass
        given = {name: builder.claim(f"d{name}_after" if name in program.updated else f"d{name}") for name in of}
        self.wanted = wanted = {forward.inputs[name]: builder.claim(f"d{name}") for name in wrt}
        self.declared = {name: list(axes.values()) for name, (_, axes) in builder.inputs.items()}
        seeds = []
        for result, name in given.items():
            seeds.append((forward.current[result], _seed(builder, name, forward.current[result])))
            self.declared[name] = [
                _declarable(builder, name, dim, found) for dim, found in enumerate(builder.axes_of(name).values())
            ]
        backward = (LoopBackward if has_loops else Backward)(forward, seeds, {x: builder.dtype_of(x) for x in wanted})
        self.gradients = {name: (tensor, backward.gradient(tensor).term) for tensor, name in wanted.items()}


def refuse_unknown_inputs(function: str, inputs: Sequence[str], wrt: Sequence[str]) -> None:
    for at, name in enumerate(wrt):
        if not isinstance(name, str) or name not in inputs:
            hint = suggest(name, inputs) if isinstance(name, str) else ""
            given = repr(name) if isinstance(name, str) else f"that is a {type(name).__name__}"
            raise ArgumentError(f"{function} has no input {given}; {hint or 'name some of ' + ', '.join(inputs)}")
        if name in wrt[:at]:
            raise ArgumentError(f"{function}: the gradient of '{name}' is asked for twice")


def _refuse_the_undifferentiable(program: Program, wrt: Sequence[str], of: Sequence[str]) -> None:
    refuse_unknown_inputs(program.name, program.inputs, wrt)
    for name in wrt:
        if not program.tensors[name].dtype.is_float:
            message = f"'{name}' is {program.tensors[name].dtype}, and only floating-point inputs have gradients"
            raise program.declarations[name].error(message, "leave it out", ArgumentError)
    for names, listed, kind in ((wrt, program.inputs, "input"), (of, program.results, "result")):
        if not names:
            found = ", ".join(f"'{name}' is {program.tensors[name].dtype}" for name in listed) or "it has none"
            raise ArgumentError(f"{program.name} has no floating-point {kind} to differentiate: {found}")


def _seed(builder: StepList, name: str, result: str) -> terms.Term:
    """Adds the input that holds a result's gradient. It starts at 0, as the result need not."""
    axes, dtype = builder.axes_of(result), builder.dtype_of(result)
    builder.inputs[name] = dtype, {axis: Range(Size.of(0), found.length) for axis, found in axes.items()}
    place = [terms.apply("sub", terms.index(axis), terms.size(found.lo)) for axis, found in primed(axes).items()]
    return terms.cast(terms.make("read", dtype, place, name), dtype.computed_as)


def _declarable(builder: StepList, tensor: str, dim: int, found: Range) -> Range:
    """A header cannot hold arithmetic, nor an integer input as a length."""
    length = str(found.hi)
    is_plain = length.isdigit() or (length.isidentifier() and length not in builder.inputs)
    return found if is_plain else Range(found.lo, Size.of(builder.claim(f"{tensor}_{dim}")))


def _ordered(builder: StepList, gradients: Mapping[str, tuple[str, terms.Term]]) -> tuple[dict[str, str], list[Step]]:
    """The step that gives each result, and all steps. That is a new one unless the gradient is some step's tensor."""
    values = [value for _, value in gradients.values()]
    sources = [access.label for value in values for access in terms.accesses([value])]
    readers = Counter(sources + [name for step in builder.needed_for(sources) for name in step.sources])
    names: dict[str, str] = {}
    for name, (tensor, value) in gradients.items():
        axes = builder.axes_of(tensor)
        rounds_for_others = builder.dtype_of(tensor).is_narrow and readers[value.label] > 1
        if builder.is_whole_step(value, axes) and value.label not in names and not rounds_for_others:
            names[value.label] = name
        else:
            builder.steps[name], names[name] = Step(name, axes, value), name
    return names, in_order(builder, list(names))
