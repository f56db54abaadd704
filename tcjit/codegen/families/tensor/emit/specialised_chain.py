"""Lowering a chain with specialised warps, as in FlashAttention-3."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tcjit.codegen.families.tensor.emit.chain import ChainLowering
from tcjit.codegen.families.tensor.emit.copies import Copy
from tcjit.codegen.families.tensor.emit.roles import Baton, Ring, specialise
from tcjit.codegen.families.tensor.emit.split import round_in_pairs
from tcjit.codegen.families.tensor.emit.swizzle import SwizzledTile
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Expr, Var
from tcjit.codegen.ir.statements import Comment, If, Instruction, Store
from tcjit.lang.dtypes import DType
from tcjit.support.integers import ceil_div


@dataclass(frozen=True)
class _Earlier:
    """What a block has been through before the rows at hand."""

    bands: Expr = al.ZERO
    turns: Expr = al.ZERO


class SpecialisedChain(ChainLowering):
    """Tiles are in up to three rings, by how long they are needed: for all turns, for one step, or for one turn."""

    def _run(self) -> None:
        tiles = self.held
        staying, stepping = (tiles.lefts, tiles.rights) if self.depths == 1 else ((), (*tiles.lefts, *tiles.rights))
        self.band_ring = self._ring("left", 1, staying)
        self.step_ring = self._ring("first", self.shape.stages, stepping)
        self.turn_ring = self._ring("second", tiles.second_slots, tiles.seconds)
        rings = list(filter(None, (self.band_ring, self.step_ring, self.turn_ring)))
        specialise(self.builder, self.shape, self.thread, rings, self._produce, self._consume)

    def _ring(self, name: str, slots: int, tiles: Sequence[SwizzledTile]) -> Ring | None:
        return Ring(self.builder, self.shape, name, slots, [each.operand for each in tiles]) if tiles else None

    @contextmanager
    def _each_band(self) -> Iterator[_Earlier]:
        """Of rows. Under a mask, a persistent block pairs one that sees much with one that sees little."""
        builder, blocks = self.builder, self.block.extent
        if not self.is_persistent:
            self._locate(*self._place(al.add(self.block)))
            yield _Earlier()
            return
        lot, member = builder.counter("lot", ceil_div(self.jobs.hi, blocks)), builder.counter("member", self.folds)
        counts = builder.registers("earlier", INDEX, 2)
        places, most = (al.load(counts, 0), al.load(counts, 1)), lot.extent * self.folds
        builder.emit(*(Store(each, al.ZERO) for each in places))
        job, grid = al.linear([(lot, blocks), (self.block, 1)]), (self.pairs, self.chain.batch.length, self.part.extent)
        with builder.loops([lot, member], unrolled=False):
            pair, batch, part = al.unflatten(builder.let("job", al.minimum(job, al.sub(self.jobs, 1))), grid)
            mirror, is_first = al.maximum(al.sub(self.down, al.add(pair, 1)), 0), al.compare("eq", member, 0)
            with builder.when(
                al.both(al.compare("lt", job, self.jobs), al.op("or", is_first, al.compare("ne", pair, mirror)))
            ):
                self._locate(batch, al.select(is_first, pair, mirror), part)
                bands = builder.let("earlier_bands", al.clamp(places[0], 0, most))
                turns = builder.let("earlier_turns", al.clamp(places[1], 0, most * self.turns.hi))
                yield _Earlier(bands, turns)
                builder.emit(Store(places[0], al.add(bands, 1)), Store(places[1], al.add(turns, self.own_turns)))

    def _produce(self, thread: Var) -> None:
        builder, tiles, chunk = self.builder, self.held, self.builder.counter("chunk", self.depths)
        with self._each_band() as earlier:
            if self.band_ring:
                self.band_ring.fill(earlier.bands, lambda slot: self._left_copies(slot, al.ZERO), thread)
            with self._each_turn() as turn:
                number, column = al.add(earlier.turns, turn), builder.let("first_column", self._first_column(turn))
                depth = al.scale(chunk, self.shape.depth)

                def firsts(slot: Expr) -> list[Copy]:
                    lefts = [] if self.band_ring else self._left_copies(slot, depth)
                    return lefts + [Copy(each, slot, self.batch, column, depth) for each in tiles.rights]

                def seconds(slot: Expr) -> list[Copy]:
                    return [Copy(each, slot, self.batch, al.ZERO, column) for each in tiles.seconds]

                if self.step_ring:
                    with builder.loop(chunk, unrolled=False):
                        self.step_ring.fill(al.linear([(number, self.depths), (chunk, 1)]), firsts, thread)
                if self.turn_ring:
                    self.turn_ring.fill(number, seconds, thread)

    def _left_copies(self, slot: Expr, depth: Expr) -> list[Copy]:
        return [Copy(each, slot, self.batch, self.first_row, depth) for each in self.held.lefts]

    def _consume(self, thread: Var) -> None:
        self._declare_warps(thread)
        self.baton = Baton(self.builder, self.shape, self.warps.group)
        self.baton.hand_out()
        with self._each_band() as self.earlier:
            self._declare_state()
            if self.band_ring:
                self.band_ring.acquire(self.earlier.bands)
                with self.builder.when(al.compare("eq", self.own_turns, 0)):
                    self.band_ring.vacate(self.earlier.bands)
            (self._overlapped_turns if self.shape.overlaps else self._plain_turns)()
            self._finish()
        self.baton.put_away()

    def _plain_turns(self) -> None:
        """The baton is held from one turn's second products to the next one's first."""
        self.baton.take()
        with self._each_turn() as turn:
            self._turn(turn)
            if self.turn_ring:
                self.turn_ring.vacate(al.add(self.earlier.turns, turn))
        self.baton.pass_on()

    def _overlapped_turns(self) -> None:
        """One turn's second products run during the next one's softmax."""
        builder, chain, scores, sums = self.builder, self.chain, self.state.scores, list(self.state.sums.values())
        size, is_safe = scores[chain.products[0].result].buffer.size // 2, self._is_safe
        words = {each.result: [builder.registers("weighted_pairs", DType.UINT32, size)] for each in chain.seconds}

        def start_seconds(turn: Expr) -> None:
            """Of the turn before."""
            assert self.turn_ring
            exists, number = al.compare("gt", turn, 0), al.add(self.earlier.turns, al.maximum(al.sub(turn, 1), 0))
            with builder.capture() as products:
                self.wide.multiply(self._second_work(self.state.sums, words, self.turn_ring.slot(number)))
            builder.emit(If(al.both(exists, is_safe), tuple(products), (Instruction("commit_products"),)))

        def finish_seconds(turn: Expr) -> None:
            assert self.turn_ring
            self.wide.wait(sums)
            with builder.when(al.compare("gt", turn, 0)):
                self.turn_ring.vacate(al.add(self.earlier.turns, al.maximum(al.sub(turn, 1), 0)))

        with self._each_turn() as turn:
            window, slots = self._window(turn), self._acquire(turn, al.ZERO)
            self.baton.take()
            self.warps.multiply(self._first_work(scores, *slots), adds=al.FALSE)
            start_seconds(turn)
            self.baton.pass_on()
            self.warps.wait(list(scores.values()), pending=1)
            self._after_first_products(turn)
            lefts = self._weighted()
            ratios = self.state.postponed_ratios(self.warps, chain)
            self._reduce_tile(window, lefts, ratios)
            self._second_slot(turn)
            finish_seconds(turn)
            self.state.rescale(self.warps, ratios)
            for each in chain.seconds:
                round_in_pairs(builder, lefts[each.result].buffer, words[each.result][0], each.right.dtype)
            self._add_unless_safe(window, lefts, is_safe)
        builder.emit(Comment("The last turn's second products."))
        start_seconds(self.own_turns)
        finish_seconds(self.own_turns)

    def _step(self, turn: Expr, chunk: Expr) -> Expr:
        return al.linear([(al.add(self.earlier.turns, turn), self.depths), (chunk, 1)])

    @property
    def _step_lag(self) -> int:
        """Split products are waited for in each step anyway."""
        return int(self.depths > 1 and not self.chain.is_split)

    @property
    def _lag(self) -> int:
        return min(1 + self.shape.overlaps, self.shape.stages - 1) if self.held.lent else self._step_lag

    def _acquire(self, turn: Expr, chunk: Expr) -> tuple[Expr, Expr, Expr]:
        number = al.add(self.earlier.turns, turn)
        own = self.step_ring.acquire(self._step(turn, chunk)) if self.step_ring else al.ZERO
        lent = self.turn_ring.acquire(number) if self.turn_ring and self.held.lent else al.ZERO
        return al.ZERO if self.band_ring else own, own, lent

    def _after_first_step(self, turn: Expr, chunk: Expr) -> None:
        if self.depths == 1:
            self.baton.pass_on()
        elif self.step_ring:
            self.warps.wait([], pending=(lag := self._step_lag))
            with self.builder.when(al.compare("ge", chunk, lag)):
                self.step_ring.vacate(self._step(turn, al.maximum(al.sub(chunk, lag), 0)))

    def _after_first_products(self, turn: Expr) -> None:
        if self.step_ring and (self.depths == 1 or self._step_lag):
            self.step_ring.vacate(self._step(turn, al.const(self.depths - 1)))
        if self.band_ring:
            with self.builder.when(al.compare("eq", al.add(turn, 1), self.own_turns)):
                self.band_ring.vacate(self.earlier.bands)

    def _before_second_products(self) -> None:
        self.baton.take()

    def _second_slot(self, turn: Expr) -> Expr:
        """Its loop also keeps the assembler from moving the softmax below the next wait, so a lent tile has it too."""
        assert self.turn_ring
        return self.turn_ring.acquire(al.add(self.earlier.turns, turn))
