"""Time a forward and a backward pass through autograd, beside PyTorch eager and torch.compile, on one GPU.

    python training.py [--suite transformer] [--only NAME ...] [--sides eager compile default tuned] [--budget S]
                       [--json FILE]

Every floating-point input requires a gradient. Timing and checking are those of measure.py.
"""

import argparse
import importlib
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from measure import SIDES, Row, check, configure, has_failed, measure_all, measure_sides, prepare, speedup
from timing import Tensors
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
    kernel.autotune(*as_leaves(given[1:]), budget=args.budget, progress=False)
    return partial(both_passes, kernel)


def chosen(args: argparse.Namespace) -> dict[str, Workload]:
    suite = importlib.import_module(args.suite or "workloads").WORKLOADS
    names = args.only or ([each.name for each in suite] if args.suite else NAMES)
    return {each.name: each for each in suite if each.name in names}


def warm(name: str, args: argparse.Namespace) -> None:
    configure(tf32=False)
    given = arguments(workload := chosen(args)[name])
    for side in (each for each in args.sides if each != "tuned"):
        step_of(side, workload, given, args)(*given)


def measure(name: str, args: argparse.Namespace) -> Row:
    given = arguments(workload := chosen(args)[name])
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
    parser.add_argument("--json", type=Path, help="rows are added as they come, and those that it has are kept")
    parser.add_argument("--jobs", type=int, default=8, help="processes that compile before anything is timed")
    parser.set_defaults(tf32=False)
    args = parser.parse_args()
    os.environ["TCJIT_CACHE_DIR"] = tempfile.mkdtemp()
    rows = measure_all(chosen(args), warm, measure, args)
    for side in ("default", "tuned"):
        if ratios := {name: ratio for name, row in rows.items() if (ratio := speedup(row, side))}:
            each = ", ".join(f"{name} {ratio:.2f}x" for name, ratio in ratios.items())
            print(
                f"{side}: {statistics.geometric_mean(ratios.values()):.2f}x over {len(ratios)} of {len(rows)} ({each})"
            )
    return any(map(has_failed, rows.values()))


if __name__ == "__main__":
    sys.exit(main())
