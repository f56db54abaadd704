"""Measuring workers as Ray actors: one on each free GPU of a cluster, or for the CPU, one on each node."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tcjit.codegen.device import Target
from tcjit.errors import DeviceError, TuningError
from tcjit.options.values import Gpus
from tcjit.runtime.cpu.launch import cpu_model
from tcjit.support.messages import counted
from tcjit.tune.workers.service import Reply, Service
from tcjit.tune.workers.site import Device, Link

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise DeviceError("tuning on a cluster needs Ray: in tcjit's folder, run pip install '.[ray]'") from None

_POLL_S, _DISCOVERY_S = 0.2, 60


class RaySite:
    def __init__(self, address: str) -> None:
        """A connection that the caller has made is used, and left open."""
        self._spares: dict[Device, _Actor] = {}
        self._is_ours = not ray.is_initialized()
        if self._is_ours:
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (OSError, ValueError, RuntimeError) as failure:
                raise DeviceError(f"cannot reach a Ray cluster at {address!r}: {failure}") from None

    def usual_gpus(self, of_inputs: int | None) -> Gpus | None:
        return "all" if of_inputs is not None or ray.cluster_resources().get("GPU") else None

    def nodes(self) -> list[Any]:
        return sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeManagerAddress"])

    def devices(self, gpus: Gpus | None) -> list[Device]:
        nodes = self.nodes()
        if gpus is None:
            # The code is compiled here, for this processor.
            alike = [each for each in self._discover(nodes, "cpu") if each.model.name == cpu_model().name]
            if not alike:
                raise DeviceError(f"no node of the Ray cluster has this machine's {cpu_model().name}")
            return alike
        slots = [node for node in nodes for _ in range(int(node["Resources"].get("GPU", 0)))]
        numbers = range(max(len(slots), 1)) if isinstance(gpus, str) else sorted(set(gpus))
        if numbers[-1] >= len(slots):
            have = counted(len(slots), "GPU")
            raise DeviceError(f"there is no GPU {numbers[-1]}: the Ray cluster has {have}, numbered from 0")
        if not (free := int(ray.available_resources().get("GPU", 0))):
            raise DeviceError("every GPU of the Ray cluster is in use")
        return self._discover([slots[number] for number in numbers], "cuda", free)

    def _discover(self, nodes: Sequence[Any], target: Target, most: int | None = None) -> list[Device]:
        """Starts an actor in each place, and asks what it was given. Those that find no room are given up."""
        actors = [_Actor(node["NodeID"], target == "cuda") for node in nodes]
        asked = [actor.handle.answer.remote("describe", target) for actor in actors]
        ready = ray.wait(asked, num_returns=min(most or len(asked), len(asked)), timeout=_DISCOVERY_S)[0]
        on_host, problem = Counter[str](), f"none started in {_DISCOVERY_S} s"
        for node, actor, question in zip(nodes, actors, asked, strict=True):
            try:
                reply: Reply = ray.get(question) if question in ready else ("timeout", problem)
            except ray.exceptions.RayError as failure:
                reply = "crash", str(failure)
            kind, answer = reply
            if kind:
                problem = answer
                actor.close()
                continue
            host = node["NodeManagerAddress"]
            label = f"{host} GPU {on_host[host]}" if target == "cuda" else f"{host} CPU"
            on_host[host] += 1
            self._spares[Device(label, answer, node["NodeID"])] = actor
        if not self._spares:
            raise TuningError(f"no worker could start on the Ray cluster, whose nodes need tcjit too: {problem}")
        return list(self._spares)

    def connect(self, device: Device) -> Link:
        return self._spares.pop(device, None) or _Actor(device.address, device.model.is_gpu)

    def share(self, value: Any) -> Any:
        return ray.put(value)

    def close(self) -> None:
        while self._spares:
            self._spares.popitem()[1].close()
        if self._is_ours:
            ray.shutdown()


class _Actor:
    """A link to a Ray actor. It belongs to the tuner's process, so Ray ends it if that dies."""

    def __init__(self, node: str, has_gpu: bool) -> None:
        place = NodeAffinitySchedulingStrategy(node, soft=False)
        self.handle: Any = _service.options(num_cpus=0, num_gpus=int(has_gpu), scheduling_strategy=place).remote()
        self._is_killed = False

    def ask(self, request: str, arguments: Sequence[Any], timeout_s: float) -> Reply:
        deadline = time.monotonic() + timeout_s
        try:
            question = self.handle.answer.remote(request, *arguments)
            while not ray.wait([question], timeout=_POLL_S)[0]:
                if self._is_killed:
                    raise ConnectionError("it was stopped")
                if time.monotonic() > deadline:
                    raise TimeoutError
            reply: Reply = ray.get(question)
        except ray.exceptions.RayError as death:
            raise ConnectionError(str(death)) from None
        return reply

    def kill(self) -> None:
        if not self._is_killed:
            self._is_killed = True
            with contextlib.suppress(ray.exceptions.RayError):
                ray.kill(self.handle)

    close = kill  # Ray gives its GPU to another actor only once it has gone


_service: Any = ray.remote(Service)
