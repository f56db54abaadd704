"""Whether a PyTorch tensor may be used by its address alone. Errors continue "cannot use this argument: "."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from tcjit.errors import ArgumentError


@cache
def mode_probe() -> Callable[[], Any]:
    """Tells whether any mode, tracer or transform is active. Every warm call asks, so names are looked up once."""
    torch = sys.modules["torch"]
    dispatch_modes, function_modes = torch._C._len_torch_dispatch_stack, torch._C._is_torch_function_mode_enabled
    tracer, transforms = torch._C._is_tracing, torch._C._are_functorch_transforms_active
    forward_ad, python_dispatch = torch.autograd.forward_ad, torch.utils._python_dispatch
    return lambda: (
        dispatch_modes()
        or function_modes()
        or tracer()
        or transforms()
        or forward_ad._current_level >= 0
        or python_dispatch._is_in_torch_dispatch_mode  # those before dispatch too
    )


def is_opaque(tensor: Any) -> bool:
    """Whether only PyTorch's dispatcher can get at its values, if it has any."""
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return True
    return bool(tensor.is_meta or torch._is_functional_tensor(tensor) or not torch._C._has_storage(tensor))


def require_dense(tensor: Any) -> None:
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
        raise ArgumentError(f"it is a {'nested' if tensor.is_nested else tensor.layout} tensor; pass a dense one")
    if not (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
        raise ArgumentError(f"it is on {tensor.device}; pass a tensor on cpu or cuda")


def require_storage(tensor: Any) -> None:
    """A storage can be resized under its tensors, as sharding and offloading do."""
    if not tensor.numel():
        return
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed, held = (tensor.storage_offset() + last + 1) * tensor.itemsize, tensor.untyped_storage().nbytes()
    if held < needed:
        raise ArgumentError(f"its storage was freed or shrunk: it has {held} bytes, and the tensor needs {needed}")


def in_memory(tensor: Any) -> Any:
    """The tensor, or a copy if PyTorch only notes that it is negated or zero."""
    require_dense(tensor)
    tensor = sys.modules["torch"]._C._functorch.unwrap_if_dead(tensor)
    if is_opaque(tensor):
        kind = "meta tensor" if tensor.is_meta else type(tensor).__name__
        raise ArgumentError(f"it is a {kind} with no memory of its own; pass a plain tensor, outside any transform")
    require_storage(tensor)
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor
