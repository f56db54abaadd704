"""Refusing work that cannot fit in the host's memory. Linux would grant it piece by piece, and then kill us."""

import contextlib
import math
import re
import resource
from pathlib import Path

from tcjit.errors import OutOfMemory
from tcjit.support.cgroups import memory_limit
from tcjit.support.messages import format_bytes

_ALWAYS_FITS = 1 << 26
_MEMINFO = Path("/proc/meminfo")


def host_capacity() -> float:
    """The most bytes that this process could ever hold. What is free now says less: caches shrink, and others end."""
    memory, swap = math.inf, 0
    with contextlib.suppress(OSError, ValueError):
        memory, swap = (int(kib) << 10 for kib in re.findall(r"(?m)^(?:Mem|Swap)Total: *(\d+)", _MEMINFO.read_text()))
    addresses = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(min(memory, memory_limit()) + swap, math.inf if addresses == resource.RLIM_INFINITY else addresses)


def require_host_memory(nbytes: int, what: str) -> None:
    if nbytes > _ALWAYS_FITS and nbytes > (capacity := host_capacity()):
        raise OutOfMemory(
            f"out of memory on the host: {format_bytes(nbytes)} more was needed for {what},"
            f" and this process can have {format_bytes(capacity)} in all"
        )
