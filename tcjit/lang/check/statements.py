"""Checking one statement against the scope that the earlier ones left."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from tcjit.errors import TypeMismatch
from tcjit.lang import syntax
from tcjit.lang.affine import extremes_of
from tcjit.lang.check import complex_numbers, expressions, overflow, promotion
from tcjit.lang.check.clauses import Clauses
from tcjit.lang.check.expressions import ExpressionChecker, Scope
from tcjit.lang.check.promotion import Typed
from tcjit.lang.check.ragged import shortened
from tcjit.lang.check.ranges import Given, infer_ranges
from tcjit.lang.dtypes import BY_NAME, DType
from tcjit.lang.program import (
    Bounds,
    Expr,
    Index,
    Literal,
    Read,
    Reducer,
    Rule,
    Start,
    Statement,
    Tensor,
    indices_in,
    reads_in,
    unguarded_reads,
    with_those_in_bounds,
)
from tcjit.lang.sizes import LONGEST, Range, Size
from tcjit.lang.source import Span
from tcjit.support.graph import walk
from tcjit.support.messages import counted, suggest

_REDUCERS = {"+": Reducer.SUM, "*": Reducer.PRODUCT, "min": Reducer.MIN, "max": Reducer.MAX}
_POSITION = Typed(Index(DType.INT64, (), "position"), DType.INT64)  # the type of what argmax and argmin give


class WiderState(Exception):
    """A tensor that starts from literals needs this type, so the function has to be checked again."""

    def __init__(self, name: str, dtype: DType) -> None:
        self.name, self.dtype = name, dtype


class StatementChecker:
    """`check` adds the target to the scope, and leaves the diagnostics that apply to it in `rules`."""

    def __init__(
        self,
        written: syntax.Statement,
        results: Mapping[str, syntax.Parameter],
        short_form: bool,
        constants: Container[str],
        scope: Scope,
    ) -> None:
        self.written = written
        self.scope = scope
        self.short_form = short_form if written.needs_equal_lengths is None else written.needs_equal_lengths
        self.name = written.target.text
        self.result = results.get(self.name)
        self.earlier = scope.tensors.get(self.name)
        symbol, _, bang = written.assignment.text.partition("=")
        self.reducer = _REDUCERS.get(symbol.removeprefix("arg"))
        self.gives_position = symbol.startswith("arg")
        self.selects = self.gives_position or any(isinstance(each, syntax.RanksClause) for each in written.clauses)
        self.refills = bool(bang)
        self.expressions = ExpressionChecker(scope, constants)
        self.clauses = Clauses(self.expressions)
        self.bare: dict[int, Expr] = {}  # the left-hand indices, by dimension
        self.sliced: list[int] = []  # the dimensions whose subscripts only the loops decide
        self.loop_indices = [loop.index for loop in scope.loops]
        self.is_recurrence = False  # then it may read its target inside `pad`
        self.rules: list[Rule] = []
        self.needs_points: Rule | None = None  # of argmax and argmin; it only applies if the position is used

    def check(self) -> Statement:
        """A statement for one slice still has its loops' subscripts, in `left`."""
        self._left_indices()
        indices = tuple(indices_in(self.bare.values()))
        is_placed = len(self.bare) + len(self.sliced) < len(self.written.subscripts)
        if self.earlier and self.reducer and self.refills and not self.sliced:
            dtype = self.earlier.dtype
            filled = Literal(dtype.computed_as, (), self.reducer.identity(dtype))
            self.expressions.stand_ins[self.name] = Typed(filled, dtype)
        for clause in self.written.clauses:
            self.clauses.add(clause)
        subscripts = enumerate(self.written.subscripts)
        self.left = left = tuple(self.bare.get(dim) or self.expressions.subscript(each) for dim, each in subscripts)
        value, bounds = self.expressions.check(self.written.value), self.clauses.in_order(indices_in(left))
        used = dict.fromkeys([*indices_in([*left, value.expr]), *with_those_in_bounds(bounds, bounds)])
        reduced = tuple(index for index in used if index not in (*indices, *self.loop_indices))
        scatters = is_placed or self._is_spread(indices, bounds)
        if not self.sliced:
            self._check_self_reads(None if scatters else indices, reduced)
        self._check_reducer(tuple(with_those_in_bounds(indices_in(left), bounds)), reduced)
        if self.reducer in (Reducer.MIN, Reducer.MAX):
            terms = [value, *([Typed(value.expr, self.earlier.dtype)] if self.earlier else [])]
            complex_numbers.require_defined(self.written.assignment.text, terms, self.written.assignment.span)
        rank = self._rank(indices, value.expr, bounds)
        dtype = self._target_type(_POSITION if self.gives_position else value)
        if not self.earlier and value.literal and not (self.result and self.result.type):
            self.scope.literals.add(self.name)
        is_partial = not bounds.keys().isdisjoint(indices) or not all(isinstance(left[x], Index) for x in self.sliced)
        if not self.earlier and (is_placed or self._has_declared_lengths(is_partial)):
            self.scope.tensors[self.name] = Tensor(self.name, dtype, self._declared_box())
        known = self.scope.tensors.get(self.name)
        element = Read(dtype, left, self.name, self.written.target.span)
        ranges = self._ranges([value.expr, *left], element if known else None, indices, reduced, bounds)
        for index in (each for each in bounds if ranges[each].length.constant == LONGEST):
            bounds[index] = shortened(index, bounds[index], unguarded_reads([value.expr]), self.scope.tensors)
        box = tuple(ranges[index] for index in indices)
        if not known:
            whole = tuple(self._extent(dim, subscript, ranges) for dim, subscript in enumerate(left))
            self.scope.tensors[self.name] = Tensor(self.name, dtype, whole)
        self.rules += self._overrun_rules(known, box) if known else self._origin_rules(left)
        if rank and reduced[0] not in bounds:
            self.rules.append(self._ranks_rule(rank, reduced[0], ranges))
        elif self.gives_position and reduced[0] not in bounds:
            self.needs_points = self._points_rule(reduced[0], ranges[reduced[0]])
        term = value.type if self.gives_position else dtype
        self._warn_of_overflow(value, term)
        if self.reducer in (Reducer.MIN, Reducer.MAX) and overflow.exceeds(value.type, term):
            value = promotion.arithmetic("min", [value, promotion.of_size(Size.of(term.limits[1]), literal=True)])
        return Statement(
            *(self.written.span, self.name, indices, reduced, ranges),
            reducer=self.reducer or (Reducer.ANY if scatters else None),
            start=Start.CONTENTS if scatters and self.earlier and not self.reducer else self._start(),
            value=promotion.convert(value.expr, term.computed_as),
            scatter=element if scatters else None,
            gives_position=self.gives_position,
            bounds=bounds,
            rank=rank,
            loops=self.scope.loops,
        )

    def _extent(self, dim: int, subscript: Expr, ranges: Mapping[str, Range]) -> Range:
        """What a first write gives a dimension."""
        if isinstance(subscript, Index):
            return ranges[subscript.name]
        if ends := extremes_of(subscript, ranges):
            return Range(ends[0], (ends[1] + 1).max(ends[0]))
        message = f"this subscript does not tell how long '{self.name}' is"
        raise self.written.subscripts[dim].span.error(message, f"write all of '{self.name}' before the loop")

    def _is_spread(self, indices: tuple[str, ...], bounds: Mapping[str, Bounds]) -> bool:
        """Whether only a scatter can find the points for an element, since data on another index bounds it."""
        placing = [index for index in with_those_in_bounds(indices, bounds) if index not in self.loop_indices]
        reads_data = any(reads_in(bounds.get(index, ())) for index in placing)
        return len(placing) > len(indices) and not self.selects and (reads_data or not self.reducer)

    def _has_declared_lengths(self, is_ragged: bool) -> bool:
        if not self.result or not self.result.dims:
            return False
        names = {node.text for node in walk(self.result.dims) if isinstance(node, syntax.Name)}
        return self.name in self.scope.assembled or (is_ragged and names <= self.scope.sizes | self.scope.scalar_sizes)

    def _rank(self, indices: tuple[str, ...], value: Expr, bounds: Mapping[str, Bounds]) -> str | None:
        if not self.clauses.ranks:
            return None
        index = self.clauses.ranks.index
        if self.reducer not in (Reducer.MIN, Reducer.MAX) or not self.refills:
            message = f"'{self.written.assignment.text}' has no best terms for '{index.text}' to rank"
            raise self.written.assignment.span.error(message, "write max=!, min=!, argmax=! or argmin=!")
        if index.text not in indices or index.text in indices_in([value, *(x for xs in bounds.values() for x in xs)]):
            message = f"'{index.text}' ranks the terms, so it must stand bare on the left, and nowhere else"
            raise index.span.error(message, f"write {self.name}(..., {index.text}), and use it in a later statement")
        return index.text

    def _ranks_rule(self, rank: str, index: str, ranges: Mapping[str, Range]) -> Rule:
        counts, span = (ranges[rank].length, ranges[index].length), self.expressions.indices[rank]
        message = f"'{rank}' ranks {{}} terms, but '{index}' gives only {{}}"
        return Rule(counts[0] - counts[1], span, message, counts, "rank fewer, or pass longer inputs")

    def _left_indices(self) -> None:
        """Any other left-hand subscript makes a scatter."""
        rank, is_declared = len(self.written.subscripts), bool(self.result and self.result.type)
        may_scatter = not self.selects and (is_declared or self.earlier is not None)
        macros = [clause.name.text for clause in self.written.clauses if isinstance(clause, syntax.Macro)]
        for dim, subscript in enumerate(self.written.subscripts):
            is_name, kind = isinstance(subscript, syntax.Name), self.expressions.kind_of(subscript.text)
            if self._is_slice(subscript):
                self.sliced.append(dim)
            elif is_name and not kind and not (may_scatter and subscript.text in macros):
                self.bare[dim] = self.expressions.index(subscript).expr
            elif may_scatter:
                continue
            elif is_name:
                problem = "is repeated on the left" if kind == "index" else f"is a {kind}, not an index"
                raise subscript.span.error(f"'{subscript.text}' {problem}", "give each dimension its own new name")
            elif not self.selects:
                declared = f"float({', '.join('MNPQ'[:rank])}) {self.name}"
                raise subscript.span.error(
                    f"a left-hand subscript must be a bare index, unless the lengths of '{self.name}' are known",
                    f"to scatter, write all of '{self.name}' first"
                    + ("" if self.short_form else f", or declare it as a result, such as '-> ({declared})'"),
                )
            else:
                raise subscript.span.error(
                    f"with '{self.written.assignment.text}', a left-hand subscript must be a bare index",
                    "move the arithmetic to the right-hand side, or scatter in another statement",
                )
        if self.earlier and rank != len(self.earlier.box):
            raise self._rank_error("was first written with", len(self.earlier.box))
        if self.result and is_declared and rank != len(self.result.dims or ()):
            raise self._rank_error("is declared with", len(self.result.dims or ()))

    def _is_slice(self, subscript: syntax.Expr) -> bool:
        macros = {each.name.text: each.value for each in self.written.clauses if isinstance(each, syntax.Macro)}
        nodes = walk([subscript], lambda node: [macros[node.text]] if node.text in macros else node.operands)
        names = {node.text for node in nodes if isinstance(node, syntax.Name)} - macros.keys()
        return set() < {name for name in names if not self.scope.kind_of(name)} <= set(self.loop_indices)

    def _declared_box(self) -> tuple[Range, ...]:
        assert self.result
        box, known = [], self.scope.sizes | self.scope.scalar_sizes
        for dim in self.result.dims or ():
            for name in (each for each in walk([dim]) if isinstance(each, syntax.Name) and each.text not in known):
                raise name.span.error(
                    f"undefined variable '{name.text}': a scatter needs this length of '{self.name}'",
                    suggest(name.text, known) or f"use an input's size, or add the input 'int {name.text}'",
                )
            box.append(Range(Size.of(0), length := self.clauses.length(dim)))
            for excess in (-length, length - LONGEST):
                message = f"'{self.name}' cannot have a dimension of length {{}}"
                self.rules.append(Rule(excess, dim.span, message, (length,), f"pass a length from 0 to {LONGEST}"))
        return tuple(box)

    def _rank_error(self, history: str, rank: int) -> Exception:
        given = counted(len(self.written.subscripts), "subscript")
        return self.written.target.span.error(
            f"'{self.name}' {history} rank {rank}, but has {given} here",
            "keep its rank, or write another tensor",
            TypeMismatch,
        )

    def _check_self_reads(self, indices: tuple[str, ...] | None, reduced: tuple[str, ...]) -> None:
        """A scatter has no `indices` at which it could read its target."""
        unevaluated = reads_in(self.clauses.witnesses)
        for read in self.expressions.reads:
            if read.tensor != self.name or read in unevaluated or (self.is_recurrence and read.is_padded):
                continue
            if indices is None:
                message = f"a scatter cannot read its target '{self.name}'"
                raise read.span.error(message, "write the result to another tensor")
            if tuple(each.name if isinstance(each, Index) else None for each in read.operands) != indices:
                fix = "write the result to another tensor"
                if [indices_in([each]) for each in read.operands] == [[name] for name in indices]:
                    fix += "; recurrences take a 'for' loop, or '=' with the read inside pad:"
                    fix += f" 'pad({read.span.text}, 0)'"
                raise read.span.error(f"'{self.name}' may read itself only at its left-hand subscripts", fix)
            if reduced:
                message = f"'{self.name}' cannot read itself while reducing over '{reduced[0]}'"
                raise read.span.error(message, "write the result to another tensor")

    def _check_reducer(self, indices: tuple[str, ...], reduced: tuple[str, ...]) -> None:
        if self.selects and len(reduced) != 1:
            found = f"has {', '.join(map(repr, reduced))}" if reduced else "has none"
            raise self.written.assignment.span.error(
                f"'{self.written.assignment.text}' needs exactly one reduction variable, but this statement {found}",
                "put every index but one on the left; to search two dimensions, read x(k / W, k % W)",
            )
        if self.reducer:
            return
        for index in (*reduced, *self.clauses.fixed, *indices_in(self.clauses.witnesses)):
            if index not in (*indices, *self.loop_indices):
                raise self._first_use(index).error(
                    f"this statement has the reduction variable '{index}' but does not specify a reduction",
                    f"write '+=!' to sum over {index}, starting from zero, or correct the name",
                )

    def _first_use(self, index: str) -> Span:
        """Where a troublesome index first appears, unless it is really a tensor that is not written yet."""
        span = self.expressions.indices[index]
        if index in self.scope.targets and all(index != left.text for left in self.written.subscripts):
            raise expressions.read_before_write(index, span, self.scope)
        return span

    def _target_type(self, value: Typed) -> DType:
        declared = BY_NAME.get(self.result.type.text) if self.result and self.result.type else None
        declared = self.earlier.dtype if self.earlier and self.name in self.scope.updated else declared
        dtype = declared or (self.earlier.dtype if self.earlier else self.scope.widened.get(self.name, value.type))
        held = dtype.computed_as if declared and value.type is DType.FLOAT32 else dtype
        plain = replace(value, type=value.promoted or value.type)
        if all(promotion.common_type([each, Typed(value.expr, held)]) is not held for each in (value, plain)):
            if self.scope.loops and self.name in self.scope.literals:
                raise WiderState(self.name, promotion.common_type([value, Typed(value.expr, held)]))
            raise self.written.value.span.error(
                f"this value is {value.type}, which is wider than the {dtype} of '{self.name}'",
                f"convert it with {dtype}(...), or make '{self.name}' {value.type} from its first write",
                TypeMismatch,
            )
        return dtype

    def _warn_of_overflow(self, value: Typed, dtype: DType) -> None:
        product = overflow.narrowest_product(value.expr, self.written, self.expressions.reads, self.scope.products)
        if product and not self.gives_position:
            self.scope.products[self.name] = product
        if self.reducer is Reducer.MAX and overflow.exceeds(value.type, dtype):
            message = f"a {value.type} above {dtype.limits[1]} does not fit the {dtype} of '{self.name}'"
            self._warn(message, f"give '{self.name}' a wider type from its first write")
        if self.reducer is not Reducer.SUM:
            return
        if dtype is DType.BOOL:
            fix = f"to count in 32 bits, write int32({self.written.value.span.text})"
            self._warn("a sum into bool only tells whether any term is true", fix)
        elif not dtype.is_float and dtype.bits < 32:
            widened = overflow.with_wide_reads(self.written, self.expressions.reads, DType.INT32)
            self._warn(f"a sum into {dtype} wraps", f"to count in 32 bits, write {widened}")
            self.scope.products.pop(self.name, None)
        elif product and overflow.is_lost_in(product[0], dtype):
            message = f"a product wraps in {product[0]} before it reaches the {dtype} sum"
            self._warn(message, f"convert the factors first: {product[1]}")
            del self.scope.products[self.name]

    def _start(self) -> Start:
        if self.refills or not self.reducer:
            return Start.IDENTITY
        if self.earlier:
            return Start.CONTENTS
        symbol, target = self.written.assignment.text, self.written.target
        if self.scope.loops:
            first = str(float(self.reducer.identity(DType.FLOAT32)))
            fix = expressions.first_value_fix(self.name, self.written.subscripts, self.scope, first)
            message = f"'{symbol}' reads '{self.name}' before its first write"
            raise target.span.error(message, f"{fix}; or write {symbol}! to start afresh in each step")
        self._warn(
            f"'{self.name}' has no earlier write, so this continues from what 'out=' holds, if that is given",
            f"use {symbol}! instead of {symbol} to start afresh",
        )
        return Start.CALLER

    def _warn(self, message: str, fix: str) -> None:
        self.rules.append(Rule(Size.of(1), self.written.assignment.span, message, (), fix, is_error=False))

    def _points_rule(self, index: str, found: Range) -> Rule:
        message = f"the range of '{index}' is empty, so '{self.written.assignment.text}' has no position to give"
        fix = "pass at least one element"
        return Rule(Size.of(1) - found.length, self.expressions.indices[index], message, (), fix)

    def _ranges(
        self,
        evaluated: Sequence[Expr],
        target: Read | None,
        left: tuple[str, ...],
        reduced: tuple[str, ...],
        bounds: Mapping[str, Bounds],
    ) -> dict[str, Range]:
        given, indices = Given(self.clauses.fixed, bounds, left), (*self.loop_indices, *left, *reduced)
        inference = infer_ranges(evaluated, self.clauses.witnesses, target, given, self.scope.tensors, self.short_form)
        self.scope.bounding |= inference.sizes
        if unresolved := [index for index in indices if index not in inference.ranges]:
            raise self._first_use(unresolved[0]).error(
                f"cannot infer the range of {', '.join(map(repr, unresolved))}: it is ambiguous or unbounded",
                f"declare the lengths of '{self.name}', or write all of it first"
                if bounds.keys() >= set(unresolved)
                else f"give one with 'where {unresolved[-1]} in lo:hi'",
            )
        self.rules += inference.rules
        for index, found in inference.ranges.items():
            message = f"the range of '{index}' is {{}}:{{}}, which has a negative length"
            fix = "pass longer inputs, or correct the range"
            self.rules.append(Rule(-found.length, self.expressions.indices[index], message, (found.lo, found.hi), fix))
        return {index: inference.ranges[index] for index in indices}

    def _overrun_rules(self, earlier: Tensor, box: tuple[Range, ...]) -> Iterator[Rule]:
        origin = "the first write" if self.earlier and self.name not in self.scope.updated else "its declaration"
        for dim, new in zip(self.bare, box, strict=True):
            subscript, old = self.written.subscripts[dim], earlier.box[dim]
            yield Rule(
                (old.lo - new.lo).max(new.hi - old.hi).min(new.length),
                subscript.span,
                f"this writes {{}}:{{}}, outside the {{}}:{{}} that {origin} gave '{self.name}'",
                (new.lo, new.hi, old.lo, old.hi),
                f"widen {origin}, or narrow this one",
            )

    def _origin_rules(self, left: Sequence[Expr]) -> Iterator[Rule]:
        for subscript, written, found in zip(
            left, self.written.subscripts, self.scope.tensors[self.name].box, strict=True
        ):
            if self.result:
                index = written.span.text
                fix = f"write '{index} + {found.lo}' for {index} on the right".replace("+ -", "- ")
                if subscript not in self.bare.values():
                    fix = f"write the rest of '{self.name}' before the loop"
                message = f"'{self.name}' does not start at 0: position 0 holds {index} = {{}}"
                yield Rule(found.lo.max(-found.lo), written.span, message, (found.lo,), f"to start at 0, {fix}", False)
