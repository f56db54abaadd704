"""Generated source to machine code. No GPU is needed, and nothing heavy is imported until something compiles."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tcjit.codegen.primitives.ptx import amended
from tcjit.errors import DeviceError
from tcjit.runtime.binaries.deferred_import import import_numba_cuda
from tcjit.runtime.binaries.numba_settings import numba_config, own_settings, refuse_simulator
from tcjit.runtime.recipe import Binary
from tcjit.support.forking import compiling, delaying_forks, exclusively, precede_logging

_CPU_ENTRY = "kernel"
_OLDEST_PTX = 8  # that of CUDA 12

precede_logging()


@dataclass(frozen=True)
class Job:
    """Everything that decides a kernel's machine code, beside the installed tool chain."""

    source: str
    compute_capability: tuple[int, int] | None  # None for a CPU
    fast_math: bool = False
    cpu: tuple[str, str] | None = None  # its name and features, unless it is this machine's


def build(job: Job) -> Binary:
    """Threads take turns in Numba, but run NVVM and nvJitLink side by side."""
    if job.compute_capability is None:
        return _to_object(job)
    ptx = to_ptx(job)
    entry = re.search(r"\.entry (\w+)", ptx)
    assert entry
    return Binary(to_cubin(ptx, job.compute_capability), entry[1])


def _execute(job: Job) -> tuple[dict[str, Any], Any]:
    from numba import types

    module: dict[str, Any] = {"__name__": "tcjit_generated"}
    exec(compile(job.source, "<tcjit kernel>", "exec", dont_inherit=True), module)
    return module, types.void(*module["KERNEL"].__annotations__.values())


def to_ptx(job: Job) -> str:
    assert job.compute_capability
    architecture, is_fast = ptx_architecture(job.compute_capability), job.fast_math
    with exclusively(), _row_stack_restored(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _numba_cuda()
        from tcjit.runtime.binaries.gpu_pipeline import to_nvvm_ir

        module, signature = _execute(job)
        with own_settings():
            modules = to_nvvm_ir(module["KERNEL"], signature.args, architecture, module["LAUNCH_BOUNDS"])
    # The source says where to fuse a multiply-add, so NVVM may add none of its own.
    flags = ["-opt=3", "-fma=0", f"-ftz={is_fast:d}", f"-prec-div={not is_fast:d}", f"-prec-sqrt={not is_fast:d}"]
    return amended(_optimise(modules, [*flags, "-arch=compute_" + "".join(map(str, architecture))]))


@cache
def _libdevice() -> bytes:
    return bytes(_numba_cuda().cudadrv.nvvm.LibDevice().get())


def _optimise(modules: Sequence[str], flags: list[str]) -> str:
    from cuda.bindings import nvvm

    libdevice = _libdevice()
    with delaying_forks():
        program = nvvm.create_program()
        try:
            for text in map(str.encode, modules):
                nvvm.add_module_to_program(program, text, len(text), "")
            nvvm.verify_program(program, len(flags), flags)
            nvvm.lazy_add_module_to_program(program, libdevice, len(libdevice), "")
            nvvm.compile_program(program, len(flags), flags)
            ptx = bytearray(nvvm.get_compiled_result_size(program))
            nvvm.get_compiled_result(program, ptx)
        except nvvm.nvvmError as failure:
            log = bytearray(nvvm.get_program_log_size(program))
            nvvm.get_program_log(program, log)
            raise RuntimeError(f"NVVM failed: {log.decode(errors='replace').strip(chr(0))}") from failure
        finally:
            nvvm.destroy_program(program)
    return ptx.decode().strip("\0").strip()


def _architecture(compute_capability: tuple[int, int]) -> tuple[int | str, ...]:
    """Hopper has `wgmma` only in the variant of its instruction set that later GPUs cannot run."""
    return (*compute_capability, "a") if compute_capability == (9, 0) else compute_capability


def ptx_architecture(compute_capability: tuple[int, int]) -> tuple[int | str, ...]:
    """From 10.0 NVVM ignores the hint to unroll, which leaves tiles in local memory. Older PTX assembles for those."""
    return (9, 0) if compute_capability > (9, 0) else _architecture(compute_capability)


def to_cubin(ptx: str, compute_capability: tuple[int, int]) -> bytes:
    """The driver is never given PTX, which it refuses from a tool chain newer than itself."""
    if "setmaxnreg" in ptx:
        return _assemble_whole(ptx, compute_capability)
    own = re.search(r"(?m)^\.version (\d+)\.(\d)", ptx)
    assert own
    readable = _readable_version(int(own[1]), int(own[2]), compute_capability)
    return _link(ptx.replace(own[0], readable, 1), compute_capability)


@cache
def _readable_version(major: int, minor: int, compute_capability: tuple[int, int]) -> str:
    """The newest that nvJitLink takes, up to NVVM's. It is often the older, as PyTorch's wheels pin it alone."""
    target = "sm_{}{}".format(*ptx_architecture(compute_capability))
    for tenths in range(10 * major + minor, 10 * _OLDEST_PTX - 1, -1):
        version = ".version {}.{}".format(*divmod(tenths, 10))
        with contextlib.suppress(RuntimeError):
            _link(f"{version}\n.target {target}\n.address_size 64\n.visible .entry e() {{ ret; }}", compute_capability)
            return version
    raise DeviceError(
        "nvJitLink {}.{} cannot assemble for compute capability {}.{}: upgrade it, or the PyTorch that pins it".format(
            *cuda_version(), *compute_capability
        )
    )


@delaying_forks()
def _link(ptx: str, compute_capability: tuple[int, int]) -> bytes:
    from cuda.bindings import nvjitlink

    flags = ["-arch=sm_" + "".join(map(str, _architecture(compute_capability)))]
    flags += ["-no-cache"] if nvjitlink.version() >= (12, 8) else []  # its own cache would start the driver
    try:
        linker = nvjitlink.create(len(flags), flags)
    except nvjitlink.nvJitLinkError as failure:
        raise RuntimeError(f"nvJitLink refused {flags}") from failure
    try:
        text = ptx.encode() + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    except nvjitlink.nvJitLinkError as failure:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise RuntimeError(f"nvJitLink failed: {log.decode(errors='replace').strip(chr(0))}") from failure
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)


