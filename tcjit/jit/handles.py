"""Names for kernels, by which a compiled PyTorch graph calls them."""

import itertools
from typing import Any
from weakref import WeakValueDictionary

from tcjit.runtime.binaries import cache

by_handle: WeakValueDictionary[str, Any] = WeakValueDictionary()
_serials = itertools.count()


def register(kernel: object, name: str, *meaning: object) -> str:
    """PyTorch keeps graphs on disk, so a handle changes with anything that could change the graph."""
    handle = f"{name}.{cache.key_of(*meaning)[:16]}.{next(_serials)}"
    by_handle[handle] = kernel
    return handle
