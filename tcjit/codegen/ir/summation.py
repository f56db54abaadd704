"""Summing in blocks. A float32 sum loses more with each term, and in the end stalls, unless it starts afresh."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Load, Var
from tcjit.codegen.ir.pairs import combine
from tcjit.codegen.ir.statements import KernelBuilder, Store
from tcjit.lang.program import Reducer
from tcjit.support.integers import ceil_div

LONGEST_PLAIN_SUM = 8192  # a longer one is always summed in blocks, whose ends depend on the schedule

BLOCK_TERMS = 256  # so many like terms drift by at most 4e-6
MAX_PLAIN_BLOCKS = 64  # more need compensation


@contextmanager
def loop_in_blocks(
    builder: KernelBuilder, var: Var, start: Expr, trips: Expr, longest: int, after_block: Callable[[], None]
) -> Iterator[Expr]:
    """A rolled loop, cut into blocks of at most `longest` trips. It gives the first value of the current block."""
    length = ceil_div(trips.hi, ceil_div(trips.hi, longest))
    if length == 1:
        with builder.loop(var, False, start, trips):
            yield al.add(var)
            after_block()
        return
    block = builder.counter("block", al.ceil_quotient(trips, length))
    done = al.scale(block, length)
    with builder.loop(block, unrolled=False):
        with builder.loop(var, False, al.add(start, done), al.minimum(al.sub(trips, done), length)):
            yield al.add(start, done)
        after_block()


def carry(builder: KernelBuilder, reducer: Reducer, partial: Load, total: Load, spare: Load | None = None) -> None:
    """Moves a block's sum into the total. With a `spare` register, `partial` keeps what the total lost (Kahan)."""
    zero, grown = al.const(reducer.identity(total.dtype), total.dtype), combine(reducer, total, partial)
    if spare is None:
        builder.emit(Store(total, grown), Store(partial, zero))
        return
    lost = al.op("add", al.op("sub", total, spare), partial)
    is_finite = al.compare("lt", al.op("fabs", lost), al.const(math.inf, total.dtype))
    builder.emit(Store(spare, grown), Store(partial, al.select(is_finite, lost, zero)), Store(total, spare))
