"""Memory, launching and timing for a measuring worker, on the CPU and on a GPU."""

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tcjit.lang.dtypes import Array
from tcjit.runtime.cpu.launch import CpuExecutable
from tcjit.runtime.cuda.device import gpu
from tcjit.runtime.cuda.faults import faults
from tcjit.runtime.cuda.launch import GpuExecutable
from tcjit.runtime.recipe import Recipe

Timer = Callable[[], float]

_TIMED_US = 400
_NON_BLOCKING, _RELAXED_CAPTURE = 1, 2


def _bytes_at(address: int, nbytes: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_uint8 * nbytes).from_address(address)), np.uint8)


class CpuBackend:
    def __init__(self) -> None:
        self._blocks: dict[int, Array] = {}

    def allocate(self, nbytes: int) -> int:
        block = np.empty(nbytes + 64, np.uint8)
        self._blocks[address := block.ctypes.data + -block.ctypes.data % 64] = block
        return address

    def free(self, address: int) -> None:
        del self._blocks[address]

    def write(self, address: int, data: Array) -> None:
        ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        ctypes.memset(address, byte, nbytes)

    def read(self, address: int, nbytes: int) -> Array:
        return _bytes_at(address, nbytes)

    def wait(self) -> None:
        """Work on the CPU is done, and has raised any bad index, by the time its call returns."""

    def close(self) -> None:
        self._blocks.clear()

    @contextmanager
    def loaded(self, recipe: Recipe, arguments: Sequence[int | float], workspace: int) -> Iterator[Callable[..., None]]:
        executable = CpuExecutable(recipe)
        yield lambda only=None: executable.run(arguments, workspace, only)

    def once_us(self, run: Callable[[], None]) -> float:
        started = time.perf_counter()
        run()
        return (time.perf_counter() - started) * 1e6

    @contextmanager
    def timer(self, run: Callable[[], None], once_us: float) -> Iterator[Timer]:
        count = max(int(5 * _TIMED_US / once_us), 1)
        yield lambda: min(self.once_us(run) for _ in range(count))


class GpuBackend:
    def __init__(self, ordinal: int, is_guest: bool = False) -> None:
        """A guest in the user's process neither hinders the work of other threads, nor has a capture spoilt by it."""
        self.gpu, self._capture_mode = gpu(ordinal), _RELAXED_CAPTURE if is_guest else 0
        self.driver = self.gpu.driver
        self.driver.call("cuCtxSetCurrent", self.gpu.context)
        self.stream = self.driver.handle("cuStreamCreate", _NON_BLOCKING if is_guest else 0)
        self.events = [self.driver.handle("cuEventCreate", 0) for _ in range(2)]
        self._pinned, self._pinned_bytes = 0, 0
        self._blocks: set[int] = set()

    def allocate(self, nbytes: int) -> int:
        with self.gpu.allocating(nbytes):
            self._blocks.add(address := self.driver.handle("cuMemAlloc_v2", max(nbytes, 1)))
        return address

    def free(self, address: int) -> None:
        self._blocks.remove(address)
        self.driver.call("cuMemFree_v2", address)

    def write(self, address: int, data: Array) -> None:
        self.driver.call("cuMemcpyHtoDAsync_v2", address, data.ctypes.data, data.nbytes, self.stream)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self.driver.call("cuMemsetD8Async", address, byte, nbytes, self.stream)

    def read(self, address: int, nbytes: int) -> Array:
        if nbytes >= self._pinned_bytes:
            self._pinned, self._pinned_bytes = self.driver.handle("cuMemHostAlloc", nbytes + 1, 0), nbytes + 1
        self.driver.call("cuMemcpyDtoHAsync_v2", self._pinned, address, nbytes, self.stream)
        self.wait()
        return _bytes_at(self._pinned, nbytes)

    def wait(self) -> None:
        self.driver.call("cuStreamSynchronize", self.stream)
        faults.raise_pending()

    def close(self) -> None:
        """For a guest. A worker's memory goes when the worker does."""
        self.driver.call("cuStreamSynchronize", self.stream)
        for address in list(self._blocks):
            self.free(address)
        for event in self.events:
            self.driver.call("cuEventDestroy_v2", event)
        self.driver.call("cuStreamDestroy_v2", self.stream)

    @contextmanager
    def loaded(self, recipe: Recipe, arguments: Sequence[int | float], workspace: int) -> Iterator[Callable[..., None]]:
        executable = GpuExecutable(recipe, self.gpu)
        try:
            yield lambda only=None: executable.run(arguments, workspace, self.stream, only)
        finally:
            self.driver.call("cuStreamSynchronize", self.stream)
            faults.flag.value = 0  # timing part of a program runs it on overwritten temporaries
            executable.unload()

    def once_us(self, run: Callable[[], None]) -> float:
        self.driver.call("cuEventRecord", self.events[0], self.stream)
        run()
        self.driver.call("cuEventRecord", self.events[1], self.stream)
        return self.driver.elapsed_us(*self.events)

    @contextmanager
    def timer(self, run: Callable[[], None], once_us: float) -> Iterator[Timer]:
        """Replays a graph of several launches, so that the host's launch time is left out."""
        count, graph = min(max(int(_TIMED_US / once_us), 1), 20), ctypes.c_void_p()
        self.driver.call("cuStreamBeginCapture_v2", self.stream, self._capture_mode)
        for _ in range(count):
            run()
        self.driver.call("cuStreamEndCapture", self.stream, ctypes.byref(graph))
        ready = self.driver.handle("cuGraphInstantiateWithFlags", graph, 0)

        def replay() -> None:
            self.driver.call("cuGraphLaunch", ready, self.stream)

        def time_us() -> float:
            replay()  # keeps the GPU busy while the timed one is queued
            return self.once_us(replay) / count

        yield time_us
        self.driver.call("cuGraphExecDestroy", ready)
        self.driver.call("cuGraphDestroy", graph)
