"""Offering one kernel for stages that work along rows, and a reduction down the columns of the same data."""

from collections.abc import Iterator, Sequence
from itertools import product

from tcjit.codegen.families.fused.columns import ColumnsFamily, row_places
from tcjit.codegen.families.fused.row_view import RowView
from tcjit.codegen.fusion.grouping import Group, LaunchGroup
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.planner.context import Context
from tcjit.codegen.planner.regions import Alternative, Region, joined

_LEAST_ROWS = 8  # for each multiprocessor: with fewer, the blocks' totals would weigh as much as the rows


def with_shared_passes(
    regions: Sequence[Region], plain: Sequence[Region], launches: Sequence[LaunchGroup], context: Context
) -> list[Region]:
    """Each of `plain` computes the launch group beside it. Those that `regions` still has apart can be joined."""
    found, groups = list(regions), [group for launch in launches for group in launch.groups]
    for size in (2, 1) if context.device.is_gpu else ():
        for at in range(len(plain) - size + 1):
            parts = plain[at : at + size]
            own = [each for part in parts for each in found if _is_still_open(part, each)]
            if len(own) == size and (offer := _offer(parts, launches[at : at + size], groups, context)):
                first = found.index(own[0])
                found[first : first + size] = [Region((*joined(own), offer))]
    return found


def _is_still_open(plain: Region, region: Region) -> bool:
    """Whether `region` is just that one, and the tensor cores have not settled it."""
    return any(each.families == plain.alternatives[0].families and not each.is_fallback for each in region.alternatives)


def _offer(
    regions: Sequence[Region], launches: Sequence[LaunchGroup], groups: Sequence[Group], context: Context
) -> Alternative | None:
    members = [group for launch in launches for group in launch.groups]
    separate = [family for region in regions for family in region.alternatives[0].families]
    for rows, group in product(_along_rows(launches[0]), launches[-1].groups if launches[-1].rows is None else ()):
        others = [each for each in members if each not in (*rows.groups, group)]
        written = {output.tensor for each in others for output in each.outputs}
        if group in rows.groups or any(read.tensor in written for read in group.reads):
            continue
        assert rows.rows
        if al.points(rows.rows[0]) < _LEAST_ROWS * context.device.processors or not (places := row_places(rows, group)):
            continue
        outside = {read.tensor for each in groups if each not in (*rows.groups, group) for read in each.reads}
        view = RowView(rows, context.layouts, frozenset(outside | set(context.results)), context.texts, group)
        if (family := ColumnsFamily(view, group, places, context.device)).leader is not None:
            rest = (separate[members.index(each)] for each in others)
            return Alternative((family, *rest), is_fused=True, may_overlap=True)
    return None


def _along_rows(launch: LaunchGroup) -> Iterator[LaunchGroup]:
    """A chain, or each of some independent groups as a chain of its own."""
    if launch.rows is not None:
        yield launch
        return
    for group in launch.groups if not launch.groups[0].scatter else ():
        yield LaunchGroup((group,), (tuple(axis for axis in group.axes if axis.extent > 1),))
