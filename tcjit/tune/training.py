"""Tuning a kernel together with the backward kernel that training will call."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tcjit.jit.comprehension import Placeholder
from tcjit.jit.derived import derive, likeliest
from tcjit.jit.function import JitFunction
from tcjit.lang.binding import Bound
from tcjit.options.options import Options, OptionsLike, without_pins
from tcjit.runtime.arrays.tensors import requires_gradients
from tcjit.runtime.call.arguments import Scalar
from tcjit.support.files import StrPath
from tcjit.tune.autotune import DEFAULT_BUDGET_S, autotune

_FORWARD_SHARE = 0.4  # of the budget; the backward pass has about twice the work


def result_placeholders(bound: Bound) -> list[Placeholder]:
    return [Placeholder(*bound.array_type(name)) for name in bound.program.results]


def autotune_for_training(
    function: JitFunction,
    positional: Sequence[Any],
    options: OptionsLike,
    cache: StrPath | bool | None,
    progress: bool | None,
    keywords: Mapping[str, Any],
) -> Options:
    started = time.monotonic()
    named = {name: value for name, value in keywords.items() if name in function.parsed.unfilled(positional)}
    inputs = function.parsed.in_order(positional, named)
    backward, gradients = _backward_of(function, inputs)
    if backward is None:
        return autotune(function, positional, options, cache, progress, keywords).options

    settings = {name: value for name, value in keywords.items() if name not in named and value is not None}
    chosen = function.compiler.select(options, None if isinstance(cache, bool) else cache).options.tuner | settings
    budget: Any = chosen.get("budget", None if "generations" in chosen else DEFAULT_BUDGET_S)
    is_timed = isinstance(budget, int | float) and budget > 0  # the tuner reports anything else
    share = {"budget": budget * _FORWARD_SHARE} if is_timed else {}
    forward = autotune(function, inputs, options, cache, progress, settings | share)
    if any(outcome.is_unfinished for outcome in forward.outcomes):
        return forward.options
    if is_timed:
        settings["budget"] = max(budget - (time.monotonic() - started), budget * _FORWARD_SHARE)
    if report := settings.get("report"):
        settings["report"] = Path(report).with_stem(f"{Path(report).stem}_backward")
    shared = without_pins(function.compiler.select(options).options)
    tuned = autotune(backward, [*inputs, *gradients], shared, cache, progress, settings).options
    function.compiler.adopt(tuned.tuned)  # so that a pickled copy has them
    return forward.options.updated_with(tuned)


def _backward_of(function: JitFunction, inputs: Sequence[Any]) -> tuple[JitFunction | None, list[Placeholder]]:
    """The kernel that autograd will call for these inputs, if any, and what it takes after them."""
    parsed = function.parsed
    wrt = [name for name, x in zip(parsed.inputs, inputs, strict=True) if requires_gradients([x])]
    if not wrt and not function.training:
        return None, []
    described = parsed.describe(inputs)
    bound = parsed.bind(described)
    if function.backward:
        return function.backward_function and likeliest(function.backward_function), result_placeholders(bound)
    arrays = [name for name, each in zip(parsed.inputs, described, strict=True) if not isinstance(each, Scalar)]
    wrt = wrt or [name for name in arrays if bound.dtype(name).is_float]
    if not any(bound.dtype(name).is_float for name in bound.program.results):
        return None, []
    return derive(function, parsed.types(described), wrt), result_placeholders(bound)
