"""Finding the matrix product inside a sum whose terms are linear in it, as those of a gradient often are.

`y(i) += a(i, k) * b(j, k) * p(i, j)` is no product of two operands, since `p` has both sides. But it is
`y(i) += s(i, j) * p(i, j)`, where `s` is one. That needs no memory, because `s` stays inside the sum.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tcjit.codegen.fusion.factoring import LEAST_DEPTH, factors_of, is_large_sum, product_of
from tcjit.codegen.fusion.inlining import elements, reductions
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Op, Reduce, Scatter, Var
from tcjit.codegen.ir.guards import guarded, is_zero, unguarded, without_proved_checks
from tcjit.codegen.translate.definitions import Definition
from tcjit.lang.program import Reducer

_MOST_TAPS = 16
_MOST_NODES = 400  # of a term, since the search recurses


def with_nested_products(definitions: Sequence[Definition]) -> list[Definition]:
    return [x if isinstance(x.value, Scatter) else replace(x, value=_rewritten(x)) for x in definitions]


def _rewritten(definition: Definition) -> Expr:
    found: dict[Expr, Expr] = {}
    for node in (each for each in reductions(definition.value) if each.dtype.is_float):
        plain = without_proved_checks(node)
        if isinstance(plain, Reduce) and is_large_sum(plain, definition) and (nested := _nested(plain)):
            found[node] = nested
    return al.substitute(definition.value, found) if found else definition.value


def _nested(node: Reduce) -> Expr | None:
    if len(al.nodes_of(node)) > _MOST_NODES or reductions(node.operands[0]):
        return None
    term, tests = unguarded(node.operands[0])
    reads = [al.variables([each]) for each in elements(term)]
    for axis in sorted(node.axes, key=lambda each: each.extent):  # the shortest depth has the smallest operands
        depth = [each for each in node.axes if all((each in used) == (axis in used) for used in reads)]
        inside = [each for each in tests if not al.variables([each]).isdisjoint(depth)]
        search = _Search(depth, inside)
        if al.points(depth) < LEAST_DEPTH or not (found := search.summed(term)) or not search.is_needed:
            continue
        # With no term, the sum is 0 even if the factors outside are not finite.
        if has_terms := _holds_somewhere(inside, depth):
            outside = [*(each for each in tests if each not in inside), has_terms]
            return al.reduction(Reducer.SUM, [each for each in node.axes if each not in depth], guarded(outside, found))
    return None


def _holds_somewhere(tests: Sequence[Expr], depth: Sequence[Var]) -> Expr | None:
    """Whether some point passes them all. None unless each is of one short axis, as those of a filter's taps are."""
    used = {test: al.variables([test]) & set(depth) for test in tests}
    if any(len(each) > 1 for each in used.values()):
        return None
    found = []
    for axis in (each for each in depth if any(each in own for own in used.values())):
        own = [test for test in tests if used[test] == {axis}]
        if not al.length(axis).lo == axis.extent <= _MOST_TAPS:
            return None
        points = (al.substitute(al.both(*own), {axis: al.const(at)}) for at in range(axis.extent))
        found.append(reduce(lambda a, b: al.op("or", a, b), points))
    return al.both(*found)


class _Search:
    """Moves a sum over the points of `depth` that pass the `tests` down to the products of two matrices."""

    def __init__(self, depth: Sequence[Var], tests: Sequence[Expr]) -> None:
        self.depth, self.tests, self.known = depth, tests, dict[Expr, Expr | None]()
        self.sides: list[tuple[set[Var], set[Var]]] = []
        self.steady: list[Expr] = []  # what stays outside

    @property
    def is_needed(self) -> bool:
        """Otherwise each factor can go with one of the operands."""
        used = [al.variables([each]) for each in self.steady if elements(each)]
        return any(own & left and own & right for own in used for left, right in self.sides)

    def _varies(self, value: Expr) -> bool:
        return not al.variables([value]).isdisjoint(self.depth)

    def summed(self, term: Expr) -> Expr | None:
        if term not in self.known:
            self.known[term] = self._summed(term)
        return self.known[term]

    def _summed(self, term: Expr) -> Expr | None:
        if not self._varies(term):
            return term if is_zero(term) else None
        match term:
            case Op(name="add" | "sub" | "neg"):
                return self._through(term, term.operands)
            case Op(name="select", operands=(test, *arms)) if not self._varies(test):
                return self._through(term, arms)
            case Op(name="div", operands=(dividend, divisor)) if not self._varies(divisor):
                self.steady.append(divisor)
                return self._through(term, [dividend])
        factors = factors_of(term)
        inner, outer = [x for x in factors if self._varies(x)], [x for x in factors if not self._varies(x)]
        self.steady += outer
        found = self.summed(inner[0]) if outer and len(inner) == 1 else self._product(inner)
        return found and product_of([found, *outer])

    def _through(self, term: Expr, linear: Sequence[Expr]) -> Expr | None:
        operands = [self.summed(each) if each in linear else each for each in term.operands]
        return al.rebuild(term, list(filter(None, operands))) if all(operands) else None

    def _product(self, factors: Sequence[Expr]) -> Expr | None:
        if len(factors) != 2:
            return None
        left, right = (al.variables([each]) for each in factors)
        if not (left - right and right - left and left & right >= set(self.depth)):
            return None
        self.sides.append((left - right, right - left))
        return al.reduction(Reducer.SUM, self.depth, guarded(self.tests, product_of(factors)))
