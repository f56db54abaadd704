"""The `where` clauses of one statement."""

from collections.abc import Container
from graphlib import CycleError, TopologicalSorter

from tcjit.lang import syntax
from tcjit.lang.affine import form_of
from tcjit.lang.builtins import ARITY, KEEP_INTEGERS
from tcjit.lang.check import expressions, promotion
from tcjit.lang.check.expressions import ExpressionChecker
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Bounds, Expr, SizeValue, indices_in, reads_in
from tcjit.lang.sizes import Range, Size
from tcjit.support.graph import walk


class Clauses:
    """Macros go to the `checker`. A range is `fixed` if it depends on sizes alone, and otherwise `ragged`."""

    def __init__(self, checker: ExpressionChecker) -> None:
        self.checker = checker
        self.fixed = {loop.index: loop.hull for loop in checker.scope.loops}
        self.ragged: dict[str, Bounds] = {}
        self.witnesses: list[Expr] = []
        self.ranks: syntax.RanksClause | None = None

    def add(self, clause: syntax.Clause) -> None:
        checker = self.checker
        match clause:
            case syntax.Exists(value):
                self.witnesses.append(checker.check(value).expr)
            case syntax.Macro(name, value):
                syntax.refuse_builtin_name(name)
                typed = checker.macro(value)
                if kind := checker.kind_of(name.text):
                    raise name.span.error(f"'{name.text}' is already defined, as a {kind}", "choose another name")
                checker.macros[name.text] = typed
            case syntax.InClause():
                self._range(clause)
        if isinstance(clause, syntax.RanksClause):
            self._ranks(clause)

    def _range(self, clause: syntax.InClause) -> None:
        index, kind = clause.index, self.checker.kind_of(clause.index.text)
        if kind not in (None, "index"):
            message = f"undefined variable '{index.text}': 'in' needs an index, and this is a {kind}"
            raise index.span.error(message, "give the index a name of its own")
        if index.text in self.fixed or index.text in self.ragged:
            is_loops = any(loop.index == index.text for loop in self.checker.scope.loops)
            fix = "the loop gives it one value in each step: use another name" if is_loops else "keep one 'in' clause"
            raise index.span.error(f"'{index.text}' already has a range", fix)
        self.checker.index(index)
        lo, hi = self.bound(clause.lo), self.bound(clause.hi)
        if isinstance(lo, SizeValue) and isinstance(hi, SizeValue):
            self.fixed[index.text] = Range(lo.size, hi.size)
        else:
            self.ragged[index.text] = lo, hi

    def _ranks(self, clause: syntax.RanksClause) -> None:
        name = clause.index.text
        if self.ranks:
            raise clause.index.span.error("a statement has only one 'ranks' clause", "rank in two statements")
        if name not in self.fixed or self.fixed[name].lo.constant != 0:
            fix = f"write '{name} ranks 0:K', where K is made of literals, sizes and integer scalars"
            raise clause.lo.span.through(clause.hi.span).error("ranks go from 0 up to a fixed number", fix)
        self.ranks = clause

    def length(self, written: syntax.Expr) -> Size:
        if not isinstance(found := self.bound(written), SizeValue):
            raise written.span.error("a length cannot depend on data", "write literals, sizes and integer scalars")
        return found.size

    def bound(self, written: syntax.Expr) -> Expr:
        typed, scope = self.checker.check(written, is_position=True), self.checker.scope
        fix = "a bound is an integer expression of literals, sizes, indices and integer tensors"
        for node in walk([written]):
            if isinstance(node, syntax.Call) and node.text in ARITY.keys() - KEEP_INTEGERS - scope.tensors.keys():
                raise node.span.error(f"a bound cannot call '{node.text}'", fix)
        expressions.require_integer(typed, written.span)
        value = promotion.convert(typed.expr, DType.INT64)
        sizes = [name for node in walk([value]) if isinstance(node, SizeValue) for name in node.size.names]
        scope.bounding |= {*sizes, *(node.text for node in walk([written]))}
        if reads_in([value]) or indices_in([value]):
            return value
        if (form := form_of(value)) is None:
            raise written.span.error("expected integral type throughout this bound", fix)
        return SizeValue(DType.INT64, (), form.offset)

    def in_order(self, left: Container[str]) -> dict[str, Bounds]:
        """The ragged ranges, each after those that it depends on, and otherwise those on the `left` first."""
        needs = {index: indices_in(bounds) for index, bounds in self.ragged.items()}
        try:
            TopologicalSorter(needs).prepare()
        except CycleError as cycle:
            index = cycle.args[1][0]
            message = f"the range of '{index}' depends on '{index}' itself"
            raise self.checker.indices[index].error(message, "bound it by other indices only") from None
        ordered = walk(sorted(needs, key=lambda index: index not in left), lambda index: needs.get(index, ()))
        return {index: self.ragged[index] for index in ordered if index in self.ragged}
