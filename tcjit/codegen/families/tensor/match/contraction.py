"""Recognising a stage as matrix products followed by an epilogue, from which factors use which axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tcjit.codegen.families.tensor.match import operands
from tcjit.codegen.families.tensor.match.factors import factors, product, summands, total
from tcjit.codegen.families.tensor.match.operands import Operand, Product, Side, axes_in
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Var
from tcjit.codegen.ir.footprint import split_offset
from tcjit.codegen.ir.stage import Stage, Sweep
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer

_MAX_PRODUCTS = 4
_MIN_DEPTH, _MIN_POINTS = 8, 32  # below these a tile is nearly all padding


@dataclass(frozen=True)
class Contraction:
    """`epilogue` writes values of the products' results, at every point of the batch, the rows and the columns."""

    products: tuple[Product, ...]
    epilogue: Sweep

    @property
    def rows(self) -> Side:
        return self.products[0].left.lines

    @property
    def columns(self) -> Side:
        return self.products[0].right.lines

    @property
    def depth(self) -> Side:
        return self.products[0].left.depth

    @property
    def batch(self) -> Side:
        return Side(tuple(axis for axis in self.epilogue.axes if axis not in self.rows.axes + self.columns.axes))

    @property
    def operands(self) -> list[Operand]:
        return operands.operands_of(self.products)

    @property
    def dtype(self) -> DType:
        return self.products[0].left.dtype


class Products:
    """Collects the products in the terms of sums over `depth`. They all have the same type, rows and columns."""

    def __init__(self, free: Sequence[Var], depth: Sequence[Var], column_hint: Var, tf32: bool) -> None:
        """The operand that has `column_hint` to itself is the right one."""
        self._free, self._depth, self._hint, self._tf32 = tuple(free), tuple(depth), column_hint, tf32
        self._found: dict[tuple[Expr, Expr], Var] = {}

    @property
    def results(self) -> list[Var]:
        return list(self._found.values())

    @property
    def axes(self) -> set[Var]:
        return axes_in(value for pair in self._found for value in pair)

    def sum_of(self, term: Expr) -> Expr | None:
        """The sum of `term` as an expression of the products' results."""
        if term.dtype is not DType.FLOAT32:
            return None
        sums = []
        for summand, negated in summands(term):
            outside = [factor for factor in factors(summand) if not axes_in([factor]) & set(self._depth)]
            sides = operands.two_sides([factor for factor in factors(summand) if factor not in outside], self._free)
            if not sides or not (dtype := operands.common_type(*sides, self._tf32)):
                return None
            left, right = (al.cast(product(side), dtype) for side in sides)
            if self._is_right(left, right):
                left, right = right, left
            fresh = al.variable(f"product@{self._depth[0].name}p{len(self._found)}", DType.FLOAT32)
            sums.append((product([self._found.setdefault((left, right), fresh), *outside]), negated))
        return total(sums)

    def _is_right(self, first: Expr, second: Expr) -> bool:
        own, other = axes_in([first]) - axes_in([second]), axes_in([second]) - axes_in([first])
        last = self._hint if self._hint in own | other else [axis for axis in self._free if axis in own | other][-1]
        return last in own

    def finish(self) -> tuple[Product, ...] | None:
        lefts, rights = ([pair[at] for pair in self._found] for at in (0, 1))
        rows, columns = (
            Side(tuple(axis for axis in self._free if axis in axes_in(own) - axes_in(other))).by_stride(*own)
            for own, other in ((lefts, rights), (rights, lefts))
        )
        depth = Side(self._depth).by_stride(*rights).by_stride(*lefts, *rights)
        if not 0 < len(self._found) <= _MAX_PRODUCTS or len({value.dtype for value in lefts}) > 1:
            return None
        if not rows.axes or not columns.axes or depth.extent < _MIN_DEPTH or rows.extent * columns.extent < _MIN_POINTS:
            return None
        return tuple(
            Product(result, Operand(left, rows, depth), Operand(right, columns, depth))
            for (left, right), result in self._found.items()
        )


def as_contraction(stage: Stage, tf32: bool) -> Contraction | None:
    root = stage.root
    if len(root.inner) != 1 or root.inner[0].inner or len(root.axes) < 2:
        return None
    [sweep], strides = root.inner, split_offset(root.writes[0].target.offset)
    # The columns are where the result is contiguous, since a thread's sums lie along them.
    finder = Products(root.axes, sweep.axes, min(root.axes, key=lambda axis: abs(strides.get(axis, math.inf))), tf32)
    sums: dict[Var, Expr] = {}
    for each in sweep.reductions:
        if each.reducer is not Reducer.SUM or (found := finder.sum_of(each.term)) is None:
            return None
        sums[each.result] = found
    if not (products := finder.finish()):
        return None
    epilogue = replace(root, inner=()).map(lambda value: al.substitute(value, sums))
    epilogue, checking, unplaced = operands.place_faults([sweep.fault], epilogue, operands.operands_of(products))
    return None if unplaced else Contraction(operands.with_operands(products, checking), epilogue)
