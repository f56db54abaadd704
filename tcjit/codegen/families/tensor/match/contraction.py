"""Recognising a stage as matrix products followed by an epilogue, from which factors use which axes."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

from tcjit.codegen.families.tensor.match import operands
from tcjit.codegen.families.tensor.match.factors import (
    constant_value,
    factors,
    product_with_quotients,
    summands,
    total,
    zero,
)
from tcjit.codegen.families.tensor.match.formats import FORMATS, Split
from tcjit.codegen.families.tensor.match.operands import Operand, Product, Side, Term, axes_in, scale_of
from tcjit.codegen.families.tensor.match.precision import as_float8, needs_two_pieces_only, operand_types
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Op, Var
from tcjit.codegen.ir.footprint import split_offset
from tcjit.codegen.ir.guards import guarded, is_zero, unguarded
from tcjit.codegen.ir.intervals import Window, interval_of, window_of
from tcjit.codegen.ir.stage import Reduction, Stage, Sweep
from tcjit.lang.dtypes import FLOAT8, DType
from tcjit.lang.program import Reducer

_MAX_PRODUCTS = 4
_MIN_DEPTH, _MIN_POINTS = 8, 32  # below these a tile is nearly all padding
LARGEST_POOL = 64  # points, which a block takes one after another


@dataclass(frozen=True)
class Pool:
    """Reductions of the products' results over a few points, as in a pooling. The epilogue uses these instead."""

    points: Side
    reductions: tuple[Reduction, ...]


@dataclass(frozen=True)
class Contraction:
    """`epilogue` writes values of the products' results, at every point of the batch, the rows and the columns."""

    products: tuple[Product, ...]
    epilogue: Sweep
    pool: Pool
    window: Window | None = field(default=None, kw_only=True)  # of the depth's first axis, for each point of the batch
    is_needed: Expr = field(default=al.TRUE, kw_only=True)  # as in its stage

    @property
    def rows(self) -> Side:
        return self.products[0].left.lines

    @property
    def columns(self) -> Side:
        return self.products[0].right.lines

    @property
    def depth(self) -> Side:
        return self.products[0].left.depth

    @property
    def usual_depth(self) -> int:
        if not self.window:
            return self.depth.extent
        return self.depth.extent // self.window.axis.extent * self.window.typical_length({})

    @property
    def batch(self) -> Side:
        return Side(tuple(axis for axis in self.epilogue.axes if axis not in self.rows.axes + self.columns.axes))

    @property
    def rounds(self) -> list[tuple[Product, ...]]:
        """The products that a step takes together. Those that share their result and their layouts take turns."""
        forms = {(x.result, *((side.dtype, side.is_transposed) for side in (x.left, x.right))) for x in self.products}
        takes_turns = len(forms) == 1 and not any(each.left.in_registers for each in self.products)
        return [(each,) for each in self.products] if takes_turns else [self.products]

    @property
    def needed_batches(self) -> Expr:
        """Those that follow can be skipped."""
        axes = self.batch.axes
        stop = interval_of([self.is_needed], axes[0], set(self.epilogue.axes)).ends(axes[0])[1] if axes else al.const(1)
        return al.product([al.maximum(stop, 0), Side(axes[1:]).length])

    @property
    def sides(self) -> list[tuple[Operand, ...]]:
        """The pieces of each operand."""
        return list(dict.fromkeys(side for each in self.products for side in (each.lefts, each.rights)))

    @property
    def operands(self) -> list[Operand]:
        return list(dict.fromkeys(operand for side in self.sides for operand in side))

    @property
    def dtype(self) -> DType:
        """That the tensor cores multiply."""
        return self.products[0].left.multiplied_as

    @property
    def is_split(self) -> bool:
        return any(each.scale != 1 for each in self.products)

    @property
    def restarts(self) -> bool:
        """Whether the tensor cores sum too coarsely to go on for more than one step."""
        return self.is_split or self.dtype in FLOAT8

    @property
    def has_pieces(self) -> bool:
        """In any of its kernel's products."""
        return self.is_split

    @property
    def work(self) -> int:
        """The multiply-adds of one product."""
        return self.usual_depth * math.prod(x.extent for x in (self.batch, self.rows, self.columns, self.pool.points))

    def map(self, change: Callable[[Operand], Sequence[Operand]]) -> Self:
        return replace(self, products=tuple(each.map(change) for each in self.products))

    def swapped(self) -> Self:
        products = (replace(each, lefts=each.rights, rights=each.lefts) for each in self.products)
        return replace(self, products=tuple(products))


Kind = TypeVar("Kind", bound=Contraction)


@dataclass(frozen=True)
class _Pair:
    left: tuple[Expr, Split | None]
    right: tuple[Expr, Split | None]
    term: Expr | None


