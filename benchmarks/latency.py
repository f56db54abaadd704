"""What a call costs on the host: python latency.py [--warm-only] [--jobs N] [--json FILE]

Warm calls are timed in a loop, beside a PyTorch operator. First calls are timed in fresh processes, from just
before `import tcjit` until the result is ready, with the inputs already on the GPU: once with an empty cache, and
once more with what that left.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from workloads import WORKLOADS

BY_NAME = {workload.name: workload for workload in WORKLOADS}
CALLS, ROUNDS = 1000, 15


def warm_us(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The median of several rounds, in which the calls take turns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            call()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(CALLS):
                call()
            times[name].append((time.perf_counter() - began) / CALLS * 1e6)
    return {name: statistics.median(each) for name, each in times.items()}


def warm_calls() -> dict[str, float]:
    import tcjit

    softmax, matmul = (tcjit.define(BY_NAME[name].source) for name in ("softmax", "sgemm"))
    host = np.ones((4, 4), np.float32)
    calls = {"tcjit softmax, NumPy": lambda: softmax(host), "tcjit matmul, NumPy": lambda: matmul(host, host)}
    if torch.cuda.is_available():
        x, out = torch.randn(2, 8, 8, device="cuda")
        calls["torch.softmax"] = lambda: torch.softmax(x, 1)
        calls["tcjit softmax, torch"] = lambda: softmax(x)
        calls["tcjit matmul, torch"] = lambda: matmul(x, x)
        calls["tcjit softmax, torch, out="] = lambda: softmax(x, out=out)
    return warm_us(calls)


def first_call(name: str) -> None:
    inputs = [spec.make("cuda") for spec in BY_NAME[name].inputs]
    torch.cuda.synchronize()
    began = time.perf_counter()
    import tcjit

    tcjit.define(BY_NAME[name].source)(*inputs)
    torch.cuda.synchronize()
    print(json.dumps({"s": time.perf_counter() - began, "compiled": "numba" in sys.modules}))


def in_fresh_processes(name: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, __file__, "--first-call", name], os.environ | {"TCJIT_CACHE_DIR": cache}
        return [json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--warm-only", action="store_true")
    parser.add_argument("--only", nargs="*", default=list(BY_NAME))
    parser.add_argument("--jobs", type=int, default=1, help="fresh processes at a time")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--first-call", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.first_call:
        return first_call(args.first_call)

    figures = {f"warm call, {name} (us)": time_us for name, time_us in warm_calls().items()}
    if torch.cuda.is_available() and not args.warm_only:
        with ThreadPoolExecutor(args.jobs) as pool:
            first, second = zip(*pool.map(in_fresh_processes, args.only), strict=True)
        for label, runs in (("first call, empty cache", first), ("first call, second process", second)):
            figures[f"{label}, median (s)"] = statistics.median(run["s"] for run in runs)
            figures[f"{label}, slowest (s)"] = max(run["s"] for run in runs)
        figures["second processes that loaded Numba"] = sum(run["compiled"] for run in second)
    for name, value in figures.items():
        print(f"{name:48} {value:8.2f}")
    if args.json:
        args.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
