"""A recipe that has been parted from the compiler that made it.

It names arrays and lengths by their positions, and states all that its code assumes of them. A call is tested against
those statements, never against a key. So a later compiler may name, bucket or differentiate in another way: the build
then either still fits, or is passed over.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tcjit.codegen.ir.stage import contiguous_strides
from tcjit.codegen.ir.statements import FIRST_FAULT, STATUS
from tcjit.codegen.planner.variant import Layout, Variant, stride_argument
from tcjit.codegen.translate.definitions import earlier_contents
from tcjit.codegen.translate.sizes import Guards, size_argument
from tcjit.jit.bundles.machines import Machine
from tcjit.lang.binding import Bound
from tcjit.lang.dtypes import DType
from tcjit.lang.sizes import Memo, Signed, Size
from tcjit.runtime.binaries.build import argument_order
from tcjit.runtime.recipe import HostLoop, Launch, Recipe


@dataclass(frozen=True)
class Passed:
    """How kernels take one argument."""

    dtype: DType
    layout: Layout | None  # None for a number that is passed by value


class Positions:
    """A call's arguments and lengths, under names that depend on nothing but their positions."""

    def __init__(self, bound: Bound, variant: Variant) -> None:
        program, (general, self.launch_sizes) = bound.program, variant.in_bucket(bound)
        self.bound, self.order, tensors = bound, argument_order(program, variant), variant.arrays(bound)
        places = {name: f"#result{at}" for at, name in enumerate(program.results)}
        places |= {earlier_contents(x): f"#earlier{program.results.index(x)}" for x in variant.continued}
        places |= {name: f"#input{at}" for at, name in enumerate(program.inputs)}
        self.results = tuple(places[name] for name in program.results)  # an input, where that is updated in place
        self.arguments: dict[str, Passed] = {}
        self.lengths: dict[str, Size] = {}
        self.names = {"#status": STATUS.name, "#first_fault": FIRST_FAULT.name}  # of kernel parameters
        for name in self.order:
            place, tensor = places[name], program.tensors[tensors[name]]
            layout = general.layouts.get(name) or Layout(contiguous_strides(bound.shape(tensor.name)))
            self.arguments[place] = Passed(tensor.dtype, None if name in variant.scalars else layout)
            self.lengths |= {f"{place}.length{dim}": each.length for dim, each in enumerate(tensor.box)}
            self.lengths |= {f"{place}.value": Size.of(Signed(name))} if name in program.scalar_sizes else {}
            self.names |= {place: name} | {f"{place}.stride{dim}": stride_argument(name, dim) for dim in layout.scaled}
        for place, length in self.lengths.items():
            if (name := str(length.substitute(bound.bucket.varying))) in bound.bucket.ranges:
                self.names[place] = size_argument(name)
        self.values = {place: length.evaluate(bound.sizes) for place, length in self.lengths.items()}


@dataclass(frozen=True)
class Build:
    """The code for some calls on one kind of machine. The guards of `recipe` hold for just the lengths it serves."""

    machine: Machine
    arguments: Mapping[str, Passed]
    results: tuple[str, ...]
    recipe: Recipe
    description: str  # of its inputs, for people

    def has_lengths(self, call: Positions) -> bool:
        guards = self.recipe.guards
        return all(each.names <= call.values.keys() for each in guards) and self.recipe.admits(call.values)

    def fitted(self, call: Positions) -> Recipe | None:
        """The recipe under the call's own names, if the code is right for the call."""
        if (self.arguments, self.results) != (call.arguments, call.results) or not self.has_lengths(call):
            return None
        stored, bound = self.recipe, call.bound
        sizes = [call.names.get(place, "") for place in stored.sizes]
        if len(set(sizes)) < len(sizes) or not call.launch_sizes.keys() >= set(sizes):
            return None
        recipe = _renamed(stored, call.names | {own: own for own in (*stored.temporaries, *stored.steps)})
        lengths = {place: length.substitute(bound.fixed_sizes) for place, length in call.lengths.items()}
        return replace(
            recipe,
            arguments={name: recipe.arguments[name] for name in call.order},
            sizes={name: call.launch_sizes[name] for name in sizes},
            guards=substituted(stored.guards, lengths),
        )


def make_build(machine: Machine, call: Positions, recipe: Recipe, description: str) -> Build:
    names = {name: place for place, name in reversed(call.names.items())}
    names |= {name: f"#temporary{at}" for at, name in enumerate(recipe.temporaries)}
    names |= {name: f"#step{at}" for at, name in enumerate(recipe.steps)}
    portable = replace(_renamed(recipe, names), guards=conditions(call, recipe.guards))
    return Build(machine, call.arguments, call.results, portable, description)


def conditions(call: Positions, guards: Guards) -> Guards:
    """All that code which was planned for this call, with these guards, takes for granted about lengths."""
    bound, bucket = call.bound, call.bound.bucket
    places = {str(length): Size.of(Signed(place)) for place, length in reversed(call.lengths.items())}
    leaders = {name: places[name] for name in bucket.ranges}
    values: dict[str, Size | int] = {**bound.fixed_sizes}
    values |= {name: size.substitute(bound.fixed_sizes).substitute(leaders) for name, size in bucket.varying.items()}
    found = substituted({-rule.excess: True for rule in bound.program.rules if rule.is_error} | guards, values)
    for name, span in bucket.ranges.items():
        found |= {leaders[name] - span[0]: True, -leaders[name] + span[-1]: True}
    for place, length in call.lengths.items():
        if (gap := length.substitute(values) - Size.of(Signed(place))).constant is None:
            found |= {gap: True, -gap: True}
    return found


def substituted(guards: Guards, values: Mapping[str, Size | int]) -> Guards:
    """Without those that become constant, so the caller must know them to hold."""
    memo: Memo[Size] = {}
    changed = ((guard.substitute(values, memo), answer) for guard, answer in guards.items())
    return {guard: answer for guard, answer in changed if guard.constant is None}


def _renamed(recipe: Recipe, names: Mapping[str, str]) -> Recipe:
    """`names` has every parameter. The guards are left as they are."""
    symbols = {old: Size.of(Signed(new)) for old, new in names.items()}

    def loop(old: HostLoop) -> HostLoop:
        return HostLoop(names[old.step], old.start.substitute(symbols), old.stop.substitute(symbols))

    def launch(old: Launch) -> Launch:
        return replace(
            old,
            parameters={names[name]: dtype for name, dtype in old.parameters.items()},
            tensor_maps=tuple(replace(x, buffer=replace(x.buffer, name=names[x.buffer.name])) for x in old.tensor_maps),
            grid=old.grid and old.grid.substitute(symbols),
            loops=tuple(map(loop, old.loops)),
        )

    return replace(
        recipe,
        arguments={names[name]: dtype for name, dtype in recipe.arguments.items()},
        launches=tuple(map(launch, recipe.launches)),
        temporaries={names[name]: offset for name, offset in recipe.temporaries.items()},
        sizes={names[name]: value for name, value in recipe.sizes.items()},
    )
