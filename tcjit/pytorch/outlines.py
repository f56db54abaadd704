"""What can be known of a traced value without tying the graph to it."""

from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value


class Named(NamedTuple):
    """Stands in for a function that is made while torch.compile traces, and that only gives new results."""

    name: str
    handle: str
    updated: tuple[tuple[int, int], ...] = ()
    continues: bool = False


def fixed_shape(tensor: torch.Tensor) -> tuple[int | None, ...]:
    """With None for each symbolic length."""
    return tuple([int(n) if has_static_value(n) else None for n in tensor.shape])


def outline_of(value: Any) -> Any:
    """An array's fixed shape and the name of its type, or any number of a number's type."""
    if isinstance(value, (bool, torch.SymBool)):
        return True
    if isinstance(value, (int, torch.SymInt)):
        return 1
    if isinstance(value, (float, torch.SymFloat)):
        return 1.0
    if isinstance(value, complex):
        return 1j
    tensor = value if isinstance(value, torch.Tensor) else torch.as_tensor(value, device="cpu")
    return fixed_shape(tensor), str(tensor.dtype).removeprefix("torch.")
