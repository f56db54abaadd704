"""Offering a grouped product to the tensor cores: a scatter whose rows lie in one range for each group.

Each group's range is cut into tiles of rows, and the tiles of all groups become the batch of an ordinary product. That
writes the rows which just one group has. A further kernel takes the others, and has nothing to do if there are none.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tcjit.codegen.families.prepared import PreparedFamily
from tcjit.codegen.fusion.grouping import Group, LaunchGroup
from tcjit.codegen.fusion.inlining import expand, has_range_check, reductions
from tcjit.codegen.fusion.stages import build_stage, whole_stage, with_loads
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Checked, Expr, Reduce, Var
from tcjit.codegen.ir.guards import conjuncts, is_zero, unguarded
from tcjit.codegen.ir.intervals import interval_of
from tcjit.codegen.ir.stage import Stage, Write
from tcjit.codegen.planner.context import Context
from tcjit.codegen.planner.epilogues import sole_reader
from tcjit.codegen.planner.products import Offer, offer_for
from tcjit.codegen.planner.regions import Alternative, Region, beside, joined
from tcjit.codegen.planner.tensor_cores import group_offer
from tcjit.codegen.schedule import Family
from tcjit.codegen.translate.definitions import Definition
from tcjit.codegen.translate.domains import MOST_GROUPS
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer

_TILE_ROWS = 128, 64, 16  # the first that an average group fills


@dataclass(frozen=True)
class _Grouped:
    """The target at `axes` gets `total` for each `group` whose range, from `lo` up to `hi`, has that `row`."""

    axes: tuple[Var, ...]
    group: Var
    row: Var
    lo: Expr
    hi: Expr
    total: Reduce
    checks: Sequence[Checked]  # of each group's range

    def has(self, row: Expr) -> Expr:
        return al.within(row, self.lo, self.hi)


def _as_grouped(scatter: Definition, fill: Definition) -> _Grouped | None:
    value, test, *place = scatter.value.operands
    axes, checks = tuple(each for each in place if isinstance(each, Var)), list[Checked]()
    others = [axis for axis in scatter.axes if axis not in axes]
    if len(set(axes)) < len(place) or len(others) != 1 or list(map(al.length, axes)) != list(fill.shape):
        return None
    while isinstance(value, Checked):
        checks, value = [*checks, value], value.operands[0]
    [group], tests, (total, around) = others, conjuncts(test), unguarded(value)
    rows = [axis for axis in axes if axis in al.variables([test])]
    if len(rows) != 1 or not isinstance(total, Reduce) or total.reducer is not Reducer.SUM:
        return None
    (term, inside), interval = unguarded(total.operands[0]), interval_of(tests, rows[0], set(rows))
    is_range = len(interval.starts) + len(interval.stops) == len(tests) and {*around, *inside} <= set(tests)
    if not is_range or group.extent > MOST_GROUPS or not al.variables(x.operands[1] for x in checks).isdisjoint(axes):
        return None
    lo, hi = interval.ends(rows[0])
    total = al.reduction(Reducer.SUM, total.axes, term, total.is_ordered)
    assert isinstance(total, Reduce)
    return _Grouped(axes, group, rows[0], al.minimum(lo, al.length(rows[0])), al.maximum(hi, 0), total, checks)


class _Rewrite:
    """`epilogue` has what is written, with `sums` standing for the scatter's target."""

    def __init__(self, found: _Grouped, epilogue: Group, sums: Expr, context: Context) -> None:
        self.found, self.epilogue, self.sums, self.name = found, epilogue, sums, f"{epilogue.name}.grouped"
        self.tables, group, row = list[Definition](), found.group, found.row
        size = next((each for each in _TILE_ROWS if row.extent >= each * group.extent), _TILE_ROWS[-1])
        capacity = al.add(al.quotient(al.length(row), size), al.length(group))  # enough unless ranges overlap
        tile, self.inside = al.counter(f"tile@{self.name}", capacity), al.counter(f"{row.name}inside", size)

        needed = al.ceil_quotient(al.maximum(al.sub(found.hi, found.lo), 0), size)
        last = al.counter(f"last@{self.name}", al.length(group))
        earlier = al.compare("le", group, last)
        checked = reduce(lambda value, each: al.checked(value, each.operands[1], each.site), found.checks, needed)
        ends = self._table("ends", last, al.reduction(Reducer.SUM, [group], al.select(earlier, checked, al.ZERO)))
        is_over = al.cast(al.compare("le", al.substitute(ends, {last: group}), tile), INDEX)
        owner = al.confine(self._table("owners", tile, al.reduction(Reducer.SUM, [group], is_over)), al.length(group))
        first = al.op("sub", al.substitute(ends, {last: owner}), al.substitute(needed, {group: owner}))
        start = al.op(
            "add", al.substitute(found.lo, {group: owner}), al.op("mul", al.op("sub", tile, first), al.const(size))
        )
        start = al.clamp(self._table("starts", tile, al.minimum(start, al.length(row))), 0, row.extent)
        self.tiles = al.substitute(ends, {last: al.sub(al.length(group), 1)})
        fits = al.compare("le", self.tiles, capacity)
        groups = al.reduction(Reducer.SUM, [group], al.cast(found.has(row), DType.INT32))
        self.count = self._table("counts", row, al.select(fits, groups, al.const(2, DType.INT32)))
        is_odd = al.cast(al.compare("ne", self.count, al.const(1, DType.INT32)), DType.INT32)
        any_odd = al.reduction(Reducer.MAX, [row], is_odd)
        self.tables.append(Definition(f"{self.name}.irregular", (), any_odd, frozenset(), is_stored=True))
        self.has_rest = al.compare("gt", al.element(self.tables[-1].tensor, DType.INT32, []), al.const(0, DType.INT32))
        self.tile, self.owner, self.position = tile, owner, al.add(start, self.inside)
        self.context = context.storing(self.tables)

    def _table(self, suffix: str, axis: Var, value: Expr) -> Expr:
        self.tables.append(Definition(f"{self.name}.{suffix}", (axis,), value, frozenset(), is_stored=True))
        return al.element(self.tables[-1].tensor, value.dtype, [axis])

    def _stage(self, name: str, axes: Sequence[Var], total: Expr, point: dict[Var, Expr], test: Expr) -> Stage:
        outputs = (
            replace(each, value=al.substitute(each.value, dict[Expr, Expr]({self.sums: total})))
            for each in self.epilogue.outputs
        )
        at, layouts = [point.get(axis, al.add(axis)) for axis in self.epilogue.axes], self.context.layouts
        condition, *at = with_loads([test, *at], layouts)
        moved = Group(tuple(replace(each, axes=(), value=al.substitute(each.value, point)) for each in outputs))
        own = [axis for axis in axes if axis.extent > 1]
        stage = build_stage(
            moved, self.context.texts, layouts, own, (), lambda x, value: [Write(layouts[x].at(at), value, condition)]
        )
        return replace(stage, name=name)

    def offer(self) -> Offer | None:
        found, one = self.found, al.const(1, DType.INT32)
        row = al.confine(self.position, al.length(found.row))
        is_own = al.both(
            al.substitute(found.has(self.position), {found.group: self.owner}),
            al.compare("eq", al.substitute(self.count, {found.row: row}), one),
        )
        axes = [each for axis in found.axes for each in ((self.tile, self.inside) if axis is found.row else (axis,))]
        total = _checked_only_if(al.compare("eq", self.count, one), found.has(found.row), found.total)
        product = self._stage(self.name, axes, total, {found.group: self.owner, found.row: row}, is_own)
        [exists] = with_loads([al.compare("lt", self.tile, self.tiles)], self.context.layouts)
        if not (offer := offer_for(replace(product, is_needed=exists), self.context)):
            return None
        is_shared, zero = al.expected(al.compare("gt", self.count, one), False), al.const(0, found.total.dtype)
        has_row = al.both(is_shared, found.has(found.row))
        each_group = al.rebuild(found.total, [al.select(has_row, found.total.operands[0], zero)])
        total = al.reduction(Reducer.SUM, [found.group], al.select(is_shared, each_group, zero))
        rest = self._stage(f"{self.name}.rest", found.axes, total, {}, al.compare("ne", self.count, one))
        rest = replace(rest, is_needed=with_loads([self.has_rest], self.context.layouts)[0])
        tables = [whole_stage(Group((each,)), self.context.texts, self.context.layouts) for each in self.tables]
        return replace(offer, families=(PreparedFamily([*tables, rest], offer.families[0]), *offer.families[1:]))


