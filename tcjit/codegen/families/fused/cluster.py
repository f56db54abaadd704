"""A stage on a cluster: blocks that run at the same time, and can read each other's shared memory.

They share a row that is too long for the registers of one block, so that it is still read only once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

from tcjit.codegen.families.tiled.accumulators import Accumulator
from tcjit.codegen.families.tiled.block_reduce import ThreadGroup
from tcjit.codegen.families.tiled.lowering import TiledLowering, lower_all_in_block, lower_in_block
from tcjit.codegen.families.tiled.tiling import AxisTile, Tiling
from tcjit.codegen.families.tiled.windows import Steps
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Space, Var
from tcjit.codegen.ir.intervals import Window
from tcjit.codegen.ir.pairs import combine
from tcjit.codegen.ir.stage import Stage, Sweep, Write
from tcjit.codegen.ir.statements import Assign, Barrier, Comment, KernelBuilder, Move, Store
from tcjit.codegen.ir.summation import BLOCK_TERMS
from tcjit.codegen.schedule import Knob, Schedule

LARGEST_CLUSTER = 8  # larger ones are not portable
CLUSTER = Knob(("cluster",), tuple(range(1, LARGEST_CLUSTER + 1)))


@dataclass(frozen=True)
class Cluster:
    size: int
    rank: Expr  # of this block


def lower_all_in_cluster(builder: KernelBuilder, tiling: Tiling, thread: Expr, cluster: Cluster) -> None:
    """Blocks take different tiles, unless they all need the results. Then they take parts of its reductions."""
    is_kept = any(write.target.buffer.space is Space.SHARED for write in tiling.stage.root.writes)
    if is_kept or tiling.blocks.hi == 1:
        stores = al.compare("eq", cluster.rank, 0)
        lower_all_in_block(builder, tiling, thread, partial(_InCluster, cluster=cluster, stores=stores))
        return
    # Every block makes the same trips, so that its loads stand under no branch, and so merge with earlier ones.
    turn = builder.counter("turn", al.ceil_quotient(tiling.blocks, cluster.size))
    with builder.loop(turn, unrolled=False):
        own = al.add(al.op("mul", cluster.rank, al.length(turn)), turn)
        tile = builder.let("tile", al.minimum(own, al.sub(tiling.blocks, 1)))
        alone = partial(_InCluster, cluster=Cluster(1, al.ZERO), stores=al.compare("lt", own, tiling.blocks))
        lower_in_block(builder, tiling, tile, thread, alone)


def spread_over(size: int, stage: Stage, seed: Schedule) -> Schedule:
    """A seed for `size` times the threads of a block, with that factor taken from its slowest axes."""
    names = {axis: name for name, axis in stage.axes.items()}
    for axis in reversed(Tiling(stage, seed).thread_order):
        threads = seed.number("threads", names[axis])
        taken = min(threads, size)
        seed, size = seed | {("threads", names[axis]): threads // taken}, size // taken
    return seed


class _BranchlessTile(AxisTile):
    """Given a test for the last tile, NVVM makes two copies of each stage, and loads the row again where they meet."""

    def repeated(self, index: Expr) -> Expr:
        return al.sub(al.scale(index, self.span), self.origin(index))


class _InCluster(TiledLowering):
    """Every block ends up with the totals. It writes to global memory only if `stores` holds."""

    def __init__(self, builder: KernelBuilder, tiling: Tiling, thread: Expr, cluster: Cluster, stores: Expr) -> None:
        tiling = copy(tiling)
        tiling.tiles = {axis: _BranchlessTile(**vars(tile)) for axis, tile in tiling.tiles.items()}
        super().__init__(builder, tiling, thread)
        self.cluster, self.stores, self.parts = cluster, stores, cluster.size

    def _is_cut(self, sweep: Sweep) -> bool:
        is_outermost = sweep in self.tiling.stage.root.inner
        return self.parts > 1 and is_outermost and not sweep.is_ordered and self.tiling.steps(sweep).hi > 1

    def _is_one_step(self, sweep: Sweep) -> bool:
        """A loop or a branch around the loads would make a later stage load the row again."""
        is_short = self.tiling.points_per_thread(sweep.axes) <= 2 * BLOCK_TERMS
        return self._is_cut(sweep) and self.tiling.steps(sweep).hi <= self.parts and is_short

    def _window(self, sweep: Sweep) -> Window | None:
        return None if self._is_one_step(sweep) else super()._window(sweep)

    def _store(self, write: Write, indices: Mapping[Var, Expr]) -> None:
        stores = self.stores if write.target.buffer.space is Space.GLOBAL else al.TRUE
        super()._store(replace(write, condition=al.both(write.condition, stores)), indices)

    def _reduce(self, sweep: Sweep, outer: Sequence[Var], part: Expr | None = None) -> None:
        super()._reduce(sweep, outer, self.cluster.rank if self._is_cut(sweep) else None)

    @contextmanager
    def _each_step(
        self, sweep: Sweep, step: Var, first: Expr | Steps, trips: Expr, accumulators: Sequence[Accumulator], lanes: int
    ) -> Iterator[None]:
        if self._is_one_step(sweep) and isinstance(
            first, Expr
        ):  # spare blocks repeat the last step, and nobody reads their results
            self.builder.emit(Assign(step, al.minimum(first, al.sub(al.length(step), 1))))
            yield
        else:
            with super()._each_step(sweep, step, first, trips, accumulators, lanes):
                yield

    def _each_point_once(self, sweep: Sweep, indices: Mapping[Var, Expr], emit: Callable[[Expr], None]) -> None:
        if self._is_one_step(sweep):
            emit(al.both(*(self.axes[axis].is_new(indices[axis]) for axis in sweep.axes)))
        else:
            super()._each_point_once(sweep, indices, emit)

    def _combine(self, sweep: Sweep, group: ThreadGroup, accumulators: Sequence[Accumulator]) -> None:
        super()._combine(sweep, group, accumulators)
        if not self._is_cut(sweep):
            return
        builder, groups, leads = self.builder, group.threads // group.size, al.compare("eq", group.rank, 0)
        builder.emit(Comment(f"Combine the partial results of {self.parts} blocks, each in the same order."))
        places = []
        for accumulator in accumulators:
            registers, each = accumulator.registers, al.counter("i0@loop", accumulator.registers.size)
            shared = builder.shared("block_partials", registers.dtype, registers.size * groups)
            own, offered = al.load(registers, each), al.load(shared, al.flatten([group.number, each], [groups]))
            with builder.when(leads), builder.loops([each]):
                builder.emit(Store(offered, own))
            places.append((accumulator.reduction.reducer, each, own, offered))
        builder.emit(Barrier(self.parts))
        steps = self.tiling.steps(sweep)
        peer = builder.counter("peer", min(steps.hi, self.parts))
        with builder.when(leads):
            for reducer, each, own, offered in places:
                theirs = al.load(builder.registers("theirs", own.dtype, peer.extent), peer)
                with builder.loops([each]):
                    builder.emit(Store(own, al.const(reducer.identity(own.dtype), own.dtype)))
                    with builder.loops([peer]):  # all at once, since each takes long
                        builder.emit(Move(theirs, offered, 1, peer=al.add(peer)))
                    with builder.loops([peer]):
                        combined = combine(reducer, own, theirs)
                        builder.emit(Store(own, al.select(al.compare("lt", peer, steps), combined, own)))
        builder.emit(Barrier(self.parts))  # a block's shared memory goes when it ends
