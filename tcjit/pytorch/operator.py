"""The custom operator `torch.ops.tcjit.run`, which is how a tracer, a mode or a tensor subclass sees any kernel.

`order` has a letter for each argument: t for a tensor, n for a number, y for a bool among the numbers, f for a float's
bits among them, b for a float that is boxed in a tensor, and o for an out= that a result continues from, or - where it
has none.

`run` changes none of its arguments. `run_into` updates in place. Its last argument has all the results, and u stands
for an input that is among them.
"""

import contextlib
import ctypes
import json
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch._dynamo.utils import get_current_node
from torch._library.autograd import make_autograd_impl
from torch.fx.experimental.symbolic_shapes import has_static_value

from tcjit.errors import ArgumentError, Error, ShapeError
from tcjit.jit.derived import AnyFunction, concrete, for_training
from tcjit.jit.function import JitFunction
from tcjit.lang.binding import require_rank
from tcjit.options.options import Options, OptionsLike, call_options, restored
from tcjit.pytorch.autocast import widened
from tcjit.pytorch.autograd import NO_FORWARD_MODE, has_tangents, pull_for
from tcjit.pytorch.batching import items_of, options_for, over_batch
from tcjit.pytorch.outlines import fixed_shape
from tcjit.pytorch.portable import from_handle, portable
from tcjit.pytorch.updates import require_distinct, with_copies, written_back
from tcjit.pytorch.values import NUMBERS, Boxed, as_tuple, types_of
from tcjit.runtime.arrays.tensors import is_intercepted, is_plain, requires_gradients
from tcjit.support.files import StrPath
from tcjit.support.messages import counted

_Tensors = list[torch.Tensor]
_GUESSED_LENGTH = 4096


def arguments(
    kernel: Any, /, *inputs: Any, options: OptionsLike = None, device: Any = None, cache: StrPath | None = None
) -> tuple[Any, ...]:
    """What the operator takes for a call of a Kernel."""
    order = "".join([_letter(each) for each in inputs])
    tensors = [_as_tensor(each) for each in inputs if not isinstance(each, NUMBERS)]
    numbers = [(1 if x else 0) if _letter(x) == "y" else x for x in inputs if isinstance(x, NUMBERS)]
    if _is_to_be_saved():  # PyTorch saves a list of numbers only if it has some, and they are of one type
        order = "".join(["f" if isinstance(each, float) else _letter(each) for each in inputs])
        numbers = [_bits(float(each)) if isinstance(each, float) else each for each in numbers] or [0]
    if isinstance(options, Options):
        spelled = _spelled(None, cache, id(options))
    else:
        spelled = "" if options is None and cache is None else _spelled(options, cache, 0)
    place = None if device is None else f"cuda:{device}" if isinstance(device, int) else str(device)
    return _for_graph(getattr(kernel, "__tcjit__", kernel).handle), tensors, numbers, order, spelled, place


@torch.compiler.assume_constant_result
def _is_to_be_saved() -> bool:
    """Traced by PyTorch 2.11, `is_exporting` is true under torch.compile too."""
    return bool(torch.compiler.is_exporting() or torch.jit.is_tracing())


@torch.compiler.assume_constant_result
def _for_graph(handle: str) -> str:
    """A long handle would slow each call of a graph that never leaves this process."""
    return portable(handle) if _is_to_be_saved() else handle


@torch.compiler.assume_constant_result
def _bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


def _from_bits(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])


def _letter(value: Any) -> str:
    if isinstance(value, NUMBERS):
        return "y" if isinstance(value, (bool, torch.SymBool)) else "n"
    return "b" if isinstance(value, Boxed) else "t"


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, Boxed):
        return value.tensor
    return value if isinstance(value, torch.Tensor) else torch.as_tensor(value, device="cpu")


