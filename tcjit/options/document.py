"""YAML text to plain data that remembers its lines, and back without losing comments."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from tcjit.errors import OptionsError
from tcjit.support.files import MAX_TEXT_BYTES
from tcjit.support.messages import brief, with_slip

KeyPath = tuple[str | int, ...]

MAX_NODES, DEEPEST = 1_000_000, 20
TOO_DEEP = f"this is nested too deeply: the limit is {DEEPEST} levels"
_TAB_WIDTHS = (4, 2, 8)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Document:
    """Plain data from YAML, with the line of each key for errors."""

    data: Any
    name: str = "options"
    lines: Mapping[KeyPath, int] = field(default_factory=dict)

    def error(self, place: KeyPath, message: str) -> OptionsError:
        line = next((self.lines[place[:end]] for end in range(len(place), 0, -1) if place[:end] in self.lines), None)
        return OptionsError(f"{self.name}:{line}: {message}" if line else f"{self.name}: {message}")


def parse(text: str, name: str) -> Document:
    """Keys stay text, so that a size called NO or ON is not taken for a truth value."""
    lines: dict[KeyPath, int] = {}

    def convert(node: yaml.Node, place: KeyPath) -> Any:
        lines.setdefault(place, node.start_mark.line + 1)
        if len(place) > DEEPEST:
            raise _error(name, node, TOO_DEEP)
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, (*place, at)) for at, item in enumerate(node.value)]
        if not isinstance(node, yaml.MappingNode):
            return _scalar(node, name)
        mapping = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _error(name, key, "a key must be a name")
            is_split_number = key.value.isdigit() and not value.value  # as in {M: 1,024}, which the schema explains
            if key.value in mapping and not is_split_number:
                raise _error(name, key, f"{brief(key.value)} appears twice, first on line {lines[*place, key.value]}")
            lines[*place, key.value] = key.start_mark.line + 1
            mapping[key.value] = convert(value, (*place, key.value))
        return _with_merged(mapping)

    root = _compose(text, name)[1]
    return Document(None if root is None else convert(root, ()), name, lines)


def _error(name: str, at: Any, message: str) -> OptionsError:
    return OptionsError(f"{name}:{at.start_mark.line + 1}: {message}")


def _scalar(node: yaml.Node, name: str) -> Any:
    try:
        if not node.tag.endswith(":int"):
            return yaml.constructor.SafeConstructor().construct_object(node, deep=True)
        # YAML would read 010 as eight and 1:30 as ninety.
        digits = node.value.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else node.value
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError):  # each tag fails its own way
        kind = brief(node.tag.rpartition("2002:")[2])
        raise _error(name, node, f"this is not valid YAML: cannot read {brief(node.value)} as {kind}") from None


def _with_merged(mapping: dict[str, Any]) -> dict[str, Any]:
    """`<<: *other` supplies the keys that are not given."""
    others = mapping.get("<<")
    others = others if isinstance(others, list) else [others]
    if not all(isinstance(other, dict) for other in others):
        return mapping
    merged = {key: value for each in (*reversed(others), mapping) for key, value in each.items()}
    return {key: value for key, value in merged.items() if key != "<<"}


def _compose(text: str, name: str) -> tuple[str, yaml.Node | None]:
    """The text with only plain spaces, and its tree. YAML has no tabs, so they get a width at which the lines align."""
    text = re.sub("[\u00a0\u2000-\u200a\u202f\u3000]", " ", text)
    if stray := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, stray.start()) + 1
        raise OptionsError(f"{name}:{line}: stray character {stray[0]!r}; remove it")
    failures = []
    for width in _TAB_WIDTHS if "\t" in text else _TAB_WIDTHS[:1]:
        try:
            _check_limits(spaced := text.expandtabs(width), name)
            return spaced, yaml.compose(spaced, _Loader)
        except yaml.MarkedYAMLError as failure:
            failures.append(failure)
        except (UnicodeError, OverflowError) as failure:  # from an escape in a tag or a string
            raise OptionsError(f"{name}: this is not valid YAML: {failure}") from None
    raise _explain(failures[0], text, name)


def _explain(failure: yaml.MarkedYAMLError, text: str, name: str) -> OptionsError:
    row = failure.problem_mark.line if failure.problem_mark else 0
    line = "".join(text.split("\n")[row : row + 1]).partition("#")[0].strip()
    problem = " ".join(filter(None, [failure.context, failure.problem]))
    where = f", in {brief(line)}" if line else ""
    return OptionsError(with_slip(f"{name}:{row + 1}: this is not valid YAML: {problem}{where}", line))


def _check_limits(text: str, name: str) -> None:
    """Counts what aliases stand for without expanding them, and before libyaml recurses into the nesting."""
    nodes = characters = 0
    anchored: dict[str | None, tuple[int, int]] = {}
    opened: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in opened):
                raise _error(name, event, "this is nested too deeply: an alias stands inside its own anchor")
            more_nodes, more_characters = anchored.get(event.anchor, (0, 0))
            nodes, characters = nodes + more_nodes, characters + more_characters
        elif isinstance(event, yaml.NodeEvent):
            if len(opened) > DEEPEST:
                raise _error(name, event, TOO_DEEP)
            opened.append((event.anchor, nodes, characters))
            nodes, characters = nodes + 1, characters + len(getattr(event, "value", ""))
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            anchor, earlier_nodes, earlier_characters = opened.pop()
            anchored[anchor] = nodes - earlier_nodes, characters - earlier_characters
        if nodes > MAX_NODES or characters > MAX_TEXT_BYTES:
            limit = f"{MAX_NODES} keys and values" if nodes > MAX_NODES else f"{MAX_TEXT_BYTES} characters"
            raise _error(name, event, f"this is too long, with any aliases expanded: the limit is {limit}")


def dump(data: Mapping[str, Any]) -> str:
    """A block of keys, with the innermost collections on one line each."""
    node = _Representer(default_flow_style=None, sort_keys=False).represent_data(dict(data))  # type: ignore[arg-type]
    assert isinstance(node, yaml.MappingNode)
    node.flow_style = False
    return str(yaml.serialize(node, width=118))


class _Representer(yaml.representer.SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def updated(text: str, changes: Mapping[str, Any]) -> str:
    """`text` with some top-level keys set. Every other line stays as it was written, where the layout allows."""
    document = parse(text, "options")
    wanted = {**(document.data or {}), **changes}
    lines = _compose(text, "options")[0].splitlines(keepends=True)
    if lines and not lines[-1].endswith("\n"):
        lines[-1] += "\n"
    starts = {place[0]: line - 1 for place, line in document.lines.items() if len(place) == 1}
    for key in reversed([str(key) for key in starts if key in changes]):
        stop = min((start for start in starts.values() if start > starts[key]), default=len(lines))
        while stop > starts[key] + 1 and lines[stop - 1].strip()[:1] in ("", "#"):
            stop -= 1
        lines[starts[key] : stop] = [dump({key: changes[key]})] + [""] * (stop - starts[key] - 1)
    spliced = "".join(lines) + "".join(dump({key: value}) for key, value in changes.items() if key not in starts)
    try:
        return spliced if parse(spliced, "options").data == wanted else dump(wanted)
    except OptionsError:
        return dump(wanted)