def _checked_only_if(is_alone: Expr, has_row: Expr, total: Expr) -> Expr:
    """A tile also multiplies rows that are not its own, whose gathers may point anywhere."""

    def rule(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, Checked):
            return node
        value, ok = node.operands
        return al.checked(value, al.op("or", ok, al.op("not", al.both(is_alone, has_row))), node.site)

    return al.rewrite([total], rule)[0]


def with_grouped_products(
    regions: Sequence[Region], plain: Sequence[Region], launches: Sequence[LaunchGroup], context: Context
) -> list[Region]:
    """Each of `plain` computes the launch group beside it. Those from the first product to the last become one."""
    groups = [group for launch in launches for group in launch.groups]
    replaced: dict[Group, Offer | None] = {}
    for scatter in (each for each in groups if each.scatter and each.scatter.reducer is Reducer.SUM):
        replaced |= _offer(scatter, groups, context)
    if not replaced:
        return list(regions)
    families = dict(zip(groups, (each for region in plain for each in region.alternatives[0].families), strict=True))
    places = [at for at, each in enumerate(regions) if any(families[group] in each.families for group in replaced)]
    parts, known = regions[places[0] : places[-1] + 1], {x.name: x for region in regions for x in region.families}
    own: list[Family] = []
    for group in (each for each in groups if any(families[each] in part.families for part in parts)):
        if group in replaced:
            own += offer.families if (offer := replaced[group]) else ()
        elif (offer := group_offer(group, context)) and offer.is_worthwhile:
            own += (known.get(each.name, each) for each in offer.families)
        else:
            own.append(families[group])
    pays = any(each.is_worthwhile for each in replaced.values() if each)
    new = Alternative(tuple(own), uses_tensor_cores=True, is_fallback=not pays, may_overlap=True)
    return [*regions[: places[0]], beside(new, joined(parts), is_decisive=False), *regions[places[-1] + 1 :]]


