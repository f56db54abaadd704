"""Finding the columns that a chain's mask, such as `t <= s ? x : -inf`, hides from all the rows of a block.

Their weights are zero, so they can be skipped, unless a second operand is not finite there: zero times that is NaN.
A pass before the chain looks for such values, and where it finds one nothing is skipped. If the program leaves those
terms out, as a ragged range does, they are skipped in any case, and the others are then summed one by one.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from tcjit.codegen.families.tensor.match.chain import Chain
from tcjit.codegen.families.tensor.match.factors import constant_value, total
from tcjit.codegen.families.tensor.match.operands import Point, axes_in, global_loads
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Expr, Op, Var
from tcjit.codegen.ir.footprint import irregular_variables, split_offset
from tcjit.codegen.ir.stage import Reduction, Stage, Sweep, Temporary, Write
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.support.graph import fold, walk

_ZERO = al.const(0, DType.FLOAT32)
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_LARGEST = 2**60

Extreme = Callable[[str, Expr], Expr]  # the "min" or the "max" of a value, over the rows of a block
Passing = Callable[[Var, Callable[[Expr], Expr], Expr, Expr], tuple[Expr, Expr]]  # the ends of those that pass a test


@dataclass(frozen=True, eq=False)
class Mask:
    """Only points that pass all the `tests` count. Each is linear in the column.

    They must also pass the `searched` ones, which read data at the column, as in the gradient of packed sequences.
    """

    chain: Chain
    tests: Mapping[Op, bool]  # each with the answer that counts
    poison: Temporary | None  # NaN where a second operand is not finite, or a hidden weight not 0
    searched: Mapping[Op, bool] = field(default_factory=dict)

    @property
    def skips(self) -> bool:
        return bool(self.tests or self.searched)

    @property
    def margins(self) -> tuple[Expr, ...]:
        """What is at least 0 at those points."""
        return tuple(dict.fromkeys(_margin(*each) for each in self.tests.items()))

    @property
    def narrows(self) -> bool:
        """Whether later rows see fewer columns."""
        slopes = [split_offset(margin).get(axis, 0) for margin in self.margins for axis in self.chain.rows.axes]
        return min(slopes, default=0) < 0 >= max(slopes, default=0)

    @property
    def column(self) -> Var:
        return self.chain.columns.axes[-1]

    @property
    def laps(self) -> int:
        """How often the pattern repeats along the columns, as it does for heads that share their keys."""
        return al.points(self.chain.columns.axes[:-1]) if self.skips else 1

    def suits(self, width: int) -> bool:
        """Whether no tile of so many columns crosses from one lap to the next."""
        return self.laps == 1 or self.column.extent % width == 0

    def is_safe(self, batch: Point) -> Expr:
        return al.compare("eq", al.substitute(self.poison.element, batch), _ZERO) if self.poison else al.TRUE

    def visible(
        self, batch: Point, first_row: Expr, rows: int, extreme: Extreme, passing: Passing
    ) -> tuple[Expr, Expr]:
        """The first and the last column that may count for a block. They need not lie within the matrix."""
        first, last = self._columns(batch, first_row, rows, extreme, "max")
        if self.searched:
            margins = (_margin(*each) for each in self.searched.items())
            best = (al.substitute(each, batch | self._ends(each, first_row, rows, "max")) for each in margins)
            test = al.both(*(al.compare("ge", each, 0) for each in best))
            first, last = passing(self.column, lambda at: al.substitute(test, {self.column: at}), first, last)
        is_safe = self.is_safe(batch) if any(each.guard is al.TRUE for each in self.chain.seconds) else al.TRUE
        return al.select(is_safe, first, al.ZERO), al.select(is_safe, last, al.const(self.column.hi))

    def unmasked(self, batch: Point, first_row: Expr, rows: int, extreme: Extreme) -> tuple[Expr, Expr]:
        """The first and the last column that count for every row of a block."""
        return self._columns(batch, first_row, rows, extreme, "min")

    def _ends(self, margin: Expr, first_row: Expr, rows: int, kind: str) -> Point:
        """The corner of the rows at which a margin that is linear in them is least, or greatest."""
        side, slopes = self.chain.rows, split_offset(margin)
        if len(side.axes) == 1 or side.run(rows) == rows:
            lowest, highest = (side.confined(al.add(first_row, row))[0] for row in (0, rows - 1))
        else:
            lowest, highest = dict.fromkeys(side.axes, al.ZERO), {axis: al.const(axis.hi) for axis in side.axes}
        return {x: (highest if (slopes.get(x, 0) > 0) is (kind == "max") else lowest)[x] for x in side.axes}

    def _columns(self, batch: Point, first_row: Expr, rows: int, extreme: Extreme, kind: str) -> tuple[Expr, Expr]:
        first, last = al.add(0), al.add(self.column.hi)
        for margin in self.margins:
            slope, ends = split_offset(margin)[self.column], self._ends(margin, first_row, rows, kind)
            rest = al.substitute(margin, batch | {self.column: al.ZERO})
            is_linear = irregular_variables(margin).isdisjoint(self.chain.rows.axes)
            reach = al.quotient(al.substitute(rest, ends) if is_linear else extreme(kind, rest), abs(slope))
            first, last = (
                (al.maximum(first, al.scale(reach, -1)), last) if slope > 0 else (first, al.minimum(last, reach))
            )
        return first, last

    @property
    def _linear(self) -> "Mask":
        """Without the tests that data of the rows takes part in."""
        rows = self.chain.rows.axes
        tests = {x: holds for x, holds in self.tests.items() if irregular_variables(_margin(x, holds)).isdisjoint(rows)}
        return Mask(self.chain, tests, None)

    @property
    def is_irregular(self) -> bool:
        """Whether data of the rows or of the columns decides it."""
        return self._linear.tests != self.tests or bool(self.searched)

    @property
    def used(self) -> float:
        """Roughly how many of the columns are read: half if a length is data, unless a pass before reads them all."""
        return 0.5 if global_loads(self._linear.margins) and not self.poison else 1

    @property
    def share(self) -> float:
        """Roughly how much of the matrix is visible: that of the middle row, or less if data decides it."""
        middle = al.const(self.chain.rows.extent // 2)
        first, last = self._linear._columns(self.chain.batch.point(al.ZERO), middle, 1, lambda _, value: value, "max")
        by_data = 0.25 if self.is_irregular else 1
        return min(max(last.hi - first.lo + 1, 1) / self.column.extent, 1) * self.used * by_data

    def check(self) -> Stage | None:
        if not self.poison:
            return None
        zeros = [al.op("mul", each.factor, _ZERO) for each in self.chain.seconds]
        term = total(
            (each, False)
            for each in (*zeros, *(al.op("fabs", x) for x in _doubtful(self.chain, {**self.tests, **self.searched})))
        )
        found = Reduction(al.variable("poison@check", DType.FLOAT32), Reducer.SUM, term)
        along = (self.chain.columns, self.chain.outputs)[:: 1 if self.chain.seconds[0].right.lies_along_lines else -1]
        sweep = Sweep(tuple(axis for side in along for axis in side.axes), reductions=(found,))
        root = Sweep(self.poison.axes, (sweep,), writes=(Write(self.poison.element, found.result),))
        return Stage(self.poison.buffer.name, ("Look for values that a zero weight would turn into NaN.",), root)


def mask_of(name: str, chain: Chain) -> Mask | None:
    tests = _tests(chain)
    may_spoil = chain.has_guard and not chain.checks_each_turn
    if not tests and not may_spoil:
        return None
    used = axes_in([*(each.right.value for each in chain.seconds), *_doubtful(chain, tests)])
    poison = Temporary.over(f"{name}.poison", DType.FLOAT32, [axis for axis in chain.batch.axes if axis in used])
    searched = {
        x: holds for x, holds in tests.items() if chain.columns.axes[-1] in irregular_variables(_margin(x, holds))
    }
    linear = {x: holds for x, holds in tests.items() if x not in searched}
    is_checked = may_spoil or any(each.guard is al.TRUE for each in chain.seconds)
    return Mask(chain, linear, poison if is_checked else None, searched)


def _doubtful(chain: Chain, tests: Mapping[Op, bool]) -> list[Expr]:
    """The left factors of hidden points that only the data can show to be 0."""
    lefts = (_given(each.left, _where_hidden(chain, *test)) for test in tests.items() for each in chain.seconds)
    return list(dict.fromkeys(each for each in lefts if constant_value(each) != 0))


def _tests(chain: Chain) -> dict[Op, bool]:
    if len(chain.weights) > 1 or not chain.columns.axes or not all(constant_value(x.rate) for x in chain.weights):
        return {}
    (*outer, column), tops, found = chain.columns.axes, [each.top for each in chain.weights], {}
    if outer and chain.columns.length.lo < chain.columns.extent:
        return {}
    others = [(each.term, each.reducer.identity(each.term.dtype)) for each in chain.reductions if each not in tops]
    choices = (node for node in walk(chain.terms.values()) if isinstance(node, Op) and node.name == "select")
    either_way = (each for node in choices for holds in (True, False) for each in _required(node.operands[0], holds))
    for test, holds in _hiding(tops[0].term) if tops else either_way:
        hidden, margin = _where_hidden(chain, test, holds), _margin(test, holds)
        irregular = irregular_variables(margin)
        is_linear = irregular.isdisjoint(chain.rows.axes) if column in irregular else column in split_offset(margin)
        is_early = al.variables([margin]).isdisjoint([*outer, *(each.result for each in chain.products)])
        is_idle = all(constant_value(_given(x, hidden)) == idle for x, idle in others)
        if is_linear and is_early and is_idle and all(_vanishes(_given(x.left, hidden), chain) for x in chain.seconds):
            found[test] = holds
    return found


def _where_hidden(chain: Chain, test: Op, holds: bool) -> dict[Expr, Expr]:
    return {test: al.FALSE if holds else al.TRUE} | {each.value: _ZERO for each in chain.weights}


def _vanishes(left: Expr, chain: Chain) -> bool:
    """Whether it is 0, or else is so for finite data of the column alone, which the pass before can look at."""

    def if_finite(node: Expr, values: list[float | None]) -> float | None:
        is_lowest = values[:1] == [-math.inf]
        match node.name if isinstance(node, Op) else "", values:
            case ("add" | "sub", [_, None]) | ("cast" | "rounded", _) if is_lowest:
                return -math.inf
            case "mul" | "div", [_, by] if is_lowest and (by is None or by > 0):
                return -math.inf
            case "exp" | "fast_exp2", _ if is_lowest:
                return 0
            case ("mul", [_, 0]) | ("mul" | "div" | "neg" | "cast" | "rounded", [0, *_]):
                return 0
        return constant_value(node)

    if constant_value(left) == 0 or chain.has_guard:  # with guards, the same pass decides something else
        return constant_value(left) == 0
    unknown = {*chain.rows.axes, *(each.result for each in chain.products)}
    return fold(left, if_finite) == 0 and al.variables([left]).isdisjoint(unknown)


def _given(value: Expr, known: Mapping[Expr, Expr]) -> Expr:
    """Here either operand of `&&` or `||` may settle it, since a chain's terms hold no checks."""

    def rule(old: Expr, node: Expr) -> Expr:
        settling = {"and": al.FALSE, "or": al.TRUE}.get(node.name) if isinstance(node, Op) else None
        return known.get(old) or (settling if settling and settling in node.operands else node)

    return al.rewrite([value], rule)[0]


