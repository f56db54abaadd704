"""The custom operator `torch.ops.tcjit.run`, which is how a traced graph calls any kernel."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from tcjit.errors import ArgumentError
from tcjit.files import StrPath
from tcjit.gradients import concrete, from_handle
from tcjit.kernel import Kernel, call_options
from tcjit.options.options import Options, OptionsLike
from tcjit.pytorch.autograd import NUMBERS, as_tuple, pull_for, types_of

_SCHEMA = "(str kernel, Tensor[] tensors, Scalar[] numbers, str order, str options, str? device) -> Tensor[]"
_Tensors = list[torch.Tensor]


def arguments(
    kernel: Kernel, /, *inputs: Any, options: OptionsLike = None, device: Any = None, cache: StrPath | None = None
) -> tuple[Any, ...]:
    """What the operator takes for a call. `order` has a t for each input that is a tensor, and else an n."""
    order = "".join(["n" if isinstance(each, NUMBERS) else "t" for each in inputs])
    tensors = [torch.as_tensor(each) for each in inputs if not isinstance(each, NUMBERS)]
    numbers = [each for each in inputs if isinstance(each, NUMBERS)]
    spelled = (
        ""
        if options is None and cache is None
        else _spelled(options, cache, id(options) if isinstance(options, Options) else 0)
    )
    place = None if device is None else f"cuda:{device}" if isinstance(device, int) else str(device)
    return kernel._handle, tensors, numbers, order, spelled, place


def call_compiled(kernel: Kernel, inputs: Sequence[Any], out: Any = None, outputs: Any = None, **keywords: Any) -> Any:
    """torch.compile traces this function."""
    results = run(*arguments(kernel, *inputs, **keywords))
    if out is not None or outputs is not None:
        if kernel._comprehension.continues:
            raise ArgumentError(f"{kernel.name} continues from out=, which a traced call cannot do; add its result")
        targets = as_tuple(outputs if out is None else out)
        results = [new if old is None else old.copy_(new) for old, new in zip(targets, results, strict=True)]
    return results[0] if len(results) == 1 else tuple(results)


@torch.compiler.assume_constant_result
def _spelled(options: OptionsLike, cache: StrPath | None, _identity: int) -> str:
    """Asking for the identity of the options makes the graph depend on it."""
    found = call_options(options, cache)
    return json.dumps([found.preset, found.to_dict()]) if found else ""


@lru_cache(maxsize=256)
def _options(spelled: str) -> Options | None:
    if not spelled:
        return None
    preset, data = json.loads(spelled)
    options = Options.from_dict(data)
    options.preset = preset
    return options


def _inputs(tensors: Sequence[Any], numbers: Sequence[Any], order: str) -> list[Any]:
    kinds = {"t": iter(tensors), "n": iter(numbers)}
    return [next(kinds[kind]) for kind in order]


def _call_of(handle: str, tensors: _Tensors, numbers: list[Any], order: str) -> tuple[Kernel, list[Any]]:
    inputs = _inputs(tensors, numbers, order)
    return concrete(from_handle(handle), inputs, types_of), inputs


@torch.library.custom_op("tcjit::run", mutates_args=(), schema=_SCHEMA)
def run(kernel: str, tensors: _Tensors, numbers: list[Any], order: str, options: str, device: str | None) -> _Tensors:
    keywords = {"options": _options(options), "device": device} if options or device else {}
    with torch.no_grad():
        results = from_handle(kernel)(*_inputs(tensors, numbers, order), **keywords)
    return list(map(torch.as_tensor, as_tuple(results)))


@run.register_fake
def _shapes(kernel: str, tensors: _Tensors, numbers: list[Any], order: str, options: str, device: Any) -> _Tensors:
    """Lengths stay symbolic. The real call checks that they fit the program."""
    found, inputs = _call_of(kernel, tensors, numbers, order)
    parsed = found._comprehension
    inputs = list(parsed.in_order(inputs, {}))
    program, sizes = parsed.program(types_of(parsed, inputs)), dict[str, Any]()
    for name, value in zip(program.inputs, inputs, strict=True):
        box, shape = program.tensors[name].box, getattr(value, "shape", ())
        if len(shape) != len(box):
            message = f"expected rank {len(box)} for '{name}', but got shape {tuple(shape)}"
            raise program.declarations[name].error(message, f"pass {program.tensors[name]}", ArgumentError)
        sizes = {str(dim.hi): length for dim, length in zip(box, shape, strict=True)} | sizes
        if name in program.scalar_sizes:
            sizes[name] = value.item() if isinstance(value, torch.Tensor) else value
    place = next((each.device for each in tensors if each.is_cuda), tensors[0].device if tensors else "cpu")
    results = [program.tensors[name] for name in program.results]
    shapes = [[dim.length.evaluate(sizes) for dim in result.box] for result in results]
    dtypes = [getattr(torch, result.dtype.label) for result in results]
    return [torch.empty(shape, dtype=dtype, device=place) for shape, dtype in zip(shapes, dtypes, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Tensors) -> None:
    ctx.handle, tensors, *ctx.rest = inputs
    ctx.set_materialize_grads(bool(_call_of(*inputs[:4])[0]._backward))
    ctx.save_for_backward(*tensors)


def _pull(ctx: Any, gradients: list[torch.Tensor | None]) -> tuple[Any, ...]:
    numbers, order, options, device = ctx.rest
    kernel, inputs = _call_of(ctx.handle, list(ctx.saved_tensors), numbers, order)
    needs = _inputs(ctx.needs_input_grad[1], [False] * len(numbers), order)
    found = pull_for(kernel, _options(options), device)(inputs, needs, gradients)
    of_tensors = [gradient for gradient, kind in zip(found, order, strict=True) if kind == "t"]
    return None, of_tensors, None if numbers else [], None, None, None


run.register_autograd(_pull, setup_context=_save)
