"""Time scatter beside PyTorch, and padding and dynamic sizes beside the kernels that have neither.

    python operators.py [--only NAME ...] [--budget S] [--winners DIR]

Scatters are timed with events around several calls, because `torch.bincount` cannot be captured in a graph. The rest
is timed as measure.py does. Every result is checked against PyTorch in float64. A budget of 0 tunes nothing.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from measure import check
from timing import Calls, Graph, as_tuple, side_by_side
from workloads import WORKLOADS

import tcjit

EXAMPLES = Path(__file__).parents[1] / "examples"
HISTOGRAM = "def histogram(uint8(N) X) -> (int64(256) Counts) { Counts(X(i)) +=! 1 }"
PADDED = """def depthwise(float(N,C,H,W) X, float(C,KH,KW) Wt) -> (Y) {
    Y(n,c,h,w) +=! pad(X(n, c, h + p - KH / 2, w + q - KW / 2), 0) * Wt(c,p,q) where h in 0:H, w in 0:W
}"""
WORKLOAD = {each.name: each for each in WORKLOADS}

Row = tuple[str, float | None, float, float, float]  # a label, and the default and tuned microseconds of peer and case


class Side(NamedTuple):
    fn: Callable[..., Any]
    inputs: Sequence[Any]
    formula: Callable[..., Any]  # in PyTorch


def timed(sides: Sequence[Side], timer: type[Graph | Calls] = Graph) -> list[float]:
    timers = {str(at): timer(side.fn, side.inputs) for at, side in enumerate(sides)}
    for (_, inputs, formula), each in zip(sides, timers.values(), strict=True):
        wide = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
        check(each.results(), as_tuple(formula(*wide)), [y.dtype for y in as_tuple(formula(*inputs))])
    return list(side_by_side(timers).values())


class Bench:
    def __init__(self, budget: float, winners: Path) -> None:
        self.budget, self.winners = budget, winners

    def kernels(self, name: str, source: str, inputs: Sequence[Any], **keywords: Any) -> list[Any]:
        """The default, and the winner."""
        default, winner = tcjit.define(source, options="default", **keywords), self.winners / f"{name}.yaml"
        if self.budget and not winner.exists():
            tuning = tcjit.define(source, **keywords)
            tuning.autotune(*inputs, budget=self.budget, progress=False).save(winner)
        return [default, tcjit.define(source, options=winner, **keywords) if winner.exists() else default]

    def scatter(self, name: str, source: str, peer: Callable[..., Any], data: dict[str, list[Any]]) -> Iterator[Row]:
        kernels = self.kernels(name, source, next(iter(data.values())))
        for label, inputs in data.items():
            peer_us, default_us, tuned_us = timed([Side(fn, inputs, peer) for fn in (peer, *kernels)], Calls)
            yield f"`{name}`, {label}", None, peer_us, default_us, tuned_us

    def histogram(self) -> Iterator[Row]:
        uniform = torch.randint(256, (10**8,), dtype=torch.uint8, device="cuda")
        data = {"uniform": [uniform], "one value": [torch.full_like(uniform, 7)]}
        return self.scatter("histogram", HISTOGRAM, lambda x: torch.bincount(x, minlength=256), data)

    def embedding_grad(self) -> Iterator[Row]:
        def peer(grad: torch.Tensor, ids: torch.Tensor, rows: int) -> torch.Tensor:
            return grad.new_zeros(rows, grad.shape[1]).index_add_(0, ids, grad)

        rows, grad = 50257, torch.randn(32768, 768, device="cuda")
        weights = {"uniform": torch.ones(rows), "Zipf": 1 / torch.arange(1, rows + 1)}
        data = {label: [grad, torch.multinomial(each, len(grad), True).cuda(), rows] for label, each in weights.items()}
        return self.scatter("embedding_grad", (EXAMPLES / "embedding_grad.tc").read_text(), peer, data)

    def depthwise(self) -> Iterator[Row]:
        """The padded input has the shape of the result, so both compute the same number of elements."""
        workload = WORKLOAD["depthwise"]
        x, w = (spec.make("cuda") for spec in workload.inputs)
        plain = [Side(fn, [x, w], workload.torch_fn) for fn in self.kernels("depthwise", workload.source, [x, w])]
        inputs = [x[..., 3:-3, 3:-3].contiguous(), w]
        kernels = self.kernels("padded", PADDED, inputs)
        padded = [Side(fn, inputs, lambda x, w: workload.torch_fn(F.pad(x, [3] * 4), w)) for fn in kernels]
        yield "`depthwise` with `pad`", *timed(plain + padded)

    def dynamic(self, name: str, size: str) -> Iterator[Row]:
        workload = WORKLOAD[name]
        inputs = [spec.make("cuda") for spec in workload.inputs]
        fixed = self.kernels(name, workload.source, inputs)
        varying = self.kernels(f"{name}_dynamic", workload.source, inputs, dynamic=size)
        for rows in (len(inputs[0]), len(inputs[0]) * 3 // 4 + 1):  # the static kernel is not tuned for the second
            sides = [Side(fn, [inputs[0][:rows], *inputs[1:]], workload.torch_fn) for fn in fixed + varying]
            yield f"`{name}`, {rows} dynamic rows", *timed(sides)

    def softmax(self) -> Iterator[Row]:
        return self.dynamic("softmax", "N")

    def sgemm(self) -> Iterator[Row]:
        return self.dynamic("sgemm", "M")


def host_times_us() -> tuple[float, float]:
    """What a call of a dynamic kernel costs the host, at a length that is new and at one that is not."""
    kernel, x = tcjit.define(WORKLOAD["softmax"].source, dynamic="N"), torch.randn(2048, 8, device="cuda")
    kernel(x)
    inputs, times = [x[:rows] for rows in range(1025, 2048)], []
    for _ in range(2):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for each in inputs:
            kernel(each)
        times.append((time.perf_counter() - began) / len(inputs) * 1e6)
    return times[0], times[1]


def main() -> None:
    names = ["histogram", "embedding_grad", "depthwise", "softmax", "sgemm"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=names, choices=names)
    parser.add_argument("--budget", type=float, default=9, help="seconds of each tuning")
    parser.add_argument("--winners", type=Path, help="folder of tuned options: reused if there, else written")
    args = parser.parse_args()
    bench = Bench(args.budget, args.winners or Path(tempfile.mkdtemp()))
    bench.winners.mkdir(parents=True, exist_ok=True)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.manual_seed(0)
    print("| case | peer, default | peer | default | tuned | tuned, over peer |")
    for name in args.only:
        for label, *times in getattr(bench, name)():
            cells = (f"{each:.1f} |" if each else "|" for each in times)
            print(f"| {label} |", *cells, f"{times[3] / times[1]:#.3g} |", flush=True)
    print("\nHost time of a dynamic call: {:.1f} us at a new length, {:.1f} us at a known one".format(*host_times_us()))


if __name__ == "__main__":
    main()
