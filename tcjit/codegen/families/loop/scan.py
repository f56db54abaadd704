"""A parallel scan. Each thread summarises a few steps, learns its first state from the others, and then takes them.

Where several blocks share a row's steps, a first kernel leaves the summary of each block's part in the workspace.
The order of everything is fixed, so results repeat.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.families.loop.composition import Composition, Summary
from tcjit.codegen.families.loop.lowering import LoopLowering
from tcjit.codegen.families.loop.nest import LoopNest, Steps, updates_in
from tcjit.codegen.families.loop.operands import operands_of
from tcjit.codegen.families.loop.placement import BlockShape
from tcjit.codegen.families.tiled.register_tiles import load_fragments
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr, Load, Space, Var
from tcjit.codegen.ir.footprint import split_offset
from tcjit.codegen.ir.stage import stored_type
from tcjit.codegen.ir.statements import Barrier, Comment, Declare, DeviceKernel, Prefetch, Store
from tcjit.support.integers import ceil_div

K = TypeVar("K")

_FACTORS_IN_RANGE = 8  # so many of 32 bits cannot overflow 64


class ScanLowering(LoopLowering):
    def __init__(self, nest: LoopNest, shape: BlockShape, device: DeviceModel, composition: Composition) -> None:
        super().__init__(nest, shape, device)
        self.composition = composition
        self.loop = next(each for each in nest.items if isinstance(each, Steps))
        self.states = {name: self.placement.element(each, each.operands) for name, each in composition.states.items()}
        tile, stop = shape.step_threads * shape.unroll, self.loop.repetition.stop
        share = al.scale(al.ceil_quotient(stop, tile * shape.split), tile)
        self.start = self.builder.let("first_step", al.op("mul", self.part, share))
        self.count = stop if shape.split == 1 else al.maximum(al.minimum(al.sub(stop, self.start), share), 0)
        self.count, self.typical = share if stop is al.scale(share, shape.split) else self.count, min(share.hi, stop.hi)

    def summarising_kernel(self) -> DeviceKernel:
        self.builder.emit(Comment("Summarise this block's part of the steps."))
        self.run(self.nest.items[: self.nest.items.index(self.loop)])
        part = self._new("part", self.composition.identity)
        for step, exists in self._tiles():
            _, total = self._in_warp(self._summary(step, exists))
            with self._in_first_warp(total) as (_, whole):
                self._set(part, self.composition.composed(self._values(part), whole))
            self._meet_warps()
        with self.builder.when(al.both(self.is_real, al.compare("eq", self.member, 0))):
            self._set(self._stored(self.part), self._values(part))
        return self.finish(f"{self.nest.name}.parts")

    def repeat(self, loop: Steps, start: Expr, stop: Expr, typical: int) -> None:
        builder, carried = self.builder, self._first_states()
        if self.shape.split > 1:
            builder.emit(Comment("Pass over the parts before this one."))
            with self.rolled("earlier", self.part, self.shape.split // 2) as earlier:
                stored = self._values(self._stored(earlier))
                loaded = dict(zip(stored, load_fragments(builder, list(stored.values()), []), strict=True))
                self._set(carried, self.composition.applied(loaded, carried))
        self._set(self.states, carried)
        if self.shape.step_threads == 1:
            super().repeat(loop, self.start, al.add(self.start, self.count), self.typical)
        else:
            self._take_tiles(carried)
        self._let_store(al.const(self.shape.split - 1))

    def _first_states(self) -> dict[str, Load]:
        """Registers for the states at the start of a tile. Only a row's first warp keeps them up to date."""
        started = {each.target.tensor for each in updates_in(self.nest.items[: self.nest.items.index(self.loop)])}
        first = {name: each if name in started else al.ZERO for name, each in self.states.items()}
        return self._new("carried", {name: al.cast(x, self.composition.rings[name].dtype) for name, x in first.items()})

    def _let_store(self, last_part: Expr) -> None:
        """The last thread of all is left with the final states."""
        is_last = al.compare("eq", self.member, self.shape.step_threads - 1), al.compare("eq", self.part, last_part)
        self.may_store = al.both(self.is_real, *is_last)

    def _take_tiles(self, carried: dict[str, Load]) -> None:
        for step, exists in self._tiles():
            self._enter(self._summary(step, exists), carried)
            with self.builder.when(exists):
                self.take_steps(self.loop, step)

    def _enter(self, own: Summary, carried: dict[str, Load], first: Callable[[Summary], None] | None = None) -> None:
        """Gives each thread the states before its steps. `first` gets the tile's summary, and may change `carried`."""
        builder, applied, (before, total) = self.builder, self.composition.applied, self._in_warp(own)
        if self._warps == 1:
            starts = self._new("start", carried)
        else:
            size = self._warps * self.shape.groups
            shared = {name: builder.shared("starts", each.dtype, size) for name, each in carried.items()}
            starts = self._of_warp(shared, self.member)
        with self._in_first_warp(total) as (ahead, whole):
            if first:
                first(whole)
            with builder.when(al.compare("lt", self.member, self._warps) if self._warps > 1 else al.TRUE):
                self._set(starts, applied(ahead, carried) if self._warps > 1 else carried)
            self._set(carried, applied(whole, carried))
        self._meet_warps()
        starts = self._of_warp(shared, al.quotient(self.member, WARP)) if self._warps > 1 else starts
        self._set(self.states, applied(before, starts))

    def _tiles(self) -> Iterator[tuple[Var, Expr]]:
        """Loops over whole tiles, and over the rest with one step to a thread. It gives whether a thread's exist."""
        threads, unroll = self.shape.step_threads, self.shape.unroll
        whole, rest = al.quotient(self.count, threads * unroll), al.modulo(self.count, threads * unroll)
        if whole.hi:
            with self.rolled("tile", whole, self.typical // (threads * unroll)) as tile:
                first = al.linear([(self.start, 1), (tile, threads * unroll), (self.member, unroll)])
                with self.fetched(self.loop, first, unroll) as step:
                    self._prefetch(al.add(first, threads * unroll))
                    yield step, al.TRUE
        if rest.hi:
            typical = ceil_div(self.typical % (threads * unroll), threads)
            with self.rolled("tile", al.ceil_quotient(rest, threads), typical) as tile:
                at = al.linear([(whole, threads * unroll), (tile, threads), (self.member, 1)])
                last = al.sub(self.loop.repetition.stop, 1)
                with self.fetched(self.loop, al.minimum(al.add(self.start, at), last), 1) as step:
                    yield step, al.compare("lt", at, self.count)

    def _prefetch(self, first: Expr) -> None:
        """A block does not load while it scans, so the cache fetches its next tile meanwhile."""
        repetition, updates = self.loop.repetition, [self.placed[each] for each in updates_in(self.loop.body)]
        for load in (each.load for each in operands_of(updates, self._changing(self.loop))):
            if abs(split_offset(load.offset).get(repetition.step, 0)) == 1 and not any(
                isinstance(x, Load) for x in al.nodes_of(load.offset)
            ):
                at = al.substitute(load.offset, {repetition.step: al.minimum(first, al.sub(repetition.stop, 1))})
                self.builder.emit(*[Prefetch(al.load(load.buffer, at))] * (self.shape.step_threads > 1))

    def _summary(self, step: Var, exists: Expr) -> Summary:
        builder, composition = self.builder, self.composition
        own = self._new("own", composition.identity)
        is_short = step.extent <= _FACTORS_IN_RANGE and all(x.dtype.bits <= 32 for x in composition.states.values())
        with builder.when(exists), builder.loops([step]):
            for update in composition.preparing:
                self.update(update, self.placed[update])
            values = load_fragments(builder, self.now(self.placement.with_loads(list(composition.step.values()))), [])
            new = dict(zip(composition.step, values, strict=True))
            self._set(own, composition.composed(self._values(own), new, is_short))
        return self._values(own)

    def _in_warp(self, own: Summary, lanes: int = WARP) -> tuple[Summary, Summary]:
        """The summaries of the steps before this thread's in its warp, and of all the warp's."""
        builder, composed, threads = self.builder, self.composition.composed, min(self.shape.step_threads, lanes)
        before, total = self._new("before", self.composition.identity), self._new("total", own)
        level = al.counter("level@loop", max(threads.bit_length() - 1, 1))
        if threads > 1:
            with builder.loops([level]):
                distance = al.op("shift_left", al.const(1), al.add(level))
                shuffled = self._new("other", {key: al.op("shuffle_xor", x, distance) for key, x in total.items()})
                other, mine = self._values(shuffled), self._values(total)
                is_later = al.compare("ne", al.op("bit_and", self.member, distance), 0)
                with builder.when(is_later):
                    self._set(before, composed(other, self._values(before)))
                first, second = (
                    {key: al.select(is_later, a[key], b[key]) for key in own} for a, b in ((other, mine), (mine, other))
                )
                self._set(total, composed(first, second))
        return self._values(before), self._values(total)

    @property
    def _warps(self) -> int:
        return max(self.shape.step_threads // WARP, 1)

    @property
    def _is_first_warp(self) -> Expr:
        """Spelled so that the assembler knows that no warp parts ways, and the cost model that most skip it."""
        warp = al.quotient(self.member, WARP)
        return al.expected(al.compare("eq", al.op("warp_uniform", warp), 0), False) if warp.hi else al.TRUE

    def _of_warp(self, shared: Mapping[K, Buffer], warp: Expr) -> dict[K, Load]:
        at = al.linear([(self.group, self._warps), (al.minimum(warp, self._warps - 1), 1)])
        return {key: al.load(each, at) for key, each in shared.items()}

    def _meet_warps(self) -> None:
        self.builder.emit(*[Barrier()] * (self._warps > 1))

    @contextmanager
    def _in_first_warp(self, total: Summary) -> Iterator[tuple[Summary, Summary]]:
        """Each of its lanes stands for a warp of the row, and gets the summaries of the warps before, and of all."""
        builder, identity = self.builder, self.composition.identity
        if self._warps == 1:
            yield identity, total
            return
        size = self._warps * self.shape.groups
        shared = {key: builder.shared("summaries", stored_type(each.dtype), size) for key, each in total.items()}
        with builder.when(al.compare("eq", al.modulo(self.member, WARP), 0)):
            self._set(self._of_warp(shared, al.quotient(self.member, WARP)), total)
        builder.emit(Barrier())
        with builder.when(self._is_first_warp):
            yield self._in_warp(self._values(self._of_warp(shared, al.modulo(self.member, self._warps))), self._warps)

    def _stored(self, part: Expr) -> dict[tuple[str, str], Load]:
        rows, at = al.points(self.nest.rows), self.row
        names = (f"{self.nest.name}.summary{number}" for number in range(len(self.composition.step)))
        buffers = (
            Buffer(name, stored_type(x.dtype), Space.GLOBAL, rows * self.shape.split)
            for name, x in zip(names, self.composition.step.values(), strict=True)
        )
        return {
            key: al.load(each, al.linear([(part, rows), (at, 1)]))
            for key, each in zip(self.composition.step, buffers, strict=True)
        }

    def _new(self, name: str, values: Mapping[K, Expr]) -> dict[K, Load]:
        """Registers that are not counted, since few of them are live at once."""
        buffers = (Buffer(self.builder.unique(name), stored_type(x.dtype), Space.REGISTERS, 1) for x in values.values())
        places = {key: al.load(buffer, 0) for key, buffer in zip(values, buffers, strict=True)}
        self.builder.emit(*(Declare(each.buffer) for each in places.values()))
        self.builder.emit(*(Store(place, al.cast(values[key], place.dtype)) for key, place in places.items()))
        return places

    def _set(self, places: Mapping[K, Load], values: Mapping[K, Expr]) -> None:
        """All at once, since a value may read any of the places."""
        if not set(places.values()).isdisjoint(al.nodes_of(*values.values())) and len(places) > 1:
            values = self._new("next", values)
        self.builder.emit(*(Store(place, al.cast(values[key], place.dtype)) for key, place in places.items()))

    def _values(self, places: Mapping[tuple[str, str], Load]) -> Summary:
        return {key: al.cast(each, self.composition.step[key].dtype) for key, each in places.items()}
