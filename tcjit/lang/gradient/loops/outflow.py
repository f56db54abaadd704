"""The gradients that leave a loop, for the tensors that it reads and does not write.

Where it can, the loop only stacks values, and the sums are taken after it, over all steps at once.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tcjit.lang.gradient import terms
from tcjit.lang.gradient.backward import Backward
from tcjit.lang.gradient.blocks import Item
from tcjit.lang.gradient.derivatives import Flow
from tcjit.lang.gradient.loops.scans import Scan, ScopedSteps, indices, inserted, without, zero
from tcjit.lang.gradient.loops.tapes import Stack, fits, stack_of, stacked
from tcjit.lang.gradient.steps import Axes, Step
from tcjit.lang.gradient.terms import Term
from tcjit.lang.program import Reducer
from tcjit.support.graph import fold

_Slice = tuple[str, tuple[tuple[int, Term], ...]]  # a tensor, and its subscripts in some dimensions


@dataclass(frozen=True)
class Share:
    """What flows at each of the points to the element that `step` reads there."""

    access: Term
    flow: Flow
    step: Step
    points: Axes

    @staticmethod
    def of(tensor: str, fixed: Mapping[int, Term], flow: Flow, axes: Axes) -> "Share":
        """For a whole slice, which may be out of range."""
        access = padded(tensor, inserted(indices(axes), fixed), flow.value)
        return Share(access, flow, Step(tensor, axes, access), axes)

    def within(self, tensor: str, fixed: Mapping[int, Term]) -> "Share":
        """For a tensor that stands for the slice at the fixed subscripts."""
        rest = [each for dim, each in enumerate(self.access.subscripts) if dim not in fixed]
        if self.access.op == "pad":
            return replace(self, access=padded(tensor, rest, self.access))
        return replace(self, access=terms.make("read", self.access.dtype, rest, tensor))

    def give(self, backward: Backward) -> None:
        if self.access.label in backward.dtypes and not self.flow.value.equals(0):
            backward.add(self.access, self.flow, self.step, self.points)


def padded(tensor: str, subscripts: list[Term], like: Term) -> Term:
    return terms.make("pad", like.dtype, [*subscripts, zero(like.dtype)], tensor)


class Outflow:
    """`opening` goes before the reversed loop, and `writes` at the end of its body."""

    def __init__(self, backward: Backward, builder: ScopedSteps, scan: Scan) -> None:
        self.backward, self.builder, self.scan = backward, builder, scan
        self.opening: list[Item] = []
        self.writes: list[Step] = []
        self._slices: dict[_Slice, str] = {}  # tensors that stand for a slice, and collect its gradient in one step
        self._totals: dict[_Slice, str] = {}
        self._deferred: list[Share] = []
        self._summed: list[Share] = []  # over all steps already
        self._values: list[tuple[_Slice, Term, Axes]] = []
        self._stacks: dict[str, Stack] = {}
        self._stacked: list[Share] = []

    def take(self, share: Share) -> None:
        builder, scan, index = self.builder, self.scan, self.scan.header.index
        tensor, subscripts, points = share.access.label, share.access.subscripts, share.points
        fixed = {d: x for d, x in enumerate(subscripts) if x.indices.isdisjoint(points) and not terms.accesses([x])}
        steady = {dim: each for dim, each in fixed.items() if index not in each.indices}
        used = frozenset[str]().union(*(each.indices for each in subscripts))
        is_sliced, sums, local = fixed != steady, not used.issuperset(points), self._locals(share)
        rest = without(builder.axes_of(tensor), fixed)
        if (sums or not is_sliced or not local) and all(fits(builder, builder.axes_of(x), scan) for x in local):
            self._deferred.append(share)
        elif is_sliced and (terms.index(index) in fixed.values() or fits(builder, rest, scan)):
            if (key := (tensor, tuple(fixed.items()))) not in self._slices:
                self._slices[key] = self.stand_in(tensor, rest)
            share.within(self._slices[key], fixed).give(self.backward)
        elif sums and index not in used and self._is_pointwise(share):
            self._sum_apart(share)
        else:
            self.accumulate(share.within(self._total(tensor, steady), steady))

    def stand_in(self, tensor: str, axes: Axes) -> str:
        """A tensor that is never written, and only gets a gradient."""
        name = self.builder.variable(tensor, dtype := self.backward.dtypes[tensor], axes)
        self.backward.dtypes[name] = dtype
        return name

    def accumulate(self, share: Share) -> None:
        """Adds to the variable that the share's access names."""
        name = share.access.label
        scatter = self.backward.scatter(share.access, share.flow, share.points)
        self.writes.append(replace(scatter, name=name, start=self.builder.element(name)).with_domain())

    def _locals(self, share: Share) -> list[str]:
        reads = terms.accesses([share.flow.term, *share.access.subscripts])
        return list(dict.fromkeys(each.label for each in reads if self.builder.owners.get(each.label) is self.scan))

    def _is_pointwise(self, share: Share) -> bool:
        is_plain = not terms.accesses(share.access.subscripts) and not terms.ragged_indices(share.flow.guard)
        return is_plain and not share.step.reducer and share.points == share.step.axes

    def _zeros(self, tensor: str, axes: Axes) -> str:
        name = self.builder.variable(f"d{tensor}_total", self.backward.dtypes[tensor], axes)
        self.opening.append(self.builder.copy(name, None))
        return name

    def _sum_apart(self, share: Share) -> None:
        """Each point keeps a sum of its own, so that the rows of a batch stay independent within the loop."""
        tensor, axes = share.access.label, share.points
        total = self.builder.element(name := self._zeros(tensor, axes))
        self.writes.append(Step(name, axes, share.flow.term, Reducer.SUM, axes, place=total.operands, start=total))
        self._summed.append(Share(padded(tensor, list(share.access.subscripts), total), Flow(total), share.step, axes))

    def _total(self, tensor: str, fixed: Mapping[int, Term]) -> str:
        if (key := (tensor, tuple(fixed.items()))) not in self._totals:
            axes = without(self.builder.axes_of(tensor), fixed)
            self._totals[key] = name = self._zeros(tensor, axes)
            self._summed.append(Share.of(tensor, fixed, Flow(self.builder.element(name)), axes))
        return self._totals[key]

    def finish_step(self) -> None:
        """In the loop, after all gradients have been taken."""
        for key, name in self._slices.items():
            self._values.append((key, self.backward.gradient(name).term, self.builder.axes_of(name)))

    def make_stacks(self) -> None:
        """Outside the loop, to which the stacks and the totals belong."""
        builder, scan, stacks = self.builder, self.scan, list[Stack]()
        builder.owners |= dict.fromkeys((share.flow.value.label for share in self._summed), builder.scan)
        for (tensor, fixed), value, axes in self._values:
            first = next(dim for dim, each in fixed if scan.header.index in each.indices)
            dim = first - sum(other < first for other, _ in fixed)
            stacks.append(stack := stacked(builder, f"d{tensor}_steps", value, axes, scan, dim))
            if builder.is_whole(value, axes):
                self._stacks.setdefault(value.label, stack)
            element = stack.read(terms.make("read", value.dtype, indices(axes), tensor))
            self._stacked.append(Share.of(tensor, dict(fixed), Flow(element), axes))
        for name in (name for share in self._deferred for name in self._locals(share) if name not in self._stacks):
            self._stacks[name] = stack_of(builder, name, scan)
            stacks.append(self._stacks[name])
        self.opening += [each.start for each in stacks]
        self.writes += [each.write for each in stacks]

    def shares(self, tapes: Mapping[str, Stack]) -> Iterator[Share]:
        """What is left to do after the loop, with the loop's index as one more point."""
        scan, header, stacks = self.scan, self.scan.header, {**self._stacks, **tapes}
        index = terms.index(header.index)
        step = terms.apply("add", header.lo, index) if header.is_dependent else index

        def visit(node: Term, operands: list[Term]) -> Term:
            if not node.is_access:
                return node if tuple(operands) == node.operands else terms.same_operation(node.op, node.dtype, operands)
            access = terms.make(node.op, node.dtype, operands, node.label)
            return stacks[node.label].read(access) if node.label in local else access

        def moved_out(term: Term) -> Term:
            return terms.rewrite(fold(term, visit), {index: step, scan.position: index}.get)

        yield from self._summed
        for share in (*self._stacked, *self._deferred):
            local, guard = self._locals(share), share.flow.guard
            is_taken = terms.apply("lt", step, header.hi) if header.is_dependent else None
            if is_taken and terms.ragged_indices(guard):  # past the last step, a range could leave its tensor
                count = terms.apply("sub", header.hi, header.lo)
                is_taken = terms.make("between", is_taken.dtype, [index, terms.size(0), count])
            guard = terms.both(is_taken, guard and moved_out(guard))
            access = share.access
            access = padded(access.label, list(access.subscripts), access) if access.op == "pad" else access
            flow = Flow(moved_out(share.flow.value), guard)
            yield Share(moved_out(access), flow, share.step, {header.index: scan.axis, **share.points})
