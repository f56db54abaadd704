"""The share of a reduction's gradient that each of its terms gets."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import mul

from tcjit.lang.dtypes import DType
from tcjit.lang.gradient import terms
from tcjit.lang.gradient.derivatives import Flow
from tcjit.lang.gradient.steps import Step, StepList, unused_name
from tcjit.lang.gradient.terms import Term, apply
from tcjit.lang.program import Reducer
from tcjit.lang.sizes import Range, Size
from tcjit.support.graph import walk

_EXACT = frozenset(
    "read pad number cast select neg abs fabs relu min max fmin fmax floor ceil round rint trunc".split()
)
_NEAR = {DType.FLOAT32: 2.0**-18, DType.FLOAT64: 2.0**-46}

# Takes a term of the reduction, and a function that moves a value over the step's axes to that term's target.
_Share = Callable[[Term, Callable[[Term], Term]], Flow]


def shares(step: Step, flow: Flow, builder: StepList) -> tuple[Flow, Flow | None]:
    """The gradient of the step's value at each of its points, and that of a scatter's start."""
    share: _Share
    if step.reducer is Reducer.PRODUCT:
        share = _of_product(step, flow, builder)
    elif step.reducer in (Reducer.MIN, Reducer.MAX):
        share = _of_extreme(step, flow, builder)
    else:
        share = lambda _, move: Flow(move(flow.value), flow.guard and move(flow.guard))  # noqa: E731
    if step.reducer is Reducer.ANY:  # as in PyTorch, every term for an element gets its gradient, stored or not
        none, one = (terms.number(value, DType.INT32) for value in (0, 1))
        is_written = builder.add(replace(step, name=f"{step.name}_written", value=one, start=none))
        return share(step.value, step.at_target), flow.where(apply("eq", is_written, none))
    return share(step.value, step.at_target), share(step.start, lambda value: value) if step.start else None


def _combined(step: Step, name: str, reducer: Reducer, of: Callable[[Term], Term], builder: StepList) -> Term:
    """Another reduction over a function of the step's terms."""
    start = step.start and of(step.start)
    return builder.add(replace(step, name=f"{step.name}_{name}", value=of(step.value), reducer=reducer, start=start))


def _of_product(step: Step, flow: Flow, builder: StepList) -> _Share:
    """The product of the other terms. With two zeros that is 0, but its own derivative is not."""
    zero, one = (terms.number(value, step.dtype) for value in (0, 1))

    def is_zero(term: Term) -> Term:
        return apply("eq", term, zero)

    count = _combined(step, "zeros", Reducer.SUM, lambda term: terms.cast(is_zero(term), DType.INT64), builder)
    rest = _combined(step, "nonzero", Reducer.PRODUCT, lambda term: terms.select(is_zero(term), one, term), builder)
    nothing = _combined(step, "nothing", Reducer.SUM, lambda term: terms.masked(is_zero(term), term), builder)

    def share(term: Term, move: Callable[[Term], Term]) -> Flow:
        alone, paired = (apply("eq", move(count), terms.size(zeros)) for zeros in (1, 2))
        other_zeros = terms.select(alone, one, terms.masked(paired, apply("sub", move(nothing), term)))
        at_zero, elsewhere = apply("mul", move(rest), other_zeros), apply("div", move(step.element), term)
        others = terms.select(is_zero(term), at_zero, elsewhere)
        return Flow(apply("mul", move(flow.value), others), flow.guard and move(flow.guard))

    return share


def _of_extreme(step: Step, flow: Flow, builder: StepList) -> _Share:
    """The terms that reach the extreme share its gradient equally."""
    is_repeatable = _is_repeatable(step, builder)
    hit = partial(apply, "eq") if is_repeatable else _near
    wins = hit(step.value, step.at_target(step.element))
    if not (is_repeatable or step.start or step.domain):
        wins = builder.add(Step(f"{step.name}_hit", step.points, _by_position(step, wins, builder)))
    start = step.start and terms.cast(hit(step.start, step.element), DType.INT32)
    if step.start and step.start.op == "number" and abs(step.start.label) == float("inf"):
        start = terms.number(0, DType.INT32)
    counting = replace(step, value=terms.cast(wins, DType.INT32), reducer=Reducer.SUM, start=start)
    ties = apply("max", builder.add(replace(counting, name=f"{step.name}_ties")), terms.number(1, DType.INT32))
    each = builder.add(Step(f"{step.name}_share", step.axes, apply("div", flow.term, terms.cast(ties, step.dtype))))
    return lambda term, move: Flow(move(each), wins if move == step.at_target else hit(term, step.element))


def _near(term: Term, extreme: Term) -> Term:
    allowed = apply("mul", terms.number(_NEAR[term.dtype], term.dtype), apply("fabs", extreme))
    return apply("or", apply("eq", term, extreme), apply("lt", apply("fabs", apply("sub", term, extreme)), allowed))


def _is_repeatable(step: Step, builder: StepList) -> bool:
    """Whether the terms get the same bits however they are recomputed: on tensor cores, or with `fast_math`."""
    feeding = builder.needed_for([step.name])
    if any(each.reducer in (Reducer.SUM, Reducer.PRODUCT) and each.dtype.is_float for each in feeding):
        return False
    rounding = {node.op for node in walk(root for each in feeding for root in each.roots) if node.dtype.is_float}
    rounding -= _EXACT
    return rounding <= {"add", "sub"} or rounding.isdisjoint({"add", "sub", "fdim", "div", "fdivide"})


def _by_position(step: Step, near: Term, builder: StepList) -> Term:
    """Finds the first and the last winner by position, so that a term that rounds otherwise later is still found."""
    lengths = [found.length for found in step.reduced.values()]
    count, name = reduce(mul, lengths), unused_name("".join(step.reduced), step.axes)
    strides = [reduce(mul, lengths[at + 1 :], Size.of(1)) for at in range(len(lengths))]
    dims = list(zip(step.reduced.items(), map(terms.size, strides), strict=True))

    def winner(label: str, position: Term) -> Term:
        point = {}
        for at, ((index, found), stride) in enumerate(dims):
            offset = position if stride.equals(1) else apply("div", position, stride)
            offset = apply("mod", offset, terms.size(found.length)) if at else offset
            point[index] = apply("add", offset, terms.size(found.lo))
        value, searched = terms.substitute(step.value, point), {name: Range(Size.of(0), count)}
        return builder.add(Step(f"{step.name}_{label}", step.axes, value, step.reducer, searched, gives_position=True))

    def from_end(position: Term) -> Term:
        return apply("sub", terms.size(count - 1), position)

    first, last = winner("first", terms.index(name)), from_end(winner("last", from_end(terms.index(name))))
    offsets = (apply("mul", apply("sub", terms.index(index), terms.size(r.lo)), stride) for (index, r), stride in dims)
    own = reduce(lambda a, b: apply("add", a, b), offsets)
    between = apply("and", apply("and", apply("gt", own, first), apply("lt", own, last)), near)
    return apply("or", apply("or", apply("eq", own, first), apply("eq", own, last)), between)
