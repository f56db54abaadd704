"""Text to syntax tree."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedInput, UnexpectedToken, v_args
from lark.visitors import Transformer_NonRecursive

from tcjit.errors import ProgramError, ProgramWarning
from tcjit.lang import limits, syntax, syntax_errors
from tcjit.lang.builtins import is_built_in
from tcjit.lang.habits.helps import with_habit_help
from tcjit.lang.habits.scene import Known
from tcjit.lang.source import Source, Span
from tcjit.lang.syntax import Definition, Expr, Function, Name, Parameter
from tcjit.support.graph import walk
from tcjit.support.messages import suggest, warn

_Arguments = tuple[tuple[Expr, ...], Span]
_Steps = tuple[Expr, Expr, bool]
Outside = Callable[[str], Function | None]  # finds a function that is not in the text


def _no_kernel(name: str) -> None:
    return None


@cache
def _parser() -> Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", start=["source", "short_form"])


def has_header(source: Source) -> bool:
    """Whether the text is whole functions, as opposed to the short form."""
    return re.search(r"^[^#\n]*\bdef\b", source.text, re.MULTILINE) is not None


def parse_functions(source: Source, outside: Outside = _no_kernel) -> dict[str, Function]:
    """Those of tensors. They may call each other, the text's functions of values, and what `outside` knows."""
    siblings: dict[str, Definition] = {}
    for parsed in _parse(source, "source"):
        if isinstance(parsed, Function):
            limits.check_function(parsed)
        if parsed.name in siblings:
            message = f"'{parsed.name}' is defined again; the first definition is used"
            warn(parsed.span.describe("warning", message, "rename or remove one of them"), ProgramWarning)
        siblings.setdefault(parsed.name, replace(parsed, siblings=siblings))
    if not (functions := {name: each for name, each in siblings.items() if isinstance(each, Function)}):
        raise ProgramError(f"{source.filename}: no function found; write 'def f(float(N) x) -> (y) {{ y(i) = x(i) }}'")
    for function in functions.values():
        siblings |= {name: each for name, each in _kernels_called(function, outside).items() if name not in siblings}
    return functions


def parse_function(source: Source, name: str | None = None, outside: Outside = _no_kernel) -> Function:
    """The function called `name`, which may be left out if there is only one that no other calls."""
    functions = parse_functions(source, outside)
    called = {callee for each in functions.values() for callee in each.callees if callee != each.name}
    entries = [each for each in functions if each not in called] or list(functions)[:1]
    if name is None and len(entries) > 1:
        raise ProgramError(f"{source.filename} defines {', '.join(functions)}: give the name of the one to use")
    if name is not None and name not in functions:
        hint = suggest(name, functions) or f"it has {', '.join(functions)}"
        raise ProgramError(f"{source.filename} has no function '{name}'; {hint}")
    return functions[name or entries[0]]


def parse_short_form(
    source: Source, name: str, inputs: Sequence[str], results: Sequence[str] | None, outside: Outside = _no_kernel
) -> Function:
    statements: tuple[syntax.Statement, ...] = _parse(source, "short_form", inputs)
    first, last = (each.loops[0].span if each.loops else each.span for each in (statements[0], statements[-1]))
    span = first.through(last)

    def parameters(names: Sequence[str]) -> tuple[Parameter, ...]:
        return tuple(Parameter(Name(span, each)) for each in names)

    result_names = results or [each.text for each in (statements[-1].target, *statements[-1].further_targets)]
    function = Function(span, name, parameters(inputs), parameters(result_names), statements, True, bool(results))
    limits.check_function(function)
    return replace(function, siblings=_kernels_called(function, outside))


def _kernels_called(function: Function, outside: Outside) -> dict[str, Function]:
    calls = [x.text for x in walk(function.expressions) if isinstance(x, syntax.Call) and not is_built_in(x.text)]
    calls += [each.value.text for each in function.statements if syntax.is_call(each)]
    return {name: found for name in sorted(set(calls) - function.own_names) if (found := outside(name))}


