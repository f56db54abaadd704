"""Steps in loops, where a tensor may be written again, and which of them a result needs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from tcjit.lang.gradient.steps import Step
from tcjit.lang.gradient.terms import Term


@dataclass(frozen=True)
class Header:
    """The values that a loop's index takes."""

    index: str
    lo: Term
    hi: Term
    is_reversed: bool

    @property
    def is_dependent(self) -> bool:
        return bool(self.lo.indices | self.hi.indices)

    @property
    def flipped(self) -> "Header":
        return replace(self, is_reversed=not self.is_reversed)


@dataclass(frozen=True, eq=False)
class Repeat:
    header: Header
    body: Sequence["Item"]


@dataclass(frozen=True, eq=False)
class Fresh:
    """A tensor whose every slice the next loop writes. The `fill` is needed only to declare it for earlier reads."""

    fill: Step


Item = Step | Repeat | Fresh


def steps_in(items: Sequence[Item]) -> Iterator[Step]:
    for item in items:
        if isinstance(item, Repeat):
            yield from steps_in(item.body)
        elif isinstance(item, Step):
            yield item


def pruned(items: Sequence[Item], wanted: Collection[str]) -> tuple[list[Item], set[str]]:
    """The items that the wanted tensors depend on, and the tensors that those need from before."""
    kept: list[Item] = []
    live = set(wanted)
    for item in reversed(items):
        if isinstance(item, Repeat):
            body, before = pruned(item.body, live)
            while not before <= live:
                live |= before
                body, before = pruned(item.body, live)
            kept += [replace(item, body=body)] if body else []
        elif (step := item.fill if isinstance(item, Fresh) else item).name in live:
            live = live - {step.name} | set(step.sources)
            kept.append(item)
    return kept[::-1], live
