"""Updates in place. Every pass sees each write as a new tensor, and these put the last few in the input's memory.

Those versions are the last whole write, if there is one, and the scatters after it. Grouping puts the readers of a
version before the write that outdates it. Where a reader has to come later, it gets a copy.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tcjit.codegen.fusion.grouping import Group
from tcjit.codegen.fusion.inlining import elements, reductions
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Element, Expr, Scatter
from tcjit.codegen.translate.definitions import Definition, earlier_contents
from tcjit.codegen.translate.statements import Translator
from tcjit.codegen.translate.stretches import Stretch


@dataclass(frozen=True)
class Translated:
    """A stretch's definitions, and of some versions the tensor in whose memory each lies, and its shape."""

    definitions: Sequence[Definition]
    homes: Mapping[str, str]
    shapes: Mapping[str, Sequence[Expr]]


def translated(stretch: Stretch, translator: Translator) -> Translated:
    targets = {stretch.names[target]: target for target in stretch.in_place}
    definitions, last_versions = _in_place(translator.to_definitions(stretch), list(targets))
    homes = {version: targets[last] for version, last in last_versions.items()}
    return Translated(definitions, homes, {version: translator.lengths.shape(name) for version, name in homes.items()})


def _in_place(definitions: Sequence[Definition], updated: Sequence[str]) -> tuple[list[Definition], dict[str, str]]:
    """Also gives, for each version that shares memory with the last, the name of that."""
    found, homes = {each.tensor: each for each in definitions}, dict[str, str]()
    for name in updated:
        original, versions = earlier_contents(name), [name]
        while versions[0] != original and (earlier := _copied(found[versions[0]], name)):
            found[versions[0]] = replace(found[versions[0]], is_alias=True, is_stored=True)
            versions.insert(0, earlier)
        is_read = any(read.tensor == original for each in definitions for read in elements(each.value))
        if versions[0] != original:
            found[versions[0]] = replace(found[versions[0]], outdates=frozenset([original] * is_read), is_stored=True)
            versions.insert(0, original)
        homes |= dict.fromkeys(versions, name)
        for each in definitions:
            if isinstance(each.value, Scatter) and each.written in versions:
                outdated = frozenset(versions[: versions.index(each.written)])
                found[each.tensor] = replace(found[each.tensor], outdates=outdated)
                found |= _kept_apart(list(found.values()), outdated, al.points(found[name].axes))
    return list(found.values()), homes


def _copied(definition: Definition, name: str) -> str | None:
    """The earlier version, if the definition only repeats one."""
    value = definition.value
    if not isinstance(value, Element) or tuple(map(al.add, value.operands)) != tuple(map(al.add, definition.axes)):
        return None
    stem, _, number = value.tensor.rpartition(".")
    return value.tensor if stem == name and number.isdigit() else None


def _kept_apart(definitions: Sequence[Definition], outdated: frozenset[str], points: int) -> dict[str, Definition]:
    """A small temporary of old values is stored. Inlined, it could be read too late, and cost a copy of them all."""
    small = (each for each in definitions if al.points(each.axes) < points)
    readers = (each for each in small if any(read.tensor in outdated for read in elements(each.value)))
    return {each.tensor: replace(each, is_stored=True) for each in readers}


def new_values(tensor: str) -> str:
    return f"{tensor}.new"


def with_plain_updates(definitions: Sequence[Definition]) -> list[Definition]:
    """A whole write takes its reductions from the workspace, so that few families have to read what they write."""

    def parts(definition: Definition) -> Iterator[Definition]:
        if not definition.outdates or isinstance(definition.value, Scatter) or not reductions(definition.value):
            yield definition
            return
        name = new_values(definition.tensor)
        yield Definition(name, definition.axes, definition.value, definition.statements, is_stored=True)
        yield replace(definition, value=al.element(name, definition.value.dtype, definition.axes))

    return [part for each in definitions for part in parts(each)]


def with_old_values_saved(groups: Sequence[Group], shapes: Mapping[str, Sequence[Expr]]) -> list[Group]:
    """The groups that need a kernel, with copies for late readers. `shapes` has each version that can be outdated."""
    waiting, done = [each for each in groups if not each.outputs[0].is_alias], list[Group]()
    while waiting:
        group, *later = waiting
        late = [*group.conflicts, *(read for each in later for read in each.reads if read.tensor in group.outdates)]
        if not late:
            done.append(waiting.pop(0))
            continue
        version, dtype = late[0].tensor, late[0].dtype
        axes = tuple(al.counter(f"dim{dim}@{version}", length) for dim, length in enumerate(shapes[version]))
        saved = Definition(f"{version}.saved", axes, al.element(version, dtype, axes), frozenset(group.statements))
        done.append(Group((saved,)))
        waiting = [Group(tuple(_reading(each, version, saved.tensor) for each in x.outputs)) for x in waiting]
    return done


def _reading(definition: Definition, old: str, new: str) -> Definition:
    def rule(_: Expr, node: Expr) -> Expr:
        return al.element(new, node.dtype, node.operands) if isinstance(node, Element) and node.tensor == old else node

    return replace(definition, value=al.rewrite([definition.value], rule)[0])
