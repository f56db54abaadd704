"""Write tensor math in index notation, and get a fast GPU kernel."""

import importlib
from typing import TYPE_CHECKING

from tcjit.errors import (
    ArgumentError,
    BundleError,
    DeviceError,
    Error,
    FileError,
    IndexOutOfRange,
    OptionsError,
    OutOfMemory,
    PerformanceWarning,
    PlacementError,
    ProgramError,
    ProgramWarning,
    RecompilationWarning,
    ScheduleError,
    ShapeError,
    TuningError,
    TuningWarning,
    TypeMismatch,
)
from tcjit.support import forking

_HOMES = {
    "api.arrays": ("synchronize", "to_device", "to_numpy"),
    "api.define": ("define", "load"),
    "api.einsum": ("einsum", "einsum_kernel"),
    "kernel": ("Kernel",),
    "options.options": ("Options",),
    "runtime.arrays.device_array": ("DeviceArray",),
    "tune.report.benchmark": ("Benchmark",),
}

if TYPE_CHECKING:
    from tcjit import library
    from tcjit.api.arrays import synchronize, to_device, to_numpy
    from tcjit.api.define import define, load
    from tcjit.api.einsum import einsum, einsum_kernel
    from tcjit.kernel import Kernel
    from tcjit.options.options import Options
    from tcjit.runtime.arrays.device_array import DeviceArray
    from tcjit.tune.report.benchmark import Benchmark
else:

    def __getattr__(name: str) -> object:
        """Imports on first use, so that the command can handle Ctrl-C from its first moment."""
        if name == "library":
            forking.precede_logging()
            return importlib.import_module("tcjit.library")
        for module, names in _HOMES.items():
            if name in names:
                forking.precede_logging()
                return globals().setdefault(name, getattr(importlib.import_module(f"tcjit.{module}"), name))
        raise AttributeError(f"module 'tcjit' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Benchmark",
    "BundleError",
    "DeviceArray",
    "DeviceError",
    "Error",
    "FileError",
    "IndexOutOfRange",
    "Kernel",
    "Options",
    "OptionsError",
    "OutOfMemory",
    "PerformanceWarning",
    "PlacementError",
    "ProgramError",
    "ProgramWarning",
    "RecompilationWarning",
    "ScheduleError",
    "ShapeError",
    "TuningError",
    "TuningWarning",
    "TypeMismatch",
    "define",
    "einsum",
    "einsum_kernel",
    "library",
    "load",
    "synchronize",
    "to_device",
    "to_numpy",
]
