"""The element types that matrix instructions take, and splitting a float32 into pieces of such a type."""

from dataclasses import dataclass

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr
from tcjit.lang.dtypes import DType

_F32 = DType.FLOAT32


@dataclass(frozen=True)
class Format:
    """One instruction takes eight words along the depth. `name` and `sums_name` are PTX's."""

    name: str
    sums: DType
    sums_name: str
    word: DType = DType.UINT32
    has_wgmma: bool = True
    is_transposable: bool = False  # whether a tile may be contiguous along its lines


FORMATS = {
    DType.FLOAT16: Format("f16", _F32, "f32", is_transposable=True),
    DType.BFLOAT16: Format("bf16", _F32, "f32", is_transposable=True),
    _F32: Format("tf32", _F32, "f32"),
    DType.FLOAT8_E4M3: Format("e4m3", _F32, "f32"),
    DType.FLOAT8_E5M2: Format("e5m2", _F32, "f32"),
    DType.INT8: Format("s8", DType.INT32, "s32"),
    DType.UINT8: Format("u8", DType.INT32, "s32"),
    DType.FLOAT64: Format("f64", DType.FLOAT64, "f64", DType.FLOAT64, has_wgmma=False, is_transposable=True),
}


def instruction_depth(dtype: DType) -> int:
    return 8 * FORMATS[dtype].word.itemsize // dtype.itemsize


def signature(left: DType, right: DType) -> str:
    """The types of the sums and of both operands, as PTX lists them."""
    return f"{FORMATS[left].sums_name}.{FORMATS[left].name}.{FORMATS[right].name}"


@dataclass(frozen=True)
class Split:
    """A float32 times `scale`, as the sum of `count` pieces. Each is what the earlier ones leave, rounded.

    The scale lifts the least float32 to a normal bfloat16, so three pieces are always exact, or else not finite.
    """

    count: int = 3
    dtype: DType = DType.BFLOAT16
    scale: float = 2.0**23

    def pieces(self, value: Expr) -> list[Expr]:
        rest, found = al.rounded(al.op("mul", value, al.const(self.scale, _F32))), []
        for _ in range(self.count):
            found.append(al.cast(rest, self.dtype))
            rest = al.op("sub", rest, al.cast(found[-1], _F32))
        return found


FRACTION_IN_HALVES = Split(2, DType.FLOAT16, 2.0**15)  # holds a number from 0 to 1, to 2^-22 of it or 2^-40
FOR_TF32 = Split(2, scale=1)  # with no scale, the sums stay in the tensor cores, as those of tf32 do


def piece_pairs(lefts: int, rights: int) -> list[tuple[int, int]]:
    """The products of pieces that outweigh the last piece's rounding, the smallest first."""
    pairs = [(left, right) for left in range(lefts) for right in range(rights) if left + right < max(lefts, rights)]
    return sorted(pairs, key=sum, reverse=True)
