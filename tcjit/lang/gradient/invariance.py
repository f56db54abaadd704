"""Proving that a maximum only keeps exponentials in range, as in softmax, so that no gradient flows through it."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tcjit.lang.gradient import terms
from tcjit.lang.gradient.steps import Step
from tcjit.lang.gradient.terms import Term
from tcjit.lang.program import Reducer
from tcjit.support.graph import fold

_Scale = tuple[tuple[str, Term], ...]  # multiplications and divisions by values that have no indices


@dataclass(frozen=True)
class _Response:
    """What happens to a value when t is added to the maximum at `at`.

    It grows by `rate * t` or, if it `scales`, is multiplied by the exponential of that. `rate` counts its summands.
    """

    rate: frozenset[tuple[_Scale, int]] = frozenset()
    at: tuple[Term, ...] = ()
    scales: bool = False

    def negated(self) -> "_Response":
        return replace(self, rate=frozenset((scale, -count) for scale, count in self.rate))


_STILL = _Response()


def only_shifts(extreme: Step, steps: Sequence[Step], results: Collection[str]) -> bool:
    """Whether the results would be the same for any values of this step's tensor."""
    known: dict[str, tuple[Step, _Response | None]] = {
        extreme.name: (extreme, _Response(frozenset([((), 1)]), extreme.element.operands))
    }
    for step in steps[steps.index(extreme) + 1 :]:
        found = [fold(root, lambda node, operands: _respond(node, operands, known)) for root in step.roots]
        if any(each != _STILL for each in found):
            response = None if step.start else found[0]
            if response and step.reducer:
                is_common = not any(each.indices & step.reduced.keys() for each in response.at)
                response = response if step.reducer is Reducer.SUM and response.scales and is_common else None
            known[step.name] = step, response
    return known.keys().isdisjoint(results)


def _respond(
    node: Term, operands: Sequence[_Response | None], known: Mapping[str, tuple[Step, _Response | None]]
) -> _Response | None:
    """None stands for any other dependence."""
    found = [each for each in operands if each]
    moving = [each for each in found if each != _STILL]
    if len(found) < len(operands):
        return None
    if node.is_access and node.label in known:
        step, response = known[node.label]
        if moving or node.op == "pad" or not response:
            return None
        return replace(response, at=tuple(step.at(each, node.operands) for each in response.at))
    if not moving:
        return _STILL
    if not node.dtype.is_float or len({(each.at, each.scales) for each in moving}) > 1:
        return None
    first, last, scales = found[0], found[-1], moving[0].scales
    match node.op, scales:
        case ("cast", _) | ("neg", True):
            return first
        case "neg", False:
            return first.negated()
        case ("exp", False) | ("log", True):
            return replace(first, scales=not scales)
        case ("add" | "sub", False) | ("mul" | "div", True):
            rate = Counter(dict(first.rate))
            rate.update(dict((last.negated() if node.op in ("sub", "div") else last).rate))
            summands = frozenset(item for item in rate.items() if item[1])
            return replace(moving[0], rate=summands) if summands else _STILL
        case "add" | "sub", True:
            return first if first == last else None
        case "mul" | "div", False:
            factor = node.operands[last == _STILL]
            if len(moving) > 1 or factor.indices or (node.op == "div" and last != _STILL):
                return None
            return replace(moving[0], rate=frozenset(((*s, (node.op, factor)), n) for s, n in moving[0].rate))
        case "select", _:  # a mask may put in a value that the change leaves as it is
            fixed = (0,) if scales else (math.inf, -math.inf)
            pairs = zip(found[1:], map(terms.uncast, node.operands[1:]), strict=True)
            arms = {each for each, arm in pairs if arm.op != "number" or arm.label not in fixed}
            return arms.pop() if len(arms) == 1 else None
    return None
