"""Taking a sum in the same pass as the reduction that its terms depend on, where a second pass would be costly.

A maximum and its sum of exponentials become one reduction of pairs: the online softmax.

A sum of squares about any centre `m` is `Q - 2 * (m - c) * D + n * (m - c)^2`, where `D` and `Q` sum the distances from
another centre `c`, and their squares. If `c` is the mean of a 32nd of the terms, `Q` is at most 33 times the result,
whatever the data. So about five bits cancel, where the mean of the squares less the squared mean can lose all.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tcjit.codegen.fusion.inlining import elements, expand, has_range_check, reductions
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir import pairs
from tcjit.codegen.ir.expr import Const, Element, Expr, Op, Reduce, Scatter, Var
from tcjit.codegen.ir.stage import label
from tcjit.codegen.translate.definitions import Definition
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.support.graph import walk

_ROW_POINTS = 40 * 1024  # what the registers of one block hold between two passes
_COLUMNS = 8  # that a block takes together, where memory is contiguous across the reductions
_SAMPLE = 32
_MAX_NODES = 200  # of a term, with the temporaries in it written out
_F32 = DType.FLOAT32


def in_one_pass(definitions: Sequence[Definition], footprint_bytes: int) -> list[Definition]:
    rewriter = _Rewriter(footprint_bytes)
    for definition in definitions:
        rewriter.add(definition)
    return [each for name, own in rewriter.defined.items() for each in (*rewriter.before.get(name, ()), own)]


class _Rewriter:
    def __init__(self, footprint_bytes: int) -> None:
        self.footprint_bytes = footprint_bytes
        self.defined: dict[str, Definition] = {}
        self.before: dict[str, list[Definition]] = {}  # the new definitions that each one needs
        self._pointwise: dict[str, Definition] = {}  # each with the others written out

    def add(self, definition: Definition) -> None:
        self.defined[definition.tensor] = definition
        if isinstance(definition.value, Scatter) or definition.is_stored:
            return
        match reductions(definition.value):
            case []:
                whole = expand(definition, self._pointwise)
                if sum(1 for _ in walk([whole.value])) < _MAX_NODES:
                    self._pointwise[definition.tensor] = whole
            case [Reduce(reducer=Reducer.SUM, dtype=DType.FLOAT32) as node]:
                term = self._written_out(definition, node.operands[0])
                inside, outside = _factors(term, set(node.axes))
                if has_range_check(term):
                    return
                total = self._exponentials(node, inside, outside) or self._squares(definition, node, inside, outside)
                if total:
                    value = al.substitute(definition.value, dict[Expr, Expr]({node: total}))
                    self.defined[definition.tensor] = replace(definition, value=value)

    def _written_out(self, within: Definition, value: Expr) -> Expr:
        return expand(replace(within, value=value), self._pointwise).value

    def _is_costly(self, term: Expr, axes: Sequence[Var]) -> bool:
        """Whether a second pass would go back to memory, or compute a huge product again."""
        reads = [each for each in elements(term) if not al.variables([each]).isdisjoint(axes)]
        products = [own for each in reads if (own := self.defined.get(each.tensor)) and reductions(own.value)]
        if any(read.dtype.is_narrow for each in products for read in elements(each.value)):
            return False  # a chain on the tensor cores looks for the reductions as they were written
        widest = max(reads, key=lambda each: al.points(al.variables([each])), default=None)
        is_across = widest is not None and al.variables(widest.operands[-1:]).isdisjoint(axes)
        is_long = al.points(axes) * (_COLUMNS if is_across else 1) > _ROW_POINTS
        return is_long or any(each.nbytes > self.footprint_bytes for each in products)

    def _exponentials(self, node: Reduce, inside: Sequence[Expr], outside: Sequence[Expr]) -> Expr | None:
        match inside:
            case [Op(name="exp", operands=(Op(name="sub", operands=(z, Element(tensor=name) as top)),))]:
                source = self.defined.get(name)
            case _:
                return None
        if not source or not isinstance(maximum := source.value, Reduce) or maximum.reducer is not Reducer.MAX:
            return None
        if list(map(al.length, maximum.axes)) != list(map(al.length, node.axes)) or not _is_constant(top, node.axes):
            return None
        point = dict(zip([*source.axes, *maximum.axes], [*top.operands, *node.axes], strict=True))
        compared = al.substitute(self._written_out(source, maximum.operands[0]), point)
        if compared is not z or not self._is_costly(z, node.axes):
            return None
        merged = al.reduction(Reducer.SOFTMAX, maximum.axes, pairs.pair(maximum.operands[0], al.const(1, _F32)))
        pair = Definition(f"{name}.pair", source.axes, merged, source.statements)
        self.before.setdefault(name, []).append(replace(pair, is_stored=pair.nbytes <= self.footprint_bytes))
        self.defined[name] = replace(source, value=pairs.first(_read(pair, source.axes)))
        total = al.select(_is_finite(top), pairs.second(_read(pair, top.operands)), al.const(math.nan, _F32))
        return _product([total, *outside])

    def _squares(
        self, within: Definition, node: Reduce, inside: Sequence[Expr], outside: Sequence[Expr]
    ) -> Expr | None:
        match inside:
            case [Op(name="sub", operands=sides) as distance, again] if again is distance:
                x, centre = sorted(sides, key=lambda side: _is_constant(side, node.axes))
            case _:
                return None
        sources = (self.defined[each.tensor].value for each in elements(centre) if each.tensor in self.defined)
        lengths = list(map(al.length, node.axes))
        follows = any(list(map(al.length, each.axes)) == lengths for value in sources for each in reductions(value))
        if not follows or not _is_constant(centre, node.axes) or not self._is_costly(x, node.axes):
            return None
        sample = Definition(f"{within.tensor}.sample", within.axes, _sample_mean(x, node.axes), within.statements)
        self.before.setdefault(within.tensor, []).append(replace(sample, is_stored=True))
        constants = [each for each in outside if isinstance(each, Const) and each.value > 0]  # they keep sums in range
        away, shift = (al.op("sub", each, _read(sample, within.axes)) for each in (x, centre))
        linear, square = (
            al.reduction(Reducer.SUM, node.axes, _product([*each, *constants])) for each in ([away], [away] * 2)
        )
        moved = _product([al.cast(al.product(lengths), _F32), *constants, shift])
        total = al.op("add", square, al.op("mul", shift, al.op("sub", moved, al.op("add", linear, linear))))
        overflows = al.both(al.compare("eq", square, al.const(math.inf, _F32)), _is_finite(shift))
        total = al.select(overflows, square, al.op("max", total, al.const(0, _F32)))
        return _product([total, *(each for each in outside if each not in constants)])


def _sample_mean(x: Expr, axes: Sequence[Var]) -> Expr:
    """Over the start of the outermost axis that is long enough."""
    cut = next((axis for axis in axes if axis.extent >= _SAMPLE), max(axes, key=lambda axis: axis.extent))
    lengths = [al.ceil_quotient(al.length(axis), _SAMPLE) if axis is cut else al.length(axis) for axis in axes]
    own = [
        al.counter(f"{label(axis.name)}@sample{axis.name}", length) for axis, length in zip(axes, lengths, strict=True)
    ]
    share = al.op("div", al.const(1, _F32), al.cast(al.product(lengths), _F32))
    term = al.op("mul", al.substitute(x, dict(zip(axes, map(al.add, own), strict=True))), share)
    mean = al.reduction(Reducer.SUM, [axis for axis in own if axis.extent > 1], term)
    return al.select(_is_finite(mean), mean, al.const(0, _F32))


def _is_finite(value: Expr) -> Expr:
    return al.compare("lt", al.op("fabs", value), al.const(math.inf, _F32))


def _factors(term: Expr, axes: set[Var]) -> tuple[list[Expr], list[Expr]]:
    """Those that vary along the axes, and the others."""
    inside, outside, pending = list[Expr](), list[Expr](), [term]
    while pending and len(inside) < 3:
        match factor := pending.pop():
            case _ if _is_constant(factor, axes):
                outside.append(factor)
            case Op(name="mul"):
                pending += factor.operands
            case Op(name="div", operands=(dividend, Const(value=divisor))) if 2**-100 < abs(divisor) < 2**100:
                pending += [dividend, al.const(1 / divisor, _F32)]
            case _:
                inside.append(factor)
    return inside, outside


def _is_constant(value: Expr, axes: Sequence[Var] | set[Var]) -> bool:
    return al.variables([value]).isdisjoint(axes)


def _product(factors: Sequence[Expr]) -> Expr:
    return reduce(lambda a, b: al.op("mul", a, b), factors)


def _read(definition: Definition, subscripts: Sequence[Expr]) -> Expr:
    return al.element(definition.tensor, definition.value.dtype, subscripts)
