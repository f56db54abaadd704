"""A launch group's stages as one block sees them: restricted to its rows, and passing values in shared memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from tcjit.codegen.families.tiled.padding import with_padded_loads
from tcjit.codegen.families.tiled.seeds.access_pattern import AccessPattern
from tcjit.codegen.families.tiled.tiling import AxisTile
from tcjit.codegen.fusion.grouping import Group, LaunchGroup
from tcjit.codegen.fusion.stages import build_stage
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Buffer, Expr, Space, Var
from tcjit.codegen.ir.stage import Stage, TensorLayout, Write, contiguous_strides, label, stored_type
from tcjit.codegen.ir.statements import Assign

MAX_ROWS = 256


@dataclass(frozen=True)
class Phases:
    stages: tuple[Stage, ...]
    block: Var
    prologue: tuple[Assign, ...]  # finds the block's rows
    origins: tuple[Expr, ...]  # along each row axis, after the prologue
    layouts: Mapping[str, TensorLayout]  # of what is kept in shared memory

    @property
    def kept(self) -> list[Buffer]:
        return [place.buffer for place in self.layouts.values()]


class RowView:
    """A block takes one point of each row axis, except the last, of which it takes `rows`."""

    def __init__(
        self,
        launch: LaunchGroup,
        layouts: Mapping[str, TensorLayout],
        exported: frozenset[str],
        texts: Sequence[str],
        *readers: Group,
    ) -> None:
        """`exported` names the outputs that are results, or that a later launch reads. `readers` follow in this one."""
        self.groups, self.layouts, self.exported, self.texts = launch.groups, layouts, exported, texts
        self.chained, self._readers = launch.rows is not None, readers
        self.row_axes = launch.rows or [()] * len(launch.groups)
        self.row_extent = _most_rows(self.row_axes[0][-1]) if self.row_axes[0] else 1
        self._by_rows: dict[int, Phases] = {}

        stages = self._unmerged(min(self.row_extent, MAX_ROWS)).stages
        orders = [[stage.axes[name] for name in names_in_row_order(stage)] for stage in stages]
        # Stages that stream over the same row follow one leader's tiling, so that a thread finds
        # what it loaded for the first of them still in its registers.
        shapes = [
            [axis.extent for axis in order] if self.chained and AccessPattern(stage).is_streaming else at
            for at, (stage, order) in enumerate(zip(stages, orders, strict=True))
        ]
        self.leaders = [shapes.index(shape) for shape in shapes]
        positions = [
            {(order.index(a), order.index(b)) for a, b in stage.mergeable if not (is_row(a) or is_row(b))}
            for stage, order in zip(stages, orders, strict=True)
        ]
        self._merges = [
            {(order[a], order[b]) for a, b in set.intersection(*(positions[at] for at in self.followers(leader)))}
            for order, leader in zip(orders, self.leaders, strict=True)
        ]

    def followers(self, leader: int) -> list[int]:
        return [at for at, each in enumerate(self.leaders) if each == leader]

    def phases(self, rows: int) -> Phases:
        if rows not in self._by_rows:
            unmerged = self._unmerged(rows)
            stages = tuple(stage.merged(pairs) for stage, pairs in zip(unmerged.stages, self._merges, strict=True))
            self._by_rows[rows] = replace(unmerged, stages=stages)
        return self._by_rows[rows]

    def _unmerged(self, rows: int) -> Phases:
        axes = self.row_axes[0]
        tiles = [AxisTile(al.length(axis), 1, 1, rows if axis is axes[-1] else 1) for axis in axes]
        block = al.counter("block@launch", al.product(tile.count for tile in tiles))
        indices = al.unflatten(block, [tile.count for tile in reversed(tiles)])[::-1]
        prologue: list[Assign] = []

        def let(name: str, value: Expr) -> Expr:
            if value.lo == value.hi:
                return value
            prologue.append(
                Assign(Var(INDEX, (), value.lo, value.hi, value.multiple, f"{name}@{len(prologue)}"), value)
            )
            return prologue[-1].var

        origins = [let(f"{label(a.name)}_row", t.origin(at)) for a, t, at in zip(axes, tiles, indices, strict=True)]
        repeated = let("repeated_rows", tiles[-1].repeated(indices[-1])) if tiles else al.ZERO
        kept: dict[str, TensorLayout] = {}
        stages = []
        for at, (group, own_axes) in enumerate(zip(self.groups, self.row_axes, strict=True)):
            start = dict(zip(own_axes, origins, strict=True))
            local = {axis: al.counter(f"{label(axis.name)}@row", rows) for axis in own_axes[-1:]}
            kept |= _shared_layouts(group, (*self.groups[at + 1 :], *self._readers), start, local)
            stages.append(self._stage(group, kept, start, local, repeated))
        return Phases(tuple(stages), block, tuple(prologue), tuple(origins), kept)

    def _stage(
        self,
        group: Group,
        kept: Mapping[str, TensorLayout],
        start: Mapping[Var, Expr],
        local: Mapping[Var, Var],
        repeated: Expr,
    ) -> Stage:
        point = [al.add(start[axis], local.get(axis, 0)) if axis in start else al.add(axis) for axis in group.axes]
        axes = [
            local.get(axis, axis) for axis in group.axes if axis in local or (axis not in start and axis.extent > 1)
        ]
        is_new = al.both(*(al.compare("ge", axis, repeated) for axis in local.values()))

        def writes(tensor: str, value: Expr) -> list[Write]:
            outside = [Write(self.layouts[tensor].at(point), value, is_new)] if tensor in self.exported else []
            return outside + ([Write(kept[tensor].at(point), value)] if tensor in kept else [])

        return with_padded_loads(build_stage(group, self.texts, {**self.layouts, **kept}, axes, point, writes))


def _shared_layouts(
    group: Group, readers: Sequence[Group], start: Mapping[Var, Expr], local: Mapping[Var, Var]
) -> dict[str, TensorLayout]:
    read = {element.tensor for reader in readers for element in reader.reads}
    lengths = [local[axis].extent if axis in local else 1 if axis in start else axis.extent for axis in group.axes]
    strides = contiguous_strides(lengths)
    base = al.linear((start.get(axis, 0), -stride) for axis, stride in zip(group.axes, strides, strict=True))
    return {
        each.tensor: TensorLayout(
            Buffer(f"{each.tensor}@kept", stored_type(each.value.dtype), Space.SHARED, prod(lengths)), strides, base
        )
        for each in group.outputs
        if each.tensor in read
    }


def _most_rows(axis: Var) -> int:
    """A block's rows must fit the shortest length that a dynamic axis can have."""
    shortest = al.length(axis).lo
    return shortest if shortest == axis.extent else 1 << shortest.bit_length() - 1


def is_row(axis: Var) -> bool:
    return axis.name.endswith("@row")


def names_in_row_order(stage: Stage) -> list[str]:
    return sorted(stage.axes, key=lambda name: not is_row(stage.axes[name]))
