"""A program as pure definitions: every write makes a new tensor, and every index starts at 0."""

from collections.abc import Sequence
from dataclasses import dataclass

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Scatter, Var
from tcjit.lang.dtypes import DType

AFFORDABLE_EXCESS = 4  # times the program's data, for a long sum that is far dearer where it is not stored
_LONG_SUM, _TERMS_FOR_TILES = 48, 1 << 25


@dataclass(frozen=True)
class Definition:
    """`tensor` at `axes` is `value`, whose type is the tensor's.

    A Scatter is the exception: at each point of `axes`, it updates the tensor that was defined just before.
    """

    tensor: str
    axes: tuple[Var, ...]
    value: Expr
    statements: frozenset[int]
    is_result: bool = False
    is_stored: bool = False  # it must not be inlined
    ranks: int = 0  # it has a last dimension too, with so many of the largest terms of its one maximum
    outdates: frozenset[str] = frozenset()  # the versions of an updated input whose memory it writes
    is_alias: bool = False  # it only gives a new name to such a version, and so needs no kernel

    @property
    def shape(self) -> tuple[Expr, ...]:
        return (*map(al.length, self.axes), *[al.const(self.ranks)] * bool(self.ranks))

    @property
    def nbytes(self) -> int:
        return al.points(self.axes) * max(self.ranks, 1) * self.value.dtype.itemsize

    @property
    def written(self) -> str:
        return self.value.target if isinstance(self.value, Scatter) else self.tensor

    def at(self, subscripts: Sequence[Expr]) -> Expr:
        moved = {axis: at for axis, at in zip(self.axes, subscripts, strict=True) if at is not axis}
        return al.substitute(self.value, moved) if moved else self.value


def is_worth_storing(points: int, terms: int, excess: float) -> bool:
    """Of sums that a scatter would take without tiles. They would fill `excess` times the program's data."""
    return terms >= _LONG_SUM and points * terms >= _TERMS_FOR_TILES and excess <= AFFORDABLE_EXCESS


def earlier_contents(result: str) -> str:
    """The name of what a result held before the call: an input that is updated, or a copy of the caller's `out=`."""
    return f"{result}.0"


def widened(target: str) -> str:
    """The name of a scatter's target while it is kept in a wider type."""
    return f"{target}.wide"


def is_widened(tensor: str) -> bool:
    return tensor.endswith(widened(""))


def scalar_type(dtype: DType) -> DType:
    """How a scalar input is passed to a kernel."""
    return DType.UINT8 if dtype is DType.BOOL else dtype.computed_as
