"""Reverse-mode differentiation of a program's steps."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tcjit.lang.dtypes import DType
from tcjit.lang.gradient import terms
from tcjit.lang.gradient.derivatives import Flow, in_range, joined, pull_back, varying
from tcjit.lang.gradient.forward import Forward
from tcjit.lang.gradient.invariance import only_shifts
from tcjit.lang.gradient.inversion import Inverter, primed, safe_place
from tcjit.lang.gradient.reducers import shares
from tcjit.lang.gradient.steps import Axes, Step
from tcjit.lang.gradient.terms import Factored, Term
from tcjit.lang.program import Reducer


class Backward:
    """Passes the `seeds`, which are the results' gradients over their primed axes, back to the inputs in `wrt`."""

    def __init__(self, forward: Forward, seeds: Sequence[tuple[str, Term]], wrt: Mapping[str, DType]) -> None:
        self.forward, self.builder = forward, forward.builder
        self.flows: dict[str, list[Flow]] = defaultdict(list)  # over each tensor's primed axes
        self.scatters: dict[str, list[Step]] = defaultdict(list)
        self.dtypes = {name: dtype.computed_as for name, dtype in wrt.items()}  # of the tensors that get a gradient
        for name, seed in seeds:
            self.flows[name].append(Flow(seed))
        self._run([name for name, _ in seeds])

    def _run(self, results: Sequence[str]) -> None:
        steps = self.builder.needed_for(results)
        self._activate(steps, results)
        for step in reversed(steps):
            self._pass_back(step)

    def _activate(self, steps: Sequence[Step], results: Collection[str]) -> None:
        for step in steps:
            is_extreme = step.reducer in (Reducer.MIN, Reducer.MAX)
            varies = step.dtype.is_float and not varying(step.roots, self.dtypes).isdisjoint(step.roots)
            if varies and not (is_extreme and only_shifts(step, steps, results)):
                self.dtypes[step.name] = step.dtype.computed_as

    def gradient(self, tensor: str) -> Flow:
        """A tensor's whole gradient, over its own axes."""
        axes = self.builder.axes_of(tensor)
        flow = joined(self.flows[tensor] or [Flow(terms.number(0, self.dtypes[tensor]))])
        plain = dict(zip(primed(axes), axes, strict=True))
        flow = Flow(terms.rename(flow.value, plain), flow.guard and terms.rename(flow.guard, plain))
        for scatter in self.scatters[tensor]:
            flow = Flow(self.builder.add(replace(scatter, start=flow.term)))
        return flow

    def _pass_back(self, step: Step) -> None:
        if step.name not in self.dtypes or not (self.flows[step.name] or self.scatters[step.name]):
            return
        flow = self.gradient(step.name)
        if narrow := self._matrix_type(step):  # tensor cores need both factors in 16 bits
            flow = Flow(self._named(step, flow.term, narrow))
        elif not (_is_lookup(flow.value) and (flow.guard is None or _is_lookup(flow.guard))):
            # The guard is passed on where it is cheap, so that an infinite slope further back cannot spoil the 0.
            flow = Flow(self._named(step, flow.term), None if step.reducer else flow.guard)
        of_value, of_start = shares(step, flow, self.builder)
        of_value = Flow(of_value.value, terms.both(step.domain, of_value.guard))
        stored = None if step.reducer or step.dtype.is_narrow else step.element
        reads = list(pull_back(step.value, of_value, self.dtypes, self.builder, stored))
        summed_first = _common_sum([access for access, _ in reads], step.points)
        for access, own in reversed(reads):
            sharers = [self.builder.steps.get(each.label) for each, flow in reads if flow == own]
            if sharers[1:] and not step.reducer and not _is_lookup(own.value):  # as a product and its bias do
                narrow = next(filter(None, map(self._matrix_type, filter(None, sharers))), None)
                own = Flow(self._named(step, own.term, narrow), None if narrow else own.guard)
            self.add(access, own, step, step.points, summed_first)
        if step.start and of_start:
            for access, own in pull_back(step.start, of_start, self.dtypes, self.builder):
                self.add(access, own, step, step.axes)

    def _matrix_type(self, step: Step) -> DType | None:
        """The type of the factors, if the step multiplies two 16-bit matrices."""
        is_grouped = step.domain and step.start and step.start.equals(0) and all(x.op == "index" for x in step.place)
        if step.reducer is not Reducer.SUM or (step.start and not is_grouped) or step.dtype is not DType.FLOAT32:
            return None
        free = {each.label for each in step.place} if step.start else set(step.axes)
        product, _ = Factored.of(step.value).split([name for name in step.reduced if name not in free])
        if len(product.factors) != 2 or product.divisors:
            return None
        rows, columns = (factor.indices & free for factor in product.factors)
        left, right = map(self._source_type, product.factors)
        return left if left is right and left.is_half and rows - columns and columns - rows else None

    def _source_type(self, factor: Term) -> DType:
        while factor.op == "select" and factor.operands[2].equals(0):
            factor = factor.operands[1]
        if factor.op == "pad":
            return self.builder.dtype_of(factor.label)
        return factor.operands[0].dtype if factor.op == "cast" else factor.dtype

    def _named(self, step: Step, value: Term, stored_as: DType | None = None) -> Term:
        stored = terms.cast(value, stored_as or value.dtype)
        read = stored if stored.op == "read" else self.builder.add(Step(f"d{step.name}", step.axes, stored))
        return terms.cast(read, value.dtype)

    def add(self, access: Term, flow: Flow, step: Step, points: Axes, summed_first: Collection[str] = ()) -> None:
        """Gives the tensor that `access` reads at each of the points what flows into it there."""
        tensor, builder = access.label, self.builder
        flow = Flow(terms.cast(flow.value, self.dtypes[tensor]), flow.guard)
        inverter = Inverter(builder, self.forward.is_nonzero, flow, points, step.axes, bool(self._matrix_type(step)))
        if gather := inverter.invert(access):
            flow, summed = gather.flow, gather.summed
            if summed:
                first = [name for name in summed if name in summed_first and not terms.ragged_indices(flow.guard)]
                order = gather.points if first else {**primed(builder.axes_of(tensor)), **gather.points}
                stages = first, [name for name in summed if name not in first]
                total = builder.total(f"d{tensor}_sum", flow.term, order, *stages)
                flow = Flow(total, flow.guard if flow.guard and flow.guard.indices.isdisjoint(summed) else None)
            self.flows[tensor] += [] if flow.value.equals(0) else [flow]
        else:
            self.scatters[tensor].append(self.scatter(access, flow, points))

    def scatter(self, access: Term, flow: Flow, points: Axes) -> Step:
        """The step that adds the flow to the elements that `access` reads. It still lacks its start."""
        tensor, builder = access.label, self.builder
        flow = flow.where(in_range(access, builder)) if access.op == "pad" else flow
        place = safe_place(access, flow.guard, points, builder)
        placing = {name: found for name, found in points.items() if any(name in each.indices for each in place)}
        if terms.ragged_indices(flow.guard):  # a sum of its own would be stored for the whole hull
            placing |= {name: found for name, found in points.items() if name in flow.term.indices}
        total = builder.total(f"d{tensor}_sum", flow.term, points, [name for name in points if name not in placing])
        return Step(f"d{tensor}", builder.axes_of(tensor), total, Reducer.SUM, placing, place=place)


def _is_lookup(value: Term) -> bool:
    value = terms.uncast(value.operands[0] if value.op == "neg" else value)
    return value.op in ("read", "number")


def _common_sum(reads: Sequence[Term], points: Axes) -> list[str]:
    """The indices that all broadcast reads sum over. One pass over those serves a norm's statistics and its gains."""
    missing = {frozenset(points.keys() - read.indices) for read in reads} - {frozenset()}
    return [name for name in points if all(name in each for each in missing)] if len(missing) > 1 else []
