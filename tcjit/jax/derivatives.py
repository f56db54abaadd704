"""How JAX differentiates a call.

JAX asks for the results' tangents, and transposes their computation to get gradients. So the tangents have a primitive
of their own, whose transpose is the derived gradient. Forward mode runs it as it is, as the gradient of that gradient.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tcjit.jax.calls import Call, can_hold
from tcjit.jax.primitive import Dims, batch_size, call_p, for_batch, in_front, result_types, stage, unpinned
from tcjit.jit.derived import derive, for_training, pass_back
from tcjit.jit.function import JitFunction
from tcjit.lang.gradient import differentiable

# It takes the call's operands, the values of its `saved` statements, and the tangents of the inputs `wrt`.
# It gives the tangents of the floating-point results.
tangents_p = Primitive("tcjit_tangents")
tangents_p.multiple_results = True


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0


def _inexact(values: Sequence[Any]) -> list[Any]:
    return [each for each in values if jnp.issubdtype(each.dtype, jnp.inexact)]


def _with_saved_values(call: Call, operands: Sequence[Any], wrt: Sequence[str]) -> tuple[list[Any], tuple[int, ...]]:
    """The results, followed by the values of some statements that pay for the gradient, and those statements."""
    if not call.function.saves:
        forward = for_training(
            call.function, call.described(list(map(jax.typeof, operands))), wrt, call.options, types=call.types
        )
        program = forward.parsed.program(None) if forward.saves else call.program
        if forward.saves and all(can_hold(program.as_written(name).dtype) for name in program.results):
            return stage(forward, None, call.inputs(operands), call.options), forward.saves.statements
    return list(call_p.bind(*operands, call=call)), ()


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[list[Any], list[Any]]:
    moving = {name: each for name, each in zip(call.operands, tangents, strict=True) if _moves(each)}
    wrt, count = tuple(moving), len(call.program.results)
    values, saved = _with_saved_values(call, operands, wrt)
    results, of = values[:count], differentiable(call.program, call.program.results)
    found = {}
    if wrt and of:
        made = tangents_p.bind(*operands, *values[count:], *moving.values(), call=call, wrt=wrt, saved=saved)
        found = dict(zip(of, made, strict=True))
    zeros = (ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results)
    return results, [found.get(name, zero) for name, zero in zip(call.program.results, zeros, strict=True)]


def _transpose(
    cotangents: Sequence[Any], *arguments: Any, call: Call, wrt: tuple[str, ...], saved: tuple[int, ...]
) -> list[Any]:
    """A derived gradient follows PyTorch's convention for complex numbers, which is the conjugate of JAX's."""
    count, program = len(call.operands), call.program
    pairs = zip(differentiable(program, program.results), cotangents, strict=True)
    given = {name: jnp.conj(each) for name, each in pairs if _moves(each)}
    wanted = [name for name, each in zip(wrt, arguments[-len(wrt) :], strict=True) if ad.is_undefined_primal(each)]

    def run(gradient: JitFunction, own: Sequence[Any]) -> list[Any]:
        inputs = [*call.inputs(arguments[:count]), *own, *arguments[count : -len(wrt)]]
        return stage(gradient, None, inputs, unpinned(call))

    found = {}
    if given and wanted:
        made = pass_back(call.function, call.types, wanted, given, saved, run)
        found = dict(zip(wanted, map(jnp.conj, made), strict=True))
    return [None] * (len(arguments) - len(wrt)) + [found.get(name) for name in wrt]


def _tangent_types(*arguments: Any, call: Call, **_: Any) -> list[Any]:
    return _inexact(result_types(*arguments[: len(call.operands)], call=call))


def _push(*arguments: Any, call: Call, wrt: tuple[str, ...], **_: Any) -> list[Any]:
    """The gradient is linear in the results' gradients, so any values will do for those."""
    operands, gradient = arguments[: len(call.operands)], derive(call.function, call.types, wrt)
    inputs = call.inputs(operands)
    zeros = [jnp.zeros(each.shape, each.dtype) for each in _tangent_types(*map(jax.typeof, operands), call=call)]
    pushing = derive(gradient, None, gradient.parsed.inputs[len(inputs) :])
    return stage(pushing, None, [*inputs, *zeros, *arguments[-len(wrt) :]], unpinned(call))


def _jvp_of_tangents(arguments: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
    moving = [at for at, each in enumerate(tangents) if _moves(each)]

    def push(*values: Any) -> list[Any]:
        changed = dict(enumerate(arguments)) | dict(zip(moving, values, strict=True))
        return _push(*changed.values(), **parameters)

    return jax.jvp(push, [arguments[at] for at in moving], [tangents[at] for at in moving])


def _vmap_of_tangents(arguments: Sequence[Any], dims: Dims, *, call: Call, wrt: tuple[str, ...], **_: Any) -> Any:
    """It has to stay this primitive, which JAX may yet transpose. So an input has the batch if its tangent does."""
    count, size = len(call.operands), batch_size(arguments, dims)
    tangents = list(zip(wrt, arguments[-len(wrt) :], dims[-len(wrt) :], strict=True))
    named = [*zip(call.operands, dims, strict=False), *((name, dim) for name, _, dim in tangents)]
    mapped = [name for name, dim in named if dim is not None]
    whole, operands, places = for_batch(call, arguments[:count], dims[:count], size, mapped)
    assert whole.function.batches
    varies = dict(zip(call.program.inputs, whole.function.batches.inputs, strict=True))
    moved = [in_front(each, dim, size) if varies[name] else each for name, each, dim in tangents]
    of = differentiable(call.program, call.program.results)
    found = tangents_p.bind(*operands, *moved, call=whole, wrt=wrt, saved=())
    return found, [place for name, place in zip(call.program.results, places, strict=True) if name in of]


tangents_p.def_impl(_push)
tangents_p.def_abstract_eval(_tangent_types)
mlir.register_lowering(tangents_p, mlir.lower_fun(_push))
batching.primitive_batchers[tangents_p] = _vmap_of_tangents
ad.primitive_jvps[call_p], ad.primitive_jvps[tangents_p] = _jvp, _jvp_of_tangents
ad.primitive_transposes[tangents_p] = _transpose
