"""Where a call runs."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from tcjit.errors import PlacementError
from tcjit.lang.program import Program
from tcjit.runtime.arrays.view import View
from tcjit.runtime.call.arguments import Argument


def parse_device(device: Any, default_gpu: int = 0) -> int | None:
    """A GPU's number, or None for the CPU."""
    if isinstance(device, Integral) and not isinstance(device, bool):
        return int(device)
    match = re.fullmatch(r"(cpu)|cuda|(?:cuda:)?([0-9]{1,9})", str(device).strip().lower())
    if not match:
        raise PlacementError(f"unknown device {device!r}: use 'cpu', 'cuda', 'cuda:1' or a GPU's number")
    return None if match[1] else int(match[2] or default_gpu)


def choose_device(
    program: Program, inputs: Sequence[Argument | None], outputs: Sequence[View | None], device: Any
) -> int | None:
    on_gpus = {
        name: each.gpu
        for name, each in zip(program.inputs, inputs, strict=True)
        if isinstance(each, View) and each.gpu is not None
    }
    data = {
        name: ordinal
        for name, ordinal in on_gpus.items()
        if name not in program.index_tensors and name not in program.scalar_sizes
    }
    candidates = [*data.values(), *on_gpus.values(), *(out.gpu for out in outputs if out and out.gpu is not None)]
    if device is not None:
        return parse_device(device, candidates[0] if candidates else 0)
    for name, ordinal in data.items():
        if ordinal != candidates[0]:
            raise PlacementError(
                f"'{next(iter(data))}' is on GPU {candidates[0]} but '{name}' is on GPU {ordinal}:"
                f" move one of them, or pass device='cuda:{candidates[0]}' to have it copied"
            )
    return candidates[0] if candidates else None


def model_for_results(inputs: Sequence[Argument]) -> View | None:
    """The input whose library and device new results get."""
    arrays = [each for each in inputs if isinstance(each, View)]
    return min(arrays, key=lambda view: view.gpu is None, default=None)
