"""Refusing tensors before PyTorch's own operators get them, which would crash or fail in other words."""

import torch

from tcjit.runtime.arrays.tensors import is_opaque, require_dense, require_storage
from tcjit.runtime.call.arguments import about_argument


def require_usable(name: str, tensor: torch.Tensor) -> None:
    with about_argument(name):
        require_dense(tensor)
        if not is_opaque(tensor) and not torch._C._is_tracing():  # where lengths are tensors
            require_storage(tensor)
