"""Copying between any two views, wherever they are and however they are laid out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache
from math import gcd

import numpy as np

from tcjit.codegen.planner.pins import Pins
from tcjit.codegen.planner.plan import make_plan
from tcjit.codegen.planner.variant import Layout, Variant
from tcjit.lang.binding import Shape, bind
from tcjit.lang.check.function import InputType, check
from tcjit.lang.dtypes import BY_NAME, Array, DType
from tcjit.lang.parser import parse_short_form
from tcjit.lang.source import Source
from tcjit.runtime.arrays.memory import PLAIN, host_empty, numpy_view
from tcjit.runtime.arrays.view import View
from tcjit.runtime.binaries.build import compile_plan
from tcjit.runtime.cuda import capture
from tcjit.runtime.cuda.device import Gpu, gpu
from tcjit.runtime.cuda.driver import EVERY_STREAM, LEGACY_STREAM
from tcjit.runtime.cuda.launch import GpuExecutable


@contextmanager
def borrowed(views: Sequence[View], ordinal: int | None, stream: int) -> Iterator[None]:
    """Makes it safe to queue work on `stream` that uses those of the arrays that are on its GPU.

    The work comes after what their own streams hold and before what those get next. A library that tcjit does not
    know may overwrite or free its array from any stream, so then every stream waits.
    """
    if ordinal is None:
        yield
        return
    device, resident = gpu(ordinal), [view for view in views if view.gpu == ordinal]
    others = {view.stream for view in resident} - {stream}
    if device.is_captured(stream):
        # The library that captures has its own rules for the arrays of a graph.
        if owners := [view.owner for view in resident if view.stream != stream]:
            device.keep_for_graph(owners, stream)
    elif device.is_capturing():
        raise capture.refusal("work on another stream", capture.USE_ITS_ARRAYS)
    for other in others:
        device.order(other, stream)
    try:
        yield
    finally:
        for other in others if all(view.library.frees_in_stream_order for view in resident) else {EVERY_STREAM}:
            device.order(stream, other)


def copy(target: View, source: View) -> None:
    """Ordered on the stream of the side that is on a GPU: the target's, if both are on the same one.

    Host memory is finished with when this returns. Between two GPUs, the data goes by way of the host.
    """
    if not target.size:
        return
    with ExitStack() as stack:
        _copy(*(_adopted(view, stack) for view in (target, source)))


def _adopted(view: View, stack: ExitStack) -> View:
    if view.library.frees_in_stream_order:
        return view
    stack.enter_context(borrowed([view], view.gpu, LEGACY_STREAM))
    return replace(view, stream=LEGACY_STREAM, library=PLAIN)


def _copy(target: View, source: View) -> None:
    if target.gpu is None:
        if source.gpu is None or not target.is_contiguous:
            np.copyto(target.as_numpy(), to_host(source))
        else:
            _download(gpu(source.gpu), target, source)
    elif source.gpu == target.gpu:
        _copy_on_gpu(gpu(target.gpu), target, source)
    elif gpu(target.gpu).is_captured(target.stream):
        _record_upload(gpu(target.gpu), target, source)
    elif target.is_contiguous:
        _upload(gpu(target.gpu), target, np.ascontiguousarray(to_host(source)))
    else:
        staged = _scratch_like(target)
        copy(staged, source)
        copy(target, staged)


def to_host(view: View) -> Array:
    if view.gpu is None:
        return view.as_numpy()
    result = host_empty(view.shape, view.dtype)
    copy(numpy_view(result), view)
    return result


def _scratch_like(view: View) -> View:
    return view.library.empty(view.shape, view.dtype, view.gpu)


def _upload(device: Gpu, target: View, source: Array) -> None:
    with device.current():
        device.driver.call("cuMemcpyHtoDAsync_v2", target.pointer, source.ctypes.data, target.nbytes, target.stream)
        # The driver has staged ordinary memory by now, but reads pinned memory only when the stream gets there.
        if device.driver.locate(source.ctypes.data)[1]:
            device.driver.call("cuStreamSynchronize", target.stream)


def _record_upload(device: Gpu, target: View, source: View) -> None:
    """Every replay reads the caller's own memory, gaps and all, since it could not pack it on the host."""
    if source.gpu is not None:
        raise capture.refusal("a copy between two GPUs", f"move the array to GPU {target.gpu} first")
    span, is_direct = source.span, source.is_contiguous and target.is_contiguous
    staged = target if is_direct else target.library.empty((len(span),), DType.UINT8, target.gpu)
    device.keep_for_graph([source.owner], target.stream)
    with device.current():
        device.driver.call("cuMemcpyHtoDAsync_v2", staged.pointer, span.start, len(span), target.stream)
    if not is_direct:
        first = staged.pointer + source.pointer - span.start
        _copy_on_gpu(device, target, replace(source, pointer=first, gpu=target.gpu))


def _download(device: Gpu, target: View, source: View) -> None:
    if device.is_captured(source.stream) or device.is_capturing():
        raise capture.refusal("a copy to the host", "keep results, out= and the call on the GPU, and sizes in Python")
    if not source.is_contiguous:
        compact = _scratch_like(source)
        copy(compact, source)
        source = compact
    with device.current():
        device.driver.call("cuMemcpyDtoHAsync_v2", target.pointer, source.pointer, target.nbytes, source.stream)
        device.driver.call("cuStreamSynchronize", source.stream)


def _copy_on_gpu(device: Gpu, target: View, source: View) -> None:
    if target.is_contiguous and source.is_contiguous:
        with device.current():
            device.driver.call("cuMemcpyDtoDAsync_v2", target.pointer, source.pointer, target.nbytes, target.stream)
        return
    word = gcd(target.dtype.part.itemsize, target.pointer, source.pointer, *target.strides, *source.strides)
    into, out_of = _as_words(target, word), _as_words(source, word)
    copier = _copier(device, into.shape, into.dtype, into.layout(for_gpu=True), out_of.layout(for_gpu=True))
    copier.run([source.pointer, target.pointer], 0, target.stream)


def _as_words(view: View, word: int) -> View:
    """Each element as a row of unsigned integers, narrow enough to be aligned."""
    shape = (*view.shape, view.dtype.itemsize // word)
    return replace(view, shape=shape, strides=(*view.strides, word), dtype=BY_NAME[f"uint{8 * word}"])


@lru_cache(maxsize=256)
def _copier(device: Gpu, shape: Shape, dtype: DType, target: Layout | None, source: Layout | None) -> GpuExecutable:
    indices = ", ".join(f"i{dim}" for dim in range(len(shape)))
    function = parse_short_form(Source(f"target({indices}) = source({indices})"), "copy", ["source"], None)
    layouts = {name: layout for name, layout in (("target", target), ("source", source)) if layout}
    plan = make_plan(bind(check(function, [InputType(dtype, len(shape))]), [shape]), Variant(layouts), device.model)
    return GpuExecutable(compile_plan(plan, Pins(plan, {}).choose(), False, device), device)
