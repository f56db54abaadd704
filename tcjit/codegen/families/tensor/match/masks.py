"""Finding the columns that a chain's mask, such as `t <= s ? x : -inf`, hides from all the rows of a block.

Their weights are zero, so they can be skipped, unless a second operand is not finite there: zero times that is NaN.
A pass before the chain looks for such values, and where it finds one nothing is skipped.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tcjit.codegen.families.tensor.match.chain import Chain
from tcjit.codegen.families.tensor.match.factors import constant_value, total
from tcjit.codegen.families.tensor.match.operands import Point, axes_in
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Expr, Op, Var
from tcjit.codegen.ir.footprint import irregular_variables, split_offset
from tcjit.codegen.ir.stage import Reduction, Stage, Sweep, Temporary, Write
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer

_ZERO = al.const(0, DType.FLOAT32)
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_LARGEST = 2**60


@dataclass(frozen=True)
class Mask:
    """Only points where every one of `margins` is at least 0 count. Each is linear in the column and the rows."""

    chain: Chain
    margins: tuple[Expr, ...]
    poison: Temporary | None  # NaN where a second operand is not finite, and otherwise 0

    @property
    def column(self) -> Var:
        return self.chain.columns.axes[0]

    def visible(self, batch: Point, first_row: Expr, rows: int) -> tuple[Expr, Expr]:
        """The first and the last column that may count for a block. They need not lie within the matrix."""
        side = self.chain.rows
        if len(side.axes) == 1 or side.run(rows) == rows:
            lowest, highest = (side.confined(al.add(first_row, row))[0] for row in (0, rows - 1))
        else:
            lowest, highest = dict.fromkeys(side.axes, al.ZERO), {axis: al.const(axis.hi) for axis in side.axes}
        first, last = al.add(0), al.add(self.column.hi)
        for margin in self.margins:
            slopes = split_offset(margin)
            widest = {axis: (highest if slopes.get(axis, 0) > 0 else lowest)[axis] for axis in side.axes}
            slope = slopes[self.column]
            reach = al.quotient(al.substitute(margin, batch | widest | {self.column: al.ZERO}), abs(slope))
            first, last = (
                (al.maximum(first, al.scale(reach, -1)), last) if slope > 0 else (first, al.minimum(last, reach))
            )
        if not self.poison:
            return first, last
        is_safe = al.compare("eq", al.substitute(self.poison.element, batch), _ZERO)
        return al.select(is_safe, first, al.ZERO), al.select(is_safe, last, al.const(self.column.hi))

    @property
    def share(self) -> float:
        """Roughly how much of the matrix is visible: that of the middle row, if no data decides it."""
        middle = al.const(self.chain.rows.extent // 2)
        first, last = Mask(self.chain, self.margins, None).visible(self.chain.batch.point(al.ZERO), middle, 1)
        return min(max(last.hi - first.lo + 1, 1) / self.column.extent, 1)

    def check(self) -> Stage | None:
        if not self.poison:
            return None
        term = total((al.op("mul", each.factor, _ZERO), False) for each in self.chain.seconds)
        found = Reduction(al.variable("poison@check", DType.FLOAT32), Reducer.SUM, term)
        along = (self.chain.columns, self.chain.outputs)[:: 1 if self.chain.seconds[0].right.lies_along_lines else -1]
        sweep = Sweep(tuple(axis for side in along for axis in side.axes), reductions=(found,))
        root = Sweep(self.poison.axes, (sweep,), writes=(Write(self.poison.element, found.result),))
        return Stage(self.poison.buffer.name, ("Look for values that a zero weight would turn into NaN.",), root)


def mask_of(name: str, chain: Chain) -> Mask | None:
    if len(chain.weights) != 1 or len(chain.columns.axes) != 1:
        return None
    [weight], [column] = chain.weights, chain.columns.axes
    others = (term for result, term in chain.terms.items() if result is not weight.top.result)
    if any(constant_value(al.substitute(term, {weight.value: _ZERO})) != 0 for term in others):
        return None
    margins = tuple(
        margin
        for margin in _margins(weight.top.term)
        if column in split_offset(margin) and irregular_variables(margin).isdisjoint([column, *chain.rows.axes])
        if al.variables([margin]).isdisjoint(each.result for each in chain.products)
    )
    if not margins or not constant_value(weight.rate):
        return None
    used = axes_in(each.right.value for each in chain.seconds)
    poison = Temporary.over(f"{name}.poison", DType.FLOAT32, [axis for axis in chain.batch.axes if axis in used])
    return Mask(chain, margins, poison if chain.seconds else None)


def _margins(score: Expr) -> Iterator[Expr]:
    match score:
        case Op(name="cast", operands=(inner,)) if inner.dtype.is_float:
            yield from _margins(inner)
        case Op(name="select", operands=(test, chosen, other)):
            for hidden, shown, holds in ((other, chosen, True), (chosen, other, False)):
                if constant_value(hidden) == -math.inf:
                    yield from _required(test, holds)
                    yield from _margins(shown)


def _required(test: Expr, holds: bool) -> Iterator[Expr]:
    """What is at least 0 wherever `test` is as `holds` says."""
    match test:
        case Op(name="not", operands=(inner,)):
            yield from _required(inner, not holds)
        case Op(name=name, operands=operands) if name == ("and" if holds else "or"):
            for operand in operands:
                yield from _required(operand, holds)
        case Op(name=name, operands=(left, right)) if name in _OPPOSITES and left.dtype is INDEX:
            name = name if holds else _OPPOSITES[name]
            larger, smaller = (left, right) if name in ("gt", "ge") else (right, left)
            if max(-left.lo, left.hi, -right.lo, right.hi) < _LARGEST:
                yield al.add(al.sub(larger, smaller), -(name in ("gt", "lt")))
