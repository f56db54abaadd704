"""Workers on this machine.

They descend from a fresh interpreter, since forking the caller breaks CUDA, and `multiprocessing` would need the
caller's script to have a `__main__` guard.
"""

import atexit
import contextlib
import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import sendfds
from typing import Any

from tcjit.codegen.device import DeviceModel
from tcjit.options.values import Gpus
from tcjit.runtime.cpu.launch import cpu_model
from tcjit.runtime.cuda.device import Gpu, gpu
from tcjit.runtime.cuda.driver import driver
from tcjit.tune.workers import forkserver
from tcjit.tune.workers.service import Reply
from tcjit.tune.workers.shared_file import SharedFile
from tcjit.tune.workers.site import Device, Link

_SERVER_MODULE = forkserver.__name__
_EXIT_WAIT_S = 30
_LAST_WORDS = 800  # characters


class LocalSite:
    def __init__(self) -> None:
        self._shared: list[SharedFile] = []

    def usual_gpus(self, of_inputs: int | None) -> Gpus | None:
        return None if of_inputs is None else (of_inputs,)

    def devices(self, gpus: Gpus | None) -> list[Device]:
        if gpus is None:
            return [Device("CPU", cpu_model(), "")]
        chosen = [gpu(ordinal) for ordinal in (range(driver().count) if isinstance(gpus, str) else gpus)]
        return [Device(f"GPU {each.ordinal}", each.model, _unique_name(each), each) for each in chosen]

    def connect(self, device: Device) -> Link:
        threads = {} if device.model.is_gpu else {"TCJIT_THREADS": str(device.model.processors)}
        return _Process(forkserver.MEASURING, {"CUDA_VISIBLE_DEVICES": device.address, **threads})

    def share(self, value: Any) -> SharedFile:
        self._shared.append(shared := SharedFile(value))
        return shared

    def close(self) -> None:
        for shared in self._shared:
            shared.file.close()


def connect_compiler(model: DeviceModel) -> Link:
    role = "{}.{}".format(*model.compute_capability) if model.is_gpu else "cpu"
    return _Process(role, {"CUDA_VISIBLE_DEVICES": ""})


def _unique_name(device: Gpu) -> str:
    """The UUID, for CUDA_VISIBLE_DEVICES. A number could mean another GPU by now, if that variable has changed."""
    card, instance = ctypes.create_string_buffer(16), ctypes.create_string_buffer(16)
    device.driver.call("cuDeviceGetUuid", card, device.handle)
    device.driver.call("cuDeviceGetUuid_v2", instance, device.handle)
    return f"{'GPU' if card.raw == instance.raw else 'MIG'}-{uuid.UUID(bytes=instance.raw)}"


class _Server:
    """A fork server. It stays for a while after its last worker, so that the next tuning run starts at once."""

    def __init__(self, module: str, role: str, paths: str) -> None:
        self.control, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), role],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
                start_new_session=True,  # Ctrl-C is the tuner's to handle
            )

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.control.close()
        self.log.close()


class _Servers:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._running: dict[tuple[str, str, str], _Server] = {}
        self._lock = threading.Lock()

    def fork(self, role: str, sockets: Sequence[socket.socket]) -> int:
        """Asks for a worker on the other ends of these sockets. Gives a new descriptor of its log."""
        key = _SERVER_MODULE, role, os.pathsep.join(map(os.path.abspath, sys.path))
        request = [b"+"], [each.fileno() for each in sockets]
        with self._lock:
            try:
                socket.send_fds(self._running[key].control, *request)
            except (KeyError, OSError):
                if key in self._running:
                    self._running.pop(key).close()
                self._running[key] = _Server(*key)
                socket.send_fds(self._running[key].control, *request)
            return os.dup(self._running[key].log.fileno())

    def close(self) -> None:
        with self._lock:
            while self._running:
                self._running.popitem()[1].close()


_servers = _Servers()
atexit.register(_servers.close)
os.register_at_fork(after_in_child=_servers.forget)


class _Process:
    def __init__(self, role: str, variables: Mapping[str, str]) -> None:
        (self._lifeline, their_lifeline), (self._socket, their_socket) = socket.socketpair(), socket.socketpair()
        for each in (self._lifeline, self._socket, their_lifeline, their_socket):
            each.setblocking(True)  # whatever default timeout the caller has set
        with their_lifeline, their_socket:
            self._log = _servers.fork(role, [their_lifeline, their_socket])
        self._log_start = os.fstat(self._log).st_size
        self._connection = Connection(os.dup(self._socket.fileno()))
        self._environment: dict[str, str] | None = {**os.environ, **variables}
        self._has_answered = self._is_killed = False

    def ask(self, request: str, arguments: Sequence[Any], timeout_s: float) -> Reply:
        try:
            self._send(request, arguments)
            reply: Reply | None = self._connection.recv() if self._connection.poll(timeout_s) else None
        except (EOFError, OSError):
            raise ConnectionError("it was stopped" if self._is_killed else self._last_words()) from None
        if reply is None:
            raise TimeoutError
        self._has_answered = True
        return reply

    def _send(self, request: str, arguments: Sequence[Any]) -> None:
        if self._environment:
            self._connection.send(self._environment)
            self._environment = None
        if arguments and isinstance(shared := arguments[0], SharedFile):
            self._connection.send((request, (), shared.pieces))
            sendfds(self._socket, [shared.file.fileno()])
        else:
            self._connection.send((request, arguments, None))

    def _last_words(self) -> str:
        self.kill()
        status = self._exit_status()
        how = "" if status is None else f" with status {status}" if status >= 0 else f": {signal.strsignal(-status)}"
        # The log is its siblings' too. After a fault's traceback, Python lists every extension module.
        written = os.pread(self._log, 1 << 20, self._log_start).decode(errors="replace")
        words = re.sub(r"\nExtension modules:.*", "", written).rpartition("Fatal Python error: ")[2]
        return f"the worker ended{how}\n{words[:_LAST_WORDS]}".strip()

    def _exit_status(self) -> int | None:
        self._lifeline.settimeout(_EXIT_WAIT_S)
        try:
            return int(self._lifeline.recv(16))
        except (OSError, ValueError):
            return None

    def kill(self) -> None:
        self._is_killed = True
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.kill()
        if self._has_answered:  # otherwise its server may still be importing
            self._exit_status()
        for resource in (self._connection, self._socket, self._lifeline):
            resource.close()
        os.close(self._log)
