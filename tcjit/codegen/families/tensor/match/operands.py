"""The matrices that a contraction multiplies, however many axes each of their sides has."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import gcd, inf, prod

from tcjit.codegen.families.tensor.match.formats import FORMATS, Split, piece_pairs
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Load, Op, Space, Var
from tcjit.codegen.ir.footprint import irregular_variables, split_offset, unconfined, widest_lanes
from tcjit.codegen.ir.guards import unguarded
from tcjit.codegen.ir.stage import NO_FAULT, Sweep, label
from tcjit.lang.dtypes import DType
from tcjit.support.forking import cached_property

Point = dict[Var, Expr]

_NEAR = 4  # elements: neighbours that are further apart share no sectors
_SHARERS = 16, 8, 4, 2  # numbers that may be packed into one element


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
class Source:
    """The largest read of a computed operand, and the plain matrix that it is, whose elements may be shared."""

    read: Load
    matrix: "Operand"
    sharing: tuple[int, int]  # the lines, and the terms, for each element


@dataclass(frozen=True)
class Operand:
    """`value` is summed along `depth`. It has a type that the tensor cores take, unless it has yet to be `split`."""

    value: Expr
    lines: Side
    depth: Side
    fault: Expr = NO_FAULT
    split: Split | None = None
    in_registers: bool = False  # each thread makes its own elements, from a tile of what the operand reads

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def multiplied_as(self) -> DType:
        return self.split.dtype if self.split else self.dtype

    def pieces(self) -> tuple["Operand", ...]:
        """What needs a tile of its own."""
        if not self.split or self.in_registers:
            return (self,)
        first, *rest = (Operand(each, self.lines, self.depth) for each in self.split.pieces(self.value))
        return (replace(first, fault=self.fault), *rest)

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
                case Op(name="cast", operands=(inner,)) if inner.dtype in (self.dtype, FORMATS[self.dtype].sums):
                    value = inner
                case Op(name="select") if (found := unguarded(value))[1]:
                    value, condition = found[0], al.both(condition, *found[1])
                case _:
                    return None

    @cached_property
    def source(self) -> Source | None:
        """If it is computed from a matrix that asynchronous copies can read."""
        loads = (each for each in al.nodes_of(self.value) if isinstance(each, Load))
        read = max(loads, key=lambda each: min(each.buffer.size, al.points(axes_in([each]))), default=None)
        if not read or (self.as_copy and self.as_copy[0] is read):
            return None
        value, lines, per_line = _coarsest(read, self.lines)
        value, depth, per_term = _coarsest(value, self.depth)
        matrix = Operand(value, lines, depth, in_registers=True)
        is_plain = matrix.async_lanes and {*lines.axes, *depth.axes} <= axes_in([value])
        return Source(read, matrix, (per_line, per_term)) if is_plain else None

    @property
    def other_loads(self) -> float:
        """For each element, the loads beside its source that a thread cannot share along the depth."""
        loads = (
            x for x in al.nodes_of(self.value) if isinstance(x, Load) and self.source and x is not self.source.read
        )
        own = (_coarsest(each, self.depth)[2] for each in loads if self.depth.axes[-1] in axes_in([each]))
        return sum(1 / count for count in own if count < max(_SHARERS))

    @property
    def tiled(self) -> "Operand":
        """What its tile holds."""
        return self.source.matrix if self.in_registers and self.source else self

    @property
    def sharing(self) -> tuple[int, int]:
        """Its lines, and its terms, for each element of its tile."""
        return self.source.sharing if self.in_registers and self.source else (1, 1)

    @cached_property
    def is_transposed(self) -> bool:
        """Whether its tiles are contiguous along the lines."""
        return (self.in_registers or FORMATS[self.dtype].is_transposable) and self.lies_along_lines

    @cached_property
    def lies_along_lines(self) -> bool:
        if not (access := main_load(self.value)):
            return False
        strides = split_offset(unconfined(access.offset))
        along_lines, along_depth = (
            (side.lanes(access), -stride if stride <= _NEAR else -inf, side.axes[-1].extent * (stride <= _NEAR))
            for side in (self.lines, self.depth)
            for stride in [abs(strides.get(side.axes[-1], inf))]
        )
        return along_lines > along_depth

    @cached_property
    def is_scattered(self) -> bool:
        """Whether the neighbours in a tile lie in different sectors."""
        strides = split_offset(unconfined(access.offset)) if (access := main_load(self.value)) else {}
        return abs(strides.get(self.contiguous_side.axes[-1], 0)) > _NEAR

    @property
    def contiguous_side(self) -> Side:
        return self.lines if self.is_transposed else self.depth

    @cached_property
    def async_lanes(self) -> int:
        """The elements in one asynchronous copy, which moves four bytes at least; 0 if there can be none."""
        lanes = self.contiguous_side.lanes(*self.as_copy, self.fault) if self.as_copy else 0
        return lanes if lanes * self.dtype.itemsize >= 4 else 0


@dataclass(frozen=True)
class Term:
    """What a product sums along `depth`, as the program writes it."""

    value: Expr
    depth: Side


@dataclass(frozen=True)
class Product:
    """Each side is one operand, or the pieces of one."""

    result: Var
    lefts: tuple[Operand, ...]
    rights: tuple[Operand, ...]
    term: Term | None = None  # if the tensor cores could make NaN or an infinity where this does not
    scale: float = 1  # undoes those of the splits

    @property
    def left(self) -> Operand:
        return self.lefts[0]

    @property
    def right(self) -> Operand:
        return self.rights[0]

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return piece_pairs(piece_count(self.lefts), piece_count(self.rights))

    def map(self, change: Callable[[Operand], Sequence[Operand]]) -> "Product":
        lefts, rights = (tuple(new for each in side for new in change(each)) for side in (self.lefts, self.rights))
        return replace(self, lefts=lefts, rights=rights)


def _coarsest(read: Expr, side: Side) -> tuple[Expr, Side, int]:
    """Where a read has `k / 8` for a side's last axis, that becomes an axis. Also gives the 8."""
    *others, last = side.axes
    for count in (each for each in _SHARERS if al.length(last).multiple % each == 0):
        coarse = al.counter(f"{last.name}by{count}", al.quotient(al.length(last), count))
        fine = al.counter(f"{last.name}in{count}", count)
        moved = al.substitute(read, {last: al.linear([(coarse, count), (fine, 1)])})
        if fine not in al.variables([moved]):
            return moved, Side((*others, coarse)), count
    return read, side, 1


def operands_of(products: Iterable[Product]) -> list[Operand]:
    return list(dict.fromkeys(operand for each in products for operand in (*each.lefts, *each.rights)))


def piece_count(side: Sequence[Operand]) -> int:
    return side[0].split.count if side[0].split else len(side)


def scale_of(*splits: Split | None) -> float:
    return 1 / prod(each.scale for each in splits if each)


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


def two_sides(varying: Sequence[Expr], free: Collection[Var]) -> tuple[list[Expr], list[Expr]] | None:
    """The factors in two lots, each of which has some of the `free` axes to itself."""
    uses = {factor: axes_in([factor]) & set(free) for factor in varying}
    widest = max(uses.values(), key=al.points, default=set())
    left = [factor for factor in varying if uses[factor] <= widest]
    right = [factor for factor in varying if not uses[factor] <= widest]
    return (left, right) if right and widest - axes_in(right) else None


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
