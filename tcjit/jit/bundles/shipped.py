"""Finding the build for a call among those of a bundle, and saying why there is none."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tcjit.codegen.planner.variant import Layout, Variant
from tcjit.errors import BundleError, DeviceError
from tcjit.jit.bundles.build import Build, Positions
from tcjit.jit.comprehension import Types
from tcjit.lang.binding import Bound
from tcjit.lang.program import Program
from tcjit.options.options import Options, without_pins
from tcjit.runtime.binaries.build import require_toolchain
from tcjit.runtime.binaries.numba_settings import numba_config
from tcjit.runtime.cuda.device import Gpu
from tcjit.runtime.recipe import Recipe

_MAX_LISTED = 16


class Gradient(NamedTuple):
    """It passes the gradients `of` some results back to the inputs `wrt`."""

    wrt: tuple[str, ...]
    of: tuple[str, ...]


@dataclass(frozen=True)
class Shipped:
    """The builds that a bundle has of one function."""

    path: str
    data: bytes = field(repr=False)  # the whole file, for pickling
    options: Options  # that they were built with
    builds: list[tuple[Program, Build]] = field(default_factory=list)
    gradients: dict[Types, set[Gradient]] = field(default_factory=dict)  # of this function, that have builds

    def for_gradient(self) -> "Shipped":
        return Shipped(self.path, self.data, without_pins(self.options))

    def gradients_for(self, types: Types, wrt: Collection[str], of: tuple[str, ...]) -> list[Gradient]:
        """Those whose sum gives at least this gradient, or none.

        Zeros cannot stand in for an unused result's gradient: where its slope is infinite, they would make NaN.
        """
        enough = (each for each in self.gradients.get(types, ()) if set(each.wrt).issuperset(wrt))
        least = {each.of: each for each in sorted(enough, key=lambda each: (-len(each.wrt), each))}
        for parts in ([of], [(name,) for name in of]):
            if all(each in least for each in parts):
                return [least[each] for each in parts]
        return []

    def recipe(self, bound: Bound, variant: Variant, gpu: Gpu | None, options: Options) -> Recipe | None:
        """None means that the call has to be compiled. Raises if it cannot be."""
        call = Positions(bound, variant)
        usable = [x for program, x in self.builds if program is bound.program and not x.machine.shortfall(gpu)]
        for build in sorted(usable, key=lambda each: each.machine.distance(gpu)):
            if options.key == self.options.key and (recipe := build.fitted(call)):
                return recipe
        try:
            require_toolchain(gpu) if gpu else numba_config()
        except DeviceError as problem:
            reason = self._reason(call, usable, gpu, options)
            fix = "export it for this call too" if self.builds else "name other inputs with --wrt or grad="
            raise BundleError(
                f"{self.path} has no code for this call of {bound.program.name}: {reason}\n"
                f"help: {fix}; it cannot be compiled here ({problem})"
            ) from None
        return None

    def _reason(self, call: Positions, usable: Sequence[Build], gpu: Gpu | None, options: Options) -> str:
        if not self.builds:
            return "of what is derived from a kernel, it holds only the gradients that it was exported with"
        machines = {build.machine: build.machine.shortfall(gpu) for _, build in self.builds}
        if all(machines.values()):
            return "; ".join(f"it was built for {machine}, but {problem}" for machine, problem in machines.items())
        if options.key != self.options.key:
            return "it was built with other options"
        for build in (each for each in usable if each.has_lengths(call)):
            for place, given in call.arguments.items():
                name, built = call.names[place], build.arguments.get(place)
                if not built:
                    return (
                        f"it was built for a call without out=, whose contents '{name.partition('.')[0]}' starts from"
                    )
                if built.dtype is given.dtype and built != given:
                    return f"it takes '{name}' {_manner(built.layout)}, but got it {_manner(given.layout)}"
        held = list(dict.fromkeys(build.description for _, build in self.builds))
        held[_MAX_LISTED:] = [f"and {len(held) - _MAX_LISTED} more"] if len(held) > _MAX_LISTED else []
        exact = Bound(call.bound.program, call.bound.sizes)
        return "\n  ".join([f"the inputs are {described(exact)}, and it was built for", *held])


def described(bound: Bound) -> str:
    return f"({', '.join(map(bound.describe, bound.program.inputs))})"


def _manner(layout: Layout | None) -> str:
    if not layout:
        return "as a number"
    strides = (f"{stride}n" if dim in layout.scaled else str(stride) for dim, stride in enumerate(layout.strides))
    return f"as an array with strides ({', '.join(strides)}) and an alignment of {layout.alignment_bytes} bytes"
