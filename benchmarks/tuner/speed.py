"""Candidates a second on GPU 0, how well budgets hold, and what each budget finds.

    python -m benchmarks.tuner.speed [--only NAME ...] [--budgets 20 120] [--ctrl-c] [--json FILE]

Every run has an empty cache. The first one also waits for the workers' imports. A workload's winners are timed at the
end, side by side, as `measure.py` times everything.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tcjit
from tcjit.tune.autotune import autotune

sys.path.insert(0, str(Path(__file__).parents[1]))
from timing import time_graph
from workloads import WORKLOADS, Workload


def runs(workload: Workload, budgets: list[float]) -> list[dict]:
    inputs, rows, kernels = [each.make("cuda") for each in workload.inputs], [], []
    for seed, budget in enumerate(budgets):
        os.environ["TCJIT_CACHE_DIR"] = tempfile.mkdtemp()
        kernels.append(kernel := tcjit.define(workload.source))
        started = time.monotonic()
        [outcome] = autotune(kernel.__tcjit__, inputs, None, None, False, {"budget": budget, "seed": seed}).outcomes
        seconds = time.monotonic() - started
        kernel(*inputs)
        rows.append(
            {
                "workload": workload.name,
                "budget": budget,
                "seconds": round(seconds, 2),
                "first_s": round(outcome.history[0].at_s, 2),
                "per_second": round(outcome.measured / seconds, 1),
                "default_us": round(outcome.best.default_us, 2),
                "failures": outcome.failures,
                "history": [(round(each.at_s, 1), round(each.best_us, 2)) for each in outcome.history],
            }
        )
    return [row | {"best_us": round(time_graph(each, inputs)[0], 2)} for row, each in zip(rows, kernels, strict=True)]


def ctrl_c_s() -> float:
    """From the signal to the end of `tcjit tune`, in the middle of its search."""
    example = Path(__file__).parents[2] / "examples/matmul.tc"
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in a background job, it would inherit "ignore"
    with subprocess.Popen([sys.executable, "-m", "tcjit", "tune", example], stderr=subprocess.PIPE, text=True) as tuner:
        next(line for line in tuner.stderr if "default" in line)
        started = time.monotonic()
        tuner.send_signal(signal.SIGINT)
        assert tuner.wait() == 130
        return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[])
    parser.add_argument("--budgets", nargs="*", type=float, default=[10])
    parser.add_argument("--json", type=Path)
    parser.add_argument("--ctrl-c", action="store_true")
    args, rows = parser.parse_args(), []
    for workload in WORKLOADS:
        if not args.only or {workload.name, workload.group} & set(args.only):
            rows += (new := runs(workload, args.budgets))
            for row in new:
                print(*(f"{key}={value}" for key, value in row.items() if key != "history"), flush=True)
            if args.json:
                args.json.write_text(json.dumps(rows))
    print(f"median: {statistics.median(row['per_second'] for row in rows):.1f} candidates a second")
    if args.ctrl_c:
        print(f"Ctrl-C: {ctrl_c_s():.2f} s")


if __name__ == "__main__":
    main()
