"""A portfolio of searches, one for each family, and which of them deserves the next candidate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tcjit.codegen.cost.gpu import estimate_us
from tcjit.codegen.families.defaults import ranked_seeds
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.codegen.planner.regions import Region
from tcjit.codegen.schedule import Choice, Family, Schedule
from tcjit.errors import ScheduleError
from tcjit.runtime.binaries.build import job_for
from tcjit.runtime.binaries.toolchain import Job
from tcjit.tune.search.genetic import GeneticSearch, Settings
from tcjit.tune.task import Record, Task

_IMPLAUSIBLE = 2.5  # times the model's estimate for the best schedule so far
_FIRST_FEW = 4  # candidates that every search gets, whatever the model says of them
_RETIMED_ON_RESUMING = 3


@dataclass(frozen=True)
class Candidate:
    """A whole program, of which only the launches in `timed` are on trial."""

    choice: Choice
    kernels: Sequence[DeviceKernel]
    jobs: Sequence[Job]
    timed: slice


class FamilySearch:
    """The search for one family, inside a program whose other kernels stay as `context` has them."""

    def __init__(
        self, search: GeneticSearch, context: Choice, required: Sequence[Schedule], rivals: list["AlternativeSearch"]
    ) -> None:
        self.search, self.context, self.name = search, context, search.family.name
        self.required = list(dict.fromkeys(required))  # are measured however short the budget
        self.rivals = rivals  # every alternative for its region of the program, its own included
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
        """Time goes where the most could be gained: to slow kernels, in alternatives that lead or nearly do."""
        if self.tried <= _FIRST_FEW:
            return 1e12 / (self.tried + 1)
        totals = [(sum(member.search.best_us for member in each), self in each) for each in self.rivals]
        lead = min(total for total, is_own in totals if is_own) / min(totals)[0]
        stake = self.search.best_us / lead**3 if math.isfinite(lead) else 1e-6 if self.search.times_us else 1
        return stake / self.tried


AlternativeSearch = list[FamilySearch]  # computes one region of the program


def total_us(alternative: AlternativeSearch) -> float:
    return sum(member.best_us for member in alternative)


class Portfolio:
    """The searches for all of a plan's families."""

    def __init__(self, task: Task, settings: Settings) -> None:
        self.task, self.plan, self.settings = task, task.plan, settings
        self.default = task.pins.choose()
        self._lowered = lru_cache(256)(lambda name, schedule: self.plan.families[name].lower(schedule))
        self._jobs = lru_cache(256)(self._print)
        self._cost = lru_cache(256)(self._estimate)
        self.by_name: dict[str, FamilySearch] = {}
        earlier, *nearby = (task.pins.choose(each) if each else {} for each in (task.earlier, *task.nearby))
        self.regions = [self._alternatives(region, earlier, nearby) for region in self.plan.regions]

    def _alternatives(self, region: Region, earlier: Choice, nearby: Sequence[Choice]) -> list[AlternativeSearch]:
        pins, own = self.task.pins, {family.name for family in region.in_use(self.default)}
        elsewhere = {name: each for name, each in self.default.items() if name not in own}
        alternatives: list[AlternativeSearch] = []

        def member(family: Family, seeds: Sequence[Schedule], context: Choice) -> FamilySearch:
            required = [each[family.name] for each in (self.default, earlier) if family.name in each]
            borrowed = [each[family.name] for each in nearby if family.name in each]
            fixed = pins.of(family)
            search = GeneticSearch(family, [*required, *borrowed, *seeds], fixed, self.settings)
            return self.by_name.setdefault(family.name, FamilySearch(search, context, required, alternatives))

        for families in dict.fromkeys([*map(tuple, pins.alternatives(region)), region.in_use(earlier or self.default)]):
            try:
                seeds = {each.name: ranked_seeds(each, pins.of(each)) for each in families}
            except ScheduleError:
                continue
            context = elsewhere | {name: self.default.get(name, ranked[0]) for name, ranked in seeds.items()}
            alternatives.append([member(family, seeds[family.name], context) for family in families])
        return alternatives

    def resume(self, records: Sequence[Record]) -> int:
        """Takes up another run's records, and says how many. Their best few are measured and checked again."""
        known = (each for each in records if each.family in self.by_name)
        usable = [each for each in known if self.by_name[each.family].search.fits(each.schedule)]
        for record in usable:
            self.by_name[record.family].search.tell(record.schedule, record.time_us)
        for member in self.by_name.values():
            fastest = member.search.best(_RETIMED_ON_RESUMING)
            best = [each for each in fastest if self._cost(member.name, each) < math.inf]
            member.required = list(dict.fromkeys([*member.required, *best]))
            member.tried = sum(each.family == member.name and each.schedule not in member.required for each in usable)
        return len(usable)

    @property
    def tried(self) -> int:
        return sum(member.tried for member in self.by_name.values())

    @property
    def default_us(self) -> float:
        return sum(self.by_name[name].checked_us.get(each, math.inf) for name, each in self.default.items())

    @property
    def best_us(self) -> float:
        return sum(min(map(total_us, alternatives)) for alternatives in self.regions)

    @property
    def best(self) -> Choice:
        return {member.name: member.best for alternatives in self.regions for member in min(alternatives, key=total_us)}

    def propose(self, has_time: Callable[[], bool]) -> tuple[FamilySearch, Schedule] | None:
        """None if no search has anything new. Finding that out takes seconds, so it gives up when the time is up."""
        while unfinished := [member for member in self.by_name.values() if not member.is_exhausted]:
            member = max(unfinished, key=lambda member: member.priority)
            for schedule in member.search.untried():
                if not has_time():
                    return None
                if self._is_worthwhile(member, schedule):
                    return member, schedule
            member.is_exhausted = True
        return None

    def enter(self, member: FamilySearch, schedule: Schedule) -> Candidate:
        member.search.reserve(schedule)
        member.sources.add(self._jobs(member.name, schedule))
        member.tried += 1
        member.candidates[schedule] = self.candidate(member.context | {member.name: schedule}, member.name)
        return member.candidates[schedule]

    def candidate(self, choice: Choice, timed: str | None = None) -> Candidate:
        names = [family.name for family in self.plan.in_use(choice)]
        kernels = [(name, kernel) for name in names for kernel in self._lowered(name, choice[name])]
        jobs = [job for name in names for job in self._jobs(name, choice[name])]
        own = [at for at, (name, _) in enumerate(kernels) if timed in (None, name)]
        return Candidate(choice, [each for _, each in kernels], jobs, slice(own[0], own[-1] + 1) if own else slice(0))

    def _is_worthwhile(self, member: FamilySearch, schedule: Schedule) -> bool:
        """The model is too rough to pick winners, but it can spare the compilers the hopeless."""
        [leader] = member.search.best() or [member.context[member.name]]
        limit = math.inf if member.tried < _FIRST_FEW else self._cost(member.name, leader) * _IMPLAUSIBLE
        if not self._cost(member.name, schedule) < limit:
            return False
        return self._has_threads(member.name, schedule) and self._jobs(member.name, schedule) not in member.sources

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
