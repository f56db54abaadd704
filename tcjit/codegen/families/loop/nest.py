"""A loop as one kernel runs it: updates of tensors in order, with loops among them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Element, Expr, Var
from tcjit.codegen.ir.stage import NO_FAULT, Sweep, TensorLayout
from tcjit.codegen.ir.statements import Repetition
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.support.forking import cached_property


@dataclass(frozen=True, eq=False)
class Update:
    """At each point of `axes`, the `sweeps` run, and `value` goes to `target`. Its reads are still elements.

    It reads what it writes only at the element in hand, and not in a sweep.
    """

    target: Element
    axes: tuple[Var, ...]
    value: Expr
    condition: Expr = al.TRUE
    reducer: Reducer | None = None  # combines the value with what the target holds
    sweeps: tuple[Sweep, ...] = ()
    fault: Expr = NO_FAULT
    comments: tuple[str, ...] = ()

    @cached_property
    def reads(self) -> list[Element]:
        terms = (value for outer in self.sweeps for sweep in outer.nest() for value in sweep.values)
        nodes = al.nodes_of(*self.target.operands, self.value, self.condition, self.fault, *terms)
        return [node for node in nodes if isinstance(node, Element)] + [self.target] * bool(self.reducer)

    @property
    def work(self) -> int:
        return al.points(self.axes) * max(sum(map(terms_in, self.sweeps)), 1)

    def map(self, change: Callable[[Expr], Expr]) -> "Update":
        target = al.element(self.target.tensor, self.target.dtype, list(map(change, self.target.operands)))
        sweeps = tuple(sweep.map(change) for sweep in self.sweeps)
        value, condition, fault = map(change, (self.value, self.condition, self.fault))
        return replace(self, target=target, value=value, condition=condition, sweeps=sweeps, fault=fault)


def terms_in(sweep: Sweep) -> int:
    return al.points(sweep.axes) * max(sum(map(terms_in, sweep.inner)), 1)


@dataclass(frozen=True, eq=False)
class Steps:
    repetition: Repetition
    body: tuple["Update | Steps", ...]

    @property
    def is_innermost(self) -> bool:
        return all(isinstance(each, Update) for each in self.body)


Item = Update | Steps


def updates_in(items: Sequence[Item]) -> Iterator[Update]:
    for item in items:
        yield from updates_in(item.body) if isinstance(item, Steps) else [item]


def loops_in(items: Sequence[Item]) -> Iterator[Steps]:
    for item in (each for each in items if isinstance(each, Steps)):
        yield from (item, *loops_in(item.body))


def mapped(items: Sequence[Item], change: Callable[[Update], Update]) -> tuple[Item, ...]:
    return tuple(replace(x, body=mapped(x.body, change)) if isinstance(x, Steps) else change(x) for x in items)


@dataclass(frozen=True)
class Written:
    """A tensor that the kernel writes. It has a `layout` if it stays in global memory, and is else *private*."""

    dtype: DType
    shape: tuple[Expr, ...]
    local: tuple[int, ...]  # the dimensions that are not rows
    layout: TensorLayout | None = None

    @property
    def points(self) -> int:
        """In one row."""
        return prod(self.shape[dim].hi for dim in self.local)


@dataclass(frozen=True, eq=False)
class LoopNest:
    """The `rows` are axes along which no update depends on another. They are left out of the updates' own axes."""

    name: str
    items: tuple[Item, ...]
    rows: tuple[Var, ...]
    written: Mapping[str, Written]
    layouts: Mapping[str, TensorLayout]  # of what is only read

    @cached_property
    def updates(self) -> list[Update]:
        return list(updates_in(self.items))

    @property
    def work(self) -> int:
        """In one step of one row."""
        return sum(each.work for each in self.updates)

    @cached_property
    def steps(self) -> set[Var]:
        return {each.repetition.step for each in loops_in(self.items)}

    @cached_property
    def comments(self) -> list[str]:
        return list(dict.fromkeys(text for each in self.updates for text in each.comments))

    @cached_property
    def reread(self) -> set[str]:
        """The names of the global buffers that it both reads and writes."""
        layouts = {**self.layouts, **{name: each.layout for name, each in self.written.items() if each.layout}}
        read = {layouts[x.tensor].buffer.name for each in self.updates for x in each.reads if x.tensor in layouts}
        return read & {each.layout.buffer.name for each in self.written.values() if each.layout}

    def is_streamed(self, tensor: str, loop: Steps) -> bool:
        """Whether the steps of an innermost loop read nothing of it that an earlier update in that loop wrote."""
        body = list(updates_in(loop.body))
        writes = [at for at, each in enumerate(body) if each.target.tensor == tensor]
        reads = [(at, read) for at, each in enumerate(body) for read in each.reads if read.tensor == tensor]
        if len(writes) != 1:
            return not writes
        place, step = body[writes[0]].target.operands, loop.repetition.step
        dims = (dim for dim, each in enumerate(place) if _moves_only_with(each, step))
        return any(all(at <= writes[0] and read.operands[dim] is place[dim] for at, read in reads) for dim in dims)


def _moves_only_with(subscript: Expr, step: Var) -> bool:
    """The other parts may be dynamic sizes, which are not indices."""
    parts = al.terms_of(subscript)[0]
    others = al.nodes_of(*(each for each in parts if each is not step))
    return step in parts and not any(
        isinstance(x, Element) or (isinstance(x, Var) and x.dtype is INDEX) for x in others
    )
