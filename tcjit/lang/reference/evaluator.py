"""The reference evaluator: a program's meaning in plain NumPy, sharing nothing with code generation."""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import reduce
from math import prod

import numpy as np

from tcjit.errors import IndexOutOfRange
from tcjit.lang import numerics
from tcjit.lang import program as lang
from tcjit.lang.binding import Bound
from tcjit.lang.dtypes import Array, DType
from tcjit.lang.loops import Item, Nest, nested, sliced_dims
from tcjit.lang.program import Expr, Read, Reducer, Start, Statement, indices_in, reads_in
from tcjit.lang.reference import ranking, rounding
from tcjit.lang.reference.ragged import Points, likely_points, ragged_points
from tcjit.lang.reference.rounding import Estimate
from tcjit.lang.reference.scatter import Assignments, Totals
from tcjit.support.graph import fold
from tcjit.support.host_memory import require_host_memory

Sample = tuple[Array, ...]  # positions along each dimension; every combination of them is meant
Progress = Callable[[float], None]  # is told the share that is done, and may raise to stop the work
_Positions = Array | range  # ascending
_Points = dict[str, _Positions]
_Value = tuple[Estimate, Array | None]  # and where evaluating it reads out of range: which read, from 1

_POINTS_AT_ONCE = 1 << 17  # so that intermediate arrays stay in the cache
_MAX_TRACED = 1 << 20  # points of a subscript; beyond that, it is taken to touch its whole dimension
_TERMS_IN_A_STEP = 1000  # that take as long as running one statement at all
_MAX_DIMENSIONS = 63  # NumPy takes no more arrays in one subscript


