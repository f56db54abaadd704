"""The CUDA driver API, through ctypes. Every call is checked.

It needs nothing but the driver itself, so a cached kernel starts without importing a tool chain.
"""

import ctypes
import os
import sys
from ctypes import byref, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

from tcjit.errors import DeviceError, OutOfMemory

LEGACY_STREAM = 0
EVERY_STREAM = -1  # stands for a stream that a library does not name

_OUT_OF_MEMORY, _NOT_INITIALIZED, _NO_DEVICE = 2, 3, 100
_NO_GPU = "no NVIDIA GPU {}: install the driver if there is one, or run on the CPU (--cpu, --device cpu, device='cpu')"
_FORKED = (
    "CUDA cannot be used in a process forked after CUDA was initialised:"
    " start processes with the 'spawn' method, or fork before the first GPU call"
)


class Attribute(IntEnum):
    CLOCK_KHZ = 13
    MULTIPROCESSORS = 16
    MEMORY_CLOCK_KHZ = 36
    MEMORY_BUS_BITS = 37
    L2_BYTES = 38
    THREADS_PER_MULTIPROCESSOR = 39
    COMPUTE_MAJOR = 75
    COMPUTE_MINOR = 76
    SHARED_BYTES_OPT_IN = 97
    HAS_MEMORY_POOLS = 115


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class Driver:
    """`library` is libcuda, or a stand-in with the same functions."""

    def __init__(self, library: Any) -> None:
        self.library = library
        status = library.cuInit(0)
        if status == _NO_DEVICE:
            raise DeviceError(_NO_GPU.format("is visible (see CUDA_VISIBLE_DEVICES)"))
        if status == _NOT_INITIALIZED:
            raise DeviceError(_FORKED)
        self.check(status, "cuInit")
        self.version = divmod(self._get(c_int, "cuDriverGetVersion") // 10, 100)
        self.count: int = self._get(c_int, "cuDeviceGetCount")

    def check(self, status: int, function: str) -> None:
        if status:
            name, text = ctypes.c_char_p(), ctypes.c_char_p()
            self.library.cuGetErrorName(status, byref(name))
            self.library.cuGetErrorString(status, byref(text))
            message = f"{function} failed with {(name.value or b'').decode() or status}: {(text.value or b'').decode()}"
            raise (OutOfMemory if status == _OUT_OF_MEMORY else DeviceError)(message)

    def call(self, function: str, *arguments: Any) -> None:
        """Whole numbers are passed in 64 bits, which also serves for narrower parameters."""
        wide = (c_void_p(each) if isinstance(each, int) else each for each in arguments)
        self.check(getattr(self.library, function)(*wide), function)

    def _get(self, kind: Any, function: str, *arguments: Any) -> Any:
        result = kind()
        self.call(function, byref(result), *arguments)
        return result.value or 0

    def handle(self, function: str, *arguments: Any) -> int:
        """Calls a function that makes something, and returns its address."""
        return int(self._get(c_void_p, function, *arguments))

    def device(self, ordinal: int) -> int:
        return int(self._get(c_int, "cuDeviceGet", ordinal))

    def attribute(self, device: int, attribute: Attribute) -> int:
        return int(self._get(c_int, "cuDeviceGetAttribute", int(attribute), device))

    def name(self, device: int) -> str:
        text = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", text, len(text), device)
        return text.value.decode()

    def memory_bytes(self, device: int) -> int:
        return int(self._get(c_size_t, "cuDeviceTotalMem_v2", device))

    def locate(self, pointer: int) -> tuple[int | None, bool]:
        """The GPU that memory belongs to, or None for the host, and whether the driver knows of it at all."""
        kind, managed, ordinal = c_uint(), c_uint(), c_int()
        attributes = (c_int * 3)(2, 8, 9)  # memory type, is managed, device ordinal
        results = (c_uint64 * 3)(*map(ctypes.addressof, (kind, managed, ordinal)))
        self.call("cuPointerGetAttributes", 3, attributes, results, pointer)
        return (ordinal.value if kind.value > 1 or managed.value else None), kind.value != 0

    def is_capturing(self, stream: int) -> bool:
        state = c_int()
        # Asking about the default stream fails while another stream is capturing.
        return bool(self.library.cuStreamIsCapturing(c_void_p(stream), byref(state)) or state.value)

    def elapsed_us(self, start: int, end: int) -> float:
        self.call("cuEventSynchronize", end)
        return 1000 * float(self._get(c_float, "cuEventElapsedTime", start, end))


_driver: Driver | None = None
_forked = False


def driver() -> Driver:
    global _driver
    if _forked:
        raise DeviceError(_FORKED)
    if _driver is None:
        try:
            library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError:
            raise DeviceError(_NO_GPU.format("driver was found")) from None
        _driver = Driver(library)
    return _driver


def is_usable() -> bool:
    """Whether this process has started the driver, and may still call it."""
    return _driver is not None and not _forked


def _after_fork() -> None:
    global _forked
    _forked = _driver is not None


os.register_at_fork(after_in_child=_after_fork)
