"""Turning candidates into measured, checked times, with a pool of compilers and a worker on each device."""

import contextlib
import math
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from tcjit.codegen.loops import Kernel
from tcjit.codegen.plan import Choice, Plan
from tcjit.codegen.schedule import Schedule
from tcjit.errors import IndexOutOfRange
from tcjit.lang import reference
from tcjit.lang.dtypes import Array
from tcjit.lang.rounding import Estimate
from tcjit.runtime import compiler
from tcjit.runtime.gpu import Gpu
from tcjit.runtime.launch_cpu import usable_cores
from tcjit.runtime.toolchain import Binary, Job
from tcjit.tune.bench import Expected, Setup, Stored, Trial
from tcjit.tune.data import LaidOut, lay_out, random_inputs
from tcjit.tune.workers import Failure, Pool, Worker

_COMPILE_TIMEOUT_S, _MEASURE_TIMEOUT_S, _FIRST_MEASURE_TIMEOUT_S = 120, 10, 3600
_MOST_COMPILERS = 32
_USUAL_TERMS, _MOST_TERMS = 4_000_000, 200_000_000  # for the reference to evaluate


@dataclass(frozen=True)
class Task:
    plan: Plan
    pins: Schedule
    earlier: Choice  # a winner to start from, if there is one
    fast_math: bool
    gpus: Sequence[Gpu]  # none for the CPU
    users_inputs: Callable[[Container[str]], dict[str, Array]]  # those of the named ones that have values
    text: str


@dataclass(frozen=True)
class Candidate:
    """A whole program, of which only the launches in `timed` are on trial."""

    choice: Choice
    kernels: Sequence[Kernel]
    jobs: Sequence[Job]
    timed: slice


