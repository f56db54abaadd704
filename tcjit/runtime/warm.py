"""Repeating a call at the least cost, when its arrays are all NumPy's or PyTorch's and none has to move.

`signature` captures everything that the general path decided on. If that is unchanged, so are its decisions.
"""

import ctypes
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tcjit.lang.binding import Bound, Shape
from tcjit.lang.dtypes import DType
from tcjit.runtime.arguments import scalar_value
from tcjit.runtime.call import Executable
from tcjit.runtime.faults import faults
from tcjit.runtime.launch_gpu import GpuExecutable

WarmCall = Callable[[list[Any]], Any]

_NUMBERS = (float, int, bool)
_tensor_types: set[type] = set()

# `array.ctypes.data` takes about a microsecond. NumPy's C struct keeps the address straight after the object header.
_DATA_OFFSET = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


def _address(array: Any) -> int:
    return _word_at(id(array) + _DATA_OFFSET).value


def signature(inputs: Sequence[Any]) -> tuple[Hashable, list[Any]]:
    """A key, which is None if an input is of another kind, and the address or value of each input."""
    key: list[Any] = []
    values = []
    for each in inputs:
        kind = type(each)
        if kind in _tensor_types:
            try:
                address = each.data_ptr()
                key += each.shape, each.stride(), each.dtype, each.device, address & 15, each.is_neg()
            except RuntimeError:  # no dense storage
                return None, []
            if each.requires_grad and sys.modules["torch"].is_grad_enabled():
                return None, []
        elif kind is np.ndarray:
            address = _address(each)
            key += each.shape, each.strides, each.dtype, address & 7
        elif kind in _NUMBERS:
            address = each
            key.append(kind)
        else:
            return None, []
        values.append(address)
    return tuple(key), values


def prepare(bound: Bound, inputs: Sequence[Any], executable: Executable) -> WarmCall | None:
    """For a call that has just run with no copies."""
    torch = sys.modules.get("torch")
    if torch:
        _tensor_types.update((torch.Tensor, torch.nn.Parameter))
    arrays = [each for each in inputs if type(each) not in _NUMBERS]
    if any(type(each) is not np.ndarray and (type(each) not in _tensor_types or each.is_neg()) for each in arrays):
        return None
    if any(isinstance(each, np.ndarray) and not each.dtype.isnative for each in arrays):
        return None
    program = bound.program
    specs = [(bound.shape(name), bound.dtype(name)) for name in program.results]
    scalars = [
        (at, name, bound.dtype(name))
        for at, (name, each) in enumerate(zip(program.inputs, inputs, strict=True))
        if type(each) in _NUMBERS
    ]
    if torch and arrays and type(arrays[0]) in _tensor_types:
        device = arrays[0].device

        def allocator(shape: Shape, dtype: DType) -> Callable[[], Any]:
            return partial(torch.empty, shape, dtype=getattr(torch, dtype.label), device=device)

        return _warm_call(executable, allocator, torch.Tensor.data_ptr, specs, scalars)
    return _warm_call(executable, lambda shape, dtype: partial(np.empty, shape, dtype.numpy), _address, specs, scalars)


def _warm_call(
    executable: Executable,
    allocator: Callable[[Shape, DType], Callable[[], Any]],
    address_of: Callable[[Any], int],
    specs: Sequence[tuple[Shape, DType]],
    scalars: Sequence[tuple[int, str, DType]],
) -> WarmCall:
    """It returns NotImplemented to leave anything unusual, an error included, to the general path."""
    makers = [allocator(*spec) for spec in specs]
    make_workspace = allocator((executable.workspace_bytes,), DType.UINT8) if executable.workspace_bytes else None
    run: Callable[..., None] = executable.run
    current_stream = _stream_getter(executable.gpu.ordinal) if isinstance(executable, GpuExecutable) else None
    is_single = len(makers) == 1

    def call(values: list[Any]) -> Any:
        if faults.flag.value:
            return NotImplemented
        for at, name, dtype in scalars:
            values[at] = scalar_value(name, values[at], dtype)
        results = []
        try:
            for make in makers:
                results.append(result := make())
                values.append(address_of(result))
            workspace = make_workspace() if make_workspace else None
        except (MemoryError, RuntimeError):
            return NotImplemented
        if current_stream:
            run(values, 0 if workspace is None else address_of(workspace), current_stream())
        else:
            run(values, 0 if workspace is None else address_of(workspace))
        return results[0] if is_single else tuple(results)

    return call


def _stream_getter(ordinal: int) -> Callable[[], int]:
    torch = sys.modules["torch"]
    if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):  # what Triton and Inductor use
        return partial(raw, ordinal)
    return lambda: int(torch.cuda.current_stream(ordinal).cuda_stream)
