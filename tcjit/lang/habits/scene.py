"""What surrounds a failure: its statement, and the names of its function. It is read from the tokens alone."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, pairwise
from typing import NamedTuple

from tcjit.lang.builtins import ARITY, CONSTANTS, KEEP_INTEGERS
from tcjit.lang.dtypes import BY_NAME, DType
from tcjit.lang.habits.tree import LEVELS, Node, NoHelp, Reader, Token, tokens_of
from tcjit.lang.source import Mistake
from tcjit.support.graph import walk

_MODULES = frozenset("np numpy jnp jax lax torch F nn math cp cupy tf tl scipy special".split())
_LONGEST_STATEMENT = 400  # tokens

# Of Python and of C. A `//` divides unless it follows no operand, or prose follows it.
_COMMENT = r"""(?mx) \#.* | /\*[^*]{0,2000}(?:\*(?!/)[^*]{0,2000}){0,100}\*/
    | (?: ^ | (?<=[{};,]) ) [ \t]{0,200} //.*
    | // (?= [ \t]*$ | [ \t]{0,9} \w{1,40} [ \t]{1,9} (?!(?:where|if|else|and|or|for)\b) [A-Za-z] [^=\n]{0,200} $ ) .*
"""


@dataclass(frozen=True)
class Known:
    """What a program's text does not show."""

    short_form_inputs: Sequence[str] | None
    arguments: Mapping[str, tuple[int, DType]] = field(default_factory=dict)  # their ranks and types
    functions: Collection[str] = ()


class Call(NamedTuple):
    """`f(a, b)`, `np.f(a, b)` and `a.f(b)` alike. `module` is "." for a method."""

    name: str
    arguments: tuple[Node, ...]
    module: str


