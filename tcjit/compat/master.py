"""The API of upstream's master branch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tcjit.api.arrays import to_numpy
from tcjit.compat import tclib
from tcjit.compat.functions import function_named, parse_defs
from tcjit.compat.mapping_options import Options
from tcjit.compat.tuner_config import TunerConfig
from tcjit.errors import Error, OptionsError
from tcjit.options.options import OptionsLike
from tcjit.support.files import StrPath

Factory = Callable[..., OptionsLike]  # takes the text, a function's name, and the inputs


class UsageError(OptionsError, AssertionError):
    """Upstream asserts these conditions."""


class NotAlmostEqual(Error, AssertionError):
    pass


class TC:
    """What master's `define` gives: an object with a method for each function in the text."""

    def __init__(self, tc: str, mapping_options_factory: Factory) -> None:
        if not callable(mapping_options_factory):
            raise UsageError("define's second argument must make options, as make_naive_options_factory() does")
        self.tc, self.mapping_options_factory = tc, mapping_options_factory
        self.compilation_cache = tclib.CompilationCache(tc)
        for name in parse_defs(tc):
            function_named(tc, name)  # reports its mistakes now

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__") or name not in parse_defs(self.tc):
            raise AttributeError(f"the text has no function '{name}'")
        setattr(self, name, method := partial(self, name))
        return method

    def __call__(self, entry_point: str, *inputs: Any, outputs: Any = None, unchecked: bool = False) -> Any:
        if not self.compilation_cache.is_compiled(entry_point, inputs):
            if (options := self.mapping_options_factory(self.tc, entry_point, *inputs)) is None:
                raise UsageError(f"the options factory has no options for {entry_point} on these inputs; tune it first")
            self.compilation_cache.compile(entry_point, inputs, options)
        return self.compilation_cache.run(entry_point, inputs, outputs)


class Executor:
    def __init__(self, executor: tclib.TcExecutor) -> None:
        self.executor = executor

    def __call__(self, *inputs: Any, outputs: Any = None, unchecked: bool = False) -> Any:
        return (self.executor.unchecked_run if unchecked else self.executor.run)(inputs, outputs)


def compile(tc: str, entry_point: str, mapping_options: OptionsLike, *inputs: Any) -> Executor:
    return Executor(tclib.compile(tc, entry_point, inputs, mapping_options))


def autotune(
    tc: str,
    entry_point: str,
    *inputs: Any,
    starting_options: OptionsLike = None,
    tuner_config: TunerConfig | None = None,
    cache_filename: StrPath | None = None,
    load_from_cache: bool = False,
    store_to_cache: bool = False,
) -> Options:
    if (starting_options is None) != bool(load_from_cache):
        raise UsageError("autotune needs exactly one of starting_options and load_from_cache")
    if bool(cache_filename) != bool(load_from_cache or store_to_cache):
        raise UsageError("autotune needs a cache_filename if, and only if, it has load_from_cache or store_to_cache")
    if cache_filename and load_from_cache:
        starting_options = make_load_from_cache_options_factory(cache_filename)(tc, entry_point, *inputs)
        if starting_options is None:
            raise UsageError(f"{cache_filename} has no options for {entry_point} on these inputs")
    tuner = tclib.Tuner(tc, cache_filename if store_to_cache else None)
    return tuner.tune(entry_point, inputs, starting_options, tuner_config or TunerConfig())


def autotune_and_compile(tc: str, entry_point: str, *inputs: Any, **keywords: Any) -> Executor:
    return compile(tc, entry_point, autotune(tc, entry_point, *inputs, **keywords), *inputs)


def make_naive_options_factory() -> Factory:
    return lambda *_call: Options("naive")


def make_load_from_cache_options_factory(cache_filename: StrPath) -> Factory:
    def factory(tc: str, entry_point: str, *inputs: Any) -> Options | None:
        return next(iter(tclib.MappingOptionsCache(cache_filename).load(tc, entry_point, inputs, 1)), None)

    return factory


def make_autotuned_options_factory(
    starting_options: OptionsLike = None,
    tuner_config: TunerConfig | None = None,
    cache_filename: StrPath | None = None,
    load_from_cache: bool = False,
    store_to_cache: bool = False,
) -> Factory:
    return partial(
        autotune,
        starting_options=starting_options,
        tuner_config=tuner_config,
        cache_filename=cache_filename,
        load_from_cache=load_from_cache,
        store_to_cache=store_to_cache,
    )


def make_autograd(forward_fun: Callable[..., Any], backward_fun: Callable[..., Any]) -> Callable[..., Any]:
    from tcjit.pytorch.autograd import pull_by_hand, recorded

    def call(*inputs: Any) -> Any:
        results = recorded(forward_fun, partial(pull_by_hand, backward_fun), inputs, fills_zeros=True)
        return results[0] if len(results) == 1 else results

    return call


def assert_almost_equal(actual: Any, expected: Any, *inputs: Any, operations: int = 1, precision: float = 1e-7) -> None:
    def wide(array: Any) -> Any:
        return to_numpy(array).astype(np.float64)

    largest = max((np.abs(wide(each)).max(initial=0) for each in inputs), default=0.0)
    difference, allowed = np.abs(wide(actual) - wide(expected)).max(initial=0), operations * precision * largest
    if not difference <= allowed:
        raise NotAlmostEqual(f"the largest difference is {difference:g}, and at most {allowed:g} is allowed")