class Products:
    """Collects the products in the terms of sums over `depth`. They all have the same type, rows and columns."""

    def __init__(
        self, free: Sequence[Var], depth: Sequence[Var], column_hint: Var, tf32: bool, batch: Collection[Var] = ()
    ) -> None:
        """The operand that has `column_hint` to itself is the right one. A test of the `batch` zeroes both."""
        self._batch = set(batch)
        self._free, self._depth, self._hint, self._tf32 = tuple(free), tuple(depth), column_hint, tf32
        self._found: dict[_Pair, Var] = {}

    @property
    def results(self) -> list[Var]:
        return list(self._found.values())

    @property
    def axes(self) -> set[Var]:
        return axes_in(value for pair in self._found for value, _ in (pair.left, pair.right))

    def sum_of(self, term: Expr) -> Expr | None:
        """The sum of `term` as an expression of the products' results."""
        sums = [(self._product_of(summand), negated) for summand, negated in summands(term)]
        found = [(value, negated) for value, negated in sums if value]
        return total(found) if len(found) == len(sums) else None

    def _product_of(self, term: Expr) -> Expr | None:
        value, tests = unguarded(term)
        outside = [factor for factor in factors(value) if not axes_in([factor]) & set(self._depth)]
        varying = [factor for factor in factors(value) if factor not in outside]
        keeps_zero = all(math.isfinite(constant_value(each) or math.nan) for each in outside)
        if len(varying) == 1 and (keeps_zero or not tests) and (chosen := self._choice_of(varying[0], tests)):
            return product_with_quotients([chosen, *outside])
        if not (sides := operands.two_sides(varying, self._free)):
            return None
        # A test of the whole sum, as in the gradient of a `relu`, can wait for it.
        steady = [test for test in tests if axes_in([test]).isdisjoint(self._depth)]
        later = [test for test in steady if not (keeps_zero and self._suited(test, list(map(axes_in, sides))))]
        if (tests := [test for test in tests if test not in later]) and not keeps_zero:
            return None
        if self._is_right(*sides):
            sides = sides[::-1]
        types = operand_types(*sides, al.points(self._depth), self._tf32)
        plain = list(map(product_with_quotients, sides))
        if not types or not (values := self._masked(plain, tests)):
            return None
        left, right = ((al.cast(each, dtype), split) for each, (dtype, split) in zip(values, types, strict=True))
        may_differ = term.dtype.is_float and (tests or left[1] or right[1])
        in_order = value if varying[2:] and not outside else product_with_quotients(varying)
        written = al.select(al.both(*tests), in_order, zero(term.dtype)) if may_differ else None
        fresh = al.variable(f"product@{self._depth[0].name}p{len(self._found)}", FORMATS[left[0].dtype].sums)
        result = al.cast(self._found.setdefault(_Pair(left, right, written), fresh), term.dtype)
        return al.select(al.both(*later), product_with_quotients([result, *outside]), zero(term.dtype))

    def _choice_of(self, value: Expr, tests: Sequence[Expr]) -> Expr | None:
        """The sum of a choice that is the same for all terms, as in the gradient of a `max`."""
        match value:
            case Op(name="select", operands=(test, *arms)) if axes_in([test]).isdisjoint(self._depth):
                chosen, other = (arm if is_zero(arm) else self.sum_of(guarded(tests, arm)) for arm in arms)
                return chosen and other and al.select(test, chosen, other)
        return None

    def _suited(self, test: Expr, used: Sequence[set[Var]]) -> list[int]:
        """The operands, given by their axes, that it could zero."""
        return [at for at, own in enumerate(used) if axes_in([test]) & set(self._free) <= own]

    def _masked(self, values: Sequence[Expr], tests: Sequence[Expr]) -> list[Expr] | None:
        """Each test zeroes an operand that it suits: if possible, one that already has all its axes."""
        used, own = [axes_in([each]) for each in values], [al.TRUE, al.TRUE]
        for test in tests:
            needed = axes_in([test])
            if set() < needed & set(self._free) <= self._batch:
                own = [al.both(each, test) for each in own]
                continue
            if not (fitting := self._suited(test, used)):
                return None
            at = min(fitting, key=lambda at: (not needed <= used[at], al.points(used[at])))
            own[at] = al.both(own[at], test)
        return [al.select(test, value, zero(value.dtype)) for test, value in zip(own, values, strict=True)]

    def _is_right(self, first: Sequence[Expr], second: Sequence[Expr]) -> bool:
        own, other = axes_in(first) - axes_in(second), axes_in(second) - axes_in(first)
        last = self._hint if self._hint in own | other else [axis for axis in self._free if axis in own | other][-1]
        return last in own

    def finish(self) -> tuple[Product, ...] | None:
        lefts, rights = [pair.left[0] for pair in self._found], [pair.right[0] for pair in self._found]
        rows, columns = (
            Side(tuple(axis for axis in self._free if axis in axes_in(own) - axes_in(other))).by_stride(*own)
            for own, other in ((lefts, rights), (rights, lefts))
        )
        depth = Side(self._depth).by_stride(*rights).by_stride(*lefts, *rights)
        if not rows.axes or not columns.axes or depth.extent < _MIN_DEPTH or rows.extent * columns.extent < _MIN_POINTS:
            return None
        products = tuple(
            Product(
                result,
                (Operand(pair.left[0], rows, depth, split=pair.left[1]),),
                (Operand(pair.right[0], columns, depth, split=pair.right[1]),),
                Term(pair.term, depth) if pair.term else None,
                scale_of(pair.left[1], pair.right[1]),
            )
            for pair, result in self._found.items()
        )
        is_uniform = len({each.left.multiplied_as for each in products}) == 1
        return products if is_uniform and len(products) <= _MAX_PRODUCTS else None


