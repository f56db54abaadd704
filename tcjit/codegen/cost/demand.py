"""What a GPU kernel asks of each unit of the hardware, counted by following one warp through its loop IR."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, prod

import numpy as np

from tcjit.codegen.cost.limits import register_budget
from tcjit.codegen.device import WARP
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Const, Expr, Load, Op, Space, Sum, Var
from tcjit.codegen.ir.footprint import SECTOR_BYTES, irregular_variables, split_offset, unconfined
from tcjit.codegen.ir.instruction_count import instructions_of
from tcjit.codegen.ir.statements import Assign, Atomic, Barrier, DeviceKernel, For, If, Move, Statement, Store
from tcjit.lang.dtypes import Array
from tcjit.support.graph import fold, walk

_LINE_BYTES, _BANKS = 128, 32


@dataclass
class Work:
    """What one warp does."""

    arithmetic: float = 0  # instructions
    assignments: float = 0  # of index variables
    addressing: float = 0  # operations in subscripts that cannot fold into an address
    iterations: float = 0  # of loops that are not unrolled
    global_accesses: float = 0
    shared_accesses: float = 0
    wavefronts: float = 0  # passes through shared memory
    lines: float = 0  # of the L1 cache, that global accesses touch
    loaded_sectors: float = 0
    stored_sectors: float = 0
    loaded_words: float = 0  # by one thread, from global memory
    atomic_sectors: float = 0
    crowded_sectors: float = 0  # those that another warp's atomics would hit as well, on average
    waits: float = 0  # for global memory, one after another
    barriers: float = 0
    cluster_barriers: float = 0
    shuffles: float = 0

    def add(self, other: "Work", times: float) -> None:
        for name, amount in vars(other).items():
            vars(self)[name] += amount * times


@dataclass
class Demand:
    """A kernel's grid, what it holds on a multiprocessor, and the bytes that it moves."""

    work: Work
    blocks: float
    warps: float  # in a block
    live_registers: float
    register_budget: float
    shared_bytes: float
    block_bytes: float  # between one block and the L2 cache
    reread_bytes: float  # of those, what an earlier phase of the block also read
    ragged_stores: float  # in one block
    data_bytes: float  # of the arrays that it uses
    unrolled_words: float  # the most that one pass of a loop loads
    code: float  # instructions, roughly


def demand_of(kernel: DeviceKernel) -> Demand:
    warp, traffic = _Warp(kernel), kernel.traffic
    whole = warp.run(kernel.body).wait()
    data_bytes = sum(each.nbytes for each in kernel.parameters if isinstance(each, Buffer))
    return Demand(
        whole.work,
        kernel.block.extent,
        ceil(kernel.thread.extent / WARP),
        kernel.live_registers,
        register_budget(kernel),
        kernel.shared_bytes,
        traffic.nbytes,
        traffic.reread_bytes,
        traffic.ragged_stores,
        min(data_bytes, traffic.nbytes * kernel.block.extent),
        max(whole.most_words, whole.words),
        whole.code,
    )


class _Stretch:
    """Some statements: their work, and what is still under way at their end."""

    def __init__(self) -> None:
        self.work = Work()
        self.code = 0.0
        self.loading = 0  # the length of the chain of global loads that has been issued but not waited for
        self.words = self.most_words = 0.0

    def add(self, other: "_Stretch", times: float, copies: float) -> None:
        self.work.add(other.work, times)
        self.code += other.code * copies
        self.words += other.words * copies
        self.loading, self.most_words = max(self.loading, other.loading), max(self.most_words, other.most_words)

    def wait(self) -> "_Stretch":
        self.work.waits += self.loading
        self.loading, self.words, self.most_words = 0, 0, max(self.most_words, self.words)
        return self


