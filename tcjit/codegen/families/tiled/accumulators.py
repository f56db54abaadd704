"""The registers in which a thread combines its terms of one reduction."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import inf

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Load, Op, Var
from tcjit.codegen.ir.pairs import combine, first, pair, second
from tcjit.codegen.ir.stage import Reduction, label
from tcjit.codegen.ir.statements import Comment, KernelBuilder, Store
from tcjit.codegen.ir.summation import BLOCK_TERMS, MAX_PLAIN_BLOCKS, carry
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer

_FEWEST_TERMS = 4


class Accumulator:
    """It starts at the identity. A sum in blocks also has a total, of the blocks that are over."""

    def __init__(self, builder: KernelBuilder, reduction: Reduction, counters: Sequence[Var]) -> None:
        """`counters` are the register loops that it has an element for, outermost first."""
        self.builder, self.reduction, self._name = builder, reduction, label(reduction.result.name)
        self.counters = tuple(reversed(counters))  # the first varies fastest
        self._dtype, self._size = reduction.result.dtype, al.points(counters)
        self.registers = builder.registers(f"{self._name}_acc", self._dtype, self._size)
        self._total: Load | None = None
        self._is_compensated = False
        self._fill(self.current)

    @property
    def current(self) -> Load:
        return al.load(self.registers, al.point_number(self.counters))

    @contextmanager
    def _each_element(self, *places: Load) -> Iterator[Sequence[Load]]:
        """On a CPU, a vector stays in a register only if every access to it is to the same lanes."""
        if self.builder.simd:
            with self.builder.loops(reversed(self.counters)):
                yield places
            return
        flat = al.counter("i0@loop", self._size)
        point: dict[Var, Expr] = dict.fromkeys(self.counters, al.ZERO) | dict.fromkeys(self.counters[:1], al.add(flat))
        with self.builder.loops([flat]):
            yield [al.load(each.buffer, al.substitute(each.offset, point)) for each in places]

    def _fill(self, place: Load) -> None:
        with self._each_element(place) as [element]:
            self.builder.emit(Store(element, al.const(self.reduction.reducer.identity(self._dtype), self._dtype)))

    def takes_steps_whole(self, term: Expr, step: Sequence[Var]) -> bool:
        """Whether it sums exponentials, and `step` counts enough new terms to share one rescaling."""
        is_new = isinstance(term, Op) and term.name == "pair" and term.operands[1] is al.const(1, DType.FLOAT32)
        return self.reduction.reducer is Reducer.SOFTMAX and is_new and _FEWEST_TERMS <= al.points(step) <= BLOCK_TERMS

    def take_step(self, term: Expr, counts: Expr, step: Sequence[Var]) -> None:
        """First the maximum of the step's terms, and then their exponentials."""
        builder, own = self.builder, self.current
        lowest, zero = al.const(-inf, DType.FLOAT32), al.const(0, DType.FLOAT32)
        value = al.rounded(term.operands[0])  # or the largest term less the maximum might not be 0
        with builder.loops(self.counters[::-1]):
            top, total = (al.load(builder.registers(name, DType.FLOAT32, 1), 0) for name in ("top", "total"))
            builder.emit(Store(top, first(own)))
            with builder.loops(step):  # a masked copy of each term would double their registers
                builder.emit(Store(top, al.select(counts, al.op("max", top, value), top)))
            base = al.load(builder.registers("base", DType.FLOAT32, 1), 0)
            builder.emit(Store(base, al.select(al.compare("eq", top, lowest), zero, top)))
            builder.emit(Store(total, al.op("mul", second(own), al.op("exp", al.op("sub", first(own), base)))))
            with builder.loops(step):
                grown = al.op("add", total, al.op("exp", al.op("sub", value, base)))
                builder.emit(Store(total, al.select(counts, grown, total)))
            builder.emit(Store(own, pair(top, total)))

    def with_lanes_folded(self) -> "Accumulator":
        narrow = Accumulator(self.builder, self.reduction, self.counters[:0:-1])
        with self.builder.loops(reversed(self.counters)):
            self.builder.emit(Store(narrow.current, al.op(self.reduction.reducer.value, narrow.current, self.current)))
        return narrow

    def start_total(self, terms: int, sharing: tuple[Expr, int] | None) -> None:
        """With `sharing`, a thread and the number of them, the total is in shared memory."""
        name, (thread, threads) = f"{self._name}_total", sharing or (al.ZERO, 1)
        if sharing:
            buffer = self.builder.shared(name, self._dtype, self._size * threads)
        else:
            buffer = self.builder.registers(name, self._dtype, self._size, may_spill=True)
        self._total = al.load(buffer, al.linear([(self.current.offset, threads), (thread, 1)]))
        self._is_compensated = self._dtype.is_float and terms > BLOCK_TERMS * MAX_PLAIN_BLOCKS
        self._fill(self._total)

    def carry(self) -> None:
        assert self._total
        builder, places = self.builder, [self.current, self._total]
        builder.emit(Comment("End a block of the sum, so that it does not drift."))
        with builder.capture() as body:
            if self._is_compensated:
                spare = builder.registers("grown", self._dtype, self._size if builder.simd else 1, may_spill=True)
                places.append(al.load(spare, self.current.offset if builder.simd else 0))
            with self._each_element(*places) as elements:
                carry(builder, self.reduction.reducer, *elements)
        builder.emit(*body)

    def carry_within_step(self, runs: Sequence[Var], terms: int) -> None:
        """For a step that is longer than a block. Each trip of `runs` has so many terms."""
        if self._total and al.points(runs) > (period := max(BLOCK_TERMS // terms, 1)):
            run = al.flatten([al.add(each) for each in runs[::-1]], [each.extent for each in runs[::-1]])
            with self.builder.when(al.compare("eq", al.modulo(run, period), period - 1)):
                self.carry()

    def add_total(self) -> None:
        """Leaves the whole sum in the accumulator."""
        assert self._total
        with self._each_element(self.current, self._total) as (partial, total):
            self.builder.emit(Store(partial, combine(self.reduction.reducer, total, partial)))
