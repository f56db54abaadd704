"""Starting points for the tiled family, chosen by how a stage uses its axes."""

from collections.abc import Iterator
from math import gcd, prod

from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.families.tiled.seeds.access_pattern import AccessPattern
from tcjit.codegen.families.tiled.seeds.cpu import vector_drafts
from tcjit.codegen.families.tiled.seeds.draft import Draft
from tcjit.codegen.families.tiled.seeds.reuse import reuse_drafts
from tcjit.codegen.families.tiled.tiling import LARGE_TILE, SHARED_TOTALS, Tiling
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Load, Var
from tcjit.codegen.ir.footprint import footprint, packed_along, split_offset
from tcjit.codegen.ir.intervals import typical, window_of
from tcjit.codegen.ir.stage import Stage
from tcjit.codegen.schedule import Schedule
from tcjit.support.integers import ceil_div, next_power_of_two, round_up

_THREADS, _UNEVEN_THREADS = 256, 64


def seeds_for(stage: Stage, device: DeviceModel, block_threads: int | None = None) -> Iterator[Schedule]:
    """With `block_threads`, the whole stage is for one block of that many threads."""
    ragged = _ragged_sums(stage) if device.is_gpu else []
    structure = AccessPattern(stage := typical(stage), has_warps=device.is_gpu)
    if device.is_gpu:
        kinds = [_along_outputs, _along_reduction, _packed_rows, _transposed, _register_tiles, _window_of_sums]
        kinds += [_shared_tiles, reuse_drafts]
        drafts = [draft for kind in kinds for draft in kind(stage, structure, block_threads)]
    else:
        drafts = list(vector_drafts(stage, structure, device, bool(block_threads)))
    for draft in drafts:
        # A second range of data is seldom long, as the pieces of a row are, but then one thread takes all of it.
        draft.settings |= {("repeat", name): 4 for name in ragged if stage.axes[name] not in structure.scope}
        for schedule in [draft.schedule] if block_threads else with_splits(draft, device):
            yield schedule
            if device.is_gpu and Tiling(stage, schedule).points_per_thread(stage.root.axes) >= LARGE_TILE:
                yield from [] if block_threads else [schedule | {SHARED_TOTALS.path: True}]
    plain = Draft(stage)
    plain.fill("threads", stage.root.axes[::-1], min(block_threads or 128, device.most_threads))
    yield plain.schedule


def _ragged_sums(stage: Stage) -> list[str]:
    """The names of the axes along which data says where a reduction starts."""
    axes = [window.axis for window in filter(None, map(window_of, stage.root.inner)) if window.has_offsets]
    return [name for name, axis in stage.axes.items() if axis in axes]


