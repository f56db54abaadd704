"""What one block moves through global memory, tallied while it is lowered, for the cost model."""

from tcjit.codegen.expr import Buffer
from tcjit.codegen.footprint import Footprint


class Traffic:
    def __init__(self) -> None:
        self.nbytes = 0
        self.reread_bytes = 0  # of tensors that an earlier stage of the kernel went through
        self.ragged_stores = 0  # stretches that share a sector with another block's
        self._in_registers: set[tuple[Buffer, int]] = set()
        self._readers: dict[Buffer, str] = {}

    def read(self, stage: str, box: Footprint, times: int) -> None:
        """What a block loads outside any loop stays in registers, so loading it again is free."""
        if times == 1:
            if (box.buffer, box.size) in self._in_registers:
                return
            self._in_registers.add((box.buffer, box.size))
        self.nbytes += box.traffic_bytes * times
        if self._readers.setdefault(box.buffer, stage) != stage:
            self.reread_bytes += box.traffic_bytes * times

    def write(self, box: Footprint, times: int) -> None:
        self.nbytes += box.traffic_bytes * times
        self.ragged_stores += box.ragged_rows * times
