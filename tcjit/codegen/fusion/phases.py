"""A group as a stage whose strided axes are split into phases, so that each phase sums only the terms that count.

The stage may reach a little past the ends of an axis or of a kernel. There its reads are confined, its terms are
guarded, and its writes are masked.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod

from tcjit.codegen.fusion.grouping import Group
from tcjit.codegen.fusion.inlining import elements, has_range_check, reductions, terms
from tcjit.codegen.fusion.stages import outermost_reductions, separate, whole_stage, with_loads
from tcjit.codegen.fusion.strides import Split, splits_of
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Confined, Element, Expr, Op, Reduce, Var
from tcjit.codegen.ir.footprint import split_offset
from tcjit.codegen.ir.guards import guarded, is_zero, without_proved_checks
from tcjit.codegen.ir.stage import Stage, Sweep, Temporary, TensorLayout, Write, contiguous_strides, stored_type
from tcjit.codegen.translate.definitions import Definition
from tcjit.lang.program import Reducer

Shapes = Mapping[str, Sequence[Expr]]

_MAX_WRITES = 32  # in one stage, most of them for points that no term reaches
_LEAST_UNDER_A_GUARD = 8  # terms that are worth a sum of their own


@dataclass(frozen=True)
class Placed:
    """One result's value at one point."""

    target: Element
    value: Expr
    condition: Expr = al.TRUE


@dataclass(frozen=True)
class Phased:
    """A loop nest over `axes`. It reads `skipped`, which has the sums of the terms that it leaves out."""

    name: str
    statements: Sequence[int]
    axes: tuple[Var, ...]
    results: tuple[Placed, ...]
    phases: tuple[Var, ...] = ()  # among the axes
    skipped: Group | None = None

    @staticmethod
    def unsplit(name: str, group: Group) -> "Phased":
        point = [al.add(axis) for axis in group.axes]
        results = (Placed(al.element(each.tensor, each.value.dtype, point), each.at(point)) for each in group.outputs)
        return Phased(name, group.statements, tuple(axis for axis in group.axes if axis.extent > 1), tuple(results))

    @property
    def depth(self) -> int:
        return max((terms(node) for each in self.results for node in reductions(each.value)), default=1)

    @property
    def work(self) -> int:
        return al.points(self.axes) * self.depth + (self.skipped.work if self.skipped else 0)

    def with_outer_guards(self) -> "Phased":
        """With each guard around a sum over the axes that it lacks, so that the inner loop only multiplies and adds."""
        values = al.rewrite([each.value for each in self.results], lambda _, node: _guard_outside(node))
        return replace(self, results=tuple(replace(a, value=b) for a, b in zip(self.results, values, strict=True)))

    def stages(self, texts: Sequence[str], layouts: Mapping[str, TensorLayout]) -> list[Stage]:
        """In launch order."""
        for each in self.skipped.outputs if self.skipped else ():
            buffer = Temporary.over(each.tensor, each.value.dtype, each.axes).buffer
            own = TensorLayout(buffer, contiguous_strides([axis.extent for axis in each.axes]))
            layouts = {**layouts, each.tensor: own}
        lines = [axis for axis in self.axes if axis not in self.phases]
        values = al.rewrite([each.value for each in self.results], lambda _, node: _sliding_forwards(node, lines))
        flat = with_loads(values, layouts)
        values, inner, fault = separate([al.cast(value, stored_type(value.dtype)) for value in flat], "")
        writes = tuple(
            Write(layouts[each.target.tensor].at(each.target.operands), value, each.condition)
            for each, value in zip(self.results, values, strict=True)
        )
        stage = Stage(self.name, tuple(texts[at] for at in self.statements), Sweep(self.axes, inner, (), writes, fault))
        first = [whole_stage(self.skipped, texts, layouts)] if self.skipped else []
        return [*(replace(each, comments=(_SKIPPED,)) for each in first), stage.merged(stage.mergeable)]


_SKIPPED = "Sum the terms that each phase skips: zero times an infinity is NaN."


def in_phases(name: str, group: Group, shapes: Shapes) -> Phased | None:
    """None unless the group has one sweep of sums, some axis repeats with a stride, and no read can be at fault."""
    point = [al.add(axis) for axis in group.axes]
    values = [each.at(point) for each in group.outputs]
    sweeps = outermost_reductions(values)
    if len(sweeps) != 1 or any(node.reducer is not Reducer.SUM or node.is_ordered for node in sweeps[0]):
        return None
    [sums], summed = sweeps, sweeps[0][0].axes
    written = [al.substitute(node.operands[0], dict(zip(node.axes, summed, strict=True))) for node in sums]
    splits, left = splits_of(written, group.axes, summed)
    if not splits or prod(len(list(each.places())) for each in splits) * len(values) > _MAX_WRITES:
        return None
    skipped = _skipped_sums(name, group, splits, summed, left)
    if any(has_range_check(each.value) for each, _ in skipped.values()):
        return None
    shapes = {**shapes, **{each.tensor: each.shape for each, _ in skipped.values()}}
    dense = [_dense_sum(term, summed, splits, shapes) for term in written]
    results = list(_results(group, splits, dict(zip(sums, dense, strict=True)), skipped, shapes))
    if any(has_range_check(each.value) for each in results):
        return None
    parts = {each.axis: (each.whole, each.phase) for each in splits}
    axes = tuple(part for axis in group.axes for part in parts.get(axis, [axis]) if part.extent > 1)
    stored = Group(tuple(each for each, _ in skipped.values())) if skipped else None
    return Phased(name, group.statements, axes, tuple(results), tuple(each.phase for each in splits), stored)


