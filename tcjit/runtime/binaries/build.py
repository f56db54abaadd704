"""From a plan to a recipe, which is all that running it takes, through the disk cache."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

from tcjit.codegen.cost.cpu import worthwhile_threads
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Var
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.codegen.planner.plan import Plan
from tcjit.codegen.planner.variant import Variant
from tcjit.codegen.planner.workspace import workspace
from tcjit.codegen.printer import to_source
from tcjit.codegen.schedule import Choice, Schedule
from tcjit.codegen.translate.definitions import earlier_contents, scalar_type
from tcjit.codegen.translate.sizes import as_size
from tcjit.errors import DeviceError
from tcjit.lang.program import Program
from tcjit.runtime.binaries import cache as disk
from tcjit.runtime.binaries import toolchain
from tcjit.runtime.binaries.toolchain import Job
from tcjit.runtime.cuda.device import Gpu
from tcjit.runtime.recipe import Binary, HostLoop, Launch, Recipe
from tcjit.support.cgroups import usable_cores
from tcjit.support.threads import side_by_side

_CPU_PACKAGES = ("numba", "llvmlite")
_CUDA_PACKAGES = (
    *("numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink", "nvidia-cuda-nvrtc"),
    *("nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12", "nvidia-cuda-nvrtc-cu12"),
)
_OLDEST_GPU = {12: (6, 0), 13: (7, 5)}  # for each CUDA release


def job_for(kernel: DeviceKernel, plan: Plan, fast_math: bool) -> Job:
    capability = plan.device.compute_capability if plan.device.is_gpu else None
    return Job(to_source(kernel, plan.device, fast_math), capability, fast_math)


def argument_order(program: Program, variant: Variant) -> list[str]:
    """What a call passes to an executable."""
    return [*program.inputs, *map(earlier_contents, sorted(variant.continued)), *program.new_results]


def make_recipe(plan: Plan, kernels: Sequence[DeviceKernel], binaries: Sequence[Binary]) -> Recipe:
    bound, variant = plan.bound, plan.variant
    arguments = {
        name: scalar_type(bound.dtype(name)) if name in variant.scalars else None
        for name in argument_order(bound.program, variant)
    }
    launches = tuple(
        Launch(
            binary,
            {each.name: each.dtype if isinstance(each, Var) else None for each in kernel.parameters},
            kernel.block.extent,
            kernel.thread.extent,
            kernel.shared_bytes,
            0 if plan.device.is_gpu else worthwhile_threads(kernel, plan.device),
            tuple(kernel.tensor_maps),
            as_size(al.length(kernel.block)) if plan.launch_sizes else None,
            tuple(HostLoop(each.step.name, as_size(each.start), as_size(each.stop)) for each in kernel.repetitions),
            kernel.name,
        )
        for kernel, binary in zip(kernels, binaries, strict=True)
    )
    return Recipe(arguments, launches, *workspace(plan, kernels), tuple(plan.faults), plan.launch_sizes, plan.guards)


def compile_plan(plan: Plan, choice: Choice, fast_math: bool, gpu: Gpu | None) -> Recipe:
    """For a choice that is already made, as a copy's or a tuning candidate's is."""
    kernels = plan.lower(choice)
    return make_recipe(plan, kernels, compiled([job_for(kernel, plan, fast_math) for kernel in kernels], gpu))


def compiled(jobs: Sequence[Job], gpu: Gpu | None) -> list[Binary]:
    binaries = {job: found for job in jobs if (found := cached_binary(job, gpu))}
    # The longest go first, so that no thread is left to finish one alone.
    missing = sorted((job for job in dict.fromkeys(jobs) if job not in binaries), key=lambda job: -len(job.source))
    if missing and gpu:
        require_toolchain(gpu)
    threads = usable_cores() if any(job.compute_capability for job in missing) else 1
    for job, binary in zip(missing, side_by_side(toolchain.build, missing, threads), strict=True):
        store_binary(job, gpu, binary)
        binaries[job] = binary
    return [binaries[job] for job in jobs]


def cached_binary(job: Job, gpu: Gpu | None) -> Binary | None:
    entry, _, code = (disk.get(_key(job, gpu)) or b"").partition(b"\n")
    return Binary(code, entry.decode()) if code else None


def store_binary(job: Job, gpu: Gpu | None, binary: Binary) -> None:
    disk.put(_key(job, gpu), binary.entry.encode() + b"\n" + binary.code)


def _key(job: Job, gpu: Gpu | None) -> str:
    machine = (gpu and gpu.driver.version[0], _cuda_installation()) if job.compute_capability else toolchain.host_cpu()
    ours = _digest("codegen/primitives", "runtime/binaries")
    return disk.key_of(job, machine, _versions(_CPU_PACKAGES), ours)


def remembered_choice(plan: Plan, pins: Schedule, choose: Callable[[], Choice]) -> Choice:
    """Ranking seeds lowers dozens of kernels, so a later process reads the outcome instead."""
    program = plan.bound.program
    text = (
        [each.span.text for each in program.statements],
        program.fingerprint,
        list(map(str, program.tensors.values())),
    )
    key = disk.key_of(text, program.results, plan.key, plan.device, pins, _digest("codegen", "lang"))
    if stored := disk.get(key):
        return {name: Schedule.from_nested(nested) for name, nested in json.loads(stored).items()}
    choice = choose()
    disk.put(key, json.dumps({name: schedule.to_nested() for name, schedule in choice.items()}).encode())
    return choice


def require_toolchain(gpu: Gpu) -> None:
    """Raises, in one line, unless the installed tool chain makes code that this GPU and its driver can run."""
    driver_version, capability = gpu.driver.version, gpu.model.compute_capability
    suited = [major for major, oldest in _OLDEST_GPU.items() if major <= driver_version[0] and oldest <= capability]
    have = "the driver supports CUDA {}.{}, and {} has compute capability {}.{}".format(
        *driver_version, gpu, *capability
    )
    if not suited:
        raise DeviceError(f"{have}; tcjit needs CUDA 12 and compute capability 6.0 or later")
    installed = toolchain.cuda_version(max(suited))
    if installed[0] not in suited and (installed[0] in _OLDEST_GPU or installed[0] > driver_version[0]):
        fix = toolchain.INSTALL.format(major=max(suited))
        raise DeviceError("the installed tool chain is CUDA {}.{}, but {}: {}".format(*installed, have, fix))


@cache
def _versions(packages: tuple[str, ...]) -> list[str | None]:
    return [next((each.version for each in metadata.distributions(name=name)), None) for name in packages]


@cache
def _cuda_installation() -> object:
    """Tells tool chains apart without loading one: from wheels, from conda, or installed on the system."""
    homes = [*map(os.environ.get, ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")), "/usr/local/cuda"]
    libraries = [path for home in homes if home for path in sorted(Path(home).glob("nvvm/lib*/libnvvm*"))]
    sizes = [(str(path.resolve()), path.stat().st_size) for path in libraries if path.exists()]
    return _versions(_CUDA_PACKAGES), sizes


@cache
def _digest(*folders: str) -> str:
    """A hash of tcjit's own source, so that an edited or upgraded compiler never reads what an earlier one stored."""
    files = [file for folder in folders for file in sorted((Path(__file__).parents[2] / folder).rglob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
