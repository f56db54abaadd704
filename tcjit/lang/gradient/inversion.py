"""Turning "each point adds to the element that it read" into "each element sums over the points that read it"."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import reduce

from tcjit.lang import program as lang
from tcjit.lang.affine import Form, form_of
from tcjit.lang.gradient import terms
from tcjit.lang.gradient.derivatives import Flow
from tcjit.lang.gradient.steps import Axes, StepList
from tcjit.lang.gradient.terms import Factored, Term, apply
from tcjit.lang.sizes import Range, Size
from tcjit.support.graph import fold

_ZERO, _ONE = Size.of(0), Size.of(1)


def primed(axes: Axes) -> Axes:
    """The axes of the tensor that is read, under names that no statement uses."""
    return {f"{name}'": found for name, found in axes.items()}


@dataclass(frozen=True)
class Gather:
    """The gradient at the tensor's primed axes is the sum of `flow` over `summed`."""

    flow: Flow
    points: Axes
    summed: list[str]


def _form(subscript: Term) -> Form | None:
    def visit(node: Term, operands: list[lang.Expr]) -> lang.Expr:
        if node.op == "size":
            return lang.SizeValue(node.dtype, (), node.label)
        if node.op == "index":
            return lang.Index(node.dtype, (), node.label)
        return lang.Apply(node.dtype, tuple(operands), node.op)

    return form_of(fold(subscript, visit))


def _linear(subscript: Term) -> tuple[dict[str, Size], Size] | None:
    form = _form(subscript)
    strides = {part: stride for part, stride in form.parts if isinstance(part, str)} if form else {}
    return (strides, form.offset) if form and len(strides) == len(form.parts) else None


