"""Recording a call for autograd, and passing gradients back through it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from tcjit.errors import ArgumentError
from tcjit.jit.comprehension import Comprehension, Types, outline
from tcjit.jit.derived import derive, for_training
from tcjit.jit.function import JitFunction
from tcjit.lang.check.function import InputType
from tcjit.options.options import Options, without_pins
from tcjit.pytorch.batching import each_item
from tcjit.pytorch.updates import with_copies, written_back
from tcjit.runtime.arrays.tensors import is_plain, mode_probe, requires_gradients, tensors_in
from tcjit.runtime.arrays.view import dtype_named
from tcjit.runtime.call.arguments import input_type, read_argument
from tcjit.support.messages import counted

Gradients = Sequence[torch.Tensor | None]
# Takes the inputs, whether each needs a gradient, and the results' gradients. Gives those of the inputs.
Pull = Callable[[Sequence[Any], Sequence[bool], Gradients], Gradients]

_MAX_REMEMBERED = 1024
NO_FORWARD_MODE = "cannot differentiate in forward mode: use backward(), or kernel.grad()"
NUMBERS = bool, int, float, complex, torch.SymBool, torch.SymInt, torch.SymFloat


@dataclass(frozen=True)
class Boxed:
    """A Python float or complex number that travels through a graph as a tensor on the host."""

    tensor: torch.Tensor


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, list | tuple) else (results,)


def types_of(parsed: Comprehension, values: Sequence[Any]) -> Types:
    """Tensors and numbers may be symbolic."""

    def type_of(name: str, value: Any) -> InputType:
        if isinstance(value, torch.Tensor):
            return InputType(dtype_named(str(value.dtype).removeprefix("torch.")), value.dim())
        if isinstance(value, Boxed):
            value = 1j if value.tensor.is_complex() else 1.0
        sample = {torch.SymBool: True, torch.SymInt: 1, torch.SymFloat: 1.0}.get(type(value), value)
        return input_type(read_argument(name, sample))

    return None if parsed.declared else tuple(map(type_of, parsed.inputs, values))


def as_argument(value: Any) -> Any:
    """Other libraries' arrays become tensors, so that the results are tensors too."""
    if isinstance(value, (torch.Tensor, np.generic, *NUMBERS)):
        return value
    if isinstance(value, np.ndarray):
        is_shareable = value.flags.writeable and min(value.strides, default=0) >= 0
        return torch.from_numpy(value if is_shareable else value.copy())
    return torch.utils.dlpack.from_dlpack(value) if hasattr(value, "__dlpack__") else value


def record(
    kernel: JitFunction, inputs: Sequence[Any], options: Options | None, device: Any
) -> tuple[torch.Tensor, ...]:
    run, pull = partial(kernel, **_keywords(options, device)), pull_for(kernel, options, device)
    if not (updated := kernel.updated):
        inputs = list(map(as_argument, inputs))
        if (forward := _for_training(kernel, inputs, options)).saves:
            run, pull = partial(forward, **_keywords(options, device)), pull_for(forward, options, device)
            return _SavingCall.apply(run, pull, len(forward.saves.statements), *inputs)  # type: ignore[no-any-return]
        return recorded(run, pull, inputs, bool(kernel.backward))
    require_updatable(kernel, inputs)
    saved = with_copies(list(map(as_argument, inputs)), updated)  # the gradient needs the old values
    results = recorded(lambda *given: run(*with_copies(given, updated)), pull, saved, bool(kernel.backward))
    return tuple(written_back(results, inputs, updated))


def _for_training(kernel: JitFunction, inputs: Sequence[Any], options: Options | None) -> JitFunction:
    if mode_probe()() or not all(map(is_plain, tensors_in(inputs))):
        return kernel
    known, parsed = kernel.compiler.recorded, kernel.parsed
    key = options.key if options else None, *[_kind(each) for each in inputs]
    if key not in known:
        if len(known) > _MAX_REMEMBERED:
            known.clear()
        wrt = [name for name, each in zip(parsed.inputs, inputs, strict=True) if requires_gradients([each])]
        known[key] = for_training(kernel, list(map(outline, parsed.inputs, inputs)), wrt, options)
    return known[key]  # type: ignore[no-any-return]


def _kind(value: Any) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.requires_grad
    return type(value), isinstance(value, int) and value.bit_length()


def require_updatable(kernel: JitFunction, inputs: Sequence[Any]) -> None:
    for _, at in kernel.updated:
        problem, tensor = f"'{kernel.parsed.inputs[at]}' is updated in place", inputs[at]
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentError(f"{problem}, so it must be a tensor in a call that PyTorch records or traces")
        if any(stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True)):
            raise ArgumentError(f"{problem}, but is broadcast, so its elements share memory; pass a copy")


