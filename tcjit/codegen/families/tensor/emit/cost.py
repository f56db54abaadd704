"""A rough model of a tensor-core kernel's cycles. Like the tiled family's, it only ranks schedules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tcjit.codegen.cost.gpu import SCHEDULERS, SPARE_REGISTERS
from tcjit.codegen.cost.limits import REGISTER_FILE, check_kernel, register_budget
from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.families.tensor.emit.block_shape import GROUP, BlockShape
from tcjit.codegen.families.tensor.emit.copies import bulk_view
from tcjit.codegen.families.tensor.emit.swizzle import SwizzledTile
from tcjit.codegen.ir.expr import Buffer
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.errors import ScheduleError
from tcjit.support.integers import ceil_div

# Multiply-adds of 16-bit operands that a multiprocessor sustains in a cycle.
_WGMMA_RATE, _MMA_RATES, _OTHER_MMA_RATE = 2048, {(8, 0): 900, (9, 0): 1100}, 450
_SHARED_BYTES_PER_CYCLE, _CACHE_BYTES_PER_CYCLE = 128, 56
_EXPOSED_ARITHMETIC, _EXPOSED_TRAFFIC = 0.5, 0.3
_BARRIER_CYCLES, _COPY_CYCLES, _START_CYCLES = 80, 900, 1200
_ASYNC_COPY_INSTRUCTIONS, _ELEMENT_INSTRUCTIONS = 5, 8
_SPILLING_SLOWDOWN = 2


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

    def multiply(self, columns: int, depth: int, itemsize: int, left_is_shared: bool = True, times: float = 1) -> None:
        shape = self.shape
        rate = _WGMMA_RATE if shape.uses_wgmma else _MMA_RATES.get(self.device.compute_capability, _OTHER_MMA_RATE)
        self.tensor += times * shape.rows * columns * depth * itemsize / 2 / rate
        readers = shape.rows // (16 * GROUP) if shape.uses_wgmma else shape.row_warps
        lines = readers * columns + left_is_shared * shape.rows * shape.column_warps
        self.shared += times * lines * depth * itemsize / _SHARED_BYTES_PER_CYCLE

    def copy(self, tile: SwizzledTile, times: float = 1) -> None:
        elements, operand = times * tile.outer * tile.inner, tile.operand
        nbytes, row_bytes = elements * operand.dtype.itemsize, tile.inner * operand.dtype.itemsize
        self.shared += nbytes / _SHARED_BYTES_PER_CYCLE / 2
        self.cache += nbytes / _CACHE_BYTES_PER_CYCLE * max(96 / row_bytes, 1)
        if not operand.async_lanes:
            self.issue += elements * _ELEMENT_INSTRUCTIONS / WARP / SCHEDULERS
            self.cache += elements / WARP * 4
            self.stall += _COPY_CYCLES
        elif not (self.shape.bulk_copy and bulk_view(operand)):
            self.issue += elements / operand.async_lanes * _ASYNC_COPY_INSTRUCTIONS / WARP / SCHEDULERS
            self.cache += elements / operand.async_lanes / WARP * 2

    def compute(self, instructions_per_element: float, times: float = 1) -> None:
        self.serial += times * self.shape.rows * self.shape.columns * instructions_per_element / WARP / SCHEDULERS


def timed(
    kernel: DeviceKernel, step: StepCost, steps: int, tiles: int, per_tile: float, lag: int, hides_start: bool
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
    data_bytes = sum(each.nbytes for each in kernel.parameters if isinstance(each, Buffer))
    memory = data_bytes * device.clock_mhz / (device.bandwidth_gb_s * 1000) * (data_bytes > device.cache_bytes * 0.6)
    work = own_tiles * (steps * busy + per_tile / 2)
    units = {"the tensor cores": step.tensor, "shared memory": step.shared, "the L2 cache": step.cache}
    units["instructions"] = step.issue + step.serial
    # The latency includes a block's own work, so it is the limit only where it is well above that.
    limits = {max(units, key=units.__getitem__): work, "latency": latency / 1.25, "memory bandwidth": memory}
    limit = max(limits, key=limits.__getitem__)
    return replace(kernel, cycles=_overlapped([max(work, latency), memory]), limit=limit)


def _overlapped(bounds: Sequence[float]) -> float:
    return float(sum(bound**6 for bound in bounds) ** (1 / 6))
