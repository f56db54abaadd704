"""The descriptors through which TMA, Hopper's bulk copy engine, reads a tensor. Kernels take them by value."""

import ctypes

from tcjit.codegen.ir.statements import TENSOR_MAP_BYTES, TensorMap
from tcjit.runtime.cuda.driver import Driver
from tcjit.support.integers import round_up

_ELEMENT_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # unsigned integers of so many bytes, since the engine only moves bits
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_NOT_INTERLEAVED, _FETCH_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0


class EncodedMap:
    """Follows the tensor whose address is at `slot`."""

    def __init__(self, layout: TensorMap, slot: int, driver: Driver) -> None:
        self._memory = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        self.address = round_up(ctypes.addressof(self._memory), TENSOR_MAP_BYTES)
        self._layout, self._driver = layout, driver
        self._tensor, self._encoded_for = ctypes.c_uint64.from_address(slot), 0

    def refresh(self) -> None:
        if (tensor := self._tensor.value) == self._encoded_for:
            return
        layout = self._layout
        itemsize, rank = layout.buffer.dtype.itemsize, len(layout.extents)
        start = tensor + layout.offset * itemsize
        if self._encoded_for:
            self._driver.call("cuTensorMapReplaceAddress", self.address, start)
        else:
            self._driver.call(
                "cuTensorMapEncodeTiled",
                *(self.address, _ELEMENT_TYPES[itemsize], rank, start),
                (ctypes.c_uint64 * rank)(*layout.extents),
                (ctypes.c_uint64 * rank)(*(stride * itemsize for stride in layout.strides[1:])),
                (ctypes.c_uint32 * rank)(*layout.box),
                (ctypes.c_uint32 * rank)(*[1] * rank),
                *(_NOT_INTERLEAVED, _SWIZZLES[layout.box[0] * itemsize], _FETCH_128_BYTES, _FILL_WITH_ZEROS),
            )
        self._encoded_for = tensor