def recorded(run: Callable[..., Any], pull: Pull, inputs: Sequence[Any], fills_zeros: bool) -> tuple[torch.Tensor, ...]:
    """With `fills_zeros`, `pull` gets zeros in place of None for a result that the loss does not use."""
    function = _TransformedCall if torch._C._are_functorch_transforms_active() else _RecordedCall
    return function.apply(run, pull, fills_zeros, *inputs)  # type: ignore[no-any-return]


def _save(ctx: Any, pull: Pull, fills_zeros: bool, *inputs: Any) -> None:
    ctx.set_materialize_grads(fills_zeros)
    ctx.pull, ctx.numbers = pull, [None if isinstance(each, torch.Tensor) else each for each in inputs]
    ctx.save_for_backward(*(each if isinstance(each, torch.Tensor) else None for each in inputs))


class _RecordedCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], pull: Pull, fills_zeros: bool, *inputs: Any) -> Any:
        _save(ctx, pull, fills_zeros, *inputs)
        return as_tuple(run(*inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        inputs = [
            number if saved is None else saved for saved, number in zip(ctx.saved_tensors, ctx.numbers, strict=True)
        ]
        return None, None, None, *ctx.pull(inputs, ctx.needs_input_grad[3:], gradients)


class _SavingCall(_RecordedCall):
    """So many of the last results of `run` go to `pull`, after the inputs."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], pull: Pull, count: int, *inputs: Any) -> Any:
        results = run(*inputs)
        _save(ctx, pull, False, *inputs, *results[-count:])
        return results[:-count]


class _TransformedCall(_RecordedCall):
    """The form that torch.func needs, which takes longer to apply."""

    @staticmethod
    def forward(run: Callable[..., Any], _pull: Pull, _fills_zeros: bool, *inputs: Any) -> Any:  # type: ignore[override]
        return as_tuple(run(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, *inputs[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ArgumentError(f"a kernel {NO_FORWARD_MODE}")

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *values: Any) -> Any:
        run, pull, fills_zeros, *inputs = values
        return each_item(lambda item: recorded(run, pull, item, fills_zeros), inputs, in_dims[3:], info.batch_size), 0


def _keywords(options: Options | None, device: Any) -> dict[str, Any]:
    return {name: value for name, value in (("options", options), ("device", device)) if value is not None}


def pull_for(kernel: JitFunction, options: Options | None, device: Any) -> Pull:
    keywords = _keywords(options and without_pins(options), device)
    if kernel.saves:
        return partial(_pull_derived, *kernel.saves, keywords)
    if kernel.backward_function:
        return partial(pull_by_hand, partial(kernel.backward, **keywords))
    return partial(pull_by_hand, kernel.backward) if kernel.backward else partial(_pull_derived, kernel, (), keywords)


def _pull_derived(
    kernel: JitFunction,
    saved: Sequence[int],
    keywords: dict[str, Any],
    arguments: Sequence[Any],
    needs: Sequence[bool],
    gradients: Gradients,
) -> Gradients:
    parsed = kernel.parsed
    inputs, values = arguments[: len(parsed.inputs)], arguments[len(parsed.inputs) :]
    if torch.is_grad_enabled():  # a second derivative has to see how they follow from the inputs
        saved, values = (), ()
    types = types_of(parsed, inputs)
    pairs = zip(parsed.program(types).results, gradients, strict=True)
    given = {name: _dense(each) for name, each in pairs if each is not None and _has_gradient(each)}
    wrt = [name for name, is_needed in zip(parsed.inputs, needs, strict=True) if is_needed]
    if not given or not wrt:
        return [None] * len(inputs)
    found = iter(
        as_tuple(derive(kernel, types, wrt, list(given), saved)(*inputs, *given.values(), *values, **keywords))
    )
    return [_beside(next(found), each) if is_needed else None for each, is_needed in zip(inputs, needs, strict=True)]


def pull_by_hand(
    backward: Callable[..., Any], inputs: Sequence[Any], needs: Sequence[bool], gradients: Gradients
) -> Gradients:
    """`backward` gives a gradient for each input, or for each floating-point tensor among them."""
    found = as_tuple(backward(*inputs, *(each if each is None else _dense(each) for each in gradients)))
    real = [at for at, each in enumerate(inputs) if isinstance(each, torch.Tensor) and _has_gradient(each)]
    if len(found) not in (len(inputs), len(real)):
        expected = counted(len(inputs), "gradient")
        raise ArgumentError(f"the backward function must give {expected}, one for each input, but gave {len(found)}")
    by_input = dict(zip(range(len(inputs)) if len(found) == len(inputs) else real, found, strict=True))
    return [_beside(by_input[at], inputs[at]) if is_needed else None for at, is_needed in enumerate(needs)]


def _has_gradient(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    """A sparse embedding or gather passes back a sparse gradient."""
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


def _beside(gradient: torch.Tensor | None, tensor: torch.Tensor) -> torch.Tensor | None:
    return gradient if gradient is None or gradient.device == tensor.device else gradient.to(tensor.device)
