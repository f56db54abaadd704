"""Warnings for statements that are valid, but surely not meant. docs/diagnostics.md lists them."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise

from tcjit.errors import ProgramError
from tcjit.lang import syntax
from tcjit.lang.affine import Form, exact_form
from tcjit.lang.check.expressions import ExpressionChecker
from tcjit.lang.check.promotion import Typed
from tcjit.lang.check.statements import StatementChecker
from tcjit.lang.dtypes import BY_NAME, DType
from tcjit.lang.program import (
    COMPARISONS,
    Expr,
    Index,
    Read,
    Reducer,
    Rule,
    SizeValue,
    Statement,
    indices_in,
    reads_in,
    unguarded_reads,
)
from tcjit.lang.sizes import Size
from tcjit.lang.source import Span, offer
from tcjit.support.forking import cached_property
from tcjit.support.graph import fold, walk

_Term = tuple[bool, syntax.Expr]  # whether it is subtracted
_ROUNDINGS = frozenset({"floor", "ceil", "round", "rint", "trunc"})


class _Typing(ExpressionChecker):
    """Checks a statement's expressions again, and keeps the type of every node."""

    def __init__(self, checked: ExpressionChecker) -> None:
        super().__init__(checked.scope, checked.constants)
        self.macros, self.indices = checked.macros, dict(checked.indices)
        self.types: dict[syntax.Expr, Typed] = {}

    def _visit(self, node: syntax.Expr, operands: list[Typed]) -> Typed:
        self.types[node] = typed = super()._visit(node, operands)
        return typed


def suspects(checker: StatementChecker, made: Sequence[Statement]) -> list[Rule]:
    """`made` has the statements that the written one stands for."""
    found = _Suspects(checker, made[0])
    kinds = found.quotients, found.truncations, found.chains, found.repeated_terms, found.paired_sizes
    return [rule for kind in kinds for rule in kind()]


def negative_subscripts(checker: StatementChecker, made: Sequence[Statement]) -> Iterator[Rule]:
    """`x(-1)` is an error at the call in any case. These say what to write."""
    statement, tensors = made[0], checker.scope.tensors
    negatives = [
        (node, dim, at)
        for node in walk([checker.written.value])
        for dim, at in enumerate(node.operands if isinstance(node, syntax.Call) else ())
        if _is(at, "-", count=1) and at.operands[0].text.isdigit() and _has_own_text(node)
    ]
    if not negatives or statement.bounds or statement.loops:
        return
    reads_at = defaultdict[int, list[Read]](list)
    for read in unguarded_reads([statement.value]):
        reads_at[id(read.span)].append(read)
    for node, dim, at in negatives:
        for read in reads_at[id(node.span)]:
            box, back = tensors[read.tensor].box[dim], at.operands[0].text
            if box.lo.constant == 0 and back.strip("0"):
                points = reduce(Size.min, (each.length for each in statement.ranges.values()), Size.of(1))
                message = f"this read is out of range: a subscript reaches -{back}, and none counts from the end"
                yield Rule(points, at.span, message, (), offer(f"{_name(read)}.{dim} - {back}"))


