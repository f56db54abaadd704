"""Time a forward and a backward pass through autograd, beside PyTorch eager and torch.compile, on one GPU.

    python training.py [--suite transformer] [--only NAME ...] [--sides eager compile default tuned] [--budget S]
                       [--json FILE]

Every floating-point input requires a gradient. Timing and checking are those of measure.py.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from measure import SIDES, Row, Tensors, check, describe, measure_sides, prepare, speedup
from workloads import Workload

import tcjit

NAMES = ("softmax", "group_norm", "depthwise", "gather_planes", "mlp3")


def as_leaves(inputs: Tensors) -> Tensors:
    return [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]


def both_passes(fn: Callable[..., Any], seed: torch.Tensor, *inputs: torch.Tensor) -> Tensors:
    """The result, and the gradients. New leaves belong to the stream that is being captured."""
    result = fn(*(leaves := as_leaves(inputs)))
    return result.detach(), *torch.autograd.grad(result, [each for each in leaves if each.requires_grad], seed)


def arguments(workload: Workload) -> Tensors:
    """The result's gradient, and then the inputs."""
    torch.manual_seed(0)
    inputs = [spec.make("cuda") for spec in workload.inputs]
    return [torch.randn_like(workload.torch_fn(*inputs)).contiguous(), *inputs]


def step_of(side: str, workload: Workload, given: Tensors, args: argparse.Namespace) -> Callable[..., Tensors]:
    if side != "tuned":
        return partial(both_passes, prepare(side, workload, given[1:], args))
    kernel = tcjit.define(workload.source)
    best = kernel.autotune(*as_leaves(given[1:]), budget=args.budget, progress=False)
    if args.json:
        best.save(args.json.with_suffix(".yaml"))
    return partial(both_passes, kernel)


def compile_ahead(workloads: Sequence[Workload], args: argparse.Namespace) -> None:
    """Fills both compilers' disk caches, from a process for each workload and side. Nothing is timed meanwhile."""
    sides = [side for side in args.sides if side != "tuned"]
    flags = ["--compile-only", "--suite", args.suite or "workloads", "--sides"]
    commands = [[*flags, side, "--only", each.name] for each in workloads for side in sides]
    for process in [subprocess.Popen([sys.executable, __file__, *command]) for command in commands]:
        process.wait()


def measure(workload: Workload, args: argparse.Namespace) -> Row:
    given = arguments(workload)
    exact = both_passes(workload.torch_fn, *(each.double() if each.is_floating_point() else each for each in given))
    dtypes = [given[0].dtype, *(each.dtype for each in given[1:] if each.is_floating_point())]
    has_narrow_steps = any(each.itemsize < 4 for each in dtypes)  # PyTorch rounds a float loss's logits
    verify = partial(check, exact=exact, dtypes=dtypes, tf32=has_narrow_steps)
    return measure_sides(args.sides, lambda side: step_of(side, workload, given, args), given, verify)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", help="module that has WORKLOADS; by default, five of the first suite")
    parser.add_argument("--only", nargs="*")
    parser.add_argument("--sides", nargs="*", default=SIDES, choices=SIDES)
    parser.add_argument("--budget", type=float, default=20, help="tuning seconds per workload, for both passes")
    parser.add_argument("--json", type=Path, help="rows are written here as they come, and the winners beside it")
    parser.add_argument("--compile-only", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(tf32=False)
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    suite = importlib.import_module(args.suite or "workloads").WORKLOADS
    names = args.only or ([each.name for each in suite] if args.suite else NAMES)
    workloads = [each for each in suite if each.name in names]
    if args.compile_only:
        given = arguments(workloads[0])
        step_of(args.sides[0], workloads[0], given, args)(*given)
        return 0

    os.environ["TCJIT_CACHE_DIR"] = tempfile.mkdtemp()
    compile_ahead(workloads, args)
    rows: dict[str, Row] = {}
    for workload in workloads:
        rows[workload.name] = row = measure(workload, args)
        print(f"{workload.name:14}", describe(row), flush=True)
        if args.json:
            args.json.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), **rows}, indent=1))
        torch.cuda.empty_cache()
    for side in ("default", "tuned"):
        if ratios := {name: ratio for name, row in rows.items() if (ratio := speedup(row, side))}:
            each = ", ".join(f"{name} {ratio:.2f}x" for name, ratio in ratios.items())
            print(
                f"{side}: {statistics.geometric_mean(ratios.values()):.2f}x over {len(ratios)} of {len(rows)} ({each})"
            )
    return any("failed" in cell for row in rows.values() for cell in row.values())


if __name__ == "__main__":
    sys.exit(main())
