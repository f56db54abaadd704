"""The process that workers are forked from: `python -m tcjit.tune.workers.forkserver DESCRIPTOR ROLE`.

It imports what they need once, so that a worker starts, or is replaced, in milliseconds. It never starts CUDA, which
would not survive the fork. Each worker has a lifeline, a socket to the tuner, and is killed when that closes.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import select
import signal
import socket
import sys
import time
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from tcjit.runtime.binaries import toolchain
from tcjit.tune.workers import shared_file
from tcjit.tune.workers.service import Service

MEASURING = "measuring"  # the other roles compile, and are "cpu" or a compute capability such as "9.0"

_IDLE_S = 60
_SET_PARENT_DEATH_SIGNAL = 1
_UNUSED_BY_KERNELS = ("ml_dtypes", "scipy.linalg")  # Numba imports them if it can, which doubles its start-up
_EMPTY_KERNEL = "from tcjit.codegen.primitives.common import int64\ndef KERNEL(x: int64): pass\nLAUNCH_BOUNDS = 1"


def main() -> None:
    control, role, tuner = socket.socket(fileno=int(sys.argv[1])), sys.argv[2], os.getppid()
    gc.disable()
    if role != MEASURING:
        os.nice(5)  # compiling must not starve the measurements
        with contextlib.suppress(Exception):  # the first real job fails in the same way, and is reported
            _warm_up(role)
    gc.freeze()  # or each worker's collector would walk, and so copy, every page
    gc.enable()
    workers: dict[socket.socket, int] = {}
    try:
        _supervise(control, workers, tuner)
    finally:
        for pid in workers.values():
            os.kill(pid, signal.SIGKILL)
    os._exit(0)


def _warm_up(role: str) -> None:
    """Numba loads most of itself during its first compilation. Nothing is linked, since nvJitLink may start CUDA."""
    capability = None if role == "cpu" else (int(role.partition(".")[0]), int(role.partition(".")[2]))
    hidden = [name for name in _UNUSED_BY_KERNELS if sys.modules.setdefault(name, None) is None]  # type: ignore[arg-type]
    try:
        (toolchain.to_ptx if capability else toolchain.build)(toolchain.Job(_EMPTY_KERNEL, capability))
    finally:
        for name in hidden:
            del sys.modules[name]


def _supervise(control: socket.socket, workers: dict[socket.socket, int], tuner: int) -> None:
    listening, busy_at = [control], time.monotonic()
    # A process that the tuner forked can hold its sockets open after it has gone.
    while (listening or workers) and os.getppid() == tuner:
        ready = select.select([*listening, *workers], [], [], 0.25)[0]
        _bury({lifeline: workers.pop(lifeline) for lifeline in ready if lifeline is not control})
        if control in ready:
            if descriptors := socket.recv_fds(control, 1, 2)[1]:
                lifeline = socket.socket(fileno=descriptors[0])
                workers[lifeline] = _fork(descriptors[1], [control, lifeline, *workers])
            else:
                listening = []
        if workers:
            busy_at = time.monotonic()
        elif time.monotonic() - busy_at > _IDLE_S:
            control.shutdown(socket.SHUT_RD)  # a request that is already on its way is still served


def _bury(workers: dict[socket.socket, int]) -> None:
    """Tells the tuner each one's exit status, by which time its GPU memory is free."""
    for pid in workers.values():
        os.kill(pid, signal.SIGKILL)
    for lifeline, pid in workers.items():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with lifeline, contextlib.suppress(OSError):
            lifeline.send(str(status).encode())


def _fork(descriptor: int, others: list[socket.socket]) -> int:
    if pid := os.fork():
        os.close(descriptor)
        return pid
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        for other in others:
            other.close()
        faulthandler.enable()
        with contextlib.suppress(EOFError, OSError):
            _serve(Connection(descriptor))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve(connection: Connection) -> None:
    environment, service = connection.recv(), Service()
    os.environ.clear()
    os.environ.update(environment)
    while True:
        request, arguments, shared = connection.recv()
        if shared:
            arguments = [shared_file.load(recv_handle(connection), shared)]
        connection.send(service.answer(request, *arguments))


if __name__ == "__main__":
    main()
