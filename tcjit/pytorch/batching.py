"""Batched calls, as one call for each item."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_ItemCall = Callable[[list[Any]], Sequence[torch.Tensor]]
_LEGACY_LEVELS = 64


def each_item(
    call: _ItemCall, values: Sequence[Any], dims: Sequence[int | None], size: int
) -> tuple[torch.Tensor, ...]:
    """The results, stacked. `dims` has the batch's dimension in each value. An empty batch runs once, on zeros."""
    pairs = list(zip(values, dims, strict=True))
    if not size:
        zeros = [x if dim is None else x.sum(dim, dtype=x.dtype) for x, dim in pairs]
        return tuple(result[None][:0] for result in call(zeros))
    calls = [call([x if dim is None else x.select(dim, at) for x, dim in pairs]) for at in range(size)]
    return tuple(map(torch.stack, zip(*calls, strict=True)))


def is_legacy_batch(value: Any) -> bool:
    """Whether it comes from the vmap inside `torch.autograd`, which has no rules for other people's operators."""
    return isinstance(value, torch.Tensor) and torch._C._functorch.is_legacy_batchedtensor(value)


def each_legacy_item(call: _ItemCall, values: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    """Takes off the innermost batch."""

    def has(value: Any, level: int) -> bool:
        """PyTorch does not tell a tensor's levels, but uses the size that it is given only where one is missing."""
        return is_legacy_batch(value) and len({len(torch._remove_batch_dim(value, level, n, 0)) for n in (1, 2)}) == 1

    level = next(level for level in reversed(range(_LEGACY_LEVELS)) if any(has(x, level) for x in values))
    dims = [0 if has(x, level) else None for x in values]
    whole = [x if dim is None else torch._remove_batch_dim(x, level, 1, 0) for x, dim in zip(values, dims, strict=True)]
    return tuple(torch._add_batch_dim(y, 0, level) for y in each_item(call, whole, dims, len(whole[dims.index(0)])))
