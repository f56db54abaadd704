"""An update in place as a function of copies, which autograd and the transforms can follow, and then `copy_`."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch

from tcjit.errors import ArgumentError
from tcjit.runtime.arrays.tensors import is_intercepted, is_plain
from tcjit.runtime.call.arguments import SHARED_RESULTS

Updated = Sequence[tuple[int, int]]  # positions among the results, and among the inputs


def require_distinct(inputs: Sequence[Any], updated: Updated) -> None:
    """The copies would hide that two updates have one target. torch.compile traces this function."""
    if any(x is y or _start_together(x, y) for x, y in combinations([inputs[at] for _, at in updated], 2)):
        raise ArgumentError(f"the call {SHARED_RESULTS}")


def _start_together(x: torch.Tensor, y: torch.Tensor) -> bool:
    if torch.compiler.is_dynamo_compiling() or is_intercepted() or not all(is_plain(z) and z.numel() for z in (x, y)):
        return False
    return bool((x.device, x.data_ptr()) == (y.device, y.data_ptr()))


def with_copies(inputs: Sequence[Any], updated: Updated) -> list[Any]:
    positions = [at for _, at in updated]
    return [x.clone(memory_format=torch.contiguous_format) if at in positions else x for at, x in enumerate(inputs)]


def written_back(results: Sequence[torch.Tensor], inputs: Sequence[Any], updated: Updated) -> list[torch.Tensor]:
    done = list(results)
    for place, at in updated:
        done[place] = inputs[at].copy_(results[place])
    return done
