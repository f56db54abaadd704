"""Repeating a call at the least cost, when its arrays are all NumPy's or PyTorch's and none has to move.

`signature` captures everything that the general path decided on. If that is unchanged, so are its decisions.
"""

import ctypes
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tcjit.codegen.ir.stage import contiguous_strides
from tcjit.lang.binding import Shape
from tcjit.lang.dtypes import DType
from tcjit.runtime.arrays.tensors import mark_written
from tcjit.runtime.arrays.view import View
from tcjit.runtime.call.arguments import scalar_value
from tcjit.runtime.call.general import Executable, GeneralCall
from tcjit.runtime.cuda.faults import faults
from tcjit.runtime.cuda.launch import GpuExecutable
from tcjit.runtime.recipe import Sizing

# Takes the values from `signature` and the arguments, and gives the new results: none if out= was given. It gives None
# to leave anything unusual, an error included, to the general path.
WarmCall = Callable[[list[Any], Sequence[Any]], list[Any] | None]

Signature = tuple[Any, ...]

_NUMBERS = (float, int, bool)
_tensor_types: set[type] = set()

# `array.ctypes.data` takes about a microsecond. NumPy's C struct keeps the address straight after the object header.
_DATA_OFFSET = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


def _address(array: Any) -> int:
    return _word_at(id(array) + _DATA_OFFSET).value


def signature(arguments: Sequence[Any]) -> tuple[Signature | None, list[Any]]:
    """A key, which is None if an argument is of another kind, and the address or value of each."""
    key: list[Any] = []
    values = []
    for each in arguments:
        kind = type(each)
        if kind in _tensor_types:
            try:
                address = each.data_ptr()
                key += each.shape, each.is_contiguous() or each.stride(), each.dtype, each.device, address & 15
            except RuntimeError:  # no dense storage
                return None, []
            if each.is_neg() or (each.requires_grad and sys.modules["torch"].is_grad_enabled()):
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


def prepare(call: GeneralCall, arguments: Sequence[Any], executable: Executable) -> tuple[Signature, "Repeater"] | None:
    """For a call that has just run. `arguments` are its inputs, and then its out= arrays if it had any."""
    if torch := sys.modules.get("torch"):
        _tensor_types.update((torch.Tensor, torch.nn.Parameter))
    key, _ = signature(arguments)
    if key is None or call.copied or any(type(each) is np.ndarray and not each.dtype.isnative for each in arguments):
        return None
    if any(type(each) in _tensor_types and (each._is_zerotensor() or each.is_conj()) for each in arguments):
        return None  # the call saw a copy
    program = call.bound.program
    if program.updated and len(arguments) > len(program.inputs):
        return None
    if any(isinstance(call.inputs[program.inputs.index(name)], View) for name in program.scalar_sizes):
        return None
    return key, Repeater(call, arguments, executable)


