"""Both Python APIs of Tensor Comprehensions, v0.1.1 and master: `import tcjit.compat as tc`."""

from collections.abc import Callable
from typing import Any

import tcjit
from tcjit.compat import autotuner, mapping_options, switches, tc, tclib
from tcjit.compat.autotuner import ATenAutotuner
from tcjit.compat.caches import decode
from tcjit.compat.layers import database
from tcjit.compat.mapping_options import MappingOptions, Options
from tcjit.compat.master import (
    TC,
    Executor,
    assert_almost_equal,
    autotune,
    autotune_and_compile,
    compile,
    make_autograd,
    make_autotuned_options_factory,
    make_load_from_cache_options_factory,
    make_naive_options_factory,
)
from tcjit.compat.switches import *  # noqa: F403
from tcjit.compat.switches import GlobalDebugInit
from tcjit.compat.tc import ATenCompilationUnit
from tcjit.compat.tclib import CompilationCache, MappingOptionsCache, Tuner
from tcjit.compat.tuner_config import TunerConfig, autotuner_settings, small_sizes_autotuner_settings
from tcjit.compat.units import TcAutotuner, TcCompilationUnit, TcUnit
from tcjit.errors import Error

SILENT = False


def define(lang: Any = None, mapping_options_factory: Callable[..., Any] | None = None, **keywords: Any) -> Any:
    """Text with a factory is master's form, text with keywords is v0.1.1's, and a function is tcjit's decorator."""
    lang = keywords.pop("tc", None) if lang is None else lang
    if not isinstance(lang, str):
        return tcjit.define(lang, **keywords)
    return TcUnit(lang, **keywords) if mapping_options_factory is None else TC(lang, mapping_options_factory)


__all__ = [
    "SILENT",
    "TC",
    "ATenAutotuner",
    "ATenCompilationUnit",
    "CompilationCache",
    "Error",
    "Executor",
    "GlobalDebugInit",
    "MappingOptions",
    "MappingOptionsCache",
    "Options",
    "TcAutotuner",
    "TcCompilationUnit",
    "TcUnit",
    "Tuner",
    "TunerConfig",
    "assert_almost_equal",
    "autotune",
    "autotune_and_compile",
    "autotuner",
    "autotuner_settings",
    "compile",
    "database",
    "decode",
    "define",
    "make_autograd",
    "make_autotuned_options_factory",
    "make_load_from_cache_options_factory",
    "make_naive_options_factory",
    "mapping_options",
    "small_sizes_autotuner_settings",
    "tc",
    "tclib",
]
__all__ += switches.__all__
