"""Tuning one task: keeping the compilers and the devices busy until the time is up, and then the final round."""

import math
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tcjit.codegen.schedule import Choice, Schedule
from tcjit.errors import IndexOutOfRange, OutOfMemory, TuningError
from tcjit.runtime.binaries.build import make_recipe, require_toolchain
from tcjit.runtime.recipe import Binary
from tcjit.tune import journal
from tcjit.tune.measure.runner import Trial
from tcjit.tune.search.genetic import Settings
from tcjit.tune.search.portfolio import Candidate, FamilySearch, Portfolio, total_us
from tcjit.tune.task import Best, Record, Task
from tcjit.tune.workers.compile_pool import CompilePool
from tcjit.tune.workers.measure_pool import Measurement, MeasurePool
from tcjit.tune.workers.pool import Failure

T = TypeVar("T")

_FINALISTS = 4
_NOISE = 0.005  # a winner must beat the default by more than this
_OVERRUN, _MIN_FINAL_S = 0.03, 0.25  # what the final round may take beyond the budget: a share of it, or seconds


@dataclass(eq=False)
class _Entry:
    """A candidate on its way through the compilers and a device."""

    member: FamilySearch
    schedule: Schedule
    candidate: Candidate
    binaries: Sequence[Future[Binary]]
    is_required: bool
    is_default: bool
    measuring: Future[Measurement] | None = None
    is_retry: bool = False

    @property
    def awaited(self) -> list[Future[Any]]:
        return [self.measuring] if self.measuring else [each for each in self.binaries if not each.done()]


