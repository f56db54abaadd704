"""What machine code needs of the processor or the GPU that runs it."""

from dataclasses import dataclass, replace

from tcjit.codegen.device import DeviceModel
from tcjit.errors import OptionsError
from tcjit.runtime.binaries import toolchain
from tcjit.runtime.cpu.launch import cpu_model
from tcjit.runtime.cuda.device import Gpu
from tcjit.support.messages import brief, format_bytes

_V3 = tuple("avx avx2 bmi bmi2 cx16 f16c fma lzcnt movbe popcnt sahf sse3 sse4.1 sse4.2 ssse3 xsave".split())
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_LEVELS = {"x86-64-v3": (_V3, 32, 16), "x86-64-v4": (_V4, 64, 32)}  # features, and the bytes and number of registers
CPU_MODELS = (*_LEVELS, "native")


@dataclass(frozen=True)
class CpuMachine:
    """Any processor with these features, under one architecture and operating system."""

    name: str
    triple: str
    features: tuple[str, ...]

    def __str__(self) -> str:
        return f"CPU ({self.name})"

    def shortfall(self, gpu: Gpu | None) -> str | None:
        """Why the code cannot run on that GPU, or on this machine's CPU."""
        if gpu:
            return f"the call runs on {gpu}"
        if _platform(own := toolchain.host_triple()) != _platform(self.triple):
            return f"the code is for {self.triple}, and this is {own}"
        lacking = sorted(set(self.features) - set(_host_features()))
        return f"this CPU lacks {', '.join(lacking)}" if lacking else None

    def distance(self, gpu: Gpu | None) -> float:
        """Of several machines whose code can run, the nearest suits best."""
        return -len(self.features)


@dataclass(frozen=True)
class GpuMachine:
    """Any GPU of one compute capability that has what the kernels were planned to use."""

    name: str
    compute_capability: tuple[int, int]
    processors: int
    shared_bytes: int
    has_clusters: bool
    cuda_major: int  # of the tool chain, whose cubins an older driver refuses

    def __str__(self) -> str:
        return "{} (compute capability {}.{})".format(self.name, *self.compute_capability)

    def shortfall(self, gpu: Gpu | None) -> str | None:
        if not gpu:
            return "the call runs on the CPU"
        if gpu.model.compute_capability != self.compute_capability:
            return "{} has compute capability {}.{}".format(gpu, *gpu.model.compute_capability)
        if gpu.model.shared_bytes < self.shared_bytes:
            return f"{gpu} has less than {format_bytes(self.shared_bytes)} of shared memory for a block"
        if self.has_clusters and not gpu.model.has_clusters:
            return f"{gpu} has too few multiprocessors for clusters"
        if gpu.driver.version[0] < self.cuda_major:
            return "the code is from CUDA {}, and the driver supports {}.{}".format(
                self.cuda_major, *gpu.driver.version
            )
        return None

    def distance(self, gpu: Gpu | None) -> float:
        assert gpu
        return -1 if gpu.model.name == self.name else abs(gpu.model.processors - self.processors)


Machine = CpuMachine | GpuMachine


@dataclass(frozen=True)
class Destination:
    """A machine to export for, and the model that plans for it."""

    machine: Machine
    model: DeviceModel

    def job(self, job: toolchain.Job) -> toolchain.Job:
        if isinstance(self.machine, CpuMachine) and self.machine.name in _LEVELS:
            return replace(job, cpu=(self.machine.name, ",".join(f"+{each}" for each in self.machine.features)))
        return job


def gpu_destination(model: DeviceModel) -> Destination:
    needs = model.compute_capability, model.processors, model.shared_bytes, model.has_clusters
    return Destination(GpuMachine(model.name, *needs, toolchain.cuda_version()[0]), model)


def cpu_destination(name: str | None = None) -> Destination:
    """By default, the highest level that this processor has, since other vendors' processors have that too."""
    own, triple = _host_features(), toolchain.host_triple()
    if name is None:
        name = max((level for level, (needed, _, _) in _LEVELS.items() if set(needed) <= set(own)), default="native")
    if name not in CPU_MODELS:
        raise OptionsError(f"there is no CPU model {brief(name)}; the models are {', '.join(CPU_MODELS)}")
    if name == "native":
        return Destination(CpuMachine(toolchain.host_cpu()[0], triple, own), cpu_model())
    if not triple.startswith("x86_64"):
        raise OptionsError(f"code for {name} can be made only on x86-64, and this is {triple}")
    features, vector_bytes, registers = _LEVELS[name]
    model = replace(cpu_model(), vector_bytes=vector_bytes, vector_registers=registers)
    # Winners are found by the model's name, and this machine's suit only registers like its own.
    return Destination(CpuMachine(name, triple, features), model if model == cpu_model() else replace(model, name=name))


def _host_features() -> tuple[str, ...]:
    return tuple(each[1:] for each in toolchain.host_cpu()[1].split(",") if each.startswith("+"))


def _platform(triple: str) -> list[str]:
    """Without the vendor, which only says who built LLVM."""
    architecture, _, *system = triple.split("-")
    return [architecture, *system]
