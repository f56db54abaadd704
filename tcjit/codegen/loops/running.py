"""Running reductions, such as `c(t) +=! x(k) where k in 0:t + 1`, as loops that take one new term in each step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

from tcjit.codegen.loops.motion import moved
from tcjit.codegen.loops.statements import Setting, apply, assignment, constant, size, zero
from tcjit.codegen.translate.definitions import AFFORDABLE_EXCESS
from tcjit.lang.affine import form_of
from tcjit.lang.check.promotion import convert
from tcjit.lang.dtypes import DType
from tcjit.lang.loops import Nest, declare, in_loops, index, nested, value_of
from tcjit.lang.program import (
    Apply,
    Expr,
    Literal,
    Loop,
    Read,
    Reducer,
    Start,
    Statement,
    Tensor,
    indices_in,
    reads_in,
    substituted,
)
from tcjit.lang.sizes import Range, Size

_MAX_MASKED_TERMS = 128  # so few can fuse with their neighbours, as a loop cannot


@dataclass(frozen=True)
class _Run:
    """The element at `step` has the terms in `terms` up to `step + shift`, or from there on if it `is_reversed`."""

    step: str
    term: str
    shift: Size
    is_reversed: bool
    terms: Range


def as_loop(statement: Statement, setting: Setting) -> list[Statement]:
    """The statement itself, unless it is a running reduction."""
    unmasked = _unmasked(statement, setting)
    return _in_steps(unmasked, setting) or _nested_runs(unmasked, setting) or [statement]


def _nested_runs(statement: Statement, setting: Setting) -> list[Statement]:
    """A reduction around a running one: a summed-area table, or linear attention."""
    is_plain = not (statement.loops or statement.scatter or statement.rank or statement.gives_position)
    if not (is_plain and statement.reducer):
        return []
    for ragged in statement.bounds:
        trial = replace(setting, tensors=dict(setting.tensors))
        if not (parts := _without_run(statement, ragged, trial)) or not (steps := _in_steps(parts[0], trial)):
            continue
        found = [*steps, *as_loop(parts[1], trial)]
        is_small = trial.nbytes(parts[0].target) <= AFFORDABLE_EXCESS * setting.data_bytes
        if is_small or _is_one_loop(found, trial):
            setting.tensors.update(trial.tensors)
            return found
    return []


def _without_run(statement: Statement, ragged: str, setting: Setting) -> tuple[Statement, Statement] | None:
    """The reduction over one range by itself, and the statement that reads it."""
    bounds = {name: ends for name, ends in statement.bounds.items() if name != ragged}
    pair = {ragged, *indices_in(statement.bounds[ragged])}
    others = {*bounds, *indices_in(end for ends in bounds.values() for end in ends)}
    if len(pair) != 2 or len(summed := pair & {*statement.reduced}) != 1 or pair & others:
        return None
    is_sum = statement.reducer is Reducer.SUM and statement.value.dtype.is_float
    factors = list(_parts(statement.value, "mul")) if is_sum else [statement.value]
    inner = [each for each in factors if summed & {*indices_in([each])}]
    if not inner or (bounds and not all(_is_in_range(read, statement, setting) for read in reads_in(inner))):
        return None
    used = pair | {*indices_in(inner)}
    kept = tuple(name for name in (*statement.indices, *statement.reduced) if name in used - summed)
    box = tuple(statement.ranges[name] for name in kept)
    sums = declare(setting.tensors, Tensor(statement.target, statement.value.dtype, box), "inner")
    ranges = {name: each for name, each in statement.ranges.items() if name in used}
    value, own = reduce(partial(apply, "mul"), inner), {ragged: statement.bounds[ragged]}
    first = Statement(
        statement.span, sums.name, kept, (*summed,), ranges, statement.reducer, Start.IDENTITY, value, bounds=own
    )
    if not (run := _run_of(first, setting)):
        return None
    outer = [each for each in factors if each not in inner]
    term = reduce(partial(apply, "mul"), [*outer, value_of(sums, list(map(index, kept)), statement)])
    if outer:  # they may be infinite where the range is empty
        newest, lo, hi = apply("add", index(run.step), size(run.shift)), size(run.terms.lo), size(run.terms.hi)
        reaches = apply("lt", newest, hi) if run.is_reversed else apply("ge", newest, lo)
        term = apply("select", apply("and", reaches, apply("lt", lo, hi)), term, zero(term.dtype))
    return first, replace(
        statement,
        reduced=tuple(name for name in statement.reduced if name not in summed),
        ranges={name: each for name, each in statement.ranges.items() if name not in summed},
        value=term,
        bounds=bounds,
    )


def _is_in_range(read: Read, statement: Statement, setting: Setting) -> bool:
    """Over the hulls of the ragged indices, and not only their ranges."""
    pairs = zip(read.operands, setting.tensors[read.tensor].box, strict=True)
    return all(setting.lengths.stays_within(each, statement.ranges, dim) for each, dim in pairs)


def _is_one_loop(statements: list[Statement], setting: Setting) -> bool:
    """Whether the last will move into the only loop, so that no array of all steps is needed."""
    items = moved(nested(statements), replace(setting, tensors=dict(setting.tensors)))
    return [each for each in items if isinstance(each, Nest)] == items[-1:]


def _unmasked(statement: Statement, setting: Setting) -> Statement:
    """With a mask such as `k <= t ? x(k) : 0` as the range of `k`."""
    value, reducer = statement.value, statement.reducer
    if not (reducer and isinstance(value, Apply) and value.op == "select") or statement.bounds:
        return statement
    test, term, otherwise = value.operands
    is_mask = constant(otherwise) == reducer.identity(value.dtype) and not statement.gives_position
    if not (is_mask and isinstance(test, Apply) and test.op in ("lt", "le", "gt", "ge")):
        return statement
    less, more = test.operands[:: 1 if test.op in ("lt", "le") else -1]
    gap = apply("add", apply("sub", more, less), size(int(test.op in ("le", "ge"))))  # above 0 where the test holds
    form = form_of(gap) if less.dtype is DType.INT64 else None
    strides = {part: stride.constant for part, stride in form.parts} if form else {}
    long = [each for each in statement.reduced if setting.points([statement.ranges[each]]) > _MAX_MASKED_TERMS]
    for name in (each for each in long if strides.get(each) in (1, -1)):
        rest, own = substituted(gap, {name: size(0)}), statement.ranges[name]
        lo, hi = size(own.lo), size(own.hi)
        if strides[name] == 1:
            return replace(statement, value=term, bounds={name: (apply("max", lo, apply("sub", size(1), rest)), hi)})
        return replace(statement, value=term, bounds={name: (lo, apply("min", hi, rest))})
    return statement


def _in_steps(statement: Statement, setting: Setting) -> list[Statement]:
    is_plain = not (statement.loops or statement.scatter or statement.rank) and len(statement.bounds) == 1
    if not (run := _run_of(statement, setting) if is_plain and statement.reducer else None):
        return []
    value, factors = statement.value, list[tuple[str, Expr]]()
    while found := _factor_of(value, statement, run):
        value, factors = found[0], [found[1:], *factors]
    steps, holds = statement.ranges[run.step], setting.lengths.holds
    newest = Range(steps.lo + run.shift, steps.hi + run.shift)
    is_guarded = not (holds(newest.lo - run.terms.lo) and holds(run.terms.hi - newest.hi))
    earlier = run.terms.intersect(Range(newest.hi, run.terms.hi) if run.is_reversed else Range(run.terms.lo, newest.lo))
    is_irregular = is_guarded or (statement.gives_position and holds(earlier.length - 1))
    if run.step in indices_in([value]) or (is_irregular and (factors or statement.gives_position)):
        return []

    kept = [each for each in statement.indices if each in indices_in([value])]
    ends = size(steps.lo), size(steps.hi)
    loops = (Loop(statement.span, run.step, ends, steps, run.is_reversed),)
    state = _State(replace(statement, value=value, bounds={}), kept, loops, setting)
    position = apply("add", index(run.step), size(run.shift))
    exists = apply("and", apply("ge", position, size(run.terms.lo)), apply("lt", position, size(run.terms.hi)))
    term = state.term(run.term, position, exists if is_guarded else None)
    total = state.position(term, position) if statement.gives_position else state.total(term, run.term, earlier)

    stacked = [each for each in statement.indices if each in (*kept, run.step)]
    box = tuple(statement.ranges[each] for each in stacked)
    stack = declare(setting.tensors, Tensor(statement.target, total.dtype, box), "running")
    state.body += in_loops(assignment(statement, stack, stacked, total, ()), loops, setting.tensors)
    result = value_of(stack, list(map(index, stacked)), statement)
    for op, factor in factors:
        result = apply(op, result, factor)
    ranges = {each: statement.ranges[each] for each in statement.indices}
    reducer = None if statement.start is Start.IDENTITY else statement.reducer
    last = Statement(statement.span, statement.target, statement.indices, (), ranges, reducer, statement.start, result)
    return [*state.first, *state.body, last]


def _run_of(statement: Statement, setting: Setting) -> _Run | None:
    [(ragged, bounds)], holds = statement.bounds.items(), setting.lengths.holds
    lower, upper = ([form_of(each) for each in _parts(end, op)] for end, op in zip(bounds, ("max", "min"), strict=True))
    lows, highs = list(filter(None, lower)), list(filter(None, upper))
    moving = [form for form in lows + highs if form.parts]
    if len(lows + highs) < len(lower + upper) or len(moving) != 1 or len(moving[0].parts) != 1:
        return None
    [(other, stride)], offset, is_upper = moving[0].parts, moving[0].offset, moving[0] in highs
    is_one_reduced = (other in statement.reduced) != (ragged in statement.reduced)
    if not (isinstance(other, str) and stride.constant == 1 and is_one_reduced):
        return None
    if not all(holds(statement.ranges[each].length - 1) for each in statement.ranges if each != ragged):
        return None
    lo = reduce(Size.max, (form.extremes(statement.ranges)[0] for form in lows))
    hi = reduce(Size.min, (form.extremes(statement.ranges)[1] for form in highs))
    if ragged in statement.reduced:
        return _Run(other, ragged, offset - is_upper, not is_upper, Range(lo, hi))
    hull = statement.ranges[ragged]
    narrowing = [hull.lo - x.offset for x in lows if not x.parts] + [x.offset - hull.hi for x in highs if not x.parts]
    is_whole = all(map(holds, [*narrowing, lo - hull.lo, hull.hi - hi, hull.length - 1]))
    return _Run(ragged, other, -offset + is_upper, is_upper, statement.ranges[other]) if is_whole else None


def _parts(end: Expr, op: str) -> Iterator[Expr]:
    if isinstance(end, Apply) and end.op == op:
        yield from (part for each in end.operands for part in _parts(each, op))
    else:
        yield end


def _factor_of(value: Expr, statement: Statement, run: _Run) -> tuple[Expr, str, Expr] | None:
    """What is left of a sum's term without a factor or a divisor of the whole element, and that."""
    if not isinstance(value, Apply) or not value.dtype.is_float or statement.reducer is not Reducer.SUM:
        return None
    for rest, factor in [value.operands, value.operands[::-1]][: {"mul": 2, "div": 1}.get(value.op, 0)]:
        if run.step in (used := indices_in([factor])) and set(used).isdisjoint(statement.reduced):
            return rest, value.op, factor
    return None


