"""What `Kernel.autotune` and `tcjit tune` share: from keywords to devices, and from outcomes to stored winners."""

import os
import sys
import tempfile
import time
from collections.abc import Container, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tcjit.errors import OptionsError, TuningWarning
from tcjit.jit.comprehension import Described, host_values, program_text
from tcjit.jit.function import JitFunction
from tcjit.jit.selection import Selection
from tcjit.lang.binding import Bound
from tcjit.lang.dtypes import Array, DType
from tcjit.options import store
from tcjit.options.options import Options, OptionsLike, cache_file
from tcjit.options.values import IGNORED_TUNER_KEYWORDS, TUNER_SETTINGS
from tcjit.options.winners import Winner
from tcjit.runtime.arrays.memory import numpy_view
from tcjit.runtime.arrays.transfer import to_host
from tcjit.runtime.arrays.view import View
from tcjit.runtime.call.placement import choose_device
from tcjit.support.files import StrPath, check_writable
from tcjit.support.messages import suggest, warn
from tcjit.tune import journal
from tcjit.tune.report.html import write_report
from tcjit.tune.report.progress import progress_display
from tcjit.tune.search.genetic import Settings
from tcjit.tune.task import Outcome, Task
from tcjit.tune.tuner import tune
from tcjit.tune.workers.local import LocalSite
from tcjit.tune.workers.relay import RelayedSite
from tcjit.tune.workers.site import Device, Site

DEFAULT_BUDGET_S = 60


@dataclass(frozen=True)
class Tuned:
    options: Options
    outcomes: list[Outcome]  # one for each of `options.tuned`
    stored_at: Path | None


def autotune(
    function: JitFunction,
    positional: Sequence[Any],
    options: OptionsLike,
    cache: StrPath | bool | None,
    progress: bool | None,
    keywords: Mapping[str, Any],
    on_cpu: bool = False,
    cluster: str | None = None,
) -> Tuned:
    started = time.monotonic()
    parsed = function.parsed
    named = {name: value for name, value in keywords.items() if name in function.parsed.unfilled(positional)}
    prefix = os.path.join(tempfile.mkdtemp(prefix="tcjit-"), function.name) if cache is True else cache or None
    selection = function.compiler.select(options, prefix)
    given = {key: value for key, value in keywords.items() if key not in named}
    report, cluster = given.pop("report", None), given.pop("ray", cluster)
    chosen = _read_settings(selection.options.tuner, given)
    inputs = parsed.describe(parsed.in_order(positional, named))
    bound, wanted = parsed.bind(inputs), chosen.pop("gpus", None)
    for path in filter(None, (report, prefix and cache_file(prefix))):
        check_writable(path)

    with closing(_site(cluster)) as site:
        views = [each if isinstance(each, View) else None for each in inputs]
        gpus = None if on_cpu else wanted or site.usual_gpus(choose_device(bound.program, views, [], None))
        devices = site.devices(gpus)
        models = list(dict.fromkeys(device.model.name for device in devices))
        pools = [[device for device in devices if device.model.name == model] for model in models]
        tasks = [_task(function, selection, inputs, pool) for pool in pools]
        with progress_display(function.name, models, sys.stderr.isatty() if progress is None else progress) as show:
            users_inputs = partial(_host_values, bound, inputs)
            outcomes = tune(parsed, tasks, users_inputs, Settings(**chosen), site, show, started)

    result = Options()
    result.precision = dict(selection.options.precision)
    result.tuned = [_winner(function, selection, outcome) for outcome in outcomes]
    function.compiler.adopt(result.tuned)
    stored_at = store.remember(selection.store_path, result.tuned)
    if prefix:
        result.save(cache_file(prefix))
    if report:
        write_report(report, function.name, program_text(parsed.function), outcomes)
    for reason in dict.fromkeys(outcome.stopped_by for outcome in outcomes if outcome.stopped_by):
        warn(f"tuning ended early, with the best so far: {reason}", TuningWarning)
    return Tuned(result, outcomes, stored_at)


def _site(cluster: Any) -> Site:
    if cluster is None:
        return LocalSite()
    if not isinstance(cluster, str) or not cluster:
        raise OptionsError(f"ray must be a cluster's address, such as 'auto' or 'HOST:6379', not {cluster!r}")
    if not ((ray := sys.modules.get("ray")) and ray.is_initialized()):
        return RelayedSite(cluster)
    from tcjit.tune.workers.ray_site import RaySite

    return RaySite(cluster)  # the caller's own connection, with its runtime environment


def _task(function: JitFunction, selection: Selection, inputs: Sequence[Described], devices: Sequence[Device]) -> Task:
    plan = (pins := function.compiler.plan(inputs, devices[0].model, selection)).plan
    identity = selection.problem(plan), selection.function.identity, plan.variant.key, sorted(selection.pins.items())
    earlier, nearby = selection.tuned_choice(plan), selection.nearby_choices(plan)
    return Task(devices, pins, selection.fast_math, earlier, nearby, journal.path_of(*identity))


def _winner(function: JitFunction, selection: Selection, outcome: Outcome) -> Winner:
    """A stored winner that this run did not measure again is kept, unless it has been beaten."""
    best, problem = outcome.best, selection.problem(outcome.task.plan)
    times = round(best.default_us, 2), round(best.best_us, 2)
    for stored in store.winners_in(selection.store_path):
        was_measured = selection.choice_of(stored, outcome.task.plan) == outcome.task.earlier
        if stored.problem == problem and stored.best_us < times[1] and (outcome.is_unfinished or not was_measured):
            return stored
    return Winner(problem, function.name, selection.function.identity[1], best.choice, *times)


def _host_values(bound: Bound, inputs: Sequence[Described], names: Container[str]) -> dict[str, Array]:
    """Strided GPU arrays are fetched with their gaps, since packing them would take memory on their GPU."""

    def fetched(view: View) -> View:
        span = view.span
        memory = to_host(replace(view, pointer=span.start, shape=(len(span),), strides=(1,), dtype=DType.UINT8))
        first = memory.ctypes.data + view.pointer - span.start
        return replace(numpy_view(memory), pointer=first, shape=view.shape, strides=view.strides, dtype=view.dtype)

    on_host = [
        fetched(each) if name in names and isinstance(each, View) and each.gpu is not None else each
        for name, each in zip(bound.program.inputs, inputs, strict=True)
    ]
    return host_values(bound, on_host, names)


def _read_settings(from_file: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    given, known = {}, [*TUNER_SETTINGS, "report", "ray"]
    for key, value in keywords.items():
        if key in IGNORED_TUNER_KEYWORDS:
            warn(f"the tuner has no use for {key}=, and ignores it", TuningWarning)
        elif key == "tuner_min_launch_total_threads":
            if type(value) is not int or value < 0:
                raise OptionsError(f"{key} must be a whole number, not {value!r}")
            given["least_threads"] = value
        elif key not in TUNER_SETTINGS:
            raise OptionsError(f"autotune has no keyword '{key}'; {suggest(key, known)}".rstrip("; "))
        elif value is not None:
            try:
                given[key] = TUNER_SETTINGS[key](value)
            except ValueError as expected:
                raise OptionsError(f"{key} must be {expected}, not {value!r}") from None
    settings = {**from_file, **given}
    return settings if "generations" in settings else {"budget": DEFAULT_BUDGET_S, **settings}
