"""One GPU: what it is, its context, its memory and its streams."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_void_p
from typing import Any

from tcjit.codegen.device import DeviceModel, memory_bandwidth
from tcjit.errors import DeviceError, OutOfMemory
from tcjit.forking import cached_property, child_safe_lock
from tcjit.messages import counted, format_bytes
from tcjit.runtime.driver import LEGACY_STREAM, Attribute, driver, is_usable

_EVENT_WITHOUT_TIMING = 2


class Gpu:
    """Making one, and reading its model, opens no context."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.driver = driver()
        self.handle = self.driver.device(ordinal)
        self._held: list[tuple[int, Any]] = []
        self._lock = child_safe_lock()

    def __str__(self) -> str:
        return f"GPU {self.ordinal} ({self.model.name})"

    def _attribute(self, attribute: Attribute) -> int:
        return self.driver.attribute(self.handle, attribute)

    @cached_property
    def model(self) -> DeviceModel:
        memory_mhz, bus_bits = (
            self._attribute(Attribute.MEMORY_CLOCK_KHZ) / 1000,
            self._attribute(Attribute.MEMORY_BUS_BITS),
        )
        return DeviceModel(
            target="cuda",
            name=self.driver.name(self.handle),
            processors=self._attribute(Attribute.MULTIPROCESSORS),
            compute_capability=(self._attribute(Attribute.COMPUTE_MAJOR), self._attribute(Attribute.COMPUTE_MINOR)),
            shared_bytes=self._attribute(Attribute.SHARED_BYTES_OPT_IN),
            threads_per_processor=self._attribute(Attribute.THREADS_PER_MULTIPROCESSOR),
            cache_bytes=self._attribute(Attribute.L2_BYTES),
            clock_mhz=self._attribute(Attribute.CLOCK_KHZ) / 1000 or 1000,
            bandwidth_gb_s=memory_bandwidth(memory_mhz, bus_bits) or 200,  # integrated GPUs report no memory clock
        )

    @cached_property
    def context(self) -> int:
        """The primary context, which every array library shares."""
        return self.driver.handle("cuDevicePrimaryCtxRetain", self.handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        self.driver.call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            self.driver.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    @cached_property
    def _has_pools(self) -> bool:
        return bool(self._attribute(Attribute.HAS_MEMORY_POOLS))

    def allocate(self, nbytes: int) -> int:
        with self.current(), self.allocating(nbytes):
            if self._has_pools:
                return self.driver.handle("cuMemAllocAsync", nbytes, LEGACY_STREAM)
            return self.driver.handle("cuMemAlloc_v2", nbytes)

    @contextmanager
    def allocating(self, nbytes: int) -> Iterator[None]:
        """Words any library's failure to allocate in the same way."""
        try:
            yield
        except Exception as failure:
            if isinstance(failure, MemoryError) or "outofmemory" in re.sub("[_ ]", "", repr(failure).lower()):
                raise self.out_of_memory(nbytes) from None
            raise

    def out_of_memory(self, nbytes: int) -> OutOfMemory:
        total = format_bytes(self.driver.memory_bytes(self.handle))
        return OutOfMemory(
            f"out of memory on {self}: {format_bytes(nbytes)} more was needed, and it has {total} in all"
        )

    def free(self, pointer: int, wait: bool) -> None:
        """With `wait`, work on streams that tcjit knows nothing about may still be using the memory."""
        if is_usable():
            with self.current():
                if wait:
                    self.driver.call("cuCtxSynchronize")
                self.driver.call(
                    *(("cuMemFreeAsync", pointer, LEGACY_STREAM) if self._has_pools else ("cuMemFree_v2", pointer))
                )

    def _mark(self, stream: int) -> int:
        event = self.driver.handle("cuEventCreate", _EVENT_WITHOUT_TIMING)
        self.driver.call("cuEventRecord", event, stream)
        return event

    def order(self, first: int, then: int) -> None:
        """Makes later work on the stream `then` wait for what is now on `first`."""
        if first != then:
            with self.current():
                event = self._mark(first)
                self.driver.call("cuStreamWaitEvent", then, event, 0)
                self.driver.call("cuEventDestroy_v2", event)

    def hold(self, owners: Any, stream: int) -> None:
        """Keeps arrays alive until what is now on the stream has finished with them."""
        with self.current():
            if not self.driver.is_capturing(stream):
                self._release_finished()
                with self._lock:
                    self._held.append((self._mark(stream), owners))

    def _release_finished(self) -> None:
        with self._lock:
            finished = {event for event, _ in self._held if self.driver.has_happened(event)}
            released, self._held = self._held, [each for each in self._held if each[0] not in finished]
        for event in finished:
            self.driver.call("cuEventDestroy_v2", event)
        del released  # outside the lock, since freeing an array can run any code

    def synchronize(self) -> None:
        with self.current():
            self.driver.call("cuCtxSynchronize")
            self._release_finished()


_gpus: dict[int, Gpu] = {}


def gpu(ordinal: int) -> Gpu:
    count = driver().count
    if not 0 <= ordinal < count:
        raise DeviceError(f"there is no GPU {ordinal}: {counted(count, 'GPU')} can be seen, numbered from 0")
    return _gpus.get(ordinal) or _gpus.setdefault(ordinal, Gpu(ordinal))


def gpu_count() -> int:
    try:
        return driver().count
    except DeviceError:
        return 0


def synchronize_all() -> None:
    """Waits for every GPU that tcjit has used."""
    for used in list(_gpus.values()) if is_usable() else ():
        if "context" in vars(used):
            used.synchronize()
