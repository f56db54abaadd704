"""YAML text to plain data that remembers its lines, and back without losing comments."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from tcjit.errors import OptionsError

Place = tuple[str | int, ...]

_MOST_NODES, _DEEPEST = 1_000_000, 20
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Document:
    data: Any
    name: str = "options"
    lines: Mapping[Place, int] = field(default_factory=dict)

    def error(self, place: Place, message: str) -> OptionsError:
        line = next((self.lines[place[:end]] for end in range(len(place), 0, -1) if place[:end] in self.lines), None)
        return OptionsError(f"{self.name}:{line}: {message}" if line else f"{self.name}: {message}")


def parse(text: str, name: str) -> Document:
    """Keys stay text, so that a size called NO or ON is not taken for a truth value."""
    lines: dict[Place, int] = {}
    constructor = yaml.constructor.SafeConstructor()

    def convert(node: yaml.Node, place: Place) -> Any:
        lines.setdefault(place, node.start_mark.line + 1)
        if len(lines) > _MOST_NODES or len(place) > _DEEPEST:
            raise OptionsError(f"{name}:{lines[place]}: this is nested too deeply, or its aliases expand too far")
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, (*place, at)) for at, item in enumerate(node.value)]
        if not isinstance(node, yaml.MappingNode):
            # YAML would read 010 as eight and 1:30 as ninety.
            as_text = node.tag.endswith(":int") and not node.value.lstrip("+-").replace("_", "").isdigit()
            as_decimal = node.tag.endswith(":int") and not as_text
            return node.value if as_text else int(node.value) if as_decimal else constructor.construct_object(node)
        mapping = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode) or key.value in mapping:
                problem = f"'{key.value}' appears twice" if isinstance(key, yaml.ScalarNode) else "a key must be a name"
                raise OptionsError(f"{name}:{line}: {problem}")
            lines[*place, key.value] = line
            mapping[key.value] = convert(value, (*place, key.value))
        return mapping

    try:
        root = yaml.compose(_plain_spaces(text), _Loader)
        return Document(None if root is None else convert(root, ()), name, lines)
    except yaml.MarkedYAMLError as failure:
        line = failure.problem_mark.line + 1 if failure.problem_mark else 1
        raise OptionsError(f"{name}:{line}: this is not valid YAML: {failure.problem}") from None
    except OptionsError:
        raise
    except (yaml.YAMLError, ValueError) as failure:
        raise OptionsError(f"{name}: this is not valid YAML: {' '.join(str(failure).split())}") from None


def _plain_spaces(text: str) -> str:
    return text.replace("\N{NO-BREAK SPACE}", " ").expandtabs(4)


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
    lines = _plain_spaces(text).splitlines(keepends=True)
    if lines and not lines[-1].endswith("\n"):
        lines[-1] += "\n"
    starts = {key: document.lines[(key,)] - 1 for key in document.data or {}}
    for key in reversed([key for key in starts if key in changes]):
        stop = min((start for start in starts.values() if start > starts[key]), default=len(lines))
        while stop > starts[key] + 1 and lines[stop - 1].strip()[:1] in ("", "#"):
            stop -= 1
        lines[starts[key] : stop] = [dump({key: changes[key]})] + [""] * (stop - starts[key] - 1)
    spliced = "".join(lines) + "".join(dump({key: value}) for key, value in changes.items() if key not in starts)
    try:
        return spliced if parse(spliced, "options").data == wanted else dump(wanted)
    except OptionsError:
        return dump(wanted)
