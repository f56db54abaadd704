"""What tuning found, and finding it again."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tcjit.codegen.schedule import NAME, Choice, Family, Knob, Path, Schedule, Setting

_EXTENT = re.compile(r"\b[0-9]{1,20}\b")


@dataclass(frozen=True)
class Problem:
    """What a winner was tuned for: a program, its inputs, the precision and the device."""

    program: str  # a fingerprint
    inputs: tuple[str, ...]  # such as float32[128,64]
    precision: tuple[str, ...]  # the switches that are on
    target: str
    device: str

    def stretches(self, other: "Problem") -> list[float] | None:
        """For each extent, the larger of the two over the smaller. None if they differ in more than size and device."""
        if (self.program, self.precision, self._forms) != (other.program, other.precision, other._forms):
            return None
        pairs = (sorted(pair) for pair in zip(self._extents, other._extents, strict=True))
        return [1 if small == large else large / small if small else math.inf for small, large in pairs]

    @property
    def _forms(self) -> list[str]:
        return [_EXTENT.sub("0", each) for each in self.inputs]

    @property
    def _extents(self) -> list[int]:
        return [int(extent) for each in self.inputs for extent in _EXTENT.findall(each)]


@dataclass(frozen=True)
class Winner:
    """The fastest schedules that tuning found for one problem."""

    problem: Problem
    name: str
    names: tuple[str, ...]  # the program's own, in order of appearance
    schedules: Mapping[str, Schedule]
    default_us: float
    best_us: float

    def choice_for(self, names: Iterable[str], families: Mapping[str, Family]) -> Choice:
        """The schedules, for the same program written with other names. That of a family which is gone is empty."""
        new = dict(zip(self.names, names, strict=False))
        old = {name: earlier for earlier, name in new.items()}

        def renamed(text: str, table: Mapping[str, str]) -> str:
            return NAME.sub(lambda match: table.get(match[0], match[0]), text)

        def settings(schedule: Schedule, knobs: Iterable[Knob]) -> Iterator[tuple[Path, Setting]]:
            for knob in knobs:
                path = tuple(renamed(key, old) if at in knob.named else key for at, key in enumerate(knob.path))
                if (value := schedule.get(path)) is not None:
                    is_name = len(path) in knob.named
                    yield knob.path, renamed(value, new) if is_name and isinstance(value, str) else value

        stored = {renamed(name, new): schedule for name, schedule in self.schedules.items()}
        return {
            name: Schedule(dict(settings(each, families[name].knobs)) if name in families else {})
            for name, each in stored.items()
        }

    def to_data(self) -> dict[str, Any]:
        problem = self.problem
        return {
            "name": self.name,
            "program": problem.program,
            "names": list(self.names),
            "inputs": list(problem.inputs),
            "precision": list(problem.precision),
            "target": problem.target,
            "device": problem.device,
            "default_us": self.default_us,
            "best_us": self.best_us,
            "schedule": {name: schedule.to_nested() for name, schedule in self.schedules.items()},
        }

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "Winner":
        inputs, precision, names = (tuple(map(str, data[key])) for key in ("inputs", "precision", "names"))
        problem = Problem(str(data["program"]), inputs, precision, data["target"], data["device"])
        schedules = {name: Schedule.from_nested(nested) for name, nested in data["schedule"].items()}
        return Winner(problem, data["name"], names, schedules, data["default_us"], data["best_us"])


FIELD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("name", "target", "device"), str),
    "program": str | int,
    **dict.fromkeys(("names", "inputs", "precision"), list),
    **dict.fromkeys(("default_us", "best_us"), int | float),
    "schedule": dict,
}


def merged(*groups: Iterable[Winner]) -> list[Winner]:
    """One winner for each problem. Later ones replace earlier ones."""
    return list({winner.problem: winner for group in groups for winner in group}.values())