@delaying_forks()
def _assemble_whole(ptx: str, compute_capability: tuple[int, int]) -> bytes:
    """nvJitLink assembles for separate compilation, in which `setmaxnreg` is ignored. NVRTC does not.

    It takes only C++, but passes inline assembly on unread. So the module goes between two empty kernels.
    """
    from cuda.bindings import nvrtc

    module = ptx.partition(".address_size 64")[2]
    source = f'__global__ void before() {{ asm volatile(R"ptx(ret; }} {module}\n.entry after() {{)ptx"); }}'
    flags = [b"-arch=sm_" + "".join(map(str, _architecture(compute_capability))).encode()]
    flags += [b"-no-cache"] if nvrtc.nvrtcVersion()[1:] >= (12, 9) else []
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
            raise RuntimeError(f"NVRTC failed: {log.decode(errors='replace').strip(chr(0))}")
        nvrtc.nvrtcGetCUBIN(program, cubin := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin)


@contextlib.contextmanager
def _row_stack_restored() -> Iterator[None]:
    """numba-cuda 0.30 registers `np.row_stack`, which NumPy 2.5 removed."""
    if "row_stack" in vars(np):
        yield
        return

    def row_stack(tup: Any) -> Any:
        return np.vstack(tup)

    vars(np)["row_stack"] = row_stack
    try:
        yield
    finally:
        del vars(np)["row_stack"]


INSTALL = "in tcjit's folder, run pip install '.[cu{major}]'"
_MISSING_CUDA = "the CUDA tool chain is not installed: " + INSTALL
_INACTIVE_CUDA = (
    "numba-cuda is on the path but not active, because Python did not run its .pth file: "
    "install it into this environment, or call site.addsitedir on its folder before importing Numba"
)


def _numba_cuda(driver_major: int = 13) -> Any:
    with compiling, _row_stack_restored():
        refuse_simulator()
        try:
            import numba_cuda  # noqa: F401  (Numba itself still ships an older numba.cuda)

            cuda = import_numba_cuda()
        except ModuleNotFoundError:
            raise DeviceError(_MISSING_CUDA.format(major=driver_major)) from None
        except ImportError as failure:  # such as parts of different ages that refuse each other
            raise DeviceError(f"cannot import numba-cuda: {' '.join(str(failure).split())}") from failure
    if cuda.implementation != "NVIDIA":
        raise DeviceError(_INACTIVE_CUDA)
    return cuda


@cache
@exclusively()
def cuda_version(driver_major: int = 13) -> tuple[int, int]:
    """The CUDA release of the libraries that compile. Raises if any is missing."""
    _numba_cuda(driver_major)
    try:
        from cuda.bindings import nvjitlink
        from numba.cuda.cudadrv import nvvm

        nvvm.NVVM()
        major, minor = nvjitlink.version()
    except Exception:  # each library has its own way to say that it is missing
        raise DeviceError(_MISSING_CUDA.format(major=driver_major)) from None
    return major, minor


def _llvm() -> Any:
    try:
        import llvmlite.binding as llvm
    except ModuleNotFoundError:
        raise DeviceError("kernels on the CPU are loaded by llvmlite, which is missing: pip install llvmlite") from None
    return llvm


def host_triple() -> str:
    """The processor's architecture and the operating system, as LLVM names them."""
    return str(_llvm().get_process_triple())


def host_machine(without: tuple[str, ...] = (), cpu: tuple[str, str] | None = None) -> Any:
    """`without` has the beginnings of features to leave out. `cpu` is another processor of this architecture."""
    llvm = _llvm()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = cpu or host_cpu()
    kept = ",".join("-" + each[1:] if each[1:].startswith(without) else each for each in features.split(","))
    return llvm.Target.from_default_triple().create_target_machine(name, kept, opt=3, jit=True)


@cache
def host_cpu() -> tuple[str, str]:
    """The processor's name and features."""
    llvm = _llvm()
    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        return "generic", ""


@exclusively()
def _to_object(job: Job) -> Binary:
    """Numba only translates, since it would also load the result. The source says where the vectors are."""
    import llvmlite.binding as llvm

    # Left to the collector, the context could be freed before its module.
    with llvm.create_context() as context, llvm.parse_assembly(_to_llvm(job), context) as module:
        tuning = llvm.create_pipeline_tuning_options(speed_level=3)
        tuning.slp_vectorization = tuning.loop_vectorization = False
        machine = host_machine(cpu=job.cpu)
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        # LLVM 22 miscompiles some selects on short masks with AVX-512, so kernels that have one do without it.
        if any(int(lanes) % 8 for lanes in re.findall(r"<(\d+) x i1>", str(module))):
            machine = host_machine(("avx512", "avx10", "amx"), job.cpu)
        return Binary(machine.emit_object(module), _CPU_ENTRY)


def _to_llvm(job: Job) -> str:
    numba_config()
    from tcjit.runtime.binaries.cpu_pipeline import to_llvm_ir

    module, signature = _execute(job)
    return to_llvm_ir(module["KERNEL"], signature.args, job.fast_math, _CPU_ENTRY)
