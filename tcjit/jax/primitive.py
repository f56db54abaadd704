"""The primitive that any kernel is to JAX: its results, its lowering and its rule for `vmap`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from tcjit.jax.calls import Call, prepare
from tcjit.jax.launch import Launch
from tcjit.jit import derived
from tcjit.jit.comprehension import Types
from tcjit.jit.function import JitFunction
from tcjit.options.options import Options, without_pins

Dims = Sequence[int | None]  # the batch's dimension in each operand

call_p = Primitive("tcjit")
call_p.multiple_results = True


def stage(function: JitFunction, types: Types, inputs: Sequence[Any], options: Options | None) -> list[Any]:
    call, operands = prepare(function, types, inputs, options)
    return list(call_p.bind(*operands, call=call))


def unpinned(call: Call) -> Options | None:
    """The options for a function that is derived from the call's."""
    return call.options and without_pins(call.options)


def result_types(*operands: Any, call: Call) -> list[Any]:
    bound, like = call.bind(operands), operands[0]
    placement = dict(sharding=like.sharding.update(spec=jax.P()), manual_axis_type=like.mat)
    found = map(bound.array_type, bound.program.results)
    return [jax.core.ShapedArray(shape, dtype.numpy, **placement) for shape, dtype in found]


def in_front(value: Any, dim: int | None, size: int) -> Any:
    return jnp.broadcast_to(value, (size, *jnp.shape(value))) if dim is None else jnp.moveaxis(value, dim, 0)


def for_batch(
    call: Call, operands: Sequence[Any], dims: Dims, size: int, mapped: Sequence[str]
) -> tuple[Call, list[Any], list[int | None]]:
    """The call and the operands for a batch of the `mapped` inputs, and its dimension in each result."""
    function = derived.batching(call.function, call.types, mapped)
    assert function.batches
    varies = dict(zip(call.program.inputs, function.batches.inputs, strict=True))
    triples = zip(call.operands, operands, dims, strict=True)
    moved = [in_front(x, dim, size) if varies[name] else x for name, x, dim in triples]
    places = [0 if each else None for each in function.batches.results]
    return *prepare(function, None, call.inputs(moved), unpinned(call)), places


def batch_size(values: Sequence[Any], dims: Dims) -> int:
    return next(int(x.shape[dim]) for x, dim in zip(values, dims, strict=True) if dim is not None)


def _vmap(operands: Sequence[Any], dims: Dims, *, call: Call) -> tuple[Any, Dims]:
    mapped = [name for name, dim in zip(call.operands, dims, strict=True) if dim is not None]
    whole, moved, places = for_batch(call, operands, dims, batch_size(operands, dims), mapped)
    return call_p.bind(*moved, call=whole), places


def _first_gpu() -> int:
    """The one to compile for. It decides how much workspace XLA sets aside."""
    return int(jax.local_devices(backend="cuda")[0].local_hardware_id)


def _as_callback(is_gpu: bool, *operands: Any, call: Call) -> Any:
    bound, program = call.bind(list(map(jax.typeof, operands))), call.program
    launch = Launch(call.function.compiler, bound, call.options, _first_gpu() if is_gpu else None)
    outputs = [jax.ShapeDtypeStruct(shape, dtype.numpy) for shape, dtype in map(bound.array_type, program.results)]
    outputs += [jax.ShapeDtypeStruct((launch.workspace_bytes,), np.uint8)] if launch.workspace_bytes else []
    aliases = {call.operands.index(name): program.results.index(name) for name in program.updated}
    return buffer_callback(launch, outputs, input_output_aliases=aliases)(*operands)[: len(program.results)]


call_p.def_impl(partial(xla.apply_primitive, call_p))
call_p.def_abstract_eval(result_types)
batching.primitive_batchers[call_p] = _vmap
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(call_p, mlir.lower_fun(partial(_as_callback, _platform == "cuda")), _platform)
