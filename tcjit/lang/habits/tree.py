"""A lenient parser for one statement, which reads the expressions of Python and C as well as the language's own."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tcjit.lang.dtypes import BY_NAME

# From loosest to tightest. The words and `**` bind as they do in Python.
_ORDER = ("? if", "|| or", "&& and", "not", "< <= > >= == !=", "|", "^", "&", "<< >>", "+ -", "* / % // @", "!", "**")
LEVELS = {symbol: level for level, symbols in enumerate(_ORDER, start=1) for symbol in symbols.split()}
COMPARISON, PREFIX, ATOM = LEVELS["<"], LEVELS["!"], len(_ORDER) + 1

TYPE_NAMES = {name: name for name in BY_NAME} | {"long": "int64", "short": "int16", "bool_": "bool"}

_TOKEN = r"""(?asx)
    (?P<number> 0[xX]\w+ | (?: \d[\d_]* (?:\.(?!\.)\d*)? | \.\d+ ) (?:[eE][+-]?\d+)? \w* )
  | (?P<sign> (?: (?:arg)?(?:min|max) | \*\* | // | << | >> | [-+*/%&|^] ) =(?!=) !? | =(?!=) )
  | (?P<length> [A-Za-z_]\w*\.\d+ )
  | (?P<name> [A-Za-z_]\w* )
  | (?P<string> "[ !#-~]{0,80}" | '[ -&(-~]{0,80}' )
  | (?P<symbol> \.\.\. | \*\* | // | << | >> | [<>=!]= | && | \|\| | -> | \S )
"""


class NoHelp(Exception):
    """The text is beyond what can be read or rewritten with confidence."""


class Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int


def tokens_of(code: str) -> list[Token]:
    return [Token(each.lastgroup or "", each[0], *each.span()) for each in re.finditer(_TOKEN, code)]


@dataclass(frozen=True, eq=False)
class Node:
    """Its operands are in the order of the text. `kind` is that of a token, or one of:

    - `prefix`, `binary`, `choice` and `cast`, as in `(float)x`;
    - `call`, `brackets` and `attribute`, whose first operand is what they follow;
    - `group` and `tuple`, in parentheses;
    - `keyword`, `slice` and `generator`, among arguments;
    - `statement`, of the left side, the value and the clauses; `in` and `macro`, which are clauses; and `return`.
    """

    kind: str
    text: str
    start: int
    end: int
    operands: tuple["Node", ...] = ()

    @property
    def level(self) -> int:
        if self.kind in ("binary", "choice") or (self.kind, self.text) == ("prefix", "not"):
            return LEVELS[self.text]
        return PREFIX if self.kind in ("prefix", "cast") else ATOM

    @property
    def inner(self) -> "Node":
        """Without the parentheses around it."""
        return self.operands[0].inner if self.kind == "group" else self

    @property
    def integer(self) -> int | None:
        if (self.kind, self.text) == ("prefix", "-") and (value := self.operands[0].integer) is not None:
            return -value
        return int(self.text) if self.kind == "number" and self.text.isdigit() and len(self.text) < 10 else None

    def level_of_operand(self, position: int) -> int:
        """The loosest that can stand there without parentheses."""
        if self.kind == "binary":
            return self.level + (position > 0 or self.level == COMPARISON)
        if self.kind == "choice":
            return self.level + (position == 0)
        if self.kind in ("call", "brackets", "attribute"):
            return 0 if position else ATOM
        return self.level if self.kind in ("prefix", "cast") else 0


class Reader:
    """A word such as `and` is an operator unless it is one of the program's `own` names."""

    def __init__(self, tokens: Sequence[Token], own: Container[str] = ()) -> None:
        self._tokens, self._own, self._at = [*tokens, Token("end", "", 0, 0)], own, 0

    def whole(self) -> Node:
        """A statement, a loop's header, or what may stand as an argument."""
        first = self._peek()
        if self._take_word("for"):
            node = self._clause()
        elif self._take_word("return"):
            values = [self._expression()]
            while self._take(","):
                values.append(self._expression())
            node = self._node("return", "", first, values)
        elif (node := self._slice()) and self._peek().kind == "sign":
            sign, parts = self._next().text, [node, self._expression()]
            while self._take("," if parts[2:] else "where"):
                parts.append(self._clause())
            node = self._node("statement", sign, first, parts)
        self._require("")
        return node

    def _peek(self, ahead: int = 0) -> Token:
        return self._tokens[min(self._at + ahead, len(self._tokens) - 1)]

    def _next(self) -> Token:
        self._at += 1
        return self._peek(-1)

    def _take(self, text: str) -> bool:
        return self._peek().text == text and bool(self._next())

    def _take_word(self, word: str) -> bool:
        return word not in self._own and self._take(word)

    def _require(self, text: str) -> None:
        if not self._take(text):
            raise NoHelp

    def _node(self, kind: str, text: str, first: Token | Node, operands: Sequence[Node] = ()) -> Node:
        return Node(kind, text, first.start, self._peek(-1).end, tuple(operands))

    def _clause(self) -> Node:
        first = self._peek()
        if self._take("exists"):
            return self._expression()
        name = self._node("name", self._next().text, first)
        word = self._next().text
        if word not in ("in", "ranks", "="):
            raise NoHelp
        return self._node("macro" if word == "=" else "in", word, first, [name, self._slice()])

    def _expression(self, loosest: int = 0) -> Node:
        left = self._prefix()
        while (level := LEVELS.get(symbol := self._peek().text, -1)) >= loosest:
            if symbol in self._own or symbol in ("not", "!"):
                break
            self._next()
            if symbol in ("?", "if"):
                middle = self._expression()
                self._require(":" if symbol == "?" else "else")
                left = self._node("choice", symbol, left, [left, middle, self._expression()])
            else:
                right = self._expression(PREFIX if symbol == "**" else level + 1)
                left = self._node("binary", symbol, left, [left, right])
        return left

    def _prefix(self) -> Node:
        first, name, after = self._peek(), self._peek(1).text, self._peek(3)
        if self._take_word("not"):
            return self._node("prefix", "not", first, [self._expression(LEVELS["not"])])
        if first.text in ("-", "+", "!", "~"):
            return self._node("prefix", self._next().text, first, [self._expression(PREFIX)])
        is_type = name in TYPE_NAMES and name not in self._own
        if first.text == "(" and is_type and self._peek(2).text == ")" and after.text not in (")", ",", ""):
            self._at += 3
            return self._node("cast", name, first, [self._expression(PREFIX)])
        node = self._atom()
        while True:
            if self._take("("):
                node = self._node("call", "", node, [node, *self._arguments(")")])
            elif self._take("["):
                node = self._node("brackets", "", node, [node, *self._arguments("]")])
            elif self._peek(1).kind == "name" and self._take("."):
                node = self._node("attribute", self._next().text, node, [node])
            else:
                return node

    def _atom(self) -> Node:
        first = self._next()
        if first.kind in ("name", "number", "length", "string") or first.text == "...":
            return self._node(first.kind, first.text.replace("'", '"'), first)
        if first.text not in ("(", "["):
            raise NoHelp
        items = self._arguments(")" if first.text == "(" else "]")
        if first.text == "[" and len(items) == 1 and items[0].kind == "generator":
            return items[0]
        return self._node("group" if len(items) == 1 and first.text == "(" else "tuple", "", first, items)

    def _arguments(self, closer: str) -> list[Node]:
        items: list[Node] = []
        while not self._take(closer):
            items.append(self._argument())
            if self._peek().text != closer:
                self._require(",")
        return items

    def _argument(self) -> Node:
        first = self._peek()
        if first.text in ("min=", "max=") or (first.kind == "name" and self._peek(1).text == "="):
            self._at += 1 + (first.kind == "name")
            return self._node("keyword", first.text.rstrip("="), first, [self._expression()])
        parts = [self._slice()]
        while self._take_word("for"):
            parts.append(self._clause())
        return self._node("generator", "", first, parts) if parts[1:] else parts[0]

    def _slice(self) -> Node:
        """A slice's text has its colons, and a `_` for each part that is given."""
        first, parts, form = self._peek(), [], ""
        while True:
            if self._peek().text not in (":", ",", ")", "]", ""):
                parts.append(self._expression())
                form += "_"
            if not self._take(":"):
                break
            form += ":"
        if not form:
            raise NoHelp
        return parts[0] if form == "_" else self._node("slice", form, first, parts)