class _Suspects:
    def __init__(self, checker: StatementChecker, statement: Statement) -> None:
        self.checker, self.written, self.statement = checker, checker.written, statement
        self.macros = [each for each in self.written.clauses if isinstance(each, syntax.Macro)]
        self.roots = [*(each.value for each in self.macros), self.written.value]
        self.nodes = list(walk(self.roots))
        # Nested quotients, and terms with a macro in common, ask about the same nodes.
        self.forms: dict[Expr, Form | None] = {}
        self.summed: dict[Expr, bool] = {}

    @cached_property
    def types(self) -> dict[syntax.Expr, Typed]:
        """Few statements need them. They are empty where the target now hides a built-in that the statement calls."""
        typing = _Typing(self.checker.expressions)
        with contextlib.suppress(ProgramError):
            for root in self.roots:
                typing.check(root)
            return typing.types
        return {}

    @cached_property
    def users(self) -> dict[syntax.Expr, syntax.Expr]:
        """That of a macro's value is the last use of its name."""
        names = {node.text: node for node in self.nodes if isinstance(node, syntax.Name)}
        users: dict[syntax.Expr, syntax.Expr] = {
            x.value: names[x.name.text] for x in self.macros if x.name.text in names
        }
        return users | {each: node for node in self.nodes for each in node.operands}

    @cached_property
    def factors_of_floats(self) -> set[syntax.Expr]:
        return self._reaching_floats("*", "?:")

    @cached_property
    def terms_of_floats(self) -> set[syntax.Expr]:
        return self._reaching_floats("*", "?:", "+", "-")

    def quotients(self) -> Iterator[Rule]:
        """Of integers, where a fraction is lost on the way to a float."""
        for node in self.nodes:
            if not _is(node, "/") or isinstance(node.operands[0], syntax.Call) or not self.types:
                continue
            if self.types[node].type.is_float or node not in self.terms_of_floats or not (loss := self._loss(node)):
                continue
            # A whole number such as `5 / 2` may be meant as an offset, so it passes no integer sum.
            if loss not in ("is 0", "rounds down") and node not in self.factors_of_floats:
                continue
            top = node.operands[0]
            real = f"{top.text}.0" if top.span.text.isdigit() else f"float({top.span.text})"
            note = "or int32(...) around it if it is to round down"
            fix = offer(_with(node.span, top.span, real), note) if _has_own_text(node) else f"pass a float, {note}"
            yield _warning(node.span, f"'{node.span.text}' divides integers, so it {loss}", fix)

    def _loss(self, quotient: syntax.Expr) -> str:
        """Nothing where rounding down may be meant, as in `K / 2`."""
        top, bottom = (self.types[each].expr for each in quotient.operands)
        above, below = (each.size.constant if isinstance(each, SizeValue) else None for each in (top, bottom))
        if above is not None and below is not None:
            return f"is {above // below}" if below and above % below else ""
        if above and (abs(above) == 1 or isinstance(bottom, SizeValue)):
            return "rounds down"
        if isinstance(bottom, SizeValue) and below is None and (form := exact_form(top, self.forms)):
            if not form.indices or not form.indices <= self.statement.ranges.keys():
                return ""
            least, greatest = form.extremes(self.statement.ranges)
            return "is 0" if least.never_negative and (bottom.size - greatest - 1).never_negative else ""
        return ""

    def _reaching_floats(self, *passes: str) -> set[syntax.Expr]:
        """The nodes whose value goes into a float, through nothing but those operators."""
        tensors = self.checker.scope.tensors
        found = {self.written.value} if tensors[self.checker.name].dtype.is_float else set()
        for node in reversed(self.nodes):
            user = self.users.get(node)
            if not user or (isinstance(user, syntax.Call) and user.text in tensors):
                continue
            beside = user.operands if user.text in COMPARISONS.values() else [user]
            is_call = isinstance(user, syntax.Call | syntax.CastLike)
            is_passed = user in found and not is_call and (user.text in passes or len(user.operands) < 2)
            if is_passed or any(self.types[each].type.is_float for each in beside):
                found.add(node)
        return found

    def truncations(self) -> Iterator[Rule]:
        """What a function that was written for floats does to integers."""
        for node in self.nodes if _ROUNDINGS.isdisjoint(x.text for x in self.nodes) else ():
            if not isinstance(node, syntax.CastLike) or not self.types or self.types[node].type.is_float:
                continue
            if self.types[node.operands[0]].type.is_float:
                fix = "pass floats, or put trunc(...) around the value if that is meant"
                yield _warning(node.span, f"this converts to {self.types[node].type}, so it drops the fraction", fix)
        value, is_sum = self.written.value, self.statement.reducer is Reducer.SUM and self.statement.reduced
        if is_sum and _is(value, "/") and self._is_read(value.operands[0]) and self.types:
            count = self.types[value.operands[1]].expr
            is_size = any(isinstance(x, SizeValue) and x.size.constant is None for x in walk([count]))
            if is_size and not self.types[value].type.is_float and not (reads_in([count]) or indices_in([count])):
                fix = "pass floats, or divide the whole sum; or put int32(...) around the term if that is meant"
                yield _warning(value.span, "this divides integers, so each term of the mean rounds down", fix)

    def chains(self) -> Iterator[Rule]:
        """`a < b < c` compares a bool with `c`."""
        chained = [node for node in self.nodes if _is_comparison(node) and _is_open_comparison(node.operands[0], node)]
        inner = {node.operands[0] for node in chained}
        for node in (each for each in chained if each not in inner and self.types):
            links = [node]
            while _is_open_comparison(links[-1].operands[0], links[-1]):
                links.append(links[-1].operands[0])
            links.reverse()
            if all(x.text in ("==", "!=") and self.types[x.operands[1]].type is DType.BOOL for x in links[1:]):
                continue
            message = f"comparisons do not chain: this compares the bool '{node.operands[0].span.text}' with a number"
            yield _warning(node.span, message, _unchained(links))

    def repeated_terms(self) -> Iterator[Rule]:
        """A bias inside a sum. Parentheses around the right-hand side say that all of it is to be summed."""
        value, statement = self.written.value, self.statement
        if statement.reducer is not Reducer.SUM or not statement.reduced or statement.scatter:
            return
        if len(terms := _terms(value, self.written.span)) < 2 or not self.types:
            return
        summed = [each for each in terms if self._is_summed(each[1])]
        is_product = any(self._is_contraction(term) for _, term in summed)
        is_plain = not any(is_subtracted for is_subtracted, _ in terms)
        biases = [each for each in terms if not self._is_summed(each[1])]
        if summed and biases and (is_product or is_plain) and all(self._is_bias(term) for _, term in biases):
            indices = ", ".join(map(repr, statement.reduced))
            message = f"'{biases[0][1].span.text}' is inside the sum, so it counts once for each value of {indices}"
            span = Span(value.span.source, value.span.start, self.written.span.end, value.span.caller)
            yield _warning(span, message, self._moved_out(summed, biases))

    def _is_summed(self, node: syntax.Expr) -> bool:
        def visit(each: Expr, operands: list[bool]) -> bool:
            return each.name in self.statement.reduced if isinstance(each, Index) else any(operands)

        return fold(self.types[node].expr, visit, self.summed)

    def _is_contraction(self, term: syntax.Expr) -> bool:
        """Whether it multiplies different tensors along a summed index."""
        reads = [x for x in _factors(term, ("*", "/")) if self._is_read(x) and self._is_summed(x)]
        return len({each.text for each in reads}) > 1

    def _is_bias(self, term: syntax.Expr) -> bool:
        """A read, perhaps scaled. A constant, a quotient or a function of one is more likely part of each term."""
        factors = _factors(term, ("*",))
        return any(map(self._is_read, factors)) and all(
            self._is_read(x) or isinstance(x, syntax.Number) for x in factors
        )

    def _is_read(self, node: syntax.Expr) -> bool:
        while isinstance(node, syntax.Call) and node.operands and node.text in (*BY_NAME, "pad"):
            node = node.operands[0]
        return isinstance(node, syntax.Call | syntax.Name) and node.text in self.checker.scope.tensors

    def _moved_out(self, summed: Sequence[_Term], biases: Sequence[_Term]) -> str:
        written, note = self.written, "or put the whole right-hand side in parentheses if that is meant"
        used = indices_in(self.types[term].expr for _, term in summed)
        ranged = {each.index.text for each in written.clauses if isinstance(each, syntax.InClause)}
        is_own = all(_is_inside(term.span, written.value.span) for _, term in (*summed, *biases))
        macros = self.checker.expressions.macros.keys() & {x.text for x in walk(term for _, term in biases)}
        if not is_own or macros or not set(used) - ranged >= set(self.statement.indices):
            return f"add it in a statement of its own, {note}"
        left = Span(written.span.source, written.span.start, written.assignment.span.start).text
        clauses = Span(written.span.source, written.value.span.end, written.span.end).text
        return offer(f"{_sum(summed)} {clauses}".strip() + f"  {left} += {_sum(biases)}", note)

    def paired_sizes(self) -> Iterator[Rule]:
        """They apply at a call where the lengths do differ. The short form has an error for that."""
        checker, tensors = self.checker, self.checker.scope.tensors
        if checker.short_form:
            return
        given = {*checker.clauses.fixed, *checker.clauses.ragged}
        first: dict[str, tuple[Read, int, Size]] = {}
        seen: set[tuple[str, Size]] = set()
        for read in unguarded_reads([self.statement.value]):
            for dim, (at, box) in enumerate(zip(read.operands, tensors[read.tensor].box, strict=True)):
                is_declared = box.lo.constant == 0 and (box.hi.name or box.hi.constant is not None)
                if not isinstance(at, Index) or at.name in given or not is_declared or (at.name, box.hi) in seen:
                    continue
                other, other_dim, length = first.setdefault(at.name, (read, dim, box.hi))
                seen.add((at.name, box.hi))
                # A diagonal is meant, and so are two numbers that the author has written side by side.
                if other is not read and (length.name or box.hi.name):
                    index, names = checker.expressions.indices[at.name].text.strip("( )"), (_name(other), _name(read))
                    message = f"'{index}' runs over {{}} elements of '{names[0]}', but {{}} of '{names[1]}'"
                    shorter = f"{index} in 0:min({names[0]}.{other_dim}, {names[1]}.{dim})"
                    fix = f"give both the same size, or if the shorter is to win, add 'where {shorter}'"
                    excess = length.distance(box.hi)
                    yield Rule(excess, read.span, f"{message}; the shorter wins", (length, box.hi), fix, is_error=False)


