"""Ragged ranges as masks over their hulls. Lowering finds the masks again, and skips what they rule out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Checked, Expr, Var
from tcjit.codegen.ir.guards import unchecked
from tcjit.codegen.translate.expressions import Terms
from tcjit.lang import program as lang
from tcjit.lang.affine import extremes_of
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.lang.sizes import LONGEST, Range, Size

MOST_GROUPS = 1024  # of ranges, where each row looks at all of them to find its own


def with_narrow_hulls(statement: lang.Statement, terms: Terms) -> lang.Statement:
    """Where no tensor limits an index, its bounds often do. An empty tensor leaves one point, to be found at fault."""
    for index, bounds in statement.bounds.items():
        if index in statement.reduced and terms.lengths.length(hull := statement.ranges[index]) is al.ZERO:
            statement = replace(statement, ranges={**statement.ranges, index: Range(hull.lo, hull.lo + 1)})
        elif statement.ranges[index].length.constant == LONGEST:
            axes = {each: al.counter(each, terms.lengths.length(found)) for each, found in statement.ranges.items()}
            if all(axis.extent for axis in axes.values()):
                lo, hi = unchecked(*terms.expressions(statement, bounds, axes))
                if hi.hi - lo.lo < LONGEST:
                    hull = Range(Size.of(lo.lo), Size.of(max(hi.hi, lo.lo + 1)))
                    statement = replace(statement, ranges={**statement.ranges, index: hull})
    return statement


class Domain:
    """The points of a statement that count. Each ragged index has a mask, which includes those before it."""

    def __init__(self, statement: lang.Statement, terms: Terms, axes: Mapping[str, Var]) -> None:
        self._axes, self._masks, self._checks = axes, dict[str, Expr](), dict[str, tuple[Expr, int]]()
        self._bounding, mask = lang.indices_in(statement.ends), al.TRUE
        for index, bounds in statement.bounds.items():
            lo, hi, at = terms.expressions(statement, [*bounds, lang.Index(DType.INT64, (), index)], axes)
            self._masks[index] = mask = al.both(mask, al.within(at, *unchecked(lo, hi)))
            hull = statement.ranges[index]
            first, stop = terms.lengths.value(hull.lo), terms.lengths.value(hull.hi)
            fits = al.both(al.compare("ge", lo, first), al.compare("le", hi, stop))
            fits = al.TRUE if _is_proved(statement, index, terms) else fits
            if fits is not al.TRUE or any(isinstance(each, Checked) for each in al.nodes_of(lo, hi)):
                terms.faults.append(lang.leaves_hull_message(statement, index))
                ok = al.op("or", al.compare("ge", lo, hi), fits)  # it also carries the checks of the bounds' own reads
                self._checks[index] = ok, len(terms.faults)

    def mask(self, indices: Sequence[str]) -> Expr:
        """Of the ragged ones among some indices, which must come before all other ragged ones."""
        return next((mask for index, mask in reversed(self._masks.items()) if index in indices), al.TRUE)

    def reduce(
        self, reducer: Reducer | None, indices: Sequence[str], term: Expr, otherwise: Expr | None = None
    ) -> Expr:
        """Combines `term` over the indices, with a reduction for each ragged one. No point gives `otherwise`."""
        if reducer and reducer is not Reducer.ANY and term.dtype is DType.BOOL:
            is_all = on_bools(reducer) is Reducer.MIN  # as integers, the identities are not 0 and 1
            found = self.reduce(on_bools(reducer), indices, al.cast(term, DType.INT32))
            return al.compare("gt" if self._masks and not is_all else "ne", found, al.const(0, DType.INT32))
        if otherwise is None and self._masks:
            otherwise = al.cast(
                al.const(reducer.identity(term.dtype) if reducer else 0, term.dtype.computed_as), term.dtype
            )
        fixed = [index for index in indices if index not in self._masks]
        free = [index for index in fixed if index not in self._bounding]
        for index, mask in reversed(self._masks.items()):
            assert otherwise
            term = self._over(reducer, [index] * (index in indices) + free, al.select(mask, term, otherwise))
            term = al.select(mask, term, otherwise) if index not in indices and free else term
            term, free = al.checked(term, *self._checks.get(index, (al.TRUE, 0))), []
        return self._over(reducer, [index for index in fixed if index in self._bounding] + free, term)

    def _over(self, reducer: Reducer | None, indices: Sequence[str], term: Expr) -> Expr:
        axes = [self._axes[index] for index in indices if self._axes[index].extent > 1]
        return al.reduction(reducer, axes, term) if reducer else term


def on_bools(reducer: Reducer) -> Reducer:
    return {Reducer.SUM: Reducer.MAX, Reducer.PRODUCT: Reducer.MIN}.get(reducer, reducer)


def _is_proved(statement: lang.Statement, index: str, terms: Terms) -> bool:
    lo, hi = (extremes_of(end, statement.ranges) for end in statement.bounds[index])
    hull = statement.ranges[index]
    return lo is not None and hi is not None and all(map(terms.lengths.holds, (lo[0] - hull.lo, hull.hi - hi[1])))
