"""How long a kernel takes on a GPU: the time that each unit needs for its demand, and how badly those overlap.

The terms are physical, and scale with the device model. `benchmarks/fit.py` fits the constants to recorded timings.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tcjit.codegen.cost import tensor_cores
from tcjit.codegen.cost.cpu import cpu_cycles
from tcjit.codegen.cost.demand import Demand, demand_of
from tcjit.codegen.cost.limits import REGISTER_FILE, SCHEDULERS
from tcjit.codegen.cost.tensor_cores import Amount
from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.ir.footprint import SECTOR_BYTES
from tcjit.codegen.ir.statements import DeviceKernel

LAUNCH_US = 1.2
HOST_LAUNCH_US = 3.0  # assumed; a loop of launches goes no faster than the host issues them
_MOST_RESIDENT_BLOCKS = 32


@dataclass(frozen=True)
class Constants:
    # Instructions issued for each.
    assignment: float = 3.9
    addressing: float = 0.466
    iteration: float = 5.12
    branch: float = 3
    global_access: float = 5.51
    shared_access: float = 0.49
    # Passes through the unit that holds both the L1 cache and shared memory.
    wavefront: float = 0.833
    line: float = 0.866
    loaded_sector: float = 0.042
    stored_sector: float = 0.115
    # Registers.
    spare_registers: float = 18.9
    per_live_register: float = 0.968
    per_unrolled_word: float = 0.145  # the compiler issues loads early
    spill_slowdown: float = 3.71
    # The instruction cache.
    cached_instructions: float = 1590
    fetch_slowdown: float = 0.258
    # Between a multiprocessor and the L2 cache.
    cache_bytes_per_cycle: float = 64
    missed_loads: float = 0.0192  # of the sectors that the L1 cache could have kept
    partial_stores: float = 0.319  # of those that it could have merged
    partial_sector_cycles: float = 0.01  # on the whole device
    atomic_cycles: float = 0.0314  # for a sector, on the whole device
    crowded_atomic_cycles: float = 5.76
    # Memory.
    cached_share: float = 0.388  # of the L2 cache: so much data stays there from one call to the next
    missing_share: float = 0.544  # and with so much more, none does
    bandwidth_share: float = 1
    ragged_store_bytes: float = 25.8  # what a sector costs when two blocks write parts of it
    refetched: float = 0.018  # of what blocks read in common
    # Cycles of latency.
    cache_cycles: float = 150
    memory_cycles: float = 200  # more
    word_cycles: float = 1.4
    iteration_cycles: float = 25.2
    barrier_cycles: float = 36.8
    shuffle_cycles: float = 7.75
    branch_cycles: float = 60
    block_cycles: float = 354
    instruction_cycles: float = 1.62
    pass_cycles: float = 0.483
    dispatch_cycles: float = 114  # between the starts of two blocks on one multiprocessor
    whole_waves: float = 0.711  # how much of a wave's idle end is lost
    overlap: float = 2.13  # the norm that combines the bounds
    cluster_overlap: float = 1.27  # blocks that wait for each other load, compute and store in step


FITTED = Constants()


def estimate_us(kernels: Sequence[DeviceKernel], device: DeviceModel) -> float:
    once = ((each, LAUNCH_US + _cycles(each, device) / device.clock_mhz) for each in kernels)
    return sum(each.launches * max(time_us, HOST_LAUNCH_US) if each.repetitions else time_us for each, time_us in once)


def issuing_us(instructions: int, device: DeviceModel) -> float:
    """The least time for so many of a thread's instructions, with the few loads that any kernel adds."""
    return 1.25 * instructions / (WARP * SCHEDULERS * device.processors * device.clock_mhz)


def _cycles(kernel: DeviceKernel, device: DeviceModel) -> float:
    if not device.is_gpu:
        return cpu_cycles(kernel, device)
    if isinstance(kernel.own_demand, tensor_cores.Demand):
        return float(tensor_cores.cycles(kernel.own_demand, device))
    return float(cycles(demand_of(kernel), device))


