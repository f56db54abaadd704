"""The small kernels around a tensor-core one, which the tiled family lowers with its default schedules."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tcjit.codegen import algebra as al
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.expr import Buffer, Expr, Load, Space, Var
from tcjit.codegen.loops import Kernel
from tcjit.codegen.ranking import default_schedule
from tcjit.codegen.stage import Stage, Sweep, separate
from tcjit.codegen.tensor.shape import LONGEST_PART
from tcjit.codegen.tiled.family import TiledFamily
from tcjit.errors import ScheduleError
from tcjit.lang.dtypes import DType

_MOST_PARTIAL_BYTES = 256 << 20


def plain_kernels(stage: Stage, device: DeviceModel) -> list[Kernel]:
    family = TiledFamily(stage.merged(stage.mergeable), device)
    return family.lower(default_schedule(family))


@dataclass(frozen=True)
class Temporary:
    """A contiguous array in the workspace, with a dimension for each axis."""

    buffer: Buffer
    axes: tuple[Var, ...]

    @staticmethod
    def over(name: str, dtype: DType, axes: Sequence[Var]) -> "Temporary":
        return Temporary(Buffer(name, dtype, Space.GLOBAL, al.points(axes)), tuple(axes))

    @property
    def element(self) -> Load:
        backwards = self.axes[::-1]
        return al.load(self.buffer, al.flatten(backwards, [axis.extent for axis in backwards]))


def check_partials(partials: Iterable[Temporary], terms: int) -> None:
    """A sum of very many terms has to be split, whatever that takes."""
    if terms <= LONGEST_PART and (nbytes := sum(each.buffer.nbytes for each in partials)) > _MOST_PARTIAL_BYTES:
        raise ScheduleError(f"its parts take {nbytes} bytes, and the limit is {_MOST_PARTIAL_BYTES}")


def combining_stage(name: str, parts: int, epilogue: Sweep, totals: Mapping[Var, Expr]) -> Stage:
    """The epilogue as a kernel of its own. `totals` gives each result as a reduction over the parts."""
    values, inner, _ = separate([al.substitute(value, totals) for value in epilogue.values], "")
    writes = tuple(replace(each, value=value) for each, value in zip(epilogue.writes, values, strict=False))
    root = replace(epilogue, inner=inner, writes=writes, fault=values[-1])
    return Stage(f"{name}.combine", (f"Combine the {parts} parts of the reduction.",), root)
