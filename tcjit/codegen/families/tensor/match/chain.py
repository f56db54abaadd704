"""Recognising a chain: products, reductions along their rows, and perhaps more products, all in one pass.

A sum whose terms hold `exp(c * (x - M))`, where `M` comes from an earlier reduction along the same row, seems to need
two passes. It equals `exp(c * (m - M))` times the sum with `m` in place of `M`, for any `m`. So the pass takes for `m`
the largest `x` so far, rescales its sums whenever that grows, and leaves the first factor to the epilogue.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

from tcjit.codegen.families.tensor.match import operands
from tcjit.codegen.families.tensor.match.contraction import Contraction, Pool, Products
from tcjit.codegen.families.tensor.match.factors import ONE, constant_value, factors, product, summands, total
from tcjit.codegen.families.tensor.match.formats import FRACTION_IN_HALVES, Split, piece_pairs
from tcjit.codegen.families.tensor.match.operands import Operand, Product, Side, axes_in, piece_count, scale_of
from tcjit.codegen.families.tensor.match.precision import Typed, exact_type, in_pieces, needs_two_pieces_only
from tcjit.codegen.fusion.inlining import reductions
from tcjit.codegen.fusion.stages import separate
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir import pairs
from tcjit.codegen.ir.expr import Expr, Op, Reduce, Var
from tcjit.codegen.ir.guards import guarded, unguarded
from tcjit.codegen.ir.stage import Reduction, Sweep, label
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.support.graph import walk

_MAX_REDUCTIONS, _MAX_SECOND_PRODUCTS = 8, 2
_FEW_ROWS = 256
_MAX_PADDING = 4  # of a product's depth, to that of the deepest
_F32 = DType.FLOAT32
_LOWEST = al.const(-math.inf, _F32)


@dataclass(frozen=True)
class Weight:
    """`value` stands for `exp(rate * (x - m))`, where `m` is the running result of `top`, and `x` its term."""

    value: Var
    top: Reduction
    rate: Expr  # never negative

    def ratio(self, old: Expr, new: Expr) -> Expr:
        """What turns a sum that is relative to `old` into one that is relative to `new`."""
        return al.op("exp", product([al.op("sub", al.rounded(old), al.rounded(new)), self.rate]))


@dataclass(frozen=True)
class SecondProduct:
    """The sum along the row of `left` times `factor`, which `rights` hold. `left` is `split`, or else rounded.

    Where `guard` fails, `left` is 0 and the term does not count, even if `factor` is not finite.
    """

    result: Var
    left: Expr
    split: Split | None
    factor: Expr
    rights: tuple[Operand, ...]
    scale: float  # undoes those of the splits
    guard: Expr = al.TRUE

    @property
    def right(self) -> Operand:
        return self.rights[0]

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return piece_pairs(self.split.count if self.split else 1, piece_count(self.rights))


@dataclass(frozen=True)
class Chain(Contraction):
    """A fused pass with online softmax, as in attention: the first products, and what is reduced along their rows."""

    reductions: tuple[Reduction, ...]
    weights: tuple[Weight, ...]
    seconds: tuple[SecondProduct, ...]
    outputs: Side  # the columns of the second products

    @property
    def batch(self) -> Side:
        return Side(tuple(axis for axis in self.epilogue.axes if axis not in self.rows.axes + self.outputs.axes))

    @property
    def sides(self) -> list[tuple[Operand, ...]]:
        return list(dict.fromkeys([*super().sides, *(each.rights for each in self.seconds)]))

    def map(self, change: Callable[[Operand], Sequence[Operand]]) -> Self:
        seconds = (replace(each, rights=tuple(new for x in each.rights for new in change(x))) for each in self.seconds)
        return replace(super().map(change), seconds=tuple(seconds))

    @property
    def has_pieces(self) -> bool:
        return self.is_split or any(each.scale != 1 for each in self.seconds)

    @property
    def has_guard(self) -> bool:
        return any(each.guard is not al.TRUE for each in self.seconds)

    @property
    def checks_each_turn(self) -> bool:
        """Whether the second products start afresh at each turn, and are taken again if they are not finite.

        That takes more registers. But with few rows, a pass that looks at the operand first would double the traffic.
        """
        return any(each.scale != 1 for each in self.seconds) or (self.has_guard and self.rows.extent <= _FEW_ROWS)

    @property
    def terms(self) -> dict[Var, Expr]:
        """What each result takes from a point of the first products."""
        return {each.result: each.term for each in self.reductions} | {each.result: each.left for each in self.seconds}

    def weight_of(self, result: Var) -> Weight | None:
        used = al.variables([self.terms[result]])
        return next((each for each in self.weights if each.value in used), None)


class _NoChain(Exception):
    pass


def as_chain(epilogue: Sweep, tf32: bool) -> Chain | None:
    """`epilogue` still has its reductions inside its values."""
    nodes = list(walk(epilogue.values))
    along_rows = [node for node in nodes if isinstance(node, Reduce) and reductions(node.operands[0])]
    if not 0 < len(along_rows) <= _MAX_REDUCTIONS:
        return None
    try:
        return _Finder(epilogue, along_rows, tf32).chain()
    except _NoChain:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _NoChain


def _renamed(node: Reduce, term: Expr, axes: Sequence[Var]) -> Expr:
    _require(list(map(al.length, node.axes)) == list(map(al.length, axes)))
    return al.substitute(term, dict(zip(node.axes, axes, strict=True)))


def _padded(node: Reduce, depth: Sequence[Var]) -> Expr:
    """Its term along `depth`. A somewhat shorter sum, as over the rotated part of a head, goes on with zeros."""
    [axis, *others], length = node.axes, al.length(node.axes[0])
    if others or depth[1:] or not (length.hi < al.length(depth[0]).lo <= _MAX_PADDING * length.lo):
        return _renamed(node, node.operands[0], depth)
    term = al.substitute(node.operands[0], {axis: al.confine(depth[0], length)})
    return guarded([al.compare("lt", depth[0], length)], term)


def _like(axes: Sequence[Var], mark: str) -> tuple[Var, ...]:
    return tuple(al.counter(f"{label(axis.name)}@{mark}{at}", al.length(axis)) for at, axis in enumerate(axes))


class _Finder:
    """Matches reductions along rows to a Chain, one after another, or raises _NoChain."""

    def __init__(self, epilogue: Sweep, along_rows: Sequence[Reduce], tf32: bool) -> None:
        self.epilogue, self.along_rows, self.tf32 = epilogue, along_rows, tf32
        self.columns = _like(along_rows[0].axes, "column")
        deepest = max(
            reductions(along_rows[0].operands[0]),
            key=lambda node: not reductions(node.operands[0]) and al.points(node.axes),
        )
        self.depth = _like(deepest.axes, "depth")
        self.products = Products((*epilogue.axes, *self.columns), self.depth, self.columns[-1], tf32)
        self.values: dict[Expr, Expr] = {}  # of the reductions along rows, once the pass is over
        self.reductions: dict[tuple[Reducer, Expr], Reduction] = {}
        self.weights: dict[tuple[Reduction, Expr], Weight] = {}
        self.wide: dict[Expr, Var] = {}  # the terms of sums that have axes of their own
        self.guards: dict[Var, Expr] = {}  # of those sums
        self.faults: list[Expr] = []
        self.exponentials = 0  # in the term at hand

    def chain(self) -> Chain:
        for node in self.along_rows:  # each comes after those that it uses
            earlier = [inner for inner in reductions(node) if inner in self.values]
            _require(axes_in(earlier).isdisjoint(node.axes))
            term = self._with_products(_renamed(node, self._known(node.operands[0]), self.columns))
            self.values[node] = self._reduction(node.reducer, self._unchecked(term))
        epilogue = self.epilogue.map(self._known)
        products = self.products.finish()
        if not products or products[0].result.dtype is not _F32 or any(map(reductions, epilogue.values)):
            raise _NoChain
        _require(set(products[0].right.lines.axes) >= set(self.columns))
        values, _, fault = separate([each.value for each in epilogue.writes], "")
        writes = (replace(each, value=value) for each, value in zip(epilogue.writes, values, strict=True))
        return self._with_faults(self._assemble(products, replace(epilogue, writes=tuple(writes), fault=fault)))

    def _unchecked(self, term: Expr) -> Expr:
        [value], _, fault = separate([term], "")
        self.faults.append(fault)
        return value

    def _with_faults(self, chain: Chain) -> Chain:
        """A check that belongs to no operand becomes one more reduction along the row."""
        _require(not any(self._is_late(each) or self._has_products(each) for each in self.faults))
        epilogue, checking, unplaced = operands.place_faults(self.faults, chain.epilogue, chain.operands)
        _require(axes_in(unplaced).isdisjoint([*self.depth, *chain.outputs.axes]))
        fault = reduce(al.maximum, (al.cast(self._greatest(each), DType.INT32) for each in unplaced), epilogue.fault)
        chain = chain.map(lambda each: [checking[each]])
        return replace(chain, reductions=tuple(self.reductions.values()), epilogue=replace(epilogue, fault=fault))

    def _known(self, value: Expr) -> Expr:
        return al.rewrite([value], self.values.get)[0]

    def _with_products(self, term: Expr) -> Expr:
        def rule(_: Expr, node: Expr) -> Expr:
            if not isinstance(node, Reduce):
                return node
            inner = self._unchecked(_padded(node, self.depth))
            _require(node.reducer is Reducer.SUM and not self._is_late(inner) and not self._has_products(inner))
            if (found := self.products.sum_of(inner)) is None:
                raise _NoChain
            return found

        return al.rewrite([term], rule)[0]

    def _has_products(self, value: Expr) -> bool:
        return not al.variables([value]).isdisjoint(self.products.results)

    def _is_late(self, value: Expr) -> bool:
        """Whether it is only known once the pass is over."""
        results = {each.result for each in self.reductions.values()} | set(self.wide.values())
        return not al.variables([value]).isdisjoint(results)

    def _varies(self, value: Expr) -> bool:
        has_columns = not al.variables([value]).isdisjoint(self.columns)
        return has_columns or self._has_products(value) or self._has_weights(value)

    def _add(self, reducer: Reducer, term: Expr) -> Reduction:
        _require(not self._is_late(term))
        result = al.variable(f"{reducer.name.lower()}@row{len(self.reductions)}", term.dtype)
        return self.reductions.setdefault((reducer, term), Reduction(result, reducer, term))

    def _greatest(self, natural: Expr) -> Expr:
        """Unsigned, so that a term of 0 changes nothing and can be skipped."""
        return self._add(Reducer.MAX, al.cast(natural, DType.UINT32)).result

    def _reduction(self, reducer: Reducer, term: Expr) -> Expr:
        if reducer is Reducer.SOFTMAX:
            top = self._reduction(Reducer.MAX, value := pairs.first(term))
            weighted = product([al.op("exp", al.op("sub", value, top)), pairs.second(term)])
            return pairs.pair(top, self._reduction(Reducer.SUM, weighted))
        if reducer is Reducer.MAX and term.dtype is _F32:
            bare, scale = _without_scale(term)
            return product([self._add(reducer, bare).result, scale])
        if reducer is not Reducer.SUM or term.dtype is not _F32:
            return self._add(reducer, term).result
        self.exponentials = 0
        inside, outside = self._split(term, al.TRUE)
        term = product(inside)
        _require(self.exponentials <= 1)  # rescaling takes the sum to be linear in its weight
        if not self._output_axes(term):
            return product([self._add(reducer, term).result, *outside])
        term, tests = unguarded(term)
        if tests:  # they can only zero the left factor
            left, right = self._second_factors(term)
            _require(axes_in(tests).isdisjoint(self._output_axes(term)))
            _require(not any(map(self._has_products, tests)))
            term = product([guarded(tests, product(left)), *right])
        if not exact_type(*self._second_factors(term)):  # a scale must not make an operand of 16 bits wider
            outside += [each for each in factors(term) if not self._varies(each)]
            term = product(each for each in factors(term) if self._varies(each))
        result = self.wide.setdefault(term, al.variable(f"sum@wide{len(self.wide)}", _F32))
        _require(self.guards.setdefault(result, al.both(*tests)) is al.both(*tests))
        return product([result, *outside])

    def _split(self, term: Expr, guard: Expr) -> tuple[list[Expr], list[Expr]]:
        """The factors that the pass can compute, and those that wait for its end. They count where `guard` holds."""
        inside, outside = list[Expr](), list[Expr]()
        for factor in factors(term):
            match factor:
                case _ if not self._is_late(factor):
                    inside.append(factor)
                case _ if not self._varies(factor):
                    outside.append(factor)
                case Op(name="cast", operands=(Op(name="cast", operands=(unrounded,)) as half,)) if half.dtype.is_half:
                    early, late = self._split(unrounded, guard)
                    inside.append(al.cast(al.cast(product(early), half.dtype), _F32))
                    outside += late
                case Op(name="exp" | "exp2" as name, operands=(exponent,)) if factor.dtype is _F32:
                    unit = ONE if name == "exp" else al.const(math.log(2), _F32)
                    weight, correction = self._weight(exponent, unit, guard)
                    self.exponentials += 1
                    inside.append(weight.value)
                    outside.append(correction)
                case Op(name="select", operands=(test, chosen, other)) if constant_value(other) == 0:
                    early, late = self._split(chosen, guard if test is guard else al.both(guard, test))
                    inside.append(al.select(test, product(early), other))
                    # A row that chooses nothing sums to 0, even if the late factors are NaN.
                    is_chosen = al.cast(self._greatest(test), DType.BOOL)
                    _require(axes_in([test]).isdisjoint(set(self.epilogue.axes) - self.products.axes))
                    outside.append(al.select(is_chosen, product(late), ONE))
                case _:
                    raise _NoChain
        return inside, outside

    def _weight(self, exponent: Expr, unit: Expr, guard: Expr) -> tuple[Weight, Expr]:
        scales = [unit, *(factor for factor in factors(exponent) if not self._varies(factor))]
        [difference, *others] = (factor for factor in factors(exponent) if self._varies(factor))
        early = [each for each in summands(difference) if not self._is_late(each[0])]
        late = [(value, not negated) for value, negated in summands(difference) if self._is_late(value)]
        _require(early and late and not others and not self._is_late(product(scales)))
        _require(not any(self._varies(value) for value, _ in late))
        x, shift, rate = al.unrounded(total(early)), al.unrounded(total(late)), product(scales)
        if (constant_value(rate) or 0) <= 0:  # the sign goes with `x`, where it rounds nothing
            sign = al.op("copysign", ONE, rate)
            x, shift, rate = product([x, sign]), product([shift, sign]), al.op("fabs", rate)
        is_guarded = isinstance(x, Op) and x.name == "select" and x.operands[::2] == (guard, _LOWEST)
        bare, scale = _without_scale(x if is_guarded else al.select(guard, x, _LOWEST))
        top, scaled_rate = self._add(Reducer.MAX, bare), product([rate, scale])
        fresh = Weight(al.variable(f"weight@row{len(self.weights)}", _F32), top, scaled_rate)
        weight, reached = self.weights.setdefault((top, scaled_rate), fresh), product([top.result, scale])
        if shift is reached:  # one, unless the row's largest value is not finite
            return weight, weight.ratio(top.result, top.result)
        return weight, replace(weight, rate=rate).ratio(reached, shift)

    def _assemble(self, products: Sequence[Product], epilogue: Sweep) -> Chain:
        first = products[0]
        sides = {term: self._second_factors(term) for term in self.wide}
        early = [*(each.term for each in self.reductions.values()), *(product(left) for left, _ in sides.values())]
        rights = [product(right) for _, right in sides.values()]
        early += [each.rate for each in self.weights.values()]
        own = set(epilogue.axes) - self.products.axes - axes_in(early)
        shared = axes_in([*rights, *(each.right.value for each in products)])
        rows = Side(tuple(axis for axis in first.left.lines.axes if axis not in shared))
        outputs = Side(tuple(axis for axis in epilogue.axes if axis in own and rights)).by_stride(*rights)
        columns = Side(tuple(axis for axis in first.right.lines.axes if axis in self.columns))
        _require(rows.axes and len(rights) <= _MAX_SECOND_PRODUCTS and bool(rights) == bool(outputs.axes))
        _require(all(own <= axes_in([right]) for right in rights))
        _require(not any(self._is_late(term) for term in self.wide))
        products = [
            replace(each, lefts=(replace(each.left, lines=rows),), rights=(replace(each.right, lines=columns),))
            for each in products
        ]
        seconds = tuple(self._second(self.wide[term], *sides[term], outputs, columns, epilogue) for term in self.wide)
        _require(len({each.right.multiplied_as for each in seconds}) <= 1)
        found = tuple(self.reductions.values()), tuple(self.weights.values()), seconds
        return Chain(tuple(products), epilogue, Pool(Side(), ()), *found, outputs)

    def _output_axes(self, term: Expr) -> set[Var]:
        """An axis that is mixed with the first products, as in a decay for each head, repeats them as a batch."""
        mixed = [each for each in factors(unguarded(term)[0]) if self._has_products(each) or self._has_weights(each)]
        return axes_in([term]) & set(self.epilogue.axes) - self.products.axes - axes_in(mixed)

    def _has_weights(self, value: Expr) -> bool:
        return not al.variables([value]).isdisjoint(each.value for each in self.weights.values())

    def _second_factors(self, term: Expr) -> tuple[list[Expr], list[Expr]]:
        own = self._output_axes(term)
        right = [factor for factor in factors(term) if axes_in([factor]) & own]
        return [factor for factor in factors(term) if factor not in right], right

    def _second(
        self, result: Var, left: Sequence[Expr], right: Sequence[Expr], outputs: Side, columns: Side, epilogue: Sweep
    ) -> SecondProduct:
        _require(not any(self._has_products(each) or self._has_weights(each) for each in right))
        split, (dtype, right_split) = self._second_types(result, left, right, columns, epilogue)
        value, operand = product(left), Operand(al.cast(product(right), dtype), outputs, columns, split=right_split)
        if not split and not right_split:  # packing the fragments rounds it
            rounded = al.cast(value, dtype)
            value = rounded.operands[0] if isinstance(rounded, Op) and rounded.name == "cast" else value
            value = al.rewrite([value], lambda _, node: self._quick(node))[0]
        return SecondProduct(
            result, value, split, product(right), (operand,), scale_of(split, right_split), self.guards[result]
        )

    def _quick(self, node: Expr) -> Expr:
        """An exponential on its way into 16 bits, which round far more than this does."""
        if isinstance(node, Op) and node.name == "exp" and node.dtype is _F32:
            return al.op("fast_exp2", al.op("mul", node.operands[0], al.const(math.log2(math.e), _F32)))
        return node

    def _second_types(
        self, result: Var, left: Sequence[Expr], right: Sequence[Expr], columns: Side, epilogue: Sweep
    ) -> tuple[Split | None, Typed]:
        if half := exact_type(left, right):
            return None, (half, None)
        (_, split), (dtype, right_split) = in_pieces(left), in_pieces(right)
        is_rounded = needs_two_pieces_only(result, columns.length, epilogue)
        is_weight = any(product(left) is each.value for each in self.weights.values())
        has_small_range = all(each.target.dtype is not DType.BFLOAT16 for each in epilogue.writes)
        if is_weight and is_rounded and has_small_range and right_split == Split(2):
            return FRACTION_IN_HALVES, (DType.FLOAT16, None)
        if self.tf32 or (is_rounded and not (split and right_split)):
            return split and Split(2), (dtype, right_split and Split(2))
        return split, (dtype, right_split)


def _without_scale(value: Expr) -> tuple[Expr, Expr]:
    """`value` as something times a positive constant, which makes no difference to where it is largest."""
    if isinstance(value, Op) and value.name == "select" and value.operands[2] is _LOWEST:
        bare, scale = _without_scale(value.operands[1])
        return al.select(value.operands[0], bare, _LOWEST), scale
    constants = [factor for factor in factors(value) if 0 < (constant_value(factor) or 0) < float("inf")]
    rest = [factor for factor in factors(value) if factor not in constants]
    return (product(rest), product(constants)) if constants else (value, ONE)
