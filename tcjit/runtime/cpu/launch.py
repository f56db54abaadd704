"""Running a recipe on the CPU: object code is loaded with llvmlite, and threads take ranges of blocks."""

import ctypes
import os
import re
from collections.abc import Sequence
from functools import cache

import numpy as np

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.ir.statements import FIRST_FAULT, STATUS
from tcjit.errors import DeviceError, IndexOutOfRange, OptionsError
from tcjit.runtime.binaries import toolchain
from tcjit.runtime.capsules import capsule_name, capsule_pointer
from tcjit.runtime.cpu.pool import run_in_parallel
from tcjit.runtime.recipe import Launch, Recipe, Sizing
from tcjit.support.cgroups import usable_cores
from tcjit.support.forking import compiling

_SCRATCH_BYTES = 640 << 10  # on the stack of each thread
_CACHE_BYTES, _CLOCK_MHZ = 1 << 20, 3000  # typical, for the cost model
_VECTORS = {"+avx512f": (64, 32), "+avx": (32, 16), "+neon": (16, 32), "+fp-armv8": (16, 32)}  # bytes and registers
_SPECIAL_SIGNATURE = b"double (double, int __pyx_skip_dispatch)"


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


_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)  # its arguments, and some blocks


class _EntryPoint:
    """A kernel's code. It takes its arguments as one structure."""

    def __init__(self, launch: Launch) -> None:
        import llvmlite.binding as llvm

        with compiling:
            for name in set(re.findall(rb"scipy\.(\w+)\0", launch.binary.code)):
                llvm.add_symbol(f"scipy.{name.decode()}", _special_function(name.decode()))
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), toolchain.host_machine())
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(launch.binary.code))
            self._engine.finalize_object()
            self.address = self._engine.get_function_address(launch.binary.entry)
        self.call = _KERNEL(self.address)
        types = (np.ctypeslib.as_ctypes_type(of.numpy) if of else ctypes.c_void_p for of in launch.parameters.values())
        fields = [(f"argument{at}", each) for at, each in enumerate(types)]
        self.pack = type("Arguments", (ctypes.Structure,), {"_fields_": fields})


class CpuExecutable:
    def __init__(self, recipe: Recipe) -> None:
        self.workspace_bytes, self._faults = recipe.workspace_bytes, recipe.faults
        self.recipe, self._offsets = recipe, list(recipe.temporaries.values())
        self._planned = recipe.sizing(recipe.sizes) if recipe.sizes else None
        names = [*recipe.arguments, *recipe.temporaries, *recipe.sizes, STATUS.name, FIRST_FAULT.name, *recipe.steps]
        self._launches = [
            (
                _EntryPoint(launch),
                [names.index(name) for name in launch.parameters],
                launch.blocks,
                min(cpu_model().processors, launch.cpu_threads),
            )
            for launch in recipe.launches
        ]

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
        steps, order = [0] * len(self.recipe.steps), iter(launches[only] if only else launches)
        if self._faults or steps:
            status = ctypes.c_int32()
            arguments = [*arguments, ctypes.addressof(status), 0]
        if steps:
            order = map(launches.__getitem__, self.recipe.order(sizing, only, steps))
        for function, slots, blocks, threads in order:
            values = [*arguments, *steps] if steps else arguments
            own = ctypes.byref(function.pack(*[values[slot] for slot in slots]))
            if threads > 1:
                run_in_parallel(function.address, own, blocks, threads)
            else:
                function.call(own, 0, blocks)
        if self._faults and status.value:
            raise IndexOutOfRange(self._faults[status.value - 1])


def _special_function(name: str) -> int:
    try:
        from scipy.special import cython_special
    except ModuleNotFoundError:
        raise DeviceError(f"on the CPU, this kernel calls SciPy's {name}: pip install scipy") from None
    for exported, capsule in cython_special.__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse_\d+)?{name}", exported) and capsule_name(capsule) == _SPECIAL_SIGNATURE:
            return capsule_pointer(capsule)
    raise LookupError(f"this SciPy does not export {name}")
