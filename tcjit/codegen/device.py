"""What schedules need to know about the hardware that they are for."""

from dataclasses import dataclass
from typing import Literal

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
    def most_threads(self) -> int:
        return 1024 if self.is_gpu else 1


# Stands in when CUDA code is wanted and no GPU is present.
TYPICAL_GPU = DeviceModel("cuda", "a typical GPU", 108, (8, 0), 163 * 1024, 2048, 40 << 20, 1410, 1555)