def _hiding(score: Expr) -> Iterator[tuple[Op, bool]]:
    """Comparisons of indices, each with the answer without which the score is minus infinity."""
    match score:
        case Op(name="cast", operands=(inner,)) if inner.dtype.is_float:
            yield from _hiding(inner)
        case Op(name="select", operands=(test, chosen, other)):
            for hidden, shown, holds in ((other, chosen, True), (chosen, other, False)):
                if constant_value(hidden) == -math.inf:
                    yield from _required(test, holds)
                    yield from _hiding(shown)


def _required(test: Expr, holds: bool) -> Iterator[tuple[Op, bool]]:
    match test:
        case Op(name="not", operands=(inner,)):
            yield from _required(inner, not holds)
        case Op(name=name, operands=operands) if name == ("and" if holds else "or"):
            for operand in operands:
                yield from _required(operand, holds)
        case Op(name=name, operands=(left, _)) if name in _OPPOSITES and left.dtype is INDEX:
            yield test, holds


def _margin(test: Op, holds: bool) -> Expr:
    """What is at least 0 wherever `test` is as `holds` says."""
    name = test.name if holds else _OPPOSITES[test.name]
    larger, smaller = (al.clamp(x, -_LARGEST, _LARGEST) for x in test.operands[:: 1 if name in ("gt", "ge") else -1])
    return al.add(al.sub(larger, smaller), -(name in ("gt", "lt")))
