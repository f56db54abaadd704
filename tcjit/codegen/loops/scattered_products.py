"""Storing a matrix product whose rows are scattered, as in `y(token(t), n) += h(t, k) * w(n, k)`.

A scatter has no shared tiles, nor tensor cores.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

from tcjit.codegen.loops.statements import Setting, apply, size
from tcjit.codegen.translate.definitions import is_worth_storing
from tcjit.codegen.translate.domains import MOST_GROUPS
from tcjit.lang.dtypes import DType
from tcjit.lang.loops import declare, index, value_of
from tcjit.lang.program import Read, Reducer, Start, Statement, Tensor, cast, indices_in, reads_in
from tcjit.lang.sizes import Range, Size

_ONCE = "once.at"


def with_stored_product(statement: Statement, setting: Setting) -> list[Statement]:
    """The statement itself, unless it scatters a large product at subscripts that are data."""
    element, ranges = statement.scatter, statement.ranges
    if not element or statement.reducer is not Reducer.SUM or statement.loops or not reads_in(element.operands):
        return [statement]
    kept = tuple(name for name in ranges if name in indices_in(element.operands))
    groups = tuple(name for name in statement.placing if name not in kept)
    summed = tuple(name for name in statement.reduced if name not in statement.placing)
    points, group_count, terms = (setting.points([ranges[name] for name in x]) for x in (kept, groups, summed))
    excess = points * statement.value.dtype.itemsize / max(setting.data_bytes, 1)
    if not (is_worth_storing(points, terms, excess) and _is_product(statement, kept, summed)):
        return [statement]
    is_grouped = len(statement.bounds) == 1 and statement.bounds.keys() <= {*kept} and 0 < group_count <= MOST_GROUPS
    if statement.bounds and not (is_grouped and set(indices_in(statement.ends)) == set(groups)):
        return [statement]

    box, place = tuple(ranges[name] for name in kept), tuple(map(index, kept))
    stored = declare(setting.tensors, Tensor(statement.target, statement.value.dtype, box), "product")
    first = replace(statement, target=stored.name, indices=kept, reduced=(*groups, *summed), start=Start.IDENTITY)
    first = replace(first, scatter=Read(stored.dtype, place, stored.name, statement.span) if groups else None)
    rest = tuple(name for name in statement.reduced if name in kept)
    last = replace(statement, reduced=rest, ranges=dict(zip(kept, box, strict=True)), bounds={})
    last = replace(last, value=value_of(stored, place, statement))
    return [first, *(_of_rows_in_groups(last, statement, groups, setting) if statement.bounds else [last])]


def _is_product(statement: Statement, kept: Sequence[str], summed: Sequence[str]) -> bool:
    """Whether two reads vary along the sum, and each has an index that the other lacks."""
    used = [own & {*kept} for read in reads_in([statement.value]) if (own := {*indices_in([read])}) & {*summed}]
    return statement.value.dtype is not DType.BOOL and any(a - b and b - a for a, b in permutations(used, 2))


def _of_rows_in_groups(last: Statement, whole: Statement, groups: tuple[str, ...], setting: Setting) -> list[Statement]:
    """A row that is in no group may have any subscript, so each row counts once or not at all."""
    [(row, (lo, hi))] = whole.bounds.items()
    ranges = {name: whole.ranges[name] for name in (row, *groups)}
    flags = declare(setting.tensors, Tensor(whole.target, DType.INT32, (ranges[row],)), "reached")
    inside = cast(apply("and", apply("ge", index(row), lo), apply("lt", index(row), hi)), DType.INT32)
    marking = Statement(whole.span, flags.name, (row,), groups, ranges, Reducer.MAX, Start.IDENTITY, inside)
    bounds = {_ONCE: (size(0), cast(value_of(flags, [index(row)], whole), DType.INT64))}
    ranges = {**last.ranges, _ONCE: Range(Size.of(0), Size.of(1))}
    assert last.scatter
    # With the index in a subscript, where it is always 0, its range decides whether anything is written.
    place = tuple(apply("add", each, index(_ONCE)) if reads_in([each]) else each for each in last.scatter.operands)
    last = replace(last, scatter=replace(last.scatter, operands=place), reduced=(*last.reduced, _ONCE))
    return [marking, replace(last, ranges=ranges, bounds=bounds)]
