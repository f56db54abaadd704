"""Time tcjit's CPU target beside PyTorch eager and torch.compile, and a matmul beside NumPy's BLAS.

    python cpu.py [--only NAME ...] [--sides eager compile default tuned] [--threads N] [--budget S] [--json FILE]

All sides get the same number of threads. They take turns, and each one's time is the median of its turns' medians.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

_TURNS, _TURN_S = 5, 0.05
_PAUSE_S = 0.15  # until the last side's threads have stopped spinning

# The suite's float32 workloads that are too large for a few cores, with the lengths that replace theirs.
SMALLER = {
    "tmm_large": {4096: 2048, 16384: 4096},
    "gconv_14": {"batch": 8},
    "gconv_56": {"batch": 8},
    "kronecker": {"batch": 64},
    "moments": {1024: 256},
    "group_norm": {"batch": 4},
    "softmax": {8192: 1024},
    "permute": {549: 69},
    "column_sum": {65536: 8192},
    "jacobi": {8194: 2050},
    "gather_planes": {16: 2},
    "min_plus": {1024: 256},
    "nearest_l1": {16384: 1024, 1024: 256},
    "depthwise": {64: 4},
    "sgemm": {4096: 1024},
}


def cpu_sized(workload: Any) -> Any:
    lengths = SMALLER.get(workload.name, {})
    inputs = [replace(each, shape=tuple(lengths.get(n, n) for n in each.shape)) for each in workload.inputs]
    if "batch" in lengths:
        largest = max(inputs, key=lambda each: len(each.shape))
        inputs[inputs.index(largest)] = replace(largest, shape=(lengths["batch"], *largest.shape[1:]))
    return replace(workload, inputs=tuple(inputs))


def side_by_side(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    turns: dict[str, list[float]] = {side: [] for side in calls}
    for _ in range(_TURNS):
        for side, call in calls.items():
            time.sleep(_PAUSE_S)
            call()
            times, stop = [], time.perf_counter() + _TURN_S
            while len(times) < 3 or time.perf_counter() < stop:
                began = time.perf_counter()
                call()
                times.append(time.perf_counter() - began)
            turns[side].append(statistics.median(times) * 1e6)
    return {side: statistics.median(times) for side, times in turns.items()}


def measure(workload: Any, args: argparse.Namespace) -> dict[str, float]:
    import torch
    from measure import check
    from timing import as_tuple

    import tcjit

    torch.manual_seed(0)
    inputs = [spec.make("cpu") for spec in workload.inputs]
    exact = as_tuple(workload.torch_fn(*[x.double() if x.is_floating_point() else x for x in inputs]))
    torch._dynamo.reset()
    makers = {
        "eager": lambda: workload.torch_fn,
        "compile": lambda: torch.compile(workload.torch_fn, dynamic=False),
        "default": lambda: tcjit.define(workload.source, options="default"),
        "tuned": lambda: tcjit.define(
            workload.source, options=tcjit.define(workload.source).autotune(*inputs, budget=args.budget, progress=False)
        ),
    }
    calls: dict[str, Callable[[], Any]] = {}
    for side in args.sides:
        fn = makers[side]()
        check(as_tuple(fn(*inputs)), exact, [torch.float32] * len(exact))
        calls[side] = lambda fn=fn: fn(*inputs)
    if workload.name == "sgemm":
        left, right = (x.numpy() for x in inputs)
        calls["numpy"] = lambda: left @ right
    return side_by_side(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[])
    parser.add_argument("--sides", nargs="*", default=["eager", "compile", "default", "tuned"])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--budget", type=float, default=15, help="tuning seconds per workload")
    parser.add_argument("--json", type=Path, help="rows are added as they come, and those that it has are kept")
    args = parser.parse_args()
    # Each library reads its thread count as it is imported.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "TCJIT_THREADS"):
        os.environ[name] = str(args.threads)
    os.environ["TCJIT_CACHE_DIR"] = tempfile.mkdtemp()
    import torch
    from workloads import WORKLOADS

    suite = [each for each in WORKLOADS if each.inputs[0].dtype is torch.float32]
    stored, rows = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}, []
    for workload in (cpu_sized(each) for each in suite if not args.only or each.name in args.only):
        row = stored.get(workload.name, {})
        rows.append(row := row if row.keys() >= set(args.sides) else measure(workload, args))
        print(f"{workload.name:16}", " | ".join(f"{side} {us:9.1f}" for side, us in row.items()), flush=True)
        if args.json:
            args.json.write_text(json.dumps(stored := stored | {workload.name: row}, indent=1))
    for side in (side for side in args.sides if side != "eager" and "eager" in args.sides):
        mean = statistics.geometric_mean(row["eager"] / row[side] for row in rows)
        print(f"{side}: {mean:.2f}x eager over {len(rows)}", file=sys.stderr)


if __name__ == "__main__":
    main()
