"""The workers that compile, which every device model shares. They always run on this machine."""

import time
from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial

from tcjit.codegen.device import DeviceModel
from tcjit.runtime.binaries import build
from tcjit.runtime.binaries.toolchain import Job
from tcjit.runtime.recipe import Binary
from tcjit.support.cgroups import usable_cores
from tcjit.tune.workers.local import connect_compiler
from tcjit.tune.workers.pool import STARTUP_TIMEOUT_S, Failure, Worker, WorkerPool
from tcjit.tune.workers.site import Device

_MAX_BY_DEFAULT = 64
_MIN_PATIENCE_S, _PATIENCE = 20, 4  # times the slowest of the jobs that had to be done


def compiler_count(threads: int | None, measurers: int) -> int:
    cores = usable_cores()
    return max(min(threads or min(cores - measurers * (cores > 4), _MAX_BY_DEFAULT), cores), 1)


class _CompileWorker(Worker):
    def greet(self) -> None:
        """Waits for the imports, so that they do not count against the first job."""
        self.ask("describe", "cpu", timeout_s=STARTUP_TIMEOUT_S)


class CompilePool:
    def __init__(self, model: DeviceModel, count: int) -> None:
        self.count = count
        self.workers = WorkerPool([_CompileWorker(partial(connect_compiler, model)) for _ in range(count)])
        self._binaries: dict[Job, Future[Binary]] = {}
        self._patience_s: float = _MIN_PATIENCE_S

    def binary(self, job: Job, device: Device, is_required: bool) -> Future[Binary]:
        """Each job is compiled at most once. One that is required goes first, and may take as long as it needs."""
        if job not in self._binaries:
            if _has_cache(device) and (found := build.cached_binary(job, device.gpu)):
                future: Future[Binary] = Future()
                future.set_result(found)
            else:
                future = self.workers.submit(partial(self._build, job, is_required), is_urgent=is_required)
            self._binaries[job] = future
        return self._binaries[job]

    def _build(self, job: Job, is_required: bool, worker: Worker) -> Binary:
        started = time.monotonic()
        try:
            binary: Binary = worker.ask("build", job, timeout_s=STARTUP_TIMEOUT_S if is_required else self._patience_s)
        except Failure as failure:
            raise Failure("compile", f"{failure.kind}: {failure.detail}") from None
        if is_required:
            self._patience_s = max(self._patience_s, _PATIENCE * (time.monotonic() - started))
        return binary

    def keep(self, jobs: Iterable[Job], device: Device) -> None:
        """Puts finished jobs in the disk cache, so that the first call need not compile them again."""
        for job in jobs if _has_cache(device) else ():
            if job in self._binaries:  # a program with nothing to measure compiles nothing
                build.store_binary(job, device.gpu, self._binaries[job].result(0))


def _has_cache(device: Device) -> bool:
    """GPU code is stored under the driver's version, which is known only for this machine."""
    return bool(device.gpu) or not device.model.is_gpu
