"""A stand-in for libcuda with two GPUs. Kernels run in the interpreter.

Device addresses are not mapped in this process, and each belongs to one GPU: a kernel or a copy that is given
any other address fails, where real hardware would report an illegal access.
"""

import ctypes
import gc
import hashlib
from dataclasses import dataclass

import numpy as np

from tcjit.codegen.ir.expr import Buffer
from tcjit.codegen.ir.statements import STATUS
from tcjit.jit import compiler
from tcjit.runtime.arrays import transfer
from tcjit.runtime.arrays.memory import numpy_view
from tcjit.runtime.binaries import build as binaries
from tcjit.runtime.binaries import toolchain
from tcjit.runtime.cuda import capture, driver
from tcjit.runtime.cuda import device as gpu
from tcjit.runtime.cuda.driver import EVERY_STREAM, Attribute
from tcjit.runtime.cuda.faults import faults
from tcjit.runtime.recipe import Binary
from tests.harness.interpreter import Memory, require, run_kernel

_ATTRIBUTES = {
    Attribute.CLOCK_KHZ: 1_400_000,
    Attribute.MULTIPROCESSORS: 2,
    Attribute.MEMORY_CLOCK_KHZ: 1_000_000,
    Attribute.MEMORY_BUS_BITS: 1024,
    Attribute.L2_BYTES: 4 << 20,
    Attribute.THREADS_PER_MULTIPROCESSOR: 2048,
    Attribute.COMPUTE_MAJOR: 8,
    Attribute.COMPUTE_MINOR: 0,
    Attribute.SHARED_BYTES_OPT_IN: 99 * 1024,
    Attribute.HAS_MEMORY_POOLS: 1,
}
MEMORY_BYTES = 64 << 20
OWN_STREAM = 0x2000
_CONTEXT_BASE = 0x1000


@dataclass
class Block:
    data: np.ndarray
    gpu: int | None  # None for pinned host memory
    is_managed: bool = False


