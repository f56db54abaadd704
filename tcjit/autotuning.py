"""What `Kernel.autotune` and `tcjit tune` share: from keywords to devices, and from outcomes to stored winners."""

import os
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tcjit.comprehension import Described
from tcjit.errors import OptionsError, TuningWarning
from tcjit.files import StrPath
from tcjit.kernel import Kernel, host_values
from tcjit.messages import suggest, warn
from tcjit.options import store
from tcjit.options.options import Options, OptionsLike, cache_file
from tcjit.options.values import TUNER_SETTINGS
from tcjit.options.winners import Winner
from tcjit.runtime.arrays.view import View
from tcjit.runtime.compiler import require_toolchain
from tcjit.runtime.driver import driver
from tcjit.runtime.gpu import Gpu, gpu
from tcjit.runtime.launch_cpu import cpu_model
from tcjit.runtime.placement import choose_device
from tcjit.tune.lab import Task
from tcjit.tune.progress import progress_display
from tcjit.tune.search import Settings
from tcjit.tune.session import Outcome, tune

_DEFAULT_BUDGET_S = 60
# Tensor Comprehensions' tuner took these as well. None of them has a meaning here.
_IGNORED = (
    "tuner_min_launch_total_threads restore_from_proto restore_number proto log_generations logtostderr stderrthreshold"
).split()


@dataclass(frozen=True)
class Tuned:
    options: Options
    outcomes: list[Outcome]  # one for each of `options.tuned`
    stored_at: Path | None


def autotune(
    kernel: Kernel,
    positional: Sequence[Any],
    options: OptionsLike,
    cache: StrPath | bool | None,
    progress: bool | None,
    keywords: Mapping[str, Any],
    on_cpu: bool = False,
) -> Tuned:
    started = time.monotonic()
    parsed = kernel._comprehension
    named = {name: value for name, value in keywords.items() if name in kernel._unfilled(positional)}
    prefix = os.path.join(tempfile.mkdtemp(prefix="tcjit-"), kernel.name) if cache is True else cache or None
    selection = kernel._selection(options, prefix)
    chosen = _read_settings(selection.options.tuner, {k: v for k, v in keywords.items() if k not in named})
    inputs = parsed.describe(parsed.in_order(positional, named))
    wanted = chosen.pop("gpus", None)
    pools = [[]] if on_cpu else _devices_by_model(kernel, inputs, wanted)
    settings = Settings(**chosen)

    result = Options()
    result.precision = dict(selection.options.precision)
    outcomes = []
    for done, gpus in enumerate(pools):
        plan = kernel._plan(inputs, gpus[0].model if gpus else cpu_model())
        selection.check_pins(plan)
        given = partial(host_values, plan.bound, inputs)
        task = Task(plan, selection.pins, selection.tuned_choice(plan), selection.fast_math, gpus, given, str(kernel))
        left_s = settings.budget and (settings.budget - (time.monotonic() - started)) / (len(pools) - done)
        title = f"{kernel.name} on {plan.device.name}" + f" x{len(gpus)}" * (len(gpus) > 1)
        with progress_display(title, sys.stderr.isatty() if progress is None else progress) as show:
            outcome = tune(task, replace(settings, budget=left_s), show)
        outcomes.append(outcome)
        times = round(outcome.default_us, 2), round(outcome.best_us, 2)
        winner = Winner(selection.problem(plan), kernel.name, parsed.function.identity[1], outcome.choice, *times)
        # A stored winner that this run did not measure again is kept, unless it has been beaten.
        stored = [each for each in store.winners_in(selection.store_path) if each.problem == winner.problem]
        unbeaten = [each for each in stored if each.best_us < winner.best_us]
        result.tuned.append(unbeaten[0] if unbeaten and (outcome.interrupted or not task.earlier) else winner)
        if outcome.interrupted:
            break

    kernel._adopt(result.tuned)
    stored_at = store.remember(selection.store_path, result.tuned)
    if prefix:
        result.save(cache_file(prefix))
    return Tuned(result, outcomes, stored_at)


def _read_settings(from_file: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    given = {}
    for key, value in keywords.items():
        if key in _IGNORED:
            warn(f"the tuner has no use for {key}=, and ignores it", TuningWarning)
        elif key not in TUNER_SETTINGS:
            raise OptionsError(f"autotune has no keyword '{key}'; {suggest(key, TUNER_SETTINGS)}".rstrip("; "))
        elif value is not None:
            try:
                given[key] = TUNER_SETTINGS[key](value)
            except ValueError as expected:
                raise OptionsError(f"{key} must be {expected}, not {value!r}") from None
    settings = {**from_file, **given}
    return settings if "generations" in settings else {"budget": _DEFAULT_BUDGET_S, **settings}


def _devices_by_model(kernel: Kernel, inputs: Sequence[Described], wanted: Any) -> list[list[Gpu]]:
    """GPUs of one model tune together. An empty list stands for the CPU."""
    if wanted is None:
        views = [each if isinstance(each, View) else None for each in inputs]
        ordinal = choose_device(kernel._comprehension.bind(inputs).program, views, [], None)
        wanted = () if ordinal is None else (ordinal,)
    models: dict[str, list[Gpu]] = {}
    for device in [gpu(ordinal) for ordinal in (range(driver().count) if wanted == "all" else wanted)]:
        require_toolchain(device)
        models.setdefault(device.model.name, []).append(device)
    return list(models.values()) or [[]]
