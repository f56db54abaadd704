"""The threads that run CPU kernels. Their loop is `pool.ll`, and never takes the GIL."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from ctypes import CFUNCTYPE, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from tcjit.runtime.binaries import toolchain
from tcjit.support.forking import compiling

_PATIENCE = 500  # times that an idle worker yields before it sleeps: some hundreds of microseconds
_SHARES_PER_THREAD = 4  # so that a slow core, or one that wakes late, takes fewer


@cache
def _engine() -> Any:
    import llvmlite.binding as llvm

    machine = toolchain.host_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(Path(__file__).with_suffix(".ll").read_text()), machine)
    engine.finalize_object()
    return engine


def _function(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    with compiling:
        return CFUNCTYPE(result, *parameters)(_engine().get_function_address(name))


class _Pool:
    def __init__(self) -> None:
        self.state = _function("create", c_void_p)()
        self.serve = _function("serve", None, c_void_p, c_int64)
        self.run = _function("run", None, c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_int64)
        self.workers = 0
        self._growing = threading.Lock()

    def grow(self, workers: int) -> None:
        # No thread can start past the system's limit, or while the interpreter exits. Callers then do more themselves.
        with self._growing, suppress(RuntimeError):
            while self.workers < workers:
                name = f"tcjit_{self.workers}"
                threading.Thread(target=self.serve, args=(self.state, _PATIENCE), name=name, daemon=True).start()
                self.workers += 1


_pool = cache(_Pool)
os.register_at_fork(after_in_child=_pool.cache_clear)


def run_in_parallel(kernel: int, arguments: Any, blocks: int, threads: int) -> None:
    """Calls the function at `kernel` on ranges that cover the blocks. Even after Ctrl-C, it returns when all have."""
    pool = _pool()
    if pool.workers < threads - 1:
        pool.grow(threads - 1)
    pool.run(pool.state, kernel, arguments, blocks, min(blocks, threads * _SHARES_PER_THREAD), threads - 1)