@dataclass
class Inverter:
    """Solves one subscript at a time for one of its indices."""

    builder: StepList
    is_nonzero: Callable[[Size], bool]
    flow: Flow
    points: Axes
    outputs: Container[str]  # the points' indices that are not reduced
    keeps_products: bool  # whether a factor may not come to depend on the tensor's axes, as tensor cores require

    def invert(self, access: Term) -> Gather | None:
        """None if only a scatter will do."""
        ragged = terms.ragged_indices(self.flow.guard)
        if any(each.op != "index" and not ragged.isdisjoint(each.indices) for each in access.subscripts):
            return None  # the range would become a test at every point of its hull
        self._axes = primed(self.builder.axes_of(access.label))
        self._pending = dict(zip(self._axes, access.subscripts, strict=True))
        self.points = {**self.points, **self._axes}
        tests: list[str] = []
        for axis in sorted(self._axes, key=lambda axis: self._pending[axis].op != "index"):
            if not self._free(self._pending[axis]):
                tests.append(axis)
            elif not self._solve(self._pending[axis], terms.index(axis), self._axes[axis]):
                return None
        summed = [name for name in self.points if name not in self._axes]
        if summed and any(self._axes[axis].length != _ONE for axis in tests):
            return None  # every element would repeat the sum
        flow = self.flow.where(terms.both(*(apply("eq", terms.index(axis), self._pending[axis]) for axis in tests)))
        return Gather(flow, self.points, summed)

    def _free(self, subscript: Term) -> list[str]:
        return [name for name in self.points if name in subscript.indices and name not in self._axes]

    def _solve(self, subscript: Term, target: Term, valid: Range) -> bool:
        """Eliminates an index, given that `subscript` equals `target`."""
        if subscript.op == "div" and subscript.operands[1].op == "size":
            dividend, divisor = subscript.operands
            if (divisor.label.constant or 0) <= 0:
                return False
            left_over = self._new_index("r", divisor.label)
            return self._solve(dividend, apply("add", apply("mul", divisor, target), left_over), valid)
        strides, offset = _linear(subscript) or ({}, _ZERO)
        if not (free := [name for name in self._free(subscript) if name in strides]):
            return False
        name = self._longest(free, valid)
        stride = strides.pop(name)
        window = next((each for each in free if each != name and strides[each] == _ONE), None)
        if not self.is_nonzero(stride) and not (window and self.points[window].length == stride):
            return False
        if stride.constant in (1, -1) or (self.keeps_products and stride.constant == 2):
            window = None
        shifts = [apply("mul", terms.size(s), terms.index(each)) for each, s in strides.items() if each != window]
        distance = reduce(lambda a, b: apply("sub", a, b), [*shifts, terms.size(offset)], target)
        if window:
            self._solve_by_phase(name, stride, window, distance, {subscript: target})
        elif stride.constant in (1, -1):
            value = distance if stride == _ONE else apply("neg", distance)
            self._eliminate(name, value, {subscript: target})
        else:
            divides = apply("eq", apply("mod", distance, terms.size(stride)), terms.size(0))
            self._eliminate(name, apply("div", distance, terms.size(stride)), {subscript: target}, divides)
        return True

    def _longest(self, names: Sequence[str], valid: Range) -> str:
        """The other indices stay to be summed over. Sizes are not known yet, so this goes by their names."""
        lengths = {name: self.points[name].length for name in names}
        if all(length.constant is not None for length in lengths.values()):
            return max(names, key=lambda name: lengths[name].constant or 0)
        return max(names, key=lambda name: (bool(lengths[name].names & valid.length.names), name in self.outputs))

    def _solve_by_phase(self, name: str, stride: Size, window: str, distance: Term, known: dict[Term, Term]) -> None:
        """In `stride * name + window`, only every stride-th value of `window` can reach a given element."""
        taps, step = self.points[window], stride.max(-stride)
        distance = apply("sub", distance, terms.size(taps.lo))
        count = _ONE if taps.length == stride else (taps.length + step - 1) // step
        tap = self._new_index(window, count)
        offset = apply("mod", distance, terms.size(step))
        position = apply("div", distance, terms.size(step))
        if tap.op == "index":
            offset, position = apply("add", offset, apply("mul", terms.size(step), tap)), apply("sub", position, tap)
        if step != stride:
            position = apply("mul", terms.size(stride // step), position)
        self._eliminate(name, position, known)
        ends = taps.lo, taps.lo + count * step - 1
        self._eliminate(window, apply("add", offset, terms.size(taps.lo)), {}, ends=ends)

    def _new_index(self, label: str, length: Size) -> Term:
        if length == _ONE:
            return terms.size(0)
        while label in self.points:
            label += "'"
        self.points = {**self.points, label: Range(_ZERO, length)}
        return terms.index(label)

    def _eliminate(
        self,
        name: str,
        value: Term,
        known: dict[Term, Term],
        condition: Term | None = None,
        ends: tuple[Size, Size] | None = None,
    ) -> None:
        """Puts `value` for an index, and drops the points where it is out of the index's range."""
        if not ends and (form := _form(value)):
            ends = form.extremes({**self.builder.hulls, **self.points})
        self._restrict(name, terms.within(terms.index(name), self.points[name], ends), condition)
        replacements = {terms.index(name): value} | known

        def put(term: Term) -> Term:
            return terms.rewrite(term, replacements.get)

        self.flow = Flow(put(self.flow.value), self.flow.guard and put(self.flow.guard))
        self._pending = {axis: put(subscript) for axis, subscript in self._pending.items()}
        # A bare index hands its place in the order to the axis, so that partial sums keep the statement's layout.
        order = (value.label if each == name and value.op == "index" else each for each in self.points)
        self.points = {each: self.points[each] for each in order if each != name}

    def _restrict(self, name: str, inside: Term | None, condition: Term | None) -> None:
        """Where it can, this zeroes one factor rather than the product, so that a convolution stays one."""
        guard, test = self.flow.guard, terms.both(condition, inside)
        if test is None:
            return
        own, others = Factored.of(self.flow.value).split([name])
        is_product = own.parts and not others.divisors and all(map(terms.is_plain, others.factors))
        # Outside its range, the index could lead a guard or a subscript to a read that the program never made.
        exposed = [*([guard] if guard else []), *terms.accesses(self._pending.values())]
        if not is_product or any(name in each.indices for each in exposed):
            self.flow = Flow(self.flow.value, terms.both(test, guard))
        elif inside and (padded := self._padded(own.term, name)):
            self.flow = Flow(others.times(terms.masked(condition, padded)).term, guard)
        else:
            self.flow = Flow(others.times(terms.masked(test, own.term)).term, guard)

    def _padded(self, value: Term, name: str) -> Term | None:
        """`value` as a pad, if it is a read that is in range exactly where the index is."""
        read = value.operands[0] if value.op == "cast" and value.operands[0].dtype.is_narrow else value
        if read.op != "read" and not (read.op == "pad" and read.operands[-1].equals(0)):
            return None
        dims = zip(read.subscripts, self.builder.axes_of(read.label).values(), strict=True)
        if (terms.index(name), self.points[name]) not in dims or terms.accesses(read.subscripts):
            return None
        return terms.make("pad", value.dtype, [*read.subscripts, terms.number(0, value.dtype)], read.label)


def safe_place(access: Term, guard: Term | None, points: Axes, builder: StepList) -> tuple[Term, ...]:
    """The subscripts of a scatter. A point that did not read adds its 0 to the first element."""
    place, points = [], {**builder.hulls, **points}
    for subscript, valid in zip(access.subscripts, builder.axes_of(access.label).values(), strict=True):
        form = _form(subscript)
        is_safe = guard is None or (form and not terms.within(subscript, valid, form.extremes(points)))
        place.append(subscript if is_safe else terms.select(guard, subscript, terms.size(valid.lo)))
    return tuple(place)
