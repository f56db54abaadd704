"""Bad indices that GPU kernels met. They write a number to mapped host memory, where it is cheap to poll."""

import ctypes
import os
import threading
from collections.abc import Sequence

from tcjit.errors import IndexOutOfRange
from tcjit.runtime.cuda.device import Gpu, synchronize_all

_PORTABLE_AND_MAPPED = 3


class FaultFlag:
    """The one word of mapped host memory through which all GPU kernels report a bad index."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.flag = ctypes.c_int32()
        self._is_mapped = False
        self._messages: list[str] = []
        self._firsts: dict[tuple[str, ...], int] = {}
        self._lock = threading.Lock()

    def register(self, gpu: Gpu, messages: Sequence[str]) -> tuple[int, int]:
        """The address for a kernel to write to, and what it must add to the number of its read."""
        with self._lock:
            if not self._is_mapped:
                with gpu.current():
                    address = gpu.driver.handle("cuMemHostAlloc", 4, _PORTABLE_AND_MAPPED)
                ctypes.memset(address, 0, 4)
                self.flag, self._is_mapped = ctypes.c_int32.from_address(address), True
            if tuple(messages) not in self._firsts:
                self._firsts[tuple(messages)] = len(self._messages)
                self._messages += messages
            return ctypes.addressof(self.flag), self._firsts[tuple(messages)]

    def raise_pending(self) -> None:
        if self.flag.value:
            synchronize_all()  # or the same kernel could set the flag again after it is cleared
            with self._lock:
                number, self.flag.value = self.flag.value, 0
            if number:
                raise IndexOutOfRange(self._messages[number - 1])

    def raise_before_launch(self, gpu: Gpu, stream: int) -> None:
        """Waiting would break a capture, so then the error is left for later."""
        if self.flag.value and not gpu.is_captured(stream):
            self.raise_pending()


faults = FaultFlag()
os.register_at_fork(after_in_child=faults.reset)  # the mapping is not inherited
