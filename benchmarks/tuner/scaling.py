"""Candidates a second with 1 to 8 simulated GPUs. It needs no GPU, and hardly any CPU.

    python -m benchmarks.tuner.scaling

The tuner and its worker processes are real. The driver and the compiler only sleep (tests/harness/fake_gpus.py).
"""

import tempfile
import time

import pytest

import tcjit
from tcjit.tune.autotune import autotune
from tests.harness.fake_gpus import MATMUL, ONE_LAUNCH, Machine

BUDGET_S, COMPILE_S = 20, 0.8
CASES = [("slow kernels", 100_000, 24), ("fast kernels", 50, 12), ("fast kernels", 50, 24)]  # microseconds, compilers


def per_second(gpus: int, kernel_us: float, compilers: int, budget_s: float = BUDGET_S) -> float:
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TCJIT_CACHE_DIR", folder)
        Machine(f"{folder}/log", ["A"] * gpus, kernel_us=kernel_us, compile_s=COMPILE_S, cores=64).install(patch)
        started, settings = time.monotonic(), {"gpus": "all", "budget": budget_s, "threads": compilers}
        [outcome] = autotune(tcjit.define(MATMUL).__tcjit__, [(64, 64)] * 2, ONE_LAUNCH, None, False, settings).outcomes
        return outcome.measured / (time.monotonic() - started)


def main() -> None:
    per_second(1, 50, 1, budget_s=1)  # so that no case waits for the workers' imports
    for name, kernel_us, compilers in CASES:
        rates = {gpus: per_second(gpus, kernel_us, compilers) for gpus in ((1, 2, 4, 8) if kernel_us > 1e3 else (1, 4))}
        cells = (f"{gpus}: {rate:.1f}/s ({rate / gpus / rates[1]:.0%})" for gpus, rate in rates.items())
        print(f"{name}, {compilers} compilers:", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
