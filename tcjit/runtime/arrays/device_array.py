"""A GPU array for people who use no array framework."""

from dataclasses import replace
from math import prod
from types import EllipsisType
from typing import Any

import numpy as np

from tcjit.errors import ArgumentError
from tcjit.lang.binding import Shape
from tcjit.lang.dtypes import Array
from tcjit.runtime.arrays import dlpack
from tcjit.runtime.arrays.transfer import to_host
from tcjit.runtime.arrays.view import View
from tcjit.runtime.cuda.device import gpu
from tcjit.runtime.cuda.driver import EVERY_STREAM
from tcjit.runtime.cuda.faults import faults

_Subscript = int | np.integer | slice | EllipsisType | None


class DeviceArray:
    """It can be sliced, transposed and printed, and other libraries can read it in place. It does no arithmetic."""

    def __init__(self, view: View) -> None:
        assert view.gpu is not None
        self._view = view
        self.gpu: int = view.gpu

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._view.dtype.numpy

    @property
    def T(self) -> "DeviceArray":
        return DeviceArray(replace(self._view, shape=self.shape[::-1], strides=self._view.strides[::-1]))

    def __len__(self) -> int:
        return len(self._view.as_numpy())

    def __getitem__(self, key: Any) -> "DeviceArray":
        parts = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, bool) or not isinstance(part, _Subscript) for part in parts):
            raise ArgumentError("a device array takes integers, slices, None and '...'; use tc.to_numpy for the rest")
        # NumPy does the arithmetic. With an ellipsis it always gives a view, and never touches the memory.
        sliced = self._view.as_numpy()[parts if ... in parts else (*parts, ...)]
        pointer = sliced.ctypes.data if sliced.size else 0
        return DeviceArray(replace(self._view, pointer=pointer, shape=sliced.shape, strides=sliced.strides))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a device array can only reach the host as a copy")
        values = to_host(self._view)
        faults.raise_pending()
        return values if dtype is None else values.astype(dtype)

    def __float__(self) -> float:
        return float(self.__array__())

    def __int__(self) -> int:
        return int(self.__array__())

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __str__(self) -> str:
        return str(self.__array__())

    def __repr__(self) -> str:
        values = np.array2string(self.__array__(), separator=", ", prefix="DeviceArray(")
        return f"DeviceArray({values}, dtype={self.dtype}, gpu={self.gpu})"

    def __reduce__(self) -> Any:
        raise ArgumentError("a device array cannot be pickled; copy it to the host with tc.to_numpy")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        view = self._view
        view.owner.mark_exported()
        gpu(self.gpu).order(view.stream, EVERY_STREAM)  # PyTorch does not read "stream"
        return {
            "shape": view.shape,
            "typestr": self.dtype.str,
            "data": (view.pointer, False),
            "strides": None if view.is_contiguous else view.strides,
            "stream": view.stream or 1,
            "version": 3,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.gpu

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a device array is exported only in place; use tc.to_numpy for a copy")
        self._view.owner.mark_exported()
        if stream != -1:
            gpu(self.gpu).order(self._view.stream, 0 if stream in (None, 1) else stream)
        return dlpack.export(self._view, max_version)
