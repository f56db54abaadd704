"""Compiling a function ahead of time, into a bundle."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

from tcjit.codegen.device import named_gpu
from tcjit.codegen.translate.sizes import Guards
from tcjit.errors import ArgumentError, FileError, OptionsError
from tcjit.jit.bundles import archive, manifest
from tcjit.jit.bundles.build import Positions, conditions, make_build, substituted
from tcjit.jit.bundles.coverage import Box, cover
from tcjit.jit.bundles.machines import Destination, cpu_destination, gpu_destination
from tcjit.jit.bundles.manifest import Bundle, Entry
from tcjit.jit.bundles.shipped import Gradient, described
from tcjit.jit.compiler import Compiler, Lowered, target_model
from tcjit.jit.comprehension import Described, Placeholder, Types, is_position
from tcjit.jit.derived import derive
from tcjit.jit.function import JitFunction
from tcjit.jit.function_data import as_data
from tcjit.jit.loading import comprehension_of
from tcjit.lang.gradient import differentiable, refuse_unknown_inputs
from tcjit.lang.sizes import LONGEST, Signed, Size
from tcjit.lang.syntax import Function
from tcjit.options.options import OptionsLike
from tcjit.runtime.arrays.view import View
from tcjit.runtime.binaries.build import compiled, make_recipe
from tcjit.runtime.binaries.numba_settings import numba_config
from tcjit.runtime.call.arguments import Scalar
from tcjit.runtime.cuda.device import gpu_count
from tcjit.support.files import StrPath, check_writable, write_atomically
from tcjit.support.messages import brief

MAX_BUILDS = 512
Names = str | Sequence[str] | None


def destinations(target: Names, gpu_model: Names, cpu_model: Names, inputs: Sequence[Described]) -> list[Destination]:
    """A model implies its target. With neither, the code is for where the inputs are."""
    targets, gpus, cpus = map(_listed, (target, gpu_model, cpu_model), ("target", "gpu_model", "cpu_model"))
    models = [named_gpu(name) for name in gpus]
    found = [cpu_destination(name) for name in cpus]
    wanted: list[str | None] = [*targets] if targets or gpus or cpus else [None]
    for each in wanted:
        if (each == "cuda" and gpus) or (each == "cpu" and cpus):
            continue
        if not (model := target_model(each, inputs)).is_gpu:
            found.append(cpu_destination())
        elif gpu_count():
            models.append(model)
        else:
            raise OptionsError("there is no GPU here to export for, so name a GPU model")
    return list(dict.fromkeys([*found, *map(gpu_destination, models)]))


def export(
    function: JitFunction,
    path: StrPath,
    calls: Sequence[Sequence[Described]],
    places: Sequence[Destination],
    options: OptionsLike = None,
    dynamic: Mapping[str, Any] | None = None,
    grad: bool | Names = False,
    progress: Callable[[Entry], None] = lambda entry: None,
) -> Bundle:
    """`dynamic` has the least and the greatest value of some sizes. `grad` may name the inputs to differentiate by."""
    if any(function.parsed.bind(each).forward for each in calls):
        raise ArgumentError(f"{function.name} is a gradient: export the kernel that it comes from, with grad")
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"export takes the bundle's path first, not {type(path).__name__}")
    check_writable(path)
    if os.path.exists(path) and not archive.is_bundle(path):
        raise FileError(f"cannot write {path}: it is not a bundle, and would be lost; name a {archive.SUFFIX} file")
    numba_config()
    ranges = _ranges({} if dynamic is None else dynamic)
    bundle = _without_code(function, options, ranges)
    own = JitFunction(Compiler(comprehension_of(bundle), bundle.options), function.hooks)  # as a loader will have it
    examples = [_Example(own, inputs, ranges, grad) for inputs in calls]
    _require_few(len(places) * sum(each.least_builds for each in examples))
    drafts: list[_Draft] = []
    for place in places:
        for example in examples:
            example.lower(place, drafts)
    entries = []
    for draft in drafts:
        entries.append(draft.compiled())
        progress(entries[-1])
    write_atomically(path, manifest.dumps(bundle := replace(bundle, entries=entries), path))
    return bundle


def _listed(names: Names, keyword: str) -> list[str]:
    listed = [names] if isinstance(names, str) else [] if names is None else names
    if not isinstance(listed, Collection) or not all(isinstance(each, str) for each in listed):
        raise ArgumentError(f"{keyword}= takes a name or a list of names, not {brief(names)}")
    return list(dict.fromkeys(listed))


def _ranges(dynamic: Mapping[str, Any]) -> dict[str, range]:
    if not isinstance(dynamic, Mapping):
        raise ArgumentError(f"dynamic= takes sizes and their ranges, such as {{'N': (1, 4096)}}, not {brief(dynamic)}")
    for name, ends in dynamic.items():
        is_pair = isinstance(ends, tuple | list) and len(ends) == 2 and all(hasattr(x, "__index__") for x in ends)
        if not is_pair or not 0 <= ends[0] <= ends[1] <= LONGEST:
            expected = f"its least and its greatest value, from 0 to {LONGEST}"
            raise ArgumentError(f"the range of {brief(name)} must be {expected}, not {brief(ends)}")
    return {name: range(least, greatest + 1) for name, (least, greatest) in dynamic.items()}


def _require_few(builds: int) -> None:
    if builds > MAX_BUILDS:
        raise OptionsError(
            f"this bundle would hold at least {builds} builds, and the limit is {MAX_BUILDS}:"
            " narrow the ranges, or export for fewer devices at once"
        )


def _without_code(function: JitFunction, options: OptionsLike, ranges: Box) -> Bundle:
    parsed = function.parsed
    for name, value in parsed.defaults.items():
        if type(value) not in (bool, int, float):
            raise ArgumentError(f"a bundle holds only real Python numbers as defaults, and '{name}' has {brief(value)}")
    names, chosen = list(dict.fromkeys([*parsed.dynamic_names, *ranges])), function.compiler.select(options).options
    return Bundle(as_data(parsed.function), parsed.defaults, names, chosen, function.backward is not None)


@dataclass(frozen=True)
class _Draft:
    """An entry that is lowered but not yet compiled."""

    types: Types
    gradient: Gradient | None
    description: str
    place: Destination
    call: Positions
    lowered: Lowered

    def compiled(self) -> Entry:
        binaries = compiled(list(map(self.place.job, self.lowered.jobs)), None)
        recipe = make_recipe(self.lowered.pins.plan, self.lowered.kernels, binaries)
        build = make_build(self.place.machine, self.call, recipe, self.description)
        wrt, of = self.gradient or ((), ())
        return Entry(self.types, wrt, build, of)


class _Example:
    """One call, which stands for those at all the other sizes in the ranges."""

    def __init__(self, function: JitFunction, inputs: Sequence[Described], ranges: Box, grad: bool | Names) -> None:
        self._function, parsed = function, function.parsed
        inputs = list(map(partial(_as_passed, parsed.function), parsed.inputs, inputs))
        bound, self._types = parsed.bind(inputs), parsed.types(inputs)
        self._program = program = bound.program
        numbers = function.compiler.unset_numbers(inputs)
        self._inputs = [Scalar(0) if name in numbers else x for name, x in zip(parsed.inputs, inputs, strict=True)]
        equal = parsed.dynamic(program).sizes
        self._box = {self._leader(name, equal): span for name, span in ranges.items()}
        if len(self._box) < len(ranges):
            raise ArgumentError(f"some of {', '.join(ranges)} are the same size, so give it one range")
        fixed = {name: size for name, size in bound.sizes.items() if name not in self._box}
        self._sizes = {name: equal.get(name, Size.of(Signed(name))).substitute(fixed) for name in bound.sizes}
        self._passes = [None, *self._gradients(grad)]

    def _leader(self, name: str, equal: Mapping[str, Size]) -> str:
        """The size that equals this one, and that the program's buckets go by."""
        program, (tensor, _, dim) = self._program, name.partition(".")
        size = Size.of(name) if name in program.size_names else program.tensors[tensor].box[int(dim)].length
        if str(size := size.substitute(equal)) not in program.size_names:
            raise ArgumentError(f"'{name}' is {size}, so give the range of {' and '.join(sorted(size.names))}")
        return str(size)

    def _gradients(self, grad: bool | Names) -> list[Gradient]:
        """Those of all the results. A loss that uses only some takes a sum of those of one result each."""
        if not (choices := self._differentiated(grad)):
            return []
        results = differentiable(self._program, self._program.results)
        singles = [Gradient(choices[-1], (name,)) for name in results if len(results) > 1]
        return [*(Gradient(wrt, results) for wrt in choices), *singles]

    def _differentiated(self, grad: bool | Names) -> list[tuple[str, ...]]:
        """Choices of inputs. By default, those that `Kernel.grad` takes, and then the arrays among them."""
        program = self._program
        if not isinstance(grad, bool):
            refuse_unknown_inputs(program.name, program.inputs, names := _listed(grad, "grad"))
            found = [tuple(names), tuple(x for x in program.inputs if x in names)]
        elif grad:
            derive(self._function, self._types)  # which says why, if there is no gradient
            numbers = {x for x, each in zip(program.inputs, self._inputs, strict=True) if isinstance(each, Scalar)}
            found = [every := differentiable(program, program.inputs), tuple(x for x in every if x not in numbers)]
        return list(dict.fromkeys(filter(None, found))) if grad else []

    @property
    def least_builds(self) -> int:
        def bucket(size: int) -> int:
            return (size - 1).bit_length() if size else -1

        return len(self._passes) * prod(bucket(span[-1]) - bucket(span[0]) + 1 for span in self._box.values())

    def lower(self, place: Destination, drafts: list[_Draft]) -> None:
        excesses = [rule.excess.substitute(self._sizes) for rule in self._program.rules if rule.is_error]
        count = len(drafts)
        for gradient in self._passes:
            cover(self._box, excesses, partial(self._lower_at, place, gradient, drafts))
        if len(drafts) == count:
            self._function.parsed.bind(self._inputs_at({name: span[-1] for name, span in self._box.items()}))

    def _lower_at(
        self, place: Destination, gradient: Gradient | None, drafts: list[_Draft], point: dict[str, int]
    ) -> Guards:
        """Gives the conditions under which the new draft serves, in terms of the sizes with ranges."""
        _require_few(len(drafts) + 1)
        compiler, inputs, tensors = self._function.compiler, self._inputs_at(point), list(self._program.inputs)
        if gradient:
            bound = compiler.parsed.bind(inputs)
            inputs += [Placeholder(*bound.array_type(name)) for name in gradient.of]
            compiler, tensors = derive(self._function, self._types, *gradient).compiler, [*tensors, *gradient.of]
        bound, variant, model = compiler.specialise(inputs, place.model)
        lowered, call = compiler.lower(bound, variant, model, compiler.select()), Positions(bound, variant)
        drafts.append(_Draft(self._types, gradient, described(bound), place, call, lowered))

        own: dict[str, Size] = {name: Size.of(value) for name, value in bound.sizes.items()}
        for name, tensor in zip(bound.program.inputs, tensors, strict=True):
            dims = zip(bound.program.tensors[name].box, self._program.tensors[tensor].box, strict=True)
            own |= {x.length.name: y.length.substitute(self._sizes) for x, y in dims if x.length.name}
            own |= {name: self._sizes[tensor]} if tensor in self._program.scalar_sizes else {}
        lengths = {position: length.substitute(own) for position, length in call.lengths.items()}
        return substituted(conditions(call, lowered.pins.plan.guards), lengths)

    def _inputs_at(self, point: Mapping[str, int]) -> list[Described]:
        sizes = {name: size.evaluate(point) for name, size in self._sizes.items()}

        def resized(name: str, given: Described) -> Described:
            if name in self._program.scalar_sizes and self._sizes[name].names:
                return Scalar(sizes[name])
            lengths = [dim.length for dim in self._program.as_written(name).box]
            if not any(each.substitute(self._sizes).names for each in lengths):
                return given
            if isinstance(given, View) and not given.is_contiguous:
                raise ArgumentError(f"'{name}' has a size with a range, so it must be contiguous")
            return Placeholder(tuple(each.evaluate(sizes) for each in lengths), given.dtype)

        return list(map(resized, self._program.inputs, self._inputs))


def _as_passed(function: Function, name: str, given: Described) -> Described:
    """A scalar whose type is open will be a Python number, and that selects another program than an array does."""
    if given != Placeholder(()) or name in function.declared_dtypes or name in function.written_names:
        return given
    return given if is_position(function, name) else Scalar(0.0)
