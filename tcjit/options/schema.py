"""Checking the contents of an options file."""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tcjit.options import values
from tcjit.options.document import DEEPEST, TOO_DEEP, Document, KeyPath
from tcjit.options.winners import FIELD_TYPES, Winner
from tcjit.support.messages import brief, suggest, typing_slip, with_slip

VERSION = 1
_SECTIONS = ("version", "sizes", "tuner", "precision", "schedule", "tuned")


def read_sections(document: Document) -> dict[str, Any]:
    """Every section but the version, in its checked form."""
    data = _mapping(document, (), document.data)
    version = data.get("version")
    if version is not None and _value(document, ("version",), version, values.whole_number) != VERSION:
        raise document.error(
            ("version",), f"this tcjit reads version {VERSION}, not {version}; a newer one may read it"
        )
    _known_keys(document, (), data, _SECTIONS)
    return {
        "sizes": _sizes(document, data.get("sizes")),
        "tuner": _settings(document, "tuner", data.get("tuner"), values.TUNER_SETTINGS),
        "precision": _settings(document, "precision", data.get("precision"), values.PRECISION_SETTINGS),
        "schedule": _schedule(document, ("schedule",), data.get("schedule")),
        "tuned": _winners(document, data.get("tuned")),
    }


def _wrong(document: Document, place: KeyPath, rule: str, value: Any) -> Exception:
    return document.error(place, with_slip(f"{rule}, not {brief(value)}", brief(value)))


def _mapping(document: Document, place: KeyPath, value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        what = f"'{place[-1]}'" if place and isinstance(place[-1], str) else "this"
        raise _wrong(document, place, f"{what} must hold 'key: value' pairs", value)
    return {str(key): each for key, each in value.items()}


def _known_keys(document: Document, place: KeyPath, data: Mapping[str, Any], known: Iterable[str]) -> None:
    for key in data:
        if key not in known:
            hint = typing_slip(key) or suggest(key, known) or f"the keys here are {', '.join(known)}"
            raise document.error((*place, key), f"unknown key {brief(key)}; {hint}")


def _value(document: Document, place: KeyPath, value: Any, read: Callable[[Any], Any]) -> Any:
    try:
        return read(value)
    except ValueError as expected:
        raise _wrong(document, place, f"{brief(place[-1])} must be {expected}", value) from None


def _settings(
    document: Document, section: str, value: Any, readers: Mapping[str, Callable[[Any], Any]]
) -> dict[str, Any]:
    data = _mapping(document, (section,), value)
    _refuse_split_values(document, (section,), data)
    _known_keys(document, (section,), data, readers)
    return {key: _value(document, (section, key), each, readers[key]) for key, each in data.items() if each is not None}


def _refuse_split_values(document: Document, place: KeyPath, data: Mapping[str, Any]) -> None:
    for key, value in data.items():
        if key.isdigit() and value is None:
            fix = "write 1024 for 1,024, and [0, 1] for a list"
            raise document.error((*place, key), f"inside braces, the comma before {key} starts a new entry: {fix}")
        if value is None and re.search("[:=]", key):
            raise document.error((*place, key), f"{brief(key)} is read as one name; write 'key: value', with the space")


def _sizes(document: Document, value: Any) -> list[dict[str, int]]:
    entries = {("sizes", at): each for at, each in enumerate(value)} if isinstance(value, list) else {("sizes",): value}
    found = []
    for place, entry in entries.items():
        data = _mapping(document, place, entry)
        _refuse_split_values(document, place, data)
        found.append({name: _value(document, (*place, name), each, values.whole_number) for name, each in data.items()})
    return [sizes for sizes in found if sizes]


def _schedule(document: Document, place: KeyPath, value: Any) -> dict[str, Any]:
    """Knobs depend on the program, so here only the shape of the data is checked."""
    if len(place) > DEEPEST:
        raise document.error(place, TOO_DEEP)
    data = _mapping(document, place, value)
    _refuse_split_values(document, place, data)
    for key, each in data.items():
        if isinstance(each, Mapping):
            data[key] = _schedule(document, (*place, key), each)
        else:
            data[key] = _value(document, (*place, key), each, values.setting)
    return data


def _winners(document: Document, value: Any) -> list[Winner]:
    if not isinstance(value, list | None):
        raise document.error(("tuned",), "'tuned' must be a list, as the tuner writes it")
    winners = []
    for at, entry in enumerate(value or ()):
        place: KeyPath = ("tuned", at)
        data = _mapping(document, place, entry)
        _known_keys(document, place, data, FIELD_TYPES)
        for key in ("default_us", "best_us"):
            if isinstance(data.get(key), str):  # YAML takes 1e3 for text
                with contextlib.suppress(ValueError):
                    data[key] = float(data[key])
        for key, kind in FIELD_TYPES.items():
            if not isinstance(data.get(key), kind):
                raise document.error((*place, key), f"this winner lacks a valid '{key}'; remove it, or tune again")
        data["schedule"] = {
            name: _schedule(document, (*place, "schedule", name), each) for name, each in data["schedule"].items()
        }
        winners.append(Winner.from_data(data))
    return winners
