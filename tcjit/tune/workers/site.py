"""Where workers run: the interface that this machine and a Ray cluster share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tcjit.codegen.device import DeviceModel
from tcjit.errors import DeviceError
from tcjit.options.values import Gpus
from tcjit.runtime.cuda.device import Gpu
from tcjit.tune.workers.service import Reply


class SiteLost(DeviceError):
    """Every worker has gone, and no other can be started."""


@dataclass(frozen=True)
class Device:
    label: str  # such as "GPU 1"; workers with the same label share the device
    model: DeviceModel
    address: str  # how its site finds it
    gpu: Gpu | None = None  # if it is a GPU of this machine


class Link(Protocol):
    """A connection to one worker, for as long as that lives. Only `kill` may be called from another thread."""

    def ask(self, request: str, arguments: Sequence[Any], timeout_s: float) -> Reply:
        """Raises TimeoutError, ConnectionError if the worker has died, or SiteLost."""

    def kill(self) -> None: ...

    def close(self) -> None:
        """Kills the worker, and waits until it has let go of its device."""


class Site(Protocol):
    """Where measuring workers run: this machine, or a cluster."""

    def usual_gpus(self, of_inputs: int | None) -> Gpus | None:
        """What to tune on if nothing was asked for, given the GPU that holds the inputs."""

    def devices(self, gpus: Gpus | None) -> list[Device]:
        """One for each worker, or with None, the CPUs. Raises for a GPU that does not exist."""

    def connect(self, device: Device) -> Link:
        """Starts a worker that measures on the device."""

    def share(self, value: Any) -> Any:
        """Stores the value once. A request whose only argument is the result gets the value itself."""

    def close(self) -> None: ...
