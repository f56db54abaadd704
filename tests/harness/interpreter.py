"""Runs a GPU kernel's loop IR in NumPy, with every thread of the grid in lockstep.

It fails on what would be silent on a GPU: an access out of bounds or misaligned, a read of unwritten memory, a race
between barriers, a barrier or shuffle that only some threads reach, and a value outside its claimed bounds.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from tcjit.codegen.device import WARP
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir import statements
from tcjit.codegen.ir.expr import Buffer, Const, Load, Space, Sum, Var
from tcjit.codegen.translate.sizes import as_size
from tcjit.lang import numerics, philox
from tcjit.lang.program import Reducer
from tcjit.support.graph import walk

NOBODY, SEVERAL, ATOMICS = -1, -2, -3
FIRST_BLOCK = -4  # and on down: one of a block's threads wrote a global element before a barrier


class KernelFault(AssertionError):
    pass


def require(condition, message):
    if condition is not True and np.count_nonzero(condition) < np.size(condition):
        raise KernelFault(message)


def _of_active(values, active):
    values = np.asarray(values)
    return values[active] if values.shape == active.shape else np.full(np.count_nonzero(active), values)


def _wherever(active, holds):
    return bool(np.all(holds)) or holds | ~active


def _is_multiple(values, of):
    """NumPy's remainder is many times slower than a mask."""
    if of == 1:
        return True
    return (values & of - 1 if of.bit_count() == 1 and np.result_type(values) == np.int64 else values % of) == 0


@lru_cache(maxsize=4096)
def _in_order(expr):
    return list(walk([expr]))


@dataclass
class Memory:
    """`values[origin]` is at the pointer, whose address is `address`. Only `usable` elements belong to the tensor."""

    values: np.ndarray
    origin: int = 0
    address: int = 0
    usable: np.ndarray | None = None
    written: np.ndarray | None = None

    @staticmethod
    def blank(size, dtype):
        return Memory(np.zeros(size, dtype), written=np.zeros(size, bool))


def run_kernel(kernel, arguments, blocks=None):
    """`arguments` has a Memory or a number for each parameter's name."""
    blocks = as_size(al.length(kernel.block)).evaluate(arguments) if blocks is None else blocks
    require(al.length(kernel.block).lo <= blocks <= kernel.block.extent, "wrong grid")
    grid = _Grid(kernel, arguments, blocks)
    if any(isinstance(each, statements.Instruction) for each in statements.statements_in(kernel.body)):
        from tests.harness.tensor_cores import run_blocks

        run_blocks(grid)
    else:
        grid.run(kernel.body, np.ones(grid.ids.size, bool))
        require(not any(each.any() for each in grid.lent.values()), "a block may end while a peer reads its memory")