def _warning(span: Span, message: str, fix: str) -> Rule:
    return Rule(Size.of(1), span, message.replace("{", "{{").replace("}", "}}"), (), fix, is_error=False)


def _name(read: Read) -> str:
    """As it is written, which in a called function is not the tensor's own."""
    return read.span.text.lstrip("( ").partition("(")[0].strip()


def _is(node: syntax.Expr, *symbols: str, count: int = 2) -> bool:
    return isinstance(node, syntax.Operator) and node.text in symbols and len(node.operands) == count


def _is_inside(inner: Span, outer: Span) -> bool:
    return inner.caller == outer.caller and outer.start <= inner.start and inner.end <= outer.end


def _has_own_text(node: syntax.Expr) -> bool:
    """Not so where a call has put an argument in place of a parameter."""
    return all(_is_inside(each.span, node.span) for each in node.operands)


def _is_open(node: syntax.Expr, around: Span) -> bool:
    """Whether a binary operator stands in that text with no parentheses of its own."""
    ends = node.operands[0].span.start, node.operands[1].span.end
    is_bare = node.span.start == ends[0] or node.span.end == ends[1] or not node.span.text.startswith("(")
    return is_bare and _is_inside(node.span, around)


def _is_comparison(node: syntax.Expr) -> bool:
    return _is(node, *COMPARISONS.values())


