"""Copying the box that a block reads of one operand into shared memory."""

from collections.abc import Mapping, Sequence
from math import gcd, prod

from tcjit.codegen import algebra as al
from tcjit.codegen.expr import Buffer, Expr, Load, Var
from tcjit.codegen.footprint import Footprint
from tcjit.codegen.loops import Builder, Move, Store
from tcjit.codegen.stage import label
from tcjit.codegen.tiled.tiling import ceil_div

_BANK_BYTES = 4


class SharedTile:
    """The copy has two halves, `fetch` into registers and `stash` from them, so that work can go in between.

    `box` is in terms of variables for the tile's origin, which `fetch` is given the values of.
    """

    def __init__(
        self, builder: Builder, box: Footprint, contiguous: Var, read_lanes: int, thread: Expr, threads: int, slots: int
    ) -> None:
        self.builder, self.box = builder, box
        self.lanes = gcd(box.aligned_lanes, box.run)
        order = sorted(range(len(box.dims)), key=lambda at: contiguous not in box.dims[at].variables)
        self.transposed = bool(order) and order[0] != 0
        self.strides = [0] * len(order)
        self.slot_size = 1
        for at in order:
            self.strides[at] = self.slot_size
            self.slot_size *= box.dims[at].size
            if at == order[0] and len(order) > 1:
                self.slot_size = self._padded(self.slot_size, read_lanes)
        self.slot_size = ceil_div(self.slot_size, 16) * 16
        name = label(box.buffer.name)
        self.buffer = builder.shared(f"{name}_tile", box.buffer.dtype, self.slot_size * slots)

        counts = [size // self.lanes if at == 0 else size for at, size in enumerate(box.sizes)]
        self.rounds, pieces, self.has_piece = _deal(counts, thread, threads)
        self.coordinates = [al.scale(piece, self.lanes if at == 0 else 1) for at, piece in enumerate(pieces)]
        self.first_lane = al.scale(al.flatten(self.rounds, [var.extent for var in self.rounds]), self.lanes)
        self.in_flight: Buffer | None = None

    def _padded(self, row: int, read_lanes: int) -> int:
        """An odd number of accesses to a row sends the rows of a column to different banks."""
        dtype = self.box.buffer.dtype
        unit = max(gcd(read_lanes, 16 // dtype.itemsize), 1 if self.transposed else self.lanes)
        unit = max(unit, _BANK_BYTES // dtype.itemsize)
        return (ceil_div(row, unit) | 1) * unit

    def _element(self, coordinates: Sequence[Expr], slot: Expr) -> Load:
        return al.load(self.buffer, al.linear([(slot, self.slot_size), *zip(coordinates, self.strides, strict=True)]))

    def read(self, slot: Expr) -> Load:
        return self._element([dim.coordinate for dim in self.box.dims], slot)

    def fetch(self, origins: Mapping[Var, Expr]) -> None:
        name, size = label(self.box.buffer.name), al.points(self.rounds) * self.lanes
        self.in_flight = self.builder.registers(f"{name}_fetched", self.buffer.dtype, size)
        source = al.load(self.box.buffer, al.substitute(self.box.at(self.coordinates).offset, origins))
        with self.builder.loops(self.rounds[::-1]):
            self.builder.emit(Move(al.load(self.in_flight, self.first_lane), source, self.lanes))

    def stash(self, slot: Expr) -> None:
        assert self.in_flight
        builder, target, first = self.builder, self._element(self.coordinates, slot), self.first_lane
        with builder.loops(self.rounds[::-1]), builder.when(self.has_piece):
            if self.lanes > 1 and not self.transposed:
                builder.emit(Move(target, al.load(self.in_flight, first), self.lanes))
                return
            lane = al.counter("lane@loop", self.lanes)
            offset = al.linear([(target.offset, 1), *zip([lane], self.strides, strict=False)])
            with builder.loops([lane]):
                builder.emit(Store(al.load(self.buffer, offset), al.load(self.in_flight, al.add(first, lane))))


def _deal(counts: Sequence[int], thread: Expr, threads: int) -> tuple[list[Var], list[Expr], Expr]:
    """Shares out a box of pieces: the loops, this thread's piece in them, and whether it has one.

    A thread with no piece still gets valid coordinates, so that loads need no mask.
    """
    shape: list[int] = []
    for count in counts:
        shape.append(ceil_div(count, ceil_div(count, threads // prod(shape))))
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
    pairs = list(zip(pieces, counts, strict=True))
    has_piece = al.both(active, *(al.compare("lt", piece, count) for piece, count in pairs))
    return rounds, [al.minimum(piece, count - 1) for piece, count in pairs], has_piece
