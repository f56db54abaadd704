"""PyTorch's batches, as one call of the function that has an index for them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tcjit.jit.derived import batching
from tcjit.jit.function import JitFunction
from tcjit.options.options import Options, without_pins
from tcjit.pytorch.values import types_of

Dims = Sequence[int | None]  # the batch's dimension in each value
_Call = Callable[[JitFunction, Sequence[Any]], Sequence[torch.Tensor]]
_LEGACY_LEVELS = 64


def over_batch(
    kernel: JitFunction, values: Sequence[Any], dims: Dims, size: int, call: _Call
) -> tuple[tuple[torch.Tensor, ...], tuple[int | None, ...]]:
    """The results and their dims. After the inputs, `values` may have what each result continues from, or None."""
    count = len(kernel.parsed.inputs)
    types = types_of(kernel.parsed, items_of(values[:count], dims[:count]))
    program = kernel.parsed.program(types)
    mapped = {name for name, dim in zip(program.inputs + program.results, dims, strict=False) if dim is not None}
    # Each value of a size has kernels of its own, and only an input can tell a program the size of the batch.
    if not mapped.isdisjoint(program.scalar_sizes) or mapped.isdisjoint(program.inputs):
        return each_item(lambda item: call(kernel, item), values, dims, size), (0,) * len(program.results)
    function = batching(kernel, types, mapped)
    assert function.batches
    _, inputs, results = function.batches

    def in_front(value: Any, dim: int | None, varies: bool) -> Any:
        if dim is not None:
            return value.movedim(dim, 0) if dim else value
        return value.expand(size, *value.shape) if varies and value is not None else value

    found = call(function, list(map(in_front, values, dims, inputs + results)))
    return tuple(found), tuple(0 if varies else None for varies in results)


def options_for(function: JitFunction, options: Options | None) -> Options | None:
    """Pinned knobs name the axes of the program for one item."""
    return without_pins(options) if options and function.batches else options


def items_of(values: Sequence[Any], dims: Dims) -> list[Any]:
    """Values with the type and the rank of one item."""
    return [x if dim is None else x.new_empty((0,) * (x.dim() - 1)) for x, dim in zip(values, dims, strict=True)]


def each_item(
    call: Callable[[list[Any]], Sequence[torch.Tensor]], values: Sequence[Any], dims: Dims, size: int
) -> tuple[torch.Tensor, ...]:
    """The results of a call for each item, stacked. An empty batch runs once, on zeros."""
    pairs = list(zip(values, dims, strict=True))
    if not size:
        zeros = [x if dim is None else x.sum(dim, dtype=x.dtype) for x, dim in pairs]
        return tuple(result[None][:0] for result in call(zeros))
    calls = [call([x if dim is None else x.select(dim, at) for x, dim in pairs]) for at in range(size)]
    return tuple(map(torch.stack, zip(*calls, strict=True)))


def is_legacy_batch(value: Any) -> bool:
    """Whether it comes from the vmap inside `torch.autograd`, which has no rules for other people's operators."""
    return isinstance(value, torch.Tensor) and torch._C._functorch.is_legacy_batchedtensor(value)


def over_legacy_batch(kernel: JitFunction, values: Sequence[Any], call: _Call) -> tuple[torch.Tensor, ...]:
    """Takes off the innermost batch."""

    def has(value: Any, level: int) -> bool:
        """PyTorch does not tell a tensor's levels, but uses the size that it is given only where one is missing."""
        return is_legacy_batch(value) and len({len(torch._remove_batch_dim(value, level, n, 0)) for n in (1, 2)}) == 1

    level = next(level for level in reversed(range(_LEGACY_LEVELS)) if any(has(x, level) for x in values))
    dims = [0 if has(x, level) else None for x in values]
    whole = [x if dim is None else torch._remove_batch_dim(x, level, 1, 0) for x, dim in zip(values, dims, strict=True)]
    results = zip(*over_batch(kernel, whole, dims, len(whole[dims.index(0)]), call), strict=True)
    return tuple(y if dim is None else torch._add_batch_dim(y, dim, level) for y, dim in results)