class _State:
    """The statements that start and update what the loop carries, which has a dimension for each `kept` index."""

    def __init__(self, statement: Statement, kept: list[str], loops: tuple[Loop, ...], setting: Setting) -> None:
        assert statement.reducer
        self.statement, self.kept, self.loops, self.setting = statement, kept, loops, setting
        self.reducer, self.dtype = statement.reducer, statement.value.dtype
        self.identity = Literal(self.dtype, (), self.reducer.identity(self.dtype))
        self.first: list[Statement] = []
        self.body: list[Statement] = []

    def _new(self, role: str, dtype: DType) -> tuple[Tensor, Expr]:
        box = tuple(self.statement.ranges[each] for each in self.kept)
        tensor = declare(self.setting.tensors, Tensor(self.statement.target, dtype, box), role)
        return tensor, value_of(tensor, list(map(index, self.kept)), self.statement)

    def _write(self, tensor: Tensor, value: Expr, loops: tuple[Loop, ...]) -> Statement:
        return assignment(self.statement, tensor, self.kept, value, loops)

    def _reducing(self, write: Statement, ranges: dict[str, Range]) -> Statement:
        return replace(write, reducer=self.reducer, reduced=tuple(ranges), ranges={**write.ranges, **ranges})

    def term(self, name: str, position: Expr, exists: Expr | None) -> Expr:
        value = substituted(self.statement.value, {name: position})
        tensor, element = self._new("term", self.dtype)
        write = self._write(tensor, apply("select", exists, value, self.identity) if exists else value, self.loops)
        others = {each: self.statement.ranges[each] for each in self.statement.reduced if each != name}
        self.body.append(self._reducing(write, others) if others else write)
        return element

    def total(self, term: Expr, name: str, earlier: Range) -> Expr:
        """A float sum or product is carried in 64 bits, since it could not be cut into blocks."""
        drifts = self.dtype.is_float and self.reducer in (Reducer.SUM, Reducer.PRODUCT)
        tensor, element = self._new("total", DType.FLOAT64 if drifts else self.dtype)
        first = self._write(tensor, convert(self.identity, tensor.dtype), ())
        if self.setting.lengths.holds(earlier.length - 1):
            ranges = {each: self.statement.ranges[each] for each in self.statement.reduced} | {name: earlier}
            first = self._reducing(replace(first, value=convert(self.statement.value, tensor.dtype)), ranges)
        self.first.append(first)
        update = self._write(tensor, convert(term, tensor.dtype), self.loops)
        self.body.append(replace(update, reducer=self.reducer, start=Start.CONTENTS))
        return convert(element, self.dtype)

    def position(self, term: Expr, position: Expr) -> Expr:
        """The lower position wins a tie, and NaN comes first."""
        (extreme, best), (place, at) = self._new("best", self.dtype), self._new("at", DType.INT64)
        new, old = (convert(each, DType.INT32) if self.dtype is DType.BOOL else each for each in (term, best))
        is_nan, order = apply("ne", new, new), "g" if self.reducer is Reducer.MAX else "l"
        if (loop := self.loops[0]).is_reversed:
            wins = apply("or", apply(f"{order}e", new, old), is_nan)
        else:
            wins = apply("or", apply(f"{order}t", new, old), apply("and", is_nan, apply("eq", old, old)))
        start = substituted(position, {loop.index: size(loop.hull.hi - 1 if loop.is_reversed else loop.hull.lo)})
        self.first += [self._write(extreme, self.identity, ()), self._write(place, start, ())]
        for tensor, values in ((place, (position, at)), (extreme, (term, best))):
            self.body.append(self._write(tensor, apply("select", wins, *values), self.loops))
        return at
