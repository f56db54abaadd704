"""Measuring and checking on devices of one model, with a worker on each."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from tcjit.lang.dtypes import Array
from tcjit.runtime.recipe import Recipe
from tcjit.tune.measure.runner import StandIn, Trial
from tcjit.tune.workers.pool import STARTUP_TIMEOUT_S, Worker, WorkerPool
from tcjit.tune.workers.site import Device, Site

_MIN_PATIENCE_S, _PATIENCE = 3, 20  # times the longest of the default schedule's measurements
_ENDLESS_S = 3600


@dataclass(frozen=True)
class SharedFixture:
    handle: Any  # from the site
    has_reference: bool
    kept: Mapping[str, Array]  # the caller's inputs among its own
    needs_stand_in: bool = False


@dataclass(frozen=True)
class Measurement:
    time_us: float
    is_checked: bool
    device: str


class _MeasureWorker(Worker):
    def __init__(self, site: Site, device: Device, turn: threading.Lock, fixture: Future[SharedFixture]) -> None:
        super().__init__(partial(site.connect, device))
        self.device, self.turn, self._fixture = device, turn, fixture

    def greet(self) -> None:
        self.ask("open", self.device.model, timeout_s=STARTUP_TIMEOUT_S)
        handle = self._fixture.result().handle
        with self.turn:
            self.ask("load", handle, timeout_s=_ENDLESS_S)


class MeasurePool:
    """The measuring workers. Its futures fail with a Failure, and workers on one card take turns."""

    def __init__(self, site: Site, devices: Sequence[Device], fixture: Future[SharedFixture]) -> None:
        turns = {device.label: threading.Lock() for device in devices}
        self.workers = WorkerPool([_MeasureWorker(site, device, turns[device.label], fixture) for device in devices])
        self.fixture = fixture
        self.usual_s = 0.0  # to measure and check the default schedule
        self._stand_in: StandIn = None

    def measure(self, trial: Trial, best_us: Callable[[], float], is_default: bool) -> Future[Measurement]:
        """`best_us` is asked only when the device is free, so that it is up to date."""

        def job(worker: _MeasureWorker) -> Measurement:
            with worker.turn:
                started, patience_s = time.monotonic(), max(_MIN_PATIENCE_S, _PATIENCE * self.usual_s)
                to_beat_us, timeout_s = (math.inf, _ENDLESS_S) if is_default else (best_us(), patience_s)
                time_us, is_checked = worker.ask("measure", trial, to_beat_us, self._stand_in, timeout_s=timeout_s)
                if is_default:
                    self.usual_s = max(self.usual_s, time.monotonic() - started)
            return Measurement(time_us, is_checked, worker.device.label)

        return self.workers.submit(job, is_urgent=is_default)

    def expect_results_of(self, default: Recipe) -> None:
        """Lets the default schedule's results stand in wherever the reference has none."""
        self._stand_in = self._ask("stand_in", default, timeout_s=_ENDLESS_S).result()

    def compare(self, trials: Sequence[Trial]) -> Future[list[float]]:
        """Times the trials side by side, on one device."""
        return self._ask("compare", trials, timeout_s=STARTUP_TIMEOUT_S + _PATIENCE * self.usual_s)

    def check(self, recipe: Recipe) -> Future[None]:
        return self._ask("check", recipe, self._stand_in, timeout_s=STARTUP_TIMEOUT_S + _PATIENCE * self.usual_s)

    def _ask(self, request: str, *arguments: Any, timeout_s: float) -> Future[Any]:
        def job(worker: _MeasureWorker) -> Any:
            with worker.turn:
                return worker.ask(request, *arguments, timeout_s=timeout_s)

        return self.workers.submit(job, is_urgent=True)
