"""Combining the partial results of a reduction that several threads of a block share."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

from tcjit.codegen.device import WARP
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr
from tcjit.codegen.ir.pairs import combine
from tcjit.codegen.ir.statements import Barrier, Comment, KernelBuilder, Store
from tcjit.lang.program import Reducer


@dataclass(frozen=True)
class ThreadGroup:
    """`size` threads, `stride` apart among the `threads` of the block."""

    thread: Expr
    threads: int
    stride: int
    size: int

    @property
    def rank(self) -> Expr:
        return al.modulo(al.quotient(self.thread, self.stride), self.size)

    @property
    def number(self) -> Expr:
        above = al.quotient(self.thread, self.stride * self.size)
        return al.linear([(above, self.stride), (al.modulo(self.thread, self.stride), 1)])

    @property
    def in_one_warp(self) -> int:
        """How many neighbouring members can exchange values by shuffles."""
        whole_warps = self.threads % WARP == 0 and WARP % self.stride == 0
        return gcd(self.size, WARP // self.stride) if whole_warps else 1


def block_reduce(builder: KernelBuilder, group: ThreadGroup, partials: Sequence[tuple[Reducer, Buffer]]) -> None:
    """Leaves the totals in the registers of each group's first thread. The order is fixed, so results repeat."""
    if group.size > 1:
        builder.emit(Comment(f"Combine the partial results of {group.size} threads."))
    if group.in_one_warp > 1:
        for reducer, registers in partials:
            each, level = (
                al.counter("i0@loop", registers.size),
                al.counter("level@loop", group.in_one_warp.bit_length() - 1),
            )
            own = al.load(registers, each)
            with builder.loops([level, each]):
                distance = al.op("shift_left", al.const(group.stride), al.add(level))
                builder.emit(Store(own, combine(reducer, own, al.op("shuffle_xor", own, distance))))
    if group.size > group.in_one_warp:
        _combine_through_shared_memory(builder, group, partials)


def _combine_through_shared_memory(
    builder: KernelBuilder, group: ThreadGroup, partials: Sequence[tuple[Reducer, Buffer]]
) -> None:
    senders, groups = group.size // group.in_one_warp - 1, group.threads // group.size
    rank, number = builder.let("rank", group.rank), builder.let("group", group.number)
    scratch = [builder.shared("partials", each.dtype, each.size * senders * groups) for _, each in partials]
    counters = [al.counter("i0@loop", registers.size) for _, registers in partials]

    sends = al.both(al.compare("gt", rank, 0), al.compare("eq", al.modulo(rank, group.in_one_warp), 0))
    with builder.when(sends):
        sender = al.sub(al.quotient(rank, group.in_one_warp), 1)
        for (_, registers), shared, each in zip(partials, scratch, counters, strict=True):
            with builder.loops([each]):
                place = al.load(shared, al.flatten([number, sender, each], [groups, senders]))
                builder.emit(Store(place, al.load(registers, each)))
    builder.emit(Barrier())

    other = al.counter("other@loop", senders)
    few = senders * sum(registers.size for _, registers in partials) <= 256
    with builder.when(al.compare("eq", rank, 0)), builder.loops([other], unrolled=few):
        for (reducer, registers), shared, each in zip(partials, scratch, counters, strict=True):
            own = al.load(registers, each)
            with builder.loops([each]):
                theirs = al.load(shared, al.flatten([number, other, each], [groups, senders]))
                builder.emit(Store(own, combine(reducer, own, theirs)))
    if builder.repeats > 1:
        builder.emit(Barrier())
