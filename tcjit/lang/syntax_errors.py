"""Saying why a text does not parse."""

import re
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from tcjit.errors import Error, ProgramWarning
from tcjit.lang.habits.spellings import LOOP_FORM
from tcjit.lang.source import Source, Span
from tcjit.support.messages import brief, typing_slip, warn

_TOKEN_WORDS = {"NAME": "a name", "NUMBER": "a number", "TYPE": "a type", "REDUCE": "+=!", "$END": "the end"}
_SPLIT_NUMBER = re.compile(r"#.*|(?<![\w.])([1-9]\d{0,2},0\d\d)(?![\w.])")


def stray_character(source: Source, stray: UnexpectedCharacters) -> Error:
    at = stray.pos_in_stream or 0
    return Span(source, at, at + 1).error(f"stray character {stray.char!r}", typing_slip(stray.char) or "remove it")


def unexpected_token(source: Source, unexpected: UnexpectedToken, parser: Lark) -> Error:
    def spell(terminal: str) -> str:
        return _TOKEN_WORDS.get(terminal) or parser.get_terminal(terminal).pattern.value

    token = unexpected.token
    span = Span(source, token.start_pos or 0, token.end_pos or 0)
    found = "the end of the program" if token.type == "$END" else brief(str(token))
    accepted = set(unexpected.accepts or unexpected.expected) - {"TARGETS"}
    if {"NUMBER", "MINUS"} <= accepted:
        wanted = ["an expression"]
    elif "STAR" in accepted:
        closers = accepted & {"RPAR", "COMMA", "COLON", "RBRACE"}
        wanted = ["an operator", *sorted(map(spell, closers))]
    else:
        wanted = sorted(map(spell, accepted))
    before, after = source.text[max(span.end - 40, 0) : span.end], source.text[span.end : span.end + 20]
    numerals = re.findall(r"[\d,]*$", before)[0] + re.findall(r"^[\d,]*", after)[0]
    fix = typing_slip(numerals) or f"put {wanted[-1]} before it, or remove it"
    return span.error(f"expected {' or '.join(wanted)} but found {found}", fix)


def check_words(source: Source, node: Tree[Token]) -> None:
    """`ranks`, `for` and `reversed` are not reserved, so the grammar takes any name for them."""

    def require(word: Any, wanted: str, expected: str, fix: str) -> None:
        if word != wanted:
            span = Span(source, word.start_pos, word.end_pos)
            raise span.error(f"expected {expected} but found {brief(str(word))}", fix)

    if node.data == "ranks_clause":
        require(node.children[1], "ranks", "in, ranks or =", f"write '{node.children[0]} in lo:hi'")
    elif node.data == "reversed_steps":
        require(node.children[0], "reversed", "lo:hi or reversed(lo:hi)", LOOP_FORM)
    elif node.data == "loop":
        require(node.children[0], "for", "for", LOOP_FORM)
        if not any(each.children for each in node.find_data("statements")):
            require(node.children[-1], "", "a statement", "give the loop something to repeat, or remove it")


def warn_of_split_number(source: Source) -> None:
    """`float(1,024)` is valid, and has two dimensions."""
    if split := next((match for match in _SPLIT_NUMBER.finditer(source.text) if match[1]), None):
        span, fix = Span(source, *split.span()), f"{typing_slip(split[0])}, or put a space after the comma"
        warn(span.describe("warning", f"'{span.text}' is read as two numbers", fix), ProgramWarning)
