"""`tcjit check` and `tcjit show`."""

import json
import textwrap
from dataclasses import asdict
from typing import Any

from tcjit.cli.request import FlagError, Request
from tcjit.codegen.planner.explain import explain
from tcjit.codegen.planner.workspace import temporaries, workspace
from tcjit.errors import OptionsError
from tcjit.jit.compiler import target_model
from tcjit.jit.comprehension import Placeholder
from tcjit.jit.derived import derive
from tcjit.lang.gradient import differentiable
from tcjit.lang.program import written_name
from tcjit.options.document import dump
from tcjit.options.options import without_pins
from tcjit.runtime.binaries import toolchain
from tcjit.support.messages import counted, format_bytes


def check(request: Request, as_json: bool) -> None:
    sizes = request.size_sets()[0]
    missing = request.missing(sizes)
    inputs = [] if missing else request.parsed.describe(request.inputs(sizes))
    bound = None if missing else request.parsed.bind(inputs)
    if bound and request.options.schedule:
        request.compiler.plan(inputs, target_model("cuda"), request.compiler.select(request.options))
    program = bound.program if bound else request.declared
    roles = dict.fromkeys(program.inputs, "input") | dict.fromkeys(program.results, "result") if program else {}
    roles |= dict.fromkeys(program.updated if program else (), "updated")
    declared = (
        {name: program.as_written(name) for name in program.tensors if name == written_name(name)} if program else {}
    )
    tensors = [
        {
            "name": name,
            "role": roles.get(name, "temporary"),
            "dtype": str(tensor.dtype),
            "ranges": list(map(str, tensor.box)),
            "shape": list(bound.array_type(name)[0]) if bound else None,
        }
        for name, tensor in declared.items()
    ]
    if as_json:
        print(json.dumps({"name": request.kernel.name, "sizes": sizes, "tensors": tensors}, indent=1))
        return
    print(f"{request.kernel.name}: no errors" + "".join(f", {size}={length}" for size, length in sizes.items()))
    for row, tensor in zip(tensors, declared.values(), strict=True):
        print(f"  {row['role']:<10} {tensor!s:<44} {row['shape'] if bound else ''}".rstrip())
    if missing:
        print(f"give {', '.join(missing)} with {'--size' if program else '--input'} to check the lengths too")


def show(request: Request, target: str, gpu_model: str | None, grad: bool, ptx: bool, as_json: bool) -> None:
    if ptx and target != "cuda":
        raise FlagError("--ptx needs --target cuda")
    try:
        device = target_model(target, gpu_model=gpu_model) if gpu_model is not None else None
    except OptionsError as mistake:
        raise FlagError(f"--gpu-model: {mistake}") from None
    if ptx:
        toolchain.cuda_version()
    inputs = request.parsed.describe(request.inputs(request.size_sets()[0]))
    compiler, options = request.compiler, request.options
    if grad:
        bound = request.parsed.bind(inputs)
        results = differentiable(bound.program, bound.program.results)
        compiler, options = derive(request.function, request.parsed.types(inputs)).compiler, without_pins(options)
        inputs = [*inputs, *(Placeholder(*bound.array_type(name)) for name in results)]
    selection = compiler.select(options)
    lowered = compiler.lower(*compiler.specialise(inputs, device or target_model(target)), selection)
    plan, kernels = lowered.pins.plan, lowered.kernels
    winners = selection.tuned_choice(plan)
    tuned = [lowered.pins.reused(region, winners) for region in plan.regions] if winners else []
    report: dict[str, Any] = {
        "name": compiler.parsed.function.name if grad else request.kernel.name,
        "device": plan.device.name,
        "tuned": bool(tuned) and all(tuned),
        "tuned_schedules": [name for reused in tuned for name in reused],
        "workspace_bytes": workspace(plan, kernels)[1],
        "schedule": {name: schedule.to_nested() for name, schedule in lowered.choice.items()},
        "kernels": [
            {
                "name": kernel.name,
                "statements": kernel.statements,
                "blocks": kernel.block.extent,
                "threads": kernel.thread.extent,
                "shared_bytes": kernel.shared_bytes,
                "temporaries": [buffer.name for buffer in temporaries(plan, kernel)],
                **asdict(reasons),
                "source": toolchain.to_ptx(job) if ptx else job.source,
            }
            for kernel, job, reasons in zip(kernels, lowered.jobs, explain(plan, lowered.choice), strict=True)
        ],
    }
    print(json.dumps(report, indent=1) if as_json else _as_text(report, "//" if ptx else "#"))


def _as_text(report: dict[str, Any], comment: str) -> str:
    """The plan goes in comments, so that the output is still source code."""
    launches = counted(len(report["kernels"]), "kernel")
    lines = [f"{report['name']} for {report['device']}: {launches}, workspace {report['workspace_bytes']} bytes"]
    for kernel in report["kernels"]:
        shape = f"{counted(kernel['blocks'], 'block')} of {counted(kernel['threads'], 'thread')}"
        lines += ["", f"{kernel['name']}: {shape}, {format_bytes(kernel['shared_bytes'])} of shared memory"]
        lines += [f"  {text}" for text in kernel["statements"]]
        repeats = f"{', '.join(kernel['loops'])}, {counted(kernel['launches'], 'time')} in all"
        notes = {
            "launched in each step of": kernel["loops"] and repeats,
            "the loop is not one kernel": kernel["not_one_kernel"],
            "workspace": ", ".join(kernel["temporaries"]),
            "estimated time": f"{kernel['estimated_us']} us",
            "limited by": kernel["limited_by"],
            "not fused with the kernel before": kernel["not_fused"],
            "not on the tensor cores": kernel["no_tensor_cores"],
        }
        lines += [f"  {title}: {text}" for title, text in notes.items() if text]
    state = "tuned" if report["tuned"] else "partly tuned" if report["tuned_schedules"] else "untuned"
    lines += ["", f"The {state} schedule, as an options file would pin it:"]
    header = "\n".join(lines) + "\n" + dump({"schedule": report["schedule"]})
    commented = textwrap.indent(header, f"{comment} ", lambda line: True).replace(" \n", "\n")
    return "\n\n".join([commented, *(kernel["source"] for kernel in report["kernels"])])
