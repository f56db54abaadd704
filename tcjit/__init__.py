"""Write tensor math in index notation, and get a fast GPU kernel."""

from tcjit.arrays import synchronize, to_device, to_numpy
from tcjit.defining import define, load
from tcjit.errors import (
    ArgumentError,
    DeviceError,
    Error,
    FileError,
    IndexOutOfRange,
    OptionsError,
    OutOfMemory,
    PlacementError,
    ProgramError,
    ProgramWarning,
    ScheduleError,
    ShapeError,
    TuningError,
    TuningWarning,
    TypeMismatch,
)
from tcjit.kernel import Kernel
from tcjit.options.options import Options
from tcjit.runtime.arrays.device_array import DeviceArray

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "DeviceArray",
    "DeviceError",
    "Error",
    "FileError",
    "IndexOutOfRange",
    "Kernel",
    "Options",
    "OptionsError",
    "OutOfMemory",
    "PlacementError",
    "ProgramError",
    "ProgramWarning",
    "ScheduleError",
    "ShapeError",
    "TuningError",
    "TuningWarning",
    "TypeMismatch",
    "define",
    "load",
    "synchronize",
    "to_device",
    "to_numpy",
]
