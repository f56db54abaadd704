"""Moving arrays, for people who use no array framework."""

from typing import Any

import numpy as np

from tcjit.errors import ArgumentError, PlacementError
from tcjit.lang.dtypes import Array
from tcjit.runtime.arrays.device_array import DeviceArray
from tcjit.runtime.arrays.libraries import view_of
from tcjit.runtime.arrays.memory import PLAIN
from tcjit.runtime.arrays.transfer import borrowed, copy, to_host
from tcjit.runtime.arrays.view import View
from tcjit.runtime.call.placement import parse_device
from tcjit.runtime.cuda.device import synchronize_all
from tcjit.runtime.cuda.driver import LEGACY_STREAM
from tcjit.runtime.cuda.faults import faults


def _view(x: Any) -> View:
    try:
        return view_of(np.asarray(x) if isinstance(x, list | tuple | bool | int | float) else x)
    except ArgumentError as problem:
        raise ArgumentError(f"cannot use this array: {problem}") from None


def to_device(x: Any, gpu: int | str = 0) -> DeviceArray:
    """A contiguous copy on a GPU, of any array anywhere."""
    source, ordinal = _view(x), parse_device(gpu)
    if ordinal is None:
        raise PlacementError("to_device copies to a GPU; use to_numpy for the host")
    target = PLAIN.empty(source.shape, source.dtype, ordinal)
    with borrowed([source], ordinal, LEGACY_STREAM):
        copy(target, source)
    return DeviceArray(target)


def to_numpy(x: Any) -> Array:
    """The values of any array anywhere. An array on the host is not copied."""
    values = to_host(_view(x))
    faults.raise_pending()
    return values


def synchronize() -> None:
    """Waits for every GPU that tcjit has used, and raises the IndexError of any bad index that a kernel met."""
    synchronize_all()
    faults.raise_pending()
