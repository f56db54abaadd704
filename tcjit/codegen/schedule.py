"""Schedules as plain data, and what every schedule family provides."""

import re
from collections.abc import Hashable, ItemsView, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.ir.statements import DeviceKernel

Path = tuple[str, ...]
Setting = int | bool | str
Choice = dict[str, "Schedule"]  # for each family in use, by its name

NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")  # one of the program's own, in a name such as Top+Y.mma or h*w


class Schedule(Mapping[Path, Setting]):
    """A value for each knob. A knob's path is its keys in YAML, such as ("threads", "m")."""

    def __init__(self, settings: Mapping[Path, Setting] | None = None) -> None:
        self._settings = dict(settings or {})

    def __getitem__(self, path: Path) -> Setting:
        return self._settings[path]

    def __iter__(self) -> Iterator[Path]:
        return iter(self._settings)

    def __len__(self) -> int:
        return len(self._settings)

    # Mapping's own versions of these go through the three above, which is several times slower.

    def __contains__(self, path: object) -> bool:
        return path in self._settings

    def get(self, path: Path, default: Any = None) -> Any:
        return self._settings.get(path, default)

    def items(self) -> ItemsView[Path, Setting]:
        return self._settings.items()

    def __hash__(self) -> int:
        return hash(frozenset(self._settings.items()))

    def __or__(self, changes: Mapping[Path, Setting]) -> "Schedule":
        return Schedule(self._settings | dict(changes.items()))

    def __repr__(self) -> str:
        return f"Schedule({self.to_nested()})"

    def number(self, *path: str, default: int = 1) -> int:
        return int(self._settings.get(path, default))

    def only(self, knobs: Iterable["Knob"]) -> "Schedule":
        return Schedule({knob.path: self[knob.path] for knob in knobs if knob.path in self})

    def under(self, key: str) -> "Schedule":
        return Schedule({path[1:]: value for path, value in self.items() if path[0] == key and path[1:]})

    def within(self, key: str) -> "Schedule":
        return Schedule({(key, *path): value for path, value in self.items()})

    def to_nested(self) -> dict[str, Any]:
        nested: dict[str, Any] = {}
        for path, value in self.items():
            level = nested
            for key in path[:-1]:
                level = level.setdefault(key, {})
            level[path[-1]] = value
        return nested

    @staticmethod
    def from_nested(nested: Mapping[str, Any]) -> "Schedule":
        schedule = Schedule()
        for key, value in nested.items():
            schedule |= Schedule.from_nested(value).within(key) if isinstance(value, Mapping) else {(key,): value}
        return schedule


@dataclass(frozen=True)
class Knob:
    """`choices` are what the tuner tries. Neighbouring numbers give similar kernels.

    Numbers with the same `factor_of` multiply into one quantity, so it makes sense to trade one for another.
    """

    path: Path
    choices: tuple[Setting, ...]
    factor_of: tuple[Path, ...] = ()
    named: tuple[int, ...] = ()  # the positions in (*path, value) that are made of the program's own names

    @property
    def is_number(self) -> bool:
        return type(self.choices[0]) is int

    def within(self, key: str, is_name: bool) -> "Knob":
        named = (*([0] if is_name else []), *(at + 1 for at in self.named))
        return Knob((key, *self.path), self.choices, tuple((key, *quantity) for quantity in self.factor_of), named)

    def accepts(self, value: Setting) -> bool:
        if self.is_number:
            return type(value) is int and value >= int(self.choices[0])
        return any(value == choice and type(value) is type(choice) for choice in self.choices)


class Family(Hashable, Protocol):
    """A schedule family: a space of kernels that all compute one piece of a program."""

    name: str
    device: DeviceModel

    @property
    def knobs(self) -> Sequence[Knob]: ...

    def seeds(self) -> Sequence[Schedule]:
        """A few good schedules, found from the structure of the accesses."""

    def repair(self, schedule: Schedule) -> Schedule:
        """The schedule with every knob set, and with nothing that can make no difference to the kernel."""

    def lower(self, schedule: Schedule) -> list[DeviceKernel]:
        """The kernels to launch, in order. Raises ScheduleError if they break a limit."""
