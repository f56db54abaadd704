"""A line of search for each kernel that a program could have, and which of them deserves the next candidate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tcjit.codegen.cost import estimate_us
from tcjit.codegen.loops import Kernel
from tcjit.codegen.parts import Part
from tcjit.codegen.plan import Choice
from tcjit.codegen.ranking import ranked_seeds
from tcjit.codegen.schedule import Family, Schedule
from tcjit.errors import ScheduleError
from tcjit.runtime.compiler import job_for
from tcjit.runtime.toolchain import Job
from tcjit.tune.search import Search, Settings
from tcjit.tune.task import Record, Task

_IMPLAUSIBLE = 2.5  # times the model's estimate for the best schedule so far
_FIRST_FEW = 4  # candidates that every line gets, whatever the model says of them
_RETIMED_ON_RESUMING = 3


@dataclass(frozen=True)
class Candidate:
    """A whole program, of which only the launches in `timed` are on trial."""

    choice: Choice
    kernels: Sequence[Kernel]
    jobs: Sequence[Job]
    timed: slice


class Line:
    """The search for one family, inside a program whose other kernels stay as `context` has them."""

    def __init__(self, search: Search, context: Choice, required: Sequence[Schedule], rivals: list["Team"]) -> None:
        self.search, self.context, self.name = search, context, search.family.name
        self.required = list(dict.fromkeys(required))  # are measured however short the budget
        self.rivals = rivals  # every team for its part of the program, its own included
        self.candidates: dict[Schedule, Candidate] = {}  # those that this run has proposed
        self.checked_us: dict[Schedule, float] = {}
        self.best_us = math.inf  # among those
        self.sources: set[tuple[Job, ...]] = set()
        self.tried = 0
        self.is_exhausted = False

    @property
    def best(self) -> Schedule:
        return min(self.checked_us, key=self.checked_us.__getitem__)

    def to_beat_us(self) -> float:
        return min(self.best_us, *map(total_us, self.rivals))

    @property
    def priority(self) -> float:
        """Time goes where the most could be gained: to slow kernels, in teams that lead or nearly do."""
        if self.tried <= _FIRST_FEW:
            return 1e12 / (self.tried + 1)
        totals = [(sum(line.search.best_us for line in team), self in team) for team in self.rivals]
        lead = min(total for total, is_own in totals if is_own) / min(totals)[0]
        stake = self.search.best_us / lead**3 if math.isfinite(lead) else 1e-6 if self.search.times_us else 1
        return stake / self.tried


Team = list[Line]  # computes one part of the program


def total_us(team: Team) -> float:
    return sum(line.best_us for line in team)


class Lines:
    def __init__(self, task: Task, settings: Settings) -> None:
        self.task, self.plan, self.settings = task, task.plan, settings
        self.default = self.plan.choose(task.pins)
        self._lowered = lru_cache(256)(lambda name, schedule: self.plan.families[name].lower(schedule))
        self._jobs = lru_cache(256)(self._print)
        self._cost = lru_cache(256)(self._estimate)
        self.by_name: dict[str, Line] = {}
        earlier, *nearby = (self.plan.choose(task.pins, each) if each else {} for each in (task.earlier, *task.nearby))
        self.parts = [self._teams(part, earlier, nearby) for part in self.plan.parts]

    def _teams(self, part: Part, earlier: Choice, nearby: Sequence[Choice]) -> list[Team]:
        pins, own = self.plan.read_pins(self.task.pins)[0], {family.name for family in part.in_use(self.default)}
        elsewhere = {name: each for name, each in self.default.items() if name not in own}
        teams: list[Team] = []

        def line(family: Family, seeds: Sequence[Schedule], context: Choice) -> Line:
            required = [each[family.name] for each in (self.default, earlier) if family.name in each]
            borrowed = [each[family.name] for each in nearby if family.name in each]
            fixed = pins.get(family.name, Schedule())
            search = Search(family, [*required, *borrowed, *seeds], fixed, self.settings)
            return self.by_name.setdefault(family.name, Line(search, context, required, teams))

        alternatives = list(map(tuple, self.plan.alternatives(part, self.task.pins)))
        for families in dict.fromkeys([*alternatives, part.in_use(earlier or self.default)]):
            try:
                seeds = {each.name: ranked_seeds(each, pins.get(each.name, Schedule())) for each in families}
            except ScheduleError:
                continue
            context = elsewhere | {name: self.default.get(name, ranked[0]) for name, ranked in seeds.items()}
            teams.append([line(family, seeds[family.name], context) for family in families])
        return teams

    def resume(self, records: Sequence[Record]) -> int:
        """Takes up another run's records, and says how many. Their best few are measured and checked again."""
        known = (each for each in records if each.family in self.by_name)
        usable = [each for each in known if self.by_name[each.family].search.fits(each.schedule)]
        for record in usable:
            self.by_name[record.family].search.tell(record.schedule, record.time_us)
        for line in self.by_name.values():
            best = [each for each in line.search.best(_RETIMED_ON_RESUMING) if self._cost(line.name, each) < math.inf]
            line.required = list(dict.fromkeys([*line.required, *best]))
            line.tried = sum(each.family == line.name and each.schedule not in line.required for each in usable)
        return len(usable)

    @property
    def tried(self) -> int:
        return sum(line.tried for line in self.by_name.values())

    @property
    def default_us(self) -> float:
        return sum(self.by_name[name].checked_us.get(each, math.inf) for name, each in self.default.items())

    @property
    def best_us(self) -> float:
        return sum(min(map(total_us, teams)) for teams in self.parts)

    @property
    def best(self) -> Choice:
        return {line.name: line.best for teams in self.parts for line in min(teams, key=total_us)}

    def propose(self, has_time: Callable[[], bool]) -> tuple[Line, Schedule] | None:
        """None if no line has anything new. Finding that out takes seconds, so it gives up when the time is up."""
        while open_lines := [line for line in self.by_name.values() if not line.is_exhausted]:
            line = max(open_lines, key=lambda line: line.priority)
            for schedule in line.search.untried():
                if not has_time():
                    return None
                if self._is_worthwhile(line, schedule):
                    return line, schedule
            line.is_exhausted = True
        return None

    def enter(self, line: Line, schedule: Schedule) -> Candidate:
        line.search.reserve(schedule)
        line.sources.add(self._jobs(line.name, schedule))
        line.tried += 1
        line.candidates[schedule] = self.candidate(line.context | {line.name: schedule}, line.name)
        return line.candidates[schedule]

    def candidate(self, choice: Choice, timed: str | None = None) -> Candidate:
        names = [family.name for part in self.plan.parts for family in part.in_use(choice)]
        kernels = [(name, kernel) for name in names for kernel in self._lowered(name, choice[name])]
        jobs = [job for name in names for job in self._jobs(name, choice[name])]
        own = [at for at, (name, _) in enumerate(kernels) if timed in (None, name)]
        return Candidate(choice, [each for _, each in kernels], jobs, slice(own[0], own[-1] + 1) if own else slice(0))

    def _is_worthwhile(self, line: Line, schedule: Schedule) -> bool:
        """The model is too rough to pick winners, but it can spare the compilers the hopeless."""
        [leader] = line.search.best() or [line.context[line.name]]
        limit = math.inf if line.tried < _FIRST_FEW else self._cost(line.name, leader) * _IMPLAUSIBLE
        is_plausible = self._cost(line.name, schedule) < limit
        return (
            is_plausible
            and self._has_threads(line.name, schedule)
            and self._jobs(line.name, schedule) not in line.sources
        )

    def _has_threads(self, name: str, schedule: Schedule) -> bool:
        launched = (kernel.block.extent * kernel.thread.extent for kernel in self._lowered(name, schedule))
        return not self.plan.device.is_gpu or max(launched) >= self.settings.least_threads

    def _print(self, name: str, schedule: Schedule) -> tuple[Job, ...]:
        return tuple(job_for(kernel, self.plan, self.task.fast_math) for kernel in self._lowered(name, schedule))

    def _estimate(self, name: str, schedule: Schedule) -> float:
        try:
            return estimate_us(self._lowered(name, schedule), self.plan.device)
        except ScheduleError:
            return math.inf
