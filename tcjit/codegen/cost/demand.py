"""What a GPU kernel asks of each unit of the hardware, counted by following one warp through its loop IR."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, prod

from tcjit.codegen.cost.addresses import LINE_BYTES, Lanes, evaluate, partial_sectors, sectors_and_lines, wavefronts
from tcjit.codegen.cost.limits import register_budget
from tcjit.codegen.device import WARP
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr, Load, Op, Space, Var
from tcjit.codegen.ir.footprint import irregular_variables, split_offset, unconfined
from tcjit.codegen.ir.instruction_count import instructions_of, slow_path_of
from tcjit.codegen.ir.statements import (
    Assign,
    Atomic,
    Barrier,
    DeviceKernel,
    For,
    If,
    Move,
    Statement,
    Store,
    expressions_of,
    statements_in,
)
from tcjit.lang.program import Reducer
from tcjit.support.memo import remembered

_Nest = tuple[tuple[Var, int], ...]  # unrolled loops, with their trips

_RARE = 0.02  # how often a test that is expected to fail holds
_POLLS = 8  # until the slowest of the blocks that are waited for has published


@dataclass
class Work:
    """What one warp does."""

    arithmetic: float = 0  # instructions
    skipped: float = 0  # of those, by the average warp
    assignments: float = 0  # of index variables
    addressing: float = 0  # operations in subscripts that cannot fold into an address
    iterations: float = 0  # of loops that are not unrolled
    global_accesses: float = 0
    shared_accesses: float = 0
    wavefronts: float = 0  # passes through shared memory
    lines: float = 0  # of the L1 cache, that global accesses touch
    loaded_sectors: float = 0
    stored_sectors: float = 0
    partial_sectors: float = 0  # of those: the L2 cache takes as long for each as for a whole one
    loaded_words: float = 0  # by one thread, from global memory
    atomic_sectors: float = 0
    crowded_sectors: float = 0  # those that another warp's atomics would hit as well, on average
    waits: float = 0  # for global memory, one after another
    barriers: float = 0
    cluster_barriers: float = 0
    shuffles: float = 0
    branches: float = 0  # past slow paths, as in a division: each ends the overlap of a thread's instructions

    def leave_to(self, share: float) -> None:
        """Only this share of a block's warps does the work."""
        self.partial_sectors *= share
        self.skipped += (self.arithmetic - self.skipped) * (1 - share)

    def add(self, other: "Work", times: float) -> None:
        own = vars(self)
        for name, amount in vars(other).items():
            if amount:
                own[name] += amount * times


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
    whole.work.waits += _POLLS * len(warp.awaited)
    data_bytes = sum(each.nbytes for each in _buffers_of(kernel) if each.space is Space.GLOBAL)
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


