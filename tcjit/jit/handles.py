"""Names for kernels, by which a compiled PyTorch graph calls them."""

import itertools
import re
from typing import Any
from weakref import WeakValueDictionary

from tcjit.runtime.binaries import cache

by_handle: WeakValueDictionary[str, Any] = WeakValueDictionary()
_serials = itertools.count()


def register(kernel: object, name: str, *meaning: object) -> str:
    """PyTorch keeps graphs on disk, so a handle changes with anything that could change the graph."""
    name = re.sub(r"""[/\\'"\r\n]""", "_", name)  # a slash starts a step, and PyTorch writes handles into code
    handle = f"{name}.{cache.key_of(*meaning)[:16]}.{next(_serials)}"
    by_handle[handle] = kernel
    return handle


def add_former_name(handle: str, *meaning: object) -> None:
    """For the graphs of a release that described the same kernel by another `meaning`."""
    name, _, serial = handle.rsplit(".", 2)
    by_handle[f"{name}.{cache.key_of(*meaning)[:16]}.{serial}"] = by_handle[handle]


def find(handle: str) -> Any:
    """A stored graph may number a kernel otherwise than this process does. That matters only among twins."""
    if found := by_handle.get(handle):
        return found
    stem = handle.rpartition(".")[0]
    alike = [kernel for name, kernel in list(by_handle.items()) if name.rpartition(".")[0] == stem]
    return alike[0] if len(alike) == 1 else None