def _parse(source: Source, start: str, inputs: Sequence[str] | None = None) -> Any:
    """Only the short form has `inputs`."""
    limits.check_text(source)
    try:
        tree = _tree(source, start)
    except ProgramError as error:
        raise with_habit_help(error, Known(inputs), is_syntax=True) from None
    syntax_errors.warn_of_split_number(source)
    return _TreeBuilder(source).transform(tree)


def _tree(source: Source, start: str) -> Tree[Token]:
    try:
        tree = _parser().parse(source.text, start=start, on_error=_retry_as_name)
    except UnexpectedCharacters as stray:
        raise syntax_errors.stray_character(source, stray) from None
    except UnexpectedToken as unexpected:
        raise syntax_errors.unexpected_token(source, unexpected, _parser()) from None
    for node in tree.iter_subtrees():
        syntax_errors.check_words(source, node)
    return tree


def _retry_as_name(error: UnexpectedInput) -> bool:
    """Where no reduction can stand, `argmax=!c` gives `!c` to something that the program calls `argmax`."""
    if not isinstance(error, UnexpectedToken) or error.token not in ("argmax=!", "argmin=!"):
        return False
    start = error.token.start_pos or 0
    for kind, text in (("NAME", error.token[:-2]), ("EQUAL", "="), ("BANG", "!")):
        error.interactive_parser.feed_token(Token(kind, text, start_pos=start, end_pos=start + len(text)))
        start += len(text)
    return True


