"""The tuner's side of its workers: asking them, replacing the ones that fail, and letting them pull work."""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any, Generic, TypeVar

from tcjit.tune.workers.site import Link, SiteLost

T = TypeVar("T")
W = TypeVar("W", bound="Worker")

STARTUP_TIMEOUT_S = 300

_START_ATTEMPTS = 2
_CAUSES = {
    "compile": "did not compile",
    "WrongAnswer": "wrong answer",
    "IndexOutOfRange": "bad index",
    "OutOfMemory": "out of memory",
    "DeviceError": "device fault",
    "timeout": "hung",
    "lost": "no workers",
}


class Failure(Exception):
    """A request that failed. `kind` names the worker's exception, or is "compile", "timeout", "crash" or "lost"."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind, self.detail, self.cause = kind, detail, _CAUSES.get(kind, "crashed")


class Worker:
    """A worker process. Any failure ends it, since a bad kernel may have spoilt the context or the inputs."""

    def __init__(self, connect: Callable[[], Link]) -> None:
        self._connect = connect
        self._link: Link | None = None
        self._lock = threading.Lock()
        self._is_stopped = False

    def greet(self) -> None:
        """Makes a new process ready for work."""

    def start(self) -> None:
        """Does nothing if it is running."""
        with self._lock:
            if self._is_stopped:
                raise CancelledError
            if self._link:
                return
            self._link = self._connect()
        self.greet()

    def ask(self, request: str, *arguments: Any, timeout_s: float) -> Any:
        assert self._link
        try:
            kind, answer = self._link.ask(request, arguments, timeout_s)
        except TimeoutError:
            kind, answer = "timeout", f"there was no answer in {timeout_s:.0f} s"
        except ConnectionError as death:
            kind, answer = "crash", str(death)
        except SiteLost as loss:
            kind, answer = "lost", str(loss)
        if kind is None:
            return answer
        self.release()
        raise CancelledError if self._is_stopped else Failure(kind, answer)

    def stop(self) -> None:
        """Ends it for good, from any thread. A request in progress is cancelled."""
        with self._lock:
            self._is_stopped = True
            if self._link:
                self._link.kill()

    def release(self) -> None:
        with self._lock:
            link, self._link = self._link, None
        if link:
            link.close()


class WorkerPool(Generic[W]):
    """Each worker takes the next job when it is free, so one that is slow, or is being replaced, holds nobody up.

    One that cannot start drops out. When none is left, every job fails for that reason.
    """

    def __init__(self, workers: Sequence[W]) -> None:
        self.workers = workers
        self.dropouts: dict[W, Exception] = {}
        self._jobs: queue.PriorityQueue[tuple[int, int, Any, Any]] = queue.PriorityQueue()
        self._order = itertools.count()
        self._futures: set[Future[Any]] = set()
        self._is_stopped = False
        self._threads = [threading.Thread(target=self._work, args=[each], daemon=True) for each in workers]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Callable[[W], T], is_urgent: bool = False) -> Future[T]:
        future: Future[T] = Future()
        self._futures.add(future)
        self._jobs.put((1 if is_urgent else 2, next(self._order), job, future))
        if self._is_stopped:
            future.cancel()
        future.add_done_callback(self._futures.discard)
        return future

    def _work(self, worker: W) -> None:
        try:
            while self._is_ready(worker) or len(self.dropouts) == len(self.workers):
                _, _, job, future = self._jobs.get()
                if job is None:
                    return
                if future.set_running_or_notify_cancel():
                    try:
                        if worker in self.dropouts:
                            raise self.dropouts[worker]
                        future.set_result(job(worker))
                    except Exception as failure:
                        future.set_exception(failure)
        finally:
            worker.release()

    def _is_ready(self, worker: W) -> bool:
        for attempts_left in reversed(range(0 if worker in self.dropouts else _START_ATTEMPTS)):
            try:
                worker.start()
                return True
            except Exception as failure:
                worker.release()
                if not attempts_left:
                    self.dropouts[worker] = failure
        return False

    @property
    def unfinished(self) -> int:
        return len(self._futures)

    def stop(self) -> None:
        """Cancels every job."""
        self._is_stopped = True
        for future in list(self._futures):
            future.cancel()
        for worker in self.workers:
            worker.stop()
            self._jobs.put((0, next(self._order), None, None))

    def join(self, until: float) -> None:
        for thread in self._threads:
            thread.join(max(until - time.monotonic(), 0))


def in_background(work: Callable[[], T]) -> Future[T]:
    """Nothing waits for the thread, so Ctrl-C is prompt, and the future can be cancelled at any time."""
    future: Future[T] = Future()

    def run() -> None:
        with contextlib.suppress(InvalidStateError):
            try:
                future.set_result(work())
            except BaseException as failure:
                future.set_exception(failure)

    threading.Thread(target=run, daemon=True).start()
    return future