def call_operator(
    kernel: AnyFunction, inputs: Sequence[Any], out: Any = None, outputs: Any = None, **keywords: Any
) -> Any:
    """torch.compile traces this function."""
    out = outputs if out is None else out
    outs = () if out is None else as_tuple(out)
    if not all(each is None or isinstance(each, torch.Tensor) for each in outs):
        raise ArgumentError(f"{kernel.name}: out= must be a tensor in a call that PyTorch traces or intercepts")
    is_boxing = torch.jit.is_tracing() or (any(_needs_box(x) for x in inputs) and _can_box(kernel.handle))
    if is_boxing or any(isinstance(x, Boxed) for x in inputs):
        inputs, is_boxing = [_boxed(x) for x in inputs], True
    require_distinct(inputs, kernel.updated)
    if kernel.updated and not outs and _may_write(inputs):
        return _call_in_place(kernel, inputs, is_boxing, keywords)
    handle, tensors, numbers, order, options, device = arguments(
        kernel, *with_copies(inputs, kernel.updated), **keywords
    )
    saved = 0
    if not outs and torch.is_grad_enabled() and torch.compiler.is_dynamo_compiling() and not _is_to_be_saved():
        handle, saved = _for_training(handle, tuple([_kind(each) for each in inputs]), options)
    if outs and kernel.continues:
        tensors += [each for each in outs if each is not None]
        order += "".join(["-" if each is None else "o" for each in outs])
    mesh = _mesh_of([*tensors, *outs])
    if mesh is not None:
        tensors = [x.full_tensor() if _mesh_of([x]) is not None else x for x in tensors]
    results = (run_boxed if is_boxing else run)(handle, tensors, numbers, order, options, device)
    results = results[: len(results) - saved]
    if out is not None and len(outs) != len(results):
        raise ArgumentError(f"{kernel.name}: expected {counted(len(results), 'output')}, but got {len(outs)}")
    results = [_delivered(new, outs[at] if outs else None, mesh) for at, new in enumerate(results)]
    results = written_back(results, inputs, kernel.updated)
    return results[0] if len(results) == 1 else tuple(results)


def _kind(value: Any) -> Any:
    """Enough to choose by, and nothing that would make a graph depend on a symbolic value."""
    if isinstance(value, torch.Tensor):
        return fixed_shape(value), value.dtype, value.requires_grad
    if isinstance(value, (int, torch.SymInt)):
        return int(value) if has_static_value(value) and not isinstance(value, bool) else None
    return 1.0 if isinstance(value, (float, torch.SymFloat, Boxed)) else None


@torch.compiler.assume_constant_result
def _for_training(handle: str, kinds: tuple[Any, ...], options: str) -> tuple[str, int]:
    """The handle of what to run, and how many values that saves."""
    function = from_handle(handle)
    if not isinstance(function, JitFunction) or None in kinds or len(kinds) != len(function.parsed.inputs):
        return handle, 0
    inputs, wrt, guessed = list(kinds), [], []
    for at, (shape, dtype, is_needed) in ((at, x) for at, x in enumerate(kinds) if isinstance(x, tuple)):
        inputs[at] = torch.empty([_GUESSED_LENGTH if n is None else n for n in shape], dtype=dtype, device="meta")
        wrt += [function.parsed.inputs[at]] * is_needed
        guessed += [(at, dim) for dim, n in enumerate(shape) if n is None]
    with contextlib.suppress(Error):  # the guesses may not fit the program, and the call reports all else
        function = for_training(function, function.parsed.describe(inputs), wrt, _options(options), guessed)
    return function.handle, len(function.saves.statements) if function.saves else 0


def _may_write(inputs: Sequence[Any]) -> bool:
    """Whether nothing is at work that needs a function with no effects."""
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    is_transformed = torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()
    return not is_recorded and not is_transformed and _mesh_of(tensors) is None


def _call_in_place(kernel: AnyFunction, inputs: Sequence[Any], is_boxing: bool, keywords: dict[str, Any]) -> Any:
    given = arguments(kernel, *inputs, **keywords)
    results = (new_results_boxed if is_boxing else new_results)(*given) if kernel.has_new_results else []
    positions = [at for _, at in kernel.updated]
    for place, at in kernel.updated:
        results = [*results[:place], inputs[at], *results[place:]]
    handle, tensors, numbers, _, options, device = arguments(
        kernel, *[each for at, each in enumerate(inputs) if at not in positions], **keywords
    )
    order = "".join(["u" if at in positions else letter for at, letter in enumerate(given[3])])
    (run_into_boxed if is_boxing else run_into)(handle, tensors, numbers, order, options, device, results)
    return results[0] if len(results) == 1 else tuple(results)


def _needs_box(value: Any) -> bool:
    """Whether a graph cannot hold it among its numbers."""
    if isinstance(value, complex):
        return bool(_is_to_be_saved())
    return isinstance(value, (float, torch.SymFloat)) and not has_static_value(value)