class _Warp:
    """Follows the first warp of a block through one pass of each loop.

    What copies of an unrolled loop have in common counts once, since the compiler keeps it in a register.
    """

    def __init__(self, kernel: DeviceKernel) -> None:
        self.values: dict[Expr, Array] = {kernel.thread: np.arange(min(kernel.thread.extent, WARP))}
        self.held: dict[Buffer, Array] = {}  # in each thread's registers, which may become subscripts
        self.varies: dict[Buffer, frozenset[Var]] = {}  # the unrolled loops around the last write of some registers
        self.unrolled: dict[Var, int] = {}  # the trips of those around the current statement
        self.loaded: dict[tuple[Buffer, Expr], set[int]] = {}  # since the last barrier or branch

    def run(self, body: Sequence[Statement]) -> _Stretch:
        done = _Stretch()
        for statement in body:
            match statement:
                case Assign(var, value):
                    self.values[var] = self._evaluate(value)
                    done.work.assignments += 1
                case Store(target, value):
                    self.varies[target.buffer] = frozenset(self.unrolled)
                    self._compute(done, value)
                    self._access(done, target, 1, is_store=True)
                case Move():
                    self._move(done, statement)
                case Atomic():
                    self._atomic(done, statement)
                case For(unrolled=True):
                    self.unrolled[statement.var] = statement.trips
                    done.add(self.run(statement.body), statement.trips, statement.trips)
                    self.unrolled.pop(statement.var, None)
                case For():
                    outside, self.unrolled, self.loaded = self.unrolled, {}, {}
                    inner = self.run(statement.body).wait()
                    inner.work.iterations += 1
                    done.wait().add(inner, statement.trips, 1)
                    self.unrolled = outside
                case If(condition, first, second):
                    done.work.arithmetic += 1
                    masks, before = self._evaluate(condition), dict(self.loaded)
                    share = 0.8 if second else 1 if masks.ndim == 0 or masks.any() else 0.5
                    done.add(self.run(first), share, share)
                    self.loaded = before
                    done.add(self.run(second), 0.2, 0.2)
                case Barrier(blocks):
                    done.wait().work.barriers += 1
                    done.work.waits += blocks > 1  # it goes to other multiprocessors and back
                    done.work.cluster_barriers += blocks > 1
                    self.loaded = {}
        return done

    def _shares(self, value: Expr) -> dict[Expr, float]:
        """For each node, the share of the unrolled copies in which it is a new value."""
        used: dict[Expr, frozenset[Var]] = {}
        for node in walk([value]):
            own = (
                self.varies.get(node.buffer, ()) if isinstance(node, Load) else [node] if node in self.unrolled else ()
            )
            used[node] = frozenset(own).union(*(used[each] for each in node.operands))
        return {node: 1 / prod(n for var, n in self.unrolled.items() if var not in own) for node, own in used.items()}

    def _compute(self, done: _Stretch, value: Expr) -> None:
        for node, share in self._shares(value).items():
            if isinstance(node, Load):
                self._access(done, node, 1)
            elif isinstance(node, Op):
                done.work.arithmetic += (count := instructions_of(node) * share)
                done.work.shuffles += node.name == "shuffle_xor"
                done.code += count

    def _move(self, done: _Stretch, move: Move) -> None:
        self._access(done, move.target, move.lanes, is_store=True)
        self._access(done, move.source, move.lanes)
        done.work.arithmetic += (move.condition is not al.TRUE) * (1 + move.lanes / 2)
        if move.target.buffer.space is Space.REGISTERS:
            self.varies[move.target.buffer] = frozenset(self.unrolled)
            self.held[move.target.buffer] = self._evaluate(move.source)
        if move.source.buffer.space is Space.GLOBAL:
            is_gather = any(isinstance(node, Load) for node in walk([move.source.offset]))
            done.loading = max(done.loading, 2 if is_gather else 1)

    def _atomic(self, done: _Stretch, atomic: Atomic) -> None:
        target, buffer = atomic.target, atomic.target.buffer
        self._compute(done, atomic.value)
        # Only integers have atomic instructions in shared memory. A float takes a loop, of a read and a swap.
        for _ in range(4 if buffer.space is Space.SHARED and buffer.dtype.is_float else 1):
            self._access(done, target, atomic.lanes, is_store=True)
        if buffer.space is Space.GLOBAL:
            sectors = np.unique(self._evaluate(target.offset) * buffer.dtype.itemsize // SECTOR_BYTES).size
            done.work.atomic_sectors += sectors
            done.work.crowded_sectors += sectors * _LINE_BYTES / max(buffer.nbytes, _LINE_BYTES)

    def _new_share(self, load: Load) -> float:
        """Of a load's unrolled copies, those whose address has not been loaded yet."""
        offset = unconfined(load.offset)
        irregular = {var for var in irregular_variables(offset) if var in self.unrolled}
        if any(isinstance(node, Load) for node in walk([offset])):
            return self._shares(offset)[offset]
        strides = {var: by for var, by in split_offset(offset).items() if var in self.unrolled and var not in irregular}
        places = {first := al.terms_of(offset)[1]}
        for var, stride in strides.items():
            places = {place + stride * trip for place in places for trip in range(self.unrolled[var])}
        key = load.buffer, al.linear([(offset, 1), *((var, -stride) for var, stride in strides.items())], -first)
        before = self.loaded.get(key, set())
        self.loaded[key] = before | places
        return len(places - before) / prod(trips for var, trips in self.unrolled.items() if var not in irregular)

    def _access(self, done: _Stretch, access: Load, lanes: int, is_store: bool = False) -> None:
        if access.buffer.space is Space.REGISTERS:
            return
        work, nbytes = done.work, lanes * access.buffer.dtype.itemsize
        share = 1 if is_store else self._new_share(access)
        phases = _phases((np.atleast_1d(self._evaluate(access.offset)) * access.buffer.dtype.itemsize).tolist(), nbytes)
        addressing = sum(own for node, own in self._shares(access.offset).items() if isinstance(node, Op))
        work.addressing += addressing * share
        done.code += (1 + addressing / 2) * share
        if access.buffer.space is Space.SHARED:
            # A wide access is aligned, so its first word stands for all.
            banks = (Counter(word % _BANKS for word in {start // 4 for start in each}) for each in phases)
            work.wavefronts += sum(max(each.values()) for each in banks) * share
            work.shared_accesses += share
            done.words += 0 if is_store else max(nbytes / 4, 1) * share
            return
        sectors = len({start // SECTOR_BYTES for each in phases for start in each})
        work.lines += sum(len({start // _LINE_BYTES for start in each}) for each in phases) * share
        work.global_accesses += share
        if is_store:
            work.stored_sectors += sectors
        else:
            work.loaded_sectors += sectors * share
            work.loaded_words += max(nbytes / 4, 1) * share
            done.words += max(nbytes / 4, 1) * share

    def _evaluate(self, index: Expr) -> Array:
        def visit(node: Expr, operands: list[Array]) -> Array:
            if isinstance(node, Sum):
                return np.asarray(sum(map(np.multiply, operands, node.factors)) + node.constant)
            if isinstance(node, Op) and node.name in _INDEX_OPERATIONS and not node.dtype.is_float:
                return np.asarray(_INDEX_OPERATIONS[node.name](*operands))
            if isinstance(node, Load):  # index data: far apart wherever the threads read different elements
                return self.held.get(node.buffer, np.asarray(operands[0] * 37 % 509))
            if isinstance(node, Op) and (node.dtype.is_float or node.name == "select"):
                return np.asarray(sum(operands[node.name == "select" :]))
            known = isinstance(node, Const | Var) and abs(node.lo) < 2**62
            return self.values.get(node, np.asarray(node.lo if known else 0))

        with np.errstate(all="ignore"):
            return fold(index, visit)


def _phases(starts: list[int], nbytes: int) -> list[list[int]]:
    """The threads' addresses, in the lots that are served together: 128 bytes, or twice that if neighbours agree."""
    starts = starts * WARP if len(starts) == 1 else starts
    agree = any(all(starts[at] == starts[at & ~bit] for at in range(len(starts))) for bit in (1, 2))
    threads = _LINE_BYTES // nbytes * (2 if agree else 1)
    return [starts[first : first + threads] for first in range(0, len(starts), threads)]


_INDEX_OPERATIONS: dict[str, Callable[..., Array]] = {
    "div": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "mul": np.multiply,
    "confine": np.mod,
    "cast": np.asarray,
    "lt": np.less,
    "eq": np.equal,
}
