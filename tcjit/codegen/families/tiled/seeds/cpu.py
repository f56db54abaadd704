"""Starting points on the CPU: vectors along each likely axis, and as many as the registers hold."""

from collections.abc import Iterator, Sequence
from math import gcd, prod

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.tiled.seeds.access_pattern import AccessPattern
from tcjit.codegen.families.tiled.seeds.draft import Draft
from tcjit.codegen.families.tiled.tiling import Tiling, staging_axes
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Var
from tcjit.codegen.ir.stage import Stage
from tcjit.support.integers import ceil_div, next_power_of_two

_MAX_ROWS = 14  # that a tile reads side by side, each with an address register and a way of the cache
_FEW_POINTS = 1 << 12  # up to here, the first draft is as good as any


def vector_drafts(stage: Stage, s: AccessPattern, device: DeviceModel, in_one_block: bool) -> Iterator[Draft]:
    itemsize = max(max(each.load.dtype.computed_as.itemsize for each in (*s.reads, s.write)), 4)
    full = device.vector_bytes // itemsize
    for lanes in _vector_axes(s, full):
        most = next_power_of_two(al.length(lanes).lo + 1) // 2
        is_down_columns = s.is_streaming and lanes not in s.reduced  # then long runs of each row prefetch better
        counts = (2, 1) if not s.reduced else (4, 1, 16) if is_down_columns else (4, 2, 1)
        for width in dict.fromkeys(min(count * full, most) for count in counts):
            for draft in _register_tiles(stage, s, device, lanes, width, ceil_div(width, full)):
                yield draft
                if al.points(s.scope) <= _FEW_POINTS:
                    return
                yield from _packed(draft, device, in_one_block)


def _vector_axes(s: AccessPattern, full: int) -> list[Var]:
    """Where memory is contiguous, and where packing an operand can make it so."""
    contiguous = [each.contiguous for each in (s.widest, s.write, *s.reads[:2]) if each.contiguous]
    sides = [max(side, key=lambda axis: min(axis.extent, 4 * full)) for side in s.sides or ()]
    found = list(dict.fromkeys([*contiguous, *sides])) or s.scope[-1:]
    return sorted(found, key=lambda axis: axis.extent < 4)[:4]


def _register_tiles(
    stage: Stage, s: AccessPattern, device: DeviceModel, lanes: Var, width: int, vectors: int
) -> Iterator[Draft]:
    """Beside the vectors, a tile takes points along the axes where they share loads."""
    sums = max(len(sweep.reductions) for sweep in stage.root.nest())
    room = max(device.vector_registers * 3 // 4 // (vectors * max(sums, 1)), 1)
    for share in _shares(s, lanes, room):
        draft = Draft(stage, lanes)
        draft.settings |= {("unroll",): False, ("width", draft.names[lanes]): width}
        for axes, amount in share:
            draft.fill("width", [axis for axis in axes if axis is not lanes], amount)
        for axis in s.reduced[:-1][:3]:
            if axis.extent % draft.factor("width", axis) == 0:
                draft.fill("repeat", [axis], axis.extent)
        if s.reduced[1:] and al.points(s.reduced[:-1]) <= 9 and lanes not in s.reduced:
            draft.settings[("unroll",)] = True
        if s.sides:
            draft.reuse(s.reads[0].load)
        yield draft


def _shares(s: AccessPattern, lanes: Var, room: int) -> list[list[tuple[Sequence[Var], int]]]:
    """Ways to spend the room: each has some lists of axes, and the points to take along each."""
    if s.sides and lanes in s.reduced:
        rows = 2 if room < 16 else 4
        return [[(s.sides[0], rows), (s.sides[1], room // rows)]]
    if s.sides:
        return [[(s.sides[lanes in s.sides[0]], min(room, _MAX_ROWS))]]
    if s.reduced:
        return [[(s.reused, min(room, 8))]]
    across = [each.contiguous for each in (*s.reads[:1], s.write) if each.contiguous and each.contiguous is not lanes]
    return [[], [(across, 16)]] if across else [[]]  # a transpose uses whole cache lines on both sides


def _packed(plain: Draft, device: DeviceModel, in_one_block: bool) -> Iterator[Draft]:
    """A block takes all the tiles that share a panel, unless that leaves a processor with less to do."""
    stage = plain.stage
    for load in stage.operands.values():
        draft = plain.copy()
        draft.reuse(load)
        draft.settings[("pack",)] = True
        tiling = Tiling(stage, draft.schedule)
        if load in tiling.packed and (sharing := tiling.sharing_tiles.hi) > 1:
            sweep, spans = tiling.packed[load], [tiling.tiles[axis].span for axis in staging_axes(stage, load)]
            panel_bytes = tiling.steps(sweep).hi * prod(spans) * load.dtype.itemsize * len(tiling.packed)
            split = ceil_div(panel_bytes, device.shared_bytes * 4 // 5)
            panels = tiling.steps(stage.root).hi // sharing * split
            is_even = in_one_block or panels >= 8 * device.processors
            blocks = 1 if is_even else device.processors // gcd(panels, device.processors)
            draft.settings |= {("tiles",): ceil_div(sharing, blocks), ("split",): split}
            yield draft
            return
