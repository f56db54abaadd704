"""Element types and their promotion."""

from enum import Enum
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType(Enum):
    BOOL = "bool", "u", 1
    INT8 = "int8", "i", 8
    INT16 = "int16", "i", 16
    INT32 = "int32", "i", 32
    INT64 = "int64", "i", 64
    UINT8 = "uint8", "u", 8
    UINT16 = "uint16", "u", 16
    UINT32 = "uint32", "u", 32
    UINT64 = "uint64", "u", 64
    FLOAT16 = "float16", "f", 16
    BFLOAT16 = "bfloat16", "f", 16
    FLOAT32 = "float32", "f", 32
    FLOAT64 = "float64", "f", 64

    def __init__(self, label: str, kind: str, bits: int) -> None:
        self.label = label
        self.bits = bits
        self.itemsize = max(bits // 8, 1)
        self.is_float = kind == "f"
        self.is_unsigned = kind == "u"
        self.is_half = kind == "f" and bits == 16

    __hash__ = object.__hash__  # Enum's own is written in Python, and dtypes key hot caches

    def __str__(self) -> str:
        return self.label

    @property
    def keyword(self) -> str:
        """Its usual name in a program."""
        return {DType.FLOAT16: "half", DType.FLOAT32: "float", DType.FLOAT64: "double"}.get(self, self.label)

    @property
    def computed_as(self) -> "DType":
        """The type in which arithmetic on these values is carried out."""
        return DType.FLOAT32 if self.is_half else self

    @property
    def limits(self) -> tuple[int, int]:
        """The smallest and the largest value of an integer type."""
        if self.is_unsigned:
            return 0, 2**self.bits - 1
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    def wrap(self, value: int) -> int:
        if self is DType.BOOL:
            return int(value != 0)
        lowest = self.limits[0]
        return (value - lowest) % (1 << self.bits) + lowest

    @property
    def numpy(self) -> np.dtype[Any]:
        return _numpy_dtype(self.label)


@cache
def _numpy_dtype(label: str) -> np.dtype[Any]:
    if label == "bfloat16":
        import ml_dtypes

        label = ml_dtypes.bfloat16
    return np.dtype(label)


BY_NAME = {dtype.label: dtype for dtype in DType} | {
    "float": DType.FLOAT32,
    "double": DType.FLOAT64,
    "half": DType.FLOAT16,
    "int": DType.INT32,
    "byte": DType.UINT8,
}


def promote(a: DType, b: DType) -> DType:
    if a is b:
        return a
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.is_half and b.is_half:
        return DType.FLOAT32
    if a.is_float or (a.is_unsigned and b.is_unsigned):
        return a if a.bits > b.bits else b
    return BY_NAME[f"int{max(a.bits, b.bits)}"]
