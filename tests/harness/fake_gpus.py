"""A machine with any number of GPUs, for the tuner's own process and for its workers.

The driver and the compiler are stand-ins, and everything above them is real. Compiling and running take simulated
times, which are slept. Every kernel computes C = A @ B for square matrices, unless a comment in its source asks for a
fault. Run as a module, this is the fork server of such a machine.
"""

import ast
import ctypes
import json
import math
import os
import re
import signal
import time
import uuid
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from tcjit.runtime.binaries import toolchain
from tcjit.runtime.cuda import device as gpu
from tcjit.runtime.cuda import driver
from tcjit.runtime.recipe import Binary
from tcjit.tune.workers import compile_pool, forkserver, local
from tests.harness.fake_cuda import MEMORY_BYTES, FakeCuda

MATMUL = "def matmul(float(M, K) A, float(K, N) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) }"
ONE_LAUNCH = {"schedule": {"split": 1}}

_VARIABLE = "TCJIT_FAKE_MACHINE"
_OUT_OF_MEMORY, _NO_DEVICE, _ILLEGAL_ADDRESS = 2, 100, 700


@dataclass
class Machine:
    log: str  # the file in which every process notes what it does with a GPU
    models: list[str]  # of each GPU
    slowness: list[float] = field(default_factory=list)  # of the first few
    full: list[int] = field(default_factory=list)  # the GPUs that have no memory left
    kernel_us: float = 50  # schedules take from this to twice this
    compile_s: float = 0
    cores: int = 4

    @staticmethod
    def current():
        return Machine(**json.loads(os.environ[_VARIABLE]))

    def install(self, monkeypatch):
        monkeypatch.setenv(_VARIABLE, json.dumps(asdict(self)))
        monkeypatch.setattr(driver, "_driver", driver.Driver(SimulatedCuda(self)))
        monkeypatch.setattr(gpu, "_gpus", {})
        monkeypatch.setattr(toolchain, "cuda_version", lambda driver_major=13: (13, 0))
        monkeypatch.setattr(local, "_SERVER_MODULE", "tests.harness.fake_gpus")
        monkeypatch.setattr(compile_pool, "usable_cores", lambda: self.cores)
        return self

    def note(self, what, card, **details):
        with open(self.log, "a") as file:
            file.write(json.dumps({"what": what, "card": card, "pid": os.getpid(), **details}) + "\n")

    def notes(self, what):
        lines = Path(self.log).read_text().splitlines() if os.path.exists(self.log) else []
        return [note for note in map(json.loads, lines) if note["what"] == what]


