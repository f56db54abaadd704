"""How long a tensor-core kernel takes: a pipeline of equal steps, which its family counts as it lowers them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tcjit.codegen.cost.limits import SCHEDULERS
from tcjit.codegen.device import DeviceModel

Amount = float | NDArray[np.float64]  # the fit takes all its kernels at once
_PRODUCER_COPIES = 128  # in a step, whose addresses fit its registers


@dataclass
class Step:
    """What one block does between two barriers. Instructions are those of a warp."""

    product_cycles: float = 0  # at the tensor cores' full rate
    multiplied_bytes: float = 0  # read from shared memory
    copied_bytes: float = 0
    short_row_bytes: float = 0  # what copied rows lack of a whole cache line
    scattered_elements: float = 0  # that each take a sector
    crowded_bytes: float = 0  # from one slice of the L2 cache, where a small operand lies: these copies pass the L1 by
    async_copies: float = 0
    addresses: float = 0  # divisions and tests that one of those copies shares with no other
    register_copies: float = 0  # elements for each lane
    awaited_copies: float = 0  # tiles that go through registers
    awaited_loads: float = 0  # how often the arithmetic waits for memory, as for a bias
    arithmetic: float = 0  # that depends on the products, or that they depend on


@dataclass
class Demand:
    step: Step
    steps: float  # for a tile
    tiles: float
    warps: float
    resident: float  # blocks on a multiprocessor
    steps_ahead: float  # of the copies
    is_continuous: float  # whether one step's products run on into the next's
    is_asynchronous: float  # whether the threads can issue copies while their products run
    hides_start: float
    is_specialised: float
    ping_pong: float
    overlaps: float  # a warp group's arithmetic with its own products
    spills: float
    ending_instructions: float  # for a tile
    stored_bytes: float
    data_bytes: float


@dataclass(frozen=True)
class Constants:
    throttling: float = 1.05  # the clock falls under a full load
    shared_bytes_per_cycle: float = 120
    cache_bytes_per_cycle: float = 48.3
    slice_bytes_per_cycle: float = 177
    stored_bytes_per_cycle: float = 11.3
    bandwidth_share: float = 0.902
    short_rows: float = 0.415
    # Cycles of the L1 cache for each.
    scattered_element: float = 0.656
    async_copy: float = 9.4
    register_copy: float = 1.95
    spilled_copy: float = 15  # one of a producer's, whose address is no longer in a register
    # Instructions for each.
    copy_instructions: float = 16
    address_instructions: float = 12.9
    element_instructions: float = 18
    ending: float = 0.854
    # The shares that are not hidden, even by other blocks' products.
    exposed_arithmetic: float = 1
    exposed_traffic: float = 0.046
    # What is left of the first with each of these.
    specialised: float = 0.759
    ping_pong: float = 0.214
    overlapping: float = 0.663
    producer_copying: float = 1.53  # the time that copies take a producer, over what they take all warps
    lone_warp: float = 1.84  # cycles for an instruction of a warp that has a scheduler to itself
    uneven_blocks: float = 0.734  # the chance that it is so
    exposed_ending: float = 1
    # Cycles of latency.
    barrier_cycles: float = 530
    copy_cycles: float = 495
    load_cycles: float = 222
    handover_cycles: float = 785  # for a consumer to start a step's products and to see them end
    restart_cycles: float = 520  # for a persistent block to go on to its next tile
    start_cycles: float = 1100
    spill_slowdown: float = 1.5
    overlap: float = 4.08  # the norm that combines the bounds


FITTED = Constants()


def cycles(demand: Demand, device: DeviceModel, c: Constants = FITTED) -> Amount:
    work, latency, memory = _totals(demand, device, c)
    return _overlapped(c, np.maximum(work, latency), memory)


def limit_of(demand: Demand, device: DeviceModel) -> str:
    units, (work, latency, memory) = _units(demand.step, FITTED), _totals(demand, device, FITTED)
    busiest = max(units, key=lambda name: float(units[name]))
    # The latency includes a block's own work, so it is the limit only where it is well above that.
    limits = {busiest: work, "latency": latency / 1.25, "memory bandwidth": memory}
    return max(limits, key=lambda name: float(limits[name]))


def _units(step: Step, c: Constants) -> dict[str, Amount]:
    """The cycles that each is busy in a step."""
    cache = (step.copied_bytes + c.short_rows * step.short_row_bytes) / c.cache_bytes_per_cycle
    cache += c.scattered_element * step.scattered_elements + c.async_copy * step.async_copies
    return {
        "the tensor cores": c.throttling * step.product_cycles,
        "shared memory": (step.multiplied_bytes + step.copied_bytes / 2) / c.shared_bytes_per_cycle,
        "the L2 cache": cache + c.register_copy * step.register_copies,
        "instructions": _copying(step, c) + step.arithmetic / SCHEDULERS,
    }


def _copying(step: Step, c: Constants) -> Amount:
    issued = c.copy_instructions * step.async_copies + c.address_instructions * step.addresses
    return (issued + c.element_instructions * step.register_copies) / SCHEDULERS


def _totals(d: Demand, device: DeviceModel, c: Constants) -> tuple[Amount, Amount, Amount]:
    """The cycles of a multiprocessor's work, of its blocks one after another, and of the memory."""
    tiles = np.ceil(d.tiles / device.processors)
    # Persistent blocks share out the tiles beforehand, and those with one more may be on the same multiprocessor.
    tiles += c.uneven_blocks * d.hides_start * (tiles > d.resident) * (-tiles % d.resident)
    busy = _busy(d, c)
    ending = c.ending * d.ending_instructions / SCHEDULERS + d.stored_bytes / c.stored_bytes_per_cycle
    start = c.start_cycles / tiles**d.hides_start + c.restart_cycles * d.hides_start
    bytes_per_cycle = c.bandwidth_share * device.bandwidth_gb_s * 1000 / device.clock_mhz
    memory = d.data_bytes / bytes_per_cycle * (d.data_bytes > 0.6 * device.cache_bytes)
    return (
        tiles * (d.steps * busy + c.exposed_ending * ending),
        np.ceil(tiles / d.resident) * (d.steps * _alone(d, busy, c) + ending + start),
        np.maximum(memory, d.tiles * d.steps * d.step.crowded_bytes / c.slice_bytes_per_cycle),
    )


