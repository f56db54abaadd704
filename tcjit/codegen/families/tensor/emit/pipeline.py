"""A ring of shared-memory slots, which the copies for later steps fill while the tensor cores work on this one.

TMA copies signal an mbarrier for each slot (its arrival), and `cp.async` copies are waited for in groups.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tcjit.codegen.families.tensor.emit.block_shape import BlockShape
from tcjit.codegen.families.tensor.emit.copies import Copier, Copy
from tcjit.codegen.families.tensor.emit.roles import Ring
from tcjit.codegen.families.tensor.match.operands import Operand
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Load, Var
from tcjit.codegen.ir.statements import Barrier, Comment, Instruction, KernelBuilder
from tcjit.lang.dtypes import DType


@dataclass(frozen=True)
class Pass:
    """One trip through all steps. `copies` is given a step and its slot."""

    copies: Callable[[Expr, Expr], Sequence[Copy]]
    steps: Expr
    earlier: Expr = al.ZERO  # the steps of the block's earlier passes


class Pipeline:
    """A pass is `fill`, `start`, and for each step `acquire`, the products and `release`.

    With a `lag` of 1 a step's slot may still be in use until the next step's `release`.
    """

    def __init__(
        self, builder: KernelBuilder, shape: BlockShape, thread: Var, operands: Sequence[Operand], lag: int
    ) -> None:
        self.builder, self.shape, self.thread = builder, shape, thread
        self.ahead = shape.stages - lag
        self.copier = Copier(builder, operands, shape.bulk_copy)
        self.is_first_thread = al.compare("eq", thread, 0)
        if self.copier.views:
            self.arrivals = builder.shared("arrivals", DType.UINT64, shape.stages)
            slot = builder.counter("slot", shape.stages)
            with builder.when(self.is_first_thread):
                with builder.loop(slot, unrolled=True):
                    builder.emit(Instruction("open_arrival", (al.load(self.arrivals, al.add(slot)),), (), (1,)))
                builder.emit(Instruction("publish_shared"))
            builder.emit(Barrier())

    def fill(self, trip: Pass) -> None:
        self.builder.emit(Comment("Start the copies for the first steps."))
        step = self.builder.counter("step", self.ahead)
        with self.builder.loop(step, unrolled=False):
            self._fetch(trip, al.add(step))

    def start(self) -> None:
        if self.copier.uses_threads:
            self._synchronize(pending=self.ahead - 1)

    def acquire(self, trip: Pass, step: Expr) -> Expr:
        """Waits for the step's tiles, and gives their slot."""
        slot = self.builder.let("slot", self.slot(trip, step))
        if self.copier.views:
            parity = al.modulo(al.quotient(al.add(trip.earlier, step), self.shape.stages), 2)
            self.builder.emit(Instruction("wait_for_arrival", (self._arrival(slot),), (parity,)))
        return slot

    def release(self, trip: Pass, step: Expr) -> None:
        self.builder.emit(Comment("Refill the slot that every warp has finished with."))
        self._synchronize(pending=self.ahead - 2)
        self._fetch(trip, al.add(step, self.ahead))

    def slot(self, trip: Pass, step: Expr) -> Expr:
        return al.modulo(al.add(trip.earlier, step), self.shape.stages)

    def _arrival(self, slot: Expr) -> Load:
        return al.load(self.arrivals, slot)

    def _synchronize(self, pending: int) -> None:
        if self.copier.uses_threads:
            self.builder.emit(Instruction("wait_for_copies", modifiers=(pending,)))
            if self.shape.uses_wgmma:
                self.builder.emit(Instruction("publish_shared"))
        self.builder.emit(Barrier())

    def _fetch(self, trip: Pass, step: Expr) -> None:
        builder = self.builder
        if step.lo < trip.steps.hi:
            with builder.when(al.compare("lt", step, trip.steps)):
                step = builder.let("next_step", al.minimum(step, trip.steps.hi - 1))
                self._copy(trip, step, builder.let("next_slot", self.slot(trip, step)))
        if self.copier.uses_threads:  # also when there is nothing to copy, since waiting counts the groups
            builder.emit(Instruction("commit_copies"))

    def _copy(self, trip: Pass, step: Expr, slot: Expr) -> None:
        builder, wanted = self.builder, trip.copies(step, slot)
        if self.copier.views:
            with builder.when(self.is_first_thread):
                self.copier.in_bulk(wanted, self._arrival(slot))
                builder.emit(Instruction("seal_arrival", (self._arrival(slot),)))
        self.copier.by_threads(wanted, self.thread)


@dataclass(frozen=True)
class FedPipeline:
    """A consumer's side of a pipeline that a producer fills."""

    ring: Ring
    lag: int

    def start(self) -> None:
        """There is nothing to wait for."""

    def acquire(self, trip: Pass, step: Expr) -> Expr:
        return self.ring.acquire(al.add(trip.earlier, step))

    def release(self, trip: Pass, step: Expr) -> None:
        finished = al.add(trip.earlier, step, -self.lag)
        with self.ring.builder.when(al.compare("ge", finished, 0)):
            self.ring.vacate(al.maximum(finished, 0))
