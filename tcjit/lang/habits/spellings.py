"""The table of habits that are no expressions: punctuation, comments, headers and control flow."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tcjit.lang.habits.arrays import einsum_labels, subscripted
from tcjit.lang.habits.rewriting import Help
from tcjit.lang.habits.scene import Scene
from tcjit.lang.habits.tree import TYPE_NAMES, NoHelp

LOOP_FORM = "a loop is written 'for t in 0:T { ... }', or 'for t in reversed(0:T) { ... }'"

_REACH = 200  # characters on either side of a failure, which bounds the time that any pattern takes
_TYPE = rf"(?:\w+\.)?\b(?P<type>{'|'.join([*TYPE_NAMES, 'any'])})\b"
_DIMS = r"(?P<dims>(?:\[[^][]*\])+|\([^()]*\))"
_NAME = r"(?P<name>[A-Za-z_]\w*)"
_LISTED = r"(?=\s*[,)])"
_PARAMETER = "a parameter is written 'float(M, N) x'"


class Spelling(NamedTuple):
    """The failure must lie in what `pattern` matches. Its group `marked`, or else all of it, is to be replaced."""

    pattern: str
    template: str | Callable[[re.Match[str], Scene], str] | None
    message: str
    note: str = ""


def _parameter(found: re.Match[str], _: Scene) -> str:
    dims = re.sub(r"\]\[", ", ", found["dims"] or "")[1:-1]
    return f"{TYPE_NAMES.get(found['type'], found['type'])}{f'({dims})' if dims else ''} {found['name']}"


def _einsum(found: re.Match[str], scene: Scene) -> str:
    labels, result = einsum_labels(found[0].strip("\"'"), len(scene.inputs))
    if not scene.is_short_form or not set("".join(labels)).isdisjoint(scene.inputs):
        raise NoHelp
    sign = "=" if set("".join(labels)) == set(result) else "+=!"
    factors = " * ".join(map(subscripted, scene.inputs, labels))
    return f"{subscripted(scene.fresh('out'), result)} {sign} {factors}"


# These come before the habits of expressions.
SPELLINGS = [
    Spelling(
        r"\bfor\s*\(\s*(?:\w+\s+)?(\w+)\s*=([^;<]+);\s*\1\s*<(?![=<])([^;&|]+);\s*(?:\1\+\+|\+\+\1|\1\s*\+=\s*1)\s*\)",
        lambda found, _: f"for {found[1]} in {found[2].strip()}:{found[3].strip()}",
        "a loop's range is written 'lo:hi'",
        LOOP_FORM,
    ),
    Spelling(r"\bfor\s*\([^{}]*", None, "a loop's range is written 'lo:hi'", LOOP_FORM),
    Spelling(r";(?![^()]*\))", "", "stray character ';'", "statements need no separator"),
    Spelling(rf"{_TYPE}\s*(?=\[){_DIMS}\s*{_NAME}{_LISTED}", _parameter, _PARAMETER),
    Spelling(rf"{_TYPE}\s+{_NAME}\s*{_DIMS}{_LISTED}", _parameter, _PARAMETER),
    Spelling(rf"\b{_NAME}\s*:\s*{_TYPE}\s*{_DIMS}?{_LISTED}(?=[^{{}}=]*->)", _parameter, _PARAMETER),
    Spelling(r"\b\w+\s*:\s*[\w.]+(?=[^{}=]*->)", None, "a parameter's type comes first", _PARAMETER),
    Spelling(rf"{_TYPE}\s*\*\s*\w+", None, "there are no pointers", _PARAMETER),
    Spelling(rf"(?P<marked>\bconst\s+){_TYPE}\s*\S?", "", "there is no 'const'", "inputs are only read"),
    Spelling(
        rf"(?P<marked>{_TYPE}\s+)\w+\s*(?:\([^()]*\)\s*)?=(?!=)",
        None,
        "a tensor is not declared",
        "leave the type out, and convert the value if it has another: 'y(i) = float(x(i))'",
    ),
    Spelling(r"\bstd::", "", "a built-in is called by its own name, with no namespace"),
    Spelling(
        r"(?<=\bin)\s+(?P<marked>(\w+)\s*\.\.(?![.=])\s*(\w+))",
        r"\2:\3",
        "a range is written 'lo:hi'",
        "it ends before hi",
    ),
    Spelling(r"(?<=[\w)])\s+(?P<marked>(min|max)\s+=(?!=)\s*?(!?))", r"\2=\3", "the sign of a reduction has no space"),
    Spelling(
        r"(?<=[\w)])\s+(?P<marked>(argm(?:in|ax))\s*=(?!=)!?)", r"\2=!", "it is written with the '!', and no space"
    ),
    Spelling(r"=\+\s", None, "there is no '=+'", "write '+=' to add, or '=' alone"),
    Spelling(
        r"""(?<![\w("'])["']?[A-Za-z]+(?:, ?[A-Za-z]+)* ?-> ?[A-Za-z]*["']?(?=\s*$)""",
        _einsum,
        "this is the notation of einsum",
        "or call tcjit.einsum",
    ),
]

# These come after, when nothing else explains the failure.
LAST_RESORTS = [
    Spelling(
        r"\bfor\s+\w+\s+in\s+(?:reversed\()?(?P<marked>range)\b[^{}]*.?",
        None,
        "a loop's range is written 'lo:hi'",
        LOOP_FORM,
    ),
    Spelling(r"\bfor\b\s*\w[^{}]*.?", None, "", LOOP_FORM),
    Spelling(r"\b(?:if|else|elif)\b[^{}=\n]*.?", None, "", "there is no 'if': choose a value with 'condition ? a : b'"),
    Spelling(
        r"\b(?:while|break|continue)\b[^{}=]*.?",
        None,
        "",
        "a loop takes all its steps: write 'for t in 0:T { ... }', and guard each update, as in 'h = done ? h : ...'",
    ),
    Spelling(r"\bdef\s+\w+\s*\([^{}=]*\)\s*[:{]", None, "", "a function is written 'def f(float(N) x) -> (y) { ... }'"),
    Spelling(r"\b(?:min|max)\b", None, "", "'min' and 'max' are reserved; their reductions have no space: 'max=!'"),
    Spelling(r"\[", None, "", "subscripts use parentheses, and a range is written 'where k in 0:4'"),
]


def spelling_help(scene: Scene, spellings: list[Spelling]) -> Help | None:
    span = scene.mistake.span
    for each in spellings:
        for found in re.compile(each.pattern).finditer(scene.code, max(span.start - _REACH, 0), span.start + _REACH):
            if not found.start() <= span.start < found.end():
                continue
            start, end = found.span("marked" if "marked" in found.groupdict() else 0)
            if not each.message:
                return Help(span.start, span.end, "", None, each.note)
            try:
                text = (
                    each.template(found, scene)
                    if callable(each.template)
                    else each.template and found.expand(each.template)
                )
            except NoHelp:
                continue
            return Help(start, end, each.message, text, each.note)
    return None


def comment_help(scene: Scene) -> Help | None:
    """A block comment can become a line's comment only if no code follows it."""
    text, at = scene.mistake.span.source.text, scene.mistake.span.start
    for start, end in (each for each in scene.comments if each[0] <= at < each[1]):
        if text.startswith("//", start):
            return Help(start, start + 2, "a comment starts with '#'", "#")
        if "\n" in text[start:end] or scene.code[end:].partition("\n")[0].strip():
            return Help(start, end, "a comment starts with '#'", "", "or start each of its lines with '#'")
        return Help(start, end, "a comment starts with '#'", f"# {text[start + 2 : end - 2].strip()}")
    return None
