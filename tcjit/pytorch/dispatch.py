"""Calls that PyTorch has to know about."""

from collections.abc import Sequence
from typing import Any

from tcjit.errors import ArgumentError
from tcjit.kernel import Kernel
from tcjit.options.options import Options
from tcjit.pytorch.autograd import as_tuple, record
from tcjit.pytorch.probes import is_traced, requires_gradients


def dispatch(kernel: Kernel, inputs: Sequence[Any], out: Any, options: Options | None, device: Any) -> tuple[Any, ...]:
    if out is not None and requires_gradients([*inputs, *as_tuple(out)]):
        raise ArgumentError(
            f"{kernel.name} cannot pass gradients back through out=: leave it away, or call under torch.no_grad()"
        )
    if out is None and not any(map(is_traced, inputs)):
        return record(kernel, inputs, options, device)
    from tcjit.pytorch.operator import call_compiled  # registering the operator takes a while

    return as_tuple(call_compiled(kernel, inputs, out, options=options, device=device))