def evaluate(bound: Bound, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Every result, whole. A result among the `inputs` is the caller's data for it."""
    require_host_memory(sum(map(bound.nbytes, bound.program.results)), "the results")
    wanted = {name: tuple(map(np.arange, bound.shape(name))) for name in bound.program.results}
    return {name: found.value for name, found in _Evaluator(bound, wanted).run(inputs, with_errors=False).items()}


def estimate(
    bound: Bound,
    inputs: Mapping[str, Array],
    wanted: Mapping[str, Sample],
    tf32: bool = False,
    progress: Progress = lambda share: None,
) -> dict[str, Estimate]:
    """The selected elements of some results, with tolerances. Only what they depend on is computed."""
    return _Evaluator(bound, wanted, tf32, progress).run(inputs, with_errors=True)


def affordable_sample(bound: Bound, most_terms: int, rng: np.random.Generator) -> tuple[dict[str, Sample], int]:
    """As much of every result as `most_terms` evaluations allow, but at least its corners, and what that takes.

    If the corners alone take more, the allowance is on top: the other elements may share that work, as they do a norm.
    """

    def sample(count: int) -> tuple[dict[str, Sample], int]:
        wanted = {name: _sample(bound.shape(name), count, rng) for name in bound.program.results}
        return wanted, _Evaluator(bound, wanted).terms

    corners, least = sample(1)
    shared = least if least > most_terms else 0
    count = min(most_terms, max((2 * prod(bound.shape(name)) for name in bound.program.results), default=1))
    while count > 1:
        wanted, terms = sample(count)
        if terms - shared <= most_terms:
            return wanted, terms
        count = min(count // 4, count * most_terms // (terms - shared))
    return corners, least


def _sample(shape: Sequence[int], count: int, rng: np.random.Generator) -> Sample:
    """About `count` elements, with both ends of every dimension among them."""
    picks = [min(length, 2) for length in shape]
    while growable := [dim for dim, length in enumerate(shape) if picks[dim] < length and prod(picks) * 2 <= count]:
        dim = min(growable, key=picks.__getitem__)
        picks[dim] = min(picks[dim] * 2, shape[dim])
    return tuple(_spread(pick, length, rng) for pick, length in zip(picks, shape, strict=True))


def _spread(count: int, length: int, rng: np.random.Generator) -> Array:
    """Both ends, and a random position in each of the equal stretches between them."""
    if count == length:
        return np.arange(length)
    edges = np.linspace(1, length - 1, count - 1).astype(np.int64)
    return np.concatenate([[0], rng.integers(edges[:-1], edges[1:]), [length - 1]])


def take(array: Array, selection: Sample) -> Array:
    return np.asarray(array[np.ix_(*selection)])


class _Evaluator:
    """Holds, of each written tensor, only the rows and columns that the wanted elements depend on."""

    def __init__(
        self, bound: Bound, wanted: Mapping[str, Sample], tf32: bool = False, progress: Progress = lambda share: None
    ) -> None:
        self.bound, self.wanted, self.progress = bound, wanted, progress
        self.shortened = rounding.tensor_core_errors(bound.program, tf32)
        self.held: dict[str, tuple[_Positions, ...]] = dict(wanted)
        self.points: dict[Statement, _Points] = {}  # of the statements that are needed, in all steps of their loops
        self.items = nested(bound.program.statements)
        self._trace(self.items)
        self.terms = sum(self._cost(*each) for each in self.points.items())
        self.terms_done = 0
        self.given: set[str] = set()
        self.values: dict[str, Array] = {}
        self.errors: dict[str, Array] = {}
        self.with_errors = False
        self._step: dict[str, int] = {}  # the indices of the loops

    def run(self, inputs: Mapping[str, Array], with_errors: bool) -> dict[str, Estimate]:
        held_bytes = (prod(map(len, held)) * self.bound.dtype(name).itemsize for name, held in self.held.items())
        require_host_memory(sum(held_bytes), "the reference's tensors")
        self.given, self.values, self.with_errors = set(inputs), dict(inputs), with_errors
        for name, held in self.held.items():
            shape, dtype = tuple(map(len, held)), self.bound.dtype(name).numpy
            self.values[name] = np.array(inputs[name][_grid(*held)]) if name in inputs else np.zeros(shape, dtype)
            if with_errors:
                self.errors[name] = np.zeros(shape)
        with np.errstate(all="ignore"):
            self._run(self.items, {})
        return {name: self._gather(name, np.ix_(*selection)) for name, selection in self.wanted.items()}

    def _trace(self, items: Sequence[Item]) -> None:
        """Finds what is needed. In a loop that can grow with each step, and is then taken to be the whole dimension."""
        for item in reversed(items):
            if not isinstance(item, Nest):
                if item.target in self.held:
                    self.points[item] = self._needed_points(item)
                continue
            for rounds in itertools.count():
                before = {name: list(map(len, held)) for name, held in self.held.items()}
                self._trace(item.body)
                if before == {name: list(map(len, held)) for name, held in self.held.items()}:
                    break
                for name, lengths in before.items() if rounds > 1 else ():
                    dims = zip(self.held[name], lengths, self.bound.shape(name), strict=True)
                    self.held[name] = tuple(held if len(held) == was else range(whole) for held, was, whole in dims)

    def _run(self, items: Sequence[Item], step: dict[str, Array]) -> None:
        for item in items:
            if isinstance(item, Nest):
                steps = range(*(int(self.bound.subscript_values(end, step).item()) for end in item.loop.bounds))
                for at in reversed(steps) if item.loop.is_reversed else steps:
                    self._run(item.body, step | {item.loop.index: np.array([at])})
            elif item in self.points:
                self._step = {index: each[0] for index, each in step.items()}
                self._run_statement(item, {x: each for x, each in self.points[item].items() if x not in step})

    def _run_statement(self, statement: Statement, points: _Points) -> None:
        if sliced_dims(statement):
            self._write_slice(statement, points)
        elif statement.scatter:
            self._scatter(statement, points)
        elif all(len(points[index]) for index in statement.indices):
            is_selection = statement.gives_position or statement.rank
            (self._select if is_selection else self._scatter if statement.bounds else self._execute)(statement, points)

    def _write_slice(self, statement: Statement, points: _Points) -> None:
        """A scatter that touches nothing else, so that a step's work does not grow with the number of steps."""
        assert statement.scatter
        name, grid = statement.target, _named_grid(points)
        if not all(map(len, points.values())):
            return
        value, *subscripts = self._evaluate(statement, statement.roots, grid)
        outside, place = self._outside(name, subscripts)
        if outside.any():
            raise IndexOutOfRange(lang.out_of_range_message(statement, statement.scatter))
        sliced = [(self.held[name][dim], place[dim].flat[:1]) for dim in sliced_dims(statement)]
        if all(len(_within(at, held)) and at.size for held, at in sliced):
            doubt = np.where(sum(each.slack for each in subscripts) > 0, np.inf, value.slack)
            self._store(statement, self._slots(name, place), Estimate(value.value, doubt))

    def _cost(self, statement: Statement, points: _Points) -> int:
        searched = {index: each for index, each in points.items() if index != statement.rank}
        steps = prod(len(points[index]) for index in statement.loop_indices) if statement.loops else 0
        if not statement.bounds:
            return prod(map(len, searched.values())) + steps * _TERMS_IN_A_STEP
        held = prod(map(len, self.held[statement.target]))
        return (
            likely_points(statement, self.bound.ranges(statement), searched) + (held + _TERMS_IN_A_STEP) * steps + held
        )

    def _needed_points(self, statement: Statement) -> _Points:
        """The index values at which a statement must run. What it reads there is needed from earlier ones."""
        ranks = [len(access.operands) for access in statement.accesses]
        if max(len(statement.ranges) - 1, len(statement.indices), *ranks) > _MAX_DIMENSIONS:
            raise statement.span.error("this has too many dimensions for the reference evaluator", "merge some of them")
        points: _Points = dict(self.bound.ranges(statement))
        box, left = self.bound.box(statement.target), _bare_indices(statement)
        for index, positions, dim in zip(left, self.held[statement.target], box, strict=True):
            if index and index not in statement.loop_indices:
                points[index] = _within(_shifted(positions, dim.start), points[index])
        for read in statement.reads:
            if read.tensor not in self.bound.program.inputs or read.tensor in self.bound.program.updated:
                touched = self._touched(read, points)
                self.held[read.tensor] = tuple(map(_union, touched, self.held.get(read.tensor, touched)))
        return points

    def _slots(self, tensor: str, place: tuple[Array, ...]) -> tuple[Array, ...]:
        """Where the elements at `place` are kept."""
        if tensor not in self.held:
            return place
        dims = zip(place, self.held[tensor], self.bound.shape(tensor), strict=True)
        return tuple(at if len(held) == length else _slot(at, held) for at, held, length in dims)

    def _touched(self, read: Read, points: _Points) -> tuple[_Positions, ...]:
        def along(subscript: Expr, dim: range) -> _Positions:
            if isinstance(subscript, lang.Index):
                return _within(points[subscript.name], dim)
            own = {index: points[index] for index in indices_in([subscript])}
            if reads_in([subscript]) or prod(map(len, own.values())) > _MAX_TRACED:
                return dim
            arrays = {index: _array(each) for index, each in own.items()}
            return _within(_distinct(self.bound.subscript_values(subscript, arrays)), dim)

        dims = zip(read.operands, self.bound.box(read.tensor), strict=True)
        return tuple(_shifted(along(subscript, dim), -dim.start) for subscript, dim in dims)

    def _execute(self, statement: Statement, points: _Points) -> None:
        name, reducer = statement.target, statement.reducer
        dtype = self.bound.dtype(name)
        inner = {index: points[index] for index in statement.reduced}
        count = prod(map(len, inner.values()))
        continues = self._continues(statement)
        for outer in _pieces({index: points[index] for index in statement.indices}, _POINTS_AT_ONCE // max(count, 1)):
            place = self._place(statement, outer)
            if reducer is None:
                result = self._terms(statement, outer)
            else:
                axes = tuple(range(len(outer), len(outer) + len(inner)))
                lost = self.shortened.get(statement, 0)
                parts = [
                    self._reduce(reducer, self._terms(statement, outer | piece), axes, count, dtype, lost)
                    for piece in (_pieces(inner, _POINTS_AT_ONCE) if count else ())
                ]
                identity = Estimate(np.array(reducer.identity(dtype), dtype.computed_as.numpy))
                result = self._combine(reducer, [self._gather(name, place) if continues else identity, *parts], dtype)
            self._store(statement, self._slots(name, place), result)

    def _place(self, statement: Statement, points: _Points) -> tuple[Array, ...]:
        """Of every combination of the left-hand indices' points, in the target."""
        dims = zip(statement.indices, self.bound.box(statement.target), strict=True)
        return _grid(*(_shifted(points[index], -dim.start) for index, dim in dims))

    def _select(self, statement: Statement, points: _Points) -> None:
        """`argmax`, `argmin` or the best K. Ragged ranges are taken one element at a time."""
        [index], rank = statement.reduced, statement.rank
        ranks = _array(points[rank]) if rank else np.array(0)
        rows = {each: points[each] for each in statement.indices if each != rank}
        for outer in _pieces(rows, 1 if statement.bounds else _POINTS_AT_ONCE // max(len(points[index]), 1)):
            terms, positions = self._row(statement, outer, index, points[index])
            found = ranking.best(statement, terms, positions, int(ranks.max()) + 1)
            shape, parts = (*map(len, outer.values()), *ranks.shape), (found.value, found.slack)
            value, error = (each[..., ranks].reshape(shape) for each in parts)
            if rank:
                value, error = (np.moveaxis(each, -1, statement.indices.index(rank)) for each in (value, error))
            place = self._place(statement, {**points, **outer})
            self._store(statement, self._slots(statement.target, place), Estimate(value, error))

    def _row(self, statement: Statement, outer: _Points, index: str, points: _Positions) -> tuple[Estimate, Array]:
        """The terms, with those of one element along the last axis, and their values of the reduced index."""
        shape = () if statement.bounds else tuple(map(len, outer.values()))
        terms, positions = [Estimate(np.zeros((*shape, 0), statement.value.dtype.numpy))], [np.zeros(0, np.int64)]
        for grid in self._grids(statement, outer | {index: points}, whole=outer):
            terms.append(self._evaluate(statement, [statement.value], grid)[0])
            positions.append(grid[index].ravel())
        return ranking.joined(terms), np.concatenate(positions)

    def _grids(self, statement: Statement, points: _Points, whole: Container[str] = ()) -> Iterator[Points]:
        """The points in pieces, whose arrays broadcast together. Unless it is ragged, no piece splits the `whole`."""
        if statement.bounds:

            def ends(bounds: Sequence[Expr], grid: Points) -> list[Array]:
                return [each.value for each in self._evaluate(statement, bounds, grid)]

            yield from ragged_points(statement, self.bound.ranges(statement), points, ends, _POINTS_AT_ONCE)
        elif all(map(len, points.values())):
            for piece in _pieces(
                {index: each for index, each in points.items() if index not in whole}, _POINTS_AT_ONCE
            ):
                yield _named_grid(points | piece)

    def _continues(self, statement: Statement) -> bool:
        return statement.start is Start.CONTENTS or (statement.start is Start.CALLER and statement.target in self.given)

    def _store(self, statement: Statement, slots: tuple[Array, ...], result: Estimate) -> None:
        name, dtype = statement.target, self.bound.dtype(statement.target)
        self.values[name][slots] = stored = numerics.cast(result.value, dtype)
        if self.with_errors:
            rounds = dtype.is_narrow or (dtype.is_float and statement.reducer in (Reducer.SUM, Reducer.PRODUCT))
            error = rounding.operation_error("cast", [result], stored, dtype) if rounds else result.error
            self.errors[name][slots] = 0 if error is None else error

    def _scatter(self, statement: Statement, points: _Points) -> None:
        """Also takes a statement with ragged ranges, whose points come as a list."""
        name, reducer, dtype = statement.target, statement.reducer or Reducer.ANY, self.bound.dtype(statement.target)
        bare = tuple(lang.Index(DType.INT64, (), index) for index in statement.indices)
        element = statement.scatter or Read(dtype, bare, name, statement.span)
        held = tuple(map(_array, self.held[name]))
        everywhere = np.ix_(*(np.arange(len(kept)) for kept in held))
        if statement.reducer and not self._continues(statement):
            cleared = everywhere if statement.scatter else self._slots(name, self._place(statement, points))
            self._store(statement, cleared, Estimate(np.array(reducer.identity(dtype), dtype.computed_as.numpy)))
        before = self.values[name].copy()
        start = Estimate(before[None], self.errors[name][None] if self.with_errors else None)  # of rank 1 at least
        totals = (Assignments if reducer is Reducer.ANY else Totals)(reducer, start, _widest(dtype), self.with_errors)
        # One at affine subscripts may become a product on tensor cores.
        lost = 0 if any(reads_in(element.operands)) else self.shortened.get(statement, 0)
        for grid in self._grids(statement, points):
            terms, *subscripts = self._evaluate(statement, [statement.value, *element.operands], grid)
            outside, place = self._outside(name, subscripts)
            if outside.any():
                raise IndexOutOfRange(lang.out_of_range_message(statement, element))
            if not before.size:
                continue
            slots, zeros = self._slots(name, place), np.zeros(terms.value.shape, np.int64)
            hits = [kept[slot] == at for kept, slot, at in zip(held, slots, place, strict=True)]
            if lost:
                terms = Estimate(terms.value, terms.slack + rounding.share_of_sizes(lost, terms, ()))
            totals.add(
                terms, [zeros, *slots], [zeros == 0, *hits], [np.array(False), *(x.slack > 0 for x in subscripts)]
            )
        result = totals.result(dtype.computed_as)
        self._store(statement, everywhere, Estimate(result.value[0], None if result.error is None else result.error[0]))
        if isinstance(totals, Assignments):  # the rest is not even rounded again
            self.values[name] = np.where(totals.is_written[0], self.values[name], before)

    def _reduce(
        self, reducer: Reducer, terms: Estimate, axes: tuple[int, ...], count: int, dtype: DType, lost: float = 0
    ) -> Estimate:
        wide = _widest(dtype)
        total = np.asarray(numerics.UFUNCS[reducer].reduce(terms.value.astype(wide, copy=False), axes, wide))
        if not self.with_errors:
            return Estimate(total)
        error = rounding.reduction_error(reducer, terms, axes, count, dtype.computed_as)
        if lost and count > 1:
            error = error + rounding.share_of_sizes(lost, terms, axes)
        return Estimate(total, error)

    def _combine(self, reducer: Reducer, parts: Sequence[Estimate], dtype: DType) -> Estimate:
        values = np.stack(np.broadcast_arrays(*(part.value.astype(_widest(dtype)) for part in parts)))
        errors = np.stack([np.broadcast_to(part.slack, values.shape[1:]) for part in parts])
        return self._reduce(reducer, Estimate(values, errors), (0,), 1, dtype)

    def _terms(self, statement: Statement, points: _Points) -> Estimate:
        """The right-hand side at every combination of the points."""
        return self._evaluate(statement, [statement.value], _named_grid(points))[0]

    def _evaluate(self, statement: Statement, roots: Sequence[Expr], grid: Points) -> list[Estimate]:
        reads, padding = statement.reads, dict[Read, Estimate]()

        def visit(node: Expr, operands: list[_Value]) -> _Value:
            estimates, faults = [each[0] for each in operands], [each[1] for each in operands]
            if isinstance(node, lang.Literal | lang.SizeValue):
                return Estimate(self.bound.constant(node)), None
            if isinstance(node, lang.Index):
                return Estimate(grid[node.name] if node.name in grid else np.array(self._step[node.name])), None
            if isinstance(node, Read):
                found, outside = self._read(node, estimates)
                if node.is_padded:
                    unsure = sum((each.slack for each in estimates), np.zeros(()))
                    padding[node] = Estimate(~outside, unsure if unsure.any() else None)
                elif outside.any():
                    faults.append(outside * (reads.index(node) + 1))
                return found, _any_fault(faults)
            if isinstance(node, lang.Pad):
                op, estimates, faults = "select", [padding[node.read], *estimates], [faults[0], None, faults[1]]
            else:
                assert isinstance(node, lang.Apply)
                op = node.op
            value = numerics.apply(op, [each.value for each in estimates], node.dtype)
            error = rounding.operation_error(op, estimates, value, node.dtype) if self.with_errors else None
            if lang.is_guard(node) or isinstance(node, lang.Pad):
                condition = estimates[0].value
                reached = (True, ~condition) if op == "or" else (True, condition, ~condition)
                faults = [None if f is None else f * mask for f, mask in zip(faults, reached, strict=False)]
            return Estimate(value, error), _any_fault(faults)

        values = [fold(root, visit) for root in roots]
        fault = _any_fault([fault for _, fault in values])
        if fault is not None and fault.any():
            raise IndexOutOfRange(lang.out_of_range_message(statement, reads[int(fault.max()) - 1]))
        shape = _shape_of(grid)
        self.terms_done += prod(shape) + _TERMS_IN_A_STEP * bool(statement.loops)
        self.progress(min(self.terms_done / max(self.terms, 1), 1))
        return [Estimate(np.broadcast_to(each.value, shape), each.error) for each, _ in values]

    def _outside(self, tensor: str, subscripts: Sequence[Estimate]) -> tuple[Array, tuple[Array, ...]]:
        """Where the subscripts are out of range, and positions that are 0 there."""
        outside, place = np.array(False), []
        for subscript, dim in zip(subscripts, self.bound.box(tensor), strict=True):
            bad = (subscript.value < dim.start) | (subscript.value >= dim.stop)
            position = subscript.value - dim.start if dim.start else subscript.value
            if bad.any():
                outside, position = outside | bad, np.where(bad, 0, position)
            place.append(position)
        return outside, tuple(place)

    def _read(self, read: Read, subscripts: Sequence[Estimate]) -> tuple[Estimate, Array]:
        if not self.values[read.tensor].size:
            return Estimate(np.zeros((), read.dtype.numpy)), np.array(True)
        outside, place = self._outside(read.tensor, subscripts)
        found = self._gather(read.tensor, place)
        for subscript in subscripts:
            if subscript.error is not None:
                found = Estimate(found.value, np.where(subscript.error > 0, np.inf, found.slack))
        return found, outside

    def _gather(self, tensor: str, place: tuple[Array, ...]) -> Estimate:
        place = self._slots(tensor, place)
        errors = np.asarray(self.errors[tensor][place]) if tensor in self.errors else None
        return Estimate(np.asarray(self.values[tensor][place]), errors if errors is not None and errors.any() else None)


def _bare_indices(statement: Statement) -> Sequence[str | None]:
    """The index that stands alone in each left-hand subscript."""
    if not statement.scatter:
        return statement.indices
    return [each.name if isinstance(each, lang.Index) else None for each in statement.scatter.operands]


def _widest(dtype: DType) -> np.dtype[np.generic]:
    return np.dtype(np.float64) if dtype.is_float else dtype.numpy


def _any_fault(faults: Sequence[Array | None]) -> Array | None:
    present = [np.asarray(fault) for fault in faults if fault is not None]
    return np.asarray(reduce(np.maximum, present)) if present else None


def _pieces(points: _Points, limit: int) -> Iterator[_Points]:
    """Splits a grid into grids of at most `limit` points."""
    if prod(map(len, points.values())) <= max(limit, 1):
        yield points
        return
    longest = max(points, key=lambda index: len(points[index]))
    middle = len(points[longest]) // 2
    for half in (points[longest][:middle], points[longest][middle:]):
        yield from _pieces(points | {longest: half}, limit)


def _array(positions: _Positions) -> Array:
    return np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions


def _grid(*dims: _Positions) -> tuple[Array, ...]:
    return np.ix_(*map(_array, dims))


def _named_grid(points: _Points) -> Points:
    return dict(zip(points, _grid(*points.values()), strict=True))


def _shape_of(grid: Points) -> tuple[int, ...]:
    """np.broadcast_shapes takes only 32 dimensions."""
    return tuple(map(max, zip(*(each.shape for each in grid.values()), strict=True)))


def _shifted(positions: _Positions, by: int) -> _Positions:
    return range(positions.start + by, positions.stop + by) if isinstance(positions, range) else positions + by


def _slot(at: Array, held: _Positions) -> Array:
    """Where each position is among those held. One that is not gets any slot."""
    return np.asarray(np.clip(at - held.start if isinstance(held, range) else held.searchsorted(at), 0, len(held) - 1))


def _within(positions: _Positions, others: _Positions) -> _Positions:
    if not isinstance(others, range):
        return np.intersect1d(_array(positions), others, assume_unique=True)
    return positions[bisect_left(positions, others.start) : bisect_left(positions, others.stop)]


def _union(a: _Positions, b: _Positions) -> _Positions:
    for whole, part in (a, b), (b, a):
        if not len(part) or (isinstance(whole, range) and whole.start <= part[0] and part[-1] < whole.stop):
            return whole
    return _distinct(np.concatenate([_array(a), _array(b)]))


def _distinct(values: Array) -> Array:
    """np.unique hashes integers, which takes a hundred times as long for these, and holds the GIL."""
    ordered = np.sort(values, None, "stable")
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])
