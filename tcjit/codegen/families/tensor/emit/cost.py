"""A rough model of a tensor-core kernel's cycles. Like the tiled family's, it only ranks schedules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tcjit.codegen.cost.gpu import SCHEDULERS, SPARE_REGISTERS
from tcjit.codegen.cost.limits import REGISTER_FILE, check_kernel, register_budget
from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.families.tensor.emit.block_shape import GROUP, BlockShape, has_wgmma
from tcjit.codegen.families.tensor.emit.copies import bulk_view
from tcjit.codegen.families.tensor.emit.swizzle import SwizzledTile
from tcjit.codegen.families.tensor.match.contraction import Contraction
from tcjit.codegen.families.tensor.match.operands import global_loads
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.errors import ScheduleError
from tcjit.lang.dtypes import DType
from tcjit.support.integers import ceil_div

# Multiply-adds that a multiprocessor sustains in a cycle: of 16-bit operands, and by compute capability of others.
_WGMMA_RATE, _MMA_RATES, _OTHER_MMA_RATE = 2048, {(8, 0): 900, (9, 0): 1100, (10, 0): 1100}, 450
_DOUBLE_MMA_RATES, _PLAIN_DOUBLE_RATES, _OTHER_DOUBLE_RATE = {(8, 0): 64, (9, 0): 128, (10, 0): 64}, {(8, 0): 32}, 2
_SHARED_BYTES_PER_CYCLE, _CACHE_BYTES_PER_CYCLE = 128, 56
_EXPOSED_ARITHMETIC, _EXPOSED_TRAFFIC = 0.5, 0.3
_BARRIER_CYCLES, _COPY_CYCLES, _START_CYCLES = 80, 900, 1200
_ASYNC_COPY_INSTRUCTIONS, _ELEMENT_INSTRUCTIONS, _PIECE_INSTRUCTIONS = 5, 8, 2
_SECTORS_PER_CYCLE = 2
_SPILLING_SLOWDOWN = 2


def multiply_rate(dtype: DType, device: DeviceModel, uses_wgmma: bool) -> float:
    if dtype is DType.FLOAT64:
        return _DOUBLE_MMA_RATES.get(device.compute_capability, _OTHER_DOUBLE_RATE)
    halves = _WGMMA_RATE if uses_wgmma else _MMA_RATES.get(device.compute_capability, _OTHER_MMA_RATE)
    return halves * 2 / dtype.itemsize


def advantage(contraction: Contraction, device: DeviceModel) -> float:
    """How many times as fast as ordinary arithmetic the tensor cores could at best be."""
    dtype, capability = contraction.dtype, device.compute_capability
    plain = 128 if dtype.is_float and capability != (8, 0) else 64
    if dtype is DType.FLOAT64:
        plain = _PLAIN_DOUBLE_RATES.get(capability, 64 if capability in _DOUBLE_MMA_RATES else _OTHER_DOUBLE_RATE)
    return (
        multiply_rate(dtype, device, has_wgmma(device)) / max(len(each.pairs) for each in contraction.products) / plain
    )


def data_bytes(contraction: Contraction) -> int:
    targets = [each.target for each in contraction.epilogue.writes]
    loads = global_loads([*(each.value for each in contraction.operands), *contraction.epilogue.values, *targets])
    return sum(buffer.nbytes for buffer in {each.buffer for each in loads})


@dataclass
class StepCost:
    """What one block does between two barriers, in cycles of the unit that does it."""

    shape: BlockShape
    device: DeviceModel
    tensor: float = 0
    shared: float = 0
    cache: float = 0
    issue: float = 0
    serial: float = 0  # arithmetic that the block's own products cannot overlap
    stall: float = 0

    def multiply(self, columns: int, depth: int, dtype: DType, left_is_shared: bool = True, times: float = 1) -> None:
        shape, itemsize = self.shape, dtype.itemsize
        self.tensor += times * shape.rows * columns * depth / multiply_rate(dtype, self.device, shape.uses_wgmma)
        readers = shape.rows // (16 * GROUP) if shape.uses_wgmma else shape.row_warps
        lines = readers * columns + left_is_shared * shape.rows * shape.column_warps
        self.shared += times * lines * depth * itemsize / _SHARED_BYTES_PER_CYCLE

    def copy(self, tile: SwizzledTile, times: float = 1) -> None:
        elements, operand = times * tile.outer * tile.inner, tile.operand
        nbytes, row_bytes = elements * operand.dtype.itemsize, tile.inner * operand.dtype.itemsize
        self.shared += nbytes / _SHARED_BYTES_PER_CYCLE / 2
        self.cache += nbytes / _CACHE_BYTES_PER_CYCLE * max(96 / row_bytes, 1)
        self.cache += elements / _SECTORS_PER_CYCLE * operand.is_scattered
        if operand.in_registers:
            taken, pieces = elements * self.shape.column_warps, operand.split.count if operand.split else 0
            self.serial += taken * (1 + _PIECE_INSTRUCTIONS * pieces) / WARP / SCHEDULERS
            self.shared += taken * operand.dtype.itemsize / _SHARED_BYTES_PER_CYCLE
        if not operand.async_lanes:
            self.issue += elements * _ELEMENT_INSTRUCTIONS / WARP / SCHEDULERS
            self.cache += elements / WARP * 4
            self.stall += _COPY_CYCLES
        elif not (self.shape.bulk_copy and bulk_view(operand)):
            # A thread's copies into a transposed tile differ in depth, which takes a division for each of its axes.
            each = _ASYNC_COPY_INSTRUCTIONS * (len(operand.depth.axes) if operand.is_transposed else 1)
            self.issue += elements / operand.async_lanes * each / WARP / SCHEDULERS
            self.cache += elements / operand.async_lanes / WARP * 2

    def compute(self, instructions_per_element: float, times: float = 1) -> None:
        self.serial += times * self.shape.rows * self.shape.columns * instructions_per_element / WARP / SCHEDULERS


def timed(
    kernel: DeviceKernel,
    step: StepCost,
    steps: int,
    tiles: int,
    per_tile: float,
    lag: int,
    hides_start: bool,
    nbytes: int,
) -> DeviceKernel:
    """The kernel with its estimate, if it keeps the device's limits. `per_tile` is the cycles of an epilogue."""
    shape, device = step.shape, step.device
    check_kernel(kernel, device)
    wanted = kernel.live_registers + SPARE_REGISTERS
    if wanted - kernel.spillable_registers > register_budget(kernel) + 8:
        raise ScheduleError(
            f"it needs about {wanted} registers for each thread, and the limit is {register_budget(kernel)}"
        )
    fitting = (device.shared_bytes + 1024) // (kernel.shared_bytes + 1024)
    if fitting < shape.blocks_per_processor:
        raise ScheduleError(f"shared memory has room for {fitting} such blocks on a multiprocessor")
    own_tiles = ceil_div(tiles, device.processors)
    room = max(REGISTER_FILE // (min(wanted + 24, register_budget(kernel)) * shape.threads), 1)
    resident = min(fitting, room, own_tiles, ceil_div(kernel.block.extent, device.processors))
    # Arithmetic and traffic are never hidden whole, not even by other blocks' products.
    busy = _overlapped([step.tensor, step.shared, step.cache, step.issue + step.serial])
    busy += _EXPOSED_ARITHMETIC * min(step.tensor, step.serial) + _EXPOSED_TRAFFIC * step.cache
    busy *= _SPILLING_SLOWDOWN if wanted > register_budget(kernel) + 8 else 1
    is_continuous = shape.uses_wgmma and not step.serial
    alone = max(busy * max(SCHEDULERS * WARP / shape.threads, 1), step.tensor + step.serial + step.stall)
    alone = _overlapped([alone + _BARRIER_CYCLES * (not is_continuous), _COPY_CYCLES / (shape.stages - lag - 0.5)])
    start = _START_CYCLES / (own_tiles if hides_start else 1)
    latency = ceil_div(own_tiles, resident) * (steps * alone + per_tile + start)
    memory = nbytes * device.clock_mhz / (device.bandwidth_gb_s * 1000) * (nbytes > device.cache_bytes * 0.6)
    work = own_tiles * (steps * busy + per_tile / 2)
    units = {"the tensor cores": step.tensor, "shared memory": step.shared, "the L2 cache": step.cache}
    units["instructions"] = step.issue + step.serial
    # The latency includes a block's own work, so it is the limit only where it is well above that.
    limits = {max(units, key=units.__getitem__): work, "latency": latency / 1.25, "memory bandwidth": memory}
    limit = max(limits, key=limits.__getitem__)
    return replace(kernel, cycles=_overlapped([max(work, latency), memory]), limit=limit)


def _overlapped(bounds: Sequence[float]) -> float:
    return float(sum(bound**6 for bound in bounds) ** (1 / 6))
