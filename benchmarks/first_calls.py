"""First calls with an empty cache, each in a fresh process: python first_calls.py [NAME ... | --all] [--jobs 4]

The clock runs from just before `import tcjit` until the result is ready, with the inputs already on the GPU. With no
GPU, each program is only compiled, for an H100. Without names, it takes those that are known to be slowest.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

SLOWEST = """knn mixture_likelihood_grad rnn_cell_grad gaussian_splats_grad linear_attention_grad swin_attention_grad
    clip_loss_grad kernel_regression_grad float_attention moe_router layer_norm_grad clip_loss""".split()


def compile_only(kernel, shapes: list[tuple[int, ...]]) -> None:
    from tcjit.codegen.device import named_gpu
    from tcjit.runtime.binaries import toolchain
    from tcjit.support.cgroups import usable_cores
    from tcjit.support.threads import side_by_side

    compiler = kernel.__tcjit__.compiler
    specialised = compiler.specialise(compiler.parsed.describe(shapes), named_gpu("H100"))
    list(side_by_side(toolchain.build, compiler.lower(*specialised, compiler.select()).jobs, usable_cores()))


def first_call(source: str, is_gradient: bool, specs: list[tuple[list[int], str]]) -> None:
    warnings.simplefilter("ignore")
    if has_gpu := torch.cuda.is_available():
        inputs = [torch.zeros(shape, dtype=getattr(torch, dtype), device="cuda") for shape, dtype in specs]
        torch.cuda.synchronize()
    began, processor_began = time.perf_counter(), time.process_time()
    import tcjit

    kernel = tcjit.define(source).grad() if is_gradient else tcjit.define(source)
    if has_gpu:
        kernel(*inputs)
        torch.cuda.synchronize()
    else:
        compile_only(kernel, [tuple(shape) for shape, _ in specs])
    print(time.perf_counter() - began, time.process_time() - processor_began)


def in_fresh_process(workload) -> list[float]:
    specs = [(each.shape, str(each.dtype).removeprefix("torch.")) for each in workload.inputs]
    command = [sys.executable, __file__, "--first-call", json.dumps([workload.source, workload.gradient, specs])]
    with tempfile.TemporaryDirectory() as cache:
        return list(map(float, subprocess.check_output(command, env=os.environ | {"TCJIT_CACHE_DIR": cache}).split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=SLOWEST)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="fresh processes at a time")
    parser.add_argument("--first-call", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.first_call:
        return first_call(*args.first_call)

    from record import WORKLOADS

    workloads, times = [WORKLOADS[name] for name in (WORKLOADS if args.all else args.names)], {}
    with ThreadPoolExecutor(args.jobs) as pool:
        for workload, (wall_s, processor_s) in zip(workloads, pool.map(in_fresh_process, workloads), strict=True):
            times[workload.name] = wall_s
            print(f"{workload.name:32} {wall_s:5.2f} s ({processor_s:.2f} s of processor time)", flush=True)
    slowest = max(times, key=times.__getitem__)
    print(f"median {statistics.median(times.values()):.2f} s, slowest {times[slowest]:.2f} s ({slowest})")


if __name__ == "__main__":
    main()
