"""The submodule in which master had its bindings. Inputs and outputs are tuples here."""

from collections.abc import Hashable, Sequence
from typing import Any

from tcjit.compat import caches, switches
from tcjit.compat.functions import function_named, parse_defs, signature
from tcjit.compat.mapping_options import MappingOptions, Options
from tcjit.compat.switches import *  # noqa: F403
from tcjit.compat.tuner_config import MASTER_DEFAULTS, TunerConfig, tuner_keywords
from tcjit.errors import ArgumentError, ShapeError
from tcjit.options.options import OptionsLike
from tcjit.support.files import StrPath

__all__ = [
    "CompilationCache",
    "MappingOptions",
    "MappingOptionsCache",
    "TcExecutor",
    "Tuner",
    "TunerConfig",
    "compile",
    "parse_defs",
]
__all__ += switches.__all__


class TcExecutor:
    """A function, compiled for the shapes of some inputs. One result comes back bare, and several as a tuple."""

    def __init__(self, tc: str, entry_point: str, inputs: Sequence[Any], options: OptionsLike) -> None:
        self._function, self._shapes = function_named(tc, entry_point), _shapes(inputs)
        self._options = self._function.resolve(inputs, options)
        self._function.compile(inputs, self._options)

    def run(self, inputs: Sequence[Any], outputs: Any = ()) -> Any:
        if _shapes(inputs) != self._shapes:
            name = self._function.kernel.name
            raise ShapeError(f"{name} was compiled for the shapes {self._shapes}, but got {_shapes(inputs)}")
        return self.unchecked_run(inputs, outputs)

    def unchecked_run(self, inputs: Sequence[Any], outputs: Any = ()) -> Any:
        results = self._function.run(inputs, self._options, outputs)
        return results[0] if len(results) == 1 else tuple(results)


def _shapes(inputs: Sequence[Any]) -> list[tuple[int, ...]]:
    return [tuple(getattr(each, "shape", ())) for each in inputs]


compile = TcExecutor


class CompilationCache:
    def __init__(self, tc: str) -> None:
        self._tc, self._executors = tc, dict[Hashable, TcExecutor]()
        parse_defs(tc)

    def is_compiled(self, entry_point: str, inputs: Sequence[Any]) -> bool:
        return (entry_point, signature(inputs)) in self._executors

    def alloc_outputs(self, entry_point: str, inputs: Sequence[Any]) -> list[Any]:
        import torch

        bound = function_named(self._tc, entry_point).plan(inputs).bound
        device = next((each.device for each in inputs if isinstance(each, torch.Tensor)), None)
        return [
            torch.empty(shape, dtype=getattr(torch, dtype.label), device=device)
            for shape, dtype in map(bound.array_type, bound.program.results)
        ]

    def compile(self, entry_point: str, inputs: Sequence[Any], options: OptionsLike) -> None:
        self._executors[entry_point, signature(inputs)] = TcExecutor(self._tc, entry_point, inputs, options)

    def run(self, entry_point: str, inputs: Sequence[Any], outputs: Any = ()) -> Any:
        if not (executor := self._executors.get((entry_point, signature(inputs)))):
            raise ArgumentError(f"{entry_point} has not been compiled for these inputs; call compile first")
        return executor.unchecked_run(inputs, outputs)

    unchecked_run = run


class MappingOptionsCache:
    def __init__(self, cache_file: StrPath) -> None:
        self._file = cache_file

    def load(self, tc: str, entry_point: str, inputs: Sequence[Any], num_candidates: int) -> list[Options]:
        return function_named(tc, entry_point).best_in(caches.load(self._file), inputs)[:num_candidates]


class Tuner:
    def __init__(self, tc: str, cache_file: StrPath | None = None) -> None:
        self._tc, self._file = tc, cache_file
        parse_defs(tc)

    def tune(self, entry_point: str, inputs: Sequence[Any], options: OptionsLike, config: TunerConfig) -> Options:
        settings = tuner_keywords(MASTER_DEFAULTS, config.settings)
        if 0 in (settings["generations"], settings["pop_size"]):
            return Options.of(options)
        plain = [each.detach() if hasattr(each, "detach") else each for each in inputs]  # backward is a function too
        best = function_named(self._tc, entry_point).tune(plain, options, settings)
        if self._file:
            caches.store(self._file, best)
        return best
