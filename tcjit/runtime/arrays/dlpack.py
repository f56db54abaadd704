"""The DLPack protocol, in both directions."""

import ctypes
from dataclasses import replace
from typing import Any

from tcjit.errors import ArgumentError
from tcjit.lang.dtypes import BY_NAME, DType
from tcjit.runtime.arrays.view import Library, View, byte_strides, dtype_named
from tcjit.runtime.capsules import capsule_name, capsule_pointer
from tcjit.runtime.cuda.device import gpu
from tcjit.runtime.cuda.driver import LEGACY_STREAM, driver

CPU, CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_KINDS = {0: "int", 1: "uint", 2: "float", 5: "complex"}
_CODES_BEYOND_NUMPY = {DType.BFLOAT16: 4, DType.FLOAT8_E4M3: 10, DType.FLOAT8_E5M2: 12}
_NAMED = {(6, 8): "bool"} | {(code, dtype.bits): dtype.label for dtype, code in _CODES_BEYOND_NUMPY.items()}
_READ_ONLY = 1
_LEGACY_STREAM_CODE, _NO_STREAM_CODE = 1, -1


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


def _open(capsule: object) -> tuple[_DLTensor, int]:
    if capsule_name(capsule) == b"dltensor_versioned":
        managed = _Versioned.from_address(capsule_pointer(capsule))
        return managed.tensor, managed.flags
    return _DLTensor.from_address(capsule_pointer(capsule)), 0


def view_of(array: Any, library: Library) -> View:
    """The capsule is kept unconsumed as the view's owner, so dropping it releases the memory."""
    device_type, device_id = array.__dlpack_device__()
    if device_type not in (CPU, CUDA, _CUDA_HOST, _CUDA_MANAGED):
        raise ArgumentError(
            f"it is on a device of DLPack type {int(device_type)}; copy it to the host or an NVIDIA GPU"
        )
    on_gpu = device_type in (CUDA, _CUDA_MANAGED)
    # A stream that is captured must not be tied to the default one.
    options = {"stream": _NO_STREAM_CODE if gpu(device_id).is_capturing() else _LEGACY_STREAM_CODE} if on_gpu else {}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        capsule = array.__dlpack__(**options)
    tensor, flags = _open(capsule)
    kind = _KINDS.get(tensor.code, f"code {tensor.code}, ")
    lanes = "" if tensor.lanes == 1 else f"x{tensor.lanes}"
    dtype = dtype_named(_NAMED.get((tensor.code, tensor.bits), f"{kind}{tensor.bits}") + lanes)
    shape = tuple(tensor.shape[dim] for dim in range(tensor.rank))
    strides = byte_strides(shape, dtype)
    if tensor.strides:
        strides = tuple(tensor.strides[dim] * dtype.itemsize for dim in range(tensor.rank))
    pointer = (tensor.data or 0) + tensor.byte_offset
    ordinal = (driver().locate(pointer)[0] if all(shape) else int(device_id)) if on_gpu else None
    return View(pointer, shape, strides, dtype, ordinal, LEGACY_STREAM, library, capsule, not flags & _READ_ONLY)


def address_of(array: Any) -> int:
    """Of an array whose type, layout and stream are known."""
    capsule = array.__dlpack__()  # it owns the structure
    tensor, _ = _open(capsule)
    return int((tensor.data or 0) + tensor.byte_offset)


def export(view: View, max_version: tuple[int, int] | None) -> object:
    """NumPy makes the capsule, since its deleter is C and can run at any time; only the labels are changed."""
    code = _CODES_BEYOND_NUMPY.get(view.dtype)
    bits = replace(view, dtype=BY_NAME[f"uint{view.dtype.bits}"]) if code else view
    capsule = bits.as_numpy().__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.data, tensor.device_type, tensor.device_id = view.pointer, CUDA, view.gpu
    tensor.code = code or tensor.code
    return capsule
