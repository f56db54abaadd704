"""Large arrays for other processes: written once to a file with no name, which each of them maps.

Named shared memory would outlive a tuner that is killed, and containers have little of it.
"""

import mmap
import os
import pickle
import tempfile
from collections.abc import Sequence
from typing import Any

from tcjit.runtime.arrays.memory import host_out_of_memory

_ALIGNMENT = 64


class SharedFile:
    def __init__(self, value: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        pieces = [memoryview(pickle.dumps(value, 5, buffer_callback=buffers.append)), *(each.raw() for each in buffers)]
        in_memory = hasattr(os, "memfd_create")
        self.file = open(os.memfd_create("tcjit"), "wb") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
        self.pieces: list[slice] = []
        try:
            for piece in pieces:
                self.file.write(bytes(-self.file.tell() % _ALIGNMENT))
                self.pieces.append(slice(start := self.file.tell(), start + self.file.write(piece)))
            self.file.flush()
        except OSError:
            raise host_out_of_memory(sum(map(len, pieces))) from None


def load(descriptor: int, pieces: Sequence[slice]) -> Any:
    """The value, whose arrays are read-only views of the file."""
    memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
    os.close(descriptor)
    pickled, *buffers = (memory[piece] for piece in pieces)
    return pickle.loads(pickled, buffers=buffers)
