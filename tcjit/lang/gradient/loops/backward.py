"""Reverse-mode differentiation of scans."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

from tcjit.lang.gradient import terms
from tcjit.lang.gradient.backward import Backward
from tcjit.lang.gradient.blocks import Item
from tcjit.lang.gradient.derivatives import Flow
from tcjit.lang.gradient.loops.outflow import Outflow, Share
from tcjit.lang.gradient.loops.scans import History, Scan, ScopedSteps, State, indices, inserted, lowered, without
from tcjit.lang.gradient.loops.tapes import reverse
from tcjit.lang.gradient.steps import Axes, Step
from tcjit.lang.gradient.terms import Term
from tcjit.support.graph import walk


@dataclass
class _Adjoint:
    """A history's gradient in the reversed loop."""

    history: History
    whole: Term  # from after the loop. If the history is searched, it is a variable that the loop adds to.
    axes: Axes  # of a slice
    pending: list[str] = field(default_factory=list)  # what later steps gave this step's slice, the one before, ...
    lagged: list[str] = field(default_factory=list)  # stand-ins for the slices that are 1, 2, ... steps behind


class LoopBackward(Backward):
    """Each state has a variable that carries its gradient through the reversed loop."""

    builder: ScopedSteps

    def _run(self, results: Sequence[str]) -> None:
        builder, links = self.builder, self.builder.links
        self._open: list[tuple[Outflow, dict[str, _Adjoint]]] = []  # of the reversed loops, the outermost first
        needed = set(walk(results, lambda x: builder.steps[x].sources if x in builder.steps else links.get(x, ())))
        steps = [step for name, step in builder.steps.items() if name in needed]
        variables = [name for name in links if name in needed and builder.dtype_of(name).is_float]
        kept, count = {*results, *(source for name in links if name in needed for source in links[name])}, -1
        while count < len(self.dtypes):
            count = len(self.dtypes)
            self._activate(steps, kept)
            varying = (name for name in variables if not self.dtypes.keys().isdisjoint(links[name]))
            self.dtypes |= {name: builder.dtype_of(name).computed_as for name in varying}
        self._sweep(list(builder.block))

    def _sweep(self, items: Sequence[Item | Scan]) -> None:
        for item in reversed(items):
            if isinstance(item, Scan):
                self._reverse(item)
            elif isinstance(item, Step):
                self._pass_back(item)

    def add(self, access: Term, flow: Flow, step: Step, points: Axes, summed_first: Collection[str] = ()) -> None:
        tensor = access.label
        if self.builder.owners.get(tensor) is self.builder.scan:
            super().add(access, flow, step, points, summed_first)
            return
        outflow, adjoints = self._open[-1]
        share = Share(access, Flow(terms.cast(flow.value, self.dtypes[tensor]), flow.guard), step, points)
        if not (adjoint := adjoints.get(tensor)):
            outflow.take(share)
        elif lag := adjoint.history.lags.get(at := access.subscripts[adjoint.history.dim]):
            share.within(adjoint.lagged[lag - 1], {adjoint.history.dim: at}).give(self)
        else:
            outflow.accumulate(share.within(adjoint.whole.label, {}))

    def _reverse(self, scan: Scan) -> None:
        builder, outflow, block = self.builder, Outflow(self, self.builder, scan), list[Item | Scan]()
        finals = {state: self._final(state) for state in scan.states if state.name in self.dtypes}
        adjoints = {each.name: self._adjoint(each) for each in scan.histories if each.name in self.dtypes}
        if not finals and not adjoints:
            return
        self._open.append((outflow, adjoints))
        with builder.inside(scan, block):
            carriers = {state: self._carrier(state.name, final, outflow) for state, final in finals.items()}
            for state, carrier in carriers.items():
                self._whole(state.next, carrier).give(self)
            for adjoint in adjoints.values():
                self._start_slice(adjoint, outflow)
            self._sweep(scan.body)
            outflow.finish_step()
            updates = [self._update(carrier, self.gradient(state.name).term) for state, carrier in carriers.items()]
            updates += [step for adjoint in adjoints.values() for step in self._shifts(adjoint)]
        self._open.pop()
        pending = [name for adjoint in adjoints.values() for name in adjoint.pending]
        outflow.make_stacks()
        loop, tapes = reverse(builder, scan, [*lowered(block), *outflow.writes, *updates])
        builder.block += [*outflow.opening, *loop]
        shares = [*outflow.shares(tapes), *(x for each in adjoints.values() for x in self._left_over(each, scan))]
        builder.owners |= dict.fromkeys([*carriers.values(), *pending], builder.scan)
        for state, carrier in carriers.items():
            shares += [self._whole(state.first, carrier)] if state.first else []
        for share in shares:
            share.give(self)

    def _whole(self, tensor: str, gradient: str) -> Share:
        return Share.of(tensor, {}, Flow(self.builder.element(gradient)), self.builder.axes_of(gradient))

    def _final(self, state: State) -> Term:
        if state.last not in self.dtypes:
            return terms.number(0, self.dtypes[state.name])
        return self.gradient(state.last).term

    def _carrier(self, like: str, first: Term, outflow: Outflow) -> str:
        name = self.builder.variable(f"d{like}", first.dtype, axes := self.builder.axes_of(like))
        outflow.opening.append(Step(name, axes, first))
        return name

    def _update(self, variable: str, value: Term) -> Step:
        """The value gets a step of its own, since it may read variables that change before this one does."""
        step = Step(variable, self.builder.axes_of(variable), value)
        is_settled = self.builder.is_whole_step(value, step.axes)
        return step if is_settled else self.builder.copy(variable, self.builder.add(step).label)

    def _adjoint(self, history: History) -> _Adjoint:
        builder, axes, whole = self.builder, self.builder.axes_of(history.name), self.gradient(history.name).term
        if history.is_searched:
            builder.block.append(first := Step(builder.variable(f"d{history.name}", whole.dtype, axes), axes, whole))
            whole = first.element
        return _Adjoint(history, whole, without(axes, {history.dim: history.place}))

    def _start_slice(self, adjoint: _Adjoint, outflow: Outflow) -> None:
        """Gives the step's slice its gradient, which is complete since only later steps read it."""
        builder, history, axes = self.builder, adjoint.history, adjoint.axes
        for _ in range(max(history.lags.values(), default=0)):
            adjoint.pending.append(builder.variable(f"d{history.name}_next", adjoint.whole.dtype, axes))
            outflow.opening.append(builder.copy(adjoint.pending[-1], None))
            adjoint.lagged.append(outflow.stand_in(history.name, axes))
        place = inserted(indices(axes), {history.dim: history.place})
        later = terms.substitute(adjoint.whole, dict(zip(builder.axes_of(history.name), place, strict=True)))
        value = _sum([later, *map(builder.element, adjoint.pending[:1])])
        if history.is_searched or value.op not in ("read", "number"):
            value = builder.add(Step(f"d{history.name}", axes, value))
        Share.of(history.slice, {}, Flow(value), axes).give(self)

    def _shifts(self, adjoint: _Adjoint) -> Iterator[Step]:
        for lag, (variable, stand_in) in enumerate(zip(adjoint.pending, adjoint.lagged, strict=True), start=1):
            behind = map(self.builder.element, adjoint.pending[lag : lag + 1])
            yield self._update(variable, _sum([self.gradient(stand_in).term, *behind]))

    def _left_over(self, adjoint: _Adjoint, scan: Scan) -> Iterator[Share]:
        """The slices that the loop does not write pass their gradients to the tensor from before."""
        builder, history, header = self.builder, adjoint.history, scan.header
        if not history.before or history.is_covered:
            return

        def place(end: Term, by: int) -> Term:
            return terms.substitute(history.place, {header.index: terms.apply("add", end, terms.size(by))})

        axes = builder.axes_of(history.name)
        at, (least, greatest) = (
            indices(axes)[history.dim],
            [place(header.lo, 0), place(header.hi, -1)][:: history.stride],
        )
        is_kept = terms.either(terms.apply("lt", at, least), terms.apply("gt", at, greatest))
        yield Share.of(history.before, {}, Flow(adjoint.whole, is_kept), axes)
        for lag, variable in enumerate(adjoint.pending, start=1):
            behind = place(header.hi, lag - 1) if header.is_reversed else place(header.lo, -lag)
            yield Share.of(history.before, {history.dim: behind}, Flow(builder.element(variable)), adjoint.axes)


def _sum(values: Sequence[Term]) -> Term:
    return reduce(lambda a, b: terms.apply("add", a, b), [x for x in values if not x.equals(0)] or values[:1])
