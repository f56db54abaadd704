"""Gathering stored definitions into groups that share a loop nest, and groups into launch groups."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tcjit.codegen.fusion.inlining import elements, expand, reductions
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Element, Expr, Reduce, Scatter, Var
from tcjit.codegen.translate.definitions import Definition
from tcjit.support.graph import walk

_MAX_OUTPUTS = 8
_MAX_SIBLING_REDUCTIONS = 4
MAX_PHASES = 8
_MAX_ROW_BYTES = 96 * 1024
_MAX_POINTS_IN_ONE_BLOCK = 1 << 16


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
        """The first update. A scatter shares its group only with others of that target, all of which must be ready."""
        value = self.outputs[0].value
        return value if isinstance(value, Scatter) else None

    @property
    def outdates(self) -> frozenset[str]:
        return frozenset[str]().union(*(output.outdates for output in self.outputs))

    @property
    def conflicts(self) -> list[Element]:
        """Its reads of what it overwrites, other than of each point's own element."""
        own = None if self.scatter else tuple(map(al.add, self.axes))
        return [x for x in self.reads if x.tensor in self.outdates and tuple(map(al.add, x.operands)) != own]

    @property
    def is_alone(self) -> bool:
        """Whether it needs a launch to itself."""
        return bool(self.scatter or self.outdates or self.outputs[0].is_alias or self.outputs[0].ranks)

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
class LaunchGroup:
    """Neighbouring groups that one launch could compute.

    `rows` has, for each group, the axes along which it reads only its own row of the earlier groups' outputs.
    It is None if no group reads another.
    """

    groups: tuple[Group, ...]
    rows: tuple[tuple[Var, ...], ...] | None = None


def form_groups(definitions: Sequence[Definition], recomputes: bool) -> list[Group]:
    """Takes the definitions in an order of its own, so that the order of independent statements changes nothing.

    Next comes a sibling that shares data with the last group, or else what can continue that group's launch, or else
    the first in depth-first order.
    """
    writers = {each.written: each for each in definitions}
    sources = {each: _sources(each, definitions, writers) for each in definitions}
    is_read = {source for found in sources.values() for source in found}
    _put_readers_first(sources)
    waiting, groups, chain = _depth_first(definitions, sources), list[Group](), None
    done: set[Definition] = set()

    def siblings(group: Group, ready: Sequence[Definition]) -> Iterator[tuple[Definition, Definition]]:
        shared = {each.tensor for each in group.reads} | {each.tensor for each in group.outputs}
        is_last = not any(each.written in writers and writers[each.written] in is_read for each in group.outputs)
        for each in sorted(ready, key=lambda each: max(each.statements)):
            is_related = any(read.tensor in shared for read in elements(each.value))
            if (is_related or (is_last and each not in is_read)) and (moved := _as_sibling(each, group, recomputes)):
                yield each, moved

    while waiting:
        ready = [each for each in waiting if done.issuperset(sources[each])]
        if groups and (found := next(siblings(groups[-1], ready), None)):
            taken, groups[-1] = found[0], Group((*groups[-1].outputs, found[1]))
        else:
            if groups:
                chain = (chain and _extend_chain(chain, groups[-1])) or LaunchGroup((groups[-1],))
            taken = next((each for each in ready if chain and _extend_chain(chain, Group((each,)))), ready[0])
            groups.append(Group((taken,)))
        waiting.remove(taken)
        done.add(taken)
    needed = {element.tensor for group in groups for element in group.reads}
    kept = [[each for each in group.outputs if each.is_result or each.written in needed] for group in groups]
    places = {each.tensor: at for at, each in enumerate(definitions)}  # a group is named after the last as written
    return [Group(tuple(sorted(outputs, key=lambda each: places[each.tensor]))) for outputs in kept if outputs]


def _sources(
    definition: Definition, every: Sequence[Definition], writers: Mapping[str, Definition]
) -> list[Definition]:
    """What it has to wait for. A scatter also waits for the filling of its target."""
    fills = [each for each in every if each.tensor == definition.written != definition.tensor]
    return [*fills, *(writers[each.tensor] for each in elements(definition.value) if each.tensor in writers)]


