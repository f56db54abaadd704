"""Importing numba-cuda without ml_dtypes, which takes a second, and which it needs only to know one dtype."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

_ARRAY_TYPES = "numba.cuda.np.numpy_support"


class _Refusal:
    """Other threads can still import it."""

    def __init__(self) -> None:
        self.thread, self.was_asked = threading.get_ident(), False

    def find_spec(self, name: str, *_: object) -> None:
        if name == "ml_dtypes" and threading.get_ident() == self.thread:
            self.was_asked = True
            raise ModuleNotFoundError(name=name)


class _WithBfloat16(dict[Any, Any]):
    """Numba's types by dtype, as the user's own kernels would have found them."""

    def get(self, dtype: Any, default: Any = None) -> Any:
        is_bfloat16 = getattr(dtype, "name", None) == "bfloat16" and dtype.isnative
        return sys.modules[_ARRAY_TYPES].types.bfloat16 if is_bfloat16 else super().get(dtype, default)


@contextlib.contextmanager
def without_ml_dtypes() -> Iterator[None]:
    if _ARRAY_TYPES in sys.modules:
        yield
        return
    refusal: Any = _Refusal()
    sys.meta_path = [refusal, *sys.meta_path]  # a new list, since another thread may be going through the old one
    try:
        yield
    finally:
        sys.meta_path = [each for each in sys.meta_path if each is not refusal]
        if refusal.was_asked and (module := sys.modules.get(_ARRAY_TYPES)):
            vars(module)["FROM_DTYPE"] = _WithBfloat16(module.FROM_DTYPE)