def as_contraction(stage: Stage, tf32: bool) -> Contraction | None:
    root = stage.root
    if len(root.inner) != 1 or len(root.axes) < 2:
        return None
    window = None if root.inner[0].inner else window_of(root.inner[0])
    if window and window.has_offsets and len(window.intervals) == 1:
        batch = axes_in(window.parts) & set(root.axes)
        found = _contraction(root, tf32, batch)
        if found and batch <= set(found.batch.axes) and found.depth.axes[0] is window.axis:
            return replace(found, window=window)
    found = _contraction(root, tf32)
    return found and replace(found, is_needed=stage.is_needed)


def _contraction(root: Sweep, tf32: bool, batch: Collection[Var] = ()) -> Contraction | None:
    around = root.inner[0] if root.inner[0].inner else Sweep((), root.inner)
    if len(around.inner) != 1 or around.inner[0].inner or not _fits_a_block(around):
        return None
    [sweep], strides = around.inner, split_offset(root.writes[0].target.offset)
    # The columns are where the result is contiguous, since a thread's sums lie along them.
    contiguous = min(root.axes, key=lambda axis: abs(strides.get(axis, math.inf)))
    finder = Products(root.axes, sweep.axes, contiguous, tf32, batch)
    sums: dict[Var, Expr] = {}
    for each in sweep.reductions:
        if each.reducer is not Reducer.SUM or (value := finder.sum_of(each.term)) is None:
            return None
        sums[each.result] = value
    if not (products := finder.finish()):
        return None
    epilogue, around = (replace(each, inner=()).map(lambda x: al.substitute(x, sums)) for each in (root, around))
    found = Contraction(products, epilogue, Pool(Side(around.axes), around.reductions))
    if sweep.is_ordered and not is_asked_for(found):  # another kernel's copy of the sum has to agree with this one
        return None
    found = _with_one_sum(replace(found, products=tuple(_with_fewest_pieces(each, epilogue) for each in products)))
    if not al.variables([around.fault]).isdisjoint(finder.results):
        return None
    epilogue, checking, unplaced = operands.place_faults([sweep.fault, around.fault], found.epilogue, found.operands)
    return None if unplaced else replace(found.map(lambda each: [checking[each]]), epilogue=epilogue)


def _with_one_sum(found: Contraction) -> Contraction:
    """Products that are only ever added to each other, as in the gradient of a shared input, go into the same sums."""
    results = [each.result for each in found.products]
    is_plain = found.dtype.is_narrow and not any(x.term or x.left.split or x.right.split for x in found.products)
    if len(results) < 2 or found.pool.reductions or not is_plain:
        return found
    whole = al.variable(results[0].name + "all", results[0].dtype)

    def joined(old: Expr, node: Expr) -> Expr:
        if not isinstance(old, Op) or old.name != "add":
            return node
        terms = list(summands(old))
        return whole if len(terms) == len(results) and set(terms) == {(x, False) for x in results} else node

    epilogue = found.epilogue.map(lambda value: al.rewrite([value], joined)[0])
    placing = [x for write in epilogue.writes for x in (write.target, write.condition)]
    if not al.variables([*epilogue.values, *placing]).isdisjoint(results):
        return found
    return replace(found, products=tuple(replace(each, result=whole) for each in found.products), epilogue=epilogue)


def in_float8(contraction: Kind) -> Kind | None:
    """With 8-bit operands, if it has those. Their sums keep only 14 bits, so no result may be finer than bfloat16."""
    results = {each.result for each in contraction.pool.reductions or contraction.products}
    writes = (each for each in contraction.epilogue.writes if not results.isdisjoint(al.variables([each.value])))
    values = {each: value for each in contraction.operands if (value := as_float8(each.value))}
    if len(values) < len(contraction.operands) or not {each.target.dtype for each in writes} <= {
        DType.BFLOAT16,
        *FLOAT8,
    }:
        return None
    return contraction.map(lambda each: [replace(each, value=values[each])])


def is_asked_for(contraction: Contraction) -> bool:
    """Whether the program chose the tensor cores' arithmetic, by its 16-bit operands or by `tf32`."""
    return FORMATS[contraction.dtype].sums is DType.FLOAT32 and not contraction.is_split


def _fits_a_block(pool: Sweep) -> bool:
    is_plain = all(each.reducer is not Reducer.SOFTMAX for each in pool.reductions)
    return is_plain and al.points(pool.axes) <= LARGEST_POOL


def _with_fewest_pieces(whole: Product, epilogue: Sweep) -> Product:
    if (whole.left.split and whole.right.split) or not needs_two_pieces_only(
        whole.result, whole.left.depth.length, epilogue
    ):
        return whole
    return whole.map(
        lambda each: [replace(each, split=each.split and replace(each.split, count=min(each.split.count, 2)))]
    )
