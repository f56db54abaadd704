"""Copying the box that a block reads of one operand into shared memory."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import gcd, prod

from tcjit.codegen.families.tiled.padding import load_piece
from tcjit.codegen.families.tiled.tiling import AxisTile
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr, Load, Var
from tcjit.codegen.ir.footprint import Footprint, split_offset
from tcjit.codegen.ir.stage import label
from tcjit.codegen.ir.statements import KernelBuilder, Move, Store
from tcjit.support.integers import ceil_div, even_parts, round_up

_BANK_BYTES = 4


class SharedLayout:
    """Where a box's elements lie in shared memory. The dimension that `contiguous` moves along comes first."""

    def __init__(
        self, box: Footprint, padding: Mapping[Var, int], contiguous: Var, tile: AxisTile, interleaved: bool
    ) -> None:
        self.box, self._tile = box, tile
        self._shuffled = [interleaved and dim.coordinate is contiguous for dim in box.dims]
        self.sizes = [
            dim.size + sum(step * padding[var] for var, step in split_offset(dim.coordinate).items())
            for dim in box.dims
        ]
        self.copy_lanes = 1 if any(self._shuffled[:1]) else gcd(box.aligned_lanes, box.run, *self.sizes[:1])
        order = sorted(range(len(box.dims)), key=lambda at: contiguous not in box.dims[at].variables)
        self.transposed = bool(order) and order[0] != 0
        self.strides, size = [0] * len(order), 1
        for at in order:
            self.strides[at] = size
            size *= self.sizes[at]
            if at == order[0] and len(order) > 1:
                size = self._row_pitch(size, tile.width)
        self.size = round_up(size, 16)

    def _row_pitch(self, row: int, read_lanes: int) -> int:
        """An odd number of accesses to a row sends the rows of a column to different banks."""
        itemsize = self.box.buffer.dtype.itemsize
        unit = max(gcd(read_lanes, 16 // itemsize), 1 if self.transposed else self.copy_lanes, _BANK_BYTES // itemsize)
        return (ceil_div(row, unit) | 1) * unit

    def offset(self, coordinates: Sequence[Expr], slot: Expr) -> Expr:
        places = [self._by_thread(at) if flag else at for at, flag in zip(coordinates, self._shuffled, strict=True)]
        return al.linear([(slot, self.size), *zip(places, self.strides, strict=True)])

    def _by_thread(self, coordinate: Expr) -> Expr:
        """Brings together the points of each thread's run."""
        threads, width = self._tile.threads, self._tile.width
        thread, lane = al.unflatten(coordinate, [threads, width])
        return al.flatten([lane, thread, al.quotient(coordinate, threads * width)], [width, threads])


class SharedTile:
    """The copy has two halves, `fetch` into registers and `stash` from them, so that work can go in between.

    The layout's box is in terms of variables for the tile's origin, which `fetch` is given the values of.
    """

    def __init__(self, builder: KernelBuilder, layout: SharedLayout, thread: Expr, threads: int, slots: int) -> None:
        self.builder, self.layout, self.box = builder, layout, layout.box
        self.name, self.lanes = label(self.box.buffer.name), layout.copy_lanes
        self.buffer = builder.shared(f"{self.name}_tile", self.box.buffer.dtype, layout.size * slots)
        steps = [self.lanes if at == 0 else 1 for at in range(len(layout.sizes))]
        counts = [size // step for size, step in zip(layout.sizes, steps, strict=True)]
        self.rounds, pieces, self.has_piece = _deal(counts, thread, threads)
        self.coordinates = list(map(al.scale, pieces, steps))
        ends = [size - step for size, step in zip(self.box.sizes, steps, strict=True)]
        self.source = self.box.at(list(map(al.minimum, self.coordinates, ends)), self.lanes)
        self.first_lane = al.scale(al.point_number(self.rounds), self.lanes)
        self.in_flight: Buffer | None = None

    def read(self, points: Mapping[Var, Expr], slot: Expr) -> Load:
        coordinates = [al.substitute(dim.coordinate, points) for dim in self.box.dims]
        return al.load(self.buffer, self.layout.offset(coordinates, slot))

    def fetch(self, origins: Mapping[Var, Expr], is_early: bool = False) -> None:
        builder = self.builder
        size = al.points(self.rounds) * self.lanes
        self.in_flight = self.in_flight or builder.registers(f"{self.name}_fetched", self.buffer.dtype, size)
        source = al.load(self.box.buffer, al.substitute(self.source.offset, origins))
        with builder.loops(self.rounds[::-1]):
            load_piece(builder, al.load(self.in_flight, self.first_lane), source, self.lanes, is_early)

    def stash(self, slot: Expr) -> None:
        assert self.in_flight
        builder, start = self.builder, self.layout.offset(self.coordinates, slot)
        with builder.loops(self.rounds[::-1]), builder.when(self.has_piece):
            if self.lanes > 1 and not self.layout.transposed:
                builder.emit(Move(al.load(self.buffer, start), al.load(self.in_flight, self.first_lane), self.lanes))
                return
            lane = al.counter("lane@loop", self.lanes)
            target = al.load(self.buffer, al.linear([(start, 1), *zip([lane], self.layout.strides, strict=False)]))
            with builder.loops([lane]):
                builder.emit(Store(target, al.load(self.in_flight, al.add(self.first_lane, lane))))


def _deal(counts: Sequence[int], thread: Expr, threads: int) -> tuple[list[Var], list[Expr], Expr]:
    """Shares out a box of pieces: the loops, this thread's piece in them, and whether it has one.

    A thread with no piece gets coordinates past the end.
    """
    shape: list[int] = []
    for count in counts:
        shape.append(even_parts(count, threads // prod(shape)))
    trips = [ceil_div(count, across) for count, across in zip(counts, shape, strict=True)]
    dense_trips = ceil_div(prod(counts), threads)
    # Laying the threads over the box keeps addresses linear in the loops, which is worth some idle threads.
    if prod(trips) <= 1.4 * dense_trips and sum(trip > 1 for trip in trips) <= 3:
        rounds = [al.counter(f"i{at + 1}@loop", trip) for at, trip in enumerate(trips)]
        places = al.unflatten(thread, shape)
        pieces = [al.linear([(var, across), (at, 1)]) for var, across, at in zip(rounds, shape, places, strict=True)]
        active = al.compare("lt", thread, prod(shape))
    else:
        rounds, active = [al.counter("i1@loop", dense_trips)], al.TRUE
        flat = al.linear([(rounds[0], threads), (thread, 1)])
        pieces = [*al.unflatten(flat, counts[:-1]), al.quotient(flat, prod(counts[:-1]))]
    return rounds, pieces, al.both(active, *map(partial(al.compare, "lt"), pieces, counts))
