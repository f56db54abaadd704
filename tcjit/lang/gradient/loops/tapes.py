"""Keeping the forward values that a reversed loop needs: for every step, or at the ends of chunks."""

from collections.abc import Iterable, Sequence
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
    fill, is_covered = builder.copy(name, None), not (scan.header.lo.indices | scan.header.hi.indices)
    write = builder.slice_write(name, dim, scan.position, value, axes)
    return Stack(Fresh(fill) if is_covered else fill, write, dim, scan.position)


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
    body = _from_histories(builder, scan)
    _, live = pruned([*body, *backward], outputs)
    is_short = scan.axis.length.constant is not None and scan.axis.length.constant <= CHUNK
    if not is_short and not all(fits(builder, builder.axes_of(x.name), scan) for x in scan.states if x.name in live):
        return _in_chunks(builder, scan, [*body, *backward]), {}
    states = {state.name: stack_of(builder, state.name, scan) for state in scan.states}
    sums = {step.name: stack_of(builder, step.name, scan) for step in _sums(scan) if fits(builder, step.axes, scan)}
    tapes = states | sums
    first, last = ([each.write for each in group.values()] for group in (states, sums))
    scan.taped = [*(each.start for each in tapes.values()), scan.run(scan.header, first, [*last, *scan.records])]
    body = [sums[x.name].restore(x.name, x.axes) if isinstance(x, Step) and x.name in sums else x for x in body]
    return [Repeat(scan.header.flipped, [*_restored(builder, states), *body, *backward])], tapes


def _restored(builder: ScopedSteps, tapes: dict[str, Stack]) -> list[Step]:
    return [tape.restore(name, builder.axes_of(name)) for name, tape in tapes.items()]


def _from_histories(builder: ScopedSteps, scan: Scan) -> list[Item]:
    """The scan's body, which looks up the slices of the histories that are stored anyway."""
    stored = {each.slice: each for each in scan.histories if each.lags or each.is_searched}
    body: list[Item | Scan] = []
    for item in scan.body:
        if isinstance(item, Step) and (history := stored.get(item.name)):
            value = builder.at(history.name, inserted(indices(item.axes), {history.dim: history.place}))
            item = Step(item.name, item.axes, value)
        body.append(item)
    return lowered(body)


def _sums(scan: Scan) -> list[Step]:
    """The steps that cost more to compute again than to load: sums, and those that add to one."""
    found: dict[str, Step] = {}
    stored = {each.slice for each in scan.histories if each.lags or each.is_searched}
    for step in (each for each in scan.body if isinstance(each, Step) and not each.start):
        addends = step.value.operands if step.value.op == "add" and not step.reducer else ()
        if (step.reducer is Reducer.SUM and step.reduced) or any(x.op == "read" and x.label in found for x in addends):
            found[step.name] = step
    return [step for name, step in found.items() if name not in stored]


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
