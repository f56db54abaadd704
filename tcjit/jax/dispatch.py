"""Calls on JAX's tracers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import tcjit.jax.derivatives  # noqa: F401 (it gives the primitive its derivatives)
from tcjit.errors import ArgumentError
from tcjit.jax.calls import traced_number, with_constants
from tcjit.jax.primitive import stage
from tcjit.jit.comprehension import Described, Placeholder, Types, outline
from tcjit.jit.function import JitFunction, gradients_by_input
from tcjit.lang.binding import require_rank
from tcjit.options.options import Options, without_pins
from tcjit.runtime.arrays.tracers import has_tracers, is_jax_array, is_traced_number
from tcjit.runtime.call.arguments import check_dtypes


def dispatch(
    kernel: JitFunction, inputs: Sequence[Any], out: Any, options: Options | None, device: Any
) -> tuple[Any, ...]:
    if out is not None:
        raise ArgumentError(f"{kernel.name} takes no out= under jax.jit, grad or vmap: use the result that it returns")
    if device is not None:
        raise ArgumentError(f"{kernel.name} takes no device= under jax.jit, grad or vmap: place it with jax.device_put")
    names = kernel.parsed.inputs
    described = list(map(outline, names, inputs))
    types = kernel.parsed.types(described)
    program = kernel.parsed.program(types)
    check_dtypes(program, list(map(_as_checked, described)))
    for name, each in zip(names, described, strict=True):
        require_rank(program, name, each.shape)
    inputs = [
        traced_number(name, x, program.as_written(name).dtype) if is_traced_number(x) else x
        for name, x in zip(names, inputs, strict=True)
    ]
    if kernel.backward:
        return tuple(_with_own_backward(kernel, types, inputs, options))
    return tuple(stage(kernel, types, with_constants(program, inputs), options))


def _as_checked(argument: Described) -> Described:
    """A number fits any type that can hold it."""
    return Placeholder(()) if isinstance(argument, Placeholder) and argument.is_number else argument


def _with_own_backward(kernel: JitFunction, types: Types, inputs: Sequence[Any], options: Options | None) -> list[Any]:
    """`backward` gives a gradient for each input, or for each floating-point array among them."""
    program, traced = kernel.parsed.program(types), [at for at, each in enumerate(inputs) if has_tracers([each])]
    constants = [None if at in traced else each for at, each in enumerate(inputs)]
    keywords = {"options": without_pins(options)} if options and kernel.backward_function else {}

    def all_inputs(values: Sequence[Any]) -> list[Any]:
        return list((dict(enumerate(constants)) | dict(zip(traced, values, strict=True))).values())

    @jax.custom_vjp
    def call(*values: Any) -> list[Any]:
        return stage(kernel, types, with_constants(program, all_inputs(values)), options)

    def pull(values: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        given = all_inputs(values)
        gradients = [
            jnp.zeros(each.shape, program.as_written(name).dtype.numpy)
            if each.dtype == jax.dtypes.float0
            else jnp.conj(each)
            for name, each in zip(program.results, cotangents, strict=True)
        ]
        found = kernel.backward(*given, *gradients, **keywords)
        found = found if isinstance(found, list | tuple) else [found]
        real = [at for at, each in enumerate(given) if _has_gradient(each)]
        by_input = gradients_by_input(found, len(given), real)
        return tuple(jnp.conj(by_input[at]) if at in real and by_input[at] is not None else None for at in traced)

    call.defvjp(lambda *values: (call(*values), values), pull)
    return list(call(*(inputs[at] for at in traced)))


def _has_gradient(value: Any) -> bool:
    return (is_jax_array(value) or bool(getattr(value, "shape", ()))) and jnp.issubdtype(value.dtype, jnp.inexact)
