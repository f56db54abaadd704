"""A group of definitions as a loop nest over flat memory: what a schedule family is given to lower."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, DynamicCounter, Expr, Load, Op, Space, Var
from tcjit.codegen.ir.footprint import split_offset
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.support.forking import cached_property
from tcjit.support.graph import walk

NO_FAULT: Expr = al.const(0, DType.INT32)


@dataclass(frozen=True)
class TensorLayout:
    """Where a tensor's elements lie."""

    buffer: Buffer
    strides: tuple[int, ...]
    base: Expr = al.ZERO
    scales: tuple[tuple[int, Expr], ...] = ()  # the dimensions whose stride is also multiplied by a launch argument

    def at(self, subscripts: Sequence[Expr]) -> Load:
        steps = list(subscripts)
        for dim, scale in self.scales:
            steps[dim] = al.op("mul", steps[dim], scale)
        return al.load(self.buffer, al.linear([(self.base, 1), *zip(steps, self.strides, strict=True)]))


@dataclass(frozen=True)
class Reduction:
    result: Var
    reducer: Reducer
    term: Expr
    is_ordered: bool = False

    @property
    def drifts(self) -> bool:
        """Whether many terms have to be summed in blocks."""
        return self.reducer is Reducer.SOFTMAX or (self.reducer is Reducer.SUM and self.result.dtype is DType.FLOAT32)


@dataclass(frozen=True)
class Write:
    target: Load
    value: Expr
    condition: Expr = al.TRUE
    reducer: Reducer | None = None  # of a scatter, which combines the value with what the target holds


@dataclass(frozen=True)
class Sweep:
    """A pass over some axes. At each point the `inner` sweeps run first, and leave their results in variables.

    The outermost sweep of a stage writes; all the others reduce.
    """

    axes: tuple[Var, ...]
    inner: tuple["Sweep", ...] = ()
    reductions: tuple[Reduction, ...] = ()
    writes: tuple[Write, ...] = ()
    fault: Expr = NO_FAULT  # the number of a read that is out of range at this point

    @property
    def is_ordered(self) -> bool:
        return any(each.is_ordered for each in self.reductions)

    @property
    def values(self) -> list[Expr]:
        return [*(each.term for each in self.reductions), *(each.value for each in self.writes), self.fault]

    @property
    def loads(self) -> list[Load]:
        placing = [expr for each in self.writes if each.reducer for expr in (each.target.offset, each.condition)]
        return [node for node in al.nodes_of(*self.values, *placing) if isinstance(node, Load)]

    @property
    def updated(self) -> set[Buffer]:
        """What it both reads and writes."""
        return {each.target.buffer for each in self.writes} & {load.buffer for load in self.loads}

    def nest(self) -> Iterator["Sweep"]:
        yield self
        for sweep in self.inner:
            yield from sweep.nest()

    def map(self, change: Callable[[Expr], Expr]) -> "Sweep":
        def written(write: Write) -> Write:
            target = al.load(write.target.buffer, change(write.target.offset))
            return Write(target, change(write.value), change(write.condition), write.reducer)

        inner = tuple(sweep.map(change) for sweep in self.inner)
        reductions = tuple(replace(each, term=change(each.term)) for each in self.reductions)
        return Sweep(self.axes, inner, reductions, tuple(map(written, self.writes)), change(self.fault))


@dataclass(frozen=True)
class Stage:
    """One kernel's loop nest, before any schedule is chosen."""

    name: str
    comments: tuple[str, ...]
    root: Sweep
    # Where this is false it writes nothing. A small stage that goes with another kernel may have one test for all its
    # points, which seldom holds. A product may have one that ends its batch.
    is_needed: Expr = al.TRUE

    @cached_property
    def axes(self) -> dict[str, Var]:
        """Every axis, by the name that schedules use."""
        axes = [axis for sweep in self.root.nest() for axis in sweep.axes]
        return dict(zip(_numbered([label(axis.name) for axis in axes]), axes, strict=True))

    @cached_property
    def operands(self) -> dict[str, Load]:
        """Every read, by the name that schedules use: its tensor's, numbered if that is read twice."""
        loads = list(dict.fromkeys(load for sweep in self.root.nest() for load in sweep.loads))
        return dict(zip(_numbered([label(load.buffer.name) for load in loads]), loads, strict=True))

    def name_of(self, load: Load) -> str:
        return next(name for name, operand in self.operands.items() if operand is load)

    @cached_property
    def mergeable(self) -> set[tuple[Var, Var]]:
        """The neighbouring axes that every expression uses only as `outer * inner.extent + inner`."""
        roots = [expr for sweep in self.root.nest() for expr in sweep.values]
        roots += [expr for write in self.root.writes for expr in (write.target, write.condition)]
        nodes = list(walk(roots))
        offsets = [node.offset for node in nodes if isinstance(node, Load)]
        outside = [operand for node in nodes if isinstance(node, Op) for operand in node.operands]
        forms = [split_offset(expr) for expr in (*offsets, *outside, *roots) if not expr.dtype.is_float]
        return {
            (outer, inner)
            for sweep in self.root.nest()
            for outer, inner in pairwise(sweep.axes)
            if not isinstance(inner, DynamicCounter)
            and all(form.get(outer, 0) == form.get(inner, 0) * inner.extent for form in forms)
        }

    def merged(self, pairs: set[tuple[Var, Var]]) -> "Stage":
        replacements: dict[Var, Expr] = {}

        def merge(sweep: Sweep) -> Sweep:
            runs: list[list[Var]] = []
            for axis in sweep.axes:
                if runs and (runs[-1][-1], axis) in pairs:
                    runs[-1].append(axis)
                else:
                    runs.append([axis])
            axes = []
            for run in runs:
                name = "*".join(label(axis.name) for axis in run) + "@" + run[-1].name.partition("@")[2]
                axes.append(al.counter(name, al.product(map(al.length, run))))
                replacements.update(dict.fromkeys(run[:-1], al.ZERO) | {run[-1]: axes[-1]})
            return replace(sweep, axes=tuple(axes), inner=tuple(map(merge, sweep.inner)))

        return replace(self, root=merge(self.root).map(lambda expr: al.substitute(expr, replacements)))


def label(name: str) -> str:
    """A name without the mark that makes it unique."""
    return name.partition("@")[0]


def _numbered(names: Sequence[str]) -> list[str]:
    counts = [names[: at + 1].count(name) for at, name in enumerate(names)]
    return [name if count == 1 else f"{name}/{count}" for name, count in zip(names, counts, strict=True)]


def stored_type(dtype: DType) -> DType:
    return DType.UINT8 if dtype is DType.BOOL else dtype


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class Temporary:
    """A contiguous array in the workspace, with a dimension for each axis."""

    buffer: Buffer
    axes: tuple[Var, ...]

    @staticmethod
    def over(name: str, dtype: DType, axes: Sequence[Var]) -> "Temporary":
        return Temporary(Buffer(name, dtype, Space.GLOBAL, al.points(axes)), tuple(axes))

    @property
    def element(self) -> Load:
        return al.load(self.buffer, al.point_number(self.axes[::-1]))
