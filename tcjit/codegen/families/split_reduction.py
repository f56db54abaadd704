"""Split reductions (split-K): blocks leave partial results in the workspace, and a second kernel combines them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tcjit.codegen.fusion.stages import separate
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Load, Var
from tcjit.codegen.ir.stage import Stage, Sweep, Temporary, Write, label
from tcjit.lang.program import Reducer


@dataclass(frozen=True)
class Partial:
    """What each part stores of one result, which does not vary along the axes `constant_along`."""

    name: str
    reducer: Reducer = Reducer.SUM
    constant_along: Sequence[Var] = ()
    scale: Callable[[Mapping[Var, Load], Var], Expr] | None = None  # from every result's partial, and the part
    label: str = ""  # of the total in generated code, if not its reducer's name


@dataclass(frozen=True)
class SplitReduction:
    """`epilogue` writes values of the results in `partials`, which are stored with their axes in this `order`."""

    name: str
    epilogue: Sweep
    partials: Mapping[Var, Partial]
    order: Sequence[Var]

    @staticmethod
    def of(name: str, stage: Stage) -> "SplitReduction":
        """For a stage with one sweep."""
        partials = {
            each.result: Partial(f"{total}s{number or ''}", each.reducer, label=total)
            for number, each in enumerate(stage.root.inner[0].reductions)
            for total in [label(each.result.name)]
        }
        return SplitReduction(name, stage.root, partials, stage.root.axes)

    def stored(self, part: Var) -> dict[Var, Load]:
        """Where a part leaves each result, for the epilogue's current point."""
        return {
            result: Temporary.over(f"{self.name}.{each.name}", result.dtype, (part, *axes)).element
            for result, each in self.partials.items()
            for axes in [[axis for axis in self.order if axis not in each.constant_along]]
        }

    def first_pass(self, parts: int) -> Sweep:
        """The epilogue of the kernel that is split. It uses `part_of(parts)`."""
        writes = (
            Write(place, result, al.both(*(al.compare("eq", axis, 0) for axis in self.partials[result].constant_along)))
            for result, place in self.stored(part_of(parts)).items()
        )
        return Sweep(self.epilogue.axes, writes=tuple(writes))

    def second_pass(self, parts: int) -> Stage:
        """Combines the parts, and only then runs the epilogue."""
        stored, totals = self.stored(part := part_of(parts)), {}
        for result, each in self.partials.items():
            term = al.op("mul", stored[result], each.scale(stored, part)) if each.scale else stored[result]
            totals[result] = al.reduction(each.reducer, [part] if parts > 1 else [], term)
        labels = {totals[result]: each.label for result, each in self.partials.items()}
        values, inner, _ = separate([al.substitute(value, totals) for value in self.epilogue.values], "", labels)
        writes = tuple(replace(each, value=value) for each, value in zip(self.epilogue.writes, values, strict=False))
        root = Sweep(self.epilogue.axes, inner, writes=writes, fault=values[-1])
        comment = f"Combine the {parts} parts of the reduction." if parts > 1 else "Put the results in their places."
        return Stage(f"{self.name}.combine", (comment,), root)


def part_of(parts: int) -> Var:
    return al.counter("part@split", parts)
