"""Inside a worker: the requests that it answers, whether it is a local process or an actor in a cluster."""

from typing import Any

from tcjit.codegen.device import DeviceModel, Target
from tcjit.errors import DeviceError
from tcjit.runtime.binaries import toolchain
from tcjit.runtime.cpu.launch import cpu_model
from tcjit.runtime.cuda.device import gpu
from tcjit.runtime.recipe import Binary
from tcjit.tune.measure.runner import Runner

Reply = tuple[str | None, Any]  # None and the answer, or an exception's name and its message


class Service:
    """A worker's request handler. It sees only the GPU that it measures on, so that is always number 0."""

    def answer(self, request: str, *arguments: Any) -> Reply:
        try:
            return None, (getattr(self, request, None) or getattr(self._runner, request))(*arguments)
        except Exception as failure:
            return "OutOfMemory" if isinstance(failure, MemoryError) else type(failure).__name__, str(failure)

    def build(self, job: toolchain.Job) -> Binary:
        return toolchain.build(job)

    def describe(self, target: Target) -> DeviceModel:
        return gpu(0).model if target == "cuda" else cpu_model()

    def open(self, model: DeviceModel) -> None:
        if (found := self.describe(model.target).name) != model.name:
            raise DeviceError(f"the worker was given {found}, and not {model.name}")
        self._runner = Runner(0 if model.is_gpu else None)
