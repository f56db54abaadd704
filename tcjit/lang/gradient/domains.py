"""Turning a step's domain back into ragged ranges, so that a gradient's work follows them as well."""

from tcjit.lang.gradient import terms
from tcjit.lang.gradient.steps import Step
from tcjit.lang.gradient.terms import Term
from tcjit.lang.program import Reducer


def as_ranges(step: Step) -> tuple[dict[str, tuple[Term, Term]], Term | None]:
    """Bounds for some indices, and the test that is left. None is left of a domain that a program wrote."""
    ranges: dict[str, tuple[Term, Term]] = {}
    rest: list[Term] = []
    for test in terms.conjuncts(step.domain):
        if test.op == "between" and _can_bound(test, step, ranges, rest):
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
