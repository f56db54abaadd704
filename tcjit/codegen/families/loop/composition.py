"""Steps that compose: each new state is linear in the old ones, with plus and times, or with max or min and plus."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf

from tcjit.codegen.families.loop.nest import LoopNest, Steps, Update, updates_in
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Element, Expr, Op, Sum
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.support.graph import fold, walk

_MAX_COUPLED = 4
_RINGS = {Reducer.SUM: "mul", Reducer.MAX: "add", Reducer.MIN: "add"}  # what multiplies, beside what adds

# What some steps do together. A state and another have the factor between them, and a state and "offset" what is added.
# With "counts" after the other, it is whether the other's old value has a part at all: a factor of 0 would let a NaN
# through. An entry that is always the identity's is left out.
Summary = Mapping[tuple[str, str], Expr]
_OFFSET, _COUNTS = "+offset", "+counts"


@dataclass(frozen=True)
class _Term:
    factor: Expr | None = None
    is_present: Expr = al.TRUE


_Form = dict[str, _Term]  # a term for some states, and perhaps the offset


@dataclass(frozen=True)
class _Ring:
    """Products of floats are kept in 64 bits, where those of 32-bit factors stay in range."""

    plus: Reducer
    dtype: DType

    @property
    def zero(self) -> Expr:
        return al.const(self.plus.identity(self.dtype), self.dtype)

    @property
    def one(self) -> Expr:
        return al.const(self.plus is Reducer.SUM, self.dtype)

    def times(self, a: Expr | None, b: Expr | None) -> Expr | None:
        return al.op(_RINGS[self.plus], a, b) if a and b else a or b

    def total(self, values: Sequence[Expr]) -> Expr:
        return reduce(lambda a, b: al.op(self.plus.value, a, b), values)

    def value(self, term: _Term | None) -> Expr:
        return al.select(term.is_present, term.factor or self.one, self.zero) if term else self.zero

    def in_range(self, a: Expr, b: Expr) -> Expr:
        """A product that neither reaches 0 nor infinity unless a factor does, since 0 times infinity is NaN."""
        product = al.op(_RINGS[self.plus], a, b)
        if not (self.dtype.is_float and self.plus is Reducer.SUM):
            return product
        sizes = [al.op("fabs", each) for each in (a, b, product)]
        least, most = (al.const(each, self.dtype) for each in (sys.float_info.min, sys.float_info.max))
        is_usual = al.both(
            *(al.both(al.op("gt", x, self.zero), al.op("lt", x, al.const(inf, x.dtype))) for x in sizes[:2])
        )
        clamped = al.op("copysign", al.op("fmin", al.op("fmax", sizes[2], least), most), product)
        return al.select(is_usual, clamped, product)


@dataclass(frozen=True)
class Composition:
    """`step` is the summary of one step, once the `preparing` updates, which read no state, have run."""

    states: Mapping[str, Element]
    rings: Mapping[str, _Ring]
    step: Summary
    preparing: Sequence[Update]

    @property
    def identity(self) -> Summary:
        def entry(name: str, other: str) -> Expr:
            if other.endswith(_COUNTS):
                return al.TRUE if other == name + _COUNTS else al.FALSE
            return self.rings[name].one if other == name else self.rings[name].zero

        return {key: entry(*key) for key in self.step}

    def _sources(self, name: str) -> list[str]:
        return [each for each in self.states if each == name or (name, each) in self.step]

    def applied(self, summary: Summary, old: Mapping[str, Expr]) -> dict[str, Expr]:
        """The states after those steps."""
        new = {}
        for name, ring in ((name, self.rings[name]) for name in old):
            terms = [
                ring.value(_Term(ring.times(summary.get((name, each)), old[each]), _counts(summary, name, each)))
                for each in self._sources(name)
            ]
            new[name] = ring.total([*terms, summary[name, _OFFSET]] if (name, _OFFSET) in summary else terms)
        return new

    def composed(self, first: Summary, second: Summary, is_short: bool = False) -> Summary:
        """With `is_short`, the factors are known to stay in range."""
        offsets = self.applied(second, {name: value for (name, kind), value in first.items() if kind == _OFFSET})

        def entry(name: str, other: str) -> Expr:
            if other == _OFFSET:
                return offsets[name]
            ring, source = self.rings[name], other.removesuffix(_COUNTS)
            paths = {x: al.both(_counts(second, name, x), _counts(first, x, source)) for x in self._sources(name)}
            if other != source:
                return reduce(lambda a, b: al.op("or", a, b), paths.values())
            factors = {each: (second[name, each], first[each, source]) for each in paths}
            if len(paths) > 1:
                return ring.total([ring.value(_Term(ring.times(*factors[x]), paths[x])) for x in paths])
            return al.op(_RINGS[ring.plus], *factors[name]) if is_short else ring.in_range(*factors[name])

        return {key: entry(*key) for key in self.step}


def _counts(summary: Summary, name: str, other: str) -> Expr:
    return summary.get((name, other + _COUNTS), al.TRUE)


def composition_of(nest: LoopNest) -> Composition | None:
    """It needs one loop, in which every axis is a row."""
    loops = [each for each in nest.items if isinstance(each, Steps)]
    if len(loops) != 1 or not loops[0].is_innermost or any(each.axes for each in nest.updates):
        return None
    loop, body, at = loops[0], list(updates_in(loops[0].body)), nest.items.index(loops[0])
    in_memory = {name for name, each in nest.written.items() if each.layout}
    if any(each.target.tensor in in_memory for each in updates_in(nest.items[:at])):
        return None
    if not all(nest.is_streamed(name, loop) if x.layout else x.points <= 1 for name, x in nest.written.items()):
        return None
    private = [each for each in body if each.target.tensor not in in_memory]
    if any(each.reducer or each.condition is not al.TRUE for each in private):
        return None
    targets, written = {each.target.tensor: each.target for each in private}, set[str]()
    carried = {read.tensor for each in updates_in(nest.items[at + 1 :]) for read in each.reads}
    for update in body:
        carried |= {read.tensor for read in update.reads} - written
        written.add(update.target.tensor)
    states = {name: target for name, target in targets.items() if name in carried}
    values, preparing = _expanded(private, states)
    return _as_linear(states, values, preparing)


def _expanded(updates: Sequence[Update], states: Mapping[str, Element]) -> tuple[dict[str, Expr | None], list[Update]]:
    """Each tensor that depends on the states, in terms of their old values, unless a reduction is in the way."""
    values, preparing = dict[str, Expr | None](states), list[Update]()
    for update in updates:
        name, used = update.target.tensor, [values[read.tensor] for read in update.reads if read.tensor in values]
        if not used and name not in values:
            preparing.append(update)
        elif update.sweeps or None in used:
            values[name] = None
        else:
            values[name] = al.rewrite(
                [update.value], lambda _, x: (isinstance(x, Element) and values.get(x.tensor)) or x
            )[0]
    return values, preparing


def _as_linear(
    states: Mapping[str, Element], values: Mapping[str, Expr | None], preparing: Sequence[Update]
) -> Composition | None:
    sources = {
        name: [x.tensor for x in al.nodes_of(values[name] or al.ZERO) if isinstance(x, Element) and x.tensor in states]
        for name in states
    }
    neighbours = {name: [x for x in states if x in sources[name] or name in sources[x]] for name in states}
    rings, step = dict[str, _Ring](), dict[tuple[str, str], Expr]()
    for name in (each for each in states if each not in rings):
        coupled = [each for each in states if each in walk([name], neighbours.__getitem__)]
        dtypes = {states[each].dtype for each in coupled}
        if len(coupled) > _MAX_COUPLED or len(dtypes) > 1 or (dtype := dtypes.pop()).is_narrow or dtype is DType.BOOL:
            return None
        tried = (_Ring(plus, DType.FLOAT64 if dtype.is_float and plus is Reducer.SUM else dtype) for plus in _RINGS)
        found = ((ring, _entries(ring, {each: values[each] for each in coupled}, states)) for ring in tried)
        ring, entries = next(((ring, entries) for ring, entries in found if entries is not None), (None, None))
        if ring is None or entries is None:
            return None
        rings |= dict.fromkeys(coupled, ring)
        step |= entries
    return Composition(states, rings, step, preparing)


def _entries(ring: _Ring, values: Mapping[str, Expr | None], states: Mapping[str, Element]) -> Summary | None:
    """Coupled states get a full matrix."""
    entries: dict[tuple[str, str], Expr] = {}
    for name, value in values.items():
        if not (form := value and fold(value, lambda node, parts: _form(ring, node, parts, states))):
            return None
        for other in values:
            term = form.get(other, _Term(None, al.FALSE))
            if term.factor or len(values) > 1:
                entries[name, other] = term.factor or ring.one
            if term.is_present is not al.TRUE or other != name:
                entries[name, other + _COUNTS] = term.is_present
        if _OFFSET in form or (name, name + _COUNTS) in entries or len(values) > 1:
            entries[name, _OFFSET] = ring.value(form.get(_OFFSET))
    return entries


def _form(ring: _Ring, node: Expr, parts: Sequence[_Form | None], states: Mapping[str, Element]) -> _Form | None:
    """None if the node is not linear in the states."""
    if isinstance(node, Element) and node.tensor in states:
        return {node.tensor: _Term()}
    forms = [each for each in parts if each is not None]
    if len(forms) < len(parts):
        return None
    fixed = [each.keys() <= {_OFFSET} for each in forms]
    if all(fixed):
        return {_OFFSET: _Term(al.cast(node, ring.dtype))}
    name = node.name if isinstance(node, Op) else "sum"
    is_sum, last = ring.plus is Reducer.SUM, al.cast(node.operands[-1], ring.dtype)
    may_scale = is_sum or ring.dtype.is_float  # an integer that wraps does not keep its order
    if name == "rounded":
        return forms[0]
    if name == "select" and fixed[0]:
        return _either(ring, node.operands[0], forms[1], forms[2])
    if name == ring.plus.value:
        return _plus(ring, forms)
    if name == _RINGS[ring.plus] and any(fixed) and may_scale:
        return _scaled(ring, forms[fixed[0]], al.cast(node.operands[fixed[1]], ring.dtype))
    if is_sum and name in ("neg", "sub"):
        return _plus(ring, [*forms[:-1], _scaled(ring, forms[-1], al.const(-1, ring.dtype))])
    if is_sum and name == "sum" and isinstance(node, Sum):
        scaled = [x if by == 1 else _scaled(ring, x, al.const(by)) for x, by in zip(forms, node.factors, strict=True)]
        return _plus(ring, [*scaled, {_OFFSET: _Term(al.const(node.constant))}])
    if name == ("div" if is_sum else "sub") and fixed[-1] and ring.dtype.is_float:
        return _scaled(ring, forms[0], al.op(name, ring.one, last))
    return None


def _scaled(ring: _Ring, form: _Form, factor: Expr) -> _Form:
    return {name: _Term(ring.times(term.factor, factor), term.is_present) for name, term in form.items()}


def _plus(ring: _Ring, forms: Sequence[_Form]) -> _Form:
    total = {}
    for name in dict.fromkeys(name for form in forms for name in form):
        terms = [form[name] for form in forms if name in form]
        is_present = reduce(lambda a, b: al.op("or", a, b), (term.is_present for term in terms))
        total[name] = _Term(ring.total(list(map(ring.value, terms))), is_present) if terms[1:] else terms[0]
    return total


def _either(ring: _Ring, condition: Expr, chosen: _Form, other: _Form) -> _Form:
    def choose(a: Expr, b: Expr) -> Expr:
        return a if a is b else al.select(condition, a, b)

    form = {}
    for name in chosen | other:
        a, b = (each.get(name, _Term((chosen | other)[name].factor, al.FALSE)) for each in (chosen, other))
        factor = choose(a.factor or ring.one, b.factor or ring.one) if a.factor or b.factor else None
        form[name] = _Term(factor, choose(a.is_present, b.is_present))
    return form