def limit_of(kernel: DeviceKernel, device: DeviceModel) -> str | None:
    """What bounds its time. The CPU's model does not say."""
    if not device.is_gpu:
        return None
    if isinstance(kernel.own_demand, tensor_cores.Demand):
        return tensor_cores.limit_of(kernel.own_demand, device)
    found = bounds(demand_of(kernel), device)
    return max(found, key=lambda name: float(found[name]))


def cycles(demand: Demand, device: DeviceModel, c: Constants = FITTED) -> Amount:
    """The units never overlap perfectly, so the time is somewhat above the largest of their bounds."""
    norm = np.where(demand.work.cluster_barriers > 0, c.cluster_overlap, c.overlap)
    total: Amount = sum(bound**norm for bound in bounds(demand, device, c).values())
    return total ** (1 / norm)


def bounds(demand: Demand, device: DeviceModel, c: Constants = FITTED) -> dict[str, Amount]:
    """The cycles that the kernel would take if only this limited it."""
    d, work = demand, demand.work
    blocks = np.ceil(d.blocks / device.processors)  # on the busiest multiprocessor
    needed = c.spare_registers + c.per_live_register * d.live_registers
    registers = np.minimum(needed + c.per_unrolled_word * np.minimum(d.unrolled_words, 128), d.register_budget)
    by_threads = np.minimum(REGISTER_FILE / registers, device.threads_per_processor) // (d.warps * WARP)
    by_shared = (device.shared_bytes + 1024) // (d.shared_bytes + 1024)
    resident = np.clip(np.minimum(by_threads, by_shared), 1, np.minimum(blocks, _MOST_RESIDENT_BLOCKS))
    waves = c.whole_waves * np.ceil(blocks / resident) + (1 - c.whole_waves) * blocks / resident

    instructions = work.arithmetic + c.assignment * work.assignments + c.addressing * work.addressing
    instructions += c.iteration * work.iterations + c.branch * work.branches
    instructions += c.global_access * work.global_accesses + c.shared_access * work.shared_accesses
    instructions *= 1 + c.spill_slowdown * np.maximum(needed - 8 - registers, 0) / registers
    instructions *= 1 + c.fetch_slowdown * np.log(np.maximum(d.code / c.cached_instructions, 1))
    passes = c.wavefront * work.wavefronts + c.line * work.lines
    passes += c.loaded_sector * work.loaded_sectors + c.stored_sector * work.stored_sectors

    sectors = c.missed_loads * work.loaded_sectors + c.partial_stores * work.stored_sectors
    missed = np.clip((d.data_bytes / device.cache_bytes - c.cached_share) / c.missing_share, 0, 1)
    is_evicted = d.reread_bytes * resident * device.processors > device.cache_bytes
    memory_bytes = d.data_bytes + d.blocks * (c.ragged_store_bytes * d.ragged_stores + is_evicted * d.reread_bytes)
    memory_bytes += c.refetched * (d.blocks * d.block_bytes - d.data_bytes)
    bytes_per_cycle = c.bandwidth_share * device.bandwidth_gb_s * 1000 / device.clock_mhz

    latency = c.block_cycles + work.waits * (c.cache_cycles + missed * c.memory_cycles)
    latency += c.word_cycles * work.loaded_words + c.iteration_cycles * work.iterations
    latency += c.barrier_cycles * work.barriers + c.shuffle_cycles * work.shuffles + c.branch_cycles * work.branches
    atomics = c.atomic_cycles * work.atomic_sectors + c.crowded_atomic_cycles * work.crowded_sectors
    return {
        "instructions": blocks * d.warps * (instructions - work.skipped) / SCHEDULERS,
        "the L1 cache and shared memory": blocks * d.warps * passes,
        "the L2 cache": blocks * (d.block_bytes + d.warps * sectors * SECTOR_BYTES) / c.cache_bytes_per_cycle,
        "memory bandwidth": missed * memory_bytes / bytes_per_cycle,
        "scattered stores": d.blocks * d.warps * work.partial_sectors * c.partial_sector_cycles,
        "atomics": d.blocks * d.warps * atomics,
        "starting blocks": blocks * c.dispatch_cycles,
        "latency": waves * (latency + c.instruction_cycles * instructions + c.pass_cycles * passes),
    }
