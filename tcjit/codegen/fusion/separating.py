"""Reducing over a large window in two passes, so that neighbouring windows share the first.

A 31 x 31 box takes 31 terms along the rows and then 31 down the columns. A run of 512 takes 16 and then 32.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import isqrt

from tcjit.codegen.fusion.factoring import LEAST_WORK, factors_of, product_of
from tcjit.codegen.fusion.inlining import has_range_check, reductions
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Reduce, Scatter, Var
from tcjit.codegen.ir.guards import without_proved_checks
from tcjit.codegen.ir.sliding import slides_in
from tcjit.codegen.translate.definitions import AFFORDABLE_EXCESS, Definition
from tcjit.lang.program import Reducer

_LEAST_SAVING = 128  # terms for each result, which take longer than storing one and loading it


def separated(definitions: Sequence[Definition], footprint_bytes: int) -> list[Definition]:
    return [part for each in definitions for part in _passes(each, footprint_bytes)]


def _passes(definition: Definition, footprint_bytes: int) -> list[Definition]:
    nodes = [] if isinstance(definition.value, Scatter) or definition.ranks else reductions(definition.value)
    if len(nodes) != 1 or al.points(nodes[0].axes) <= _LEAST_SAVING:
        return [definition]
    if has_range_check(whole := without_proved_checks(nodes[0])) or not isinstance(whole, Reduce):
        return [definition]
    ways = (way for node in (whole, *_in_runs(whole)) for way in _ways(definition, node))
    fitting = [each for each in ways if each[0].nbytes <= AFFORDABLE_EXCESS * footprint_bytes]
    if not fitting or (work := _terms(definition.axes, nodes[0])) < LEAST_WORK:
        return [definition]
    costs = [_terms(first.axes, first.value) + _terms(definition.axes, second) for first, second in fitting]
    first, second = fitting[costs.index(min(costs))]
    if work - min(costs) < _LEAST_SAVING * al.points(first.axes):
        return [definition]
    value = al.substitute(definition.value, dict[Expr, Expr]({nodes[0]: second}))
    return [*_passes(first, footprint_bytes), replace(definition, value=value)]


def _terms(axes: Sequence[Var], reduction: Expr) -> int:
    assert isinstance(reduction, Reduce)
    return al.points([*axes, *reduction.axes])


def _in_runs(node: Reduce) -> Iterator[Reduce]:
    """The same reduction, if it has one axis, with that cut into runs of equal length: forwards, and backwards."""
    [axis, *others], extent = node.axes, node.axes[0].extent
    if not others and al.length(axis).lo == extent:
        length = next(each for each in range(isqrt(extent), 0, -1) if extent % each == 0)
        runs, inside = al.counter(f"run_{axis.name}", extent // length), al.counter(f"{axis.name}inside", length)
        position = al.linear([(runs, length), (inside, 1)])
        for each in (position, al.sub(axis.hi, position)) if length > 1 else ():
            found = al.reduction(node.reducer, [runs, inside], al.substitute(node.operands[0], {axis: each}))
            assert isinstance(found, Reduce)
            yield found


def _ways(definition: Definition, node: Reduce) -> Iterator[tuple[Definition, Expr]]:
    """For each axis that could be left to the second pass: the first pass, and the second one's reduction."""
    factors = factors_of(node.operands[0]) if node.reducer is Reducer.SUM else node.operands
    for tap in node.axes:
        others = [axis for axis in node.axes if axis is not tap]
        if not (inner := [each for each in factors if not al.variables([each]).isdisjoint(others)]):
            continue
        term, outer = product_of(inner), [each for each in factors if each not in inner]
        used = [axis for axis in definition.axes if axis in al.variables([term])]
        slides = slides_in(term, [tap, *used])
        for slide in (x for x in slides if x.fine is tap or (x.coarse is tap and x.sign > 0)):  # rows stay forwards
            own = [axis in (slide.fine, slide.coarse) for axis in used]
            axes = tuple(slide.joined if is_own else axis for axis, is_own in zip(used, own, strict=True))
            value = al.reduction(node.reducer, others, al.substitute(term, slide.point))
            first = Definition(f"{definition.tensor}.pass", axes, value, definition.statements, is_stored=True)
            place = [slide.position if axis is slide.joined else al.add(axis) for axis in axes]
            read = al.element(first.tensor, value.dtype, place)
            yield first, al.reduction(node.reducer, [tap], product_of([read, *outer]))
