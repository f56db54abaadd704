"""Programs in which every tensor is defined once."""

import itertools
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import mul

from tcjit.lang.builtins import ARITY, CONSTANTS, SPECIAL_FORMS
from tcjit.lang.dtypes import BY_NAME, DType
from tcjit.lang.gradient import terms
from tcjit.lang.gradient.terms import Factored, Term
from tcjit.lang.program import Reducer, written_name
from tcjit.lang.sizes import Range

Axes = Mapping[str, Range]

RESERVED = frozenset({*ARITY, *BY_NAME, *SPECIAL_FORMS, *CONSTANTS, "def", "where", "in", "exists", "argmax", "argmin"})


@dataclass(frozen=True, eq=False)
class Step:
    """The tensor `name`, over `axes`: `value`, combined over `reduced` if there is a `reducer`.

    A scatter instead fills the tensor with `start`, and combines `value` into its `place` at each point of `reduced`.
    Only the points in the `domain` count. With a `rank`, that axis counts the best terms.
    In a loop, the terms may also use the loops' indices, whose names have a dot.
    """

    name: str
    axes: Axes
    value: Term
    reducer: Reducer | None = None
    reduced: Axes = field(default_factory=dict)
    gives_position: bool = False
    place: tuple[Term, ...] = ()
    start: Term | None = None
    domain: Term | None = None
    rank: str | None = None

    @property
    def dtype(self) -> DType:
        return DType.INT64 if self.gives_position else self.value.dtype

    @property
    def points(self) -> Axes:
        """Where `value` is evaluated."""
        return self.reduced if self.start else {**self.axes, **self.reduced}

    @property
    def element(self) -> Term:
        return terms.make("read", self.dtype, map(terms.index, self.axes), self.name)

    @property
    def is_in_place(self) -> bool:
        """Whether it is a scatter that starts from what its tensor holds."""
        return self.start is self.element

    @property
    def roots(self) -> list[Term]:
        return [*([self.start] if self.start else []), self.value, *self.place, *([self.domain] if self.domain else [])]

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(access.label for access in terms.accesses(self.roots)))

    @property
    def key(self) -> Hashable:
        """The same for steps that differ only in their names."""
        alike = self.renamed({name: str(at) for at, name in enumerate({**self.axes, **self.reduced})})
        return (
            *alike.roots,
            self.reducer,
            self.gives_position,
            alike.rank,
            tuple(alike.axes.items()),
            tuple(alike.reduced.items()),
        )

    def at(self, value: Term, subscripts: Sequence[Term]) -> Term:
        """`value`, which is over this step's axes, at other subscripts."""
        return terms.substitute(value, dict(zip(self.axes, subscripts, strict=True)))

    def at_target(self, value: Term) -> Term:
        """`value`, which is over this step's axes, at the element into which each of its points is combined."""
        return self.at(value, self.place) if self.start else value

    def with_domain(self) -> "Step":
        """A sum's ragged mask as its domain, so that the work follows the ranges."""
        value = self.value
        is_masked_sum = self.reducer is Reducer.SUM and value.op == "select" and value.operands[2].equals(0)
        if is_masked_sum and terms.ragged_indices(value.operands[0]):
            return replace(self, value=value.operands[1], domain=terms.both(self.domain, value.operands[0]))
        return self

    def mapped(self, change: Callable[[Term], Term]) -> "Step":
        return replace(
            self,
            value=change(self.value),
            place=tuple(map(change, self.place)),
            start=self.start and change(self.start),
            domain=self.domain and change(self.domain),
        )

    def renamed(self, names: Mapping[str, str]) -> "Step":
        return replace(
            self.mapped(lambda term: terms.rename(term, names)),
            axes={names[name]: found for name, found in self.axes.items()},
            reduced={names[name]: found for name, found in self.reduced.items()},
            rank=self.rank and names[self.rank],
        )


def unused_name(wanted: str, taken: Container[str]) -> str:
    candidates = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
    return next(name for name in candidates if name not in taken and name not in RESERVED)