@torch.compiler.assume_constant_result
def _can_box(handle: str) -> bool:
    """A backward pass that is a Python function may do anything with a number."""
    return (function := from_handle(handle)).backward is None or function.backward_function is not None


def _boxed(value: Any) -> Any:
    """torch.compile keeps a float symbolic only if it goes straight into arithmetic with a tensor."""
    if isinstance(value, (float, torch.SymFloat)):
        return Boxed(torch.ones((), dtype=torch.float64, device="cpu") * value)
    return Boxed(torch.tensor(value, dtype=torch.complex128, device="cpu")) if isinstance(value, complex) else value


def _mesh_of(values: Sequence[Any]) -> Any:
    """That of the first distributed tensor."""
    for each in values:
        if isinstance(each, torch.Tensor) and type(each).__name__ == "DTensor":
            return each.device_mesh
    return None


def _delivered(new: torch.Tensor, old: torch.Tensor | None, mesh: Any) -> torch.Tensor:
    """`copy_` would convert and broadcast, which out= does not."""
    if mesh is not None and (old is None or _mesh_of([old]) is not None):
        new = torch.distributed.tensor.DTensor.from_local(new, mesh)
    if old is None:
        return new
    if old.dtype != new.dtype:
        raise ArgumentError(f"expected type {new.dtype} in out=, but got {old.dtype}")
    if not torch.jit.is_tracing() and old.shape != new.shape:
        raise ShapeError(f"expected shape {tuple(new.shape)} in out=, but got {tuple(old.shape)}")
    return old.copy_(new)


@torch.compiler.assume_constant_result
def _spelled(options: OptionsLike, cache: StrPath | None, identity: int) -> str:
    """PyTorch 2.11 cannot pass Options here, so they come as their id, on which the graph then depends."""
    found = call_options(ctypes.cast(identity, ctypes.py_object).value if identity else options, cache)
    return _as_text(found)


def _as_text(options: Options | None) -> str:
    return json.dumps([options.preset, options.to_dict()]) if options else ""


@lru_cache(maxsize=256)
def _options(spelled: str) -> Options | None:
    return restored(*json.loads(spelled)) if spelled else None


def _unpacked(tensors: Sequence[Any], numbers: Sequence[Any], order: str) -> tuple[list[Any], list[Any]]:
    """The inputs, and what the results continue from."""
    rest, scalars = iter(tensors), iter(numbers)
    sources: dict[str, Iterator[Any]] = {"t": rest, "n": scalars, "y": map(bool, scalars), "b": map(Boxed, rest)}
    sources["f"] = map(_from_bits, scalars)
    inputs = [None if kind == "u" else next(sources[kind]) for kind in order.rstrip("o-")]
    return inputs, [next(rest) if kind == "o" else None for kind in order[len(inputs) :]]


def _kernel_of(handle: str, inputs: Sequence[Any]) -> JitFunction:
    return concrete(from_handle(handle), inputs, {}, types_of)


def _unboxed(inputs: Sequence[Any]) -> list[Any]:
    return [each.tensor.item() if isinstance(each, Boxed) else each for each in inputs]


def _run(kernel: str, tensors: _Tensors, numbers: list[Any], order: str, options: str, device: str | None) -> _Tensors:
    inputs, earlier = _unpacked(tensors, numbers, order)
    found = _kernel_of(kernel, inputs)
    inputs = _unboxed(inputs) if "b" in order else inputs
    outs = [x if x is None else x.clone(memory_format=torch.contiguous_format) for x in earlier] if earlier else None
    inputs = with_copies(found.parsed.in_order(inputs, {}), found.updated)
    results = found.execute(inputs, outs, _options(options), device)
    return [each if isinstance(each, torch.Tensor) else torch.from_numpy(each) for each in results]


def _run_into(
    kernel: str, tensors: _Tensors, numbers: list[Any], order: str, options: str, device: str | None, results: _Tensors
) -> None:
    inputs, _ = _unpacked(tensors, numbers, order)
    for place, at in from_handle(kernel).updated:
        inputs[at] = results[place]
    found = _kernel_of(kernel, inputs)
    if found.continues:  # these arrays are new, and hold nothing to continue from
        made = found.execute(found.parsed.in_order(_unboxed(inputs), {}), None, _options(options), device)
        for result, new in zip(results, made, strict=True):
            result.copy_(new)
    else:
        outs = results if found.has_new_results else None
        found.execute(found.parsed.in_order(_unboxed(inputs), {}), outs, _options(options), device)


