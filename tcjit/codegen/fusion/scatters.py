"""Scatters that continue one another, as those of a gradient do, in one array and if possible in one launch.

Every write is a new tensor, so each of them would start from a copy of the one before.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tcjit.codegen.fusion.gathers import as_gather
from tcjit.codegen.fusion.grouping import Group
from tcjit.codegen.fusion.inlining import reductions
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Element, Scatter, Var
from tcjit.codegen.ir.guards import conjuncts
from tcjit.codegen.translate.definitions import Definition
from tcjit.lang.program import Reducer

_MOST_UPDATES = 8


def with_joined_scatters(groups: Sequence[Group], in_place: Collection[str]) -> list[Group]:
    """`in_place` has the versions that lie in another tensor's memory."""
    found = list(groups)
    for fill in (each for group in groups if not group.scatter for each in group.outputs):
        if (earlier := _copied(fill)) and earlier not in in_place and fill.tensor not in in_place:
            found = _continued(found, earlier, fill) or found
    return found


def _copied(fill: Definition) -> str | None:
    value = fill.value
    is_copy = isinstance(value, Element) and list(map(al.add, value.operands)) == list(map(al.add, fill.axes))
    return value.tensor if is_copy and isinstance(value, Element) else None


def _continued(groups: Sequence[Group], earlier: str, copy: Definition) -> list[Group] | None:
    """With `earlier` made under the name of its copy, if nothing else needs it."""
    outputs = [each for group in groups for each in group.outputs]
    first, second = ([x for x in outputs if x.written == name != x.tensor] for name in (earlier, copy.tensor))
    if not (first and second):
        return None
    [fill] = (each for each in outputs if each.tensor == earlier)
    reads = [read for group in groups for read in group.reads if read.tensor == earlier]
    if fill.is_result or fill.shape != copy.shape or len(reads) > 1:
        return None
    if any(_may_be_rewritten(start, each) for start in (fill, copy) for each in first + second):
        return None

    def renamed(each: Definition) -> Definition:
        if each is fill:
            return replace(each, tensor=copy.tensor, is_result=copy.is_result)
        if each in first and isinstance(each.value, Scatter):
            return replace(each, value=al.scatter(copy.tensor, each.value.reducer, each.value.operands))
        return each

    last, following = (next(at for at, x in enumerate(groups) if own in x.outputs) for own in (first[-1], second[0]))
    found = [Group(tuple(renamed(each) for each in group.outputs if each is not copy)) for group in groups]
    may_wait = not any(group.outdates for group in groups[last:following])
    if may_wait and (together := _together(found[last], found[following])):
        found[last], found[following] = Group(()), together
    return [group for group in found if group.outputs]


def _may_be_rewritten(fill: Definition, scatter: Definition) -> bool:
    """As a grouped product or a gather, which has to be the only update of its target."""
    return all(isinstance(each, Var) for each in scatter.value.operands[2:]) or bool(as_gather(fill, scatter))


def _together(first: Group, second: Group) -> Group | None:
    """One launch makes updates in any order, over the same points."""
    assert first.scatter and second.scatter
    updates = (*first.outputs, *second.outputs)
    if first.scatter.reducer is not second.scatter.reducer or first.scatter.reducer is Reducer.ANY:
        return None
    if len(updates) > _MOST_UPDATES or len({each.shape for each in updates}) > 1:
        return None
    if any(reductions(each.value) or _is_ragged(each) for each in updates):
        return None
    point = [al.add(axis) for axis in first.axes]
    return Group(tuple(replace(each, axes=first.axes, value=each.at(point)) for each in updates))


def _is_ragged(scatter: Definition) -> bool:
    """Only a lone update loops over just the points that exist."""
    subjects = [test.operands[0] for test in conjuncts(scatter.value.operands[1]) if test.operands]
    indices = (each for each in subjects if each.dtype is INDEX)
    return any(part in scatter.axes for each in indices for part in al.terms_of(each)[0])
