"""One tuning run: a session for each device model, all at once, while the caller's thread only watches."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, wait
from functools import partial
from typing import Any

from tcjit.errors import TuningWarning
from tcjit.jit.comprehension import Comprehension
from tcjit.support.messages import warn
from tcjit.tune import journal
from tcjit.tune.measure.fixture import UsersInputs, make_fixture
from tcjit.tune.report.progress import Status
from tcjit.tune.reproducer import report_wrong_answer
from tcjit.tune.search.genetic import Settings
from tcjit.tune.session import Session
from tcjit.tune.task import Outcome, Task, failures_by_cause, measured_by_device
from tcjit.tune.workers.compile_pool import CompilePool, compiler_count
from tcjit.tune.workers.measure_pool import MeasurePool, SharedFixture
from tcjit.tune.workers.pool import WorkerPool, in_background
from tcjit.tune.workers.site import Site

_STOPPING_S = 1.2
_REFERENCE_SHARE = 0.6  # of the budget; then the default schedule's results stand in


class _Preparation:
    """Makes the fixture and shares it with the workers, in the background."""

    def __init__(self, task: Task, users_inputs: UsersInputs, seed: int, site: Site, deadline: float) -> None:
        self._step, self.is_stopped = "making the inputs", False

        def share_fixture() -> SharedFixture:
            fixture, kept = make_fixture(task.plan, users_inputs, seed, deadline, self._note)
            self._step = "sharing the inputs"
            return SharedFixture(site.share(fixture), fixture.has_reference, kept, fixture.needs_stand_in)

        self.fixture = in_background(share_fixture)

    def _note(self, share: float) -> None:
        if self.is_stopped:
            raise CancelledError
        self._step = f"computing the reference, {share:.0%}"

    @property
    def step(self) -> str:
        return "" if self.fixture.done() else self._step


def tune(
    parsed: Comprehension,
    tasks: Sequence[Task],
    users_inputs: UsersInputs,
    settings: Settings,
    site: Site,
    show: Callable[[Sequence[Status]], None],
    started: float,
) -> list[Outcome]:
    """After Ctrl-C, the outcomes of the tasks that had measured anything. If none had, it is raised."""

    sessions: list[Session] = []
    pools: list[WorkerPool[Any]] = []
    runs: list[Future[None]] = []
    interrupted = False
    deadline = started + _REFERENCE_SHARE * (settings.budget or math.inf)
    preparation = _Preparation(tasks[0], users_inputs, settings.seed, site, deadline)
    try:
        local_gpus = sum(bool(device.gpu) for task in tasks for device in task.devices)
        compilers = CompilePool(tasks[0].plan.device, compiler_count(settings.threads, local_gpus))
        pools.append(compilers.workers)
        for task in tasks:
            measurers = MeasurePool(site, task.devices, preparation.fixture)
            pools.append(measurers.workers)
            sessions.append(Session(task, settings, started, compilers, measurers))
        runs += [in_background(partial(session.run, sessions)) for session in sessions]
        _watch(parsed, sessions, runs, lambda: show([_status(each, preparation.step) for each in sessions]))
    except KeyboardInterrupt:
        if not any(session.history for session in sessions):
            raise
        interrupted = True
    finally:
        finished = [run.done() and not run.exception() for run in runs]
        preparation.is_stopped = True
        _stop(sessions, pools)
    for session in itertools.compress(sessions, finished):
        if not session.stopped_by:
            journal.discard(session.task.journal)
    return [_outcome(session, interrupted) for session in sessions if session.history]


def _watch(
    parsed: Comprehension,
    sessions: Sequence[Session],
    runs: Sequence[Future[None]],
    show: Callable[[], None],
) -> None:
    while True:
        done, running = wait(runs, 0.1, FIRST_EXCEPTION)
        for session in sessions:
            while not session.wrong_answers.empty():
                kept = session.measurers.fixture.result().kept
                report_wrong_answer(parsed, session.task, session.settings.seed, kept, *session.wrong_answers.get())
        for run in done:
            run.result()
        show()
        if not running:
            break
    for session in sessions:
        for worker, failure in () if session.stopped_by else dict(session.measurers.workers.dropouts).items():
            warn(f"tuning went on without {worker.device.label}: {failure}", TuningWarning)


def _status(session: Session, preparing: str) -> Status:
    records, settings = list(session.records), session.settings
    return Status(
        device=session.task.plan.device.name,
        generation=(session.resumed + len(records)) // settings.pop_size,
        generations=settings.generations,
        best=session.history[-1] if session.history else None,
        elapsed_s=session.elapsed_s,
        left_s=_left_s(session, len(records)),
        resumed=session.resumed,
        measured={device.label: 0 for device in session.task.devices} | measured_by_device(records),
        failures=failures_by_cause(records),
        preparing=preparing,
    )


def _left_s(session: Session, tried: int) -> float:
    """By the budget, or by the pace so far if the generations will end first."""
    settings, left_s = session.settings, session.left_s
    if settings.generations and tried:
        to_go = settings.generations * settings.pop_size - session.resumed - tried
        left_s = min(left_s, to_go * session.elapsed_s / tried)
    return max(left_s, 0)


def _stop(sessions: Sequence[Session], pools: Sequence[WorkerPool[Any]]) -> None:
    for session in sessions:
        session.is_stopped = True
        session.measurers.fixture.cancel()
    for workers in pools:
        workers.stop()
    until = time.monotonic() + _STOPPING_S
    with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C must not lose the result
        for workers in pools:
            workers.join(until)


def _outcome(session: Session, interrupted: bool) -> Outcome:
    task, history, has_reference = session.task, list(session.history), True
    session.compilers.keep(history[-1].jobs, task.devices[0])
    with contextlib.suppress(CancelledError):  # a program with no kernels is done before its fixture is made
        has_reference = session.measurers.fixture.result().has_reference
    records = list(session.records)
    return Outcome(
        task, history, records, session.resumed, has_reference, interrupted, session.elapsed_s, session.stopped_by
    )
