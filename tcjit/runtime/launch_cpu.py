"""Running a recipe on the CPU: object code is loaded with llvmlite, and threads take ranges of blocks."""

import ctypes
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.loops import FIRST_FAULT, STATUS
from tcjit.errors import DeviceError, IndexOutOfRange, OptionsError
from tcjit.runtime import toolchain
from tcjit.runtime.capsules import capsule_name, capsule_pointer
from tcjit.runtime.compiler import Launch, Recipe, Sizing

_SCRATCH_BYTES = 640 << 10  # on the stack of each thread
_CACHE_BYTES, _CLOCK_MHZ = 1 << 20, 3000  # typical, for the cost model
_VECTORS = {"+avx512f": (64, 32), "+avx": (32, 16), "+neon": (16, 32), "+fp-armv8": (16, 32)}  # bytes and registers
_MOST_ARGUMENTS = 1022  # ctypes passes 1024, and two are the range of blocks
_SPECIAL_SIGNATURE = b"double (double, int __pyx_skip_dispatch)"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def cpu_model() -> DeviceModel:
    threads = os.environ.get("TCJIT_THREADS") or str(usable_cores())
    if not threads.isdecimal() or int(threads) < 1:
        raise OptionsError(f"TCJIT_THREADS must be a whole number from 1, not {threads!r}")
    name, features = toolchain.host_cpu()
    vector_bytes, vector_registers = next(
        (shape for each, shape in _VECTORS.items() if each in features.split(",")), (16, 16)
    )
    return DeviceModel(
        "cpu",
        f"CPU ({name})",
        int(threads),
        shared_bytes=_SCRATCH_BYTES,
        cache_bytes=_CACHE_BYTES,
        clock_mhz=_CLOCK_MHZ,
        vector_bytes=vector_bytes,
        vector_registers=vector_registers,
    )


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cpu_model().processors, thread_name_prefix="tcjit")


os.register_at_fork(after_in_child=_pool.cache_clear)


class CpuExecutable:
    def __init__(self, recipe: Recipe) -> None:
        self.workspace_bytes, self._faults = recipe.workspace_bytes, recipe.faults
        self.recipe, self._offsets = recipe, list(recipe.temporaries.values())
        self._planned = recipe.sizing(recipe.sizes) if recipe.sizes else None
        names = [*recipe.arguments, *recipe.temporaries, *recipe.sizes, STATUS.name, FIRST_FAULT.name]
        types: dict[str, Any] = {FIRST_FAULT.name: ctypes.c_int32} | dict.fromkeys(recipe.sizes, ctypes.c_int64)
        types |= {name: np.ctypeslib.as_ctypes_type(dtype.numpy) for name, dtype in recipe.arguments.items() if dtype}
        self._engines: list[Any] = []
        self._launches = [
            (
                self._load(launch, [types.get(name, ctypes.c_void_p) for name in launch.parameters]),
                [names.index(name) for name in launch.parameters],
                launch.blocks,
                min(cpu_model().processors, launch.cpu_threads),
            )
            for launch in recipe.launches
        ]

    def _load(self, launch: Launch, types: Sequence[Any]) -> Callable[..., None]:
        import llvmlite.binding as llvm

        if len(types) > _MOST_ARGUMENTS:
            raise DeviceError(f"one kernel needs {len(types)} tensors and scalars, and the limit is {_MOST_ARGUMENTS}")
        with toolchain.compiling:
            for name in set(re.findall(rb"scipy\.(\w+)\0", launch.binary.code)):
                llvm.add_symbol(f"scipy.{name.decode()}", _special_function(name.decode()))
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), toolchain.host_machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(launch.binary.code))
            engine.finalize_object()
            self._engines.append(engine)
            address = engine.get_function_address(launch.binary.entry)
        return ctypes.CFUNCTYPE(None, *types, ctypes.c_int64, ctypes.c_int64)(address)

    def run(
        self, arguments: Sequence[int | float], workspace: int, only: slice | None = None, sizing: Sizing | None = None
    ) -> None:
        if self._offsets:
            arguments = [*arguments, *[workspace + offset for offset in self._offsets]]
        launches = self._launches
        if sizing := sizing or self._planned:
            arguments = [*arguments, *sizing.values]
            launches = [
                (function, slots, blocks, min(threads, blocks))
                for (function, slots, _, threads), blocks in zip(launches, sizing.blocks, strict=True)
            ]
        if self._faults:
            status = ctypes.c_int32()
            arguments = [*arguments, ctypes.addressof(status), 0]
        for function, slots, blocks, threads in launches[only] if only else launches:
            own = [arguments[slot] for slot in slots]
            if threads > 1:
                _in_parallel(function, own, blocks, threads)
            else:
                function(*own, 0, blocks)
        if self._faults and status.value:
            raise IndexOutOfRange(self._faults[status.value - 1])


def _in_parallel(function: Callable[..., None], arguments: Sequence[int | float], blocks: int, threads: int) -> None:
    mine, *others = pairwise(blocks * part // threads for part in range(threads + 1))
    running: dict[Future[None], tuple[int, int]] = {}
    try:
        for share in others:
            try:
                running[_pool().submit(function, *arguments, *share)] = share
            except RuntimeError:  # the pool closes when the main thread ends, and other threads may go on
                function(*arguments, *share)
        function(*arguments, *mine)
        for future in list(running):  # a thread that has not woken yet is not worth waiting for
            if future.cancel():
                function(*arguments, *running.pop(future))
        wait(running)
    except BaseException:
        wait(running)  # after Ctrl-C too, the arrays must outlive the threads that write them
        raise


def _special_function(name: str) -> int:
    from scipy.special import cython_special

    for exported, capsule in cython_special.__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse_\d+)?{name}", exported) and capsule_name(capsule) == _SPECIAL_SIGNATURE:
            return capsule_pointer(capsule)
    raise LookupError(f"this SciPy does not export {name}")
