"""Loops as scans. Within one pass through a body, every tensor is still defined once."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tcjit.lang.dtypes import DType
from tcjit.lang.gradient import terms
from tcjit.lang.gradient.blocks import Header, Item, Repeat
from tcjit.lang.gradient.steps import Axes, Step, StepList
from tcjit.lang.gradient.terms import Term
from tcjit.lang.program import Reducer
from tcjit.lang.sizes import Range


@dataclass(frozen=True)
class State:
    """A variable that starts as `first`, or as 0, and takes the value of `next` after each step. It ends as `last`."""

    name: str
    first: str | None
    next: str
    last: str


@dataclass
class History:
    """A variable that starts as `before`, or as 0. Each step ends by writing its `slice` at a `place` of its own."""

    name: str
    before: str | None
    dim: int
    place: Term
    stride: int  # of the place along the loop's index: 1 or -1
    is_covered: bool  # every slice is written
    slice: str = ""
    lags: dict[Term, int] = field(default_factory=dict)  # the subscripts that are a few steps behind the place
    is_searched: bool = False  # earlier slices are read at other subscripts too


@dataclass(eq=False)
class Scan:
    """A value for each step lies along `axis`, at `position`."""

    header: Header
    axis: Range
    position: Term
    states: list[State] = field(default_factory=list)
    histories: list[History] = field(default_factory=list)
    body: list["Item | Scan"] = field(default_factory=list)
    known: dict[Hashable, str] = field(default_factory=dict)
    opening: list[Item] = field(default_factory=list)  # gives the variables their first values
    records: list[Step] = field(default_factory=list)  # of the histories
    updates: list[Step] = field(default_factory=list)  # of the states
    closing: list[Step] = field(default_factory=list)
    taped: list[Item] = field(default_factory=list)  # the loop, if it has to save values for its gradient

    def run(self, header: Header, first: Sequence[Step] = (), last: Sequence[Step] = ()) -> Repeat:
        return Repeat(header, [*first, *lowered(self.body), *last, *self.updates])


def lowered(items: Sequence[Item | Scan]) -> list[Item]:
    found: list[Item] = []
    for item in items:
        if isinstance(item, Scan):
            found += [*item.opening, *(item.taped or [item.run(item.header, last=item.records)]), *item.closing]
        else:
            found.append(item)
    return found


class ScopedSteps(StepList):
    """New steps go to the `block` at hand, and no step outside it takes one of them for its own."""

    def __init__(self) -> None:
        super().__init__()
        self.block: list[Item | Scan] = []
        self.scan: Scan | None = None
        self.owners: dict[str, Scan | None] = {}  # the loop in each step of which a tensor has another value
        self.links: dict[str, list[str]] = {}  # what the variables get their values from
        self.written: list[str] = []  # the program's own names
        self.data: list[list[Range]] = []  # the boxes of the program's inputs and results

    def append(self, step: Step) -> None:
        super().append(step)
        self.block.append(step)
        self.owners[step.name] = self.scan

    @contextmanager
    def inside(self, scan: Scan, block: list[Item | Scan]) -> Iterator[None]:
        outer = self.block, self.scan, self._known
        self.block, self.scan, self._known = block, scan, self._known | scan.known
        yield
        scan.known = self._known
        self.block, self.scan, self._known = outer

    def variable(self, wanted: str, dtype: DType, axes: Axes) -> str:
        self.variables[name := self.claim(wanted)] = dtype, axes
        self.owners[name] = self.scan
        return name

    def at(self, tensor: str, subscripts: Sequence[Term]) -> Term:
        return terms.make("read", self.dtype_of(tensor), subscripts, tensor)

    def copy(self, variable: str, source: str | None) -> Step:
        """With no source, it fills the variable with 0."""
        dtype, axes = self.dtype_of(variable), self.axes_of(variable)
        return Step(variable, axes, self.at(source, indices(axes)) if source else zero(dtype))

    def slice_write(self, variable: str, dim: int, place: Term, value: Term, axes: Axes) -> Step:
        subscripts = tuple(inserted(indices(axes), {dim: place}))
        start = self.element(variable)
        return Step(variable, self.axes_of(variable), value, Reducer.ANY, axes, place=subscripts, start=start)


def zero(dtype: DType) -> Term:
    return terms.cast(terms.number(0, dtype.computed_as), dtype)


def indices(axes: Axes) -> list[Term]:
    return list(map(terms.index, axes))


def inserted(subscripts: Sequence[Term], fixed: Mapping[int, Term]) -> list[Term]:
    rest = iter(subscripts)
    return [fixed.get(dim) or next(rest) for dim in range(len(subscripts) + len(fixed))]


def without(axes: Axes, dims: Mapping[int, Term]) -> Axes:
    return {name: found for dim, (name, found) in enumerate(axes.items()) if dim not in dims}


def moved(access: Term, tensor: str, subscripts: Sequence[Term], stored: DType) -> Term:
    """The same kind of access, to another tensor."""
    if access.op == "pad" and subscripts:
        return terms.make("pad", access.dtype, [*subscripts, access.operands[-1]], tensor)
    return terms.cast(terms.make("read", stored, subscripts, tensor), access.dtype)
