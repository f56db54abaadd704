"""Recognising arrays, and making new ones of the same kind. A library is used only if it is already imported."""

import sys
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from tcjit.errors import ArgumentError
from tcjit.lang.binding import Shape
from tcjit.lang.dtypes import DType
from tcjit.runtime.arrays import dlpack
from tcjit.runtime.arrays.device_array import DeviceArray
from tcjit.runtime.arrays.memory import PLAIN, host_out_of_memory, numpy_view
from tcjit.runtime.arrays.tensors import in_memory
from tcjit.runtime.arrays.view import Library, View, byte_strides, dtype_named
from tcjit.runtime.cuda.device import gpu
from tcjit.runtime.cuda.driver import EVERY_STREAM, LEGACY_STREAM, driver

_MASKED = "it has a mask, which tcjit cannot honour; fill it first"


def view_of(array: Any) -> View:
    """Raises an ArgumentError whose message continues "cannot use this argument: "."""
    if isinstance(array, DeviceArray):
        return array._view
    if _is(array, "torch", "Tensor"):
        return TORCH.view(array)
    if _is(array, "cupy", "ndarray"):
        return CUPY.view(array)
    if _is(array, "jax", "Array"):
        return _Jax.view(array)
    if _is(array, "torch.fx", "Proxy"):  # which claims every attribute
        raise ArgumentError("it comes from torch.fx.symbolic_trace; trace with torch.export or make_fx")
    if hasattr(array, "__cuda_array_interface__"):
        from_numba = hasattr(array, "__cuda_ndarray__")
        return _interface_view(array, _Numba(array.stream) if from_numba else _Foreign(_namespace(array)))
    if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
        return dlpack.view_of(array, _Foreign(_namespace(array)))
    if not hasattr(array, "__array__"):
        raise ArgumentError(f"it is a {type(array).__name__}; pass an array, or a number for a scalar")
    if _is(array, "numpy.ma", "MaskedArray"):
        raise ArgumentError(_MASKED)
    host = np.asarray(array)
    if host.dtype.isnative:
        return replace(numpy_view(host), writable=isinstance(array, np.ndarray) and host.flags.writeable)
    return replace(numpy_view(host.astype(host.dtype.newbyteorder("="))), writable=False)


def result_of(view: View) -> Any:
    """What the caller gets for a new array."""
    return DeviceArray(view) if view.library is PLAIN and view.gpu is not None else view.library.finish(view)


def _is(array: Any, module: str, kind: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), kind, ()))


def _namespace(array: Any) -> Any:
    return array.__array_namespace__() if hasattr(array, "__array_namespace__") else None


def _interface_view(array: Any, library: Library) -> View:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ArgumentError(_MASKED)
    (pointer, read_only), shape = interface["data"], tuple(map(int, interface["shape"]))
    dtype = dtype_named(np.dtype(interface["typestr"]).name)
    strides = tuple(map(int, interface.get("strides") or byte_strides(shape, dtype)))
    stream = LEGACY_STREAM if interface.get("stream") in (None, 1) else int(interface["stream"])
    if "stream" not in interface and not library.frees_in_stream_order:  # before version 3, as PyTorch gives it
        stream = EVERY_STREAM
    ordinal, is_known = driver().locate(pointer) if all(shape) else (0, True)
    if not is_known:
        raise ArgumentError("the CUDA driver does not know its memory; it may have been freed")
    if ordinal is None and interface.get("stream"):  # pinned host memory that a kernel may still be writing
        driver().call("cuStreamSynchronize", stream)
    return View(pointer or 0, shape, strides, dtype, ordinal, stream, library, array, not read_only)


