"""Hash the source that tcjit generates: python sources.py > before.txt, then refactor, run it again and diff.

It prints a line for the default and for every seed of each program, with and without dynamic sizes, on a CPU and on
two GPU models, and one for the text of each gradient. It needs no GPU, and gives the same on any machine.
"""

import hashlib
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(ROOT := Path(__file__).parents[1]))

from workloads import WORKLOADS

import tcjit
from tcjit.cli.request import Request
from tcjit.codegen.device import DeviceModel, named_gpu
from tcjit.codegen.printer import to_source
from tests.harness.cases import bind, choose, plan_for
from tests.harness.contractions import CHAINS, CONTRACTIONS

CPU = DeviceModel("cpu", "CPU", 8, shared_bytes=640 << 10, cache_bytes=32 << 20, clock_mhz=3000, vector_bytes=32)
DEVICES = (CPU, named_gpu("A100"), named_gpu("H100"))


def programs() -> Iterator[tuple[str, str, list, bool]]:
    """A name, the text, shapes or numbers for the inputs, and whether tf32 is on."""
    for path in sorted((ROOT / "examples").glob("*.tc")):
        request = Request(str(path), None, None, None, None)
        inputs = [getattr(each, "shape", each) for each in request.inputs(request.size_sets()[0])]
        yield path.name, str(request.kernel), inputs, False
    for workload in WORKLOADS:
        yield workload.name, workload.source, [each.shape for each in workload.inputs], False
    for name, problem in (CONTRACTIONS | CHAINS).items():
        yield name, str(problem.kernel()), [each.shape for each in problem.inputs()], problem.tf32


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def hashes(kernel: tcjit.Kernel, inputs: list) -> Iterator[str]:
    for device in DEVICES:
        plan = plan_for(kernel, inputs, device)
        kernels = plan.lower(choose(plan))
        yield f"{device.name}, default: {digest(''.join(to_source(each, device) for each in kernels))}"
        for name, family in plan.families.items():
            for number, seed in enumerate(family.seeds()):
                with suppress(tcjit.ScheduleError):
                    source = "".join(to_source(each, device) for each in family.lower(seed))
                    yield f"{device.name}, {name}, seed {number}: {digest(source)}"


def lines(program: tuple[str, str, list, bool]) -> str:
    name, text, inputs, tf32 = program
    warnings.simplefilter("ignore")
    options = {"precision": {"tf32": tf32}}
    kernel = tcjit.define(text, options=options)
    bound, variants = bind(kernel, inputs), {"static": (kernel, inputs)}
    if first := bound.program.size_names[:1]:
        variants["dynamic"] = tcjit.define(text, options=options, dynamic=first), inputs
    found = []
    with suppress(tcjit.ArgumentError):  # nothing to differentiate
        found.append(f"{name}, gradient: {digest(str(kernel.grad()))}")
        if name.endswith(".tc") or name.startswith("nearest"):
            seeds = [bound.shape(each) for each in bound.program.results if bound.dtype(each).is_float]
            variants["gradient"] = kernel.grad(), [*inputs, *seeds]
    for variant, (each, shapes) in variants.items():
        found += [f"{name}, {variant}, {line}" for line in hashes(each, shapes)]
    return "\n".join(found)


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        print(*pool.map(lines, programs()), sep="\n")
