"""What a stage's busiest loop does with memory, which decides the schedules worth trying."""

from dataclasses import dataclass, replace
from math import gcd

from tcjit.codegen.device import WARP
from tcjit.codegen.families.tiled.tiling import paths
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import WIDEST_ACCESS_BYTES, Load, Var
from tcjit.codegen.ir.footprint import SECTOR_BYTES, footprint
from tcjit.codegen.ir.stage import Stage
from tcjit.support.forking import cached_property


@dataclass(frozen=True)
class Access:
    load: Load
    axes: frozenset[Var]
    size: int
    contiguous: Var | None  # the axis with the shortest stride
    lanes: int  # the widest aligned access along that axis
    overlapping: frozenset[Var]  # axes whose neighbouring points share elements, as in a convolution


class AccessPattern:
    def __init__(self, stage: Stage, has_warps: bool = False) -> None:
        path = max(paths(stage.root), key=lambda sweeps: al.points(axis for each in sweeps for axis in each.axes))
        self.scope = [axis for sweep in path for axis in sweep.axes]
        self.reduced = list(path[-1].axes[::-1]) if len(path) > 1 else []
        self.reads = sorted(map(self._access, path[-1].loads), key=lambda access: -access.size)
        self.write = self._access(stage.root.writes[0].target)
        # Computed subscripts of neighbouring points are often close, and rows that lie a sector apart never are.
        self.placing = self._computed_axis(self.write.load) if has_warps else None
        self.write = replace(self.write, contiguous=self.placing) if self.placing else self.write
        kept = [axis for axis in reversed(self.scope) if axis not in self.reduced]
        self.outer = sorted(kept, key=lambda axis: axis is not self.write.contiguous)  # both lists are innermost first

    def _access(self, load: Load) -> Access:
        box = footprint(load, self.scope, join_rows=False).widened
        first = box.dims[0] if box.dims and box.dims[0].stride else None
        contiguous = max(first.variables, key=lambda axis: axis.extent) if first else None
        lanes = gcd(box.aligned_lanes, al.length(contiguous).multiple) if contiguous and box.run > 1 else 1
        overlapping = frozenset(axis for dim in box.dims if len(dim.variables) > 1 for axis in dim.variables)
        return Access(load, frozenset(al.variables([load]) & set(self.scope)), box.size, contiguous, lanes, overlapping)

    def _computed_axis(self, load: Load) -> Var | None:
        """The innermost long one that moves a scatter irregularly, if its other axes all take large strides."""
        dims = footprint(load, self.scope, join_rows=False).dims
        if not dims or (dims[0].stride or 0) * load.dtype.itemsize < SECTOR_BYTES:
            return None
        return max((x.variables[0] for x in dims if not x.step), key=lambda axis: min(axis.extent, WARP), default=None)

    @property
    def widest(self) -> Access:
        """The access that moves the most data."""
        return self.reads[0] if self.reads and self.reads[0].size >= self.write.size else self.write

    @property
    def full_lanes(self) -> int:
        return WIDEST_ACCESS_BYTES // self.widest.load.dtype.itemsize

    @cached_property
    def reused(self) -> list[Var]:
        """The outer axes along which a thread that takes several points saves loads of the largest read."""
        if not self.reads:
            return []
        main = self.reads[0]
        is_stencil = sum(read.load.buffer == main.load.buffer and read.axes == main.axes for read in self.reads) > 2
        return [axis for axis in self.outer if is_stencil or axis in main.overlapping or axis not in main.axes]

    @cached_property
    def sides(self) -> tuple[list[Var], list[Var]] | None:
        """In a contraction, the outer axes that only one of two operands uses, with the innermost in the second."""
        for other in self.reads[1:] if self.reduced else ():
            main = self.reads[0]
            first = [axis for axis in self.outer if axis in main.axes - other.axes]
            second = [axis for axis in self.outer if axis in other.axes - main.axes]
            if first and second:
                return (second, first) if self.outer[0] in first else (first, second)
        return None

    @property
    def is_streaming(self) -> bool:
        return not self.reused and not self.sides