def with_splits(draft: Draft, device: DeviceModel) -> Iterator[Schedule]:
    """The draft with its reduction cut up, if it has too few blocks to fill the device; then whole, if that can do."""
    tiling, inner, splits = Tiling(draft.stage, draft.schedule), draft.stage.root.inner, []
    if len(inner) == 1:
        light = max(1024 // max(tiling.threads, 128) if draft.settings.get(("double_buffer",)) is None else 2, 1)
        for per_processor in {light, ceil_div(light, 2)} if device.is_gpu else {8}:
            worthwhile = tiling.steps(inner[0]).hi if device.is_gpu else al.points(inner[0].axes) >> 14
            if (split := min(device.processors * per_processor // tiling.blocks.hi, worthwhile)) > 1:
                splits.append(split)
    is_hopeless = device.is_gpu and min(splits, default=1) >= 8
    yield from (draft.schedule | {("split",): split} for split in splits)
    yield from [] if is_hopeless else [draft.schedule]


def _along_outputs(stage: Stage, s: AccessPattern, block_threads: int | None) -> Iterator[Draft]:
    """Neighbouring threads take neighbouring outputs: pointwise code, column reductions and gathers."""
    if not s.outer:
        return
    leader = s.widest if s.widest.contiguous in s.outer and s.reduced else s.write
    order = sorted(s.outer, key=lambda axis: axis is not leader.contiguous)
    lanes = max(leader.lanes, s.widest.lanes if s.widest.contiguous is order[0] and not s.placing else 1)
    teams = [team for team in (1, 8, 32) if team < 2 * al.points(s.reduced)] if s.reduced else []
    # A block lasts as long as its longest row, so it has few of those that offsets give.
    is_uneven = bool(_ragged_sums(stage))
    for team, runs in [(team, 1) for team in teams] or [(1, 1), (1, 2), (1, 4 if lanes > 1 else 8)]:
        draft = Draft(stage, order[0])
        draft.fill("width", order[:1], lanes)
        draft.fill("repeat", order[:1], s.full_lanes // lanes if s.reduced and team == 1 else 1)
        spare = draft.fill("threads", s.reduced, team, whole_warps=True)
        threads = block_threads or (min(_UNEVEN_THREADS * team, _THREADS) if is_uneven else _THREADS)
        draft.fill("threads", order, max(threads * spare // team, 1))
        draft.fill("repeat", order, runs)
        is_short = al.points(s.reduced) <= 12 * team  # then one step takes it all, unless many rows are far shorter
        draft.fill(
            "repeat", s.reduced, 8 if not is_short else 4 if is_uneven else 12, whole_warps=is_short and is_uneven
        )
        yield draft


def _along_reduction(stage: Stage, s: AccessPattern, block_threads: int | None) -> Iterator[Draft]:
    """Neighbouring threads share one reduction: sums of rows, and products with a vector."""
    leader = next((read for read in s.reads if read.contiguous in s.reduced), None)
    if not s.reduced or (leader is None and al.points(s.outer) >= WARP):
        return
    order = sorted(s.reduced, key=lambda axis: not (leader and axis is leader.contiguous))
    lanes = leader.lanes if leader else 1
    pieces, most = ceil_div(al.points(s.reduced), lanes), block_threads or 512
    runs = 4 if lanes > 1 else 8
    teams = [next_power_of_two(ceil_div(pieces, runs)), 256, WARP]
    if block_threads:  # the team that leaves no thread of the block idle; a row that streams needs no other
        filling = min(max(block_threads // next_power_of_two(al.points(s.outer)), 1), next_power_of_two(pieces))
        teams = [filling] if s.is_streaming else [filling, *teams]
    for team in dict.fromkeys(min(size, most) for size in teams):
        draft = Draft(stage, order[0])
        draft.fill("width", order[:1], lanes)
        if len(order) > 1 and team > 2 * WARP:  # a power of two that divides the inner axis wastes no thread
            even = draft.left(order[0]) & -draft.left(order[0])
            spare = team // min(max(even, WARP), team)
            spare *= draft.fill("threads", order[:1], team // spare, whole_warps=True)
            spare = draft.fill("threads", [*order[1:], order[0]], spare, whole_warps=True)
        else:
            spare = draft.fill("threads", order, team, whole_warps=True)
        draft.fill("threads", s.outer, max((block_threads or _THREADS) * spare // team, 1))
        whole_row = block_threads and ceil_div(pieces, team) * lanes <= (40 if team > 512 else 64)
        draft.fill("repeat", order, 64 if whole_row else runs)
        draft.fill("repeat", s.reused, 1 if whole_row and s.is_streaming else 4)
        yield draft


def _packed_rows(stage: Stage, s: AccessPattern, block_threads: int | None) -> Iterator[Draft]:
    """A vector times a matrix whose elements hold several terms each. A warp takes long runs, of a few rows."""
    packed = (axis for read in s.reads if len(read.axes) > 1 for axis in packed_along(read.load.offset))
    if block_threads or s.sides or not (along := [axis for axis in s.reduced[:1] if axis in set(packed)]):
        return
    for rows, runs in (2, 4), (4, 2):
        draft = Draft(stage, along[0])
        draft.fill("width", along, gcd(16, al.length(along[0]).multiple))
        spare = draft.fill("threads", s.reduced, WARP, whole_warps=True)
        draft.fill("repeat", s.reduced, runs)
        draft.fill("repeat", s.outer, rows)
        draft.fill("threads", s.outer, 4 * spare)
        yield draft


def _transposed(stage: Stage, s: AccessPattern, block_threads: int | None) -> Iterator[Draft]:
    """Reads that are contiguous along another axis than the output turn in shared memory."""
    turned = [read for read in s.reads if read.contiguous not in (None, s.write.contiguous) and read.size > 1024]
    if s.reduced or not turned or not turned[0].contiguous:
        return

    def by_stride(load: Load) -> list[Var]:
        return [axis for dim in footprint(load, s.outer, join_rows=False).dims if dim.step for axis in dim.variables]

    inward, outward = by_stride(turned[0].load), by_stride(s.write.load)
    if not outward:  # a scatter
        return
    for out_points, in_points, lanes in [(32, 32, 1), (64, 64, 1), (32, 96, 1), (128, 32, 1), (64, 64, s.write.lanes)]:
        draft = Draft(stage, s.outer[0])
        draft.fill("width", outward[:1], lanes)
        across = min(out_points // lanes, WARP)
        spare = draft.fill("threads", outward, across)
        draft.fill("repeat", outward, out_points // lanes // across)
        down = max((block_threads or _THREADS) // WARP, 1) * WARP * spare // across
        draft.fill("threads", inward, down, whole_warps=True)
        draft.fill("repeat", inward, max(in_points // down, 4))
        for read in turned[:3]:
            draft.share(read.load, read.contiguous or inward[0])
        yield draft
    # Rows of the output that are not aligned need long stretches, since blocks share a sector at each end.
    for most_across, down in [(256, 4), (128, 4)] if not block_threads else []:
        draft = Draft(stage, s.outer[0])
        stretch = ceil_div(outward[0].extent, ceil_div(outward[0].extent, most_across))
        draft.settings["threads", draft.names[outward[0]]] = round_up(stretch, WARP)
        draft.fill("threads", inward, down, whole_warps=True)
        draft.fill("repeat", inward, 20 * 4 // turned[0].load.dtype.itemsize // len(turned[:3]))
        for read in turned[:3]:
            draft.share(read.load, read.contiguous or inward[0])
        yield draft


def _unroll_window(draft: Draft, s: AccessPattern, most_points: int) -> None:
    """A short innermost reduction is one run, so that its loads merge; the rest repeat."""
    first = next((read.contiguous for read in s.reads if read.contiguous in s.reduced), None) or s.reduced[0]
    width = (
        first.extent if first.extent <= 9 else max(read.lanes if read.contiguous is first else 1 for read in s.reads)
    )
    draft.fill("width", [first], width)
    for axis in s.reduced:
        if draft.left(axis) * width <= most_points or axis is first:
            draft.fill("repeat", [axis], most_points // width)
            width *= draft.factor("repeat", axis)


def _register_tiles(stage: Stage, s: AccessPattern, block_threads: int | None) -> Iterator[Draft]:
    """Each thread takes a patch of outputs that share loads, straight from the cache: convolutions and stencils."""
    if s.is_streaming:
        return
    inner, rest = s.outer[0], s.outer[1:]
    main = s.reads[0]
    channels = [axis for axis in rest if axis not in main.axes]
    rows = [axis for axis in rest if axis in main.axes and (axis in s.reused or s.sides)]
    shapes = [(2, 6, 4), (2, 3, 8), (1, 4, 4), (1, 2, 2)] if channels else [(1, 8, 1), (2, 14, 1), (4, 4, 1), (1, 4, 1)]
    for width, row_count, channel_count in shapes:
        draft = Draft(stage, inner)
        draft.fill("width", [inner], width)
        draft.fill("width", rows, row_count)
        draft.fill("width", channels, channel_count)
        draft.fill(
            "threads", [inner, *rows[:1], *channels, *s.outer], block_threads or (128 if s.reduced else _THREADS)
        )
        if s.reduced:
            _unroll_window(draft, s, max(min(1400 // (width * row_count * channel_count), 64), 9))
        yield draft


def _window_of_sums(stage: Stage, s: AccessPattern, block_threads: int | None) -> Iterator[Draft]:
    """Each thread keeps a short window of outputs, and takes a patch of the long reduction: a filter's gradient."""
    for read in s.reads:
        strides = split_offset(read.load.offset)
        pairs = [
            (short, long)
            for long in s.reduced
            for short in s.outer
            if short.extent <= 9 < long.extent and strides.get(short, 0) and strides.get(long) == strides[short]
        ]
        if not pairs or al.points(window := [short for short, _ in pairs]) > 64:
            continue
        sliding = sorted((long for _, long in pairs), key=lambda axis: abs(strides[axis]))
        channels = [axis for axis in s.outer if axis not in read.axes]
        for width, rows in [(4, 7), (2, 7), (2, 4)]:
            draft = Draft(stage, sliding[0])
            draft.fill("width", channels, draft.fill("width", window, 64))
            draft.fill("width", sliding[:1], width)
            draft.fill("width", sliding[1:], rows)
            draft.fill("threads", [*sliding, *s.reduced], block_threads or _THREADS, whole_warps=True)
            yield draft


# Threads and registers along each side of the output, then threads and points along the reduction.
_CONTRACTION_TILES = [
    (16, 16, 8, 8, 1, 16),
    (8, 16, 8, 8, 1, 16),
    (16, 16, 8, 16, 1, 8),
    (8, 16, 16, 8, 1, 8),
    (16, 16, 4, 4, 1, 16),
    (8, 8, 4, 4, 4, 64),
    (4, 8, 4, 4, 8, 64),
    (8, 16, 2, 2, 1, 32),
]


def _shared_tiles(stage: Stage, s: AccessPattern, block_threads: int | None) -> Iterator[Draft]:
    """Blocks stage both operands, and threads take an outer product of registers: matmul and its relatives."""
    if not s.sides:
        return
    for *threads, rows, columns, team, depth in _CONTRACTION_TILES:
        if prod(threads) * team > (block_threads or 1024):
            continue
        draft = Draft(stage, s.sides[1][0])
        for side, thread_count, registers in zip(s.sides, threads, (rows, columns), strict=True):
            registers *= draft.fill("width", side[:1], min(registers, 4))
            draft.fill("threads", side, thread_count, whole_warps=side[0].extent >= thread_count)
            draft.fill("repeat", side, max(registers // 4, 1))
        order = sorted(s.reduced, key=lambda axis: all(axis is not read.contiguous for read in s.reads))
        spare = draft.fill("threads", order, team, whole_warps=True)
        draft.fill("repeat", order, depth * spare // team)
        draft.settings[("double_buffer",)] = True
        for read in s.reads:
            own = [side[0] for side in s.sides if side[0] in read.axes]
            if len(own) == 1 and read.axes & set(s.reduced):
                draft.share(read.load, own[0])
        if rows * columns >= 64 and not block_threads and len(stage.root.inner[0].reductions) == 1:
            draft.settings[("resident_blocks",)] = 512 * 64 // (rows * columns * prod(threads) * team)
        yield draft