def _offer(scatter: Group, groups: Sequence[Group], context: Context) -> dict[Group, Offer | None]:
    """What takes the place of the filling, the scatter and its epilogue."""
    target = scatter.outputs[0].written
    fills = [(group, each) for group in groups for each in group.outputs if each.tensor == target]
    if not fills or not is_zero(fills[0][1].value) or not (found := _as_grouped(scatter.outputs[0], fills[0][1])):
        return {}
    [(filling, fill)] = fills
    sums = al.variable(f"sums@{target}", fill.value.dtype)
    whole = replace(fill, axes=found.axes, value=sums, statements=scatter.outputs[0].statements)
    dropped, last, epilogue = [filling] * (len(filling.outputs) == 1), scatter, Group((whole,))
    if (reader := sole_reader(target, groups, context)) and _is_pointwise(reader, fill):
        outputs = (replace(each, axes=found.axes, value=each.at(found.axes)) for each in reader.outputs)
        dropped, last, epilogue = [*dropped, scatter], reader, Group(tuple(expand(x, {target: whole}) for x in outputs))
    offer = _Rewrite(found, epilogue, sums, context).offer()
    return {**dict.fromkeys(dropped), last: offer} if offer else {}


def _is_pointwise(reader: Group, target: Definition) -> bool:
    own = tuple(map(al.add, reader.axes))
    is_aligned = all(each.operands == own for each in reader.reads if each.tensor == target.tensor)
    is_plain = not any(reductions(each.value) or has_range_check(each.value) for each in reader.outputs)
    return is_aligned and is_plain and not reader.scatter and reader.outputs[0].shape == target.shape
