"""One GPU: what it is, its context, its memory and its streams."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_void_p
from typing import Any

from tcjit.codegen.device import DeviceModel, memory_bandwidth
from tcjit.errors import DeviceError, OutOfMemory
from tcjit.runtime.cuda import capture
from tcjit.runtime.cuda.driver import EVERY_STREAM, LEGACY_STREAM, Attribute, driver, is_usable
from tcjit.support.forking import cached_property
from tcjit.support.messages import counted, format_bytes

_EVENT_WITHOUT_TIMING = 2
_NON_BLOCKING = 1
_RELAXED_CAPTURE = 2


class Gpu:
    """A GPU of this machine. Making one, and reading its model, opens no context."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.driver = driver()
        self.handle = self.driver.device(ordinal)
        self._dropped: list[tuple[int, bool]] = []

    def __str__(self) -> str:
        return f"GPU {self.ordinal} ({self.model.name})"

    def _attribute(self, attribute: Attribute) -> int:
        return self.driver.attribute(self.handle, attribute)

    @cached_property
    def model(self) -> DeviceModel:
        memory_mhz = self._attribute(Attribute.MEMORY_CLOCK_KHZ) / 1000
        bus_bits = self._attribute(Attribute.MEMORY_BUS_BITS)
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
        if self.is_capturing():
            raise capture.refusal("the allocation of a DeviceArray", capture.USE_ITS_ARRAYS)
        with self.current(), self.allocating(nbytes):
            capture.release_for_dead_graphs()
            self._free_dropped()
            if self._has_pools:
                return self.driver.handle("cuMemAllocAsync", nbytes, LEGACY_STREAM)
            return self.driver.handle("cuMemAlloc_v2", nbytes)

    @contextmanager
    def allocating(self, nbytes: int) -> Iterator[None]:
        """Turns any library's failure to allocate into one OutOfMemory."""
        try:
            yield
        except Exception as failure:
            if isinstance(failure, MemoryError) or "outofmemory" in re.sub("[_ ]", "", repr(failure).lower()):
                needed, total = format_bytes(nbytes), format_bytes(self.driver.memory_bytes(self.handle))
                message = f"out of memory on {self}: {needed} more was needed, and it has {total} in all"
                raise OutOfMemory(message) from None
            raise

    def free(self, pointer: int, is_exported: bool) -> None:
        """Work on any stream may still be using memory that was exported."""
        if is_usable():
            self._dropped.append((pointer, is_exported))
            with self.current():
                self._free_dropped()

    def _free_dropped(self) -> None:
        """Freeing would spoil a capture, so then it is left for the next time that memory is taken or given back."""
        if not self._dropped or self._is_captured(EVERY_STREAM):
            return
        with suppress(IndexError):  # a finalizer can come at any time, even inside this loop, so there is no lock
            while True:
                pointer, is_exported = self._dropped.pop()
                if is_exported:
                    self.order(EVERY_STREAM, self._freeing_stream)
                if self._has_pools:
                    self.driver.call("cuMemFreeAsync", pointer, self._freeing_stream if is_exported else LEGACY_STREAM)
                else:
                    self.driver.call("cuMemFree_v2", pointer)

    @cached_property
    def _freeing_stream(self) -> int:
        """It waits for all other streams, so that no kernel has to."""
        return self.driver.handle("cuStreamCreate", _NON_BLOCKING)

    def _is_captured(self, stream: int) -> bool:
        known = capture.current_streams(self.ordinal) | capture.shared_streams() if stream == EVERY_STREAM else {stream}
        return any(map(self.driver.is_capturing, known))

    def is_captured(self, stream: int) -> bool:
        """Whether work on the stream goes into a graph. The default stream's never does."""
        if stream == LEGACY_STREAM:
            return False
        with self.current():
            return self._is_captured(stream)

    def is_capturing(self) -> bool:
        """Whether this thread's libraries are capturing a graph."""
        with self.current():
            return any(map(self.driver.is_capturing, capture.current_streams(self.ordinal)))

    def order(self, first: int, then: int) -> None:
        """Makes later work on the stream `then` wait for what is now on `first`. Either may be EVERY_STREAM."""
        if first == then:
            return
        with self.current():
            captured = self._is_captured(first), self._is_captured(then)
            if any(captured):  # an event cannot lead into a capture or out of one
                has_events = all(captured) and not {first, then} & {LEGACY_STREAM, EVERY_STREAM}
            else:  # those of a whole context came with CUDA 12.5
                has_events = EVERY_STREAM not in (first, then) or hasattr(self.driver.library, "cuCtxWaitEvent")
            if has_events:
                self._order_by_event(first, then)
            elif not captured[0]:
                self._wait_for(first)

    def _order_by_event(self, first: int, then: int) -> None:
        event = self.driver.handle("cuEventCreate", _EVENT_WITHOUT_TIMING)
        if first == EVERY_STREAM:
            self.driver.call("cuCtxRecordEvent", self.context, event)
        else:
            self.driver.call("cuEventRecord", event, first)
        if then == EVERY_STREAM:
            self.driver.call("cuCtxWaitEvent", self.context, event)
        else:
            self.driver.call("cuStreamWaitEvent", then, event, 0)
        self.driver.call("cuEventDestroy_v2", event)

    def _wait_for(self, stream: int) -> None:
        """While a graph is captured, a thread may wait for another stream only in the relaxed mode."""
        mode = c_int(_RELAXED_CAPTURE)
        self.driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            self.driver.call(*(("cuCtxSynchronize",) if stream == EVERY_STREAM else ("cuStreamSynchronize", stream)))
        finally:
            self.driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))

    def keep_for_graph(self, owners: Any, stream: int) -> None:
        with self.current():
            capture.release_for_dead_graphs()
            capture.keep_for_graph(self.driver, stream, owners)

    def synchronize(self) -> None:
        if self.is_capturing():
            raise capture.refusal("a wait for the GPU", "synchronize before or after the capture")
        with self.current():
            capture.release_for_dead_graphs()
            self._free_dropped()
            self.driver.call("cuCtxSynchronize")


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