def _new_results(kernel: str, tensors: _Tensors, numbers: list[Any], order: str, options: str, device: Any) -> _Tensors:
    """Uninitialised."""
    return _shapes(kernel, tensors, numbers, order, options, device, [at for at, _ in from_handle(kernel).updated])


def _shapes(
    kernel: str,
    tensors: _Tensors,
    numbers: list[Any],
    order: str,
    options: str,
    device: Any,
    skipped: Sequence[int] = (),
) -> _Tensors:
    """Lengths stay symbolic. The real call checks that they fit the program."""
    inputs, earlier = _unpacked(tensors, numbers, order)
    found = _kernel_of(kernel, inputs)
    parsed = found.parsed
    inputs = list(parsed.in_order(inputs, {}))
    program, sizes = parsed.program(types_of(parsed, inputs)), dict[str, Any]()
    for name, value in zip(program.inputs, inputs, strict=True):
        box, shape = program.as_written(name).box, getattr(value, "shape", ())
        require_rank(program, name, tuple(shape))
        sizes = {str(dim.hi): length for dim, length in zip(box, shape, strict=True)} | sizes
        if name in program.scalar_sizes:
            sizes[name] = value.item() if isinstance(value, torch.Tensor) else value
    devices = [each.device for each in inputs if isinstance(each, torch.Tensor)]
    place = min(devices, key=lambda each: (each.type != "meta", each.type == "cpu"), default="cpu")
    results = [program.as_written(name) for at, name in enumerate(program.results) if at not in skipped]
    return [
        torch.empty(
            [dim.length.evaluate(sizes) for dim in result.box],
            dtype=getattr(torch, result.dtype.label),
            device=place if old is None else old.device,
        )
        for result, old in zip(results, [*earlier, *[None] * len(results)], strict=False)
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Tensors) -> None:
    ctx.handle, tensors, *ctx.rest = inputs
    given, earlier = _unpacked(*inputs[1:4])
    kernel = _kernel_of(ctx.handle, given)
    if earlier:
        raise ArgumentError(f"{kernel.name} cannot pass gradients back through out=: leave it out, and add its result")
    ctx.set_materialize_grads(bool(kernel.backward))
    saved = output[len(output) - len(kernel.saves.statements) :] if kernel.saves else []
    ctx.mark_non_differentiable(*saved)
    ctx.saved = len(saved)
    ctx.save_for_backward(*tensors, *saved)


def _pull(ctx: Any, gradients: list[torch.Tensor | None]) -> tuple[Any, ...]:
    numbers, order, options, device = ctx.rest
    tensors = ctx.saved_tensors
    saved, gradients = tensors[len(tensors) - ctx.saved :], gradients[: len(gradients) - ctx.saved]
    inputs, _ = _unpacked(tensors, numbers, order)
    if not is_intercepted() and all(is_plain(each.tensor) for each in inputs if isinstance(each, Boxed)):
        inputs = _unboxed(inputs)
    needs = [each is True for each in _unpacked(ctx.needs_input_grad[1], [False] * len(numbers), order)[0]]
    found = pull_for(_kernel_of(ctx.handle, inputs), _options(options), device)([*inputs, *saved], needs, gradients)
    of_tensors = [gradient for gradient, kind in zip(found, order, strict=True) if kind in "tb"]
    return None, of_tensors, None if numbers else [], None, None, None


def _with_autograd(operator: Any, record: Any, keys: Any, kernel: str, tensors: _Tensors, *rest: Any) -> Any:
    """PyTorch's own rule for a custom operator would drop tangents, and the gradients of what it writes."""
    given = [*tensors, *rest[4]] if rest[4:] else tensors
    if has_tangents(given):
        raise ArgumentError(f"{from_handle(kernel).name} {NO_FORWARD_MODE}")
    if record and requires_gradients(given):
        return record(keys, kernel, tensors, *rest)
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, kernel, tensors, *rest)


