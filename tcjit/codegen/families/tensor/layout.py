"""How a contraction's operands get to the tensor cores: which is on the left, and where it is split or packed."""

from dataclasses import dataclass, replace
from typing import Generic

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.tensor.emit.swizzle import CHUNK_BYTES
from tcjit.codegen.families.tensor.match.contraction import Kind, in_float8
from tcjit.codegen.families.tensor.match.operands import Operand
from tcjit.codegen.families.tensor.packing import packed
from tcjit.codegen.families.tiled.family import default_kernels
from tcjit.codegen.ir.stage import Stage
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.codegen.schedule import Path, Schedule, Setting
from tcjit.lang.dtypes import DType

SWAP, IN_REGISTERS, PACK, FLOAT8 = ("swap",), ("left_in_registers",), ("pack",), ("float8",)


@dataclass(frozen=True)
class Layout:
    swaps: bool = False
    in_registers: bool = False
    packs: bool = False
    in_float8: bool = False

    @staticmethod
    def of(schedule: Schedule) -> "Layout":
        return Layout(*(bool(schedule.get(path)) for path in (SWAP, IN_REGISTERS, PACK, FLOAT8)))

    @property
    def settings(self) -> dict[Path, Setting]:
        return {SWAP: self.swaps, IN_REGISTERS: self.in_registers, PACK: self.packs, FLOAT8: self.in_float8}


@dataclass(frozen=True)
class LaidOut(Generic[Kind]):
    """Each of its operands has a tile. `layout` is without the choices that made no difference."""

    layout: Layout
    contraction: Kind
    packing: tuple[Stage, ...]

    def packing_kernels(self, device: DeviceModel) -> list[DeviceKernel]:
        return [kernel for stage in self.packing for kernel in default_kernels(stage, device)]


def laid_out(name: str, contraction: Kind, layout: Layout) -> LaidOut[Kind]:
    own = contraction.swapped() if layout.swaps else contraction
    narrow = in_float8(own) if layout.in_float8 else None
    own = narrow or own
    held = {each.left: replace(each.left, in_registers=True) for each in own.products if gains_in_registers(each.left)}
    if in_registers := layout.in_registers and bool(held):
        own = own.map(lambda each: [held.get(each, each)])
    own = own.map(Operand.pieces)
    stages, own = (layout.packs and not own.window and packed(name, own)) or ([], own)
    # Packing the other operand may pad the depth, after which a computed one has no plain source.
    if not all(x.source or (x.as_copy and x.dtype is DType.FLOAT32) for x in own.operands if x.in_registers):
        return laid_out(name, contraction, replace(layout, in_registers=False))
    return LaidOut(Layout(layout.swaps, in_registers, bool(stages), bool(narrow)), own, tuple(stages))


def gains_in_registers(left: Operand) -> bool:
    """A float is then split as it is used, tf32 needs no transposed or aligned copy, and what is computed no wait."""
    if left.source:
        return left.dtype in (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)
    is_awkward = left.lies_along_lines or left.async_lanes * left.dtype.itemsize < CHUNK_BYTES
    return left.dtype is DType.FLOAT32 and bool(left.as_copy) and bool(left.split or is_awkward)
