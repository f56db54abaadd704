"""The limits that any family's kernel must keep."""

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.errors import ScheduleError
from tcjit.support.integers import round_up

SCHEDULERS = 4
REGISTER_FILE = 65536
SPARE_REGISTERS = 24
MAX_REGISTERS = 255
_MAX_BLOCKS = 2**31 - 1
_MAX_CPU_REGISTERS = 1024  # the rest of a tile spills to the stack, which is cheap there


def register_budget(kernel: DeviceKernel) -> int:
    """The most registers that the compiler may give each thread."""
    threads = round_up(kernel.thread.extent, 128) * max(kernel.resident_blocks, 1)
    return min(REGISTER_FILE // threads // 8 * 8, MAX_REGISTERS)


def check_kernel(kernel: DeviceKernel, device: DeviceModel) -> None:
    if kernel.shared_bytes > device.shared_bytes:
        raise ScheduleError(
            f"it needs {kernel.shared_bytes} bytes of shared memory, and the limit is {device.shared_bytes}"
        )
    if device.is_gpu and kernel.block.extent > _MAX_BLOCKS:
        raise ScheduleError(f"it needs {kernel.block.extent} blocks, and the limit is {_MAX_BLOCKS}")
    if kernel.resident_blocks * kernel.thread.extent > device.threads_per_processor:
        raise ScheduleError(
            f"{kernel.resident_blocks} resident blocks of {kernel.thread.extent} threads are more than the"
            f" {device.threads_per_processor} threads of a multiprocessor"
        )
    # Array elements are not all live at once, so somewhat more than the budget can still fit.
    most = register_budget(kernel) * 3 // 2 if device.is_gpu else _MAX_CPU_REGISTERS
    if kernel.live_registers - kernel.spillable_registers > most and kernel.has_register_tile:
        raise ScheduleError(f"its register tiles hold {kernel.live_registers} values, and the limit is {most}")