class Scene:
    def __init__(self, mistake: Mistake, known: Known, is_syntax: bool) -> None:
        self.mistake, self.is_syntax, self.is_short_form = mistake, is_syntax, known.short_form_inputs is not None
        self.comments: list[tuple[int, int]] = []
        self.code = re.sub(_COMMENT, self._blank, mistake.span.source.text)
        self.inputs = list(known.short_form_inputs or ())
        self.results: list[str] = []
        self.ranks: dict[str, int | None] = dict.fromkeys(self.inputs)  # of every tensor
        self.dtypes: dict[str, DType] = {}
        self.sizes: set[str] = set()  # and the indices of loops
        self.functions = set(known.functions)
        self.new_target = ""  # the statement's, if this is its first write
        self.is_value_function = False
        self.statement: Node | None = None
        tokens = self._function(tokens_of(self.code))
        self.words = {each.text.partition(".")[0] for each in tokens} | self.functions | set(self.inputs)
        self._read_body(tokens if self.is_short_form else self._read_header(tokens))
        for name, (rank, dtype) in known.arguments.items():
            self.ranks[name], self.dtypes[name] = rank, dtype
        self.nodes: list[Node] = list(walk([self.statement] if self.statement else []))
        self.parents = {each: node for node in self.nodes for each in node.operands}
        self.macros = {node.operands[0].text: node.operands[1] for node in self.nodes if node.kind == "macro"}
        self.own = {*self.ranks, *self.sizes, *self.functions, *self.macros}

    def _blank(self, comment: re.Match[str]) -> str:
        self.comments.append((comment.end() - len(comment[0].lstrip()), comment.end()))
        return re.sub(r".", " ", comment[0])

    def _function(self, tokens: list[Token]) -> list[Token]:
        """The tokens of the function that has the mistake."""
        starts = [at for at, each in enumerate(tokens[:-1]) if each.text == "def"]
        self.functions |= {tokens[at + 1].text for at in starts}
        first = max((at for at in starts if tokens[at].start <= self.mistake.span.start), default=0)
        return tokens[first : min((at for at in starts if at > first), default=None)]

    def _read_header(self, tokens: list[Token]) -> list[Token]:
        """Gives the rest."""
        depth, listed, words, rank = 0, self.inputs, list[str](), 0
        for at, token in enumerate(tokens[2:], start=2):
            depth += (token.text == "(") - (token.text == ")")
            if depth > 1:
                rank = rank + (token.text == ",") or 1
                self.sizes |= {token.text} if token.kind == "name" else set()
            if token.text == "..." or (token.kind == "name" and depth <= 1):
                words.append(token.text)
            elif words and (depth, token.text) in ((1, ","), (0, ")"), (0, "{")):
                listed.append(words[-1])
                if listed is self.inputs:
                    self.ranks[words[-1]] = None if "..." in words else rank
                self.dtypes |= {words[-1]: BY_NAME[words[0]]} if words[1:] and words[0] in BY_NAME else {}
                words, rank = [], 0
            listed = self.results if token.text == "->" else listed
            if token.text == "{" or (token.text == "=" and not depth):
                self.is_value_function = token.text == "="
                return tokens[1 if self.is_value_function else at + 1 :]
        return []

    def _read_body(self, tokens: list[Token]) -> None:
        failed, last = list[Token](), ""
        for piece in _pieces(tokens):
            first, is_reached = piece[0], piece[0].start <= self.mistake.span.start
            failed = piece if is_reached else failed
            sign = next((at for at, each in enumerate(piece) if each.kind == "sign"), 0)
            if first.text == "for" and [each.text for each in piece[2:3]] == ["in"]:
                self.sizes |= {piece[1].text} if is_reached else set()
            elif sign and not self.is_value_function:
                left = [each.text for each in piece[:sign]]
                if is_reached:
                    self.new_target = "" if first.text in self.ranks else first.text
                is_plain = left[1:] and first.kind == "name" and "..." not in left and piece[1].text in "(["
                is_scalar = not left[1:] and piece[sign].text != "="
                for last in [first.text] if first.kind == "name" else left[1::2]:
                    self.ranks.setdefault(last, _count(left[2:-1]) if is_plain else 0 if is_scalar else None)
        self.results = self.results or [last]
        with contextlib.suppress(NoHelp, RecursionError):
            if 0 < len(failed) <= _LONGEST_STATEMENT:
                self.statement = Reader(self._with_powers(failed), {*self.ranks, *self.sizes, *self.functions}).whole()

    def _with_powers(self, tokens: list[Token]) -> list[Token]:
        """A `^` that has been refused its operands was meant for a power, and so to bind tightly."""
        span, depth, depths = self.mistake.span, 0, dict[Token, int]()
        for token in tokens if self.refuses("^") else ():
            depth += (token.text == "(") - (token.text == ")")
            depths |= {token: depth} if token.text == "^" and span.start <= token.start < span.end else {}
        outermost = min(depths.values(), default=0)
        return [each._replace(text="**") if depths.get(each) == outermost else each for each in tokens]

    def refuses(self, symbol: str) -> bool:
        """Whether the failure is about the operands of this operator."""
        return not self.is_syntax and f"'{symbol}'" in self.mistake.message

    def touches(self, node: Node) -> bool:
        """Whether it may have caused the failure. A parser stops some way past the cause."""
        return self.is_syntax or (node.start < self.mistake.span.end and self.mistake.span.start < node.end)

    def module_of(self, node: Node) -> str:
        """The `np` of `np` and of `np.linalg`, unless the program has a tensor of that name."""
        if node.kind == "attribute":
            return self.module_of(node.operands[0])
        return node.text if node.kind == "name" and node.text in _MODULES and node.text not in self.ranks else ""

    def call(self, node: Node) -> Call | None:
        if node.kind != "call":
            return None
        callee, arguments = node.operands[0], node.operands[1:]
        if callee.kind != "attribute":
            return Call(callee.text, arguments, "") if callee.kind == "name" else None
        module = self.module_of(callee)
        return Call(callee.text, arguments if module else (callee.operands[0], *arguments), module or ".")

    def foreign_call(self, node: Node) -> Call | None:
        """One that is not of the program's own tensors or functions. `mean(n) = mean(x(n, k))` is such."""
        if not (call := self.call(node)) or call.module or call.name not in self.own:
            return call
        is_on_data = any(each.text in self.ranks for each in walk(call.arguments))
        is_value = self.statement is not None and node is not self.statement.operands[0]
        return call if call.name == self.new_target and is_on_data and is_value else None

    def is_tensor(self, node: Node) -> bool:
        return node.kind == "name" and node.text in self.ranks

    def access(self, node: Node) -> tuple[str, tuple[Node, ...]] | None:
        """The tensor and the subscripts of `x(i, j)`, `x[i, j]`, `x[i][j]` or `x.T[j, i]`."""
        if node.kind not in ("call", "brackets"):
            return None
        base, subscripts = node.operands[0], node.operands[1:]
        if self.is_tensor(base):
            return None if self.foreign_call(node) else (base.text, subscripts)
        if (base.kind, base.text) == ("attribute", "T") and self.is_tensor(base.operands[0]):
            is_element = len(subscripts) > 1 and all(each.kind != "slice" for each in subscripts)
            return (base.operands[0].text, subscripts[::-1]) if is_element else None
        if (outer := self.access(base)) and all(each.kind != "slice" for each in outer[1]):
            return outer[0], outer[1] + subscripts
        return None

    def free_names(self, root: Node, skipped: Collection[Node] = ()) -> list[str]:
        """The names in it, and in its macros, that the language takes for indices."""

        def follow(node: Node) -> Sequence[Node]:
            if node.kind == "name":
                return [self.macros[node.text]] if node.text in self.macros else []
            is_named = node.kind == "call" and node.operands[0].kind == "name"
            return () if self.module_of(node) else node.operands[is_named:]

        names = (node.text for node in walk([root], follow, skipped) if node.kind == "name")
        return [name for name in dict.fromkeys(names) if name not in self.own and name not in (*CONSTANTS, "None")]

    def is_position(self, node: Node) -> bool:
        """Whether it is inside a subscript or a range."""
        parent = self.parents.get(node)
        return parent is not None and (parent.kind == "in" or bool(self.access(parent)) or self.is_position(parent))

    def is_index(self, name: str) -> bool:
        """Whether something in the statement could give it a range."""
        positions = [each for node in self.nodes if (access := self.access(node)) for each in access[1]]
        positions += [node.operands[0] for node in self.nodes if node.kind == "in"]
        return any(name in self.free_names(each) for each in positions)

    def is_float(self, node: Node) -> bool | None:
        """None where that is not certain."""
        access, call = self.access(node), self.call(node)
        if access or self.is_tensor(node):
            dtype = self.dtypes.get(access[0] if access else node.text)
            return dtype.is_float if dtype else None
        if node.kind == "number":
            return not re.fullmatch(r"0[xX]\w+|[\d_]+", node.text)
        if node.kind == "length" or (node.kind == "name" and (node.text in self.sizes or self.is_index(node.text))):
            return False
        if call and call.name in BY_NAME:
            return BY_NAME[call.name].is_float
        if call and call.name in ARITY and call.name not in KEEP_INTEGERS:
            return True
        if node.kind == "group" or (node.kind in ("binary", "prefix") and node.level >= LEVELS["+"]):
            found = [self.is_float(each) for each in node.operands]
            return True if True in found else None if None in found or node.text == "**" else False
        return None

    def fresh(self, *wanted: str) -> str:
        """A name that the function does not use, and that is not given out again."""
        name = next(x for x in chain(wanted, (f"{wanted[0]}{at}" for at in count(2))) if x not in self.words)
        self.words.add(name)
        return name


