"""Checking a kernel against another function, and timing whole calls of both."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from tcjit.errors import ArgumentError
from tcjit.lang.dtypes import Array
from tcjit.runtime.arrays.libraries import result_of, view_of
from tcjit.runtime.arrays.tensors import tensors_in
from tcjit.runtime.arrays.transfer import copy, to_host
from tcjit.runtime.call.arguments import Scalar, read_argument
from tcjit.runtime.cuda.device import synchronize_all
from tcjit.support.messages import counted
from tcjit.tune.measure.backends import CpuBackend
from tcjit.tune.measure.fixture import loosely
from tcjit.tune.measure.runner import in_turn

Rivals = tuple[Callable[..., Any], Callable[..., Any]]  # the kernel, and the other function

_QUEUED_US, _MAX_QUEUED = 5000, 100  # calls on a GPU between two waits, so that the wait counts for little
_COMPARED_ELEMENTS = 1 << 22  # at a time, since each takes several doubles


def compare(rivals: Rivals, inputs: Sequence[Any], results: Sequence[str], on_gpu: bool) -> list[float]:
    """The microseconds of a call of each, by the host's clock. Each works on its own copy of the inputs."""
    calls = [partial(each, *map(_copied, inputs)) for each in rivals]
    _require_agreement(results, *(_listed(call()) for call in calls))
    host = CpuBackend()
    counts = [int(_QUEUED_US / host.once_us(partial(_finished, call, 1))) if on_gpu else 1 for call in calls]
    counts = [min(max(count, 1), _MAX_QUEUED) for count in counts]
    batches = [partial(_finished, call, count) for call, count in zip(calls, counts, strict=True)]
    with ExitStack() as stack:
        times = in_turn([stack.enter_context(host.timer(each, host.once_us(each))) for each in batches])
    return [time_us / count for time_us, count in zip(times, counts, strict=True)]


def _copied(value: Any) -> Any:
    if tensors_in([value]):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy("K")
    if isinstance(view := read_argument("input", value), Scalar) or view.library.is_immutable:
        return value
    copy(fresh := view.library.empty(view.shape, view.dtype, view.gpu), view)
    return result_of(fresh)


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple | list) else [results]


def _finished(call: Callable[[], Any], count: int) -> None:
    for _ in range(count - 1):
        call()
    for result in _listed(call()):
        if hasattr(result, "block_until_ready"):  # JAX, which works in the background even on the CPU
            result.block_until_ready()
    synchronize_all()


def _require_agreement(names: Sequence[str], own: Sequence[Any], other: Sequence[Any]) -> None:
    if len(other) != len(own):
        raise ArgumentError(f"against= must give {counted(len(own), 'result')} ({', '.join(names)}), not {len(other)}")
    for name, expected, got in zip(names, map(_on_host, own), map(_on_host, other), strict=True):
        if got.shape != expected.shape:
            raise ArgumentError(f"against= gives '{name}' the shape {got.shape}, and the kernel {expected.shape}")
        parts = (np.real, np.imag) if "c" in (expected.dtype.kind, got.dtype.kind) else (np.asarray,)
        for start in range(0, got.size, _COMPARED_ELEMENTS):
            ours, theirs = (each.flat[start : start + _COMPARED_ELEMENTS] for each in (expected, got))
            if (wrong := np.any([loosely(part(ours)).mismatches(part(theirs)) for part in parts], 0)).any():
                at = int(wrong.argmax())
                place = ", ".join(map(str, np.unravel_index(start + at, got.shape)))
                raise ArgumentError(f"against= disagrees: its {name}({place}) is {theirs[at]}, the kernel's {ours[at]}")


def _on_host(result: Any) -> Array:
    try:
        return to_host(view_of(np.asarray(result) if isinstance(result, bool | int | float | complex) else result))
    except ArgumentError as problem:
        raise ArgumentError(f"cannot use what against= returned: {problem}") from None
