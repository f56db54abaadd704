"""What PyTorch is doing around a call. Unlike its neighbours, this module does not import PyTorch."""

import sys
from collections.abc import Sequence
from typing import Any


def is_compiling() -> bool:
    """Whether torch.compile is tracing the caller."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def is_traced(array: Any) -> bool:
    """Whether it is a tensor whose class takes over its operations, as those that PyTorch traces with do."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(array, torch.Tensor) and array.layout is torch.strided):
        return False
    return type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def requires_gradients(arrays: Sequence[Any]) -> bool:
    torch = sys.modules.get("torch")
    return bool(
        torch and torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in arrays)
    )


def has_tangents(arrays: Sequence[Any]) -> bool:
    """Whether any is a dual tensor of forward-mode differentiation."""
    if not is_in_forward_mode():
        return False
    torch = sys.modules["torch"]
    tensors = (x for x in arrays if isinstance(x, torch.Tensor))
    return any(torch.autograd.forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def is_in_forward_mode() -> bool:
    return getattr(sys.modules.get("torch.autograd.forward_ad"), "_current_level", -1) >= 0


def is_watched(arrays: Sequence[Any]) -> bool:
    """Whether a call on these arrays has to go through autograd, torch.func or the operator."""
    if not (torch := sys.modules.get("torch")):
        return False
    is_wrapped = any(isinstance(x, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(x) for x in arrays)
    is_transformed = is_wrapped and torch._C._are_functorch_transforms_active()
    return is_transformed or requires_gradients(arrays) or any(map(is_traced, arrays))