def _count(subscripts: Sequence[str]) -> int:
    depth = commas = 0
    for text in subscripts:
        depth += (text in ("(", "[")) - (text in (")", "]"))
        commas += (text == "," and not depth) or (text == "[" and not depth)
    return commas + bool(subscripts)


def _pieces(tokens: Sequence[Token]) -> Iterator[list[Token]]:
    """The statements and the loops' headers. A statement is found from its sign, outside all brackets."""
    cuts, opened, openers = {0, len(tokens)}, list[int](), dict[int, int]()
    for at, token in enumerate(tokens):
        if token.text in ("(", "["):
            opened.append(at)
        elif token.text in (")", "]") and opened:
            openers[at] = opened.pop()
        elif token.text in ("{", "}", ";"):
            cuts |= {at, at + 1}
        elif token.text in ("for", "return") and not opened and tokens[at + 1 : at + 2]:
            cuts |= {at} if tokens[at + 1].kind == "name" else set()
        elif token.kind == "sign" and at and not opened:
            first = openers.get(at - 1, at - 1)
            while first - 1 in openers and tokens[first].text == "[":
                first = openers[first - 1]
            if first and tokens[first].kind != "name" and tokens[first - 1].kind == "name":
                first -= tokens[first].text == "[" or tokens[first - 1].end == tokens[first].start
            cuts |= set() if first and tokens[first - 1].text in ("where", ",") else {first}
    pieces = (list(tokens[start:end]) for start, end in pairwise(sorted(cuts)))
    return (each for each in pieces if each[0].text not in ("{", "}", ";"))
