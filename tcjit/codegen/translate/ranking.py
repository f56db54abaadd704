"""The best K terms, as the K largest of their keys.

One kernel keeps only so many in registers. A few times more take as many passes, and need no memory. Beyond that, the
family sorts.
"""

from dataclasses import replace

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Op, Reduce
from tcjit.codegen.ir.guards import conjuncts
from tcjit.codegen.ir.intervals import interval_of
from tcjit.codegen.translate.definitions import Definition
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.support.integers import ceil_div

LONGEST_LIST = 32  # that a thread keeps in its registers
_MOST_ROUNDS = 4
NO_KEY: Expr = al.const(0, DType.UINT64)  # below that of any term

STRIP_BYTES = 128 << 20  # of costly scores that are too many to store whole
_COSTLY_TERMS, _COSTLY_WORK = 16, 1 << 22


def has_costly_scores(terms: int, scores: int) -> bool:
    """Whether scores that each have so many terms need the tiles or the tensor cores that a ranking kernel lacks."""
    return terms >= _COSTLY_TERMS and terms * scores >= _COSTLY_WORK


class Ranking:
    """The best keys of each of the `rows`, where `largest` is their maximum. `made` has a list for each pass."""

    def __init__(self, rows: Definition, largest: Expr, count: int, are_distinct: bool) -> None:
        self.axes, self._count, self.made = rows.axes, count, list[Definition]()
        sweep = next((node for node in al.nodes_of(largest) if isinstance(node, Reduce)), None)
        if not sweep:  # there is one term
            self.made.append(replace(rows, axes=(*rows.axes, al.counter(f"rank@{rows.tensor}", 1)), value=largest))
            return
        [axis], rounds = sweep.axes, ceil_div(count, LONGEST_LIST)
        rounds = rounds if are_distinct and rounds <= _MOST_ROUNDS else 1
        width = ceil_div(count, rounds)
        for number in range(rounds):
            own = al.counter(f"{axis.name}round{number}", al.length(axis))
            term = al.substitute(sweep.operands[0], {axis: own})
            term = _only_below(term, self._read(self.made[-1], al.const(width - 1))) if number else term
            value = al.substitute(largest, dict[Expr, Expr]({sweep: al.reduction(Reducer.MAX, [own], term)}))
            name = f"{rows.tensor}{number or ''}"
            self.made.append(replace(rows, tensor=name, value=value, ranks=width, is_stored=True))

    def at(self, rank: Expr) -> Expr:
        """The key of a rank from 0 and below the count."""
        found, first = NO_KEY, 0
        for each in self.made:
            own = self._read(each, al.sub(rank, first))
            found, first = al.select(al.compare("ge", rank, first), own, found), first + each.shape[-1].hi
        return found

    def count_above(self, key: Expr) -> Expr:
        """By a binary search."""
        count: Expr = al.ZERO
        for power in reversed(range(self._count.bit_length())):
            more = al.minimum(al.add(count, 1 << power), self._count)
            count = al.select(al.compare("gt", self.at(al.sub(more, 1)), key), more, count)
        return count

    def _read(self, lists: Definition, rank: Expr) -> Expr:
        return al.element(lists.tensor, NO_KEY.dtype, [*self.axes, al.confine(rank, lists.shape[-1])])


def ranks_all_or_most(definition: Definition) -> bool:
    """Whether it is a ranking, and not of a window whose ends both move. That would leave most stored scores unused."""
    sweeps = [node for node in al.nodes_of(definition.value) if isinstance(node, Reduce)] if definition.ranks else []
    if not sweeps:
        return False
    [axis], counts = sweeps[-1].axes, unmasked(sweeps[-1].operands[0])[0]
    interval = interval_of(conjuncts(counts), axis, {axis})
    return not (al.variables(interval.starts) and al.variables(interval.stops))


def unmasked(term: Expr) -> tuple[Expr, Expr]:
    """Whether a term counts, and its key if so."""
    if isinstance(term, Op) and term.name == "select" and term.operands[2] is NO_KEY:
        counts, key = unmasked(term.operands[1])
        return al.both(term.operands[0], counts), key
    return al.TRUE, term


def _only_below(term: Expr, limit: Expr) -> Expr:
    """A mask stays outermost, where lowering looks for it."""
    if isinstance(term, Op) and term.name == "select" and term.operands[2] is NO_KEY:
        return al.select(term.operands[0], _only_below(term.operands[1], limit), NO_KEY)
    return al.select(al.compare("lt", term, limit), term, NO_KEY)
