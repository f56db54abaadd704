"""The Options class."""

import copy
import os
from collections.abc import Hashable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from tcjit.errors import FileError, OptionsError
from tcjit.options import document, schema, winners
from tcjit.options.winners import Winner
from tcjit.support.files import MAX_TEXT_BYTES, StrPath, locked, read_text, unreadable, write_atomically
from tcjit.support.messages import format_bytes, suggest

# All but the first are Tensor Comprehensions' names. They ask for nothing here: the schedule follows the program.
PRESETS = ("default", "naive", "pointwise", "mlp", "conv", "group_conv", "single_thread")


class Options:
    """What an options file holds, as plain data.

    The preset `default` ignores every stored winner.
    """

    def __init__(self, preset: str | None = None) -> None:
        if preset is not None and preset not in PRESETS:
            hint = suggest(str(preset), PRESETS) or f"the presets are {', '.join(PRESETS)}"
            raise OptionsError(f"unknown preset {preset!r}; {hint}")
        self.preset = preset
        self.sizes: list[dict[str, int]] = []
        self.tuner: dict[str, Any] = {}
        self.precision: dict[str, bool] = {}
        self.schedule: dict[str, Any] = {}
        self.tuned: list[Winner] = []
        self.origin = document.Document(None)  # where `schedule` was written, for errors

    @classmethod
    def load(cls, path: StrPath) -> "Options":
        return cls._from_document(document.parse(read_text(path), str(path)))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Options":
        return cls._from_document(document.Document(data))

    @classmethod
    def _from_document(cls, parsed: document.Document) -> "Options":
        options = cls()
        vars(options).update(schema.read_sections(parsed), origin=parsed)
        return options

    def to_dict(self) -> dict[str, Any]:
        sections = {
            "version": schema.VERSION,
            "sizes": self.sizes[0] if len(self.sizes) == 1 else self.sizes,
            "tuner": {key: list(value) if isinstance(value, tuple) else value for key, value in self.tuner.items()},
            "precision": self.precision,
            "schedule": self.schedule,
            "tuned": [winner.to_data() for winner in self.tuned],
        }
        return copy.deepcopy({key: value for key, value in sections.items() if value})

    def save(self, path: StrPath) -> None:
        """An existing file keeps its comments, and every entry that these options do not replace."""
        with locked(path):
            text = read_text(path) if os.path.exists(path) else ""
            parsed = document.parse(text, str(path))
            before = self._from_document(parsed)
            self._refuse_to_strand(before, path)
            old, new = before.to_dict(), before.updated_with(self).to_dict()
            changes = {
                key: value for key, value in new.items() if key not in (parsed.data or {}) or value != old.get(key)
            }
            text = document.updated(text, changes)
            if len(text.encode()) > MAX_TEXT_BYTES:
                raise FileError(f"cannot write {path}: it would pass the limit of {format_bytes(MAX_TEXT_BYTES)}")
            document.parse(text, str(path))  # a file past its limits would lose all that it holds
            write_atomically(path, text.encode())

    def _refuse_to_strand(self, before: "Options", path: StrPath) -> None:
        """A winner is used only under its own precision, and a file has one precision for all its programs."""
        changed = [key for key, value in self.precision.items() if value != before.precision.get(key, False)]
        if changed and {each.problem for each in before.tuned} - {each.problem for each in self.tuned}:
            raise OptionsError(f"{path} holds winners for another '{changed[0]}'; save these options to another file")

    def updated_with(self, newer: "Options") -> "Options":
        """New options, in which whatever `newer` sets wins."""
        both = Options(newer.preset if newer.preset or newer.tuned else self.preset)
        both.sizes = self.sizes + [sizes for sizes in newer.sizes if sizes not in self.sizes]
        both.tuner, both.precision = self.tuner | newer.tuner, self.precision | newer.precision
        both.schedule, both.origin = (newer.schedule, newer.origin) if newer.schedule else (self.schedule, self.origin)
        both.tuned = winners.merged(self.tuned, newer.tuned)
        return both

    @property
    def key(self) -> Hashable:
        """Changes whenever anything that affects generated code does."""
        winners = tuple((each.problem, each.names, *each.schedules.items()) for each in self.tuned)
        return self.preset, tuple(self.precision.items()), repr(self.schedule), winners

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Options) and (self.preset, self.to_dict()) == (other.preset, other.to_dict())

    __hash__ = None  # type: ignore[assignment]

    def __str__(self) -> str:
        return document.dump(self.to_dict())

    def __repr__(self) -> str:
        return f"Options({self.preset!r})" if self.preset else f"Options.from_dict({self.to_dict()})"


OptionsLike = Options | Mapping[str, Any] | StrPath | None


def as_options(value: OptionsLike) -> Options:
    """The result must not be changed: it may be the caller's own, or a file's that is kept for next time."""
    if value is None or isinstance(value, Options):
        return value or Options()
    if isinstance(value, Mapping):
        return Options.from_dict(value)
    if not isinstance(value, str | os.PathLike):
        raise OptionsError(f"options must be Options, a YAML file, a dict or a preset name, not {type(value).__name__}")
    if value in PRESETS:
        return Options(str(value))
    try:
        status = os.stat(value)
    except (OSError, ValueError) as failure:
        raise unreadable(value, failure, suggest(str(value), PRESETS)) from None
    return _load_unchanged(os.fspath(value), status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=64)
def _load_unchanged(path: str, *_identity: int) -> Options:
    return Options.load(path)


def cache_file(prefix: StrPath) -> Path:
    """The file that `cache=` names: as upstream, it is a prefix, unless it ends like a YAML file."""
    path = os.fspath(prefix)
    return Path(path if path.endswith((".yaml", ".yml")) else f"{path}.yaml")


def call_options(options: OptionsLike, cache: StrPath | bool | None) -> Options | None:
    if cache and cache is not True and cache_file(cache).exists():
        return as_options(cache_file(cache)).updated_with(as_options(options))
    return None if options is None else as_options(options)


def without_pins(options: Options) -> Options:
    """A backward kernel shares precision and winners, but pinned knobs name the forward kernel's axes."""
    shared = copy.copy(options)
    shared.schedule = {}
    return shared


def restored(preset: str | None, data: Mapping[str, Any]) -> Options:
    """From the plain data of `preset` and `to_dict`."""
    options = Options.from_dict(data)
    options.preset = preset
    return options
