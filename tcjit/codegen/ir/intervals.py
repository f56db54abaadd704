"""The part of an axis outside which a sweep's terms change nothing, as its masks tell. A loop can skip the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Expr, Load, Op, Var
from tcjit.codegen.ir.guards import conjuncts, unguarded
from tcjit.codegen.ir.stage import NO_FAULT, Stage, Sweep
from tcjit.lang.sizes import LONGEST
from tcjit.support.memo import remembered

_LEAST_EXTENT = 64  # that is worth finding bounds for, unless they read data
_USUAL_LENGTH = 64  # of a range that nothing limits


@dataclass(frozen=True)
class Interval:
    """From the greatest of `starts` up to the least of `stops`, and empty unless all `tests` hold."""

    starts: tuple[Expr, ...]
    stops: tuple[Expr, ...]
    tests: tuple[Expr, ...]

    @property
    def parts(self) -> tuple[Expr, ...]:
        return *self.starts, *self.stops, *self.tests

    def ends(self, axis: Var) -> tuple[Expr, Expr]:
        """Its start, which is at least 0, and its stop, which is at most the axis's length."""
        return reduce(al.maximum, [*self.starts, al.ZERO]), reduce(al.minimum, [*self.stops, al.length(axis)])


@dataclass(frozen=True)
class Window:
    """The union of some intervals of an axis. With `is_never_empty`, a check needs one trip in any case."""

    axis: Var
    intervals: tuple[Interval, ...]
    is_never_empty: bool

    @property
    def parts(self) -> list[Expr]:
        return [part for each in self.intervals for part in each.parts]

    @property
    def has_offsets(self) -> bool:
        """Whether data says where it starts."""
        return _reads_data([start for each in self.intervals for start in each.starts])

    def typical_length(self, spans: dict[Var, int]) -> int:
        """For a tile with so many points along each of the other axes. Offsets are taken to share the axis."""
        extent = _USUAL_LENGTH if self.axis.extent == LONGEST else self.axis.extent
        lengths = []
        for each in self.intervals:
            if hints := [test.operands[1] for test in each.tests if isinstance(test, Op) and test.name == "expected"]:
                # A range that is expected to exist still covers only half, as any other that data limits.
                lengths.append(extent // 2 * (al.FALSE not in hints))
            elif sharing := _axes_of([start for start in each.starts if _reads_data([start])]):
                share = extent if self.axis.extent == LONGEST else extent / al.points(sharing)
                lengths.append(int(share * al.points(al.counter(x.name, spans.get(x, 1)) for x in sharing)))
            elif _reads_data(each.parts):
                lengths.append(extent // 2)
            else:
                first, stop = max([0, *map(_middle, each.starts)]), min([self.axis.extent, *map(_middle, each.stops)])
                lengths.append(stop - first + sum(spans.get(axis, 1) - 1 for axis in _axes_of(each.parts)))
        return min(max(*lengths, 1), self.axis.extent)


def _axes_of(values: Sequence[Expr]) -> list[Var]:
    return [var for var in al.variables(values) if var.dtype is INDEX and var.lo == 0]


def _reads_data(values: Sequence[Expr]) -> bool:
    return any(isinstance(node, Load) for node in al.nodes_of(*values))


def _middle(value: Expr) -> int:
    found = al.substitute(value, {axis: al.const(axis.extent // 2) for axis in _axes_of([value])})
    return (found.lo + found.hi) // 2


@remembered
def window_of(sweep: Sweep) -> Window | None:
    """Along the first axis of a reduction."""
    if not sweep.reductions or not sweep.axes:
        return None
    late = {*sweep.axes, *(each.result for inner in sweep.inner for each in inner.reductions)}
    guards = [
        unguarded(each.term, al.const(each.reducer.identity(each.term.dtype), each.term.dtype))[1]
        for each in sweep.reductions
    ]
    faults = list(_sources(sweep.fault))
    guards += [unguarded(each, NO_FAULT)[1] for each in faults if not late.isdisjoint(al.variables([each]))]
    guards = [[part for test in each for part in _without_extremes(test, sweep.axes[0])] for each in guards]
    intervals = tuple(dict.fromkeys(interval_of(each, sweep.axes[0], late) for each in guards))
    window = Window(sweep.axes[0], intervals, len(guards) < len(sweep.reductions) + len(faults))
    is_worthwhile = _reads_data(window.parts) or al.points(sweep.axes) >= _LEAST_EXTENT
    return window if is_worthwhile and all(each.parts for each in intervals) else None


@remembered
def windows_of_writes(root: Sweep) -> Sequence[Window]:
    """Of a scatter with ragged ranges, outermost first. Its checks under the same ranges need no other points."""
    if len(root.writes) != 1 or not root.writes[0].reducer:
        return []
    tests, found = conjuncts(root.writes[0].condition), list[Window]()
    subjects = [test.operands[0] for test in tests if isinstance(test, Op) and test.name in ("ge", "lt")]
    ragged = list(
        dict.fromkeys(x for each in subjects for x in al.terms_of(each)[0] if x in root.axes and isinstance(x, Var))
    )
    results = {each.result for sweep in root.inner for each in sweep.reductions}
    for at, axis in enumerate(ragged):
        interval = replace(interval_of(tests, axis, {*ragged[at:], *results}), tests=())
        found += [Window(axis, (interval,), is_never_empty=root.fault is not NO_FAULT)] * bool(interval.parts)
    return found


def _sources(fault: Expr) -> Iterator[Expr]:
    if isinstance(fault, Op) and fault.name == "max":
        for operand in fault.operands:
            yield from _sources(operand)
    elif fault.hi > 0:
        yield fault


def interval_of(tests: Sequence[Expr], axis: Var, late: set[Var]) -> Interval:
    """From the tests that use none of the `late` variables but this axis."""
    starts, stops, others = list[Expr](), list[Expr](), list[Expr]()
    for test in dict.fromkeys(tests):
        used = al.variables([test]) & late
        if not used:
            others.append(test)
        elif used == {axis} and (found := _limit(test, axis)):
            is_start, limit = found
            (starts if is_start else stops).append(limit)
    return Interval(tuple(starts), tuple(stops), tuple(others))


def _without_extremes(test: Expr, axis: Var) -> list[Expr]:
    """`a >= max(b, c)` as two tests, where that hides the axis. Likewise `a < min(b, c)`."""
    if isinstance(test, Op) and test.name in ("lt", "le", "gt", "ge"):
        for side, name in zip(test.operands, ("max", "min") if test.name[0] == "l" else ("min", "max"), strict=True):
            if isinstance(side, Op) and side.name == name and side.dtype is INDEX and axis in al.variables([side]):
                parts = ([part if each is side else each for each in test.operands] for part in side.operands)
                return [each for sides in parts for each in _without_extremes(al.compare(test.name, *sides), axis)]
    return [test]


def _limit(test: Expr, axis: Var) -> tuple[bool, Expr] | None:
    """Whether a comparison gives the axis a start or a stop, and that."""
    if not isinstance(test, Op) or test.name not in ("lt", "le", "gt", "ge"):
        return None
    sides = [al.cast(each, INDEX) for each in test.operands if not each.dtype.is_float and each.hi <= INDEX.limits[1]]
    if len(sides) < 2:
        return None
    smaller, larger = (al.clamp(each, -(2**61), 2**61) for each in sides[:: 1 if test.name[0] == "l" else -1])
    room = al.linear([(larger, 1), (smaller, -1)], -(test.name[1] == "t"))  # the test is that this is not negative
    slope = al.terms_of(room)[0].get(axis, 0)
    rest = al.linear([(room, 1), (axis, -slope)])
    if not slope or axis in al.variables([rest]):
        return None
    steps = al.quotient(rest, abs(slope))
    return (True, al.scale(steps, -1)) if slope > 0 else (False, al.add(steps, 1))


def typical(stage: Stage) -> Stage:
    """The stage as if each axis with a window were as long as that usually is. It serves to find seeds."""
    windows = [*windows_of_writes(stage.root), *filter(None, map(window_of, stage.root.nest()))]
    short = {
        each.axis: al.counter(each.axis.name, max(each.typical_length({}), 2)) for each in windows if is_sparse(each)
    }

    def shortened(sweep: Sweep) -> Sweep:
        axes = tuple(short.get(axis, axis) for axis in sweep.axes)
        return replace(sweep, axes=axes, inner=tuple(map(shortened, sweep.inner)))

    return replace(stage, root=shortened(stage.root).map(lambda x: al.substitute(x, short))) if short else stage


def is_sparse(window: Window) -> bool:
    """Whether a kernel that ignored it would waste most of its work."""
    return 4 * window.typical_length({}) < window.axis.extent


def has_sparse_window(root: Sweep) -> bool:
    return any(map(is_sparse, [*windows_of_writes(root), *filter(None, map(window_of, root.nest()))]))
