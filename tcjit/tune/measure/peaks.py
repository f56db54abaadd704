"""The most bandwidth and arithmetic that a device offers."""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from tcjit.codegen.device import DeviceModel
from tcjit.lang.dtypes import DType
from tcjit.support.threads import side_by_side
from tcjit.tune.measure.backends import CpuBackend

# Multiply-adds of one multiprocessor in a cycle, by compute capability: float, double, and dense 16-bit tensor cores.
_MULTIPLY_ADDS = {
    (6, 0): (64, 32, 0),
    (6, 1): (128, 4, 0),
    (7, 0): (64, 32, 512),
    (7, 5): (64, 2, 512),
    (8, 0): (64, 32, 1024),
    (8, 6): (128, 2, 512),
    (8, 9): (128, 2, 512),
    (9, 0): (128, 64, 2048),
    (10, 0): (128, 64, 4096),
    (12, 0): (128, 2, 512),
}
_COPIED_BYTES, _MATRIX_SIDE, _TRIES = 128 << 20, 1024, 3


@dataclass(frozen=True)
class Peaks:
    """A GPU's follow from its clocks. A CPU does not tell, so a large copy and NumPy's matrix product are timed."""

    gb_s: float
    gflop_s: float | None  # in `dtype`; None on a GPU that is not known
    dtype: str
    tensor_core_gflop_s: float | None  # for 16-bit operands
    are_measured: bool


@cache
def peaks_of(device: DeviceModel, dtype: DType) -> Peaks:
    if not device.is_gpu:
        return Peaks(_copy_gb_s(device.processors), _product_gflop_s(dtype), str(dtype), None, True)
    counts = _MULTIPLY_ADDS.get(device.compute_capability, (0, 0, 0))
    single, double, tensor = (2 * each * device.processors * device.clock_mhz / 1e3 or None for each in counts)
    return Peaks(device.bandwidth_gb_s, double if dtype is DType.FLOAT64 else single, str(dtype), tensor, False)


@cache
def _copy_gb_s(threads: int) -> float:
    source, target = (np.array_split(np.ones(_COPIED_BYTES, np.uint8), threads) for _ in range(2))

    def copy() -> None:
        list(side_by_side(lambda at: np.copyto(target[at], source[at]), range(threads), threads))

    return 2 * _COPIED_BYTES / min(CpuBackend().once_us(copy) for _ in range(_TRIES)) / 1e3


def _product_gflop_s(dtype: DType) -> float:
    a, b, c = np.ones((3, _MATRIX_SIDE, _MATRIX_SIDE), dtype.numpy)
    return 2 * _MATRIX_SIDE**3 / min(CpuBackend().once_us(partial(np.matmul, a, b, c)) for _ in range(_TRIES)) / 1e3
