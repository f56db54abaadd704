"""What is to be tuned, and what came of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tcjit.codegen.planner.pins import Pins
from tcjit.codegen.planner.plan import Plan
from tcjit.codegen.schedule import Choice, Schedule
from tcjit.runtime.binaries.toolchain import Job
from tcjit.tune.workers.site import Device


@dataclass(frozen=True)
class Task:
    """One program at one set of sizes, on devices of one model."""

    devices: Sequence[Device]
    pins: Pins
    fast_math: bool
    earlier: Choice  # the winner that calls get now, if there is one
    nearby: Sequence[Choice]  # winners for other sizes and devices, the nearest first
    journal: Path

    @property
    def plan(self) -> Plan:
        return self.pins.plan


@dataclass(frozen=True)
class Record:
    """One candidate. It has either a time, or a cause of failure."""

    family: str
    schedule: Schedule
    time_us: float | None = None
    cause: str = ""
    detail: str = ""
    device: str = ""
    at_s: float = 0


@dataclass(frozen=True)
class Best:
    """The best schedules at one moment of a search."""

    choice: Choice
    jobs: Sequence[Job]
    default_us: float
    best_us: float
    at_s: float


@dataclass(frozen=True)
class Outcome:
    task: Task
    history: Sequence[Best]  # each improvement, and last the result
    records: Sequence[Record]
    resumed: int  # candidates that an interrupted run had tried
    has_reference: bool  # if not, candidates were compared with the default schedule's results
    interrupted: bool
    seconds: float
    stopped_by: str = ""  # why no worker was left, if that ended it

    @property
    def is_unfinished(self) -> bool:
        return self.interrupted or bool(self.stopped_by)

    @property
    def best(self) -> Best:
        return self.history[-1]

    @property
    def measured(self) -> int:
        return measured_by_device(self.records).total()

    @property
    def failures(self) -> dict[str, int]:
        return dict(failures_by_cause(self.records))

    @property
    def checked_against(self) -> str:
        return "the reference" if self.has_reference else "the default schedule"


def measured_by_device(records: Sequence[Record]) -> Counter[str]:
    return Counter(record.device for record in records if not record.cause)


def failures_by_cause(records: Sequence[Record]) -> Counter[str]:
    return Counter(record.cause for record in records if record.cause)
