"""One block of a loop's kernel, as loop IR. A group of threads takes a row through all the steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.families.loop import operands
from tcjit.codegen.families.loop.nest import Item, LoopNest, Steps, Update, updates_in
from tcjit.codegen.families.loop.placement import BlockShape, Nesting, PlacedSweep, PlacedUpdate, Placement
from tcjit.codegen.families.loop.staging import direction
from tcjit.codegen.families.tiled import register_tiles
from tcjit.codegen.families.tiled.slow_values import held, may_stay_unmerged, with_slow_values_named
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Const, Expr, Load, Space, Var
from tcjit.codegen.ir.footprint import split_offset
from tcjit.codegen.ir.pairs import combine
from tcjit.codegen.ir.stage import NO_FAULT, Write, label
from tcjit.codegen.ir.statements import Barrier, Comment, DeviceKernel, KernelBuilder, Store
from tcjit.lang.program import Reducer

_L1_BYTES = 64 << 10  # that an operand can count on from step to step


class LoopLowering:
    def __init__(self, nest: LoopNest, shape: BlockShape, device: DeviceModel) -> None:
        self.nest, self.shape, self.device = nest, shape, device
        self.builder = builder = KernelBuilder(simd=not device.is_gpu)
        lengths = [al.length(row) for row in reversed(nest.rows)]
        tiles = [al.ceil_quotient(each, shape.width) for each in lengths[:1]] + lengths[1:]
        count = al.product(tiles)
        blocks = al.ceil_quotient(count, shape.groups)
        self.block = al.counter("block@launch", al.scale(blocks, shape.split))
        self.thread = al.counter("thread@launch", shape.groups * shape.group_threads)
        block, part = al.unflatten(al.add(self.block), [blocks, shape.split])
        self.part = builder.let("part", part)
        self.group = builder.let("group", al.quotient(self.thread, shape.group_threads))
        self.member = builder.let("member", al.modulo(self.thread, shape.group_threads))
        # Groups past the last row repeat it, so that they can still meet the others, and store nothing.
        number = al.linear([(block, shape.groups), (self.group, 1)])
        self.row = builder.let("row", al.minimum(number, al.sub(count, 1)))
        self.is_real = al.compare("lt", number, count)
        self.lane, rows = al.counter("row_lane@loop", shape.width), {}
        for row, at in zip(reversed(nest.rows), al.unflatten(self.row, tiles), strict=True):
            if row is nest.rows[-1]:
                at = al.minimum(al.scale(at, shape.width), al.sub(al.length(row), shape.width))
            rows[row] = al.add(builder.let(label(row.name), at), self.lane if row is nest.rows[-1] else 0)
        member = self.member if shape.row_threads > 1 else al.ZERO
        self.placement = Placement(nest, shape, builder, self.group, member, rows, self.lane)
        self.placed = {update: self.placement.placed(update) for update in nest.updates}
        self.known: dict[Expr, Expr] = {}  # steps, results of reductions, and operands that have been loaded
        self.diverted: dict[Update, Load] = {}  # results that go to shared memory first
        self.may_store = self.is_real
        self._read, self._written = set[str](), set[str]()  # of what threads exchange, since the last barrier

    def kernel(self) -> DeviceKernel:
        if self.device.is_gpu:
            self._hold_fixed_operands()
        self.run(self.nest.items)
        return self.finish(self.nest.name)

    def finish(self, name: str) -> DeviceKernel:
        kernel = self.builder.finish(name, self.nest.comments, self.block, self.thread, 0)
        data_bytes = sum(each.nbytes for each in kernel.parameters if isinstance(each, Buffer))
        kernel.traffic.nbytes += data_bytes // self.block.extent
        return kernel

    def _changing(self, loop: Steps | None = None) -> set[Buffer]:
        """The global buffers that cannot be read ahead in a loop, or before all loops."""
        homes = {name: each.layout.buffer for name, each in self.nest.written.items() if each.layout}
        return {buffer for name, buffer in homes.items() if not (loop and self.nest.is_streamed(name, loop))}

    def _hold_fixed_operands(self) -> None:
        repeated = [
            self.placed[x] for each in self.nest.items if isinstance(each, Steps) for x in updates_in(each.body)
        ]
        fixed = (
            x
            for x in operands.operands_of(repeated, self._changing())
            if self.nest.steps.isdisjoint(al.nodes_of(x.load))
        )
        spare, member, rows = self.shape.held, self.placement.member, al.variables(self.placement.rows.values())
        for each in fixed:
            nbytes = operands.shared_size(each, member) * each.load.dtype.itemsize
            is_common = rows.isdisjoint(al.nodes_of(each.load)) and self.shape.held and each.counters
            if each.is_unrolled and (each.registers <= spare or not each.counters):
                self.known[each.load] = operands.fetch(self.builder, each, self.known)
                spare -= each.registers * bool(each.counters)
            elif is_common and self.builder.shared_bytes + nbytes + 1024 <= self.device.shared_bytes:
                self.known[each.load] = operands.copy_to_shared(self.builder, each, member, self.thread)
            elif nbytes > _L1_BYTES:
                self.builder.traffic.nbytes += nbytes * max(step.extent for step in self.nest.steps)
        for update in repeated:
            self._hold_slow_values(update)

    def _hold_slow_values(self, update: PlacedUpdate) -> None:
        """Computes the sines and the like of held operands, which every step would repeat."""
        loops, results = update.loops, {each.result for sweep in update.sweeps for each in sweep.reductions}
        changing = self.nest.steps | results | set(loops.outer).difference(loops.unrolled)
        for node in filter(may_stay_unmerged, al.nodes_of(update.write.value)):
            parts = al.nodes_of(node)
            is_fixed = changing.isdisjoint(parts) and all(x in self.known for x in parts if isinstance(x, Load))
            if is_fixed and node not in self.known:
                own = [each for each in loops.unrolled if each in parts]
                self.known[node] = held(self.builder, node.name, self.now([node])[0], own)

    def run(self, items: Sequence[Item]) -> None:
        for item in items:
            if isinstance(item, Update):
                self.update(item, self.placed[item])
                continue
            self._meet()
            start, stop = self.now([item.repetition.start, item.repetition.stop])
            self.repeat(item, start, stop, item.repetition.trips)

    def now(self, values: Sequence[Expr]) -> list[Expr]:
        return al.rewrite(values, self.known.get)

    def repeat(self, loop: Steps, start: Expr, stop: Expr, typical: int) -> None:
        """Several steps at a time, and then the rest one by one."""
        unroll, count = self.shape.unroll if loop.is_innermost else 1, al.maximum(al.sub(stop, start), 0)
        whole, rest = al.quotient(count, unroll), al.modulo(count, unroll)
        for first, trips, length in (start, whole, unroll), (al.add(start, al.scale(whole, unroll)), rest, 1):
            if trips.hi:
                with (
                    self.rolled("steps", trips, typical // unroll if trips is whole else typical % unroll) as done,
                    self.fetched(loop, al.add(first, al.scale(done, length)), length) as step,
                ):
                    self.take_steps(loop, step)

    @contextmanager
    def rolled(self, name: str, trips: Expr, typical: int) -> Iterator[Expr]:
        builder, trip = self.builder, self.builder.counter(name, trips.hi)
        is_fixed = isinstance(trips, Const)
        loop = builder.loop(trip, False) if is_fixed else builder.ragged_loop(trip, al.ZERO, trips, typical)
        with builder.scope(), loop:
            yield al.add(trip)

    def ahead(self, loop: Steps, count: int) -> Var:
        step = loop.repetition.step
        return al.counter(f"{label(step.name)}_ahead@{step.name}", count)

    def streamed(self, loop: Steps) -> list[operands.Operand]:
        found = operands.operands_of([self.placed[x] for x in updates_in(loop.body)], self._changing(loop))
        return [each for each in found if operands.is_streamable(each, loop.repetition.step)]

    @contextmanager
    def fetched(self, loop: Steps, first: Expr, count: int) -> Iterator[Var]:
        """Loads what so many steps read, and gives a counter for them."""
        before, step = dict(self.known), self.ahead(loop, count)
        self.known[loop.repetition.step] = al.add(self.builder.let(label(loop.repetition.step.name), first), step)
        for each in self.streamed(loop) if self.device.is_gpu and loop.is_innermost else ():
            self.known[each.load] = operands.fetch(self.builder, each, self.known, step)
        yield step
        self.known = before

    def take_steps(self, loop: Steps, step: Var) -> None:
        """Results that lie along the steps wait in registers, and are stored in wide accesses."""
        builder, placed = self.builder, self.placed
        waiting = self.results_along(loop) if step.extent > 1 else {}
        for update, each in waiting.items():
            counters = [step, *each.loops.unrolled]
            kept = builder.registers(f"{update.target.tensor}_steps", each.write.target.dtype, al.points(counters))
            target = al.load(kept, al.point_number(counters))
            self.placed = self.placed | {update: replace(each, write=replace(each.write, target=target))}
        with builder.loops([step]):
            self.run(loop.body)
            self._meet()
        for update, each in waiting.items():
            home = self.diverted.get(update, each.write.target)
            [offset], kept_value = self.now([home.offset]), self.placed[update].write.target
            rising = {step: al.sub(step.hi, step)} if split_offset(offset)[step] < 0 else {}
            target, value = al.load(home.buffer, al.substitute(offset, rising)), al.substitute(kept_value, rising)
            with builder.when(al.both(self.may_store, each.is_owner)):
                register_tiles.store(builder, Write(target, value), [*each.loops.unrolled, step])
        self.placed = placed

    def results_along(self, loop: Steps) -> dict[Update, PlacedUpdate]:
        return {x: self.placed[x] for x in loop.body if isinstance(x, Update) and self._lies_along(x, loop)}

    def _lies_along(self, update: Update, loop: Steps) -> bool:
        each, step, name = self.placed[update], loop.repetition.step, update.target.tensor
        target, loops = each.write.target, each.loops
        is_plain = each.write.condition is loops.is_valid is al.TRUE and (loops.is_unrolled or not loops.outer)
        is_next = direction(target, step) != 0
        is_free = name not in self.placement.exchanged and not update.reducer and self.nest.is_streamed(name, loop)
        return (
            target.buffer.space is Space.GLOBAL and is_plain and is_next and is_free and al.points(loops.unrolled) <= 4
        )

    def _meet(self) -> None:
        if self._read or self._written:
            self.builder.emit(Barrier())
        self._read, self._written = set(), set()

    def update(self, update: Update, placed: PlacedUpdate) -> None:
        builder, loops, exchanged = self.builder, placed.loops, self.placement.exchanged
        reads, writes = {each.tensor for each in update.reads} & exchanged, {update.target.tensor} & exchanged
        if (reads | writes) & self._written or writes & self._read:
            self._meet()
        self._read, self._written = self._read | reads, self._written | writes
        builder.emit(*map(Comment, update.comments[-1:]))
        with builder.scope(), self._each_point(loops):
            self._reduce(placed.sweeps, loops.moving)
            write, space = placed.write, placed.write.target.buffer.space
            with builder.when(placed.is_owner):
                parts = self.now([write.value, write.target.offset, write.condition, placed.fault])
                value, offset, condition, fault = register_tiles.load_fragments(builder, parts, loops.moving)
                [value] = with_slow_values_named(builder, [value], loops.moving)
                self._note_fault(fault, loops.moving)
                with builder.when(self.may_store if space is Space.GLOBAL else al.TRUE):
                    write = Write(al.load(write.target.buffer, offset), value, condition)
                    register_tiles.store(builder, write, loops.moving, may_widen=space is not Space.REGISTERS)

    @contextmanager
    def _each_point(self, loops: Nesting) -> Iterator[None]:
        """Where the outer loops are too long to unroll, the pieces of a run still are."""
        pieces = [each for each in loops.outer[-1:] if loops.moving and label(each.name).endswith("_piece")]
        with (
            self.builder.loops([x for x in loops.outer if x not in pieces], loops.is_unrolled),
            self.builder.loops(pieces),
            self.builder.when(loops.is_valid),
        ):
            yield

    def _note_fault(self, fault: Expr, moving: Sequence[Var]) -> None:
        if fault is not NO_FAULT:
            with self.builder.loops(each for each in moving if each in al.nodes_of(fault)):
                self.builder.note_fault(al.select(self.is_real, fault, NO_FAULT))

    def _reduce(self, sweeps: Sequence[PlacedSweep], moving: Sequence[Var]) -> None:
        builder, totals = self.builder, dict[Expr, Load]()
        for sweep in sweeps:
            for each in (x for x in sweep.reductions if x.result not in totals):
                registers = builder.registers(label(each.result.name), each.result.dtype, al.points(moving))
                totals[each.result] = al.load(registers, al.point_number(moving[::-1]))
                identity = al.const(each.reducer.identity(registers.dtype), registers.dtype)
                with builder.loops(moving):
                    builder.emit(Store(totals[each.result], identity))
            with builder.scope(), self._each_point(sweep.loops):
                self._reduce(sweep.inner, moving)
                values = self.now([*(each.term for each in sweep.reductions), sweep.fault])
                own = (*sweep.loops.moving, *moving)
                *terms, fault = register_tiles.load_fragments(builder, values, own)
                terms = with_slow_values_named(builder, terms, own)
                for each, term in zip(sweep.reductions, terms, strict=True):
                    with builder.loops(own):
                        builder.emit(Store(totals[each.result], combine(each.reducer, totals[each.result], term)))
                self._note_fault(fault, own)
            for each in sweep.reductions if sweep.is_spread else ():
                self._share(each.reducer, totals[each.result].buffer)
        self.known |= totals

    def _share(self, reducer: Reducer, partials: Buffer) -> None:
        """Gives all the threads of a row the total of their partial results, with the same bits."""
        builder, threads = self.builder, self.shape.row_threads
        each = al.counter("i0@loop", partials.size)
        level = al.counter("level@loop", min(threads, WARP).bit_length() - 1)
        own, warp = al.load(partials, each), al.counter("warp@loop", max(threads // WARP, 1))
        if threads > 1:
            with builder.loops([level, each]):
                distance = al.op("shift_left", al.const(1), al.add(level))
                builder.emit(Store(own, combine(reducer, own, al.op("shuffle_xor", own, distance))))
        if threads <= WARP:
            return
        scratch = builder.shared("partials", partials.dtype, partials.size * warp.extent * self.shape.groups)
        theirs = al.load(scratch, al.flatten([warp, each, self.group], [warp.extent, each.extent]))
        ours = al.load(scratch, al.substitute(theirs.offset, {warp: al.quotient(self.member, WARP)}))
        with builder.when(al.compare("eq", al.modulo(self.member, WARP), 0)), builder.loops([each]):
            builder.emit(Store(ours, own))
        builder.emit(Barrier())
        with builder.loops([each, warp]):
            builder.emit(Store(own, al.select(al.compare("eq", warp, 0), theirs, combine(reducer, own, theirs))))
        builder.emit(Barrier())