def _is_open_comparison(node: syntax.Expr, user: syntax.Expr) -> bool:
    return _is_comparison(node) and _is_open(node, user.span)


def _unchained(links: Sequence[syntax.Expr]) -> str:
    symbols, middles = {each.text for each in links}, [each.operands[1] for each in links[:-1]]
    is_clear = symbols == {"=="} or symbols.isdisjoint(("==", "!="))
    if not is_clear or any(_is(each, "&", "|") and _is_open(each, each.span) for each in middles):
        return "put each comparison in parentheses, and join them with && or ||"
    if not all(map(_has_own_text, links)):
        return "join the comparisons with &&, as in 'a < b && b < c'"
    sides = [links[0].operands[0], *(each.operands[1] for each in links)]
    pairs = (f"{a.span.text} {link.text} {b.span.text}" for link, (a, b) in zip(links, pairwise(sides), strict=True))
    return offer(_with(links[-1].span, sides[0].span.through(sides[-1].span), " && ".join(pairs)))


def _with(whole: Span, part: Span, text: str) -> str:
    """The text of `whole`, with `text` in place of its `part`."""
    source = whole.source.text
    code = source[whole.start : part.start] + text + source[part.end : whole.end]
    return " ".join(word for line in code.split("\n") for word in line.partition("#")[0].split())


def _terms(value: syntax.Expr, around: Span) -> list[_Term]:
    terms = []
    while _is(value, "+", "-") and _is_open(value, around):
        terms.append((value.text == "-", value.operands[1]))
        value = value.operands[0]
    return [(False, value), *terms[::-1]]


def _factors(term: syntax.Expr, symbols: Sequence[str]) -> list[syntax.Expr]:
    def follow(node: syntax.Expr) -> Sequence[syntax.Expr]:
        return node.operands if _is(node, *symbols) or _is(node, "-", count=1) else ()

    return [node for node in walk([term], follow) if not follow(node)]


def _sum(terms: Sequence[_Term]) -> str:
    text = " ".join(f"{'-' if is_subtracted else '+'} {term.span.text}" for is_subtracted, term in terms)
    return text[2:] if text[0] == "+" else f"-{text[2:]}"
