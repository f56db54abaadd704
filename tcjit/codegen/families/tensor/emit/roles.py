"""Warp specialisation: one warp group copies (the producer), and the others multiply (the consumers).

They never meet at a barrier. Each slot of a ring has an mbarrier that says when it is full (its arrival), and one that
says when every consumer has finished with it (its vacancy).
"""

from collections.abc import Callable, Sequence

from tcjit.codegen.device import WARP
from tcjit.codegen.families.tensor.emit.block_shape import GROUP_THREADS, BlockShape
from tcjit.codegen.families.tensor.emit.copies import Copier, Copy
from tcjit.codegen.families.tensor.emit.mma import warp_uniform
from tcjit.codegen.families.tensor.match.operands import Operand
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr, Var
from tcjit.codegen.ir.statements import Barrier, Comment, If, Instruction, KernelBuilder
from tcjit.lang.dtypes import DType


class Ring:
    """Slots for the tiles of some operands. Steps are numbered through the block's whole life."""

    def __init__(
        self, builder: KernelBuilder, shape: BlockShape, name: str, slots: int, operands: Sequence[Operand]
    ) -> None:
        self.builder, self.shape, self.slots = builder, shape, slots
        self.copier = Copier(builder, operands, shape.bulk_copy)
        # The assembler drops a converged warp's barrier, after which racecheck sees only one lane give a slot back.
        self.each_lane_vacates = self.copier.uses_threads and not shape.uses_wgmma
        self.arrivals = builder.shared(f"{name}_arrivals", DType.UINT64, slots)
        self.vacancies = builder.shared(f"{name}_vacancies", DType.UINT64, slots)

    def open(self) -> None:
        slot, fillers = self.builder.counter("slot", self.slots), GROUP_THREADS if self.copier.uses_threads else 1
        readers = self.shape.threads // (1 if self.each_lane_vacates else WARP)
        with self.builder.loop(slot, unrolled=True):
            for barriers, count in ((self.arrivals, fillers), (self.vacancies, readers)):
                self.builder.emit(Instruction("open_arrival", (al.load(barriers, al.add(slot)),), (), (count,)))

    def slot(self, step: Expr) -> Expr:
        return self.builder.let("slot", al.modulo(step, self.slots))

    def fill(self, step: Expr, copies: Callable[[Expr], Sequence[Copy]], thread: Var) -> None:
        """`copies` is given the slot."""
        builder, copier, is_first = self.builder, self.copier, al.compare("eq", thread, 0)
        with builder.when(al.TRUE if copier.uses_threads else is_first):
            slot = self._wait(self.vacancies, al.add(step, self.slots))  # for the lap before, so at first for nothing
            wanted, arrival = copies(slot), al.load(self.arrivals, slot)
            with builder.when(is_first if copier.uses_threads and copier.views else al.TRUE):
                copier.in_bulk(wanted, arrival)
            if copier.uses_threads:
                copier.by_threads(wanted, thread)
                builder.emit(Instruction("add_copies_to_arrival", (arrival,)))
            builder.emit(Instruction("seal_arrival", (arrival,)))

    def acquire(self, step: Expr) -> Expr:
        slot = self._wait(self.arrivals, step)
        if self.copier.uses_threads and self.shape.uses_wgmma:
            self.builder.emit(Instruction("publish_shared"))
        return slot

    def vacate(self, step: Expr) -> None:
        if not self.shape.uses_wgmma:  # a bulk copy could overtake the warp's last loads from the slot
            self.builder.emit(Instruction("publish_shared"))
        place = al.load(self.vacancies, al.modulo(step, self.slots))
        self.builder.emit(Instruction("vacate", (place,), (), (int(self.each_lane_vacates),)))

    def _wait(self, barriers: Buffer, step: Expr) -> Expr:
        slot, parity = self.slot(step), al.modulo(al.quotient(step, self.slots), 2)
        self.builder.emit(Instruction("wait_for_arrival", (al.load(barriers, slot),), (parity,)))
        return slot


class Baton:
    """Ping-pong: consumers take turns at the tensor cores, so one's arithmetic hides behind another's products."""

    def __init__(self, builder: KernelBuilder, shape: BlockShape, group: Expr) -> None:
        self.builder, self.group, self.groups = builder, group, shape.groups if shape.ping_pong else 1

    def hand_out(self) -> None:
        self._emit("pass_baton", al.const(0), al.compare("eq", self.group, self.groups - 1))

    def take(self) -> None:
        self._emit("take_baton", self.group)

    def pass_on(self) -> None:
        self._emit("pass_baton", al.modulo(al.add(self.group, 1), self.groups))

    def put_away(self) -> None:
        self._emit("take_baton", al.const(0), al.compare("eq", self.group, 0))

    def _emit(self, name: str, holder: Expr, condition: Expr = al.TRUE) -> None:
        if self.groups > 1:
            with self.builder.when(condition):
                self.builder.emit(Instruction(name, (), (holder,)))


def specialise(
    builder: KernelBuilder,
    shape: BlockShape,
    thread: Var,
    rings: Sequence[Ring],
    produce: Callable[[Var], None],
    consume: Callable[[Var], None],
) -> None:
    """Each role is given a thread's number among those of that role."""
    with builder.when(al.compare("eq", thread, 0)):
        for ring in rings:
            ring.open()
        builder.emit(Instruction("publish_shared"))
    builder.emit(Barrier())
    group = builder.let("role", warp_uniform(al.quotient(al.add(thread), GROUP_THREADS)))
    threads_copy = any(ring.copier.uses_threads for ring in rings)
    fewer, more = shape.registers_by_role(threads_copy)

    def begin(comment: str, change: str, registers: int, number: Expr) -> Var:
        builder.emit(Comment(comment))
        if fewer < more:
            builder.emit(Instruction(change, modifiers=(registers,)))
        own = builder.let("thread", number)
        assert isinstance(own, Var)
        return own

    with builder.capture() as producer:
        own = begin("The last warp group copies.", "give_registers", fewer, al.modulo(thread, GROUP_THREADS))
        with builder.when(al.TRUE if threads_copy else al.compare("lt", own, WARP)):
            produce(own)
        if threads_copy:
            builder.emit(Instruction("commit_copies"), Instruction("wait_for_copies", modifiers=(0,)))
    with builder.capture() as consumer:
        consume(begin("The others multiply.", "take_registers", more, al.minimum(thread, shape.threads - 1)))
    builder.emit(If(al.compare("eq", group, shape.groups), tuple(producer), tuple(consumer)))
