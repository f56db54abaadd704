"""Tuning a kernel together with the backward kernel that training will call."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tcjit.jit.comprehension import Placeholder
from tcjit.jit.derived import derive, for_training, likeliest
from tcjit.jit.function import JitFunction
from tcjit.lang.binding import Bound
from tcjit.options.options import Options, OptionsLike, as_options, without_pins
from tcjit.runtime.arrays.tensors import requires_gradients
from tcjit.runtime.call.arguments import Scalar
from tcjit.support.files import StrPath
from tcjit.tune.autotune import DEFAULT_BUDGET_S, autotune

_FORWARD_SHARE = 0.4  # of the budget; the backward pass has about twice the work
_Pass = tuple[JitFunction, list[Placeholder]]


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
    if not (passes := _passes(function, inputs, options)):
        return autotune(function, positional, options, cache, progress, keywords).options

    settings = {name: value for name, value in keywords.items() if name not in named and value is not None}
    chosen = function.compiler.select(options, None if isinstance(cache, bool) else cache).options.tuner | settings
    budget: Any = chosen.get("budget", None if "generations" in chosen else DEFAULT_BUDGET_S)
    is_timed = isinstance(budget, int | float) and budget > 0  # the tuner reports anything else
    share = {"budget": budget * _FORWARD_SHARE / len(passes)} if is_timed else {}
    forward = autotune(function, inputs, options, cache, progress, settings | share)
    found, outcomes, report = forward.options, forward.outcomes, settings.get("report")
    shared = without_pins(function.compiler.select(options).options)
    for role, (kernel, further) in passes.items():
        if any(outcome.is_unfinished for outcome in outcomes):
            break
        if is_timed and role == "backward":
            share = {"budget": max(budget - (time.monotonic() - started), budget * _FORWARD_SHARE)}
        page = {"report": Path(report).with_stem(f"{Path(report).stem}_{role}")} if report else {}
        tuned = autotune(kernel, [*inputs, *further], shared, cache, progress, settings | share | page)
        function.compiler.adopt(tuned.options.tuned)  # so that a pickled copy has them
        found, outcomes = found.updated_with(tuned.options), tuned.outcomes
    return found


def _passes(function: JitFunction, inputs: Sequence[Any], options: OptionsLike) -> dict[str, _Pass]:
    """The further kernels that autograd will call for these inputs, with what each takes after them."""
    parsed = function.parsed
    wrt = [name for name, x in zip(parsed.inputs, inputs, strict=True) if requires_gradients([x])]
    if not wrt and not function.training:
        return {}
    described = parsed.describe(inputs)
    bound, types = parsed.bind(described), parsed.types(described)
    gradients = result_placeholders(bound)
    if function.backward:
        return {"backward": (likeliest(own), gradients)} if (own := function.backward_function) else {}
    arrays = [name for name, each in zip(parsed.inputs, described, strict=True) if not isinstance(each, Scalar)]
    wrt = wrt or [name for name in arrays if bound.dtype(name).is_float]
    if not any(bound.dtype(name).is_float for name in bound.program.results):
        return {}
    forward = for_training(function, described, wrt, as_options(options), heeds_winners=False)
    if not forward.saves:
        return {"backward": (derive(function, types, wrt), gradients)}
    saved = result_placeholders(forward.parsed.bind(described))[len(gradients) :]
    further = [*(each for each in gradients if each.dtype and each.dtype.is_float), *saved]
    return {"saving": (forward, []), "backward": (derive(function, types, wrt, (), forward.saves.statements), further)}
