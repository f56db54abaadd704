"""Counting what a tensor-core kernel asks of the hardware, for `cost/tensor_cores.py`."""

from dataclasses import replace

from tcjit.codegen.cost.limits import REGISTER_FILE, SPARE_REGISTERS, check_kernel, register_budget
from tcjit.codegen.cost.tensor_cores import Demand, Step
from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.families.tensor.emit.block_shape import GROUP, BlockShape, has_wgmma
from tcjit.codegen.families.tensor.emit.copies import bulk_view
from tcjit.codegen.families.tensor.emit.left_in_registers import scaled_integers
from tcjit.codegen.families.tensor.emit.swizzle import SwizzledTile
from tcjit.codegen.families.tensor.match.contraction import Contraction
from tcjit.codegen.families.tensor.match.operands import Operand, global_loads
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.instruction_count import instruction_count
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.errors import ScheduleError
from tcjit.lang.dtypes import DType
from tcjit.support.integers import ceil_div

# Multiply-adds that a multiprocessor sustains in a cycle: of 16-bit operands, and by compute capability of others.
_WGMMA_RATE, _MMA_RATES, _OTHER_MMA_RATE = 2048, {(8, 0): 900, (9, 0): 1100, (10, 0): 1100}, 450
_DOUBLE_MMA_RATES, _PLAIN_DOUBLE_RATES, _OTHER_DOUBLE_RATE = {(8, 0): 64, (9, 0): 128, (10, 0): 64}, {(8, 0): 32}, 2
_LINE_BYTES = 128
_SLICE_BYTES = 4096  # that one slice of the L2 cache holds in a row
_PIECE_INSTRUCTIONS, _LOAD_INSTRUCTIONS = 2, 5
_SAVED_IN_PAIRS = 1.5
_CHEAP_INSTRUCTIONS = 10  # so many are part of the fitted cost of a copy through registers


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


class StepCounter:
    """Adds up one step of a block."""

    def __init__(self, contraction: Contraction, shape: BlockShape, device: DeviceModel) -> None:
        self.contraction, self.shape, self.device, self.step = contraction, shape, device, Step()

    def multiply(self, columns: int, depth: int, dtype: DType, left_is_shared: bool = True, times: float = 1) -> None:
        shape, rate = self.shape, multiply_rate(dtype, self.device, self.shape.uses_wgmma)
        self.step.product_cycles += times * shape.rows * columns * depth / rate
        readers = shape.rows // (16 * GROUP) if shape.uses_wgmma else shape.row_warps
        lines = readers * columns + left_is_shared * shape.rows * shape.column_warps
        self.step.multiplied_bytes += times * lines * depth * dtype.itemsize

    def copy(self, tile: SwizzledTile, times: float = 1) -> None:
        step, operand, elements = self.step, tile.operand, times * tile.outer * tile.inner
        itemsize, is_bulk = operand.dtype.itemsize, self.shape.bulk_copy and bulk_view(operand)
        run = tile.inner if is_bulk else min(tile.inner, operand.contiguous_side.axes[-1].extent)
        step.copied_bytes += elements * itemsize
        step.short_row_bytes += elements / run * min(max(_LINE_BYTES - run * itemsize, 0), run * itemsize)
        step.scattered_elements += elements * operand.is_scattered
        if not operand.as_copy or not operand.async_lanes:
            step.register_copies += elements / WARP
            step.arithmetic += elements * max(instruction_count([operand.value]) - _CHEAP_INSTRUCTIONS, 0) / WARP
            step.awaited_copies += times
            return
        slices = ceil_div(sum(buffer.nbytes for buffer in {each.buffer for each in operand.loads}), _SLICE_BYTES)
        step.crowded_bytes += elements * itemsize / slices
        if not is_bulk:
            # A thread's copies into a transposed tile differ in depth, which takes a division for each of its axes.
            divisions = (len(operand.depth.axes) - 1) * (1 if operand.is_transposed else 0.25)
            step.async_copies += (count := elements / operand.async_lanes / WARP)
            step.addresses += count * (divisions + (operand.as_copy[1] is not al.TRUE))

    def take(self, operand: Operand) -> None:
        """Making a left operand's fragments in registers."""
        step, shape, pieces = self.step, self.shape, operand.split.count if operand.split else 0
        taken = shape.rows * shape.depth * shape.column_warps
        own = instruction_count([operand.value]) if operand.source else 0
        own -= _SAVED_IN_PAIRS * bool(scaled_integers(operand))
        instructions = 1 + own + _LOAD_INSTRUCTIONS * operand.other_loads + _PIECE_INSTRUCTIONS * pieces
        step.arithmetic += taken * instructions / WARP
        step.multiplied_bytes += taken * max(operand.tiled.dtype.itemsize, 2)  # a warp loads a word for each pair
        step.awaited_loads += bool(operand.source and operand.loads[1:])

    def compute(self, instructions_per_element: float, times: float = 1) -> None:
        self.step.arithmetic += times * self.shape.rows * self.shape.columns * instructions_per_element / WARP

    def finish(
        self,
        kernel: DeviceKernel,
        steps: int,
        tiles: int,
        lag: int,
        ending: tuple[float, float],
        hides_start: bool,
        used: float = 1,
    ) -> DeviceKernel:
        """The kernel with its demand, if it keeps the device's limits. `ending` is a tile's instructions and bytes.

        `used` is the share of its arrays that it touches.
        """
        shape, device, epilogue = self.shape, self.device, self.contraction.epilogue
        check_kernel(kernel, device)
        wanted, budget = kernel.live_registers + SPARE_REGISTERS, register_budget(kernel)
        taken = min(wanted + 24, budget)
        if shape.is_specialised:
            threads_copy = bool(self.step.async_copies or self.step.register_copies)
            taken, budget = budget, shape.registers_by_role(threads_copy)[1]
        if wanted - kernel.spillable_registers > budget + 8:
            raise ScheduleError(f"it needs about {wanted} registers for each thread, and the limit is {budget}")
        fitting = (device.shared_bytes + 1024) // (kernel.shared_bytes + 1024)
        if fitting < shape.blocks_per_processor:
            raise ScheduleError(f"shared memory has room for {fitting} such blocks on a multiprocessor")
        room = max(REGISTER_FILE // (taken * shape.all_threads), 1)
        values = [*(each.value for each in self.contraction.operands), *epilogue.values]
        buffers = {each.buffer for each in (*global_loads(values), *(write.target for write in epilogue.writes))}
        demand = Demand(
            self.step,
            steps,
            tiles,
            shape.threads // WARP,
            min(fitting, room, ceil_div(kernel.block.extent, device.processors)),
            shape.stages - lag,
            shape.uses_wgmma and not self.step.arithmetic,
            shape.uses_wgmma and lag,
            hides_start,
            shape.is_specialised,
            shape.ping_pong,
            shape.overlaps,
            wanted > budget + 8,
            *ending,
            used * sum(each.nbytes for each in buffers),
        )
        return replace(kernel, own_demand=demand)