def _buffers_of(kernel: DeviceKernel) -> set[Buffer]:
    """Those of `kernel.parameters`, and more, from what following the warp has remembered."""
    found = {each.buffer for each in kernel.tensor_maps}
    for value in {value for statement in statements_in(kernel.body) for value in expressions_of(statement)}:
        if isinstance(value, Load):
            found.add(value.buffer)
            value = value.offset
        found.update(_loaded_buffers(value))
    return found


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
        # Variables, and what each thread's registers hold, which may become subscripts.
        self.values: dict[Expr | Buffer, Lanes] = {kernel.thread: tuple(range(min(kernel.thread.extent, WARP)))}
        self.varies: dict[Buffer, frozenset[Var]] = {}  # the unrolled loops around the last write of some registers
        self.unrolled: dict[Var, int] = {}  # the trips of those around the current statement
        self.loaded: dict[tuple[Buffer, Expr], frozenset[int]] = {}  # since the last barrier or branch
        self.awaited: set[Load] = set()  # from other blocks: however few warps ask, the rest wait for them

    def run(self, body: Sequence[Statement]) -> _Stretch:
        done = _Stretch()
        for statement in body:
            match statement:
                case Assign(var, value):
                    self.values[var] = evaluate(value, self.values)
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
                    masks, before = evaluate(condition, self.values), dict(self.loaded)
                    share = 0.8 if second else 1 if not isinstance(masks, tuple) or any(masks) else 0.5
                    is_rare = (
                        isinstance(condition, Op) and condition.name == "expected" and al.FALSE in condition.operands
                    )
                    inner = self.run(first)
                    inner.work.leave_to(self._leading_warps(condition))
                    done.add(inner, _RARE if is_rare else share, share)
                    self.loaded = before
                    done.add(self.run(second), 0.2, 0.2)
                case Barrier(blocks):
                    done.wait().work.barriers += 1
                    done.work.waits += blocks > 1  # it goes to other multiprocessors and back
                    done.work.cluster_barriers += blocks > 1
                    self.loaded = {}
        return done

    def _leading_warps(self, condition: Expr) -> float:
        """The share of a block's warps that have a thread of rank 0, in each rank that the condition tests."""
        match condition:
            case Op(name="and"):
                return prod(map(self._leading_warps, condition.operands))
            case Op(name="eq", operands=(Var() as rank, al.ZERO)) if isinstance(own := self.values.get(rank), tuple):
                return min(len(set(own)) / (rank.hi + 1), 1)
        return 1

    def _shares(self, value: Expr) -> Mapping[Expr, float]:
        return _shares(value, tuple(self.unrolled.items()), tuple(map(self.varies.get, _loaded_buffers(value))))

    def _compute(self, done: _Stretch, value: Expr) -> None:
        for node, share in self._shares(value).items():
            if isinstance(node, Load):
                self._access(done, node, 1)
            elif isinstance(node, Op):
                done.work.arithmetic += (count := instructions_of(node) * share)
                done.work.shuffles += node.name == "shuffle_xor"
                done.work.branches += bool(slow_path_of(node)) * share
                done.code += count + slow_path_of(node) * share

    def _move(self, done: _Stretch, move: Move) -> None:
        self._access(done, move.target, move.lanes, is_store=True)
        self._access(done, move.source, move.lanes)
        done.work.arithmetic += (move.condition is not al.TRUE) * (1 + move.lanes / 2)
        if move.target.buffer.space is Space.REGISTERS:
            self.varies[move.target.buffer] = frozenset(self.unrolled)
            self.values[move.target.buffer] = evaluate(move.source, self.values)
        if move.source.buffer.space is Space.GLOBAL:
            is_gather = bool(_loaded_buffers(move.source.offset))
            done.loading = max(done.loading, 2 if is_gather else 1)
        if move.awaits:
            self.awaited.add(move.source)

    def _atomic(self, done: _Stretch, atomic: Atomic) -> None:
        target, buffer = atomic.target, atomic.target.buffer
        self._compute(done, atomic.value)
        # Only integers have atomic instructions in shared memory. A float takes a loop, of a read and a swap.
        for _ in range(4 if buffer.space is Space.SHARED and buffer.dtype.is_float else 1):
            self._access(done, target, atomic.lanes, is_store=True, is_plain=atomic.reducer is Reducer.ANY)
        if buffer.space is Space.GLOBAL and atomic.reducer is not Reducer.ANY:
            sectors = sectors_and_lines(evaluate(target.offset, self.values), buffer.dtype.itemsize, 1)[0]
            done.work.atomic_sectors += sectors
            done.work.crowded_sectors += sectors * LINE_BYTES / max(buffer.nbytes, LINE_BYTES)

    def _new_share(self, load: Load) -> float:
        """Of a load's unrolled copies, those whose address has not been loaded yet."""
        offset = unconfined(load.offset)
        if _loaded_buffers(offset):
            return self._shares(offset)[offset]
        common, places, copies = _places(offset, tuple(self.unrolled.items()))
        before = self.loaded.get((load.buffer, common), frozenset())
        self.loaded[load.buffer, common] = before | places
        return len(places - before) / copies

    def _access(self, done: _Stretch, access: Load, lanes: int, is_store: bool = False, is_plain: bool = True) -> None:
        if access.buffer.space is Space.REGISTERS:
            return
        work, nbytes = done.work, lanes * access.buffer.dtype.itemsize
        share = 1 if is_store else self._new_share(access)
        place = evaluate(access.offset, self.values), access.buffer.dtype.itemsize, lanes
        addressing = sum(own for node, own in self._shares(access.offset).items() if isinstance(node, Op))
        work.addressing += addressing * share
        done.code += (1 + addressing / 2) * share
        if access.buffer.space is Space.SHARED:
            work.wavefronts += wavefronts(*place) * share
            work.shared_accesses += share
            done.words += 0 if is_store else max(nbytes / 4, 1) * share
            return
        sectors, lines = sectors_and_lines(*place)
        work.lines += lines * share
        work.global_accesses += share
        if is_store:
            work.stored_sectors += sectors
            work.partial_sectors += partial_sectors(*place) if is_plain else 0
        else:
            work.loaded_sectors += sectors * share
            work.loaded_words += max(nbytes / 4, 1) * share
            done.words += max(nbytes / 4, 1) * share


@remembered
def _loaded_buffers(value: Expr) -> Sequence[Buffer]:
    return [node.buffer for node in al.nodes_of(value) if isinstance(node, Load)]


@remembered
def _shares(value: Expr, unrolled: _Nest, varies: tuple[frozenset[Var] | None, ...]) -> Mapping[Expr, float]:
    """For each node but a leaf, the share of the unrolled copies in which it is a new value."""
    moving, counters = dict(zip(_loaded_buffers(value), varies, strict=True)), dict(unrolled)
    used: dict[Expr, frozenset[Expr]] = {}
    for node in al.nodes_of(value):
        own = moving[node.buffer] or () if isinstance(node, Load) else [node] if node in counters else ()
        used[node] = frozenset(own).union(*map(used.__getitem__, node.operands))
    return {node: 1 / prod(n for var, n in unrolled if var not in own) for node, own in used.items() if node.operands}


@remembered
def _places(offset: Expr, unrolled: _Nest) -> tuple[Expr, frozenset[int], int]:
    """What the unrolled copies of an offset have in common, the constants that they add, and how many add one."""
    trips, irregular = dict(unrolled), irregular_variables(offset)
    strides = {var: by for var, by in split_offset(offset).items() if var in trips and var not in irregular}
    places = {first := al.terms_of(offset)[1]}
    for var, stride in strides.items():
        places = {place + stride * trip for place in places for trip in range(trips[var])}
    common = al.linear([(offset, 1), *((var, -stride) for var, stride in strides.items())], -first)
    return common, frozenset(places), prod(count for var, count in unrolled if var not in irregular)
