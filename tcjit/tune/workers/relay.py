"""A Ray cluster, reached through a process of its own: `python -m tcjit.tune.workers.relay DESCRIPTOR`.

When a cluster stops, Ray ends every process that is connected to it, with no exception to catch. So the tuner is not
one of them. It has one channel to the relay for the site, and one for each actor, which lives while that is open.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, sendfds
from typing import Any

from tcjit.errors import DeviceError, Error
from tcjit.options.values import Gpus
from tcjit.tune.workers import shared_file
from tcjit.tune.workers.pool import in_background
from tcjit.tune.workers.service import Reply
from tcjit.tune.workers.site import Device, Link, SiteLost

_LEAVING_S, _POLL_S = 1, 0.5
_SILENCE_S = 20  # after which the cluster counts as stopped; Ray itself would wait for minutes


class RelayedSite:
    def __init__(self, address: str) -> None:
        self._lost = f"the Ray cluster at {address!r} stopped"
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is the tuner's to handle
            )
        self._channel = _Channel(self._control, None, self._lost)
        try:
            self._channel.call("open", address)
        except BaseException as failure:
            self.close()
            if isinstance(failure, SiteLost):
                raise DeviceError(f"cannot reach a Ray cluster at {address!r}") from None
            raise

    def usual_gpus(self, of_inputs: int | None) -> Gpus | None:
        gpus: Gpus | None = self._channel.call("usual_gpus", of_inputs)
        return gpus

    def devices(self, gpus: Gpus | None) -> list[Device]:
        return list(self._channel.call("devices", gpus))

    def connect(self, device: Device) -> Link:
        return _Channel(self._control, device, self._lost)

    def share(self, value: Any) -> Any:
        shared = shared_file.SharedFile(value)
        with shared.file:
            return self._channel.call("share", shared.pieces, descriptor=shared.file.fileno())

    def close(self) -> None:
        self._channel.close()
        self._control.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_LEAVING_S)
        self._process.kill()
        self._process.wait()


class _Channel:
    """A link through the relay to an actor on the device, or with None, to the site."""

    def __init__(self, control: socket.socket, device: Device | None, lost: str) -> None:
        self._socket, theirs = socket.socketpair()
        for each in (self._socket, theirs):
            each.setblocking(True)  # whatever default timeout the caller has set
        self._connection, self._lost = Connection(os.dup(self._socket.fileno())), lost
        with theirs, contextlib.suppress(OSError):  # the first call reports it
            socket.send_fds(control, [b"+"], [theirs.fileno()])
            self._connection.send(device)

    def call(self, method: str, *arguments: Any, descriptor: int | None = None) -> Any:
        try:
            self._connection.send((method, arguments))
            if descriptor is not None:
                sendfds(self._socket, [descriptor])
            failure, answer = self._connection.recv()
        except (EOFError, OSError):
            raise SiteLost(self._lost) from None
        if failure:
            raise failure
        return answer

    def ask(self, request: str, arguments: Sequence[Any], timeout_s: float) -> Reply:
        reply: Reply = self.call("ask", request, arguments, timeout_s)
        return reply

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._socket.close()


class _Relay:
    """Serves the tuner's channels, inside the process that is connected to Ray."""

    def __init__(self) -> None:
        self._site: Any = None
        self._shared: dict[uuid.UUID, Any] = {}
        self.asked_at: float | None = None  # when the cluster was last asked for a sign of life

    def serve(self, connection: Connection) -> None:
        """Answers come from other threads, so that this one sees at once when the tuner hangs up."""
        with connection, contextlib.suppress(EOFError, OSError):
            device = connection.recv()
            link = device and self._site.connect(device)
            try:
                while True:
                    method, arguments = connection.recv()
                    own = [link] if link else [recv_handle(connection)] if method == "share" else []
                    work = getattr(self, method, None) or getattr(self._site, method)
                    in_background(partial(_answer, connection, partial(work, *own, *arguments)))
            finally:
                (link or self).close()

    def open(self, address: str) -> None:
        from tcjit.tune.workers.ray_site import RaySite

        self._site = RaySite(address)
        threading.Thread(target=self._keep_asking, daemon=True).start()

    def _keep_asking(self) -> None:
        while True:
            self.asked_at = time.monotonic()
            self._site.nodes()
            time.sleep(_POLL_S)

    def share(self, descriptor: int, pieces: Sequence[slice]) -> uuid.UUID:
        self._shared[handle := uuid.uuid4()] = self._site.share(shared_file.load(descriptor, pieces))
        return handle

    def ask(self, link: Link, request: str, arguments: Sequence[Any], timeout_s: float) -> Reply:
        given = [self._shared[each] if isinstance(each, uuid.UUID) else each for each in arguments]
        return link.ask(request, given, timeout_s)

    def close(self) -> None:
        try:
            self._site.close()
        finally:
            os._exit(0)


def _answer(connection: Connection, work: Callable[[], Any]) -> None:
    try:
        connection.send((None, work()))
    except (Error, TimeoutError, ConnectionError) as failure:
        connection.send((failure, None))
    except Exception as failure:  # the tuner would have to import Ray to unpickle it
        connection.send((SiteLost(f"the Ray cluster failed: {failure}"), None))


def main() -> None:
    control, relay, tuner = socket.socket(fileno=int(sys.argv[1])), _Relay(), os.getppid()
    control.settimeout(_POLL_S)
    while os.getppid() == tuner and not (relay.asked_at and time.monotonic() - relay.asked_at > _SILENCE_S):
        with contextlib.suppress(TimeoutError):
            if descriptors := socket.recv_fds(control, 1, 1)[1]:
                in_background(partial(relay.serve, Connection(descriptors[0])))
            else:
                time.sleep(_LEAVING_S)  # for the site to close
                break
    os._exit(0)


if __name__ == "__main__":
    main()
