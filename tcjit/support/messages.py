"""Helpers for wording errors and warnings."""

import difflib
import os
import re
import reprlib
import sys
import unicodedata
import warnings
from collections.abc import Iterable

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST_SUGGESTED = 200  # difflib's time grows with the square of the length, or worse
_PLAIN_FORMS = {"MINUS|HYPHEN|DASH": "-", "MULTIPLICATION|DOT OPERATOR": "*", "DIVISION": "/", "QUOTATION": '"'}
_PLAIN_FORMS |= {"LESS-THAN OR": "<=", "GREATER-THAN OR": ">=", "NOT EQUAL": "!=", "RIGHTWARDS ARROW": "->"}

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 60, 60


def suggest(name: str, known: Iterable[str]) -> str:
    """A "did you mean" for the nearest known name, or nothing if none is near."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name[:_LONGEST_SUGGESTED].lower(), by_lower, n=1)
    return f"did you mean '{by_lower[nearest[0]]}'?" if nearest else ""


def brief(value: object) -> str:
    """A `repr` that stays short, however much a file holds."""
    try:
        return _BRIEF.repr(value)
    except ValueError:  # Python refuses to print thousands of digits
        return "a huge number"


def typing_slip(text: str) -> str:
    """What to correct in a piece of text that could not be read, if it shows a habit from prose or a word processor."""
    if odd := re.search(r"[^\s -~]", text):
        name, folded = unicodedata.name(odd[0], "a control character"), unicodedata.normalize("NFKC", odd[0])
        plain = next((form for words, form in _PLAIN_FORMS.items() if re.search(words, name)), None)
        plain = plain or (folded if folded.isascii() and folded.isprintable() and "SCRIPT" not in name else None)
        return f"U+{ord(odd[0]):04X} is {name}: " + (f"write {plain!r}" if plain else "only comments may hold it")
    if ";" in text:
        return "';' separates nothing here: remove it, or write ','"
    if grouped := re.search(r"(?<![\w.])\d{1,3}([,' ]\d{3})+(?![\w])", text):
        return f"write {re.sub(r'[^0-9]', '', grouped[0])}, not {grouped[0]}"
    return ""


def with_slip(message: str, text: str) -> str:
    return f"{message}; {slip}" if (slip := typing_slip(text)) else message


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count = min(count, 1e300) / 1024  # a product of 64 lengths is beyond any float
    return f"{count:.4g} TiB"


def warn(message: str, category: type[Warning]) -> None:
    """Warns from the nearest caller outside tcjit."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
