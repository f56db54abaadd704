"""The arguments of a call that PyTorch knows about: tensors, and numbers that may be symbolic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tcjit.jit.comprehension import Comprehension, Described, Placeholder, Types
from tcjit.runtime.arrays.view import dtype_named
from tcjit.runtime.call.arguments import read_argument

NUMBERS = bool, int, float, complex, torch.SymBool, torch.SymInt, torch.SymFloat


@dataclass(frozen=True)
class Boxed:
    """A Python float or complex number that travels through a graph as a tensor on the host."""

    tensor: torch.Tensor


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, list | tuple) else (results,)


def types_of(parsed: Comprehension, values: Sequence[Any]) -> Types:
    """Tensors and numbers may be symbolic."""

    def like(name: str, value: Any) -> Described:
        if isinstance(value, torch.Tensor):
            return Placeholder((0,) * value.dim(), dtype_named(str(value.dtype).removeprefix("torch.")))
        if isinstance(value, Boxed):
            value = 1j if value.tensor.is_complex() else 1.0
        sample = {torch.SymBool: True, torch.SymInt: 1, torch.SymFloat: 1.0}.get(type(value), value)
        return read_argument(name, sample)

    return None if parsed.declared else parsed.types(list(map(like, parsed.inputs, values)))


def as_argument(value: Any) -> Any:
    """Other libraries' arrays become tensors, so that the results are tensors too."""
    if isinstance(value, (torch.Tensor, np.generic, *NUMBERS)):
        return value
    if isinstance(value, np.ndarray):
        is_shareable = value.flags.writeable and min(value.strides, default=0) >= 0
        return torch.from_numpy(value if is_shareable else value.copy())
    return torch.utils.dlpack.from_dlpack(value) if hasattr(value, "__dlpack__") else value
