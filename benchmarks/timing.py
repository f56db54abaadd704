"""Timing GPU functions by replaying CUDA graphs, which leaves the host out."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

CALLS_PER_GRAPH = 10
SLOW_US = 3000  # from which a graph of one call is timed as well as one of many
ROUNDS = 12
Tensors = Sequence[torch.Tensor]


def as_tuple(result: Any) -> Tensors:
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def elapsed_us(work: Callable[[], Any]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()  # keeps the GPU busy, so that the launch gap is not timed
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000


class Graph:
    """Several calls of a function, captured. One that updates its inputs is given copies."""

    def __init__(self, fn: Callable[..., Any], inputs: Tensors) -> None:
        first = as_tuple(fn(*(copies := [x.clone() for x in inputs])))
        self._updates = any(y is x for x in copies for y in first)
        inputs, self._results = ([x.clone() for x in inputs], first) if self._updates else (inputs, ())
        del copies, first
        self._call = lambda: fn(*inputs)  # the graph holds neither their code nor their memory
        self._calls = 1 if all(elapsed_us(self._call) > SLOW_US for _ in range(2)) else CALLS_PER_GRAPH
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for _ in range(self._calls - 1):
                self._call()
            last = as_tuple(self._call())
        self._results = self._results or last

    def call_us(self) -> float:
        return elapsed_us(self._graph.replay) / self._calls

    def results(self) -> Tensors:
        """What a replay writes over poisoned memory, or what the first call made of the inputs that it updates."""
        if not self._updates:
            for each in self._results:
                each.fill_(float("nan") if each.is_floating_point() or each.is_complex() else -1)
            self._graph.replay()
            torch.cuda.synchronize()
        return self._results


class Calls:
    """Several calls of a function that a graph cannot capture. Its kernels must outlast the host's work."""

    def __init__(self, fn: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self._call = lambda: fn(*inputs)

    def call_us(self) -> float:
        def calls() -> None:
            for _ in range(CALLS_PER_GRAPH):
                self._call()

        return elapsed_us(calls) / CALLS_PER_GRAPH

    def results(self) -> Tensors:
        return as_tuple(self._call())


def side_by_side(graphs: Mapping[str, Graph | Calls], rounds: int = ROUNDS) -> dict[str, float]:
    """The median microseconds of a call. The clock falls under load, so the sides take turns, there and back."""
    times: dict[str, list[float]] = {side: [] for side in graphs}
    for at in range(rounds):
        for side in list(graphs)[:: -1 if at % 2 else 1]:
            times[side].append(graphs[side].call_us())
    return {side: statistics.median(each) for side, each in times.items()}


def time_graph(fn: Callable[..., Any], inputs: Tensors, rounds: int = ROUNDS) -> tuple[float, Tensors]:
    """The microseconds of a call, and its results."""
    graph = Graph(fn, inputs)
    return side_by_side({"alone": graph}, rounds)["alone"], graph.results()