class _Grid:
    def __init__(self, kernel, arguments, blocks):
        self.kernel, self.blocks = kernel, blocks
        self.execute = None  # runs a tensor-core instruction
        self.ids = np.arange(blocks * kernel.thread.extent)
        self.block, self.thread = np.divmod(self.ids, kernel.thread.extent)
        self.variables = {kernel.block.name: self.block, kernel.thread.name: self.thread}
        self.memories, self.writers, self.readers, self.shared_extents = {}, {}, {}, {}
        self.publishers = {}  # the block that made the last atomic on each element
        barriers = (each for each in statements.statements_in(kernel.body) if isinstance(each, statements.Barrier))
        [self.cluster] = {each.blocks for each in barriers} - {1} or {1}
        require(blocks % self.cluster == 0, "the grid is not made of whole clusters")
        self.published, self.lent = (
            {},
            {},
        )  # what the cluster's last barrier made visible, and what peers read since
        for parameter in kernel.parameters:
            given = arguments[parameter.name]
            if isinstance(parameter, Buffer):
                self._track(parameter, given)
            else:
                require(parameter.dtype.is_float or parameter.lo <= given <= parameter.hi, "a size leaves its bucket")
                self.variables[parameter.name] = np.array(given, parameter.dtype.numpy)

    def _track(self, buffer, memory):
        self.memories[buffer] = memory
        if buffer.space is not Space.REGISTERS:
            self.writers[buffer] = np.full(memory.values.size, NOBODY)
            self.readers[buffer] = np.full(memory.values.size, NOBODY)

    def run(self, body, active):
        for statement in body if active.any() else ():
            match statement:
                case statements.Declare(buffer, offset_bytes):
                    self._declare(buffer, offset_bytes)
                case statements.Assign(var, value):
                    self._assign(var, self.value(value, active), active)
                case statements.Store(target, value):
                    self._store(target, self.value(target.offset, active), self.value(value, active), active)
                case statements.Move(target, source, peer=peer) if peer:
                    values = self._load_peer(source, self.value(peer, active), active)
                    self._store(target, self.value(target.offset, active), values, active)
                case statements.Move(awaits=True):
                    self._await(statement, active)
                case statements.Move(condition=condition) if condition is not al.TRUE:
                    self.run([replace(statement, condition=al.TRUE)], active & self.value(condition, active))
                case statements.Move(target, source, lanes):
                    to, origin = self.value(target.offset, active), self.value(source.offset, active)
                    self._check_alignment(target.buffer, to, lanes, active)
                    self._check_alignment(source.buffer, origin, lanes, active)
                    for lane in range(lanes):
                        self._store(target, to + lane, self._load(source, origin + lane, active), active)
                case statements.Prefetch(source):
                    self._positions(source.buffer, self.value(source.offset, active), active)
                case statements.Atomic():
                    self._atomic(statement, active)
                case statements.For(var, start, stop, trips, _, inner):
                    first, end = self.value(start, active), self.value(stop, active)
                    trips = np.where(active, end - first, 0).max() if statement.is_ragged else trips
                    require(_wherever(active, end - first <= trips), "a loop makes more trips than it says")
                    for trip in range(trips):
                        goes_on = first + trip < end
                        running = active if goes_on.all() else active & goes_on
                        self._assign(var, first + trip, running)
                        self.run(inner, running)
                case statements.If(condition, first, second):
                    holds = self.value(condition, active)
                    self.run(first, active & holds)
                    self.run(second, active & ~holds)
                case statements.Barrier(blocks):
                    self._barrier(active)
                    if blocks > 1:
                        self._cluster_barrier(active)
                case statements.Instruction():
                    self.execute(statement, active)

    def _declare(self, buffer, offset_bytes):
        if buffer.space is Space.REGISTERS:
            self._track(buffer, Memory.blank(buffer.size * self.ids.size, buffer.dtype.numpy))
        elif buffer not in self.memories:
            mine = range(offset_bytes, offset_bytes + buffer.nbytes)
            require(mine.stop <= self.kernel.shared_bytes, f"{buffer.name} lies outside shared memory")
            require([mine.stop <= r.start or r.stop <= mine.start for r in self.shared_extents.values()], "overlap")
            self.shared_extents[buffer] = mine
            self._track(buffer, Memory.blank(buffer.size * self.blocks, buffer.dtype.numpy))
            self.memories[buffer].address = offset_bytes

    def _assign(self, var, values, active):
        fits = (var.lo <= values) & (values <= var.hi) & _is_multiple(values, var.multiple or 2**62)
        require(_wherever(active, fits), f"{var.name} leaves its bounds")
        self.variables[var.name] = values

    def _barrier(self, active):
        by_block = active.reshape(self.blocks, -1)
        require(by_block.all(1) == by_block.any(1), "only some threads reach a barrier")
        for buffer in self.shared_extents:
            for accessors in (self.writers, self.readers):
                accessors[buffer].reshape(len(by_block), -1)[by_block.all(1)] = NOBODY
        for writers in (self.writers[each] for each in self.kernel.written if each.space is Space.GLOBAL):
            has_met = (writers >= 0) & active[np.maximum(writers, 0)]
            writers[has_met] = FIRST_BLOCK - self.block[writers[has_met]]

    def _cluster_barrier(self, active):
        require(active.all(), "only some threads reach a cluster's barrier")
        self.published = {buffer: self.memories[buffer].written.copy() for buffer in self.shared_extents}
        self.lent = {buffer: np.zeros_like(written) for buffer, written in self.published.items()}

    def _load_peer(self, access, peer, active):
        buffer, values = access.buffer, np.zeros(active.shape, access.dtype.numpy)
        require((peer >= 0) & (peer < self.cluster), "a peer outside the cluster")
        positions = self._positions(buffer, self.value(access.offset, active), active)
        positions += buffer.size * (peer - self.block % self.cluster)[active]
        require(buffer in self.published and self.published[buffer][positions], f"a peer races on {buffer.name}")
        self.lent[buffer][positions], values[active] = True, self.memories[buffer].values[positions]
        return values

    def _await(self, move, active):
        buffer, origin = move.source.buffer, self.value(move.source.offset, active)
        self._check_alignment(buffer, origin, move.lanes, active)
        for lane in range(move.lanes):
            words, positions = np.zeros(active.shape, np.uint64), self._positions(buffer, origin + lane, active)
            words[active] = self.memories[buffer].values[positions]
            require(words[active] >> np.uint64(32) == 1, "a wait would never end")
            require(self.publishers[buffer][positions] < self.block[active], "a block waits for no earlier one")
            self._store(move.target, self.value(move.target.offset, active) + lane, words, active)

    def _check_alignment(self, buffer, offsets, lanes, active):
        if buffer.space is not Space.REGISTERS:
            addresses = self.memories[buffer].address + offsets * buffer.dtype.itemsize
            is_aligned = _is_multiple(addresses, lanes * buffer.dtype.itemsize)
            require(_wherever(active, is_aligned), f"misaligned access to {buffer.name}")

    def _positions(self, buffer, offsets, active):
        if buffer.space is Space.REGISTERS and not np.ndim(offsets) and active.all():
            require(0 <= int(offsets) < buffer.size, f"access outside {buffer.name}")
            return slice(int(offsets), None, buffer.size)
        memory, offsets = self.memories[buffer], _of_active(offsets, active)
        if buffer.space is Space.GLOBAL:
            positions = offsets + memory.origin
            require((positions >= 0) & (positions < memory.values.size), f"access outside {buffer.name}")
            require(memory.usable is None or memory.usable[positions], f"access between the elements of {buffer.name}")
            return positions
        require((offsets >= 0) & (offsets < buffer.size), f"access outside {buffer.name}")
        return offsets + buffer.size * (self.block if buffer.space is Space.SHARED else self.ids)[active]

    def _load(self, access, offsets, active):
        buffer, memory = access.buffer, self.memories[access.buffer]
        positions = self._positions(buffer, offsets, active)
        require(memory.written is None or memory.written[positions], f"read of unwritten {buffer.name}")
        # In an update in place, the last tile may read what its neighbour writes, and makes no use of that.
        if buffer in self.writers and not (buffer.space is Space.GLOBAL and buffer in self.kernel.written):
            who, writers, readers = self.ids[active], self.writers[buffer][positions], self.readers[buffer]
            own = (writers == who) & (buffer.space is Space.SHARED)
            require((writers == NOBODY) | own, f"read races with a write of {buffer.name}")
            before = readers[positions]
            readers[positions] = who
            readers[positions[(readers[positions] != who) | ((before != NOBODY) & (before != who))]] = SEVERAL
        if isinstance(positions, slice):
            return memory.values[positions].copy()
        values = np.zeros(active.shape, memory.values.dtype)
        values[active] = memory.values[positions]
        return values

    def _store(self, access, offsets, values, active):
        buffer, memory = access.buffer, self.memories[access.buffer]
        require(values.dtype == buffer.dtype.numpy, f"{values.dtype} is stored in {buffer.name}")
        positions = self._positions(buffer, offsets, active)
        if buffer in self.writers and buffer != statements.STATUS:
            who = self.ids[active]
            for others in (self.writers[buffer][positions], self.readers[buffer][positions]):
                is_own = (others == who) | (others == FIRST_BLOCK - self.block[who])
                require((others == NOBODY) | is_own, f"write races on {buffer.name}")
            self.writers[buffer][positions] = who
            require(self.writers[buffer][positions] == who, f"two threads write one element of {buffer.name}")
        if buffer in self.lent:
            require(~self.lent[buffer][positions], f"a write of {buffer.name} races with a peer's read")
            self.published[buffer][positions] = False
        memory.values[positions] = values if isinstance(positions, slice) else _of_active(values, active)
        if memory.written is not None:
            memory.written[positions] = True

    def _atomic(self, atomic, active):
        buffer, memory = atomic.target.buffer, self.memories[atomic.target.buffer]
        to = self.value(atomic.target.offset, active)
        self._check_alignment(buffer, to, atomic.lanes, active)
        for lane in range(atomic.lanes):
            term = al.load(atomic.value.buffer, al.add(atomic.value.offset, lane)) if lane else atomic.value
            values, positions = self.value(term, active), self._positions(buffer, to + lane, active)
            is_store = atomic.reducer is Reducer.ANY
            require(values.dtype == buffer.dtype.numpy and (is_store or buffer.dtype.bits >= 32), "a bad atomic")
            if is_store and memory.written is not None:
                memory.written[positions] = True
            require(memory.written is None or memory.written[positions], f"atomic on unwritten {buffer.name}")
            require(np.isin(self.writers[buffer][positions], (NOBODY, ATOMICS)), f"atomic races on {buffer.name}")
            require(self.readers[buffer][positions] == NOBODY, f"atomic races with a read of {buffer.name}")
            self.writers[buffer][positions] = ATOMICS
            self.publishers.setdefault(buffer, np.zeros(memory.values.size, int))[positions] = self.block[active]
            if is_store:
                memory.values[positions] = _of_active(values, active)
                continue
            with np.errstate(all="ignore"):
                numerics.UFUNCS[atomic.reducer].at(memory.values, positions, _of_active(values, active))

    def value(self, expr, active):
        def visit(node, operands):
            if isinstance(node, Const):
                return np.array(node.value if node.dtype.is_float else node.dtype.wrap(node.value), node.dtype.numpy)
            if isinstance(node, Var):
                return np.array(node.lo) if node.is_fixed else self.variables[node.name]
            if isinstance(node, Sum):
                return np.asarray(sum(map(np.multiply, operands, node.factors), node.constant))
            if isinstance(node, Load):
                return self._load(node, operands[0], active)
            if node.name == "shuffle_xor":
                require(operands[1] < WARP, "a shuffle leaves its warp")
                warps = self.block * 32 + self.thread // WARP
                require(np.isin(np.bincount(warps[active]), (0, WARP)), "a partial warp shuffles")
                return operands[0][np.where(active, self.ids - self.thread + (self.thread ^ operands[1]), 0)]
            if node.name == "any_in_warp":
                require(np.isin(active.reshape(-1, WARP).sum(1), (0, WARP)), "a partial warp votes")
                return np.repeat(operands[0].reshape(-1, WARP).any(1), WARP)
            if node.name == "confine":
                return np.where((operands[0] >= 0) & (operands[0] < operands[1]), operands[0], operands[1] - 1)
            if node.name == "order_key":
                bits, middle = operands[0].view(node.dtype.numpy), node.dtype.numpy.type(1 << node.dtype.bits - 1)
                return np.where(
                    np.isnan(operands[0]), node.hi, np.where(bits > middle, np.negative(bits), bits | middle)
                )
            if node.name == "pair":
                low, high = (np.asarray(each, np.float32).view(np.uint32).astype(np.uint64) for each in operands)
                return np.asarray(low | high << np.uint64(32))
            if node.name in ("pair_first", "pair_second"):
                shift = np.uint64(32 * (node.name == "pair_second"))
                return np.asarray(operands[0] >> shift).astype(np.uint32).view(np.float32)
            if node.name in ("rounded", "expected"):
                return operands[0]
            if node.name in ("shift_left", "shift_right"):
                require(~active | ((operands[1] >= 0) & (operands[1] < node.dtype.bits)), "a shift by too much")
            if node.name == "philox_key":
                return philox.next_key(*operands)
            if node.name == "philox_word":
                return np.asarray(np.choose(operands[3].astype(np.intp), philox.words(*operands[:3])))
            if node.name == "fast_exp2":
                return numerics.apply("exp2", operands, node.dtype)
            if node.name == "warp_uniform":
                require(operands[0] == operands[0][self.ids // WARP * WARP], "the lanes of a warp differ")
                return operands[0]
            return numerics.apply(node.name, operands, node.dtype)

        values = {}
        for node in _in_order(expr):
            values[node] = visit(node, [values[operand] for operand in node.operands])
        return values[expr]