class Lab:
    """`measure` may be called from many threads at once."""

    def __init__(self, task: Task, threads: int | None, stack: contextlib.ExitStack) -> None:
        self.task, self._stack = task, stack
        self._gpu = task.gpus[0] if task.gpus else None
        spare = usable_cores() - len(task.gpus) if usable_cores() > 4 else usable_cores()
        count = max(min(threads or min(spare, _MOST_COMPILERS), usable_cores()), 1)
        capability = self._gpu.model.compute_capability if self._gpu else None
        self.compilers = Pool([self._worker(("warm_up", capability)) for _ in range(count)])
        self.benches = Pool([])
        self.measured: Counter[str] = Counter()
        self.expected: Expected = {}
        self.has_reference = True
        self._wanted: Mapping[str, reference.Selection] = {}
        self._binaries: dict[Job, Future[Binary]] = {}
        self._cards: dict[Worker, tuple[str, threading.Lock]] = {}

    def _worker(self, greeting: tuple[str, Any], descriptors: Sequence[int] = ()) -> Worker:
        worker = Worker(greeting, descriptors)
        self._stack.callback(worker.close)
        return worker

    def prepare(self, seed: int) -> None:
        """People tune on all ones, which hides indexing bugs, so only the caller's index data is kept."""
        plan, rng = self.task.plan, np.random.default_rng(seed)
        bound, program = plan.bound, plan.bound.program
        self._wanted, terms = reference.affordable_sample(bound, _USUAL_TERMS, rng)
        self.has_reference = terms <= _MOST_TERMS
        laid_out = self._inputs(program.index_tensors | plan.variant.scalars, rng)
        try:
            found = self._estimate(laid_out)
        except IndexOutOfRange:  # other data decides which reads happen
            found = self._estimate(laid_out := self._inputs(program.inputs, rng))
        self.expected = {name: (self._wanted[name], each) for name, each in found.items()}

        # An unlinked file rather than shared memory, of which containers have little.
        file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        file.write(b"\0")
        stored = [self._store(file, name, each) for name, each in laid_out.items()]
        file.flush()
        results = {name: (bound.shape(name), bound.dtype(name)) for name in program.results}
        ordinals: Sequence[int | None] = [gpu.ordinal for gpu in self.task.gpus] if self._gpu else [None]
        locks = {ordinal: threading.Lock() for ordinal in ordinals}
        for ordinal in ordinals:
            worker = self._worker(("setup", Setup(ordinal, file.fileno(), stored, results)), [file.fileno()])
            self._cards[worker] = "CPU" if ordinal is None else f"GPU {ordinal}", locks[ordinal]
        self.benches = Pool(list(self._cards))

    def _inputs(self, kept: Container[str], rng: np.random.Generator) -> dict[str, LaidOut]:
        plan = self.task.plan
        inputs = random_inputs(plan.bound, self.task.users_inputs(kept), rng)
        return {name: lay_out(values, plan.variant.layouts.get(name)) for name, values in inputs.items()}

    def _estimate(self, inputs: Mapping[str, LaidOut]) -> dict[str, Estimate]:
        values = {name: each.values for name, each in inputs.items()}
        return reference.estimate(self.task.plan.bound, values, self._wanted) if self.has_reference else {}

    def _store(self, file: IO[bytes], name: str, laid_out: LaidOut) -> Stored | int | float:
        if name in self.task.plan.variant.scalars:
            return float(laid_out.values) if self.task.plan.bound.dtype(name).is_float else int(laid_out.values)
        start = file.tell()
        file.write(laid_out.memory.data)
        return Stored(start, laid_out.memory.size, laid_out.first)

    def _binary(self, job: Job) -> Binary:
        mine: Future[Binary] = Future()
        if self._binaries.setdefault(job, mine) is mine:
            try:
                mine.set_result(compiler.cached_binary(job, self._gpu) or self._compile(job))
            except Exception as failure:
                mine.set_exception(failure)
        return self._binaries[job].result()

    def _compile(self, job: Job) -> Binary:
        with self.compilers.take() as [worker]:
            try:
                binary: Binary = worker.ask("build", job, timeout_s=_COMPILE_TIMEOUT_S)
            except Failure as failure:
                raise Failure(failure.kind if failure.kind == "closed" else "compile", str(failure)) from None
        return binary

    def _trial(self, candidate: Candidate) -> Trial:
        binaries = list(map(self._binary, candidate.jobs))
        return Trial(compiler.make_recipe(self.task.plan, candidate.kernels, binaries), candidate.timed)

    @contextlib.contextmanager
    def _bench(self) -> Iterator[Worker]:
        """Timings take turns on one card. On the CPU, compiling stops for them too."""
        paused = 0 if self._gpu else len(self.compilers.workers)
        with self.benches.take() as [worker], self._cards[worker][1], self.compilers.take(paused):
            try:
                yield worker
            except Failure as failure:
                if failure.kind == "DeviceError":
                    worker.kill()  # a fault leaves its context unusable
                raise

    def measure(self, candidate: Candidate, best_us: Callable[[], float]) -> float:
        """Raises a Failure. `best_us` is asked only when the device is free, so that it is up to date."""
        trial = self._trial(candidate)
        with self._bench() as worker:
            best = best_us()
            timeout_s = _FIRST_MEASURE_TIMEOUT_S if math.isinf(best) else _MEASURE_TIMEOUT_S + 100 * best / 1e6
            time_us: float = worker.ask("measure", trial, self.expected, best, timeout_s=timeout_s)
            self.measured[self._cards[worker][0]] += 1
        return time_us

    def expect_results_of(self, candidate: Candidate) -> None:
        """For a program of which even one element is too much for the reference."""
        recipe = self._trial(candidate).recipe
        with self._bench() as worker:
            found = worker.ask("sample", recipe, self._wanted, timeout_s=_FIRST_MEASURE_TIMEOUT_S)
        self.expected = {name: (self._wanted[name], _loosely(values)) for name, values in found.items()}

    def compare(self, candidates: Sequence[Candidate], rounds: int) -> list[float]:
        trials = list(map(self._trial, candidates))
        with self._bench() as worker:
            return list(worker.ask("compare", trials, rounds, timeout_s=_FIRST_MEASURE_TIMEOUT_S))

    def check(self, candidate: Candidate) -> None:
        recipe = self._trial(candidate).recipe
        with self._bench() as worker:
            worker.ask("check", recipe, self.expected, timeout_s=_FIRST_MEASURE_TIMEOUT_S)

    def keep(self, candidate: Candidate) -> None:
        """Puts its kernels in the disk cache, so that the first call need not compile them again."""
        for job in candidate.jobs:
            done = self._binaries.get(job)
            if done and done.done() and not done.exception():
                compiler.store_binary(job, self._gpu, done.result())


def _loosely(values: Array) -> Estimate:
    if values.dtype.kind in "biu":
        return Estimate(values)
    sizes = np.nan_to_num(np.abs(values.astype(np.float64)), posinf=0)
    return Estimate(values, (sizes + sizes.max(initial=0)) * (1e-3 if values.itemsize > 2 else 2e-2))