class SimulatedCuda(FakeCuda):
    def __init__(self, machine):
        super().__init__()
        self.machine, self.cards = machine, list(range(len(machine.models)))
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            names = filter(None, visible.split(","))
            self.cards = [int(name) if name.isdigit() else uuid.UUID(name.removeprefix("GPU-")).int for name in names]
        self._busy_until, self._status, self._captured, self._graphs = 0, 0, None, [None]

    @property
    def card(self):
        return self.cards[self.current]

    def _Init(self, flags):
        return 0 if self.cards else _NO_DEVICE

    def _DeviceGetCount(self, result):
        result.value = len(self.cards)

    def _DeviceGetName(self, text, length, device):
        text.value = self.machine.models[self.cards[device]].encode()

    def _DeviceGetUuid(self, result, device):
        result.raw = self.cards[device].to_bytes(16)

    def _DevicePrimaryCtxRetain(self, result, device):
        self.machine.note("context", self.cards[device], parent=os.getppid())
        super()._DevicePrimaryCtxRetain(result, device)

    def _CtxSetCurrent(self, context):
        self.stack[-1:] = [context]

    def _StreamCreate(self, result, flags):
        result.value = 1

    def _MemAlloc(self, result, nbytes, stream=None):
        if nbytes > MEMORY_BYTES or self.card in self.machine.full:
            return _OUT_OF_MEMORY
        self.machine.note("allocation", self.card)
        result.value = self.allocate(nbytes, self.current)

    _MemAllocAsync = _MemAlloc

    def _MemFree(self, address):
        self._MemFreeAsync(address, 0)

    def _MemsetD8Async(self, address, byte, nbytes, stream):
        self._bytes(address, nbytes)[:] = byte

    def _MemcpyHtoDAsync(self, target, source, nbytes, stream):
        self.machine.note("upload", self.card, checksum=zlib.crc32(ctypes.string_at(source, nbytes)))
        super()._MemcpyHtoDAsync(target, source, nbytes, stream)

    def _ModuleLoadData(self, result, code):
        kernel = json.loads(code)
        self.machine.note("load", self.card, kernel=kernel["checksum"])
        result.value = len(self.functions)
        self.functions.append(kernel)
        return _OUT_OF_MEMORY if kernel["fault"] == "memory" else 0

    _ModuleUnload = _GraphDestroy = _GraphExecDestroy = FakeCuda._needs_only_a_context

    def _LaunchKernelEx(self, config, function, parameters, extra):
        kernel = self.functions[function]
        if kernel["fault"] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        self._status = self._status or _ILLEGAL_ADDRESS * (kernel["fault"] == "address")
        memories = (self.own_memory(ctypes.c_uint64.from_address(slot).value)[0] for slot in parameters)
        flat = {name: memory.view(np.float32) for name, memory in zip(kernel["parameters"], memories, strict=True)}
        a, b, c = (flat[name].reshape(math.isqrt(flat[name].size), -1) for name in "ABC")
        is_reloaded = self.functions.count(kernel) > 1
        c[...] = a @ b + (kernel["fault"] == "wrong" or (kernel["fault"] == "later" and is_reloaded))
        # Each model ranks the schedules in its own way.
        luck = zlib.crc32(f"{kernel['checksum']}{self.machine.models[self.card]}".encode()) / 2**32
        luck = -0.5 if kernel["fault"] == "later" else luck  # it wins, and is wrong only when it is loaded again
        slowness = dict(enumerate(self.machine.slowness)).get(self.card, 1)
        self._occupy(3600 if kernel["fault"] == "hang" else self.machine.kernel_us * (1 + luck) * slowness / 1e6)

    def _occupy(self, seconds):
        if self._captured is None:
            self._busy_until = max(self._busy_until, time.monotonic()) + seconds
            self.events[0] = (self.events[0] or 0) + seconds  # the GPU's own clock, which no load on the host disturbs
            self.machine.note("work", self.card, at=self._busy_until - seconds, until=self._busy_until)
        else:
            self._captured += seconds

    def _StreamBeginCapture(self, stream, mode):
        self._captured = 0

    def _StreamEndCapture(self, stream, graph):
        graph.value = len(self._graphs)
        self._graphs.append(self._captured)
        self._captured = None

    def _GraphInstantiateWithFlags(self, result, graph, flags):
        result.value = graph

    def _GraphLaunch(self, graph, stream):
        self._occupy(self._graphs[graph])

    def _EventRecord(self, event, stream):
        self.events[event] = self.events[0] or 0

    def _EventElapsedTime(self, result, start, end):
        result.value = (self.events[end] - self.events[start]) * 1000

    def _StreamSynchronize(self, *_):
        time.sleep(max(self._busy_until - time.monotonic(), 0))
        return self._status

    _EventSynchronize = _StreamSynchronize


def _build(job):
    fault = "".join(re.findall(r"# fault: (\w+)", job.source))
    time.sleep(3600 if fault == "slow_compile" else Machine.current().compile_s)
    if fault == "compile":
        raise RuntimeError("the compiler refused")
    if fault == "compiler_crash":
        os.kill(os.getpid(), signal.SIGKILL)
    [function] = (node for node in ast.parse(job.source).body if isinstance(node, ast.FunctionDef))
    parameters = [each.arg for each in function.args.args]
    kernel = {"parameters": parameters, "fault": fault, "checksum": zlib.crc32(job.source.encode())}
    return Binary(json.dumps(kernel).encode(), "entry")


def stand_in_for_cuda():
    """In a worker, which learns of its machine only after it has been forked."""
    load = ctypes.CDLL
    ctypes.CDLL = lambda name, *rest, **more: (
        SimulatedCuda(Machine.current()) if name == "libcuda.so.1" else load(name, *rest, **more)
    )
    toolchain.build, toolchain.to_ptx = _build, repr


if __name__ == "__main__":
    stand_in_for_cuda()
    forkserver.main()
