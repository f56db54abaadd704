"""One tuning run: a session for each device model, all at once, while the caller's thread only watches."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, wait
from functools import partial
from typing import Any

from tcjit.comprehension import Comprehension
from tcjit.errors import TuningWarning
from tcjit.messages import warn
from tcjit.tune import journal
from tcjit.tune.bugs import report_wrong_answer
from tcjit.tune.compilers import Compilers, compiler_count
from tcjit.tune.exam import UsersInputs, set_exam
from tcjit.tune.lab import Lab, SharedExam
from tcjit.tune.progress import Status
from tcjit.tune.search import Settings
from tcjit.tune.session import Session
from tcjit.tune.site import Site
from tcjit.tune.task import Outcome, Task, failures_by_cause, measured_by_device
from tcjit.tune.workers import Crew, in_background

_STOPPING_S = 1.2
_REFERENCE_SHARE = 0.6  # of the budget; then the default schedule's results stand in


class _Preparation:
    """Setting the exam, in the background."""

    def __init__(self, task: Task, users_inputs: UsersInputs, seed: int, site: Site, deadline: float) -> None:
        self._step, self.is_stopped = "making the inputs", False

        def share_exam() -> SharedExam:
            exam, kept = set_exam(task.plan, users_inputs, seed, deadline, self._note)
            self._step = "sharing the inputs"
            return SharedExam(site.share(exam), exam.has_reference, kept, exam.needs_stand_in)

        self.exam = in_background(share_exam)

    def _note(self, share: float) -> None:
        if self.is_stopped:
            raise CancelledError
        self._step = f"computing the reference, {share:.0%}"

    @property
    def step(self) -> str:
        return "" if self.exam.done() else self._step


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
    crews: list[Crew[Any]] = []
    runs: list[Future[None]] = []
    interrupted = False
    deadline = started + _REFERENCE_SHARE * (settings.budget or math.inf)
    preparation = _Preparation(tasks[0], users_inputs, settings.seed, site, deadline)
    try:
        local_gpus = sum(bool(device.gpu) for task in tasks for device in task.devices)
        compilers = Compilers(tasks[0].plan.device, compiler_count(settings.threads, local_gpus))
        crews.append(compilers.crew)
        for task in tasks:
            sessions.append(Session(task, settings, started, compilers, Lab(site, task.devices, preparation.exam)))
            crews.append(sessions[-1].lab.crew)
        runs += [in_background(partial(session.run, sessions)) for session in sessions]
        _watch(parsed, sessions, runs, lambda: show([_status(each, preparation.step) for each in sessions]))
    except KeyboardInterrupt:
        if not any(session.history for session in sessions):
            raise
        interrupted = True
    finally:
        finished = [run.done() and not run.exception() for run in runs]
        preparation.is_stopped = True
        _stop(sessions, crews)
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
                kept = session.lab.exam.result().kept
                report_wrong_answer(parsed, session.task, session.settings.seed, kept, *session.wrong_answers.get())
        for run in done:
            run.result()
        show()
        if not running:
            break
    for session in sessions:
        for worker, failure in () if session.stopped_by else dict(session.lab.crew.dropouts).items():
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


def _stop(sessions: Sequence[Session], crews: Sequence[Crew[Any]]) -> None:
    for session in sessions:
        session.is_stopped = True
        session.lab.exam.cancel()
    for crew in crews:
        crew.stop()
    until = time.monotonic() + _STOPPING_S
    with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C must not lose the result
        for crew in crews:
            crew.join(until)


def _outcome(session: Session, interrupted: bool) -> Outcome:
    task, history, has_reference = session.task, list(session.history), True
    session.compilers.keep(history[-1].jobs, task.devices[0])
    with contextlib.suppress(CancelledError):  # a program with no kernels is done before its exam is set
        has_reference = session.lab.exam.result().has_reference
    records = list(session.records)
    return Outcome(
        task, history, records, session.resumed, has_reference, interrupted, session.elapsed_s, session.stopped_by
    )
