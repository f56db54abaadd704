"""Functions that are derived from other functions: gradients, forward passes that save values, and batches."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

from tcjit.errors import ShapeError
from tcjit.jit import handles
from tcjit.jit.batched import Batched
from tcjit.jit.compiler import Compiler
from tcjit.jit.comprehension import Comprehension, Described, Types, outline
from tcjit.jit.function import Batches, Hooks, JitFunction, Saves
from tcjit.jit.saving import values_to_save
from tcjit.lang.batching import varying_tensors
from tcjit.lang.binding import Bound
from tcjit.lang.check.function import InputType
from tcjit.lang.dtypes import BY_NAME
from tcjit.lang.gradient import differentiable, differentiate, refuse_unknown_inputs
from tcjit.lang.gradient.saved import with_saved_results
from tcjit.lang.parser import parse_function
from tcjit.lang.program import Program
from tcjit.lang.source import Source
from tcjit.lang.syntax import Function, Name, Parameter
from tcjit.options import store
from tcjit.options.options import Options, without_pins
from tcjit.runtime.arrays.tensors import is_compiling, tensors_in
from tcjit.runtime.arrays.tracers import has_tracers

TypesOf = Callable[[Comprehension, Sequence[Any]], Types]


class DeferredGradient:
    """The gradient of a short form, whose derivation waits for the types of its arguments."""

    continues, has_new_results, backward, backward_function = False, True, None, None
    updated: tuple[tuple[int, int], ...] = ()

    def __init__(self, forward: "JitFunction | DeferredGradient", wrt: tuple[str, ...]) -> None:
        self.forward, self.wrt = forward, wrt
        self.name: str = f"{forward.name}_grad"
        self.hooks: Hooks = forward.hooks
        self.handle: str = handles.register(self, self.name, forward.handle, wrt)
        handles.add_former_name(self.handle, (forward.handle, wrt), None)
        self.latest: JitFunction | None = None

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        if is_compiling():
            return self.hooks.trace(self, inputs, **keywords)
        return concrete(self, inputs, keywords)(*inputs, **keywords)


AnyFunction = JitFunction | DeferredGradient


def gradient_of(function: AnyFunction, wrt: tuple[str, ...]) -> AnyFunction:
    if isinstance(function, DeferredGradient):
        return DeferredGradient(function, wrt)
    refuse_unknown_inputs(function.name, function.parsed.inputs, wrt)
    return derive(function, None, wrt) if function.parsed.declared else DeferredGradient(function, wrt)


def derive(
    forward: JitFunction, types: Types, wrt: Sequence[str] = (), of: Sequence[str] = (), saved: Sequence[int] = ()
) -> JitFunction:
    """The function that passes the gradients `of` some results back to the inputs `wrt`. Both default to all.

    After those gradients, it takes what `saving` gives for the `saved` statements.
    """
    program = forward.parsed.program(types)
    wrt = tuple(wrt or differentiable(program, program.inputs))
    of = tuple(of or differentiable(program, program.results))
    recipe = (wrt, of, tuple(saved)) if saved else (wrt, of)
    return _made_once(forward, types, recipe, lambda: _Derived(forward.parsed, types, wrt, of, saved))


def pass_back(
    forward: JitFunction,
    types: Types,
    wrt: Sequence[str],
    given: Mapping[str, Any],
    saved: Sequence[int],
    run: Callable[[JitFunction, Sequence[Any]], Sequence[Any]],
) -> Sequence[Any]:
    """The gradients of the inputs `wrt`, from those `given` for some results. `run` calls a gradient on some of those.

    A framework may ask for any inputs and results, so a bundle's few gradients are made to serve them all.
    """
    shipped = forward.compiler.shipped
    if not (parts := shipped and shipped.gradients_for(types, wrt, tuple(given))):
        return run(derive(forward, types, wrt, list(given), saved), list(given.values()))
    found = [
        dict(zip(each.wrt, run(derive(forward, types, *each, saved), [given[x] for x in each.of]), strict=True))
        for each in parts
    ]
    return [reduce(add, (each[name] for each in found)) for name in wrt]


def saving(forward: JitFunction, types: Types, saved: Sequence[int]) -> JitFunction:
    """The function that gives the values of these statements, after the results of `forward`."""
    function = _made_once(forward, types, (tuple(saved),), lambda: _Saving(forward.parsed, types, saved))
    function.saves = Saves(forward, tuple(saved))
    return function


def batching(single: JitFunction, types: Types, mapped: Collection[str]) -> JitFunction:
    """The function for a batch of the `mapped` tensors. An input that it updates from those needs the batch too."""
    program = single.parsed.program(types)
    # A backward pass that is written by hand takes all the gradients of an item together.
    varying = varying_tensors(program, [*mapped, *(program.results if single.backward else ())])
    names = tuple(name for name in program.inputs + program.new_results if name in varying)
    function = _made_once(single, types, ("vmap", names), lambda: Batched(single.parsed, types, names))
    function.backward, function.backward_function = single.backward, single.backward_function
    function.batches = Batches(single, *(tuple(x in names for x in side) for side in (program.inputs, program.results)))
    return function


def _made_once(
    forward: JitFunction, types: Types, recipe: tuple[Any, ...], make: Callable[[], Comprehension]
) -> JitFunction:
    if known := forward.gradients.get((types, *recipe)):
        return known
    function = JitFunction(Compiler(make(), without_pins(forward.compiler.select().options)), forward.hooks)
    function.compiler.shipped = forward.compiler.shipped and forward.compiler.shipped.for_gradient()
    spelled = types and [(str(each.dtype), each.rank, each.is_number) for each in types]
    function.handle = f"{forward.handle}/{json.dumps([spelled, *recipe])}"
    return forward.gradients.setdefault((types, *recipe), function)


def for_training(
    function: JitFunction,
    inputs: Sequence[Described],
    wrt: Sequence[str],
    options: Options | None,
    guessed: Collection[tuple[int, int]] = (),
    heeds_winners: bool = True,
    types: Types = None,
) -> JitFunction:
    """What a call that autograd records should run. Some dimensions of some inputs may have `guessed` lengths.

    Pins, a bundle's code, and winners for a gradient that takes nothing saved, are for kernels that would then not run.
    """
    parsed, chosen = function.parsed, function.compiler.select(options).options
    if function.backward or chosen.schedule or not wrt or function.compiler.shipped:
        return function
    bound = parsed.bind(inputs, types := types or parsed.types(inputs))
    program = bound.program
    if not differentiable(program, program.results):
        return function
    unknown = {x for at, dim in guessed for x in program.tensors[program.inputs[at]].box[dim].length.names}
    if not (saved := values_to_save(bound, wrt, unknown)):
        return function
    forward = saving(function, types, saved)
    is_outdone = heeds_winners and not _is_tuned(forward, chosen) and _is_tuned(derive(function, types, wrt), chosen)
    return function if is_outdone else forward


def _is_tuned(function: JitFunction, options: Options) -> bool:
    selection = function.compiler.select(options)
    known = [*selection.options.tuned, *store.winners_in(selection.store_path)]
    return options.preset != "default" and any(x.problem.program == selection.function.fingerprint for x in known)


def _described_types(parsed: Comprehension, values: Sequence[Any]) -> Types:
    if parsed.declared:
        return None
    pairs = zip(parsed.inputs, values, strict=True)
    return parsed.types(
        parsed.describe([outline(name, x) if tensors_in([x]) or has_tracers([x]) else x for name, x in pairs])
    )


def concrete(
    function: AnyFunction, values: Sequence[Any], named: Mapping[str, Any], types_of: TypesOf = _described_types
) -> JitFunction:
    """`function` itself, unless it is still to be derived for these arguments."""
    if isinstance(function, JitFunction):
        return function
    forward = concrete(function.forward, values, named, types_of)
    parsed = forward.parsed
    own = {name: value for name, value in named.items() if name in parsed.unfilled(values)}
    types = types_of(parsed, parsed.in_order(values[: len(parsed.inputs)], own))
    function.latest = derive(forward, types, function.wrt)
    return function.latest


def likeliest(function: AnyFunction) -> JitFunction:
    """With no arguments at hand: the last that was used, or else the one for float32 data."""
    if isinstance(function, JitFunction):
        return function
    return function.latest or derive(
        forward := likeliest(function.forward), forward.parsed.guessed_types(), function.wrt
    )


def rederived(origin: JitFunction, step: str) -> JitFunction:
    """The function whose handle is that of `origin`, a slash, and `step`."""
    types, *recipe = json.loads(step)
    types = types and tuple(InputType(BY_NAME[dtype], rank, is_number) for dtype, rank, is_number in types)
    if recipe[0] == "vmap":
        return batching(origin, types, recipe[1])
    return derive(origin, types, *recipe) if recipe[1:] else saving(origin, types, *recipe)


class _Saving(Comprehension):
    """Its function only names its results, and tells it from others in stored winners."""

    def __init__(self, forward: Comprehension, types: Types, saved: Sequence[int]) -> None:
        self._forward, function, program = forward, forward.function, with_saved_results(forward.program(types), saved)
        names = (f"{name}.{at}" for name, at in zip(program.results[-len(saved) :], saved, strict=True))
        results = (*function.results, *(Parameter(Name(function.span, name)) for name in names))
        super().__init__(replace(function, results=results), forward.defaults, program=program)
        self.with_dynamic(forward.dynamic_names)

    def respelled(self, program: Program, function: Function) -> Program:
        return program  # advice on spelling is for the function as written


class _Derived(Comprehension):
    """A header cannot say that a gradient has its result's shape, so this checks it."""

    def __init__(
        self, forward: Comprehension, types: Types, wrt: Sequence[str], of: Sequence[str], saved: Sequence[int]
    ) -> None:
        self._forward, self._types, self._of, program = forward, types, of, forward.program(types)
        self._results = program.results
        function = parse_function(Source(differentiate(program, wrt, of, saved), f"<gradient of {program.name}>"))
        self._saved = kept = [program.statements[at].target for at in saved]
        names = list(zip([*forward.inputs, *of, *kept], (each.name.text for each in function.inputs), strict=True))
        own = dict(names[: len(forward.inputs)])
        super().__init__(function, {own[name]: value for name, value in forward.defaults.items()}, warn=False)
        self.gradient_of = forward, types
        gradients = zip(wrt, (each.name.text for each in function.results), strict=True)
        arrays = [*names[: len(names) - len(kept)], *gradients]  # what is saved stays in parts
        pairs = frozenset(new_name for name, new_name in arrays if name in program.pairs)
        self._programs[None] = replace(self.program(None), pairs=pairs)  # its text has them in parts
        moving, derived = forward.dynamic(program).sizes, self.program(None)
        dynamic = [own[name] for name in program.scalar_sizes if name in moving]
        for name, new_name in names:
            box = program.tensors[name].box
            dynamic += [f"{new_name}.{dim}" for dim, found in enumerate(box) if found.length.names & moving.keys()]
        self.with_dynamic([name for name in dynamic if "." in name or name in derived.scalar_sizes])

    def in_order(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        """A caller may pass something for an integer result too."""
        count = len(self._forward.inputs)
        if len(positional) == count + len(self._results) and not self._saved:
            given = zip(self._results, positional[count:], strict=True)
            positional = [*positional[:count], *(value for name, value in given if name in self._of)]
        return super().in_order(positional, named)

    def bind(self, inputs: Sequence[Described], types: Types = None) -> Bound:
        count = len(self._forward.inputs)
        bound = self._forward.bind(inputs[:count], self._types)
        for result, name, given in zip(self._of, self.inputs[count:], inputs[count:], strict=False):
            if given.shape != (shape := bound.array_type(result)[0]):
                message = f"'{name}' must have the shape of '{result}', {shape}, but has {given.shape}"
                raise ShapeError(f"{self.function.name}: {message}")
        return replace(super().bind(inputs), forward=bound)
