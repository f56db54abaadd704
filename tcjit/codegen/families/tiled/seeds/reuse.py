"""Tiles grown along whichever axis saves the most loads, because some read lacks that axis or slides along it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from math import inf, log, prod

import numpy as np

from tcjit.codegen.device import WARP
from tcjit.codegen.families.tiled.seeds.access_pattern import Access, AccessPattern
from tcjit.codegen.families.tiled.seeds.draft import Draft, fit
from tcjit.codegen.families.tiled.tiling import LARGE_TILE, staging_axes
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import WIDEST_ACCESS_BYTES, Buffer, Expr, Var
from tcjit.codegen.ir.footprint import SECTOR_BYTES, irregular_variables, split_offset, unconfined
from tcjit.codegen.ir.stage import Stage
from tcjit.support.integers import ceil_div, next_power_of_two

Tile = Mapping[Var, int]

_BUDGETS = (4, 16, 32, 64)  # outputs in one thread
_SHORT_AXIS = 9  # is taken whole
_LONG_REDUCTION = 256  # is worth a warp
_LOADS_PER_SECTOR = 64  # one thread's loads that take as long as storing a sector
_LEAST_GAIN = 0.97
_FRAGMENT_REGISTERS = 72
_STAGED_BYTES, _UNROLLED_POINTS = 20 * 1024, 1536  # in one step of a reduction
_FAR = 1 << 40  # stands for the stride of an axis that moves a read irregularly


class _Operand:
    """Accesses that differ only by a constant, as those of a stencil do."""

    def __init__(self, accesses: Sequence[Access]) -> None:
        self.accesses, self.first = accesses, accesses[0]
        self.itemsize = self.first.load.dtype.itemsize
        self.sliding = self.first.axes if len(accesses) > 1 else self.first.overlapping
        offset = unconfined(self.first.load.offset)
        irregular = irregular_variables(offset)
        self._axes = sorted(self.first.axes, key=lambda axis: axis.name)
        self._strides = [
            _FAR * 61**at % (1 << 50) if axis in irregular else split_offset(offset).get(axis, 0)
            for at, axis in enumerate(self._axes)
        ]
        self._starts = np.array([al.terms_of(unconfined(each.load.offset))[1] for each in accesses])
        self._count = cache(self._count_pieces)

    def pieces(self, tile: Tile, lanes: int = 1) -> int:
        """How many aligned runs of `lanes` elements a tile touches."""
        return self._count(tuple(tile[axis] for axis in self._axes), lanes)

    def _count_pieces(self, sizes: tuple[int, ...], lanes: int) -> int:
        offsets = self._starts
        for size, stride in zip(sizes, self._strides, strict=True):
            offsets = np.unique(np.add.outer(offsets, np.arange(size) * stride)) if size > 1 else offsets
        return len(np.unique(offsets // lanes))

    def sectors(self, tile: Tile) -> int:
        return self.pieces(tile, SECTOR_BYTES // self.itemsize)


def reuse_drafts(stage: Stage, s: AccessPattern, block_threads: int | None) -> Iterator[Draft]:
    """For each register budget, a tile that stages its operands. A large one may also read them from the cache."""
    if s.is_streaming:
        return
    alike: dict[tuple[Buffer, Expr], list[Access]] = defaultdict(list)
    for read in s.reads:
        offset = unconfined(read.load.offset)
        alike[read.load.buffer, al.sub(offset, al.terms_of(offset)[1])].append(read)
    reads, along = list(map(_Operand, alike.values())), s.reads[0].contiguous
    for budget, own in _register_tiles(s, reads):
        most = block_threads or (128 if budget >= LARGE_TILE else 256)
        threads = _thread_tile(s, reads, own, s.outer[0], most)
        block = {axis: own[axis] * threads[axis] for axis in own}
        staged = [
            each
            for each in reads
            if len(each.accesses) == 1 and not each.first.axes.isdisjoint(s.reduced)
            if 2 * each.pieces(block) <= prod(threads.values()) * each.pieces(own)
            if staging_axes(stage, each.first.load)
        ]
        if staged:
            yield _draft(stage, s, reads, own, threads, s.outer[0], staged)
        if budget >= LARGE_TILE:
            yield _draft(stage, s, reads, own, threads, s.outer[0], staged=[])
            if along and along in s.reduced and al.points(s.reduced) >= _LONG_REDUCTION:
                yield _draft(stage, s, reads, own, _thread_tile(s, reads, own, along, most), along, staged=[])


def _grown(tile: Tile, step: Callable[[Tile, Var], int], cost: Callable[[Tile], float], gain: float) -> Tile:
    """Greedy: the step that lowers the cost most for its size, while some step multiplies it by under `gain`."""
    while True:
        larger = [{**tile, axis: size} for axis in tile if (size := step(tile, axis)) > tile[axis]]
        now, points = cost(tile), prod(tile.values())
        slopes = [
            (log(ratio) / log(prod(each.values()) / points), at)
            for at, each in enumerate(larger)
            if (ratio := cost(each) / now) < gain
        ]
        if not slopes:
            return tile
        tile = larger[min(slopes)[1]]


def _useful_points(tile: Tile) -> float:
    """On average, since the last tile of an axis repeats some."""
    return prod(axis.extent / ceil_div(axis.extent, size) for axis, size in tile.items())


def _register_tiles(s: AccessPattern, reads: Sequence[_Operand]) -> Iterator[tuple[int, Tile]]:
    """Where a tile's stores would cost more than its loads, a second one leaves the output's rows to the threads."""
    write, axis = s.write, s.write.contiguous
    for budget in _BUDGETS:
        yield budget, (tile := _register_tile(s, reads, budget, {}))
        if s.reduced and axis and axis in tile and (run := _width(s, reads, axis, tile)) > write.lanes:
            sectors = min(run * write.load.dtype.itemsize / SECTOR_BYTES, 1) / write.lanes  # for each output
            if _LOADS_PER_SECTOR * sectors > _loads(reads, tile) * al.points(s.reduced):
                yield budget, _register_tile(s, reads, budget, {axis: write.lanes})


def _loads(reads: Sequence[_Operand], tile: Tile) -> float:
    """For each point. A wide load saves instructions, but not bandwidth."""
    return sum(each.pieces(tile) + each.pieces(tile, each.first.lanes) for each in reads) / _useful_points(tile)


def _register_tile(s: AccessPattern, reads: Sequence[_Operand], budget: int, most: Tile) -> Tile:
    """What a thread takes at a time, with about `budget` outputs, and no more than `most` along some axes."""

    def step(tile: Tile, axis: Var) -> int:
        is_whole = axis.extent <= _SHORT_AXIS and axis.extent.bit_count() > 1
        return min(axis.extent if is_whole else min(2 * tile[axis], 8), al.length(axis).lo, most.get(axis, _FAR))

    def loads(tile: Tile) -> float:
        held = sum(each.pieces(tile) * max(each.itemsize // 4, 1) for each in reads)
        if prod(tile[axis] for axis in s.outer) > budget * 1.15 or (held > _FRAGMENT_REGISTERS and tile != start):
            return inf
        return _loads(reads, tile)

    start = dict.fromkeys([*s.outer, *s.reduced], 1)
    return _grown(start, step, loads, _LEAST_GAIN)


def _thread_tile(s: AccessPattern, reads: Sequence[_Operand], own: Tile, lanes: Var, most: int) -> Tile:
    """The threads along each axis, so that a block touches the fewest sectors for its work."""
    left, write = {axis: ceil_div(axis.extent, size) for axis, size in own.items()}, _Operand([s.write])

    def step(threads: Tile, axis: Var) -> int:
        return 1 if axis in s.reduced else fit(left[axis], max(2 * threads[axis], 7 * (left[axis] <= 7)))

    def sectors(threads: Tile) -> float:
        if prod(threads.values()) > most * 1.25 and threads != start:
            return inf
        least = {axis: 8 if axis in s.reduced else 1 for axis in own}
        block = {axis: min(max(own[axis] * threads[axis], least[axis]), axis.extent) for axis in own}
        written = write.sectors(block) * prod(block[axis] for axis in s.reduced) / al.points(s.reduced)
        return (sum(each.sectors(block) for each in reads) + written) / _useful_points(block)

    start, spare = dict.fromkeys(own, 1), WARP
    if lanes in s.reduced:
        for axis in dict.fromkeys([lanes, *s.reduced]):
            start[axis] = min(next_power_of_two(left[axis]), spare)
            spare //= start[axis]
    else:  # the longer the reduction, the less it matters how a warp stores
        start[lanes] = fit(left[lanes], 8 if s.reduced else WARP)
    return _grown(start, step, sectors, 1.001)


def _vector(reads: Sequence[_Operand]) -> int:
    return WIDEST_ACCESS_BYTES // max(each.itemsize for each in reads)


def _width(s: AccessPattern, reads: Sequence[_Operand], axis: Var, tile: Tile) -> int:
    """Runs that are no longer than one access keep a warp's accesses together."""
    slides, vector = any(axis in each.sliding for each in reads), _vector(reads)
    return vector if not slides and axis in s.outer and tile[axis] % vector == 0 else tile[axis]