class Session:
    """The tuning of one task. `run` has its own thread; others may read `history` and `records`, which only grow."""

    def __init__(
        self, task: Task, settings: Settings, started: float, compilers: CompilePool, measurers: MeasurePool
    ) -> None:
        self.task, self.settings, self.compilers, self.measurers = task, settings, compilers, measurers
        self.history: list[Best] = []
        self.records: list[Record] = []
        self.resumed = 0
        self.wrong_answers: queue.SimpleQueue[tuple[Choice, str]] = queue.SimpleQueue()
        self.is_searching, self.is_stopped = True, False
        self.stopped_by = ""  # why no worker is left
        self._started = started
        self._entries: list[_Entry] = []

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started

    @property
    def left_s(self) -> float:
        return (self.settings.budget or math.inf) - self.elapsed_s

    def run(self, peers: Sequence["Session"]) -> None:
        """`peers` share the compilers, and include this session."""
        self.portfolio = Portfolio(self.task, self.settings)
        if not self.portfolio.by_name:
            self._publish(self.portfolio.default, 0, 0)
            return
        self.resumed = self.portfolio.resume(journal.read(self.task.journal))
        try:
            self._search(lambda: sum(peer.is_searching for peer in peers))
        except Failure as failure:
            if not (self.history and self._note_loss(failure)):
                raise self._error(failure) from None
        self.is_searching = False
        if not any(peer.is_searching for peer in peers):
            self.compilers.workers.stop()
        if not self.history:
            raise TuningError(f"no schedule passed its check: {self.records[-1].detail}")
        self._deadline = time.monotonic() + max(self.left_s + _OVERRUN * (self.settings.budget or 0), _MIN_FINAL_S)
        try:
            if not self.stopped_by:
                self._final()
        except TimeoutError:  # the best so far has been timed and checked too
            pass
        except Failure as failure:
            self._note_loss(failure)

    def _is_loss(self, failure: Failure) -> bool:
        return failure.kind == "lost" or len(self.measurers.workers.dropouts) == len(self.task.devices)

    def _note_loss(self, failure: Failure) -> bool:
        if self._is_loss(failure):
            reason = failure.detail.strip().partition("\n")[0]
            self.stopped_by = reason if failure.kind == "lost" else f"no worker could start again: {reason}"
        return bool(self.stopped_by)

    def _search(self, searching: Callable[[], int]) -> None:
        for member in self.portfolio.by_name.values():
            for schedule in member.required:
                self._enter(member, schedule, is_required=True)
        most = self.settings.pop_size * (self.settings.generations or math.inf)
        is_prepared = False
        while not self.is_stopped:
            has_time = self._has_time()
            if not has_time and not any(entry.is_required for entry in self._entries):
                break
            if not is_prepared and (is_prepared := self.measurers.fixture.done()):
                self._prepare()
            if is_prepared:
                self._dispatch(has_time)
            wants_more = has_time and self.portfolio.tried < most and self._has_room(searching())
            if proposal := wants_more and self.portfolio.propose(self._has_time):
                self._enter(*proposal, is_required=False)
            elif not self._entries:
                break
            else:
                awaited = [future for entry in self._entries for future in entry.awaited]
                wait(awaited if is_prepared else [*awaited, self.measurers.fixture], 0.05, FIRST_COMPLETED)
            self._collect()
        if self.is_stopped:
            raise CancelledError
        for entry in self._entries:
            if entry.measuring:
                entry.measuring.cancel()

    def _has_time(self) -> bool:
        """Some is kept back for the final round, and for stopping the workers."""
        kernels_s = sum(member.best_us for member in self.portfolio.by_name.values() if member.checked_us) / 1e6
        return self.left_s > min(0.3 + 2 * self.measurers.usual_s + 100 * kernels_s, (self.settings.budget or 0) / 4)

    def _prepare(self) -> None:
        if self.measurers.fixture.result().needs_stand_in:
            self.measurers.expect_results_of(self._trial(self.portfolio.candidate(self.portfolio.default)).recipe)

    def _has_room(self, sessions: int) -> bool:
        """A short queue keeps the workers busy, and lets each child be bred from the latest results."""
        count, entries = self.compilers.count, self._entries
        if not self.task.plan.device.is_gpu:
            return len(entries) < 2 * count and not any(entry.measuring for entry in entries)
        compiling = sum(not entry.measuring and bool(entry.awaited) for entry in entries)
        backlog = 2 * len(self.task.devices) + (count // 2 if self.history else 2 * count)
        is_due = compiling < count / sessions or self.compilers.workers.unfinished <= count
        return is_due and len(entries) - compiling < backlog

    def _enter(self, member: FamilySearch, schedule: Schedule, is_required: bool) -> None:
        candidate = self.portfolio.enter(member, schedule)
        binaries, is_default = self._binaries(candidate, is_required), candidate.choice == self.portfolio.default
        self._entries.append(_Entry(member, schedule, candidate, binaries, is_required, is_default))

    def _binaries(self, candidate: Candidate, is_required: bool = True) -> list[Future[Binary]]:
        return [self.compilers.binary(job, self.task.devices[0], is_required) for job in candidate.jobs]

    def _trial(self, candidate: Candidate) -> Trial:
        binaries = [future.result() for future in self._binaries(candidate)]
        return Trial(make_recipe(self.task.plan, candidate.kernels, binaries), candidate.timed)

    @property
    def _has_baseline(self) -> bool:
        return not any(entry.is_default for entry in self._entries)

    def _dispatch(self, has_time: bool) -> None:
        """The default goes first, to show what is slow and what is a hang."""
        if not self.task.plan.device.is_gpu and has_time and self.compilers.workers.unfinished:
            return  # compiling would disturb the timings
        for entry in list(self._entries):
            if not entry.awaited and (entry.is_default or self._has_baseline):
                try:
                    trial = self._trial(entry.candidate)
                except Failure as failure:
                    self._fail(entry, failure)
                else:
                    entry.measuring = self.measurers.measure(trial, entry.member.to_beat_us, entry.is_default)

    def _collect(self) -> None:
        for entry in list(self._entries):
            if entry.measuring and entry.measuring.done():
                try:
                    self._succeed(entry, entry.measuring.result())
                except Failure as failure:
                    self._fail(entry, failure)

    def _succeed(self, entry: _Entry, found: Measurement) -> None:
        member = entry.member
        self._record(entry, Record(member.name, entry.schedule, found.time_us, device=found.device))
        if found.is_checked:
            member.checked_us[entry.schedule], member.best_us = found.time_us, min(member.best_us, found.time_us)
        if self._has_baseline and self.portfolio.best_us < (self.history[-1].best_us if self.history else math.inf):
            self._publish(self.portfolio.best, self.portfolio.default_us, self.portfolio.best_us)

    def _fail(self, entry: _Entry, failure: Failure) -> None:
        if self._is_loss(failure):
            raise failure
        if entry.is_required and failure.kind == "crash" and not entry.is_retry:
            entry.measuring, entry.is_retry = None, True  # something else may have killed the worker
            return
        if failure.kind == "WrongAnswer":
            self.wrong_answers.put((entry.candidate.choice, failure.detail))
        elif entry.is_default:
            raise failure
        self._record(entry, Record(entry.member.name, entry.schedule, None, failure.cause, failure.detail))

    def _record(self, entry: _Entry, record: Record) -> None:
        self._entries.remove(entry)
        entry.member.search.tell(entry.schedule, record.time_us)
        self.records.append(replace(record, at_s=self.elapsed_s))
        journal.append(self.task.journal, record)

    def _publish(self, choice: Choice, default_us: float, best_us: float) -> None:
        """A default that gave a wrong answer has no time, and then nothing is gained."""
        jobs, default_us = self.portfolio.candidate(choice).jobs, default_us if math.isfinite(default_us) else best_us
        self.history.append(Best(choice, jobs, default_us, best_us, self.elapsed_s))

    def _error(self, failure: Failure) -> Exception:
        if kind := {"IndexOutOfRange": IndexOutOfRange, "OutOfMemory": OutOfMemory}.get(failure.kind):
            return kind(failure.detail)
        if gpu := self.task.devices[0].gpu:
            require_toolchain(gpu)  # takes seconds, so it is asked only to explain a failure
        return TuningError(f"tuning failed ({failure.cause}): {failure.detail}")

    def _final(self) -> None:
        """Times the best few again, side by side, and keeps the default unless the winner beats it."""
        portfolio = self.portfolio
        default, has_default = portfolio.candidate(portfolio.default), math.isfinite(portfolio.default_us)
        limits = [(rivals, 1.3 * min(map(total_us, rivals))) for rivals in portfolio.regions]
        near = [each for rivals, limit_us in limits for each in rivals if total_us(each) < limit_us]
        for member in dict.fromkeys(member for each in near for member in each):
            self._retime(member)
        best = portfolio.candidate(portfolio.best)
        if not self._passes(best, "+".join(best.choice), Schedule()):
            if not has_default:
                raise TuningError(f"no schedule passed its check: {self.records[-1].detail}")
            best = default
        default_us, best_us = self._await(self.measurers.compare([self._trial(default), self._trial(best)]))
        if has_default and (best.choice == default.choice or best_us > default_us * (1 - _NOISE)):
            best, best_us = default, default_us
        self._publish(best.choice, default_us, best_us)

    def _retime(self, member: FamilySearch) -> None:
        times_us = member.search.times_us
        close = (each for each in member.search.best(_FINALISTS) if times_us[each] < 1.2 * member.best_us)
        finalists = list(dict.fromkeys([member.best, *(each for each in close if each in member.candidates)]))
        trials = [self._trial(member.candidates[each]) for each in finalists]
        retimed = dict(zip(finalists, self._await(self.measurers.compare(trials)), strict=True))
        for schedule in sorted(retimed, key=retimed.__getitem__):
            if schedule in member.checked_us or self._passes(member.candidates[schedule], member.name, schedule):
                member.checked_us, member.best_us = {schedule: retimed[schedule]}, retimed[schedule]
                return

    def _passes(self, candidate: Candidate, family: str, schedule: Schedule) -> bool:
        try:
            self._await(self.measurers.check(self._trial(candidate).recipe))
        except Failure as failure:
            self.records.append(Record(family, schedule, None, failure.cause, failure.detail, at_s=self.elapsed_s))
            if failure.kind != "WrongAnswer":
                raise
            self.wrong_answers.put((candidate.choice, failure.detail))
            if candidate.choice == self.history[-1].choice != self.portfolio.default:
                self._publish(self.portfolio.default, *[self.history[-1].default_us] * 2)
            return False
        return True

    def _await(self, future: Future[T]) -> T:
        return future.result(self._deadline - time.monotonic() if self.settings.budget else None)
