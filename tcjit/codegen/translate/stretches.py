"""A program as stretches of statements with no loop among them, and the loops that repeat some.

Each stretch is planned by itself. What passes between them lies in a tensor's *home*, which has the tensor's name.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from tcjit.codegen.translate.definitions import earlier_contents
from tcjit.lang.loops import Item, Nest, flattened, live_before, nested
from tcjit.lang.program import Loop, Program, Statement


@dataclass(frozen=True, eq=False)
class Stretch:
    statements: Sequence[Statement]
    contents: Mapping[str, str]  # the name of what a target holds at the start, if that counts
    names: Mapping[str, str]  # of each target's last version
    kept: frozenset[str]  # the tensors that are needed afterwards
    in_place: Sequence[str]  # those targets among them that are put in their homes by `fusion/updates.py`


@dataclass(frozen=True, eq=False)
class Repeated:
    loop: Loop
    body: Sequence["Stretch | Repeated"]


@dataclass(frozen=True)
class Part:
    """One stretch, or a loop with the stretch that starts its states, and the tensors whose contents count."""

    items: Sequence[Stretch | Repeated]
    before: frozenset[str]
    after: frozenset[str]

    @property
    def stretches(self) -> list[Stretch]:
        return list(_stretches(self.items))


def _stretches(items: Sequence[Stretch | Repeated]) -> Iterator[Stretch]:
    for item in items:
        yield from _stretches(item.body) if isinstance(item, Repeated) else [item]


def parts_of(program: Program, continued: Collection[str], starters: Collection[Statement]) -> list[Part]:
    """The `starters` stand just before a loop, and belong to its part."""
    cutter, items, parts = _Cutter(program, continued, starters), nested(program.statements), list[Part]()
    live = frozenset(program.results)
    for run in reversed(_runs(items, starters)):
        before, made = frozenset(live_before(run, live, program.tensors)), cutter.cut(run, live)
        earlier = program.statements[: program.statements.index(next(flattened(run)))]
        written = before & {*program.inputs, *(each.target for each in earlier)}
        if isinstance(run[0], Statement) and run[0] in starters:
            parts[0] = Part([*made, *parts[0].items], written, parts[0].after)
        else:
            parts.insert(0, Part(made, written, live))
        live = before
    return parts


def _runs(items: Sequence[Item], starters: Collection[Statement]) -> list[list[Item]]:
    return [list(run) for _, run in groupby(items, lambda x: x.loop if isinstance(x, Nest) else x in starters)]


class _Cutter:
    def __init__(self, program: Program, continued: Collection[str], starters: Collection[Statement]) -> None:
        self.program, self.continued = program, continued
        runs = [list(run) for _, run in groupby(program.statements, lambda each: (each.loops, each in starters))]
        self.numbers = {run[0]: number for number, run in enumerate(runs)}
        self.writers = Counter(name for run in runs for name in {each.target for each in run})
        self.first_writes = {each.target: each for each in reversed(program.statements)}

    def cut(self, items: Sequence[Item], after: frozenset[str]) -> list[Stretch | Repeated]:
        made, tensors = list[Stretch | Repeated](), self.program.tensors
        for run in reversed(_runs(items, ())):
            before = frozenset(live_before(run, after, tensors))
            if isinstance(nest := run[0], Nest):
                made.insert(0, Repeated(nest.loop, self.cut(nest.body, after | live_before(nest.body, after, tensors))))
            else:
                made.insert(0, self._stretch(list(flattened(run)), before, after))
            after = before
        return made

    def _stretch(self, statements: Sequence[Statement], before: frozenset[str], after: frozenset[str]) -> Stretch:
        contents, names, in_place = {}, {}, []
        for target in dict.fromkeys(each.target for each in statements):
            names[target] = name = f"{target}.at{self.numbers[statements[0]]}" if self.writers[target] > 1 else target
            is_first = self.first_writes[target] in statements and not statements[0].loops
            has_contents = target in self.program.inputs or (target in before and not is_first)
            if target in after and (has_contents or name != target):
                in_place.append(target)
            if has_contents:
                contents[target] = earlier_contents(name) if target in after else target
            elif is_first and target in self.continued:
                contents[target] = earlier_contents(target)
        return Stretch(statements, contents, names, after, in_place)
