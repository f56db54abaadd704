"""Checking one statement against the scope that the earlier ones left."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from tcjit.errors import TypeMismatch
from tcjit.lang import syntax
from tcjit.lang.affine import form_of
from tcjit.lang.builtins import ARITY, KEEP_INTEGERS
from tcjit.lang.check import expressions, overflow, promotion
from tcjit.lang.check.expressions import ExpressionChecker, Scope
from tcjit.lang.check.promotion import Typed
from tcjit.lang.check.ranges import infer_ranges
from tcjit.lang.dtypes import BY_NAME, DType
from tcjit.lang.program import Expr, Index, Literal, Read, Reducer, Rule, Start, Statement, Tensor, indices_in, reads_in
from tcjit.lang.sizes import LONGEST, Range, Size
from tcjit.lang.source import Span
from tcjit.support.graph import walk
from tcjit.support.messages import counted, suggest

_REDUCERS = {"+": Reducer.SUM, "*": Reducer.PRODUCT, "min": Reducer.MIN, "max": Reducer.MAX}
_POSITION = Typed(Index(DType.INT64, (), "position"), DType.INT64)  # the type of what argmax and argmin give


class StatementChecker:
    """`check` adds the target to the scope, and leaves the diagnostics that apply to it in `rules`."""

    def __init__(
        self,
        written: syntax.Statement,
        scope: Scope,
        results: Mapping[str, syntax.Parameter],
        short_form: bool,
        constants: Container[str],
    ) -> None:
        self.written = written
        self.scope = scope
        self.short_form = short_form
        self.name = written.target.text
        self.result = results.get(self.name)
        self.earlier = scope.tensors.get(self.name)
        symbol, _, bang = written.assignment.text.partition("=")
        self.reducer = _REDUCERS.get(symbol.removeprefix("arg"))
        self.gives_position = symbol.startswith("arg")
        self.refills = bool(bang)
        self.expressions = ExpressionChecker(scope, constants)
        self.fixed: dict[str, Range] = {}
        self.witnesses: list[Expr] = []
        self.bare: dict[int, Expr] = {}  # the left-hand indices, by dimension
        self.rules: list[Rule] = []
        self.needs_points: Rule | None = None  # of argmax and argmin; it only applies if the position is used

    def check(self) -> Statement:
        self._left_indices()
        indices, scatters = tuple(indices_in(self.bare.values())), len(self.bare) < len(self.written.subscripts)
        if self.earlier and self.reducer and self.refills:
            dtype = self.earlier.dtype
            filled = Literal(dtype.computed_as, (), self.reducer.identity(dtype))
            self.expressions.stand_ins[self.name] = Typed(filled, dtype)
        for clause in self.written.clauses:
            self._clause(clause)
        subscripts = enumerate(self.written.subscripts)
        left = tuple(self.bare.get(dim) or self.expressions.subscript(each) for dim, each in subscripts)
        value = self.expressions.check(self.written.value)
        reduced = tuple(index for index in indices_in([*left, value.expr]) if index not in indices)
        self._check_self_reads(None if scatters else indices, reduced)
        self._check_reducer((*indices, *indices_in(left)), reduced)
        dtype = self._target_type(_POSITION if self.gives_position else value)
        if not self.earlier and (scatters or self.name in self.scope.assembled):
            self.scope.tensors[self.name] = Tensor(self.name, dtype, self._declared_box())
        known = self.scope.tensors.get(self.name)
        element = Read(dtype, left, self.name, self.written.target.span)
        ranges = self._ranges([value.expr, *left], element if known else None, indices + reduced)
        box = tuple(ranges[index] for index in indices)
        self.rules += self._overrun_rules(known, box) if known else self._origin_rules(indices, box)
        self.scope.tensors.setdefault(self.name, Tensor(self.name, dtype, box))
        if self.gives_position:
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
        )

    def _left_indices(self) -> None:
        """Any other left-hand subscript makes a scatter."""
        rank, is_declared = len(self.written.subscripts), bool(self.result and self.result.type)
        may_scatter = not self.gives_position and (is_declared or self.earlier is not None)
        macros = [clause.name.text for clause in self.written.clauses if isinstance(clause, syntax.Macro)]
        for dim, subscript in enumerate(self.written.subscripts):
            is_name, kind = isinstance(subscript, syntax.Name), self.expressions.kind_of(subscript.text)
            if is_name and not kind and not (may_scatter and subscript.text in macros):
                self.bare[dim] = self.expressions.index(subscript).expr
            elif may_scatter:
                continue
            elif is_name:
                problem = "is repeated on the left" if kind == "index" else f"is a {kind}, not an index"
                raise subscript.span.error(f"'{subscript.text}' {problem}", "give each dimension its own new name")
            elif not self.gives_position:
                declared = f"float({', '.join('MNPQ'[:rank])}) {self.name}"
                raise subscript.span.error(
                    f"a left-hand subscript must be a bare index, unless the lengths of '{self.name}' are known",
                    f"to scatter, write '{self.name}' first, or declare it as a result, such as '-> ({declared})'",
                )
            else:
                raise subscript.span.error(
                    f"with '{self.written.assignment.text}', a left-hand subscript must be a bare index",
                    "move the arithmetic to the right-hand side, or scatter the positions in another statement",
                )
        if self.earlier and rank != len(self.earlier.box):
            raise self._rank_error("was first written with", len(self.earlier.box))
        if self.result and is_declared and rank != len(self.result.dims or ()):
            raise self._rank_error("is declared with", len(self.result.dims or ()))

    def _declared_box(self) -> tuple[Range, ...]:
        assert self.result
        box, known = [], self.scope.sizes | self.scope.scalar_sizes
        for dim in self.result.dims or ():
            for name in (each for each in walk([dim]) if isinstance(each, syntax.Name) and each.text not in known):
                raise name.span.error(
                    f"undefined variable '{name.text}': a scatter needs this length of '{self.name}'",
                    suggest(name.text, known) or f"use an input's size, or add the input 'int {name.text}'",
                )
            box.append(Range(Size.of(0), length := self._bound(dim)))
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

    def _clause(self, clause: syntax.Clause) -> None:
        match clause:
            case syntax.Exists(value):
                self.witnesses.append(self.expressions.check(value).expr)
            case syntax.Macro(name, value):
                expressions.refuse_builtin_name(name)
                typed = self.expressions.macro(value)
                if kind := self.expressions.kind_of(name.text):
                    raise name.span.error(f"'{name.text}' is already defined, as a {kind}", "choose another name")
                self.expressions.macros[name.text] = typed
            case syntax.InClause(index, lo, hi):
                kind = self.expressions.kind_of(index.text)
                if kind not in (None, "index"):
                    message = f"undefined variable '{index.text}': 'in' needs an index, and this is a {kind}"
                    raise index.span.error(message, "give the index a name of its own")
                if index.text in self.fixed:
                    raise index.span.error(f"'{index.text}' already has a range", "keep one 'in' clause")
                self.expressions.index(index)
                self.fixed[index.text] = Range(self._bound(lo), self._bound(hi))

    def _bound(self, written: syntax.Expr) -> Size:
        value = self.expressions.check(written, is_position=True)
        fix = "a bound is an integer expression of literals, sizes and integer scalars"
        if reads := reads_in([value.expr]):
            raise reads[0].span.error("tensor accesses cannot be used in this context", fix)
        if indices := indices_in([value.expr]):
            raise written.span.error(f"a bound cannot depend on the index '{indices[0]}'", fix)
        for node in walk([written]):
            if isinstance(node, syntax.Call) and node.text in ARITY.keys() - KEEP_INTEGERS:
                raise node.span.error(f"a bound cannot call '{node.text}'", fix)
        expressions.require_integer(value, written.span)
        if (form := form_of(value.expr)) is None:
            raise written.span.error("expected integral type throughout this bound", fix)
        self.scope.bounding |= {*form.offset.names, *(node.text for node in walk([written]))}
        return form.offset

    def _check_self_reads(self, indices: tuple[str, ...] | None, reduced: tuple[str, ...]) -> None:
        """A scatter has no `indices` at which it could read its target."""
        unevaluated = reads_in(self.witnesses)
        for read in self.expressions.reads:
            if read.tensor != self.name or read in unevaluated:
                continue
            if indices is None:
                message = f"a scatter cannot read its target '{self.name}': recurrences are not supported"
                raise read.span.error(message, "write the result to another tensor")
            if tuple(each.name if isinstance(each, Index) else None for each in read.operands) != indices:
                raise read.span.error(
                    f"'{self.name}' may read itself only at its left-hand subscripts: recurrences are not supported",
                    "write the result to another tensor",
                )
            if reduced:
                message = f"'{self.name}' cannot read itself while reducing over '{reduced[0]}'"
                raise read.span.error(message, "write the result to another tensor")

    def _check_reducer(self, indices: tuple[str, ...], reduced: tuple[str, ...]) -> None:
        if self.gives_position and len(reduced) != 1:
            found = f"has {', '.join(map(repr, reduced))}" if reduced else "has none"
            raise self.written.assignment.span.error(
                f"'{self.written.assignment.text}' needs exactly one reduction variable, but this statement {found}",
                "put every index but one on the left; to search two dimensions, read x(k / W, k % W)",
            )
        if self.reducer:
            return
        for index in (*reduced, *self.fixed, *indices_in(self.witnesses)):
            if index not in indices:
                raise self._first_use(index).error(
                    f"this statement has the reduction variable '{index}' but does not specify a reduction",
                    f"write '+=!' to sum over {index}, starting from zero, or correct the name",
                )

    def _first_use(self, index: str) -> Span:
        """Where a troublesome index first appears, unless it is really a tensor that is not written yet."""
        span = self.expressions.indices[index]
        if index in self.scope.targets and all(index != left.text for left in self.written.subscripts):
            raise expressions.read_before_write(index, span)
        return span

    def _target_type(self, value: Typed) -> DType:
        declared = BY_NAME[self.result.type.text] if self.result and self.result.type else None
        declared = self.earlier.dtype if self.earlier and self.name in self.scope.updated else declared
        dtype = declared or (self.earlier.dtype if self.earlier else value.type)
        held = dtype.computed_as if declared and value.type is DType.FLOAT32 else dtype
        plain = replace(value, type=value.promoted or value.type)
        if all(promotion.common_type([each, Typed(value.expr, held)]) is not held for each in (value, plain)):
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
        symbol = self.written.assignment.text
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

    def _ranges(self, evaluated: Sequence[Expr], target: Read | None, indices: tuple[str, ...]) -> dict[str, Range]:
        inference = infer_ranges(evaluated, self.witnesses, target, self.fixed, self.scope.tensors, self.short_form)
        self.scope.bounding |= inference.sizes
        if unresolved := [index for index in indices if index not in inference.ranges]:
            raise self._first_use(unresolved[0]).error(
                f"cannot infer the range of {', '.join(map(repr, unresolved))}: it is ambiguous or unbounded",
                f"give one with 'where {unresolved[-1]} in lo:hi'",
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

    def _origin_rules(self, indices: tuple[str, ...], box: tuple[Range, ...]) -> Iterator[Rule]:
        for index, found in zip(indices, box, strict=True):
            if self.result:
                yield Rule(
                    found.lo.max(-found.lo),
                    self.expressions.indices[index],
                    f"'{self.name}' does not start at 0: position 0 holds {index} = {{}}",
                    (found.lo,),
                    f"to start at 0, write '{index} + {found.lo}' for {index} on the right".replace("+ -", "- "),
                    is_error=False,
                )
