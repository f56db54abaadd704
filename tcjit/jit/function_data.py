"""A function as text and plain data, which pickles and bundles hold. Every later release has to read it."""

from dataclasses import astuple
from typing import Any

from tcjit.lang.parser import parse_function, parse_short_form
from tcjit.lang.source import Source
from tcjit.lang.syntax import Function


def as_data(function: Function) -> tuple[Any, ...]:
    """Its text with the kernels that this calls, its name, and a short form's inputs and results."""
    called = [{name: as_data(each) for name, each in function.kernels.items()}] if function.kernels else []
    names = [[each.name.text for each in listed] for listed in (function.inputs, function.results)]
    return (*astuple(function.span.source), *called), function.name, names if function.short_form else None


def from_data(source: Any, name: str, short_form: Any) -> Function:
    text, called = Source(source[0], source[1], source[2], tuple(source[3])), dict(*source[4:])

    def outside(name: str) -> Function | None:
        return from_data(*called[name]) if name in called else None

    if short_form:
        return parse_short_form(text, name, short_form[0], short_form[1], outside)
    return parse_function(text, name, outside)
