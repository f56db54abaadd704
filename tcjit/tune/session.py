"""One tuning run: a search for each kernel of the program, sharing the time by what each could gain."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache

from tcjit.codegen.cost import estimate_us
from tcjit.codegen.loops import Kernel
from tcjit.codegen.plan import Choice, Part
from tcjit.codegen.ranking import ranked_seeds
from tcjit.codegen.schedule import Schedule
from tcjit.errors import IndexOutOfRange, OutOfMemory, ScheduleError, TuningError
from tcjit.runtime.compiler import job_for
from tcjit.runtime.toolchain import Job
from tcjit.tune.bugs import report_wrong_answer
from tcjit.tune.lab import Candidate, Lab, Task
from tcjit.tune.progress import Status
from tcjit.tune.search import Search, Settings
from tcjit.tune.workers import Failure

_FINALISTS, _ROUNDS = 4, 7
_IMPLAUSIBLE = 2.5  # times the model's estimate for the best schedule so far
_IMPLAUSIBLE_ON_CPU = 1.8  # times its count of operations, where there is no model
_CAUSES = {
    "compile": "did not compile",
    "WrongAnswer": "wrong answer",
    "IndexOutOfRange": "bad index",
    "OutOfMemory": "out of memory",
    "DeviceError": "device fault",
    "timeout": "hung",
}


@dataclass(frozen=True)
class Outcome:
    choice: Choice
    default_us: float
    best_us: float
    measured: int
    failures: dict[str, int]
    has_reference: bool  # if not, candidates were compared with the default schedule's results
    interrupted: bool


@dataclass(eq=False)
class _Line:
    """The search for one family, inside a program whose other kernels stay as `context` has them."""

    search: Search
    context: Choice
    required: set[Schedule]  # the default and an earlier winner, which are measured however short the budget
    team: list["_Line"] = field(default_factory=list)  # computes one part of the program, this line included
    rivals: list[list["_Line"]] = field(default_factory=list)  # every team for that part
    sources: set[tuple[Job, ...]] = field(default_factory=set)
    proposed: int = 0
    is_exhausted: bool = False

    @property
    def name(self) -> str:
        return self.search.family.name

    @property
    def priority(self) -> float:
        if not self.proposed:
            return math.inf
        lead = _total_us(self.team) / min(map(_total_us, self.rivals))
        stake = self.search.best_us / lead**3 if math.isfinite(lead) else 1e-6 if self.search.times_us else 1
        return stake / self.proposed if self.proposed > 4 else 1e12 / self.proposed


def _total_us(team: Sequence[_Line]) -> float:
    return sum(line.search.best_us for line in team)


def tune(task: Task, settings: Settings, show: Callable[[Status], None]) -> Outcome:
    with contextlib.ExitStack() as stack:
        return _Session(task, settings, show, stack).run()


class _Session:
    def __init__(
        self, task: Task, settings: Settings, show: Callable[[Status], None], stack: contextlib.ExitStack
    ) -> None:
        self.started = time.monotonic()
        self.task, self.plan, self.settings, self.show = task, task.plan, settings, show
        self.lab = Lab(task, settings.threads, stack)
        self.capacity = len(self.lab.compilers.workers) + 2 * max(len(task.gpus), 1)
        self.threads = stack.enter_context(ThreadPoolExecutor(self.capacity, "tcjit-tuner"))
        stack.callback(self._stop_workers)
        self.running: dict[Future[float], tuple[_Line, Candidate]] = {}
        self.failures: Counter[str] = Counter()
        self.last_failure = ""
        self._lowered = cache(self._lower)
        self.default = self.plan.choose(task.pins)
        earlier = self.plan.choose(task.pins, task.earlier) if task.earlier else {}
        self.parts = [self._teams(part, earlier) for part in self.plan.parts]
        self.lines = [line for teams in self.parts for team in teams for line in team]

    def _stop_workers(self) -> None:
        for worker in (*self.lab.compilers.workers, *self.lab.benches.workers):
            worker.stop()

    def _teams(self, part: Part, earlier: Choice) -> list[list[_Line]]:
        pins = self.plan.read_pins(self.task.pins)[0]
        elsewhere = {name: each for name, each in self.default.items() if name not in [f.name for f in part.families]}
        teams: list[list[_Line]] = []
        for families in self.plan.alternatives(part, self.task.pins):
            try:
                seeds = {each.name: ranked_seeds(each, pins.get(each.name, Schedule())) for each in families}
            except ScheduleError:
                continue
            context = elsewhere | {name: self.default.get(name, ranked[0]) for name, ranked in seeds.items()}
            team: list[_Line] = []
            for family in families:
                start = [earlier.get(family.name, context[family.name]), context[family.name], *seeds[family.name]]
                required = {each[family.name] for each in (self.default, earlier) if family.name in each}
                search = Search(family, start, pins.get(family.name, Schedule()), self.settings)
                team.append(_Line(search, context, required, team, teams))
            teams.append(team)
        return teams

    def _lower(self, name: str, schedule: Schedule) -> list[tuple[Kernel, Job]]:
        kernels = self.plan.families[name].lower(schedule)
        return [(kernel, job_for(kernel, self.plan, self.task.fast_math)) for kernel in kernels]

    def _candidate(self, choice: Choice, timed: str | None = None) -> Candidate:
        names = [family.name for part in self.plan.parts for family in part.in_use(choice)]
        owned = [(name, *pair) for name in names for pair in self._lowered(name, choice[name])]
        own = [at for at, (name, _, _) in enumerate(owned) if timed in (None, name)]
        launches = slice(own[0], own[-1] + 1) if own else slice(0, 0)
        return Candidate(choice, [each[1] for each in owned], [each[2] for each in owned], launches)

    def run(self) -> Outcome:
        if not self.lines:
            return self._outcome(self.default, 0, 0, interrupted=False)
        try:
            self.lab.prepare(self.settings.seed)
            if not self.lab.has_reference:
                self.lab.expect_results_of(self._candidate(self.default))
            self._search()
            return self._final()
        except KeyboardInterrupt:
            if not math.isfinite(self._default_us()) or not math.isfinite(self._best_us()):
                raise
            return self._outcome(self._best_choice(), self._default_us(), self._best_us(), interrupted=True)
        except Failure as failure:
            raise self._error(failure) from None

    def _default_us(self) -> float:
        lines = [line for line in self.lines if line.name in self.default]
        return sum(line.search.times_us.get(self.default[line.name], math.inf) for line in lines)

    def _best_us(self) -> float:
        return sum(min(map(_total_us, teams)) for teams in self.parts)

    def _best_choice(self) -> Choice:
        return {line.name: line.search.best()[0] for teams in self.parts for line in min(teams, key=_total_us)}

    def _seconds_left(self) -> float:
        """Until the search must stop, to leave time for the final round."""
        if self.settings.budget is None:
            return math.inf
        final_s = sum(line.search.best_us for line in self.lines if line.search.times_us) * 150 / 1e6
        reserve_s = min(0.4 + final_s, self.settings.budget / 4)
        return self.settings.budget - reserve_s - (time.monotonic() - self.started)

    def _search(self) -> None:
        most = self.settings.pop_size * (self.settings.generations or math.inf)
        while True:
            waiting = any(each.choice[line.name] in line.required for line, each in self.running.values())
            eligible = [line for line in self.lines if line.proposed < len(line.required) and not line.is_exhausted]
            if not eligible and self._seconds_left() > 0 and sum(line.proposed for line in self.lines) < most:
                eligible = [line for line in self.lines if not line.is_exhausted]
            if eligible and len(self.running) < self.capacity:
                self._propose(max(eligible, key=lambda line: line.priority))
                self._collect(0)
            elif self.running and (waiting or eligible or self._seconds_left() > 0):
                self._collect(0.1)
            else:
                break
        for worker in self.lab.compilers.workers:
            worker.stop()
        while self.running:
            self._collect(0.1)

    def _propose(self, line: _Line) -> None:
        for _ in range(20):
            if (schedule := line.search.ask()) is None:
                line.is_exhausted = True
                return
            with contextlib.suppress(ScheduleError):
                if not self._is_plausible(line, schedule):
                    continue
                candidate = self._candidate(line.context | {line.name: schedule}, line.name)
                sources = tuple(candidate.jobs[candidate.timed])
                if sources not in line.sources or schedule in line.required:
                    line.sources.add(sources)
                    line.proposed += 1
                    measuring = self.threads.submit(self.lab.measure, candidate, lambda: line.search.best_us)
                    self.running[measuring] = line, candidate
                    return

    def _is_plausible(self, line: _Line, schedule: Schedule) -> bool:
        """The model is too rough to pick winners, but it can spare the compilers the hopeless."""
        device = self.plan.device
        if schedule in line.required or (device.is_gpu and line.proposed < 4):
            return True
        [best] = line.search.best() or [line.context[line.name]]
        own, leader = ([kernel for kernel, _ in self._lowered(line.name, each)] for each in (schedule, best))
        if device.is_gpu:
            return estimate_us(own, device) < _IMPLAUSIBLE * estimate_us(leader, device)
        return sum(each.operations for each in own) < _IMPLAUSIBLE_ON_CPU * sum(each.operations for each in leader)

    def _collect(self, timeout_s: float) -> None:
        for future in wait(self.running, timeout_s, FIRST_COMPLETED).done:
            line, candidate = self.running.pop(future)
            try:
                line.search.tell(candidate.choice[line.name], future.result())
            except Failure as failure:
                self._record(failure, candidate)
        generation = sum(len(line.search.times_us) for line in self.lines) // self.settings.pop_size
        times = self._default_us(), self._best_us(), max(self._seconds_left(), 0)
        self.show(Status(generation, *times, dict(self.lab.measured), dict(self.failures)))

    def _record(self, failure: Failure, candidate: Candidate) -> None:
        if failure.kind == "closed":
            return
        if candidate.choice == self.default and failure.kind != "WrongAnswer":
            raise failure
        self.failures[_CAUSES.get(failure.kind, "crashed")] += 1
        self.last_failure = failure.detail
        if failure.kind == "WrongAnswer":
            report_wrong_answer(self.task, candidate.choice, failure.detail)

    def _error(self, failure: Failure) -> Exception:
        kind = {"IndexOutOfRange": IndexOutOfRange, "OutOfMemory": OutOfMemory}.get(failure.kind)
        cause = _CAUSES.get(failure.kind, "crashed")
        return kind(failure.detail) if kind else TuningError(f"tuning failed ({cause}): {failure.detail}")

    def _final(self) -> Outcome:
        """Times the best few again, side by side, and keeps the default unless the winner beats it."""
        if not math.isfinite(self._best_us()):
            raise TuningError(f"no schedule passed its check: {self.last_failure}")
        rounds = max(min(_ROUNDS, int(2e5 / max(self._best_us(), 1))), 1)
        for line in self.lines:
            if _total_us(line.team) < 1.3 * min(map(_total_us, line.rivals)):
                near = [s for s in line.search.best(_FINALISTS) if line.search.times_us[s] < 1.2 * line.search.best_us]
                trials = [self._candidate(line.context | {line.name: each}, line.name) for each in near]
                default = {s: t for s, t in line.search.times_us.items() if s == self.default.get(line.name)}
                line.search.times_us = default | dict(zip(near, self.lab.compare(trials, rounds), strict=True))
        best = self._candidate(self._best_choice())
        self.lab.check(best)
        default_us, best_us = self.lab.compare([self._candidate(self.default), best], rounds)
        if math.isfinite(self._default_us()) and (best.choice == self.default or default_us <= best_us):
            return self._outcome(self.default, default_us, default_us, interrupted=False)
        return self._outcome(best.choice, default_us, best_us, interrupted=False)

    def _outcome(self, choice: Choice, default_us: float, best_us: float, interrupted: bool) -> Outcome:
        self.lab.keep(self._candidate(choice))
        measured = self.lab.measured.total()
        return Outcome(choice, default_us, best_us, measured, dict(self.failures), self.lab.has_reference, interrupted)
