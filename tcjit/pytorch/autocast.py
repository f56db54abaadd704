"""Under autocast, a parameter declared `float` takes 16-bit tensors, as PyTorch's own float32 operators do."""

from collections.abc import Sequence
from typing import Any

import torch

from tcjit.jit.function import JitFunction
from tcjit.lang.dtypes import DType
from tcjit.pytorch.checks import require_usable


def widened(kernel: JitFunction, inputs: Sequence[Any]) -> Sequence[Any]:
    if not torch._C._is_any_autocast_enabled():
        return inputs
    function, names = kernel.parsed.function, kernel.parsed.inputs

    def one(name: str, value: Any) -> Any:
        is_narrow = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
        if not is_narrow or function.declared_dtypes.get(name) is not DType.FLOAT32 or name in function.written_names:
            return value
        require_usable(name, value)
        return value.float() if not value.is_meta and torch.is_autocast_enabled(value.device.type) else value

    return [*map(one, names, inputs), *inputs[len(names) :]]
