"""Upstream's tuner settings."""

from collections.abc import Callable, Mapping
from typing import Any

from tcjit.compat.switches import ignore
from tcjit.options.values import IGNORED_TUNER_KEYWORDS, TUNER_SETTINGS
from tcjit.support.cgroups import usable_cores

autotuner_settings = {"threads": 32}
small_sizes_autotuner_settings = {"threads": 32, "generations": 5, "tuner_min_launch_total_threads": 1}

MASTER_DEFAULTS = {
    "generations": 25,
    "pop_size": 100,
    "crossover_rate": 80,
    "mutation_rate": 7,
    "number_elites": 10,
    "threads": 8,
}
RELEASE_DEFAULTS = MASTER_DEFAULTS | {"generations": 2, "pop_size": 10, "number_elites": 1}

_SETTINGS = (*TUNER_SETTINGS, "tuner_min_launch_total_threads")
_IGNORED = (*IGNORED_TUNER_KEYWORDS, "save_best_candidates_count", "mating_pool_size", "selection_pool_size")


def tuner_keywords(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings among `given`, for `Kernel.autotune`, which checks their values."""
    for name in given:
        if name in _IGNORED:
            ignore(name)
    settings = {**defaults, **{name: value for name, value in given.items() if name in _SETTINGS}}
    if "devices" in given:
        settings["gpus"] = given["devices"]
    if all(isinstance(settings[name], int) for name in ("number_elites", "pop_size", "threads")):
        settings["number_elites"] = min(settings["number_elites"], settings["pop_size"] // 2)
        settings["threads"] = min(settings["threads"], usable_cores())
    return settings


class TunerConfig:
    """The tuner's settings, with a chaining setter for each."""

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Callable[[Any], "TunerConfig"]:
        if name not in (*_SETTINGS, *_IGNORED, "devices"):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

        def setter(value: Any) -> "TunerConfig":
            if name in _IGNORED:
                ignore(name)
            self.settings[name] = value
            return self

        return setter
