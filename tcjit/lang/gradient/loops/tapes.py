"""Keeping the forward values that a reversed loop needs: for every step, or at the ends of chunks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tcjit.lang.gradient import terms
from tcjit.lang.gradient.blocks import Fresh, Header, Item, Repeat, pruned, steps_in
from tcjit.lang.gradient.loops.scans import Scan, ScopedSteps, indices, inserted, lowered, moved
from tcjit.lang.gradient.steps import Axes, Step, unused_name
from tcjit.lang.gradient.terms import Term
from tcjit.lang.program import Reducer, written_name
from tcjit.lang.sizes import Range, Size

CHUNK = 32  # steps
_SHORT = 4  # a dimension up to this long counts as a constant factor


@dataclass(frozen=True)
class Stack:
    """A variable that has one value for each step, at `position` along `dim`."""

    start: Item
    write: Step
    dim: int
    position: Term

    def read(self, access: Term) -> Term:
        """In place of an access to the value."""
        return moved(access, self.write.name, inserted(access.subscripts, {self.dim: self.position}), self.write.dtype)

    def restore(self, tensor: str, axes: Axes) -> Step:
        return Step(tensor, axes, self.read(terms.make("read", self.write.dtype, indices(axes), tensor)))


def stacked(builder: ScopedSteps, wanted: str, value: Term, axes: Axes, scan: Scan, dim: int = 0) -> Stack:
    """A stack of the value over these axes, which belongs outside the scan."""
    box = list(axes.items())
    box.insert(dim, (unused_name(written_name(scan.header.index), axes), scan.axis))
    name = builder.variable(wanted, value.dtype, dict(box))
    fill, write = builder.copy(name, None), builder.slice_write(name, dim, scan.position, value, axes)
    return Stack(fill if scan.header.is_dependent else Fresh(fill), write, dim, scan.position)


def stack_of(builder: ScopedSteps, tensor: str, scan: Scan, role: str = "steps") -> Stack:
    return stacked(builder, f"{tensor}_{role}", builder.element(tensor), builder.axes_of(tensor), scan)


def fits(builder: ScopedSteps, axes: Axes, scan: Scan) -> bool:
    """Whether a stack has no more dimensions than an input or a result that grows with the number of steps."""

    def rank(box: Iterable[Range]) -> int:
        return sum(found.length.constant is None or found.length.constant > _SHORT for found in box)

    names = scan.axis.length.names
    growing = [box for box in builder.data if not names or any(names & found.length.names for found in box)]
    return rank([*axes.values(), scan.axis]) <= max([1, *map(rank, growing)])


def reverse(builder: ScopedSteps, scan: Scan, backward: Sequence[Item]) -> tuple[list[Item], dict[str, Stack]]:
    """The loop that runs `backward` after each step's own statements, and the tapes that hold values of all steps."""
    outputs = {step.name for step in steps_in(backward) if step.name in builder.variables}
    stored = _histories(scan)
    _, live = pruned([*_replayed(scan, stored), *backward], outputs)
    is_short = scan.axis.length.constant is not None and scan.axis.length.constant <= CHUNK
    if not is_short and not all(fits(builder, builder.axes_of(x.name), scan) for x in scan.states if x.name in live):
        return _in_chunks(builder, scan, [*_replayed(scan, stored), *backward]), stored
    states = {state.name: stack_of(builder, state.name, scan) for state in scan.states}
    costly = (step.name for step in _sums(scan) if step.name not in stored and fits(builder, step.axes, scan))
    sums = {name: stack_of(builder, name, scan) for name in costly}
    first, last = ([each.write for each in group.values()] for group in (states, sums))
    starts = [each.start for each in (states | sums).values()]
    scan.taped = [*starts, scan.run(scan.header, first, [*last, *scan.records])]
    body = [*_restored(builder, states), *_replayed(scan, stored | sums), *backward]
    return [Repeat(scan.header.flipped, body)], stored | states | sums


def _histories(scan: Scan) -> dict[str, Stack]:
    """Those that the loop reads are stored anyway, and so are tapes of their slices."""
    pairs = zip(scan.histories, scan.records, strict=True)
    return {x.slice: Stack(write, write, x.dim, x.place) for x, write in pairs if x.lags or x.is_searched}


def _restored(builder: ScopedSteps, tapes: Mapping[str, Stack]) -> list[Step]:
    return [tape.restore(name, builder.axes_of(name)) for name, tape in tapes.items()]


def _replayed(scan: Scan, tapes: Mapping[str, Stack]) -> list[Item]:
    """The scan's body, which looks up what the tapes hold."""
    body = (tapes[x.name].restore(x.name, x.axes) if isinstance(x, Step) and x.name in tapes else x for x in scan.body)
    return lowered(list(body))


def _sums(scan: Scan) -> list[Step]:
    """The steps that cost more to compute again than to load: sums, and those that add to one."""
    found: dict[str, Step] = {}
    for step in (each for each in scan.body if isinstance(each, Step) and not each.start):
        addends = step.value.operands if step.value.op == "add" and not step.reducer else ()
        if (step.reducer is Reducer.SUM and step.reduced) or any(x.op == "read" and x.label in found for x in addends):
            found[step.name] = step
    return list(found.values())


def _in_chunks(builder: ScopedSteps, scan: Scan, body: Sequence[Item]) -> list[Item]:
    """The forward loop keeps the states that each chunk starts from. The reversed one first runs that chunk again."""
    header, count, length = scan.header, (scan.axis.length + CHUNK - 1) // CHUNK, terms.size(CHUNK)
    chunk = terms.index(f"c.{header.index}")
    lo = terms.apply("add", header.lo, terms.apply("mul", length, chunk))
    outer = Header(chunk.label, terms.size(0), terms.size(count), header.is_reversed)
    inner = replace(header, lo=lo, hi=terms.apply("min", terms.apply("add", lo, length), header.hi))
    chunks = Scan(outer, Range(Size.of(0), count), chunk)
    steps = Scan(inner, Range(Size.of(0), Size.of(CHUNK)), terms.apply("sub", terms.index(header.index), lo))
    saved = {state.name: stack_of(builder, state.name, chunks, "saved") for state in scan.states}
    tapes = {state.name: stack_of(builder, state.name, steps, "chunk") for state in scan.states}
    forward: list[Item] = [*(each.write for each in saved.values()), scan.run(inner, last=scan.records)]
    scan.taped = [*(each.start for each in saved.values()), Repeat(outer, forward)]
    again = scan.run(inner, [each.write for each in tapes.values()])
    backward = Repeat(inner.flipped, [*_restored(builder, tapes), *body])
    return [*(x.start for x in tapes.values()), Repeat(outer.flipped, [*_restored(builder, saved), again, backward])]
