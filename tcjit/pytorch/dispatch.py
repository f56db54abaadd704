"""Calls that PyTorch has to know about."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._C._functorch import TransformType

from tcjit.errors import ArgumentError, Error
from tcjit.jit.comprehension import outline
from tcjit.jit.function import JitFunction
from tcjit.options.options import Options
from tcjit.pytorch.autocast import widened
from tcjit.pytorch.autograd import NO_FORWARD_MODE, has_tangents, record, require_updatable
from tcjit.pytorch.batching import is_legacy_batch, options_for, over_legacy_batch
from tcjit.pytorch.checks import require_usable
from tcjit.pytorch.values import NUMBERS, Boxed, as_argument, as_tuple
from tcjit.runtime.arrays.tensors import is_intercepted, is_plain, mode_probe, requires_gradients, tensors_in
from tcjit.runtime.call.arguments import read_argument


def dispatch(
    kernel: JitFunction, inputs: Sequence[Any], out: Any, options: Options | None, device: Any
) -> tuple[Any, ...]:
    inputs = widened(kernel, inputs)
    tensors = tensors_in(inputs if out is None else [*inputs, *as_tuple(out)])
    is_recorded = requires_gradients(tensors)
    if out is not None and is_recorded:
        raise ArgumentError(
            f"{kernel.name} cannot pass gradients back through out=: leave it out, or call under torch.no_grad()"
        )
    if mode_probe()() or not all(map(is_plain, tensors)):
        transforms = {each.key() for each in torch._C._functorch.get_interpreter_stack() or ()}
        is_traced_batch = transforms == {TransformType.Vmap} and is_intercepted()  # torch.export needs the operator
        if transforms and out is None and TransformType.Functionalize not in transforms and not is_traced_batch:
            return record(kernel, inputs, options, device)
        _require_supported(kernel, tensors, transforms)
        if out is None and any(map(is_legacy_batch, inputs)):
            return over_legacy_batch(
                kernel, inputs, lambda f, given: dispatch(f, given, None, options_for(f, options), device)
            )
        if transforms or is_intercepted() or not all(map(is_plain, tensors)):
            return _through_operator(kernel, inputs, out, options, device)
    return record(kernel, inputs, options, device) if is_recorded else kernel.execute(inputs, out, options, device)


def _require_supported(kernel: JitFunction, tensors: Sequence[torch.Tensor], transforms: set[Any]) -> None:
    if TransformType.Jvp in transforms or has_tangents(tensors):
        raise ArgumentError(f"{kernel.name} {NO_FORWARD_MODE}")
    if TransformType.Functionalize in transforms and TransformType.Grad in transforms:
        raise ArgumentError(f"{kernel.name} cannot be differentiated under torch.func.functionalize: use kernel.grad()")


def _for_operator(value: Any, is_typed: bool) -> Any:
    """NumPy's doubles are Python numbers too, and would lose their type among a graph's numbers."""
    if isinstance(value, np.generic) and is_typed:
        return value.item()
    return torch.as_tensor(value, device="cpu") if isinstance(value, np.float64 | np.complex128) else as_argument(value)


def _through_operator(
    kernel: JitFunction, inputs: Sequence[Any], out: Any, options: Options | None, device: Any
) -> tuple[Any, ...]:
    from tcjit.pytorch.operator import call_operator  # registering the operator takes a while

    require_updatable(kernel, inputs)
    parsed, outs = kernel.parsed, () if out is None else as_tuple(out)
    pairs, typed = zip(parsed.inputs, inputs, strict=True), parsed.function.declared_dtypes
    inputs = [_for_operator(x, name in typed) for name, x in pairs]
    for name, value in [*zip(parsed.inputs, inputs, strict=True), *(("out=", each) for each in tensors_in(outs))]:
        if isinstance(value, torch.Tensor):
            require_usable(name, value)
        elif not isinstance(value, (Boxed, *NUMBERS)):
            read_argument(name, value)
    tensors = tensors_in([*inputs, *outs])
    if any(x.is_meta for x in tensors) and not is_intercepted():  # no real call will check these
        parsed.bind(list(map(outline, parsed.inputs, inputs)))
    try:
        return as_tuple(call_operator(kernel, inputs, out, options=options, device=device))
    except Exception as failure:
        classes = [type(x) for x in tensors if not is_plain(x) and type(x) is not torch.Tensor]
        foreign = [each.__name__ for each in classes if not each.__module__.startswith("torch._subclasses")]
        if isinstance(failure, Error) or not foreign:
            raise
        message = f"{kernel.name} cannot take a {foreign[0]}, which does not pass operators on; pass a plain tensor"
        raise ArgumentError(message) from failure
