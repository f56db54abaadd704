"""What PyTorch is doing around a call. Unlike its neighbours, this module does not import PyTorch."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from tcjit.runtime.arrays.tensors import is_opaque, mode_probe

_is_dynamo_compiling: Callable[[], bool] = bool


def _has_torch() -> bool:
    global _is_dynamo_compiling
    if _is_dynamo_compiling is bool:
        if "torch" not in sys.modules:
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
