"""A scan's tile in shared memory, where each thread finds a long span of steps although a warp moves whole lines."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tcjit.codegen.families.loop.placement import BlockShape
from tcjit.codegen.families.tiled.register_tiles import load_fragments, store
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import WIDEST_ACCESS_BYTES, Buffer, Expr, Load, Var
from tcjit.codegen.ir.footprint import irregular_variables, split_offset
from tcjit.codegen.ir.stage import Write, label
from tcjit.codegen.ir.statements import Barrier, Comment, KernelBuilder


def direction(access: Load, step: Var) -> int:
    """1 or -1 if the steps' elements lie side by side, and otherwise 0."""
    stride = split_offset(access.offset).get(step, 0)
    is_regular = step not in irregular_variables(access.offset)
    return stride if abs(stride) == 1 and is_regular else 0


@dataclass(frozen=True)
class Staged:
    """The tile of one operand or result, in the order of global memory."""

    access: Load
    copy: Buffer
    is_reversed: bool
    lanes: int  # of one access, and of the gap that puts the next thread's span in other banks


class StagedTile:
    """A result takes the place of an operand where it can. `origin` is the tile's first step."""

    def __init__(
        self, builder: KernelBuilder, shape: BlockShape, group: Expr, member: Expr, step: Var, origin: Expr
    ) -> None:
        self.builder, self.shape, self.group, self.member = builder, shape, group, member
        self.step, self.origin, self.span = step, origin, shape.runs * shape.unroll
        self._spare: list[Staged] = []

    def _staged(self, access: Load) -> Staged:
        is_reversed = direction(access, self.step) < 0
        lanes = min(WIDEST_ACCESS_BYTES // access.dtype.itemsize, self.span)
        for each in self._spare:
            if (each.copy.dtype, each.is_reversed) == (access.dtype, is_reversed):
                self._spare.remove(each)
                return Staged(access, each.copy, is_reversed, lanes)
        size = self.shape.groups * self.shape.step_threads * (self.span + lanes)
        copy = self.builder.shared(f"{label(access.buffer.name)}_tile", access.dtype, size)
        return Staged(access, copy, is_reversed, lanes)

    def _element(self, staged: Staged, thread: Expr, within: Expr) -> Load:
        owner = al.linear([(self.group, self.shape.step_threads), (thread, 1)])
        return al.load(staged.copy, al.linear([(owner, self.span + staged.lanes), (within, 1)]))

    def own(self, staged: Staged, at: Expr) -> Load:
        """The element of one of the steps in this thread's span."""
        if staged.is_reversed:
            return self._element(staged, al.sub(self.shape.step_threads - 1, self.member), al.sub(self.span - 1, at))
        return self._element(staged, self.member, at)

    def _copied(self, staged: Staged) -> tuple[Load, Load, list[Var]]:
        """What this thread moves, in global and in shared memory, with the counters of its pieces and their lanes."""
        threads, pieces = self.shape.step_threads, self.span // staged.lanes
        piece, lane = al.counter("piece@loop", pieces), al.counter("element@loop", staged.lanes)
        number = al.linear([(piece, threads), (self.member, 1)])
        at = al.linear([(number, staged.lanes), (lane, 1)])
        step = al.add(self.origin, al.sub(threads * self.span - 1, at) if staged.is_reversed else at)
        within = al.linear([(al.modulo(number, pieces), staged.lanes), (lane, 1)])
        far = al.load(staged.access.buffer, al.substitute(staged.access.offset, {self.step: step}))
        return far, self._element(staged, al.quotient(number, pieces), within), [piece, lane]

    def copy_in(self, operands: Sequence[Load]) -> list[Staged]:
        builder, staged = self.builder, list(map(self._staged, operands))
        builder.emit(Comment("Copy the tile to shared memory."))
        with builder.scope():
            copies = list(map(self._copied, staged))
            values = [load_fragments(builder, [far], moving)[0] for far, _, moving in copies]
            for value, (_, near, moving) in zip(values, copies, strict=True):
                store(builder, Write(near, value), moving)
        builder.emit(Barrier())
        self._spare = list(staged)
        return staged

    def reserve(self, results: Iterable[Load]) -> list[Staged]:
        return list(map(self._staged, results))

    def copy_out(self, results: Iterable[Staged], may_store: Expr) -> None:
        builder = self.builder
        builder.emit(Barrier())
        for far, near, (piece, lane) in map(self._copied, results):
            with builder.when(may_store), builder.loops([piece]):
                store(builder, Write(far, load_fragments(builder, [near], [lane])[0]), [lane])
