"""Whether a call may use PyTorch's tensors by address, unseen by it. Errors continue "cannot use this argument: "."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from tcjit.errors import ArgumentError

_is_dynamo_compiling: Callable[[], bool] = bool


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


def mark_written(array: Any) -> Any:
    """Autograd must know when a tensor that it saved has been overwritten."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        torch._C._increment_version((array,))
    return array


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
    """The tensor, or a copy if PyTorch only notes that it is negated, conjugated or zero."""
    require_dense(tensor)
    tensor = sys.modules["torch"]._C._functorch.unwrap_if_dead(tensor)
    if is_opaque(tensor):
        kind = "meta tensor" if tensor.is_meta else type(tensor).__name__
        raise ArgumentError(f"it is a {kind} with no memory of its own; pass a plain tensor, outside any transform")
    require_storage(tensor)
    return tensor.clone() if tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor() else tensor


def _has_torch() -> bool:
    global _is_dynamo_compiling
    if _is_dynamo_compiling is bool:
        if not sys.modules.get("torch"):
            return False
        _is_dynamo_compiling = sys.modules["torch"].compiler.is_dynamo_compiling
    return True


# As torch.compiler.assume_constant_result does. Tracing it would walk sys.modules, which can grow meanwhile.
vars(_has_torch)["_dynamo_marked_constant"] = True


def is_compiling() -> bool:
    """Whether torch.compile is tracing the caller."""
    return _has_torch() and _is_dynamo_compiling()


def tensors_in(arrays: Sequence[Any]) -> list[Any]:
    kind = getattr(sys.modules.get("torch"), "Tensor", ())
    return [x for x in arrays if isinstance(x, kind)]


def requires_gradients(arrays: Sequence[Any]) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.is_grad_enabled() and torch._C._any_requires_grad(*arrays))


def is_intercepted() -> bool:
    """Whether a mode or a tracer expects to see every operator. A default device is a mode that does not."""
    torch = sys.modules["torch"]
    if torch._C._is_torch_function_mode_enabled():
        modes = torch.overrides._get_current_function_mode_stack()
        if any(type(mode).__module__ != "torch.utils._device" for mode in modes):
            return True
    before_dispatch = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing() or before_dispatch)


def is_plain(tensor: Any) -> bool:
    """Whether it has memory of its own, and a class that overrides no operator."""
    torch = sys.modules["torch"]
    overrides = type(tensor) is not torch.Tensor and (
        type(tensor).__torch_function__ is not torch._C._disabled_torch_function_impl
    )
    return not overrides and not is_opaque(tensor)


def is_watched(arrays: Sequence[Any]) -> bool:
    """Whether PyTorch may have to know about a call on these arrays."""
    if requires_gradients(arrays):
        return True
    if not (tensors := tensors_in(arrays)):
        return False
    return mode_probe()() or sys.modules["torch"]._C._is_any_autocast_enabled() or not all(map(is_plain, tensors))
