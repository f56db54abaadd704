"""Fit the GPU cost models' constants to recorded timings, with no GPU: python fit.py [FILE ...] [--leave-out]

It prints the constants for `cost/gpu.py` and `cost/tensor_cores.py`, and how far each model's pick is from the best
recorded schedule of a kernel. With --leave-out, each kind of program is judged by a fit that has not seen it. A file
is named after its GPU.
"""

import argparse
import lzma
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import astuple, dataclass, fields, is_dataclass
from itertools import chain, repeat
from pathlib import Path
from types import ModuleType

import numpy as np
from record import WORKLOADS, pins_of, read
from scipy.optimize import minimize

from tcjit.codegen.cost import gpu, tensor_cores
from tcjit.codegen.cost.demand import demand_of
from tcjit.codegen.device import GPU_MODELS, DeviceModel
from tcjit.codegen.schedule import Schedule
from tcjit.errors import ScheduleError

# What the hardware allows, so that the constants keep their meaning on other GPUs.
LIMITS = {
    "spare_registers": (16, 40),
    "per_live_register": (0.9, 1.5),
    "cache_bytes_per_cycle": (16, 64),
    "bandwidth_share": (0.5, 1),
    "cache_cycles": (150, 400),
    "memory_cycles": (200, 900),
    "whole_waves": (0.1, 1),
    "overlap": (1.5, 8),
    "cluster_overlap": (1, 8),
    "throttling": (1.05, 1.5),
    "shared_bytes_per_cycle": (120, 160),
    "exposed_arithmetic": (0.01, 1),
    "exposed_traffic": (0.01, 1),
    "exposed_ending": (0.01, 1),
    "uneven_blocks": (0.01, 1),
    "spill_slowdown": (1.5, 8),
    "copy_instructions": (2, 16),
    "lone_warp": (1, 4),
    "copy_cycles": (400, 1200),
}
SOFTNESS = 0.08  # estimates within about this share of the least are all likely to be picked
INERTIA = 4e-4  # against moving a constant that the timings say little about


@dataclass(frozen=True)
class Trial:
    us: float
    demands: list  # of the launches that the model at hand is for
    other_us: float  # estimated, of the other launches
    is_seed: bool


@dataclass(frozen=True)
class Recorded:
    """The timed schedules of one kernel."""

    kind: str
    name: str
    device: DeviceModel
    trials: list[Trial]


def kernels_of(row: dict, device: DeviceModel) -> list[Recorded]:
    warnings.simplefilter("ignore")
    families, found = pins_of(WORKLOADS[row["name"]], device).plan.families, []
    for name in sorted(row["kernels"].keys() & families.keys()):
        family, seeds, trials = families[name], set(families[name].seeds()), []
        for us, nested in row["kernels"][name]:
            with suppress(ScheduleError):
                kernels = family.lower(schedule := family.repair(Schedule.from_nested(nested)))
                own = [each.own_demand for each in kernels if each.own_demand]
                others = [each for each in kernels if own and not each.own_demand]
                demands = own or list(map(demand_of, kernels))
                trials.append(Trial(us, demands, gpu.estimate_us(others, device), schedule in seeds))
        found += [Recorded(row["kind"], f"{row['name']}: {name}", device, trials)] if trials else []
    return found


def stacked(records: list):
    """One record of arrays."""
    if isinstance(records[0], str | tuple):
        return None
    if not is_dataclass(records[0]):
        return np.array(records, float)
    return type(records[0])(*(stacked([getattr(each, field.name) for each in records]) for field in fields(records[0])))


