"""Fit the GPU cost model's constants to recorded timings, with no GPU: python fit.py [FILE] [--leave-out]

It prints the constants for `tcjit/codegen/cost/gpu.py`, and how far the model's pick is from the best recorded schedule
of each kernel. With --leave-out, each kind of program is judged by a fit that has not seen it.
"""

import argparse
import lzma
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, fields, is_dataclass
from pathlib import Path

import numpy as np
from record import WORKLOADS, pins_of, read
from scipy.optimize import minimize

from tcjit.codegen.cost.demand import demand_of
from tcjit.codegen.cost.gpu import FITTED, LAUNCH_US, Constants, cycles
from tcjit.codegen.device import named_gpu
from tcjit.codegen.schedule import Schedule

DEVICE = named_gpu("H100")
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
}
SOFTNESS = 0.08  # estimates within about this share of the least are all likely to be picked
INERTIA = 4e-4  # against moving a constant that the timings say little about


def kernels_of(row: dict) -> list[tuple[str, str, list]]:
    """A kind and a name for each, and for each of its schedules the time, the demands and whether it is a seed."""
    warnings.simplefilter("ignore")
    families, found = pins_of(WORKLOADS[row["name"]], DEVICE).plan.families, []
    for name in row["kernels"].keys() & families.keys():
        family, seeds = families[name], set(families[name].seeds())
        timed = [(us, family.repair(Schedule.from_nested(nested))) for us, nested in row["kernels"][name]]
        trials = [(us, list(map(demand_of, family.lower(each))), each in seeds) for us, each in timed]
        found.append((row["kind"], f"{row['name']}: {name}", trials))
    return sorted(found, key=lambda each: each[1])


def stacked(records: list):
    """One record of arrays."""
    if not is_dataclass(records[0]):
        return np.array(records, float)
    return type(records[0])(*(stacked([getattr(each, field.name) for each in records]) for field in fields(records[0])))


class Timings:
    def __init__(self, kernels: list[tuple[str, str, list]]) -> None:
        self.kinds, self.names = (np.array([each[at] for each in kernels]) for at in (0, 1))
        us, demands, is_seed = zip(*(trial for each in kernels for trial in each[2]), strict=True)
        self.log_us, self.is_seed = np.log(us), np.array(is_seed)
        self.counts = np.array([len(each[2]) for each in kernels])
        self.kernel, self.starts = np.repeat(np.arange(len(kernels)), self.counts), np.cumsum(self.counts) - self.counts
        self.demands = stacked([each for launches in demands for each in launches])
        self.trial = np.repeat(np.arange(len(us)), list(map(len, demands)))
        self.log_loss = self.log_us - self.least(self.log_us)

    def least(self, values: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(values, self.starts)[self.kernel]

    def mean(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts) / self.counts

    def estimates(self, constants: Constants) -> np.ndarray:
        return np.log(np.bincount(self.trial, LAUNCH_US + cycles(self.demands, DEVICE, constants) / DEVICE.clock_mhz))

    def losses(self, constants: Constants) -> np.ndarray:
        """For each kernel, the time of the seed that the model picks, over the best time."""
        return np.exp(self.log_loss[np.lexsort((self.estimates(constants), ~self.is_seed, self.kernel))[self.starts]])

    def fit(self, included: np.ndarray) -> Constants:
        """Picking well counts most, then the ratios among a kernel's schedules, and then the times themselves."""
        # The nearest powers of two, so that little of a kind that is left out gets in through the starting point.
        start, weights = np.log(2) * np.round(np.log2(astuple(FITTED))), included * np.minimum(self.counts, 5)

        def cost(logs: np.ndarray) -> float:
            estimates = self.estimates(Constants(*np.exp(logs)))
            chances = np.exp((self.least(estimates) - estimates) / SOFTNESS)
            picking = self.mean(chances * (self.log_loss + self.log_loss**2)) / self.mean(chances)
            bias = self.mean(errors := estimates - self.log_us)
            spread = self.mean(np.hypot(errors - bias[self.kernel], 0.1))
            each = picking + 0.7 * spread + 0.3 * np.hypot(bias, 0.1)
            return np.average(each, weights=weights) + INERTIA * np.sum((logs - start) ** 2)

        def slopes(logs: np.ndarray) -> list[float]:
            """Over wide steps, since occupancy makes the cost a staircase."""
            return [(cost(logs + step) - cost(logs - step)) / 0.1 for step in 0.05 * np.eye(len(logs))]

        limits = [np.log(LIMITS.get(field.name, (1e-9, 1e9))) for field in fields(Constants)]
        found = minimize(cost, start, method="L-BFGS-B", jac=slopes, bounds=limits, options={"maxiter": 40})
        return Constants(*(float(f"{each:.3g}") for each in np.exp(found.x)))

    def report(self, title: str, losses: np.ndarray) -> None:
        losses, names = losses[self.counts > 3], self.names[self.counts > 3]
        print(f"{title}: {np.exp(np.log(losses).mean()):.3f}x the best time over {len(losses)} kernels; the worst are")
        print(*(f"    {losses[at]:.2f}x {names[at]}" for at in np.argsort(-losses)[:8]), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", default=Path(__file__).parent / "recordings/h100.jsonl.xz")
    parser.add_argument("--leave-out", action="store_true")
    args = parser.parse_args()
    with lzma.open(args.file, "rt") as file, ProcessPoolExecutor() as pool:
        timings = Timings([each for found in pool.map(kernels_of, read(file).values()) for each in found])
    timings.report("As it is", timings.losses(FITTED))
    timings.report("Fitted", timings.losses(fitted := timings.fit(np.ones(len(timings.kinds)))))
    print(fitted)
    if args.leave_out:
        losses = np.ones(len(timings.kinds))
        for kind in set(timings.kinds):
            losses = np.where(timings.kinds == kind, timings.losses(timings.fit(timings.kinds != kind)), losses)
        timings.report("With its kind left out", losses)


if __name__ == "__main__":
    main()
