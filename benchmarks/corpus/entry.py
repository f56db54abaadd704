"""An entry of the corpus, and the workloads that it stands for."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from workloads import Input, Workload

POSITIVE = (0.5, 1.5)
UNIT = (0.0, 1.0)


class Entry:
    """A program, its sizes and its PyTorch twin. Shapes and dtypes come from the program's header.

    `sizes` reads "N=4099 H=130:12", where a length after a colon is the one for a small test. Inputs are normal random
    values, except those named in `special`: a float is a scale, a pair is a uniform range, and an integer or the name
    of a size is what integers stay under. With `grad`, the program's gradient is a workload too.
    """

    def __init__(
        self, source: str, sizes: str, twin: Callable[..., Any], grad: bool = False, **special: float | str | tuple
    ) -> None:
        self.source, self.sizes, self.twin, self.grad, self.special = source, sizes, twin, grad, special

    def workloads(self, kind: str, small: bool) -> Iterator[Workload]:
        lengths = {
            name: int(tiny or shrunk(int(real))) if small else int(real)
            for name, real, tiny in re.findall(r"(\w+)=(\d+):?(\d*)", self.sizes)
        }
        name, header = re.match(r"def (\w+)\((.*?)\)\s*->", self.source, re.DOTALL).groups()
        inputs = {}
        for dtype, dims, tensor in re.findall(r"(\w+)\((.*?)\) (\w+)", header):
            shape = tuple(lengths.get(dim) or int(dim) for dim in re.findall(r"\w+", dims))
            inputs[tensor] = Input(shape, getattr(torch, dtype))
        for tensor, how in self.special.items():
            field = {float: "scale", tuple: "between"}.get(type(how), "below")
            inputs[tensor] = replace(inputs[tensor], **{field: lengths.get(how, how)})
        workload = Workload(name, kind, self.source, tuple(inputs.values()), contiguous(self.twin))
        yield workload
        if self.grad:
            yield gradient(workload)


def shrunk(length: int) -> int:
    return length if length <= 7 else 6 + length % 5


def contiguous(twin: Callable[..., Any]) -> Callable[..., tuple[torch.Tensor, ...]]:
    """tcjit's results are contiguous, so a twin may not stop at a view, nor hand back an input."""

    def run(*inputs):
        results = twin(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        return tuple(y.clone() if any(y is x for x in inputs) else y.contiguous() for y in results)

    return run


def gradient(forward: Workload) -> Workload:
    """The gradients of all floating-point inputs. Its twin runs forward and backward."""
    parsed, count = forward.kernel().__tcjit__.parsed, len(forward.inputs)
    bound = parsed.bind(parsed.describe([spec.shape for spec in forward.inputs]))
    seeds = [Input(bound.shape(each), getattr(torch, str(bound.dtype(each)))) for each in bound.program.results]

    def twin(*given):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in given[:count]]
        return torch.autograd.grad(forward.torch_fn(*inputs), [x for x in inputs if x.requires_grad], given[count:])

    inputs = (*forward.inputs, *seeds)
    return replace(forward, name=f"{forward.name}_grad", inputs=inputs, torch_fn=contiguous(twin), gradient=True)


def wide(x: torch.Tensor) -> torch.Tensor:
    """At least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def positions(x: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.arange(x.shape[dim], device=x.device)
