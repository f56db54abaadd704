"""Finding the functions of `tcjit.library` in its files, of which only those that are used get parsed."""

import re
from functools import cache
from pathlib import Path

from tcjit.lang.parser import parse_functions
from tcjit.lang.source import Source
from tcjit.lang.syntax import Function


@cache
def _homes() -> dict[str, Source]:
    paths = sorted((Path(__file__).parents[1] / "library").glob("*.tc"))
    sources = (Source(path.read_text("utf-8"), f"tcjit/library/{path.name}") for path in paths)
    return {name: each for each in sources for name in re.findall(r"^def (\w+)\([^={]*->", each.text, re.MULTILINE)}


def names() -> list[str]:
    return sorted(_homes())


@cache
def _functions(source: Source) -> dict[str, Function]:
    return parse_functions(source)


def function_named(name: str) -> Function | None:
    return _functions(source)[name] if (source := _homes().get(name)) else None
