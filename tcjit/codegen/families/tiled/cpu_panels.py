"""Cache blocking on the CPU: a block packs an operand's panel once, and reuses it for many tiles.

The panel holds what one tile reads of the operand over a whole reduction, in the order in which it reads it. So the
inner loop streams through one stretch of memory with whole vectors, whatever the operand's own layout.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from tcjit.codegen.families.tiled.tiling import AxisTile
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr, Load, Space, Var
from tcjit.codegen.ir.footprint import split_offset
from tcjit.codegen.ir.stage import label
from tcjit.codegen.ir.statements import KernelBuilder, Store

_ROWS_AT_ONCE = 8  # of a transposing copy, since more of them may not fit one set of the cache


@dataclass(frozen=True)
class Panel:
    source: Load
    buffer: Buffer
    tiles: Mapping[Var, AxisTile]  # along the axes that the operand uses. The vector axis is first.

    @staticmethod
    def declare(builder: KernelBuilder, source: Load, tiles: Mapping[Var, AxisTile], steps: int) -> "Panel":
        name, size = (
            builder.unique(f"{label(source.buffer.name)}_panel"),
            steps * prod(tile.span for tile in tiles.values()),
        )
        return Panel(source, builder.declare_shared(Buffer(name, source.dtype, Space.SHARED, size)), tiles)

    def at(self, step: Expr, inside: Mapping[Var, Expr]) -> Load:
        """`inside` is the distance from the tile's origin along each axis."""
        spans = [tile.span for tile in self.tiles.values()]
        return al.load(self.buffer, al.flatten([*(inside[axis] for axis in self.tiles), step], spans))

    @property
    def pieces(self) -> int:
        """The parts of the vector axis that are copied one after the other."""
        lanes, tile = next(iter(self.tiles.items()))
        is_transposed = split_offset(self.source.offset).get(lanes) != 1
        return tile.span // _ROWS_AT_ONCE if is_transposed and tile.span % _ROWS_AT_ONCE == 0 else 1

    def fill(self, builder: KernelBuilder, step: Expr, piece: Var, origins: Mapping[Var, Expr]) -> None:
        """Copies one piece of one step."""
        lanes, *others = self.tiles
        lane = builder.counter("lane", self.tiles[lanes].span // piece.extent)
        counters = {axis: builder.counter(f"{label(axis.name)}_inside", self.tiles[axis].span) for axis in others}
        inside = {axis: al.add(counter) for axis, counter in counters.items()}
        inside[lanes] = al.linear([(piece, lane.extent), (lane, 1)])
        # A dynamic axis may be shorter than its tile.
        point = {
            axis: al.add(origins[axis], al.minimum(at, al.sub(self.tiles[axis].reach, 1)))
            for axis, at in inside.items()
        }
        with builder.loops(reversed(counters.values()), unrolled=False), builder.loop(lane, unrolled=True):
            builder.emit(Store(self.at(step, inside), al.substitute(self.source, point)))
