"""Checking one statement against the scope that the earlier ones left."""

from collections.abc import Iterator, Mapping

from tcjit.errors import TypeMismatch
from tcjit.graph import walk
from tcjit.lang import promotion, syntax
from tcjit.lang.builtins import ARITY, KEEP_INTEGERS
from tcjit.lang.dtypes import BY_NAME, DType
from tcjit.lang.expressions import ExpressionChecker, Scope, read_before_write, refuse_builtin_name, require_integer
from tcjit.lang.monotonic import form_of
from tcjit.lang.program import Expr, Index, Literal, Read, Reducer, Rule, Start, Statement, Tensor, indices_in, reads_in
from tcjit.lang.promotion import Typed
from tcjit.lang.ranges import infer_ranges
from tcjit.lang.sizes import Range, Size
from tcjit.lang.source import Span
from tcjit.messages import counted

_REDUCERS = {"+": Reducer.SUM, "*": Reducer.PRODUCT, "min": Reducer.MIN, "max": Reducer.MAX}


class StatementChecker:
    """`check` adds the target to the scope, and leaves the diagnostics that apply to it in `rules`."""

    def __init__(
        self, written: syntax.Statement, scope: Scope, results: Mapping[str, syntax.Parameter], short_form: bool
    ) -> None:
        self.written = written
        self.scope = scope
        self.short_form = short_form
        self.name = written.target.text
        self.result = results.get(self.name)
        self.earlier = scope.tensors.get(self.name)
        symbol, _, bang = written.assignment.text.partition("=")
        self.reducer = _REDUCERS.get(symbol)
        self.refills = bool(bang)
        self.expressions = ExpressionChecker(scope)
        self.fixed: dict[str, Range] = {}
        self.witnesses: list[Expr] = []
        self.rules: list[Rule] = []

    def check(self) -> Statement:
        left = self._left_side()
        indices = tuple(indices_in(left))
        if self.earlier and self.reducer and self.refills:
            dtype = self.earlier.dtype
            filled = Literal(dtype.computed_as, (), self.reducer.identity(dtype))
            self.expressions.stand_ins[self.name] = Typed(filled, dtype)
        for clause in self.written.clauses:
            self._clause(clause)
        value = self.expressions.check(self.written.value)
        reduced = tuple(index for index in indices_in([value.expr]) if index not in indices)
        self._check_self_reads(indices, reduced)
        self._check_reducer(indices, reduced)
        dtype = self._target_type(value)
        if self.earlier:
            self.witnesses.append(Read(dtype, left, self.name, self.written.target.span))
        ranges = self._ranges(value.expr, indices + reduced)
        box = tuple(ranges[index] for index in indices)
        self.rules += self._overrun_rules(self.earlier, box) if self.earlier else self._origin_rules(indices, box)
        self.scope.tensors.setdefault(self.name, Tensor(self.name, dtype, box))
        converted = promotion.convert(value.expr, dtype.computed_as)
        return Statement(self.written.span, self.name, indices, reduced, ranges, self.reducer, self._start(), converted)

    def _left_side(self) -> tuple[Expr, ...]:
        left = []
        for subscript in self.written.subscripts:
            if not isinstance(subscript, syntax.Name):
                raise subscript.span.error(
                    "a left-hand subscript must be a bare index", "move the arithmetic to the right-hand side"
                )
            if kind := self.expressions.kind_of(subscript.text):
                problem = "is repeated on the left" if kind == "index" else f"is a {kind}, not an index"
                raise subscript.span.error(f"'{subscript.text}' {problem}", "give each dimension its own new name")
            left.append(self.expressions.index(subscript).expr)
        if self.earlier and len(left) != len(self.earlier.box):
            raise self._rank_error("was first written with", len(self.earlier.box))
        if self.result and self.result.type and len(left) != len(self.result.dims or ()):
            raise self._rank_error("is declared with", len(self.result.dims or ()))
        return tuple(left)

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
                refuse_builtin_name(name)
                typed = self.expressions.check(value)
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
        value = self.expressions.check(written)
        fix = "a bound is an integer expression of literals and sizes"
        if reads := reads_in([value.expr]):
            raise reads[0].span.error("tensor accesses cannot be used in this context", fix)
        if indices := indices_in([value.expr]):
            raise written.span.error(f"a bound cannot depend on the index '{indices[0]}'", fix)
        for node in walk([written]):
            if isinstance(node, syntax.Call) and node.text in ARITY.keys() - KEEP_INTEGERS:
                raise node.span.error(f"a bound cannot call '{node.text}'", fix)
        require_integer(value, written.span)
        if (form := form_of(value.expr)) is None:
            raise written.span.error("expected integral type throughout this bound", fix)
        return form.offset

    def _check_self_reads(self, indices: tuple[str, ...], reduced: tuple[str, ...]) -> None:
        unevaluated = reads_in(self.witnesses)
        for read in self.expressions.reads:
            if read.tensor != self.name or read in unevaluated:
                continue
            if tuple(each.name if isinstance(each, Index) else None for each in read.operands) != indices:
                raise read.span.error(
                    f"'{self.name}' may read itself only at its left-hand subscripts: recurrences are not supported",
                    "write the result to another tensor",
                )
            if reduced:
                message = f"'{self.name}' cannot read itself while reducing over '{reduced[0]}'"
                raise read.span.error(message, "write the result to another tensor")

    def _check_reducer(self, indices: tuple[str, ...], reduced: tuple[str, ...]) -> None:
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
            raise read_before_write(index, span)
        return span

    def _target_type(self, value: Typed) -> DType:
        declared = BY_NAME[self.result.type.text] if self.result and self.result.type else None
        dtype = declared or (self.earlier.dtype if self.earlier else value.type)
        held = dtype.computed_as if declared and value.type is DType.FLOAT32 else dtype
        if promotion.common_type([value, Typed(value.expr, held)]) is not held:
            raise self.written.value.span.error(
                f"this value is {value.type}, which is wider than the {dtype} of '{self.name}'",
                f"convert it with {dtype}(...), or make '{self.name}' {value.type} from its first write",
                TypeMismatch,
            )
        if self.reducer is Reducer.SUM and not dtype.is_float and dtype.bits < 32:
            outcome = "only tells whether any term is true" if dtype is DType.BOOL else "wraps"
            self._warn(
                f"a sum into {dtype} {outcome}", f"to count in 32 bits, write int32({self.written.value.span.text})"
            )
        return dtype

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

    def _ranges(self, value: Expr, indices: tuple[str, ...]) -> dict[str, Range]:
        inference = infer_ranges([value, *self.witnesses], self.fixed, self.scope.tensors, self.short_form)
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
        for subscript, new, old in zip(self.written.subscripts, box, earlier.box, strict=True):
            yield Rule(
                (old.lo - new.lo).max(new.hi - old.hi).min(new.length),
                subscript.span,
                f"this writes {{}}:{{}}, outside the {{}}:{{}} that the first write gave '{self.name}'",
                (new.lo, new.hi, old.lo, old.hi),
                "widen the first write, or narrow this one",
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
