"""A scan of long rows that reads them once. Each block takes one tile, and waits for the summaries of those before it.

Summaries are published for each tile, for each 32 tiles, for each 32 of those, and so on. A block always composes the
same ones, so results repeat. It waits only for blocks with lower numbers, which a GPU starts first.
"""

from dataclasses import replace

from tcjit.codegen.cost.limits import REGISTER_FILE
from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.families.loop.composition import Composition, Summary
from tcjit.codegen.families.loop.nest import LoopNest, Steps
from tcjit.codegen.families.loop.placement import BlockShape
from tcjit.codegen.families.loop.scan import ScanLowering
from tcjit.codegen.families.tiled.family import default_kernels
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr, Load, Space
from tcjit.codegen.ir.stage import Stage, Sweep, Write
from tcjit.codegen.ir.statements import Atomic, Comment, DeviceKernel, Move
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.support.integers import ceil_div, round_up

_SPARE_REGISTERS, _REGISTERS_PER_ENTRY = 8, 6
_WORD = DType.UINT64
_FLAG, _HALF = al.const(1 << 32, _WORD), al.const(32, _WORD)


class LookBackLowering(ScanLowering):
    def __init__(self, nest: LoopNest, shape: BlockShape, device: DeviceModel, composition: Composition) -> None:
        steps = next(each.repetition.stop for each in nest.items if isinstance(each, Steps))
        self.tile = shape.tile
        super().__init__(nest, replace(shape, split=ceil_div(steps.hi, self.tile)), device, composition)
        self.last_part = al.quotient(al.sub(steps, 1), self.tile)
        self.counts = [self.shape.split]  # of the summaries of one row, at each level
        while self.counts[-1] > WARP:
            self.counts.append(ceil_div(self.counts[-1], WARP))
        words = 2 * len(composition.step) * al.points(nest.rows) * sum(self.counts)
        self.published = Buffer(f"{nest.name}.published", _WORD, Space.GLOBAL, words)

    def clearing_kernels(self) -> list[DeviceKernel]:
        word = al.counter("word@clear", self.published.size)
        root = Sweep((word,), writes=(Write(al.load(self.published, word), al.const(0, _WORD)),))
        return default_kernels(Stage(f"{self.nest.name}.clear", ("No summary is published yet.",), root), self.device)

    def kernel(self) -> DeviceKernel:
        """Only other blocks' tiles hide a wait, so the assembler may not spend the registers that they need."""
        kernel, device = super().kernel(), self.device
        if self.shape.runs == 1:
            return kernel
        registers = kernel.live_registers + _SPARE_REGISTERS + _REGISTERS_PER_ENTRY * len(self.composition.step)
        threads = min(REGISTER_FILE // round_up(registers, 8), device.threads_per_processor)
        blocks = min(threads // round_up(self.thread.extent, 128), device.shared_bytes // (kernel.shared_bytes + 1024))
        return replace(kernel, resident_blocks=blocks)

    def repeat(self, loop: Steps, start: Expr, stop: Expr, typical: int) -> None:
        """A last tile that is not whole publishes nothing, since no other follows it."""
        builder, carried, count = self.builder, self._first_states(), self.count
        is_whole = al.compare("eq", count, self.tile)
        with builder.when(is_whole), self._whole_tile(self.start, self.shape.runs) as share:
            self._enter(self._summary(share), carried, lambda own: self._look_back(carried, own))
            with share.each_run() as step:
                self.take_steps(loop, step)
        if (rest := al.modulo(stop, self.tile)).hi:
            self.count, self.typical = rest, rest.hi
            with builder.when(
                al.expected(al.both(al.compare("gt", count, 0), al.compare("lt", count, self.tile)), False)
            ):
                with builder.when(self._is_first_warp):
                    self._look_back(carried, None)
                self._take_tiles(carried)
        self._let_store(self.last_part)

    def _look_back(self, carried: dict[str, Load], own: Summary | None) -> None:
        """In a row's first warp, takes the carried states past all earlier tiles."""
        builder, composition = self.builder, self.composition
        builder.emit(Comment("Publish this tile's summary, and wait for those of the tiles before it."))
        earlier = self._new("earlier", composition.identity)
        is_publisher = al.both(self.is_real, al.compare("eq", self.member, 0))
        for level in range(len(self.counts)):
            number = al.quotient(self.part, WARP**level)
            position = al.modulo(number, WARP)
            if own is not None:
                with builder.when(is_publisher):
                    self._publish(level, number, composition.composed(self._values(earlier), own))
            theirs = self._new("theirs", composition.identity)
            with builder.when(al.compare("lt", self.member, position)):
                self._set(theirs, self._awaited(level, al.add(al.sub(number, position), self.member)))
            total = self._total(self._running(self._values(theirs)))
            self._set(earlier, composition.composed(total, self._values(earlier)))
            is_publisher = al.both(is_publisher, al.compare("eq", position, WARP - 1))
        self._set(carried, composition.applied(self._values(earlier), carried))

    def _words(self, level: int, number: Expr, entry: int) -> Expr:
        at = al.linear([(self.row, sum(self.counts)), (number, 1)], sum(self.counts[:level]))
        return al.linear([(at, 2 * len(self.composition.step))], 2 * entry)

    def _publish(self, level: int, number: Expr, summary: Summary) -> None:
        for entry, value in enumerate(summary.values()):
            bits = al.cast(al.bitcast(value, _bits_of(value.dtype)), _WORD)
            halves = al.cast(al.cast(bits, DType.UINT32), _WORD), al.op("shift_right", bits, _HALF)
            for at, half in enumerate(halves):
                word = al.load(self.published, al.add(self._words(level, number, entry), at))
                self.builder.emit(Atomic(word, al.op("bit_or", half, _FLAG), Reducer.SUM))

    def _awaited(self, level: int, number: Expr) -> Summary:
        summary = {}
        for entry, (key, like) in enumerate(self.composition.step.items()):
            words = self.builder.registers("words", _WORD, 2)
            low, high, source = al.load(words, 0), al.load(words, 1), self._words(level, number, entry)
            self.builder.emit(Move(low, al.load(self.published, source), 2, awaits=True))
            bits = al.op("bit_or", al.op("bit_xor", low, _FLAG), al.op("shift_left", high, _HALF))
            summary[key] = al.bitcast(al.cast(bits, _bits_of(like.dtype)), like.dtype)
        return summary


def _bits_of(dtype: DType) -> DType:
    return _WORD if dtype.bits == 64 else DType.UINT32
