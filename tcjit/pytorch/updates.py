"""An update in place as a function of copies, which autograd and the transforms can follow, and then `copy_`."""

from collections.abc import Sequence
from typing import Any

import torch

Updated = Sequence[tuple[int, int]]  # positions among the results, and among the inputs


def with_copies(inputs: Sequence[Any], updated: Updated) -> list[Any]:
    positions = [at for _, at in updated]
    return [x.clone(memory_format=torch.contiguous_format) if at in positions else x for at, x in enumerate(inputs)]


def written_back(results: Sequence[torch.Tensor], inputs: Sequence[Any], updated: Updated) -> list[torch.Tensor]:
    done = list(results)
    for place, at in updated:
        done[place] = inputs[at].copy_(results[place])
    return done
