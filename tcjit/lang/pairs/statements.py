"""A program whose complex tensors have become real ones, with a last dimension of 2."""

from collections.abc import Iterator, MutableMapping
from dataclasses import replace
from functools import reduce

from tcjit.lang.dtypes import DType
from tcjit.lang.loops import declare, index, value_of
from tcjit.lang.pairs.values import PART, Pair, as_real, at_zero, lowered, op, product
from tcjit.lang.program import (
    Apply,
    Expr,
    Literal,
    Loop,
    Program,
    Reducer,
    SizeValue,
    Start,
    Statement,
    Tensor,
    indices_in,
    substituted,
)
from tcjit.lang.sizes import Range, Size
from tcjit.support.graph import walk

_TWO = Range(Size.of(0), Size.of(2))
_SUMMED_PART = "half.of"
_MOST_FACTORS = 16  # that are regrouped
_Tensors = MutableMapping[str, Tensor]


def with_pairs(program: Program) -> Program:
    nodes = walk(root for each in program.statements for root in (*each.roots, *each.ends))
    if not any(x.dtype.is_complex for x in program.tensors.values()) and not any(x.dtype.is_complex for x in nodes):
        return program
    tensors = dict(program.tensors)
    summing = [each for statement in program.statements for each in _without_product(statement, tensors)]
    apart = [each for statement in summing for each in _without_own_reads(statement, tensors)]
    statements = tuple(_real_statement(each, tensors[each.target]) for each in apart)
    pairs = {name: Tensor(name, x.dtype.part, (*x.box, _TWO)) for name, x in tensors.items() if x.dtype.is_complex}
    return replace(program, tensors=tensors | pairs, statements=statements, pairs=frozenset(pairs))


def _without_product(statement: Statement, tensors: _Tensors) -> Iterator[Statement]:
    """No reducer of real numbers gives a complex product, so it is a loop."""
    target = tensors[statement.target]
    if statement.reducer is not Reducer.PRODUCT or not target.dtype.is_complex:
        yield statement
        return
    if statement.scatter or statement.bounds:
        message = "a product of complex numbers cannot scatter, or have a ragged range"
        raise statement.span.error(message, "multiply in a 'for' loop, or in a recurrence: 'pad(y(t - 1), 1) * z(t)'")
    if statement.start is Start.CALLER:
        raise statement.span.error("a product of complex numbers cannot continue from 'out='", "write *=!")
    kept = {name: found for name, found in statement.ranges.items() if name not in statement.reduced}
    plain = replace(statement, reduced=(), ranges=kept, reducer=None, start=Start.IDENTITY)
    place, one = list(map(index, statement.indices)), Literal(target.dtype, (), 1.0)
    total = declare(tensors, replace(target, box=tuple(kept[name] for name in statement.indices)), "product")
    loops = tuple(_loop(statement, name) for name in statement.reduced)
    first = value_of(target, place, statement) if statement.start is Start.CONTENTS else one
    yield replace(plain, target=total.name, value=first)
    so_far = value_of(total, place, statement)
    step = op("mul", so_far, statement.value)
    yield replace(plain, target=total.name, value=step, ranges=statement.ranges, loops=(*statement.loops, *loops))
    if statement.start is Start.IDENTITY and total.box != target.box:  # `!` fills all of it
        names = tuple(f"dim{dim}.of" for dim in range(len(target.box)))
        whole = {each.index: each.hull for each in statement.loops} | dict(zip(names, target.box, strict=True))
        yield replace(plain, indices=names, ranges=whole, value=one)
    yield replace(plain, value=so_far)


def _loop(statement: Statement, name: str) -> Loop:
    hull = statement.ranges[name]
    return Loop(statement.span, name, (SizeValue(DType.INT64, (), hull.lo), SizeValue(DType.INT64, (), hull.hi)), hull)


def _without_own_reads(statement: Statement, tensors: _Tensors) -> Iterator[Statement]:
    """A tensor may read itself only where it writes, which one part of it does not."""
    target = tensors[statement.target]
    if not target.dtype.is_complex or all(read.tensor != target.name for read in statement.reads):
        yield statement
        return
    box = tuple(statement.ranges[name] for name in statement.indices)
    value = declare(tensors, replace(target, box=box), "value")
    yield replace(statement, target=value.name, reducer=None, start=Start.IDENTITY)
    yield replace(statement, value=value_of(value, list(map(index, statement.indices)), statement))


def _real_statement(statement: Statement, target: Tensor) -> Statement:
    bounds = {name: (as_real(lo), as_real(hi)) for name, (lo, hi) in statement.bounds.items()}
    scatter = statement.scatter and as_real(statement.scatter)
    real = replace(statement, value=as_real(statement.value), bounds=bounds, scatter=scatter)  # type: ignore[arg-type]
    if not target.dtype.is_complex:
        return real
    real = replace(real, indices=(*real.indices, PART), ranges={**real.ranges, PART: _TWO})
    if real.reducer is Reducer.SUM and real.reduced and not real.scatter and (term := _bilinear(statement.value)):
        return replace(
            real, value=term, reduced=(*real.reduced, _SUMMED_PART), ranges={**real.ranges, _SUMMED_PART: _TWO}
        )
    return real


def _bilinear(term: Expr) -> Expr | None:
    """`a * b` is `real(a) * b + imag(a) * (i * b)`. As a sum over the parts of `a`, it is a real matrix product."""
    if isinstance(term, Apply) and term.op == "div" and not (divisor := _pair(term.operands[1])).im:
        return (dividend := _bilinear(term.operands[0])) and op("div", dividend, divisor.re)
    factors = _factors(term)
    used, pairs = [set(indices_in([each])) for each in factors], list(map(_pair, factors))
    candidates = [at for at, each in enumerate(pairs) if each.im]
    if len(candidates) < 2:
        return None
    largest = max(candidates, key=lambda at: len(used[at]))  # the other one is doubled
    others = [at for at in range(len(pairs)) if not used[at] <= used[largest]]
    if not any(pairs[at].im for at in others):
        others.append(next(at for at in reversed(candidates) if at != largest))
    a = reduce(product, (each for at, each in enumerate(pairs) if at not in others))
    b = reduce(product, (pairs[at] for at in others))
    turned = at_zero(_SUMMED_PART, b.part, at_zero(PART, op("neg", b.imag), b.re))
    return op("mul", substituted(a.part, {PART: index(_SUMMED_PART)}), turned)


def _factors(term: Expr) -> list[Expr]:
    found, waiting = list[Expr](), [term]
    while waiting and len(found) + len(waiting) < _MOST_FACTORS:
        node = waiting.pop()
        if isinstance(node, Apply) and node.op == "mul":
            waiting += reversed(node.operands)
        else:
            found.append(node)
    return [*found, *reversed(waiting)]


def _pair(value: Expr) -> Pair:
    found = lowered(value)
    assert isinstance(found, Pair)
    return found
