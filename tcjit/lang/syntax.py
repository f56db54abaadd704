"""The syntax tree: a program as it was written."""

import hashlib
from dataclasses import dataclass

from tcjit.lang.builtins import ARITY
from tcjit.lang.dtypes import BY_NAME
from tcjit.lang.source import Span
from tcjit.support.forking import cached_property
from tcjit.support.graph import walk


@dataclass(frozen=True, eq=False)
class Expr:
    span: Span
    text: str
    operands: tuple["Expr", ...] = ()


def _from_postfix(nodes: list[tuple[type[Expr], Span, str, int]]) -> Expr:
    """The pickles of release 0.1.0 name this function."""
    stack: list[Expr] = []
    for kind, span, text, count in nodes:
        first = len(stack) - count
        stack[first:] = [kind(span, text, tuple(stack[first:]))]
    return stack[0]


class Number(Expr):
    pass


class Name(Expr):
    pass


class LengthOf(Expr):
    """`x.1`."""


class Call(Expr):
    """A read, a built-in or a cast: only the scope can tell which."""


class Operator(Expr):
    """Prefix, binary, or `?:`, by the number of operands."""


@dataclass(frozen=True)
class InClause:
    index: Name
    lo: Expr
    hi: Expr


class RanksClause(InClause):
    """`r ranks 0:K`."""


@dataclass(frozen=True)
class Macro:
    name: Name
    value: Expr


@dataclass(frozen=True)
class Exists:
    value: Expr


Clause = InClause | Macro | Exists


@dataclass(frozen=True, eq=False)
class Loop:
    """`for index in lo:hi { ... }`. Its statements are those that name it."""

    span: Span
    index: Name
    lo: Expr
    hi: Expr
    is_reversed: bool


@dataclass(frozen=True)
class Statement:
    span: Span
    target: Name
    subscripts: tuple[Expr, ...]
    assignment: Operator
    value: Expr
    clauses: tuple[Clause, ...]
    loops: tuple[Loop, ...] = ()  # around it, the outermost first

    @property
    def expressions(self) -> list[Expr]:
        parts = [part for clause in self.clauses for part in vars(clause).values()]
        parts += [part for loop in self.loops for part in (loop.index, loop.lo, loop.hi)]
        return [self.target, *self.subscripts, self.assignment, self.value, *parts]


@dataclass(frozen=True)
class Parameter:
    name: Name
    type: Name | None = None
    dims: tuple[Expr, ...] | None = None


@dataclass(frozen=True)
class Function:
    span: Span
    name: str
    inputs: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    statements: tuple[Statement, ...]
    short_form: bool = False
    names_results: bool = True  # a short form may leave its result to be the last statement's tensor

    @cached_property
    def identity(self) -> tuple[str, tuple[str, ...]]:
        """A fingerprint that ignores names, spacing and comments, and the names in order of appearance.

        Stored tuning results are found by the fingerprint, so it must never change.
        """
        numbers: dict[str, int] = {}

        def spell(node: Expr) -> str:
            name, dot, dim = node.text.partition(".")
            if isinstance(node, Operator | Number):
                return f"{node.text}/{len(node.operands)}"
            if isinstance(node, Call) and name not in numbers and (name in ARITY or name in BY_NAME):
                return f"{BY_NAME.get(name, name)}/{len(node.operands)}"
            return f"${numbers.setdefault(name, len(numbers))}{dot}{dim}/{len(node.operands)}"

        words, loops = [], dict[Loop, int]()
        for parameter in self.inputs + self.results:
            words.append(str(BY_NAME.get(parameter.type.text)) if parameter.type else "_")
            words += map(spell, walk([*(parameter.dims or ()), parameter.name]))
        for statement in self.statements:
            words += [";", *(type(clause).__name__ for clause in statement.clauses)]
            words += [f"for{loops.setdefault(each, len(loops))}/{each.is_reversed}" for each in statement.loops]
            words += map(spell, walk(statement.expressions))
        return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16], tuple(numbers)
