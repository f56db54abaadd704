"""Running a recipe on a GPU."""

import ctypes
import struct
from collections.abc import Iterable, Sequence
from ctypes import byref, c_void_p
from typing import Any

from tcjit.codegen.ir.statements import FIRST_FAULT, STATUS
from tcjit.runtime.cuda.device import Gpu
from tcjit.runtime.cuda.driver import LaunchConfig
from tcjit.runtime.cuda.faults import faults
from tcjit.runtime.cuda.tensor_maps import EncodedMap
from tcjit.runtime.recipe import Launch, Recipe, Sizing
from tcjit.support.forking import child_safe_lock

_SLOT_BYTES = 8
_MAX_DYNAMIC_SHARED_BYTES = 8  # the function attribute
_SHARED_BYTES_WITHOUT_ASKING = 48 * 1024


class GpuExecutable:
    """Every parameter has a slot in one block of memory, which a call fills once for all its launches.

    Modules stay loaded unless `unload` is called, because a captured graph may outlive this object.
    """

    def __init__(self, recipe: Recipe, gpu: Gpu) -> None:
        self.gpu, self.workspace_bytes = gpu, recipe.workspace_bytes
        self.recipe, self._offsets = recipe, list(recipe.temporaries.values())
        self._planned = recipe.sizing(recipe.sizes) if recipe.sizes else None
        names = [*recipe.arguments, *recipe.temporaries, *recipe.sizes, *recipe.steps, STATUS.name, FIRST_FAULT.name]
        self._slots = (ctypes.c_uint64 * len(names))()
        formats = [
            f"{dtype.numpy.char}{_SLOT_BYTES - dtype.itemsize}x" if dtype else "Q"
            for dtype in recipe.arguments.values()
        ]
        formats += ["Q"] * len(self._offsets) + ["q"] * len(recipe.sizes)
        self._pack = struct.Struct("@" + "".join(formats)).pack_into
        if recipe.faults:
            self._slots[-2:] = list(faults.register(gpu, recipe.faults))
        addresses = {name: ctypes.addressof(self._slots) + _SLOT_BYTES * at for at, name in enumerate(names)}
        self._steps: Any = (ctypes.c_int64 * len(recipe.steps)).from_buffer(self._slots, len(formats) * _SLOT_BYTES)
        self._modules: list[int] = []
        self._maps: list[EncodedMap] = []
        with gpu.current():
            self._launches = [self._load(launch, addresses) for launch in recipe.launches]
        self._lock = child_safe_lock()
        self._context, self._current = gpu.context, c_void_p()
        self._current_reference = byref(self._current)
        self._get_current, self._launch = gpu.driver.library.cuCtxGetCurrent, gpu.driver.library.cuLaunchKernelEx

    def _load(self, launch: Launch, addresses: dict[str, int]) -> tuple[LaunchConfig, tuple[object, ...]]:
        driver = self.gpu.driver
        self._modules.append(driver.handle("cuModuleLoadData", launch.binary.code))
        function = driver.handle("cuModuleGetFunction", self._modules[-1], launch.binary.entry.encode())
        if launch.shared_bytes > _SHARED_BYTES_WITHOUT_ASKING:
            driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, launch.shared_bytes)
        config = LaunchConfig((launch.blocks, 1, 1), (launch.threads, 1, 1), launch.shared_bytes)
        maps = [EncodedMap(each, addresses[each.buffer.name], driver) for each in launch.tensor_maps]
        self._maps += maps
        slots = [*(addresses[name] for name in launch.parameters), *(each.address for each in maps)]
        parameters = (c_void_p * len(slots))(*slots)
        return config, (byref(config), c_void_p(function), byref(parameters), None)

    def run(
        self,
        given: Sequence[int | float],
        workspace: int,
        stream: int,
        only: slice | None = None,
        sizing: Sizing | None = None,
    ) -> None:
        arguments = [*given, *[workspace + offset for offset in self._offsets]] if self._offsets else given
        with self._lock:
            if sizing := sizing or self._planned:
                arguments = [*arguments, *sizing.values]
                for (config, _), blocks in zip(self._launches, sizing.blocks, strict=True):
                    config.grid[0] = blocks
            self._pack(self._slots, 0, *arguments)
            self._get_current(self._current_reference)
            if self._current.value == self._context:
                for tensor_map in self._maps:
                    tensor_map.refresh()
                launches: Iterable[tuple[LaunchConfig, Any]] = self._launches[only] if only else self._launches
                if self._steps:  # the driver copies the parameters as it launches
                    launches = map(self._launches.__getitem__, self.recipe.order(sizing, only, self._steps))
                for config, parameters in launches:
                    config.stream = stream
                    if status := self._launch(*parameters):
                        self.gpu.driver.check(status, f"a launch on {self.gpu}")
                return
        with self.gpu.current():
            self.run(given, workspace, stream, only, sizing)

    def unload(self) -> None:
        self._launches.clear()
        with self.gpu.current():
            while self._modules:
                self.gpu.driver.call("cuModuleUnload", self._modules.pop())
