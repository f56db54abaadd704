"""Where a thread's candidates wait. A warp pays for an insertion by any of its threads, so they insert together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Expr, Load, Var
from tcjit.codegen.ir.statements import KernelBuilder, Store
from tcjit.codegen.translate import argmax
from tcjit.codegen.translate.ranking import NO_KEY, unmasked
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer

WAITING = 8  # candidates that may be left after a step
_COUNT, _FLOAT = DType.INT32, DType.FLOAT32


class Queue:
    """Holds the keys that beat `last`, the end of the thread's list."""

    _FIELDS: Sequence[DType] = (NO_KEY.dtype,)  # of an entry

    def __init__(self, builder: KernelBuilder, thread: Expr, threads: int, length: int, last: Load) -> None:
        self.builder, self.thread, self.threads, self.length, self.last = builder, thread, threads, length, last
        self.fields = [builder.shared("queue", dtype, length * threads) for dtype in self._FIELDS]
        self.end = al.load(builder.registers("queue_end", _COUNT, 1), 0)
        self._restart()

    def _restart(self) -> None:
        self.builder.emit(Store(self.end, al.cast(self.thread, _COUNT)))

    def _candidate(self, key: Expr) -> tuple[Expr, Sequence[Expr]]:
        """Whether it has to wait, and its entry."""
        return al.compare("gt", key, self.last), [key]

    def _key(self, entry: Sequence[Expr]) -> Expr:
        return entry[0]

    def _entry(self, at: Expr) -> list[Load]:
        return [al.load(each, at) for each in self.fields]

    def offer(self, key: Expr, counts: Expr) -> None:
        """Some thread of a warp nearly always has one, so there is no branch: the next entry overwrites a loser's."""
        waits, entry = self._candidate(key)
        following = al.op("add", self.end, al.const(self.threads, _COUNT))
        self.builder.emit(*map(Store, self._entry(al.cast(self.end, INDEX)), entry))
        self.builder.emit(Store(self.end, al.select(al.both(counts, waits), following, self.end)))

    @property
    def is_full(self) -> Expr:
        """In any thread of the warp."""
        return al.op("any_in_warp", al.compare("ge", self.end, al.const((WAITING + 1) * self.threads, _COUNT)))

    @contextmanager
    def emptied(self) -> Iterator[Expr]:
        """A loop over its keys."""
        builder, at = self.builder, self.builder.counter("waiting", self.length)
        place = al.linear([(at, self.threads), (self.thread, 1)])
        with builder.loop(at, unrolled=False), builder.when(al.compare("lt", al.cast(place, _COUNT), self.end)):
            yield builder.let("key", self._key(self._entry(place)))
        self._restart()


class FloatQueue(Queue):
    """Compares a float as it is, and makes the key only of one that has waited.

    A thread meets positions in rising order, so a value that only equals the last of its list cannot win.
    """

    _FIELDS = _FLOAT, DType.UINT32

    @staticmethod
    def takes(term: Expr, axis: Var) -> bool:
        key = unmasked(term)[1]
        parts = argmax.float_and_low_half(key)
        return bool(parts and key is argmax.with_position(al.op("order_key", parts[0]), axis))

    def __init__(self, builder: KernelBuilder, thread: Expr, threads: int, length: int, last: Load) -> None:
        self.bar = al.load(builder.registers("bar", _FLOAT, 1), 0)
        super().__init__(builder, thread, threads, length, last)

    def _restart(self) -> None:
        """Everything passes a bar of NaN."""
        super()._restart()
        value = argmax.value_of(Reducer.MAX, argmax.key_in(self.last), _FLOAT)
        nan = al.const(float("nan"), _FLOAT)
        self.builder.emit(Store(self.bar, al.select(al.compare("eq", self.last, NO_KEY), nan, value)))

    def _candidate(self, key: Expr) -> tuple[Expr, Sequence[Expr]]:
        counts, key = unmasked(key)
        if not (parts := argmax.float_and_low_half(key)):
            assert key is NO_KEY
            return al.FALSE, []
        value, low = parts
        return al.both(counts, al.op("not", al.compare("le", value, self.bar))), [value, al.cast(low, DType.UINT32)]

    def _key(self, entry: Sequence[Expr]) -> Expr:
        return argmax.with_low_half(al.op("order_key", entry[0]), entry[1])
