"""Recording a call for autograd, and passing gradients back through it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from tcjit.errors import ArgumentError
from tcjit.jit.comprehension import outline
from tcjit.jit.derived import for_training, pass_back
from tcjit.jit.function import JitFunction, gradients_by_input
from tcjit.options.options import Options, without_pins
from tcjit.pytorch.batching import Dims, each_item, is_legacy_batch, options_for, over_batch
from tcjit.pytorch.updates import require_distinct, with_copies, written_back
from tcjit.pytorch.values import as_argument, as_tuple, types_of
from tcjit.runtime.arrays.tensors import is_plain, mode_probe, requires_gradients, tensors_in

Gradients = Sequence[torch.Tensor | None]
# Takes the inputs, whether each needs a gradient, and the results' gradients. Gives those of the inputs.
Pull = Callable[[Sequence[Any], Sequence[bool], Gradients], Gradients]

_MAX_REMEMBERED = 1024
NO_FORWARD_MODE = "cannot differentiate in forward mode: use backward(), or kernel.grad()"


def has_tangents(tensors: Sequence[torch.Tensor]) -> bool:
    """A batch cannot be asked, and is made in forward mode only to carry tangents."""
    duals = (is_legacy_batch(each) or forward_ad.unpack_dual(each).tangent is not None for each in tensors)
    return forward_ad._current_level >= 0 and any(duals)


def record(
    kernel: JitFunction, inputs: Sequence[Any], options: Options | None, device: Any
) -> tuple[torch.Tensor, ...]:
    if not (updated := kernel.updated):
        return _on_copies(kernel, list(map(as_argument, inputs)), options, device)
    require_updatable(kernel, inputs)
    require_distinct(inputs, updated)
    saved = with_copies(list(map(as_argument, inputs)), updated)  # the gradient needs the old values
    return tuple(written_back(_on_copies(kernel, saved, options, device), inputs, updated))


def _on_copies(
    kernel: JitFunction, inputs: Sequence[Any], options: Options | None, device: Any
) -> tuple[torch.Tensor, ...]:
    """It changes none of the inputs."""
    kernel = kernel if kernel.updated else _for_training(kernel, inputs, options)
    run: Callable[..., Any] = partial(_run_on_copies, kernel) if kernel.updated else kernel
    if keywords := _keywords(options, device):
        run = partial(run, **keywords)
    vmap, saved = partial(_batched, kernel, options, device), len(kernel.saves.statements) if kernel.saves else 0
    return _apply(_Rules(run, pull_for(kernel, options, device), vmap, bool(kernel.backward), saved), inputs)


def _run_on_copies(kernel: JitFunction, /, *inputs: Any, **keywords: Any) -> Any:
    return kernel(*with_copies(inputs, kernel.updated), **keywords)


def _batched(
    kernel: JitFunction, options: Options | None, device: Any, inputs: Sequence[Any], dims: Dims, size: int
) -> Any:
    return over_batch(kernel, inputs, dims, size, lambda f, x: _on_copies(f, x, options_for(f, options), device))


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
    """For any Python function. That has no program to add an index to, so `vmap` calls it for each item."""

    def vmap(values: Sequence[Any], dims: Dims, size: int) -> Any:
        return each_item(lambda item: recorded(run, pull, item, fills_zeros), values, dims, size), 0

    return _apply(_Rules(run, pull, vmap, fills_zeros), inputs)


@dataclass(slots=True)
class _Rules:
    run: Callable[..., Any]
    pull: Pull
    vmap: Callable[[Sequence[Any], Dims, int], Any]
    fills_zeros: bool  # whether `pull` gets zeros in place of None for a result that the loss does not use
    saved: int = 0  # so many of the last results of `run` go to `pull`, after the inputs


def _apply(rules: _Rules, inputs: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    function = _TransformedCall if torch._C._are_functorch_transforms_active() else _RecordedCall
    return function.apply(rules, *inputs)  # type: ignore[no-any-return]


def _save(ctx: Any, rules: _Rules, values: Sequence[Any]) -> None:
    ctx.set_materialize_grads(rules.fills_zeros)
    ctx.pull, ctx.numbers = rules.pull, [None if isinstance(each, torch.Tensor) else each for each in values]
    ctx.save_for_backward(*(each if isinstance(each, torch.Tensor) else None for each in values))


class _RecordedCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rules: _Rules, *inputs: Any) -> Any:
        results = as_tuple(rules.run(*inputs))
        if rules.saved:
            results, inputs = results[: -rules.saved], inputs + results[-rules.saved :]
        _save(ctx, rules, inputs)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        inputs = [
            number if saved is None else saved for saved, number in zip(ctx.saved_tensors, ctx.numbers, strict=True)
        ]
        return None, *ctx.pull(inputs, ctx.needs_input_grad[1:], gradients)


class _TransformedCall(_RecordedCall):
    """The form that torch.func needs, which takes longer to apply."""

    @staticmethod
    def forward(rules: _Rules, *inputs: Any) -> Any:  # type: ignore[override]
        return as_tuple(rules.run(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, inputs[0], inputs[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ArgumentError(f"a kernel {NO_FORWARD_MODE}")

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], rules: _Rules, *inputs: Any) -> Any:
        return rules.vmap(inputs, in_dims[1:], info.batch_size)


def _keywords(options: Options | None, device: Any) -> dict[str, Any]:
    return {name: value for name, value in (("options", options), ("device", device)) if value is not None}


def pull_for(kernel: JitFunction, options: Options | None, device: Any) -> Pull:
    keywords = _keywords(options and without_pins(options), device)
    if kernel.saves:
        return partial(_pull_derived, *kernel.saves, keywords)
    if kernel.batches and kernel.backward:
        return partial(_pull_batch, kernel, pull_for(kernel.batches.function, options, device))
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
    if kernel.compiler.shipped:
        given = {name: _as_exported(each) for name, each in given.items()}

    def run(gradient: JitFunction, own: Sequence[Any]) -> Sequence[Any]:
        return as_tuple(gradient(*inputs, *own, *values, **keywords))

    found = iter(pass_back(kernel, types, wrt, given, saved, run))
    return [_beside(next(found), each) if is_needed else None for each, is_needed in zip(inputs, needs, strict=True)]


def pull_by_hand(
    backward: Callable[..., Any], inputs: Sequence[Any], needs: Sequence[bool], gradients: Gradients
) -> Gradients:
    """`backward` gives a gradient for each input, or for each floating-point tensor among them."""
    found = as_tuple(backward(*inputs, *(each if each is None else _dense(each) for each in gradients)))
    real = [at for at, each in enumerate(inputs) if isinstance(each, torch.Tensor) and _has_gradient(each)]
    by_input = gradients_by_input(found, len(inputs), real)
    return [_beside(by_input[at], inputs[at]) if is_needed else None for at, is_needed in enumerate(needs)]


def _pull_batch(
    kernel: JitFunction, pull: Pull, inputs: Sequence[Any], needs: Sequence[bool], gradients: Gradients
) -> Gradients:
    """`pull` is written by hand, for one item. A Python function may do what `vmap` cannot, so it gets each in turn."""
    assert kernel.batches
    values, mapped = [*inputs, *gradients], kernel.batches.inputs
    dims = [0 if is_mapped else None for is_mapped in (*mapped, *(each is not None for each in gradients))]

    def for_item(*item: Any) -> tuple[torch.Tensor, ...]:
        found = zip(pull(item[: len(inputs)], needs, item[len(inputs) :]), item, needs, strict=False)
        return tuple(torch.zeros_like(x) if each is None else each for each, x, is_needed in found if is_needed)

    if kernel.backward_function:
        stacks = iter(torch.vmap(for_item, tuple(dims))(*values))
    else:
        stacks = iter(each_item(lambda item: for_item(*item), values, dims, len(inputs[dims.index(0)])))
    return [
        (next(stacks) if own else next(stacks).sum(0)) if is_needed else None
        for is_needed, own in zip(needs, mapped, strict=True)
    ]


def _has_gradient(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    """A sparse embedding or gather passes back a sparse gradient."""
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


def _as_exported(gradient: torch.Tensor) -> torch.Tensor:
    """A bundle's code takes a gradient that is laid out as a new array. Autograd also passes broadcasts and slices."""
    if gradient.is_contiguous() and not gradient.storage_offset():
        return gradient
    return gradient.clone(memory_format=torch.contiguous_format)


def _beside(gradient: torch.Tensor | None, tensor: torch.Tensor) -> torch.Tensor | None:
    return gradient if gradient is None or gradient.device == tensor.device else gradient.to(tensor.device)