def _record_into(pure: Any, _: Any, kernel: str, tensors: _Tensors, numbers: Any, order: str, *rest: Any) -> None:
    """For a graph that was traced without gradients, and is run with them."""
    function, (options, device, results) = from_handle(kernel), rest
    if (node := get_current_node()) and str(node.target).startswith("auto_functionalized"):
        problem = f"{function.name} updates in place, so torch.compile would lose its gradient in a decomposed graph"
        raise ArgumentError(f"{problem}: leave out run_decompositions(), or run it under torch.no_grad()")
    old, others = {at: results[place].clone() for place, at in function.updated}, iter(tensors)
    tensors = [old[at] if kind == "u" else next(others) for at, kind in enumerate(order) if kind in "tbu"]
    made = pure(kernel, tensors, numbers, order.replace("u", "t"), options, device)
    for result, new in zip(results, made, strict=True):
        result.copy_(new)


def _batched(operator: Any, info: Any, dims: tuple[Any, ...], kernel: str, tensors: _Tensors, *rest: Any) -> Any:
    numbers, order, options, device = rest
    inputs, earlier = _unpacked(tensors, numbers, order)
    input_dims, earlier_dims = _unpacked(dims[1], [0] * len(numbers), order)
    input_dims = [dim if kind == "t" else None for dim, kind in zip(input_dims, order, strict=False)]
    found = _kernel_of(kernel, items_of(inputs, input_dims))
    pairs = found.parsed.in_order(list(zip(inputs, input_dims, strict=True)), {})
    ordered, ordered_dims = zip(*(each if isinstance(each, tuple) else (each, None) for each in pairs), strict=True)

    def call(function: JitFunction, values: Sequence[Any]) -> Any:
        _, tensors, numbers, letters, *_ = arguments(function, *values[: len(ordered)])
        tensors += [each for each in values[len(ordered) :] if each is not None]
        own = _as_text(options_for(function, _options(options)))
        return operator(function.handle, tensors, numbers, letters + order[len(inputs) :], own, device)

    results, places = over_batch(found, [*ordered, *earlier], [*ordered_dims, *earlier_dims], info.batch_size, call)
    return list(results), list(places)


def _autocast(operator: Any, key: Any, kernel: str, tensors: _Tensors, numbers: Any, order: str, *rest: Any) -> Any:
    inputs, _ = _unpacked(tensors, numbers, order)
    if isinstance(found := from_handle(kernel), JitFunction):
        cast = [_as_tensor(x) for x in widened(found, inputs) if x is not None and not isinstance(x, NUMBERS)]
        tensors = [*cast, *tensors[len(cast) :]]
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
        return operator(kernel, tensors, numbers, order, *rest)


def _operator(
    name: str, function: Any, schema: str, fake: Any, tags: Sequence[Any], written: Sequence[str] = ()
) -> Any:
    operator = torch.library.custom_op(f"tcjit::{name}", function, mutates_args=written, schema=schema, tags=tags)
    operator.register_fake(fake)
    for key in ("AutocastCPU", "AutocastCUDA"):
        _library.impl(name, partial(_autocast, operator, getattr(torch._C.DispatchKey, key)), key)
    return operator


def _define(suffix: str, number: str, *tags: Any) -> tuple[Any, Any, Any]:
    given = f"str kernel, Tensor[] tensors, {number}[] numbers, str order, str options, str? device"
    pure = _operator(f"run{suffix}", _run, f"({given}) -> Tensor[]", _shapes, tags)
    pure.register_autograd(_pull, setup_context=_save)
    pure.register_vmap(partial(_batched, pure))
    new = _operator(f"new_results{suffix}", _new_results, f"({given}) -> Tensor[]", _new_results, tags)
    schema = f"({given}, Tensor(a!)[] results) -> ()"
    into = _operator(f"run_into{suffix}", _run_into, schema, lambda *_: None, tags, ["results"])
    records = {pure: make_autograd_impl(pure._opoverload, pure), new: None, into: partial(_record_into, pure)}
    for each, record in records.items():
        for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):  # they win over the rule that `custom_op` gave it
            _library.impl(each._opoverload, partial(_with_autograd, each._opoverload, record), key, with_keyset=True)
    return pure, new, into


_library = torch.library.Library("tcjit", "FRAGMENT")
run, new_results, run_into = _define("", "Scalar")
# A CUDA graph would keep the first value of a boxed number. torch.jit.trace cannot record a list of scalars.
run_boxed, new_results_boxed, run_into_boxed = _define("_boxed", "SymInt", torch.Tag.cudagraph_unsafe)