class _Torch(Library):
    def view(self, tensor: Any) -> View:
        torch = sys.modules["torch"]
        dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
        plain = in_memory(tensor)
        strides = tuple(stride * dtype.itemsize for stride in plain.stride())
        ordinal = plain.device.index if plain.is_cuda else None
        stream = LEGACY_STREAM if ordinal is None else torch.cuda.current_stream(ordinal).cuda_stream
        return View(plain.data_ptr(), tuple(plain.shape), strides, dtype, ordinal, stream, self, plain, plain is tensor)

    def empty(self, shape: Shape, dtype: DType, ordinal: int | None) -> View:
        torch, nbytes = sys.modules["torch"], prod(shape) * dtype.itemsize
        if ordinal is not None:
            with gpu(ordinal).allocating(nbytes):
                return self.view(torch.empty(shape, dtype=getattr(torch, dtype.label), device=f"cuda:{ordinal}"))
        try:
            return self.view(torch.empty(shape, dtype=getattr(torch, dtype.label), device="cpu"))
        except RuntimeError:
            raise host_out_of_memory(nbytes) from None


class _CuPy(Library):
    def view(self, array: Any) -> View:
        ordinal = driver().locate(array.data.ptr)[0] if array.size else array.device.id
        with array.device:
            stream = sys.modules["cupy"].cuda.get_current_stream().ptr
        dtype = dtype_named(array.dtype.name)
        return View(array.data.ptr, array.shape, array.strides, dtype, ordinal, stream, self, array)

    def empty(self, shape: Shape, dtype: DType, ordinal: int | None) -> View:
        if ordinal is None:
            return PLAIN.empty(shape, dtype, ordinal)
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(ordinal), gpu(ordinal).allocating(prod(shape) * dtype.itemsize):
            return self.view(cupy.empty(shape, dtype.numpy))


@dataclass(frozen=True)
class _Numba(Library):
    stream: Any  # it frees with cuMemFree, which waits for this

    def empty(self, shape: Shape, dtype: DType, ordinal: int | None) -> View:
        if ordinal is None:
            return PLAIN.empty(shape, dtype, ordinal)
        with gpu(ordinal).current(), gpu(ordinal).allocating(prod(shape) * dtype.itemsize):
            array = sys.modules["numba.cuda"].device_array(shape, dtype.numpy, stream=self.stream)
        return replace(_interface_view(array, self), gpu=ordinal)


@dataclass(frozen=True)
class _Foreign(Library):
    """A library with no allocator to call. Results are made here, and it takes them over if it can."""

    namespace: Any
    frees_in_stream_order = False

    def empty(self, shape: Shape, dtype: DType, ordinal: int | None) -> View:
        return replace(PLAIN.empty(shape, dtype, ordinal), library=self)

    def finish(self, view: View) -> Any:
        own = result_of(replace(view, library=PLAIN))
        return self.namespace.from_dlpack(own) if hasattr(self.namespace, "from_dlpack") else own


def require_wide_enough_jax(dtype: DType, fix: str) -> None:
    if (narrowed := sys.modules["jax"].dtypes.canonicalize_dtype(dtype.numpy)) != dtype.numpy:
        raise ArgumentError(f"JAX would narrow a result of type {dtype.label} to {narrowed}: {fix}")


class _Jax(_Foreign):
    is_immutable = True

    @staticmethod
    def view(array: Any) -> View:
        jax = sys.modules["jax"]
        if isinstance(array, jax.core.Tracer):
            raise ArgumentError("it is traced, and so has no values; do this outside jax.jit, grad and vmap")
        if array.is_deleted():
            raise ArgumentError("it has been deleted or donated")
        if len(array.devices()) > 1:
            raise ArgumentError("it is sharded; put it on one device, or call the kernel inside jax.jit or shard_map")
        dtype_named(array.dtype.name)  # before JAX refuses a key in its own words
        library = _Jax(jax.numpy)
        [device] = array.devices()
        view = numpy_view(np.asarray(array), library) if device.platform == "cpu" else dlpack.view_of(array, library)
        return replace(view, writable=False)

    def empty(self, shape: Shape, dtype: DType, ordinal: int | None) -> View:
        fix = "turn on jax_enable_x64, cast the result in the program, or pass another library's array as out="
        require_wide_enough_jax(dtype, fix)
        return super().empty(shape, dtype, ordinal)

    def finish(self, view: View) -> Any:
        jax = sys.modules["jax"]
        return jax.device_put(view.owner, jax.devices("cpu")[0]) if view.gpu is None else super().finish(view)


TORCH, CUPY = _Torch(), _CuPy()