class Timings:
    def __init__(self, model: ModuleType, kernels: list[Recorded]) -> None:
        self.model, trials = model, [trial for each in kernels for trial in each.trials]
        self.kinds, self.names = np.array([each.kind for each in kernels]), np.array([each.name for each in kernels])
        self.log_us, self.is_seed = np.log([each.us for each in trials]), np.array([each.is_seed for each in trials])
        self.other_us = np.array([each.other_us for each in trials])
        self.counts = np.array([len(each.trials) for each in kernels])
        self.kernel, self.starts = np.repeat(np.arange(len(kernels)), self.counts), np.cumsum(self.counts) - self.counts
        self.demands = stacked([each for trial in trials for each in trial.demands])
        self.trial = np.repeat(np.arange(len(trials)), [len(each.demands) for each in trials])
        self.devices = stacked([kernels[at].device for at in self.kernel[self.trial]])
        self.log_loss = self.log_us - self.least(self.log_us)

    def least(self, values: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(values, self.starts)[self.kernel]

    def mean(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts) / self.counts

    def estimates(self, constants: object) -> np.ndarray:
        launches = gpu.LAUNCH_US + self.model.cycles(self.demands, self.devices, constants) / self.devices.clock_mhz
        return np.log(np.bincount(self.trial, launches) + self.other_us)

    def losses(self, constants: object) -> np.ndarray:
        """For each kernel, the time of the seed that the model picks, over the best time."""
        return np.exp(self.log_loss[np.lexsort((self.estimates(constants), ~self.is_seed, self.kernel))[self.starts]])

    def fit(self, included: np.ndarray) -> object:
        """Picking well counts most, then the ratios among a kernel's schedules, and then the times themselves."""
        # The nearest powers of two, so that little of a kind that is left out gets in through the starting point.
        start, weights = (
            np.log(2) * np.round(np.log2(astuple(self.model.FITTED))),
            included * np.minimum(self.counts, 5),
        )

        def cost(logs: np.ndarray) -> float:
            estimates = self.estimates(self.model.Constants(*np.exp(logs)))
            chances = np.exp((self.least(estimates) - estimates) / SOFTNESS)
            picking = self.mean(chances * (self.log_loss + self.log_loss**2)) / self.mean(chances)
            bias = self.mean(errors := estimates - self.log_us)
            spread = self.mean(np.hypot(errors - bias[self.kernel], 0.1))
            each = picking + 0.7 * spread + 0.3 * np.hypot(bias, 0.1)
            return np.average(each, weights=weights) + INERTIA * np.sum((logs - start) ** 2)

        def slopes(logs: np.ndarray) -> list[float]:
            """Over wide steps, since occupancy makes the cost a staircase."""
            return [(cost(logs + step) - cost(logs - step)) / 0.1 for step in 0.05 * np.eye(len(logs))]

        limits = [np.log(LIMITS.get(field.name, (1e-9, 1e9))) for field in fields(self.model.Constants)]
        found = minimize(cost, start, method="L-BFGS-B", jac=slopes, bounds=limits, options={"maxiter": 40})
        return self.model.Constants(*(float(f"{each:.3g}") for each in np.exp(found.x)))

    def report(self, title: str, losses: np.ndarray) -> None:
        losses, names = losses[self.counts > 3], self.names[self.counts > 3]
        print(f"{title}: {np.exp(np.log(losses).mean()):.3f}x the best time over {len(losses)} kernels; the worst are")
        print(*(f"    {losses[at]:.2f}x {names[at]}" for at in np.argsort(-losses)[:8]), sep="\n")


def print_fit(timings: Timings, leave_out: bool) -> None:
    timings.report(f"{timings.model.__name__}, as it is", timings.losses(timings.model.FITTED))
    timings.report("Fitted", timings.losses(fitted := timings.fit(np.ones(len(timings.kinds)))))
    print(fitted)
    if leave_out:
        losses = np.ones(len(timings.kinds))
        for kind in set(timings.kinds):
            losses = np.where(timings.kinds == kind, timings.losses(timings.fit(timings.kinds != kind)), losses)
        timings.report("With its kind left out", losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kept = sorted(Path(__file__).parent.glob("recordings/*.jsonl.xz"))
    parser.add_argument("files", type=Path, nargs="*", default=kept)
    parser.add_argument("--leave-out", action="store_true")
    args, kernels = parser.parse_args(), []
    for path in args.files:
        device = GPU_MODELS[path.name.partition(".")[0].upper()]
        with lzma.open(path, "rt") as file, ProcessPoolExecutor() as pool:
            kernels += chain.from_iterable(pool.map(kernels_of, read(file).values(), repeat(device)))
    for model in (gpu, tensor_cores):
        own = [each for each in kernels if isinstance(each.trials[0].demands[0], model.Demand)]
        if any(len(each.trials) > 3 for each in own):
            print_fit(Timings(model, own), args.leave_out)


if __name__ == "__main__":
    main()
