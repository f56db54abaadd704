"""The statements that pick terms by their order: `argmax`, `argmin` and the best K."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Reduce, Var
from tcjit.codegen.translate import argmax
from tcjit.codegen.translate.definitions import Definition
from tcjit.codegen.translate.domains import Domain
from tcjit.codegen.translate.ranking import NO_KEY, Ranking
from tcjit.lang import program as lang
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer


class Selection:
    """`made` has the definitions that its value needs. A key of 64 bits leaves no room for a position, so there a first
    pass finds the best keys, and a second one where they are.
    """

    def __init__(
        self,
        statement: lang.Statement,
        blank: Definition,
        axes: Mapping[str, Var],
        domain: Domain,
        known: dict[Hashable, Ranking],
    ) -> None:
        """`known` has the rankings so far. The best terms and their positions can share one."""
        self.statement, self.domain, self.known, self.made = statement, domain, known, list[Definition]()
        self.axis, self.rank = axes[statement.reduced[0]], axes.get(statement.rank or "")
        self.rows = replace(blank, axes=tuple(axis for axis in blank.axes if axis is not self.rank))

    def value(self, term: Expr, first: Expr) -> Expr:
        """`first` is where the range of the reduced index starts."""
        statement, reducer = self.statement, self.statement.reducer
        assert reducer
        key = argmax.order_key(reducer, term)
        if statement.gives_position:
            best = self._best(argmax.with_position(self._narrowed(key), self.axis), "keys")
            found, missing = al.add(argmax.position_in(best, self.axis), first), al.const(-1)
        else:
            is_wide = key.dtype.bits == 64
            best = self._best(key if is_wide else argmax.with_position(key, self.axis), "keys", not is_wide)
            found = argmax.value_of(reducer, best if is_wide else argmax.key_in(best), term.dtype)
            missing = al.const(reducer.identity(term.dtype), term.dtype)
        return al.select(al.compare("eq", best, NO_KEY), missing, found) if statement.bounds else found

    def _largest(self, key: Expr) -> Expr:
        return self.domain.reduce(Reducer.MAX, self.statement.reduced, key)

    def _best(self, key: Expr, name: str, are_distinct: bool = True) -> Expr:
        if not self.rank:
            return self._largest(key)
        ranking, own = self._ranking(key, name, are_distinct), self.rows.axes
        return al.substitute(ranking.at(al.add(self.rank)), dict(zip(ranking.axes, own, strict=True)))

    def _ranking(self, key: Expr, name: str, are_distinct: bool) -> Ranking:
        assert self.rank
        largest, axes = self._largest(key), (*self.rows.axes, self.axis)
        like = {axis: al.counter(f"axis{at}@ranking", al.length(axis)) for at, axis in enumerate(axes)}
        parts = (node.operands[0] for node in al.nodes_of(largest) if isinstance(node, Reduce))
        spelling = al.substitute(next(parts, largest), like), tuple(like.values()), self.rank.extent
        if spelling not in self.known:
            rows = replace(self.rows, tensor=f"{self.rows.tensor}.{name}")
            self.known[spelling] = Ranking(rows, largest, self.rank.extent, are_distinct)
            self.made += self.known[spelling].made
        return self.known[spelling]

    def _narrowed(self, key: Expr) -> Expr:
        """32 bits that order the best terms as `key` does."""
        if key.dtype.bits < 64:
            return key
        if self.rank:
            ranking = self._ranking(key, "top", are_distinct=False)
            own = dict(zip(ranking.axes, self.rows.axes, strict=True))
            above = al.substitute(ranking.count_above(key), own)
            return al.cast(al.sub(self.rank.extent, above), DType.UINT32)
        again = al.counter(f"{self.axis.name}top", al.length(self.axis))  # inlining may nest this pass in the other

        def rule(_: Expr, node: Expr) -> Expr:
            if isinstance(node, Reduce):
                return al.reduction(node.reducer, [again], al.substitute(node.operands[0], {self.axis: again}))
            return node

        [top] = al.rewrite([self._largest(key)], rule)
        self.made.append(replace(self.rows, tensor=f"{self.rows.tensor}.top", value=top))
        return argmax.key_near(key, al.element(self.made[-1].tensor, key.dtype, self.rows.axes))
