"""Turning a step's domain back into ragged ranges, so that a gradient's work follows them as well."""

from tcjit.lang.gradient import terms
from tcjit.lang.gradient.steps import Step, StepList
from tcjit.lang.gradient.terms import Term
from tcjit.lang.program import Reducer
from tcjit.support.graph import walk


def as_ranges(step: Step, builder: StepList) -> tuple[dict[str, tuple[Term, Term]], Term | None]:
    """Bounds for some indices, and the test that is left. As a rule, none is left of a domain that a program wrote."""
    ranges: dict[str, tuple[Term, Term]] = {}
    rest: list[Term] = []
    for test in terms.conjuncts(step.domain):
        is_range = test.op == "between" and _can_bound(test, step, ranges, rest)
        if is_range and not _is_transposed_product(step, test, builder):
            at, lo, hi = test.operands
            if at.label in step.axes and not step.start:  # the tensor need not cover the range, if `pad` read it
                extent = step.axes[at.label]
                lo, hi = terms.apply("max", lo, terms.size(extent.lo)), terms.apply("min", hi, terms.size(extent.hi))
            ranges[at.label] = lo, hi
        else:
            rest.append(test)
    return ranges, terms.both(*rest)


def _can_bound(test: Term, step: Step, ranges: dict[str, tuple[Term, Term]], earlier: list[Term]) -> bool:
    at, lo, hi = test.operands
    used = lo.indices | hi.indices
    if at.op != "index" or at.label in ranges or at.label in used:
        return False
    if step.reducer is Reducer.ANY or step.gives_position:
        return True
    is_needed_earlier = any(at.label in end.indices for bounds in ranges.values() for end in bounds)
    may_be_guarded = bool(terms.accesses([lo, hi])) and any(not used.isdisjoint(each.indices) for each in earlier)
    return not is_needed_earlier and not may_be_guarded


def _is_transposed_product(step: Step, test: Term, builder: StepList) -> bool:
    """Whether it sums down the columns of a dense matrix whose rows are ragged. A range would scatter each term."""
    at, lo, hi = test.operands
    rows, reads = (lo.indices | hi.indices) - step.axes.keys(), terms.accesses([step.value])
    bare = ((each.label, {x.label for x in each.subscripts if x.op == "index"}) for each in reads)
    matrices = (name for name, own in bare if at.label in own and rows & own and step.axes.keys() - own)
    is_sum = step.reducer is Reducer.SUM and not step.place and at.label in step.axes
    return is_sum and any(_is_dense(name, builder) for name in matrices)


def _is_dense(matrix: str, builder: StepList) -> bool:
    """Whether it comes from an input of its shape, or from a sum at every point, so that its hull is affordable."""

    def sources(name: str) -> list[str]:
        found = builder.steps[name].sources if name in builder.steps else ()
        return [each for each in found if [*builder.axes_of(each).values()] == [*builder.axes_of(name).values()]]

    steps = (builder.steps.get(name) for name in walk([matrix], sources))
    return any(not each or (each.reduced and not each.domain) for each in steps)
