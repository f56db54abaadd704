"""Time many schedules of every kernel of the suites on one GPU: python record.py FILE [--seconds 600]

It adds a line of JSON to FILE for each program, with the schedules that are not there yet.
Each schedule's results are compared with the default's, and the default's with a float64 run of the PyTorch twin.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import statistics
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
import transformer
from corpus import convolutions, entry
from measure import check, inputs_of, widened
from timing import as_tuple, time_graph
from workloads import Workload

from tcjit.codegen.cost.gpu import estimate_us
from tcjit.codegen.device import GPU_MODELS, DeviceModel
from tcjit.codegen.families.defaults import ranked_seeds
from tcjit.codegen.families.tensor.emit.block_shape import SPECIALISE
from tcjit.codegen.families.tensor.layout import Layout
from tcjit.codegen.planner.pins import Pins
from tcjit.codegen.schedule import Family, Schedule
from tcjit.errors import ScheduleError
from tcjit.runtime.binaries import build, toolchain
from tcjit.runtime.recipe import Recipe
from tcjit.tune.measure.backends import GpuBackend

SUITES = ("workloads", "real_ops", "field", "shapes", "irregular", "recurrent", "composed", "tensor_cores", "corpus")
TF32 = "+tf32"  # ends the name of a program that runs with that option
WORKLOADS = {each.name: each for suite in SUITES for each in importlib.import_module(suite).WORKLOADS}
WORKLOADS |= {each.name + TF32: replace(each, name=each.name + TF32) for each in convolutions.WORKLOADS}
WORKLOADS |= {each.name: each for each in map(entry.gradient, transformer.WORKLOADS)}
NEGLIGIBLE, HOPELESS = 0.04, 30  # of a program's time


@dataclass(frozen=True)
class Trial:
    family: str | None  # None for the whole program's default
    schedule: dict
    recipe: Recipe
    timed: slice


def pins_of(workload: Workload, device: DeviceModel) -> Pins:
    compiler = workload.kernel("default").__tcjit__.compiler
    inputs = compiler.parsed.describe([torch.empty(x.shape, dtype=x.dtype, device="meta") for x in workload.inputs])
    return compiler.plan(inputs, device, compiler.select({"precision": {"tf32": workload.name.endswith(TF32)}}))


def updates_inputs(workload: Workload) -> bool:
    parsed = workload.kernel().__tcjit__.parsed
    return any(each.name.text in parsed.inputs for each in parsed.function.results)


def read(lines: Iterable[str]) -> dict[str, dict]:
    """Each program's latest figures, with all the timings of its kernels."""
    rows: dict[str, dict] = {}
    for row in map(json.loads, lines):
        earlier = rows.get(row["name"], {"kernels": {}})
        kernels = {name: earlier["kernels"].get(name, []) + each for name, each in row["kernels"].items()}
        rows[row["name"]] = earlier | row | {"kernels": earlier["kernels"] | kernels}
    return rows


def compact(schedule: Schedule) -> dict:
    """`repair` puts back what this leaves out."""
    return Schedule({path: value for path, value in schedule.items() if repr(value) != "1"}).to_nested()