class Repeater:
    """What all repeats of a call share, whatever their dynamic sizes. It keeps none of the call's arrays alive."""

    def __init__(self, call: GeneralCall, arguments: Sequence[Any], executable: Executable) -> None:
        self.executable, bound, program = executable, call.bound, call.bound.program
        views = call.views(len(arguments))
        self.arrays = list(views)
        self._updated = [(program.results.index(name), program.inputs.index(name)) for name in program.updated]
        first = arguments[min(views)] if views else None
        self._allocator: Callable[[Shape, DType], Callable[[], Any]] = _numpy_allocator
        self._address_of = _address
        if first is not None and type(first) in _tensor_types:
            self._allocator = partial(_torch_allocator, first.device)
            self._address_of = sys.modules["torch"].Tensor.data_ptr
        results = zip(program.results, call.outputs, strict=True)
        self._fresh = [(name, bound.array_type(name)[1]) for name, out in results if out is None]
        self._make_workspace = None
        if executable.workspace_bytes:
            self._make_workspace = self._allocator((executable.workspace_bytes,), DType.UINT8)
        self._scalars = [(at, name, bound.dtype(name)) for at, name in enumerate(program.inputs) if at not in views]
        self._scalar_sizes = [(program.inputs.index(name), name) for name in program.scalar_sizes]
        self._stream = _stream_getter(executable.gpu.ordinal) if isinstance(executable, GpuExecutable) else None
        self.pairs = [(out, other) for out in views for other in views if out >= len(program.inputs) and other < out]
        self.pairs += [(at, other) for _, at in self._updated for other in views if other != at]
        clashes = [_distances_that_overlap(views[out], views[other]) for out, other in self.pairs]
        self.tensors = [at for at in views if type(arguments[at]) in _tensor_types]
        self._complex = [at for at in self.tensors if views[at].dtype.is_complex]
        shapes = {name: bound.array_type(name)[0] for name in program.results}
        spans = [len(views[at].span) for at in self.tensors]
        self.same = self.at(bound.sizes, shapes, clashes, spans, call.sizing)

    def at(
        self,
        sizes: Mapping[str, int],
        shapes: Mapping[str, Shape],
        overlaps: Sequence[range],
        spans: Sequence[int],
        sizing: Sizing | None,
    ) -> WarmCall:
        """`overlaps` has, for each of `pairs`, the distances between the two addresses at which they share memory.

        `spans` has the bytes that each of `tensors` reaches over.
        """
        stored = list(zip(self.tensors, spans, strict=True))
        makers = [self._allocator(shapes[name], dtype) for name, dtype in self._fresh]
        fixed = [(at, sizes[name]) for at, name in self._scalar_sizes]
        clashes = [(*pair, distances) for pair, distances in zip(self.pairs, overlaps, strict=True)]
        scalars, make_workspace, address_of = self._scalars, self._make_workspace, self._address_of
        run: Callable[..., None] = self.executable.run
        current_stream, has_checks = self._stream, bool(scalars or clashes or self._updated or self._complex)
        updated, complex_tensors = self._updated, self._complex

        def repeat(values: list[Any], arguments: Sequence[Any]) -> list[Any] | None:
            if faults.flag.value:
                return None
            if has_checks:
                for _, at in updated:
                    if not is_writable(arguments[at]):
                        return None
                for at in complex_tensors:
                    if arguments[at].is_conj():
                        return None
                for at, size in fixed:
                    if values[at] != size:
                        return None
                for out, other, distances in clashes:
                    if values[out] - values[other] in distances:
                        return None
                for at, name, dtype in scalars:
                    values[at] = scalar_value(name, values[at], dtype)
            results = []
            try:
                for at, span in stored:
                    storage = arguments[at].untyped_storage()  # one that has a size but no memory raises below
                    if values[at] + span > storage.data_ptr() + len(storage):
                        return None
                for make in makers:
                    results.append(result := make())
                    values.append(address_of(result))
                workspace = address_of(scratch := make_workspace()) if make_workspace else 0  # noqa: F841 (kept alive)
            except (MemoryError, RuntimeError):
                return None
            if current_stream:
                run(values, workspace, current_stream(), None, sizing)
            else:
                run(values, workspace, None, sizing)
            for place, at in updated:
                results.insert(place, mark_written(arguments[at]))
            return results

        return repeat


def is_writable(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.flags.writeable


def _distances_that_overlap(a: View, b: View) -> range:
    """The values of `a.pointer - b.pointer` at which arrays laid out like these may share memory."""
    apart = a.pointer - b.pointer
    return range(b.span.start - a.span.stop + apart + 1, b.span.stop - a.span.start + apart)


def _numpy_allocator(shape: Shape, dtype: DType) -> Callable[[], Any]:
    return partial(np.empty, shape, dtype.numpy)


def _torch_allocator(device: Any, shape: Shape, dtype: DType) -> Callable[[], Any]:
    torch = sys.modules["torch"]
    public = partial(torch.empty, shape, dtype=getattr(torch, dtype.label), device=device)
    # Inductor's allocator skips the dispatcher, and takes a third of the time. It uses the current device.
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    direct = getattr(guards, f"_empty_strided_{device.type}", None)
    if direct is None or 0 in shape:
        return public
    quick = partial(direct, shape, contiguous_strides(shape), getattr(torch, dtype.label))
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return quick
    return lambda: quick() if torch.cuda.current_device() == device.index else public()


def _stream_getter(ordinal: int) -> Callable[[], int]:
    torch = sys.modules["torch"]
    if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):  # what Triton and Inductor use
        return partial(raw, ordinal)
    return lambda: int(torch.cuda.current_stream(ordinal).cuda_stream)
