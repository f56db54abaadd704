"""The matrices that a contraction multiplies, however many axes each of their sides has."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import gcd

from tcjit.codegen.families.tensor.match.factors import is_exact_product
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Const, Expr, Load, Op, Space, Var
from tcjit.codegen.ir.footprint import irregular_variables, split_offset, widest_lanes
from tcjit.codegen.ir.stage import NO_FAULT, Sweep, label
from tcjit.lang.dtypes import DType
from tcjit.support.forking import cached_property
from tcjit.support.graph import walk

Point = dict[Var, Expr]
PTX_TYPES = {DType.FLOAT16: "f16", DType.BFLOAT16: "bf16", DType.FLOAT32: "tf32"}


@dataclass(frozen=True)
class Side:
    """Axes that count as one side of a matrix. The last varies fastest."""

    axes: tuple[Var, ...] = ()

    @property
    def extent(self) -> int:
        """The most that `length` can be."""
        return al.points(self.axes)

    @property
    def length(self) -> Expr:
        return al.product(map(al.length, self.axes))

    def point(self, position: Expr) -> Point:
        backwards = self.axes[::-1]
        return dict(zip(backwards, al.unflatten(position, list(map(al.length, backwards))), strict=True))

    def confined(self, position: Expr, lanes: int = 1) -> tuple[Point, Expr]:
        """A point where `lanes` neighbours exist, and whether it is the one at `position`."""
        return self.point(al.minimum(position, al.sub(self.length, lanes))), al.compare("lt", position, self.length)

    def run(self, most: int) -> int:
        """How many of `most` neighbours are certain to differ only along the last axis."""
        return gcd(al.length(self.axes[-1]).multiple, most) if self.axes else 1

    def lanes(self, access: Load, *conditions: Expr) -> int:
        """How many neighbours along this side one aligned access can move."""
        if not self.axes or (last := self.axes[-1]) in irregular_variables(access.offset):
            return 1
        if split_offset(access.offset).get(last) != 1 or last in al.variables(conditions):
            return 1
        return gcd(self.run(widest_lanes(access.buffer)), al.sub(access.offset, last).multiple)

    def by_stride(self, *values: Expr) -> "Side":
        """The axes in the order of memory, if the main load of `values` is contiguous along one of them."""
        strides = split_offset(access.offset) if (access := main_load(*values)) else {}
        return Side(tuple(sorted(self.axes, key=lambda axis: strides.get(axis) == 1)))


@dataclass(frozen=True)
class Operand:
    """`value` has the type that the tensor cores take. It is summed along `depth`."""

    value: Expr
    lines: Side
    depth: Side
    fault: Expr = NO_FAULT

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @cached_property
    def loads(self) -> list[Load]:
        return global_loads([self.value])

    @property
    def name(self) -> str:
        return label(access.buffer.name) if (access := main_load(self.value)) else "computed"

    @cached_property
    def as_copy(self) -> tuple[Load, Expr] | None:
        """A load and a condition, if the value is that load where the condition holds, and zero elsewhere."""
        value, condition = self.value, al.TRUE
        while True:
            match value:
                case Load() if value.dtype is self.dtype:
                    return value, condition
                case Op(name="cast", operands=(inner,)) if inner.dtype in (self.dtype, DType.FLOAT32):
                    value = inner
                case Op(name="select", operands=(test, chosen, other)) if _is_zero(other):
                    value, condition = chosen, al.both(condition, test)
                case _:
                    return None

    @cached_property
    def is_transposed(self) -> bool:
        """Whether its tiles are contiguous along the lines. The tensor cores can only transpose 16-bit elements."""
        if not (access := main_load(self.value)) or not self.dtype.is_half:
            return False
        along_lines, along_depth = (
            (side.lanes(access), split_offset(access.offset).get(side.axes[-1]) == 1)
            for side in (self.lines, self.depth)
        )
        return along_lines > along_depth

    @property
    def contiguous_side(self) -> Side:
        return self.lines if self.is_transposed else self.depth

    @cached_property
    def async_lanes(self) -> int:
        """The elements in one asynchronous copy, which moves four bytes at least; 0 if there can be none."""
        lanes = self.contiguous_side.lanes(*self.as_copy, self.fault) if self.as_copy else 0
        return lanes if lanes * self.dtype.itemsize >= 4 else 0


@dataclass(frozen=True)
class Product:
    result: Var
    left: Operand
    right: Operand


def operands_of(products: Iterable[Product]) -> list[Operand]:
    return list(dict.fromkeys(operand for each in products for operand in (each.left, each.right)))


def with_operands(products: Iterable[Product], changed: dict[Operand, Operand]) -> tuple[Product, ...]:
    return tuple(replace(each, left=changed[each.left], right=changed[each.right]) for each in products)


def global_loads(values: Iterable[Expr]) -> list[Load]:
    """The loads from global memory whose values are used, and not only as subscripts."""
    return [node for node in al.outside_loads(values) if isinstance(node, Load) and node.buffer.space is Space.GLOBAL]


def main_load(*values: Expr) -> Load | None:
    return max(global_loads(values), key=lambda load: al.points(axes_in([load])), default=None)


def axes_in(values: Iterable[Expr]) -> set[Var]:
    return {var for var in al.variables(values) if is_axis(var)}


def is_axis(var: Var) -> bool:
    """Scalar inputs and the results of reductions have no bounds."""
    return var.dtype is DType.INT64 and var.lo == 0


def exact_types(left: Sequence[Expr], right: Sequence[Expr]) -> list[DType]:
    """The 16-bit types that hold the products of both lots of factors exactly."""
    halves = DType.FLOAT16, DType.BFLOAT16
    return [dtype for dtype in halves if is_exact_product(left, dtype) and is_exact_product(right, dtype)]


def common_type(left: Sequence[Expr], right: Sequence[Expr], tf32: bool) -> DType | None:
    """The type in which tensor cores can multiply the products of these factors."""
    used = {node.dtype for node in walk([*left, *right])}
    return next((dtype for dtype in exact_types(left, right) if dtype in used), DType.FLOAT32 if tf32 else None)


def two_sides(varying: Sequence[Expr], free: Collection[Var]) -> tuple[list[Expr], list[Expr]] | None:
    """The factors in two lots, each of which has some of the `free` axes to itself."""
    uses = {factor: axes_in([factor]) & set(free) for factor in varying}
    widest = max(uses.values(), key=al.points, default=set())
    left = [factor for factor in varying if uses[factor] <= widest]
    right = [factor for factor in varying if not uses[factor] <= widest]
    return (left, right) if right and widest - axes_in(right) else None


def _is_zero(value: Expr) -> bool:
    while isinstance(value, Op) and value.name == "cast":
        value = value.operands[0]
    return isinstance(value, Const) and value.value == 0


def place_faults(
    faults: Iterable[Expr], epilogue: Sweep, operands: Sequence[Operand]
) -> tuple[Sweep, dict[Operand, Operand], list[Expr]]:
    """The epilogue and the operands with the checks that they can make, and the checks that none of them can."""
    changed, left_over = {each: each for each in operands}, []
    for fault in dict.fromkeys(each for whole in faults for each in _separately(whole)):
        used = axes_in([fault])
        owner = next((each for each in operands if used <= axes_in([each.value])), None)
        if used <= set(epilogue.axes):
            epilogue = replace(epilogue, fault=al.maximum(epilogue.fault, fault))
        elif owner:
            changed[owner] = replace(owner, fault=al.maximum(changed[owner].fault, fault))
        else:
            left_over.append(fault)
    return epilogue, changed, left_over


def _separately(fault: Expr) -> Iterator[Expr]:
    if isinstance(fault, Op) and fault.name == "max":
        for operand in fault.operands:
            yield from _separately(operand)
    elif fault is not NO_FAULT:
        yield fault
