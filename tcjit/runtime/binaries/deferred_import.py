"""Importing numba-cuda without two libraries that it hardly uses, and that would treble its start-up."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

_ARRAY_TYPES = "numba.cuda.np.numpy_support"
_ARRAY_MATH = "numba.cuda.np.arraymath"


class _Refusal:
    """Other threads can still import it."""

    def __init__(self, name: str) -> None:
        self.name, self.thread, self.was_asked = name, threading.get_ident(), False

    def find_spec(self, name: str, *_: object) -> None:
        if name == self.name and threading.get_ident() == self.thread:
            self.was_asked = True
            raise ModuleNotFoundError(name=name)


class _WithBfloat16(dict[Any, Any]):
    """Numba's types by dtype, as the user's own kernels would have found them."""

    def get(self, dtype: Any, default: Any = None) -> Any:
        is_bfloat16 = getattr(dtype, "name", None) == "bfloat16" and dtype.isnative
        return sys.modules[_ARRAY_TYPES].types.bfloat16 if is_bfloat16 else super().get(dtype, default)


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[_Refusal]:
    refusal: Any = _Refusal(name)
    sys.meta_path = [refusal, *sys.meta_path]  # a new list, since another thread may be going through the old one
    try:
        yield refusal
    finally:
        sys.meta_path = [each for each in sys.meta_path if each is not refusal]


def import_numba_cuda() -> Any:
    """It wants ml_dtypes only to know one dtype, and SciPy to ask for a BLAS that no GPU can call."""
    if _ARRAY_MATH not in sys.modules:
        with _refusing("ml_dtypes") as refusal:
            cuda = importlib.import_module("numba.cuda")
        if refusal.was_asked:
            vars(sys.modules[_ARRAY_TYPES])["FROM_DTYPE"] = _WithBfloat16(sys.modules[_ARRAY_TYPES].FROM_DTYPE)
        if cuda.implementation == "NVIDIA":
            with _refusing("scipy.linalg"):
                importlib.import_module(_ARRAY_MATH)
    return importlib.import_module("numba.cuda")
