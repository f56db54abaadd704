"""What schedules need to know about the hardware that they are for."""

from dataclasses import dataclass, replace
from typing import Literal

from tcjit.errors import OptionsError
from tcjit.support.messages import brief

Target = Literal["cuda", "cpu"]

WARP = 32


@dataclass(frozen=True)
class DeviceModel:
    target: Target
    name: str
    processors: int
    compute_capability: tuple[int, int] = (0, 0)
    shared_bytes: int = 128 * 1024  # for one block; on the CPU, scratch memory on the stack
    threads_per_processor: int = 1
    cache_bytes: int = 0
    clock_mhz: float = 0
    bandwidth_gb_s: float = 0
    vector_bytes: int = 16  # of a CPU's registers
    vector_registers: int = 16

    @property
    def is_gpu(self) -> bool:
        return self.target == "cuda"

    @property
    def has_clusters(self) -> bool:
        """Of the portable size, which a small part of a GPU may not fit."""
        return self.compute_capability >= (9, 0) and self.processors >= 32

    @property
    def most_threads(self) -> int:
        return 1024 if self.is_gpu else 1


def memory_bandwidth(clock_mhz: float, bus_bits: int) -> float:
    """In GB/s, with two transfers in each cycle."""
    return 2 * clock_mhz * bus_bits / 8 / 1000


# As the driver reports them: name, multiprocessors, compute capability, KiB of shared memory for a block, threads on a
# multiprocessor, MiB of L2, clock in MHz, and the memory's clock and bus width.
_GPUS = {
    "T4": ("Tesla T4", 40, (7, 5), 64, 1024, 4, 1590, (5001, 256)),
    "A100": ("NVIDIA A100-SXM4-40GB", 108, (8, 0), 163, 2048, 40, 1410, (1215, 5120)),
    "L4": ("NVIDIA L4", 58, (8, 9), 99, 1536, 48, 2040, (6251, 192)),
    "RTX 3090": ("NVIDIA GeForce RTX 3090", 82, (8, 6), 99, 1536, 6, 1695, (9751, 384)),
    "RTX 4090": ("NVIDIA GeForce RTX 4090", 128, (8, 9), 99, 1536, 72, 2520, (10501, 384)),
    "RTX 5090": ("NVIDIA GeForce RTX 5090", 170, (12, 0), 99, 1536, 96, 2407, (14001, 512)),
    "H100": ("NVIDIA H100 80GB HBM3", 132, (9, 0), 227, 2048, 50, 1980, (2619, 5120)),
    "H200": ("NVIDIA H200", 132, (9, 0), 227, 2048, 60, 1980, (3201, 6016)),
    "B200": ("NVIDIA B200", 148, (10, 0), 227, 2048, 126.5, 1965, (3996, 7680)),
}
GPU_MODELS = {
    short: DeviceModel(
        "cuda", name, count, capability, shared << 10, threads, int(l2 * 2**20), float(clock), memory_bandwidth(*memory)
    )
    for short, (name, count, capability, shared, threads, l2, clock, memory) in _GPUS.items()
}

# Stands in when CUDA code is wanted and no GPU is present.
TYPICAL_GPU = replace(GPU_MODELS["A100"], name="a typical GPU")


def named_gpu(name: object) -> DeviceModel:
    if not isinstance(name, str) or name not in GPU_MODELS:
        raise OptionsError(f"there is no GPU model {brief(name)}; the models are {', '.join(GPU_MODELS)}")
    return GPU_MODELS[name]