def _busy(d: Demand, c: Constants) -> Amount:
    """The cycles for which a step keeps its multiprocessor busy."""
    step, units = d.step, _units(d.step, c)
    exposed = c.exposed_arithmetic * c.specialised**d.is_specialised * c.ping_pong**d.ping_pong
    busy = _overlapped(c, *units.values()) + c.exposed_traffic * units["the L2 cache"]
    busy += exposed * c.overlapping**d.overlaps * np.minimum(units["the tensor cores"], step.arithmetic / SCHEDULERS)
    busy += c.spilled_copy * d.is_specialised * np.maximum(step.async_copies - _PRODUCER_COPIES, 0)
    slowed: Amount = busy * c.spill_slowdown**d.spills
    return slowed


def _alone(d: Demand, busy: Amount, c: Constants) -> Amount:
    """The cycles from one step of a block to its next. Its warps go in step, or else each role at its own pace."""
    step, groups = d.step, d.warps / SCHEDULERS
    products, arithmetic, copying = c.throttling * step.product_cycles, step.arithmetic / SCHEDULERS, _copying(step, c)
    copies_wait, arithmetic_waits = c.load_cycles * step.awaited_copies, c.load_cycles * step.awaited_loads
    in_step = products + arithmetic + (1 - d.is_asynchronous) * copying + copies_wait + arithmetic_waits
    consumer = (products * (1 - d.overlaps / 2) + c.lone_warp * arithmetic) / groups
    consumer += arithmetic_waits + c.handover_cycles * (1 - d.is_continuous)
    slowest = np.where(d.is_specialised, np.maximum(consumer, c.producer_copying * copying + copies_wait), in_step)
    meetings = (1 - d.is_continuous) * (1 - d.is_specialised)
    alone = np.maximum(busy * np.maximum(1 / groups, 1), slowest) + c.barrier_cycles * meetings
    return _overlapped(c, alone, c.copy_cycles / (d.steps_ahead - 0.5))


def _overlapped(c: Constants, *bounds: Amount) -> Amount:
    total: Amount = sum(bound**c.overlap for bound in bounds)
    return total ** (1 / c.overlap)
