"""Rewriting the expressions of a syntax tree, and finding new names for it."""

from collections.abc import Callable, Container, Iterable
from dataclasses import fields, replace
from itertools import chain, count
from typing import Any, TypeVar

from tcjit.lang import syntax
from tcjit.lang.builtins import CONSTANTS, is_built_in
from tcjit.support.graph import walk

Part = TypeVar("Part", syntax.Statement, syntax.Loop, syntax.Parameter, syntax.Clause)
Change = Callable[[syntax.Expr], syntax.Expr]


def mapped(part: Part, change: Change) -> Part:
    """With every expression of it changed. A statement's loops stay as they are."""

    def changed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(changed, value))
        return (
            change(value)
            if isinstance(value, syntax.Expr)
            else mapped(value, change)
            if isinstance(value, syntax.Clause)
            else value
        )

    return replace(part, **{each.name: changed(getattr(part, each.name)) for each in fields(part)})


def names_in(expressions: Iterable[syntax.Expr]) -> set[str]:
    return {
        node.text.partition(".")[0]
        for node in walk(expressions)
        if not isinstance(node, syntax.Number | syntax.Operator)
    }


def unused(wanted: str, taken: Container[str]) -> str:
    candidates = chain([wanted], (f"{wanted}_{number}" for number in count(2)))
    return next(name for name in candidates if name not in taken and name not in CONSTANTS and not is_built_in(name))
