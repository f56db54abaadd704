"""A rough model of how long a kernel takes on a GPU. It only ranks schedules; the tuner measures them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

from tcjit.codegen.cost.cpu import cpu_cycles
from tcjit.codegen.cost.limits import REGISTER_FILE, register_budget
from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.ir.algebra import TRUE
from tcjit.codegen.ir.expr import Buffer, Const, Expr, Load, Op, Space, Sum, Var
from tcjit.codegen.ir.footprint import SECTOR_BYTES
from tcjit.codegen.ir.instruction_count import instruction_count
from tcjit.codegen.ir.statements import Assign, Atomic, Barrier, DeviceKernel, For, If, Move, Statement, Store
from tcjit.lang.dtypes import Array
from tcjit.support.graph import fold, walk

_LAUNCH_US = 1.2
_LINE_BYTES, _BANKS = 128, 32
_RAGGED_STORE_BYTES = 160  # what a sector costs in memory time when two blocks write parts of it
SCHEDULERS = 4
_ATOMIC_SECTORS_PER_CYCLE, _SAME_SECTOR_CYCLES = 32, 4  # for the whole device
SPARE_REGISTERS = 24
_CACHE_BYTES_PER_CYCLE = 28  # from L2 to one multiprocessor
_CACHE_CYCLES, _MEMORY_CYCLES, _SHARED_CYCLES, _BARRIER_CYCLES, _BLOCK_START_CYCLES = 350, 900, 30, 40, 300


def estimate_us(kernels: Sequence[DeviceKernel], device: DeviceModel) -> float:
    cycles = _cycles if device.is_gpu else cpu_cycles
    return sum(_LAUNCH_US + cycles(kernel, device) / device.clock_mhz for kernel in kernels)


@dataclass
class _Work:
    """What one warp does."""

    instructions: float = 0
    wavefronts: float = 0  # passes through the L1 cache and shared memory
    waits: float = 0  # for global memory, one after another
    stalls: float = 0  # other cycles of latency
    atomic_cycles: float = 0  # for which it occupies the whole device's atomic units
    loading: int = 0  # the length of the chain of global loads that has been issued but not waited for

    def add(self, other: "_Work", times: float) -> None:
        self.instructions += other.instructions * times
        self.wavefronts += other.wavefronts * times
        self.waits += other.waits * times
        self.stalls += other.stalls * times
        self.atomic_cycles += other.atomic_cycles * times
        self.loading = max(self.loading, other.loading)

    def wait(self) -> "_Work":
        self.waits, self.loading = self.waits + self.loading, 0
        return self


def _cycles(kernel: DeviceKernel, device: DeviceModel) -> float:
    if kernel.cycles is not None:
        return kernel.cycles
    work = _Warp(kernel).run(kernel.body).wait()
    warps, blocks = ceil(kernel.thread.extent / WARP), ceil(kernel.block.extent / device.processors)
    wanted = kernel.live_registers + SPARE_REGISTERS
    registers = min(wanted, register_budget(kernel))
    room = [REGISTER_FILE // (registers * warps * WARP), device.threads_per_processor // (warps * WARP), 32]
    resident = max(min(*room, (device.shared_bytes + 1024) // (kernel.shared_bytes + 1024), blocks), 1)

    data_bytes = sum(each.nbytes for each in kernel.parameters if isinstance(each, Buffer))
    data_bytes = min(data_bytes, kernel.traffic.nbytes * kernel.block.extent)
    cached = data_bytes < device.cache_bytes * 0.6
    data_bytes += kernel.traffic.ragged_stores * kernel.block.extent * _RAGGED_STORE_BYTES
    if kernel.traffic.reread_bytes * resident * device.processors > device.cache_bytes:
        data_bytes += kernel.traffic.reread_bytes * kernel.block.extent
    spill = max(wanted - 8 - registers, 0) / registers
    issue = blocks * warps * work.instructions * (1 + 4 * spill) / SCHEDULERS
    latency = work.waits * (_CACHE_CYCLES if cached else _MEMORY_CYCLES) + work.stalls + _BLOCK_START_CYCLES
    bounds = [
        issue,
        kernel.block.extent * warps * work.atomic_cycles,
        blocks * warps * work.wavefronts,
        blocks * kernel.traffic.nbytes / _CACHE_BYTES_PER_CYCLE,
        0 if cached else data_bytes * device.clock_mhz / (device.bandwidth_gb_s * 1000),
        ceil(blocks / resident) * (latency + 1.5 * work.instructions),
    ]
    # The units never overlap perfectly, so the time is somewhat above the largest of their bounds.
    return float(sum(bound**2.5 for bound in bounds) ** 0.4)


class _Warp:
    """Follows the first warp of a block through one pass of each loop."""

    def __init__(self, kernel: DeviceKernel) -> None:
        self.values: dict[Expr, Array] = {kernel.thread: np.arange(min(kernel.thread.extent, WARP))}

    def run(self, body: Sequence[Statement]) -> _Work:
        work = _Work()
        for statement in body:
            match statement:
                case Assign(var, value):
                    self.values[var] = self._evaluate(value)
                    work.instructions += 4
                case Store(target, value):
                    work.instructions += instruction_count([value])
                    work.stalls += _SHARED_CYCLES / 4 * any(_is_shuffle(node) for node in walk([value]))
                    for access in (target, *(node for node in walk([value]) if isinstance(node, Load))):
                        self._access(work, access, 1)
                case Move(target, source, lanes):
                    self._access(work, target, lanes)
                    self._access(work, source, lanes)
                    work.instructions += (statement.condition is not TRUE) * (1 + lanes / 2)
                    if source.buffer.space is Space.GLOBAL:
                        chain = sum(isinstance(node, Load) for node in walk([source.offset])) + 1
                        work.loading = max(work.loading, min(chain, 2))
                case Atomic():
                    self._atomic(work, statement)
                case For(unrolled=True):
                    work.add(self.run(statement.body), statement.trips)
                case For():
                    inner = self.run(statement.body).wait()
                    inner.instructions += 6
                    inner.stalls += _SHARED_CYCLES
                    work.wait().add(inner, statement.trips)
                case If(condition, first, second):
                    work.instructions += 1
                    masks = self._evaluate(condition)
                    work.add(self.run(first), 0.8 if second else 1 if masks.ndim == 0 or masks.any() else 0.5)
                    work.add(self.run(second), 0.2)
                case Barrier():
                    work.wait().stalls += _BARRIER_CYCLES
        return work

    def _atomic(self, work: _Work, atomic: Atomic) -> None:
        target, buffer = atomic.target, atomic.target.buffer
        work.instructions += instruction_count([atomic.value]) + 2
        # Only integers have atomic instructions in shared memory. A float takes a loop, of a read and a swap.
        for _ in range(4 if buffer.space is Space.SHARED and buffer.dtype.is_float else 1):
            self._access(work, target, atomic.lanes)
        if buffer.space is Space.GLOBAL:
            sectors = np.unique(self._evaluate(target.offset) * buffer.dtype.itemsize // SECTOR_BYTES).size
            crowding = _SAME_SECTOR_CYCLES * _LINE_BYTES / max(buffer.nbytes, _LINE_BYTES)
            work.atomic_cycles += sectors * max(1 / _ATOMIC_SECTORS_PER_CYCLE, crowding)

    def _access(self, work: _Work, access: Load, lanes: int) -> None:
        if access.buffer.space is Space.REGISTERS:
            return
        itemsize = access.buffer.dtype.itemsize
        starts = set((np.atleast_1d(self._evaluate(access.offset)) * itemsize).tolist())
        if access.buffer.space is Space.GLOBAL:
            passes = len({start // _LINE_BYTES for start in starts})
        else:
            words = {start // 4 + word for start in starts for word in range(max(lanes * itemsize // 4, 1))}
            passes = int(np.bincount([word % _BANKS for word in words]).max())
        work.wavefronts += max(passes, lanes * itemsize / 8, 1)
        work.instructions += 1 if access.buffer.space is Space.SHARED else 2

    def _evaluate(self, index: Expr) -> Array:
        def visit(node: Expr, operands: list[Array]) -> Array:
            if isinstance(node, Sum):
                return np.asarray(sum(map(np.multiply, operands, node.factors)) + node.constant)
            if isinstance(node, Op) and node.name in _INDEX_OPERATIONS and not node.dtype.is_float:
                return np.asarray(_INDEX_OPERATIONS[node.name](*operands))
            if isinstance(node, Load):  # index data: far apart wherever the threads read different elements
                return np.asarray(operands[0] * 37 % 509)
            known = isinstance(node, Const | Var) and abs(node.lo) < 2**62
            return self.values.get(node, np.asarray(node.lo if known else 0))

        with np.errstate(all="ignore"):
            return fold(index, visit)


def _is_shuffle(node: Expr) -> bool:
    return isinstance(node, Op) and node.name == "shuffle_xor"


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