def _moved(value: Expr, moves: Mapping[Var, Expr], shapes: Shapes) -> Expr:
    """`value` at positions that may lie outside their axes, with its reads kept inside their tensors."""

    def rule(old: Expr, node: Expr) -> Expr:
        if not isinstance(old, Element):
            return moves.get(old, node) if isinstance(old, Var) else node
        dims = zip(old.operands, node.operands, shapes[old.tensor], strict=True)
        place = [at if at is was or isinstance(at, Confined) else al.confine(at, length) for was, at, length in dims]
        return al.element(old.tensor, old.dtype, place)

    return al.rewrite([value], rule)[0]


def _dense_sum(term: Expr, summed: Sequence[Var], splits: Sequence[Split], shapes: Shapes) -> Expr:
    taps = {each.tap: each for each in splits if each.tap}
    moves = {each.axis: each.position for each in splits} | {tap: each.tap_position for tap, each in taps.items()}
    exist = [al.inside(each.tap_position, al.length(tap)) for tap, each in taps.items()]
    term = without_proved_checks(guarded(exist, _moved(term, moves, shapes)))
    own = {each.axis: each.whole for each in splits} | {tap: each.own_tap for tap, each in taps.items()}
    axes = (own.get(axis, axis) for axis in summed)
    return al.reduction(Reducer.SUM, [axis for axis in axes if axis.extent > 1], term)


def _skipped_sums(
    name: str, group: Group, splits: Sequence[Split], summed: Sequence[Var], left: Sequence[Expr]
) -> dict[int, tuple[Definition, Expr]]:
    """By the number of each sum whose skipped terms may not be 0: their total for each phase, and the read of it."""
    tested, used = {each.axis: each for each in splits if each.test is not al.TRUE}, al.variables(left)
    axes, place, moves = [], [], {}
    for axis in group.axes:
        if split := tested.get(axis):
            axes.append(al.counter(f"{split.phase.name}every", split.stride))
            place.append(al.modulo(al.sub(axis, split.start), split.stride))
            moves[axis] = al.add(axes[-1], split.start)
        elif axis in used:
            axes.append(axis)
            place.append(axis)
    is_skipped = al.op("not", al.both(*(al.substitute(each.test, moves) for each in tested.values())))
    found: dict[int, tuple[Definition, Expr]] = {}
    for number, term in enumerate(left):
        if not is_zero(term):
            total = al.reduction(Reducer.SUM, summed, al.select(is_skipped, term, al.const(0, term.dtype)))
            stored = Definition(f"{name}.skipped{number or ''}", tuple(axes), total, frozenset(group.statements))
            found[number] = stored, al.element(stored.tensor, term.dtype, place)
    return found


def _results(
    group: Group,
    splits: Sequence[Split],
    dense: Mapping[Expr, Expr],
    skipped: Mapping[int, tuple[Definition, Expr]],
    shapes: Shapes,
) -> Iterator[Placed]:
    """The point that has terms, and then those beside it that have none."""
    point = [al.add(axis) for axis in group.axes]
    stand_ins: dict[Expr, Expr] = {
        node: al.variable(f"sum@phases{number}", node.dtype) for number, node in enumerate(dense)
    }
    for turn, places in enumerate(product(*(each.places() for each in splits))):
        moves = {split.axis: position for split, (position, _) in zip(splits, places, strict=True)}
        totals: dict[Expr, Expr] = {}
        for number, (node, total) in enumerate(dense.items()):
            rest = _moved(skipped[number][1], moves, shapes) if number in skipped else al.const(0, node.dtype)
            is_whole = number not in skipped and isinstance(total, Reduce)
            totals[stand_ins[node]] = rest if turn else total if is_whole else al.op("add", total, rest)
        for each in group.outputs:
            epilogue = _moved(al.substitute(each.at(point), stand_ins), moves, shapes)
            target = al.element(each.tensor, each.value.dtype, [al.substitute(at, moves) for at in point])
            yield Placed(target, al.substitute(epilogue, totals), al.both(*(exists for _, exists in places)))


def _sliding_forwards(node: Expr, axes: Sequence[Var]) -> Expr:
    """A sum that reads `x(h - p)` takes `p` backwards, and so has the window of an ordinary convolution."""
    if not isinstance(node, Reduce) or node.is_ordered:
        return node
    subscripts = (at.position if isinstance(at, Confined) else at for read in elements(node) for at in read.operands)
    windows = [form for form in map(split_offset, subscripts) if any(form.get(axis, 0) > 0 for axis in axes)]
    backwards = [axis for axis in node.axes if any(form.get(axis, 0) < 0 for form in windows)]
    return al.substitute(node, {axis: al.sub(al.sub(al.length(axis), 1), axis) for axis in backwards})


def _guard_outside(node: Expr) -> Expr:
    match node:
        case Reduce(reducer=Reducer.SUM, operands=(Op(name="select", operands=(test, term, other)),)):
            inner = [axis for axis in node.axes if axis not in al.variables([test])]
            if is_zero(other) and not node.is_ordered and al.points(inner) >= _LEAST_UNDER_A_GUARD:
                chosen = al.select(test, al.reduction(Reducer.SUM, inner, term), other)
                return al.reduction(Reducer.SUM, [axis for axis in node.axes if axis not in inner], chosen)
    return node
