"""Keeping the user's Numba settings out of our kernels, and ours out of the user's."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from tcjit.errors import DeviceError

# Those that change or print the code on its way to LLVM IR or PTX. The rest may be in use by another thread.
_SWITCHED_OFF = re.compile(
    r"BOUNDSCHECK|CUDA_DEBUGINFO_DEFAULT|CUDA_ENABLE_NRT|DISABLE_JIT|ENABLE_CUDASIM|FORCE_CUDA_CC|JIT_COVERAGE"
    r"|DEBUG(_JIT|_NRT|_FRONTEND|_TYPEINFER|_INLINE_CLOSURE|_ARRAY_OPT)?|DUMP_\w+|ANNOTATE|DIFF_IR|HTML"
)
_FILE = ".numba_config.yaml"


def numba_config() -> Any:
    """Imports Numba, which fails on some mistakes in its settings."""
    try:
        from numba.core import config
    except Exception as failure:
        if isinstance(failure, ModuleNotFoundError) and failure.name == "numba":
            raise DeviceError("compiling a kernel needs Numba, which is not installed") from None
        settings = [name for name in sorted(os.environ) if name.startswith("NUMBA_")]
        settings += [_FILE] if os.path.isfile(_FILE) else []
        hint = f"; check {', '.join(settings)}" if settings else ""
        raise DeviceError(f"cannot import Numba: {' '.join(str(failure).split())}{hint}") from failure
    return config


def refuse_simulator() -> None:
    """Numba decides what `numba.cuda` is when that is first imported, so no later setting helps."""
    is_imported = "numba.cuda" in sys.modules
    if "numba.cuda.simulator_init" in sys.modules if is_imported else numba_config().ENABLE_CUDASIM:
        raise DeviceError(
            "NUMBA_ENABLE_CUDASIM replaces numba.cuda with a simulator, which cannot compile for a GPU:"
            f" unset it (or enable_cudasim in {_FILE}), or run on the CPU"
        )


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """What Numba sets up once for the process must be set up before this, or the user's code would inherit ours."""
    settings = vars(numba_config())
    from numba.core.compiler_lock import global_compiler_lock

    with global_compiler_lock:
        ours: dict[str, Any] = dict.fromkeys(filter(_SWITCHED_OFF.fullmatch, settings), 0)
        ours["reload_config"] = lambda: None  # each compilation calls it, to read the environment again
        users = {name: settings[name] for name in ours}
        settings |= ours
        try:
            yield
        finally:
            settings |= users
