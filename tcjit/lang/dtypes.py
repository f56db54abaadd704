"""Element types and their promotion."""

from dataclasses import dataclass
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
    FLOAT8_E4M3 = "float8_e4m3fn", "f", 8
    FLOAT8_E5M2 = "float8_e5m2", "f", 8
    FLOAT16 = "float16", "f", 16
    BFLOAT16 = "bfloat16", "f", 16
    FLOAT32 = "float32", "f", 32
    FLOAT64 = "float64", "f", 64
    COMPLEX64 = "complex64", "c", 64
    COMPLEX128 = "complex128", "c", 128

    def __init__(self, label: str, kind: str, bits: int) -> None:
        self.label = label
        self.bits = bits
        self.itemsize = max(bits // 8, 1)
        self.is_float = kind in "fc"
        self.is_complex = kind == "c"  # only arguments and the checker have these: see tcjit.lang.pairs
        self.is_unsigned = kind == "u"
        self.is_narrow = kind == "f" and bits < 32  # only stored: arithmetic on it is in float32
        self.is_half = kind == "f" and bits == 16

    __hash__ = object.__hash__  # Enum's own is written in Python, and dtypes key hot caches

    def __str__(self) -> str:
        return self.label

    @property
    def keyword(self) -> str:
        """Its usual name in a program."""
        return _KEYWORDS.get(self, self.label)

    @property
    def computed_as(self) -> "DType":
        """The type in which arithmetic on these values is carried out."""
        return DType.FLOAT32 if self.is_narrow else self

    @property
    def part(self) -> "DType":
        """That of the real part."""
        return BY_LABEL[f"float{self.bits // 2}"] if self.is_complex else self

    @property
    def as_complex(self) -> "DType":
        return DType.COMPLEX128 if self.part is DType.FLOAT64 else DType.COMPLEX64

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
    if label.startswith(("bfloat", "float8")):
        import ml_dtypes

        label = getattr(ml_dtypes, label)
    return np.dtype(label)


@dataclass(frozen=True)
class Float8:
    """The layout of an 8-bit float. The codes above `largest_code` are NaN, after infinity if it has one."""

    mantissa_bits: int
    bias: int
    largest_code: int
    has_infinity: bool

    @property
    def largest(self) -> float:
        exponent, mantissa = divmod(self.largest_code, 1 << self.mantissa_bits)
        return (1 + mantissa * 2.0**-self.mantissa_bits) * 2.0 ** (exponent - self.bias)


FLOAT8 = {DType.FLOAT8_E4M3: Float8(3, 7, 0x7E, False), DType.FLOAT8_E5M2: Float8(2, 15, 0x7B, True)}

_KEYWORDS = {DType.FLOAT8_E4M3: "float8_e4m3", DType.FLOAT16: "half", DType.FLOAT32: "float", DType.FLOAT64: "double"}
BY_LABEL = {dtype.label: dtype for dtype in DType}  # as NumPy and PyTorch name them
BY_NAME = BY_LABEL | {dtype.keyword: dtype for dtype in DType} | {"int": DType.INT32, "byte": DType.UINT8}
# A Python number comes in the widest type of its kind, and promotes as a literal does.
LITERAL_TYPES = {DType.INT64: DType.INT32, DType.FLOAT64: DType.FLOAT32, DType.COMPLEX128: DType.COMPLEX64}


def promote(a: DType, b: DType) -> DType:
    if a is b:
        return a
    if a.is_complex or b.is_complex:
        return promote(a.part, b.part).as_complex
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.is_narrow and a.bits == b.bits:
        return DType.FLOAT32
    if a.is_float or (a.is_unsigned and b.is_unsigned):
        return a if a.bits > b.bits else b
    return BY_NAME[f"int{max(a.bits, b.bits)}"]