def worth_timing(family: Family, program_us: float, count: int) -> list[Schedule]:
    """The model's favourites, the best for each layout of operands and warps, and a third from further down."""
    ranked, favourites = ranked_seeds(family), count - count // 3
    kernels = family.lower(ranked[0])
    if estimate_us(kernels, family.device) < NEGLIGIBLE * program_us + 1.5:
        return ranked[:1]
    rest = ranked[favourites : 4 * favourites]
    layouts = {(Layout.of(x), x.get(("staged",)), x.get(SPECIALISE)): x for x in reversed(ranked)} if count > 1 else {}
    drawn = random.Random(0).sample(rest, min(count // 3, len(rest)))
    return list(dict.fromkeys([*ranked[:favourites], *layouts.values(), *drawn]))


def trials_of(pins: Pins, count: int, known: dict[str, list]) -> Iterator[Trial]:
    plan, default = pins.plan, pins.choose()
    binary = cache(toolchain.build)
    lowered = cache(lambda family, schedule: family.lower(schedule))
    job = cache(lambda family, schedule: [build.job_for(each, plan, False) for each in lowered(family, schedule)])

    def trial(choice: dict[str, Schedule], timed: Family | None) -> Trial:
        kernels, binaries, launches = [], [], slice(None)
        for family in plan.in_use(choice):
            own = lowered(family, choice[family.name])
            launches = slice(len(kernels), len(kernels) + len(own)) if family is timed else launches
            kernels += own
            binaries += map(binary, job(family, choice[family.name]))
        recipe = build.make_recipe(plan, kernels, binaries)
        return Trial(timed and timed.name, compact(choice[timed.name]) if timed else {}, recipe, launches)

    yield trial(default, None)
    program_us = estimate_us(plan.lower(default), plan.device)
    for region in plan.regions:
        others = {name: each for name, each in default.items() if plan.families[name] not in region.families}
        for families in pins.alternatives(region):
            try:
                base = others | {each.name: ranked_seeds(each)[0] for each in families}
            except ScheduleError:
                continue
            is_rival = estimate_us(plan.lower(base), plan.device) < 1.8 * program_us
            for family in families:
                for schedule in worth_timing(family, program_us, count if is_rival else 1):
                    is_new = all(compact(schedule) != each for _, each in known.get(family.name, ()))
                    if (
                        is_new
                        and estimate_us(plan.lower(base | {family.name: schedule}), plan.device) < HOPELESS * program_us
                    ):
                        yield trial(base | {family.name: schedule}, family)


def compile_trials(
    name: str, args: argparse.Namespace, known: dict[str, dict], deadline: float
) -> tuple[str, list[Trial], float]:
    """With how long the default took to choose and compile."""
    warnings.simplefilter("ignore")
    began, found, first_s = time.time(), [], 0.0
    timed = known.get(name, {}).get("kernels", {})
    try:
        if began < deadline and not updates_inputs(WORKLOADS[name]):
            for each in trials_of(pins_of(WORKLOADS[name], GPU_MODELS[args.gpu_model]), args.schedules, timed):
                found.append(each)
                first_s = first_s or time.time() - began
                if time.time() > deadline:
                    break
    except Exception as failure:  # one program must not cost the rest of the run
        print(name, repr(failure)[:200], flush=True)
    return name, found, first_s


def time_trials(workload: Workload, trials: list[Trial], backend: GpuBackend, is_new: bool) -> dict:
    inputs = inputs_of(workload)
    tf32 = torch.backends.cudnn.allow_tf32 = workload.name.endswith(TF32)
    torch.backends.cudnn.benchmark = is_new and not tf32
    results = [torch.empty(y.shape, dtype=y.dtype, device="cuda") for y in as_tuple(workload.torch_fn(*inputs))]
    dtypes, row = (
        [y.dtype for y in results],
        {"name": workload.name, "kind": workload.group, "kernels": {}, "wrong": []},
    )
    if is_new:
        row["eager_us"] = round(time_graph(workload.torch_fn, inputs, rounds=2)[0], 1)
    torch.backends.cudnn.benchmark = False
    expected = as_tuple(workload.torch_fn(*widened(inputs)))
    workspace = torch.empty(max(each.recipe.workspace_bytes for each in trials) + 1, dtype=torch.uint8, device="cuda")
    for trial in trials:
        for result in results:
            result.fill_(float("nan") if result.is_floating_point() else -1)
        torch.cuda.synchronize()
        with backend.loaded(trial.recipe, [x.data_ptr() for x in (*inputs, *results)], workspace.data_ptr()) as run:
            backend.once_us(run)
            try:
                check(results, expected, dtypes, tf32)
            except ValueError as failure:
                row["wrong"].append([trial.family, trial.schedule, str(failure)])
            expected = expected if trial.family else [y.clone() for y in results]
            torch.cuda.synchronize()
            if (time_us := backend.once_us(timed := partial(run, trial.timed))) < 5000:
                with backend.timer(timed, time_us) as timer:
                    time_us = statistics.median(timer() for _ in range(3))
        if trial.family:
            row["kernels"].setdefault(trial.family, []).append([round(time_us, 2), trial.schedule])
        else:
            row["default_us"] = round(time_us, 2)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--schedules", type=int, default=14, help="of each kernel")
    parser.add_argument("--gpu-model", default="H100", choices=GPU_MODELS)
    parser.add_argument("--only", nargs="*", default=list(WORKLOADS))
    args = parser.parse_args()
    known = read(args.file.read_text().splitlines()) if args.file.exists() else {}
    work = partial(compile_trials, args=args, known=known, deadline=time.time() + args.seconds)
    torch.backends.cuda.matmul.allow_tf32 = False
    with (
        multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0)) - 1) as pool,
        args.file.open("a") as file,
    ):
        backend = GpuBackend(0)
        for name, trials, first_s in pool.imap_unordered(work, args.only):
            try:
                if trials:
                    row = time_trials(WORKLOADS[name], trials, backend, name not in known) | {
                        "compile_s": round(first_s, 1)
                    }
                    print(json.dumps(row, separators=(",", ":")), file=file, flush=True)
                    print(name, len(trials), row["default_us"], *row["wrong"][:1], flush=True)
            except RuntimeError as failure:  # of the twin
                print(name, repr(failure)[:200], flush=True)
            torch.cuda.synchronize()  # raises after a fault, which would spoil all later programs
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
