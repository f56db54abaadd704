"""The most that a program's text may hold. docs/limits.md lists these."""

import re
from collections.abc import Sequence

from tcjit.errors import Error, ProgramError
from tcjit.lang import syntax
from tcjit.lang.source import Source, Span
from tcjit.support.graph import walk

MAX_CHARACTERS = 1 << 20
MAX_STATEMENTS = 10_000
DEEPEST_NESTING = 1000
DEEPEST_LOOP = 8
DEEPEST_CALL = 64
MAX_EXPANDED_NODES = 200_000
HIGHEST_RANK = 64  # NumPy's


def check_text(source: Source) -> None:
    """What can be refused before any time goes into parsing."""
    if len(source.text) > MAX_CHARACTERS:
        raise ProgramError(
            f"{source.filename} has {len(source.text)} characters, and the limit is {MAX_CHARACTERS}; split it up"
        )
    depth = braces = 0
    for match in re.finditer(r"#.*|[(){}]", source.text):
        depth += (match[0] == "(") - (match[0] == ")")
        braces += (match[0] == "{") - (match[0] == "}")
        if braces > DEEPEST_LOOP + 1:
            raise _too_many_loops(Span(source, *match.span()))
        if depth > DEEPEST_NESTING:
            message = f"parentheses nest too deeply here: the limit is {DEEPEST_NESTING}"
            raise Span(source, *match.span()).error(message, "name a part of it, with 'where t = ...'")


def check_function(function: syntax.Function) -> None:
    statements = function.statements
    if len(statements) > MAX_STATEMENTS:
        message = f"'{function.name}' has {len(statements)} statements, and the limit is {MAX_STATEMENTS}"
        raise statements[MAX_STATEMENTS].span.error(message, "split it into several functions")
    for parameter in function.inputs + function.results:
        _check_rank(parameter.name, parameter.dims or ())
    for statement in statements:
        if len(statement.loops) > DEEPEST_LOOP:
            raise _too_many_loops(statement.loops[DEEPEST_LOOP].index.span)
        _check_rank(statement.target, statement.subscripts)
        for node in walk(statement.expressions):
            _check_rank(node, node.operands)


def check_call_depth(depth: int, call: Span) -> None:
    if depth > DEEPEST_CALL:
        raise call.error(f"calls nest too deeply here: the limit is {DEEPEST_CALL}", "write some of them out")


def check_expanded_nodes(count: int, call: Span) -> None:
    if count > MAX_EXPANDED_NODES:
        message = f"written out, the calls have more than {MAX_EXPANDED_NODES} operations, which is the limit"
        raise call.error(message, "repeat with a 'for' loop, or split the program up")


def check_expanded_statements(count: int, last: Span) -> None:
    if count > MAX_STATEMENTS:
        message = f"written out, the calls have more than {MAX_STATEMENTS} statements, which is the limit"
        raise last.error(message, "repeat with a 'for' loop, or split the program up")


def _too_many_loops(span: Span) -> Error:
    message = f"loops nest too deeply here: the limit is {DEEPEST_LOOP}"
    return span.error(message, "count with one loop, and take its index apart with / and %")


def _check_rank(tensor: syntax.Expr, dims: Sequence[syntax.Expr]) -> None:
    if len(dims) > HIGHEST_RANK:
        message = f"'{tensor.text}' has rank {len(dims)}, and the limit is {HIGHEST_RANK}"
        raise tensor.span.error(message, "merge some of its dimensions")
