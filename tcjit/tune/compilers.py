"""The workers that compile, which every device model shares. They always run on this machine."""

import time
from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial

from tcjit.codegen.device import DeviceModel
from tcjit.runtime import compiler
from tcjit.runtime.launch_cpu import usable_cores
from tcjit.runtime.toolchain import Binary, Job
from tcjit.tune.local import connect_compiler
from tcjit.tune.site import Device
from tcjit.tune.workers import STARTUP_TIMEOUT_S, Crew, Failure, Worker

_MOST_BY_DEFAULT = 64
_LEAST_PATIENCE_S, _PATIENCE = 20, 4  # times the slowest of the jobs that had to be done


def compiler_count(threads: int | None, benches: int) -> int:
    cores = usable_cores()
    return max(min(threads or min(cores - benches * (cores > 4), _MOST_BY_DEFAULT), cores), 1)


class _CompilingWorker(Worker):
    def greet(self) -> None:
        """Waits for the imports, so that they do not count against the first job."""
        self.ask("describe", "cpu", timeout_s=STARTUP_TIMEOUT_S)


class Compilers:
    def __init__(self, model: DeviceModel, count: int) -> None:
        self.count = count
        self.crew = Crew([_CompilingWorker(partial(connect_compiler, model)) for _ in range(count)])
        self._binaries: dict[Job, Future[Binary]] = {}
        self._patience_s: float = _LEAST_PATIENCE_S

    def binary(self, job: Job, device: Device, is_required: bool) -> Future[Binary]:
        """Each job is compiled at most once. One that is required goes first, and may take as long as it needs."""
        if job not in self._binaries:
            if _has_cache(device) and (found := compiler.cached_binary(job, device.gpu)):
                future: Future[Binary] = Future()
                future.set_result(found)
            else:
                future = self.crew.submit(partial(self._build, job, is_required), is_urgent=is_required)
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
                compiler.store_binary(job, device.gpu, self._binaries[job].result(0))


def _has_cache(device: Device) -> bool:
    """GPU code is stored under the driver's version, which is known only for this machine."""
    return bool(device.gpu) or not device.model.is_gpu