@v_args(inline=True)
class _TreeBuilder(Transformer_NonRecursive[Token, Any]):
    """One method for each rule of the grammar."""

    def __init__(self, text: Source) -> None:
        super().__init__()
        self._text = text

    def _span(self, token: Token) -> Span:
        return Span(self._text, token.start_pos or 0, token.end_pos or 0)

    def _sequence(self, *items: Any) -> tuple[Any, ...]:
        return items

    source = parameters = dims = clauses = _sequence

    def statements(self, *items: syntax.Statement | tuple[syntax.Statement, ...]) -> tuple[syntax.Statement, ...]:
        return tuple(each for item in items for each in (item if isinstance(item, tuple) else [item]))

    short_form = statements

    def loop(
        self, keyword: Token, index: Token, steps: _Steps, body: tuple[syntax.Statement, ...], brace: Token
    ) -> tuple[syntax.Statement, ...]:
        loop = syntax.Loop(self._span(keyword).through(self._span(brace)), self.name(index), *steps)
        return tuple(replace(each, loops=(loop, *each.loops)) for each in body)

    def steps(self, lo: Expr, hi: Expr) -> _Steps:
        return lo, hi, False

    def reversed_steps(self, _word: Token, _opening: Token, lo: Expr, hi: Expr, _closing: Token) -> _Steps:
        return lo, hi, True

    def function(
        self,
        keyword: Token,
        name: Token,
        inputs: tuple[Parameter, ...],
        results: tuple[Parameter, ...],
        statements: tuple[syntax.Statement, ...],
        brace: Token,
    ) -> Function:
        return Function(self._span(keyword).through(self._span(brace)), str(name), inputs, results, statements)

    def value_function(
        self, keyword: Token, name: Token, parameters: tuple[Parameter, ...], value: Expr
    ) -> syntax.ValueFunction:
        names = [each.name for each in parameters]
        for each in (each for each in parameters if each.type):
            raise each.name.span.error("a function of values takes no types", f"write '{each.name.text}' alone")
        for again in (each for at, each in enumerate(names) if any(each.text == x.text for x in names[:at])):
            raise again.span.error(f"'{again.text}' is already defined", "give each parameter its own name")
        syntax.refuse_builtin_name(self.name(name))
        return syntax.ValueFunction(self._span(keyword).through(value.span), str(name), tuple(names), value)

    def spaced_value_function(self, keyword: Token, name: Token, names: Token, value: Expr) -> syntax.ValueFunction:
        return self.value_function(keyword, name, tuple(map(Parameter, self._targets(names)[0])), value)

    def _targets(self, token: Token) -> tuple[tuple[Name, ...], syntax.Operator]:
        """The names of `(a, b) =`, and its sign."""
        whole = self._span(token)
        places = (Span(self._text, whole.start + x.start(), whole.start + x.end()) for x in re.finditer(r"\w+", token))
        return tuple(Name(each, each.text) for each in places), syntax.Operator(
            replace(whole, start=whole.end - 1), "="
        )

    def call_statement(self, targets: Token, value: Expr) -> syntax.Statement:
        (first, *others), sign = self._targets(targets)
        span = self._span(targets).through(value.span)
        return syntax.Statement(span, first, (), sign, value, (), further_targets=tuple(others))

    def spaced_statement(self, target: Token, subscripts: Token, *rest: Any) -> syntax.Statement:
        names, sign = self._targets(subscripts)
        return self.statement(target, (names, sign.span), sign, *rest)

    def run(self, token: Token) -> Expr:
        return syntax.Run(self._span(token), str(token))

    def cast_like(self, name: Token, arguments: _Arguments) -> Expr:
        return syntax.CastLike(self._span(name).through(arguments[1]), str(name), arguments[0])

    def bare_result(self, name: Token) -> tuple[Parameter]:
        return (self.untyped_parameter(name),)

    def untyped_parameter(self, name: Token) -> Parameter:
        return Parameter(self.name(name))

    def parameter(self, dtype: Token, dims: tuple[Expr, ...] | None, name: Token) -> Parameter:
        return Parameter(self.name(name), self.name(dtype), dims)

    def statement(
        self,
        target: Token,
        subscripts: _Arguments | None,
        assignment: syntax.Operator,
        value: Expr,
        _library_name: Token | None,
        _library_arguments: _Arguments | None,
        clauses: tuple[syntax.Clause, ...] | None,
    ) -> syntax.Statement:
        last = list(vars(clauses[-1]).values())[-1] if clauses else value
        span = self._span(target).through(last.span)
        left = subscripts[0] if subscripts else ()
        return syntax.Statement(span, self.name(target), left, assignment, value, clauses or ())

    def assignment(self, token: Token) -> Expr:
        return syntax.Operator(self._span(token), str(token))

    def in_clause(self, index: Token, lo: Expr, hi: Expr) -> syntax.InClause:
        return syntax.InClause(self.name(index), lo, hi)

    def ranks_clause(self, index: Token, _word: Token, lo: Expr, hi: Expr) -> syntax.RanksClause:
        return syntax.RanksClause(self.name(index), lo, hi)

    def macro(self, name: Token, value: Expr) -> syntax.Macro:
        return syntax.Macro(self.name(name), value)

    def exists(self, value: Expr) -> syntax.Exists:
        return syntax.Exists(value)

    def choice(self, condition: Expr, chosen: Expr, other: Expr) -> Expr:
        return syntax.Operator(condition.span.through(other.span), "?:", (condition, chosen, other))

    def binary(self, left: Expr, symbol: Token, right: Expr) -> Expr:
        return syntax.Operator(left.span.through(right.span), str(symbol), (left, right))

    def unary(self, symbol: Token, operand: Expr) -> Expr:
        return syntax.Operator(self._span(symbol).through(operand.span), str(symbol), (operand,))

    def number(self, token: Token) -> syntax.Number:
        return syntax.Number(self._span(token), token.replace("_", ""))

    def name(self, token: Token) -> Name:
        return Name(self._span(token), str(token))

    def length_of(self, token: Token) -> Expr:
        return syntax.LengthOf(self._span(token), str(token))

    def call(self, name: Token, arguments: _Arguments) -> Expr:
        return syntax.Call(self._span(name).through(arguments[1]), str(name), arguments[0])

    def parenthesised(self, opening: Token, inner: Expr, closing: Token) -> Expr:
        return replace(inner, span=self._span(opening).through(self._span(closing)))

    def arguments(self, *items: Any) -> _Arguments:
        return items[:-1], self._span(items[-1])

    def type_and_value(self, dtype: Token, value: Expr, closing: Token) -> _Arguments:
        return self.arguments(self.name(dtype), value, closing)
