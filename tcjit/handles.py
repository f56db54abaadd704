"""Names for kernels, by which a compiled PyTorch graph calls them."""

import itertools
import uuid
from typing import Any
from weakref import WeakValueDictionary

from tcjit.runtime import cache

_kernels: WeakValueDictionary[str, Any] = WeakValueDictionary()
_serials = itertools.count()


def register(kernel: object, name: str, meaning: object, backward: Any = None) -> str:
    """PyTorch keeps graphs on disk, so a handle changes with anything that could change the graph."""
    pulled_by = backward and (getattr(backward, "_handle", None) or uuid.uuid4().hex)
    handle = f"{name}.{cache.key_of(meaning, pulled_by)[:16]}.{next(_serials)}"
    _kernels[handle] = kernel
    return handle


def find(handle: str) -> Any:
    return _kernels.get(handle)
