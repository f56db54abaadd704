"""CUDA graphs that other libraries are capturing."""

import ctypes
import sys
from ctypes import byref, c_int, c_void_p
from functools import cache
from typing import Any

from tcjit.errors import DeviceError
from tcjit.runtime.cuda.driver import LEGACY_STREAM, Driver

USE_ITS_ARRAYS = "let the first GPU array of each call be one of the library that captures"

_NO_DESTRUCTOR_SYNC = _MOVE = 1
_kept: dict[int, Any] = {}  # by the address of a word that stops being zero when the graph is destroyed


def current_streams(ordinal: int) -> set[int]:
    """The streams on which this thread's libraries would queue work."""
    streams = {LEGACY_STREAM}
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        streams.add(torch.cuda.current_stream(ordinal).cuda_stream)
    if cupy := sys.modules.get("cupy"):
        streams.add(cupy.cuda.get_current_stream(ordinal).ptr)
    return streams


def shared_streams() -> set[int]:
    """The streams that another thread is likely to capture. CUDA cannot list the captures that are under way."""
    graphs = sys.modules.get("torch.cuda.graphs")
    stream = graphs.graph.default_capture_stream if graphs else None
    return set() if stream is None else {stream.cuda_stream}


def refusal(what: str, fix: str) -> DeviceError:
    return DeviceError(f"a CUDA graph is being captured, and cannot record {what}: {fix}")


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.calloc.restype = c_void_p
    return libc


def keep_for_graph(driver: Driver, stream: int, owners: Any) -> None:
    """Keeps objects alive for as long as the graph that the stream is capturing can be replayed."""
    graph, word = c_void_p(), _libc().calloc(1, 8)  # Python's memory may be gone before a graph that lives until exit
    driver.call("cuStreamGetCaptureInfo_v2", stream, byref(c_int()), None, byref(graph), None, None)
    # The destructor runs on the driver's thread, where Python must not. time() only writes through its argument.
    token = driver.handle("cuUserObjectCreate", word, _libc().time, 1, _NO_DESTRUCTOR_SYNC)
    driver.call("cuGraphRetainUserObject", graph, token, 1, _MOVE)
    _kept[word] = owners


def release_for_dead_graphs() -> None:
    for word in list(_kept):
        if (owners := _kept.pop(word, None)) is None:  # another thread is looking at it
            continue
        if ctypes.c_uint64.from_address(word).value:
            _libc().free(c_void_p(word))
        else:
            _kept[word] = owners