def _draft(
    stage: Stage,
    s: AccessPattern,
    reads: Sequence[_Operand],
    own: Tile,
    threads: Tile,
    lanes: Var,
    staged: Sequence[_Operand],
) -> Draft:
    draft, vector = Draft(stage, lanes), _vector(reads)
    for axis, size in own.items():
        width = _width(s, reads, axis, own)
        for level, factor in (("width", width), ("repeat", size // width), ("threads", threads[axis])):
            draft.settings[level, draft.names[axis]] = factor
    order = sorted(s.reduced, key=lambda axis: all(axis is not each.first.contiguous for each in reads))
    draft.fill("threads", order, 128 // prod(threads.values()), whole_warps=True)
    most_repeats = min(_UNROLLED_POINTS // prod(own.values()), 64 if staged else 16)
    for axis in order:
        while (left := draft.left(axis)) > 1:
            deeper = draft.copy()
            deeper.fill("repeat", [axis], left if left <= 7 else 2)
            held = sum(each.pieces({at: deeper.span(at) for at in own}) * each.itemsize for each in staged)
            repeats = prod(deeper.factor("repeat", each) for each in order)
            # One step needs no second buffer. A product has enough work to hide its loads behind, and so keeps two.
            is_whole = not s.sides and all(deeper.left(each) == 1 for each in order)
            if held > _STAGED_BYTES * (1 + is_whole) or repeats > most_repeats or deeper.left(axis) == left:
                break
            draft = deeper
    for each in staged:
        axes = [axis for axis in own if axis in each.first.axes]
        wide = (axis for axis in axes if draft.factor("width", axis) % vector == 0)
        contiguous = each.first.contiguous or axes[0]
        draft.share(each.first.load, min(wide, key=lambda axis: axis is not contiguous, default=contiguous))
    if staged:
        draft.settings[("double_buffer",)] = any(draft.left(axis) > 1 for axis in s.reduced)
    return draft