class FakeCuda:
    def __init__(self):
        self.version = 13000
        self.attributes = dict(_ATTRIBUTES)
        self.blocks: dict[int, Block] = {}
        self.kernels, self.functions = {}, [None]
        self.stack: list[int] = []
        self.opened: set[int] = set()
        self.launches: list[tuple[int, int]] = []  # GPU and stream
        self.waits: list[tuple[int, int]] = []  # the stream that waits, and the one it waits for
        self.events = [None]
        self.capturing: set[int] = set()
        self._next_address = 0x6000_0000_0000

    def __getattr__(self, function):
        if not function.startswith("cu"):
            raise AttributeError(function)
        method = getattr(self, "_" + function.removeprefix("cu").removesuffix("_v2"))

        def call(*arguments):
            plain = [
                (each.value or 0) if type(each) is ctypes.c_void_p else getattr(each, "_obj", each)
                for each in arguments
            ]
            return method(*plain) or 0

        return call

    @property
    def current(self):
        require(self.stack, "no context is current")
        return self.stack[-1] - _CONTEXT_BASE

    def allocate(self, nbytes, ordinal, is_managed=False):
        data = np.full(nbytes, 0xEE, np.uint8)
        address = data.ctypes.data if ordinal is None else self._next_address
        self._next_address += (nbytes + 511) // 256 * 256
        self.blocks[address] = Block(data, ordinal, is_managed)
        return address

    def find(self, address):
        return next(((at, b) for at, b in self.blocks.items() if at <= address < at + b.data.size), (0, None))

    def own_memory(self, address, nbytes=0):
        """The block that holds these bytes on the current GPU, and where in it they start."""
        start, block = self.find(address)
        require(block is not None and block.gpu == self.current, f"illegal address {address:#x} on GPU {self.current}")
        require(address + nbytes <= start + block.data.size, "a copy runs past its allocation")
        return block.data, address - start

    def _bytes(self, address, nbytes):
        data, offset = self.own_memory(address, nbytes)
        return data[offset : offset + nbytes]

    def _Init(self, flags):
        pass

    def _GetErrorName(self, status, text):
        text.value = f"FAKE_ERROR_{status}".encode()

    _GetErrorString = _GetErrorName

    def _DriverGetVersion(self, result):
        result.value = self.version

    def _DeviceGetCount(self, result):
        result.value = 2

    def _DeviceGet(self, result, ordinal):
        result.value = ordinal

    def _DeviceGetAttribute(self, result, attribute, device):
        result.value = self.attributes[attribute]

    def _DeviceGetName(self, text, length, device):
        text.value = b"Fake GPU"

    def _DeviceGetUuid(self, result, device):
        result.raw = device.to_bytes(16)

    def _DeviceTotalMem(self, result, device):
        result.value = MEMORY_BYTES

    def _DevicePrimaryCtxRetain(self, result, device):
        self.opened.add(device)
        result.value = _CONTEXT_BASE + device

    def _CtxPushCurrent(self, context):
        self.stack.append(context)

    def _CtxPopCurrent(self, result):
        result.value = self.stack.pop()

    def _CtxGetCurrent(self, result):
        result.value = self.stack[-1] if self.stack else None

    def _needs_only_a_context(self, *_):
        assert self.current >= 0

    _CtxSynchronize = _StreamSynchronize = _ThreadExchangeStreamCaptureMode = _needs_only_a_context
    _EventDestroy = _FuncSetAttribute = _needs_only_a_context

    def _StreamIsCapturing(self, stream, result):
        result.value = stream in self.capturing

    def _StreamCreate(self, result, flags):
        result.value = OWN_STREAM

    def _CtxRecordEvent(self, context, event):
        self._EventRecord(event, EVERY_STREAM)

    def _CtxWaitEvent(self, context, event):
        self._StreamWaitEvent(EVERY_STREAM, event, 0)

    def _EventCreate(self, result, flags):
        result.value = len(self.events)
        self.events.append(None)

    def _EventRecord(self, event, stream):
        self.events[event] = stream

    def _StreamWaitEvent(self, stream, event, flags):
        self.waits.append((stream, self.events[event]))

    def _MemAllocAsync(self, result, nbytes, stream):
        if nbytes > MEMORY_BYTES:
            return 2
        result.value = self.allocate(nbytes, self.current)

    def _MemFreeAsync(self, address, stream):
        require(self.blocks.pop(address).gpu == self.current, "memory is freed on another GPU")

    def _MemHostAlloc(self, result, nbytes, flags):
        result.value = self.allocate(nbytes, None)

    def _PointerGetAttributes(self, count, attributes, results, address):
        _, block = self.find(address)
        values = (0, 0, -2) if block is None else (1 + (block.gpu is not None), block.is_managed, block.gpu or 0)
        for result, value in zip(results, values, strict=True):
            ctypes.c_int.from_address(result).value = value

    def _MemcpyHtoDAsync(self, target, source, nbytes, stream):
        self._bytes(target, nbytes)[:] = np.frombuffer(ctypes.string_at(source, nbytes), np.uint8)

    def _MemcpyDtoHAsync(self, target, source, nbytes, stream):
        ctypes.memmove(target, self._bytes(source, nbytes).ctypes.data, nbytes)

    def _MemcpyDtoDAsync(self, target, source, nbytes, stream):
        self._bytes(target, nbytes)[:] = self._bytes(source, nbytes)

    def _ModuleLoadData(self, result, code):
        result.value = len(self.functions)
        self.functions.append((self.kernels[code], self.current))

    def _ModuleGetFunction(self, result, module, name):
        result.value = module

    def _LaunchKernelEx(self, config, function, parameters, extra):
        kernel, ordinal = self.functions[function]
        require(ordinal == self.current, "a kernel is launched in another GPU's context")
        require(config.block[0] == kernel.thread.extent, "wrong block")
        self.launches.append((ordinal, config.stream or 0))
        run_kernel(kernel, dict(map(self._argument, kernel.parameters, parameters)), config.grid[0])

    def _argument(self, parameter, slot):
        dtype = parameter.dtype.numpy
        if not isinstance(parameter, Buffer):
            return parameter.name, np.frombuffer(ctypes.string_at(slot, dtype.itemsize), dtype)[0]
        address = ctypes.c_uint64.from_address(slot).value
        data, offset = (self.blocks[address].data, 0) if parameter == STATUS else self.own_memory(address)
        require(address % dtype.itemsize == 0, "misaligned address")
        return parameter.name, Memory(
            data[: data.size // dtype.itemsize * dtype.itemsize].view(dtype), offset // dtype.itemsize, address
        )

    def array(self, values, ordinal, is_managed=False, stream=None, shift_bytes=0):
        return FakeArray(self, np.asarray(values), ordinal, is_managed, stream, shift_bytes)


class FakeArray:
    """Another library's array, with the strides of the values that it was made from."""

    def __init__(self, cuda, values, ordinal, is_managed, stream, shift_bytes):
        view = numpy_view(values)
        start = cuda.allocate(max(len(view.span), 1) + shift_bytes, ordinal, is_managed)
        first = view.pointer - view.span.start + shift_bytes
        self.values = np.ndarray(values.shape, values.dtype, cuda.blocks[start].data, first, values.strides)
        self.values[...] = values
        self.__cuda_array_interface__ = {
            "shape": values.shape,
            "typestr": values.dtype.str,
            "data": (start + first, False),
            "strides": values.strides,
            "stream": stream,
            "version": 3,
        }


def install_fake_cuda(monkeypatch):
    cuda, real_job_for, real_build = FakeCuda(), binaries.job_for, toolchain.build

    def token(job):
        return hashlib.sha256(job.source.encode()).hexdigest().encode()

    def job_for(kernel, plan, fast_math):
        job = real_job_for(kernel, plan, fast_math)
        cuda.kernels[token(job)] = kernel
        return job

    def build(job):
        return Binary(token(job), "entry") if job.compute_capability else real_build(job)

    real_faults = dict(vars(faults))
    monkeypatch.setattr(driver, "_driver", driver.Driver(cuda))
    monkeypatch.setattr(gpu, "_gpus", {})
    monkeypatch.setattr(capture, "current_streams", lambda ordinal: {0})  # PyTorch and CuPy know only real GPUs
    for module in (binaries, compiler):
        monkeypatch.setattr(module, "job_for", job_for)
    monkeypatch.setattr(toolchain, "build", build)
    monkeypatch.setattr(toolchain, "cuda_version", lambda driver_major=13: (13, 0))
    faults.reset()
    gc.collect(1)
    gc.freeze()  # so that the collection below walks only what the test made
    yield cuda
    transfer._copier.cache_clear()
    gc.collect()
    vars(faults).update(real_faults)
    assert not cuda.stack, "the current context was not put back"


def add_timing(cuda, launch_us=500):
    """Gives it what the tuner's timers call. Every launch takes the same time, and a captured one does not run."""
    launch, record, graphs, captured, marks = cuda._LaunchKernelEx, cuda._EventRecord, [None], [], {}
    replayed = []

    def set_current(context):
        cuda.stack[-1] = context

    def launch_or_capture(config, *rest):
        return captured.append(1) if config.stream in cuda.capturing else launch(config, *rest)

    def end_capture(stream, graph):
        cuda.capturing.remove(stream)
        graph.value = len(graphs)
        graphs.append(len(captured))
        captured.clear()

    def mark(event, stream):
        marks[event] = (len(cuda.launches) + sum(replayed)) * launch_us / 1000
        record(event, stream)

    vars(cuda).update(
        dict.fromkeys(
            ("_EventSynchronize", "_GraphDestroy", "_GraphExecDestroy", "_ModuleUnload", "_StreamDestroy"),
            cuda._needs_only_a_context,
        ),
        _CtxSetCurrent=set_current,
        _MemAlloc=lambda result, nbytes: cuda._MemAllocAsync(result, nbytes, 0),
        _MemFree=lambda address: cuda._MemFreeAsync(address, 0),
        _LaunchKernelEx=launch_or_capture,
        _StreamBeginCapture=lambda stream, mode: cuda.capturing.add(stream),
        _StreamEndCapture=end_capture,
        _GraphInstantiateWithFlags=lambda result, graph, flags: setattr(result, "value", graph),
        _GraphLaunch=lambda graph, stream: replayed.append(graphs[graph]),
        _EventRecord=mark,
        _EventElapsedTime=lambda result, start, end: setattr(result, "value", marks[end] - marks[start]),
    )
