"""Running a loop over only the tiles that a window reaches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tcjit.codegen.families.tiled.tiling import AxisTile
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Confined, Expr, Load, Op, Var
from tcjit.codegen.ir.footprint import irregular_variables, split_offset, unconfined
from tcjit.codegen.ir.intervals import Interval, Window
from tcjit.codegen.ir.stage import Sweep
from tcjit.codegen.ir.statements import REACH, KernelBuilder, Store
from tcjit.support.integers import ceil_div


@dataclass(frozen=True)
class Spread:
    """The points of one axis that share a loop: a thread's, or a block's. `point` moves with the `counters`."""

    point: Expr
    counters: tuple[Var, ...]
    first: Expr  # no point lies outside these two
    last: Expr
    is_unrolled: bool


@dataclass(frozen=True)
class Steps:
    first: Expr
    stop: Expr
    typical: int
    shift: Expr = al.ZERO  # how far each tile lies past its usual place
    end: Expr | None = None  # of the window, where offsets give it


def steps_in(
    builder: KernelBuilder,
    window: Window,
    tile: AxisTile,
    spreads: Mapping[Var, Spread],
    per_tile: Expr,
    part: tuple[Expr, int] | None,
    may_shift: bool,
) -> Steps:
    """Each tile of the window's axis takes `per_tile` steps. With `part`, that is one of so many equal shares.

    With `may_shift`, the first tile starts where an offset says, as nearly as a run's alignment allows.
    """

    def extreme(value: Expr, name: str) -> Expr:
        """The least or the greatest over the points."""
        used = [axis for axis in spreads if axis in al.variables([value])]
        strides = split_offset(value)
        if irregular_variables(value).isdisjoint(used):
            ends = {x: spreads[x].last if (strides[x] > 0) is (name == "max") else spreads[x].first for x in used}
            return al.substitute(value, ends)
        value = al.substitute(value, {axis: spreads[axis].point for axis in used})
        counters = [var for axis in used for var in spreads[axis].counters if var.extent > 1]
        if not counters:
            return value
        found = al.load(builder.registers(REACH, INDEX, 1), 0)
        builder.emit(Store(found, al.const(value.lo if name == "max" else value.hi)))
        with builder.loops(counters, all(spreads[axis].is_unrolled for axis in used)):
            builder.emit(Store(found, al.op(name, found, value)))
        return al.clamp(found, value.lo, value.hi)

    def ends(interval: Interval) -> tuple[Expr, Expr]:
        first = reduce(al.maximum, (extreme(each, "min") for each in interval.starts), al.add(0))
        stop = reduce(al.minimum, (extreme(each, "max") for each in interval.stops), tile.length)
        holds = al.both(*(al.compare("ne", extreme(al.cast(each, INDEX), "max"), 0) for each in interval.tests))
        first, stop = builder.let("start", al.minimum(first, tile.length)), builder.let("stop", al.maximum(stop, 0))
        exists = al.both(holds, al.compare("lt", first, stop))
        return al.select(exists, first, tile.length), al.select(exists, stop, al.ZERO)

    starts, stops = zip(*map(ends, window.intervals), strict=True)
    start, stop, shift, end = reduce(al.minimum, starts), reduce(al.maximum, stops), al.add(0), None
    if may_shift and window.has_offsets:
        start, stop = builder.let("first", start), (end := builder.let("end", stop))
        shift = builder.let("shift", al.scale(al.quotient(al.modulo(start, tile.span), tile.width), tile.width))
    first = al.minimum(al.quotient(start, tile.span), al.sub(tile.count, 1))
    first = builder.let("first_step", al.op("mul", first, per_tile))
    stop = al.op("mul", al.ceil_quotient(al.sub(stop, shift), tile.span), per_tile)
    stop = builder.let("last_step", al.maximum(stop, al.add(first, int(window.is_never_empty))))

    length = window.typical_length({axis: al.points(each.counters) for axis, each in spreads.items()})
    unit = tile.span if shift is al.ZERO else tile.width
    typical = ceil_div(length + any(each.starts for each in window.intervals) * unit // 2, tile.span) * per_tile.hi
    if not part:
        return Steps(first, stop, typical, shift, end)
    share = builder.let("share", al.ceil_quotient(al.maximum(al.sub(stop, first), 0), part[1]))
    own = builder.let("own_step", al.add(first, al.op("mul", part[0], share)))
    return Steps(own, al.minimum(al.add(own, share), stop), ceil_div(typical, part[1]), shift, end)


def gathered_positions(sweep: Sweep) -> list[Expr]:
    """The subscripts that are read from data, anew at each point of the sweep's first axis."""
    axis, nodes = sweep.axes[0], al.nodes_of(*(load for each in sweep.nest() for load in each.loads))

    def moves(index: Expr) -> bool:
        offsets = (unconfined(node.offset) for node in al.nodes_of(index) if isinstance(node, Load))
        return any(split_offset(each).get(axis) and axis not in irregular_variables(each) for each in offsets)

    return [node for node in nodes if type(node) is Confined and moves(node)]


def with_tests_named(builder: KernelBuilder, values: Sequence[Expr], moving: Sequence[Var]) -> list[Expr]:
    """Evaluates ahead the masks that stay the same while `moving` run. With some of those, NVVM does not unroll."""
    selects = (node for node in al.outside_loads(values) if isinstance(node, Op) and node.name == "select")
    tests = dict.fromkeys(each.operands[0] for each in selects if al.variables(each.operands[:1]).isdisjoint(moving))
    return al.rewrite(values, {test: builder.let("counts", test) for test in tests if moving}.get)