class StepList:
    """Collects steps in an order that can run, and never holds the same one twice."""

    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}
        self.inputs: dict[str, tuple[DType, Axes]] = {}
        self.variables: dict[str, tuple[DType, Axes]] = {}  # the tensors that loops write more than once, or in slices
        self.hulls: dict[str, Range] = {}  # of the loops' indices
        self.names: set[str] = set()  # of tensors and sizes
        self._known: dict[Hashable, str] = {}

    def claim(self, wanted: str) -> str:
        self.names.add(name := unused_name(written_name(wanted), self.names))
        return name

    def axes_of(self, tensor: str) -> Axes:
        return (
            self.steps[tensor].axes if tensor in self.steps else (self.variables.get(tensor) or self.inputs[tensor])[1]
        )

    def dtype_of(self, tensor: str) -> DType:
        return (
            self.steps[tensor].dtype if tensor in self.steps else (self.variables.get(tensor) or self.inputs[tensor])[0]
        )

    def is_whole_step(self, value: Term, axes: Axes) -> bool:
        """Whether `value` over these axes would only copy some step's tensor."""
        return value.op == "read" and value.label in self.steps and self.is_whole(value, axes)

    def is_whole(self, value: Term, axes: Axes) -> bool:
        """Whether `value` over these axes would only copy some tensor."""
        same_box = value.op == "read" and list(self.axes_of(value.label).values()) == list(axes.values())
        return same_box and value.operands == tuple(map(terms.index, axes))

    def add(self, step: Step) -> Term:
        """Its element at its own axes. The step's name is only a wish."""
        step = step.with_domain()
        if (key := step.key) not in self._known:
            self._known[key] = name = self.claim(step.name)
            plain: dict[str, str] = {}
            for each in {**step.axes, **step.reduced}:  # inverting a subscript marks its new indices with a prime
                plain[each] = unused_name(written_name(each.rstrip("'")), plain.values())
            self.append(replace(step.renamed(plain), name=name))
        return replace(step, name=self._known[key]).element

    def append(self, step: Step) -> None:
        self.steps[step.name] = step

    def element(self, tensor: str) -> Term:
        """A read at the tensor's own axes."""
        return terms.make("read", self.dtype_of(tensor), map(terms.index, self.axes_of(tensor)), tensor)

    def total(self, name: str, value: Term, points: Axes, *stages: Iterable[str]) -> Term:
        """The sum of `value` over the indices of each stage in turn. What stays the same is multiplied in after."""
        product = Factored.of(value)
        for summed in filter(None, map(list, stages)):
            inside, product = product.split(summed)
            used = {each: found for each, found in points.items() if each in inside.term.indices}
            for each in summed:
                if each not in used:
                    product = product.times(terms.cast(terms.size(points[each].length), value.dtype))
            if used:
                axes = {each: found for each, found in used.items() if each not in summed}
                reduced = {each: found for each, found in used.items() if each in summed}
                step = Step(name, axes, inside.term, Reducer.SUM, reduced)
                if self._sums_deviations(step):
                    return terms.number(0, value.dtype)
                product = product.times(self.add(step))
            value = product.term
        return value

    def _sums_deviations(self, step: Step) -> bool:
        """Whether the terms are values less their mean, which add up to 0. That saves a norm a pass over its data."""
        if step.value.op != "sub":
            return False
        values, mean = step.value.operands
        count = terms.cast(terms.size(reduce(mul, (found.length for found in step.reduced.values()))), step.dtype)

        def known(other: Step) -> Term | None:
            return replace(other, name=self._known[other.key]).element if other.key in self._known else None

        total = known(replace(step, value=values))
        divided_after = total and known(Step(step.name, step.axes, terms.apply("div", total, count)))
        return mean in (known(replace(step, value=terms.apply("div", values, count))), divided_after)

    def needed_for(self, tensors: Iterable[str]) -> list[Step]:
        needed = set(tensors)
        for step in reversed(self.steps.values()):
            if step.name in needed:
                needed.update(step.sources)
        return [step for step in self.steps.values() if step.name in needed]
