"""Gathering stored definitions into groups that share a loop nest, and groups into runs that may share a launch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tcjit.codegen import algebra as al
from tcjit.codegen.definitions import Definition
from tcjit.codegen.expr import Element, Expr, Reduce, Scatter, Var
from tcjit.codegen.inlining import Policy, elements, expand, reductions
from tcjit.graph import walk

_MOST_OUTPUTS = 8
_MOST_SIBLING_REDUCTIONS = 4
_MOST_PHASES = 8
_MOST_ROW_BYTES = 96 * 1024
_MOST_POINTS_IN_ONE_BLOCK = 1 << 16


@dataclass(frozen=True)
class Group:
    """Definitions over the same axes, none of which reads another. All of them are stored."""

    outputs: tuple[Definition, ...]

    @property
    def name(self) -> str:
        return self.outputs[-1].tensor

    @property
    def axes(self) -> tuple[Var, ...]:
        return self.outputs[0].axes

    @property
    def scatter(self) -> Scatter | None:
        """A scatter is alone in its group and in its run, since all of its target must be ready."""
        value = self.outputs[0].value
        return value if isinstance(value, Scatter) else None

    @property
    def statements(self) -> list[int]:
        return sorted({number for output in self.outputs for number in output.statements})

    @property
    def reads(self) -> list[Element]:
        return [element for output in self.outputs for element in elements(output.value)]

    @property
    def work(self) -> int:
        inner = [al.points(node.axes) for output in self.outputs for node in reductions(output.value)]
        return al.points(self.axes) * max(inner, default=1)


@dataclass(frozen=True)
class Run:
    """Neighbouring groups that one launch could compute.

    `rows` has, for each group, the axes along which it reads only its own row of the earlier groups' outputs.
    It is None if no group reads another.
    """

    groups: tuple[Group, ...]
    rows: tuple[tuple[Var, ...], ...] | None = None


def form_groups(definitions: Sequence[Definition], policy: Policy) -> list[Group]:
    groups: list[Group] = []
    for definition in definitions:
        if groups and (sibling := _as_sibling(definition, groups[-1], policy)):
            groups[-1] = Group((*groups[-1].outputs, sibling))
        else:
            groups.append(Group((definition,)))
    needed = {element.tensor for group in groups for element in group.reads}
    kept = [[each for each in group.outputs if each.is_result or each.written in needed] for group in groups]
    return [Group(tuple(outputs)) for outputs in kept if outputs]


def _as_sibling(definition: Definition, group: Group, policy: Policy) -> Definition | None:
    """`definition` over the group's axes, with the group's values in place of reads, if it fits that loop nest."""
    if definition.shape != group.outputs[0].shape or len(group.outputs) == _MOST_OUTPUTS:
        return None
    if group.scatter or isinstance(definition.value, Scatter):
        return None
    own_point = tuple(al.add(axis) for axis in group.axes)
    moved = replace(definition, axes=group.axes, value=definition.at(own_point))
    members = {output.tensor: output for output in group.outputs}
    new = reductions(moved.value)
    old = {node for output in group.outputs for node in reductions(output.value)}
    if any(element.tensor in members for node in new for element in elements(node)):
        return None
    if any(each.tensor in members and tuple(map(al.add, each.operands)) != own_point for each in elements(moved.value)):
        return None
    if new and old:
        alike = {_sweep_shape(each, group.axes) for each in (moved, *group.outputs) if reductions(each.value)}
        if len(alike) > 1 or len(new) + len(old) > _MOST_SIBLING_REDUCTIONS:
            return None
        if policy.most_points is not None and _recomputed(new) != _recomputed(old):
            return None
    merged = expand(moved, members)
    return merged if sum(1 for _ in walk([merged.value])) < 3000 else None


def _recomputed(sums: Iterable[Reduce]) -> set[Expr]:
    """The reductions inside these, in a form that does not depend on which of them they are in."""
    found = set()
    for node in sums:
        alike = {axis: al.counter(f"sweep@{at}", al.length(axis)) for at, axis in enumerate(node.axes)}
        found |= {al.substitute(inner, alike) for inner in reductions(node.operands[0])}
    return found


def _sweep_shape(definition: Definition, axes: Sequence[Var]) -> tuple[frozenset[tuple[Expr, ...]], bool]:
    """The extents of the reductions, and whether memory is contiguous along them: siblings agree on both."""
    inner = reductions(definition.value)
    widest = max(elements(inner[-1]), key=lambda each: al.points(al.variables(each.operands)), default=None)
    along_outputs = widest is not None and al.variables(widest.operands[-1:]) <= set(axes)
    return frozenset(tuple(map(al.length, node.axes)) for node in inner), along_outputs


def form_runs(groups: Sequence[Group]) -> list[Run]:
    chains: list[Run] = []
    for group in groups:
        if chains and (longer := _extend_chain(chains[-1], group)):
            chains[-1] = longer
        else:
            chains.append(Run((group,)))
    runs: list[Run] = []
    for run in chains:
        last = runs[-1] if runs and run.rows is None and runs[-1].rows is None else None
        scatters = last and (last.groups[0].scatter or run.groups[0].scatter)
        if last and not scatters and len(last.groups) < _MOST_PHASES and not _reads_from(run.groups[0], last):
            runs[-1] = Run(last.groups + run.groups)
        else:
            runs.append(run)
    return runs


def _reads_from(group: Group, run: Run) -> list[tuple[int, Element]]:
    """Each read of one of the run's outputs, with the position of the group that wrote it."""
    writers = {output.tensor: at for at, member in enumerate(run.groups) for output in member.outputs}
    return [(writers[element.tensor], element) for element in group.reads if element.tensor in writers]


def _extend_chain(chain: Run, group: Group) -> Run | None:
    reads = _reads_from(group, chain)
    if not reads or len(chain.groups) == _MOST_PHASES or group.scatter or chain.groups[0].scatter:
        return None
    rows = chain.rows or (tuple(axis for axis in chain.groups[0].axes if axis.extent > 1),)
    shared: dict[Var, tuple[Var, ...]] = {}  # this group's axis, and the same row axis in each earlier group
    for row in zip(*rows, strict=True):
        [subscript, *others] = {element.operands[chain.groups[at].axes.index(row[at])] for at, element in reads}
        is_own_axis = not others and subscript in group.axes
        if is_own_axis and isinstance(subscript, Var) and al.length(subscript) is al.length(row[0]):
            shared.setdefault(subscript, row)
    groups = (*chain.groups, group)
    if not shared and sum(member.work for member in groups) > _MOST_POINTS_IN_ONE_BLOCK:
        return None
    kept = sum(al.points(out.axes) * out.value.dtype.itemsize for member in chain.groups for out in member.outputs)
    if kept // al.points(shared) > _MOST_ROW_BYTES:
        return None
    in_order = [(*shared[axis], axis) for axis in group.axes if axis in shared]
    return Run(groups, tuple(tuple(row[at] for row in in_order) for at in range(len(groups))))
