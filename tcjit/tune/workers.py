"""The parent's side of worker processes: starting them, asking them, and replacing the ones that fail."""

import contextlib
import os
import queue
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

_STARTUP_TIMEOUT_S = 300


class Failure(Exception):
    """`kind` is the name of the worker's exception, or "timeout", "crash" or "closed"."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind, self.detail = kind, detail


class Worker:
    """A subprocess, since `fork` breaks CUDA and `spawn` needs the user's script to have a `__main__` guard.

    It is sent `greeting` before anything else, and again after every restart.
    """

    def __init__(self, greeting: tuple[str, Any], descriptors: Sequence[int] = ()) -> None:
        self._greeting, self._descriptors = greeting, descriptors
        self._lock = threading.Lock()
        self._is_closed = False
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tcjit.tune.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=(theirs.fileno(), *self._descriptors),
                env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        self._connection = Connection(ours.detach())
        self._connection.send((self._greeting[0], self._greeting[1:]))
        self._is_ready = False

    def ask(self, request: str, *arguments: Any, timeout_s: float) -> Any:
        with self._lock:
            if self._is_closed:
                raise Failure("closed", "the tuner is stopping")
            if self._process.poll() is not None:
                self._release()
                self._start()
        if not self._is_ready:
            try:
                self._receive(_STARTUP_TIMEOUT_S)
            except Failure:
                self.kill()
                raise
            self._is_ready = True
        with contextlib.suppress(OSError):  # if it has died, receiving says how
            self._connection.send((request, arguments))
        return self._receive(timeout_s)

    def _receive(self, timeout_s: float) -> Any:
        try:
            if not self._connection.poll(timeout_s):
                self.kill()
                raise Failure("timeout", f"no answer in {timeout_s:.0f} s")
            kind, answer = self._connection.recv()
        except (EOFError, OSError):
            self.kill()
            self._log.seek(0)
            last_words = self._log.read()[-400:].decode(errors="replace")
            detail = f"the worker ended with status {self._process.returncode} {last_words}"
            raise Failure("closed" if self._is_closed else "crash", detail.strip()) from None
        if kind:
            raise Failure(kind, answer)
        return answer

    def kill(self) -> None:
        """The next request starts a new process."""
        self._process.kill()
        self._process.wait()

    def stop(self) -> None:
        """For good. A request in progress fails as "closed"."""
        with self._lock:
            self._is_closed = True
            self._process.kill()

    def _release(self) -> None:
        for resource in (self._connection, self._log, self._process.stdin):
            if resource:
                resource.close()

    def close(self) -> None:
        self.stop()
        self._process.wait()
        self._release()


class Pool:
    """Workers that are handed out as they become free, so that a slow one holds nobody up."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._turn = threading.Lock()
        for worker in workers:
            self._idle.put(worker)

    @contextlib.contextmanager
    def take(self, count: int = 1) -> Iterator[list[Worker]]:
        with self._turn:
            taken = [self._idle.get() for _ in range(count)]
        try:
            yield taken
        finally:
            for worker in taken:
                self._idle.put(worker)