def _put_readers_first(sources: Mapping[Definition, list[Definition]]) -> None:
    """A write in place also waits for the readers of the old values, unless they have to wait for it."""
    for writer in (each for each in sources if each.outdates):
        for reader in (each for each in sources if not each.is_alias):
            reads_old = any(read.tensor in writer.outdates for read in elements(reader.value))
            if reads_old and writer not in walk([reader], sources.__getitem__):
                sources[writer].append(reader)


def _depth_first(definitions: Sequence[Definition], sources: Mapping[Definition, list[Definition]]) -> list[Definition]:
    """The longest chain of dependences goes first, and of equal ones the least work."""
    ranks: dict[Definition, tuple[int, int]] = {}
    for each in walk(definitions, sources.__getitem__):
        ranks[each] = min((ranks[source][0] for source in sources[each]), default=0) - 1, Group((each,)).work
    ordered: dict[Definition, None] = {}
    pending = sorted(definitions, key=ranks.__getitem__)[::-1]
    while pending:
        if missing := [each for each in sources[pending[-1]] if each not in ordered]:
            pending.append(min(missing, key=ranks.__getitem__))
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def _as_sibling(definition: Definition, group: Group, recomputes: bool) -> Definition | None:
    """`definition` over the group's axes, with the group's values in place of reads, if it fits that loop nest."""
    if definition.shape != group.outputs[0].shape or len(group.outputs) == _MAX_OUTPUTS:
        return None
    if any(isinstance(each.value, Scatter) or each.is_alias or each.ranks for each in (definition, group.outputs[0])):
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
        if len(alike) > 1 or len(new) + len(old) > _MAX_SIBLING_REDUCTIONS:
            return None
        if recomputes and _recomputed(new) != _recomputed(old):
            return None
    merged = expand(moved, members)
    if (together := Group((*group.outputs, merged))).outdates and (new or old or together.conflicts):
        return None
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


def form_launch_groups(groups: Sequence[Group]) -> list[LaunchGroup]:
    chains: list[LaunchGroup] = []
    for group in groups:
        if chains and (longer := _extend_chain(chains[-1], group)):
            chains[-1] = longer
        else:
            chains.append(LaunchGroup((group,)))
    launches: list[LaunchGroup] = []
    for launch in chains:
        last = launches[-1] if launches and launch.rows is None and launches[-1].rows is None else None
        stay_apart = last and (last.groups[0].is_alone or launch.groups[0].is_alone)
        if last and not stay_apart and len(last.groups) < MAX_PHASES and not _reads_from(launch.groups[0], last):
            launches[-1] = LaunchGroup(last.groups + launch.groups)
        else:
            launches.append(launch)
    return launches


def _reads_from(group: Group, launch: LaunchGroup) -> list[tuple[int, Element]]:
    """Each read of one of the launch group's outputs, with the position of the group that wrote it."""
    writers = {output.tensor: at for at, member in enumerate(launch.groups) for output in member.outputs}
    return [(writers[element.tensor], element) for element in group.reads if element.tensor in writers]


def _extend_chain(chain: LaunchGroup, group: Group) -> LaunchGroup | None:
    reads = _reads_from(group, chain)
    if not reads or len(chain.groups) == MAX_PHASES or group.is_alone or chain.groups[0].is_alone:
        return None
    rows = chain.rows or (tuple(axis for axis in chain.groups[0].axes if axis.extent > 1),)
    shared: dict[Var, tuple[Var, ...]] = {}  # this group's axis, and the same row axis in each earlier group
    for row in zip(*rows, strict=True):
        [subscript, *others] = {element.operands[chain.groups[at].axes.index(row[at])] for at, element in reads}
        is_own_axis = not others and subscript in group.axes
        if is_own_axis and isinstance(subscript, Var) and al.length(subscript) is al.length(row[0]):
            shared.setdefault(subscript, row)
    groups = (*chain.groups, group)
    if not shared and sum(member.work for member in groups) > _MAX_POINTS_IN_ONE_BLOCK:
        return None
    kept = sum(al.points(out.axes) * out.value.dtype.itemsize for member in chain.groups for out in member.outputs)
    if kept // al.points(shared) > _MAX_ROW_BYTES:
        return None
    in_order = [(*shared[axis], axis) for axis in group.axes if axis in shared]
    return LaunchGroup(groups, tuple(tuple(row[at] for row in in_order) for at in range(len(groups))))
