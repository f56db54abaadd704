"""XLA's threads flush subnormal numbers to zero. Kernels must not, nor may the threads that they start."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_libm = ctypes.PyDLL("libm.so.6")
_DEFAULT = ctypes.c_void_p(-1)  # FE_DFL_ENV
_Environment = ctypes.c_uint64 * 16  # room for any fenv_t


@contextmanager
def keeping_subnormals() -> Iterator[None]:
    _libm.fegetenv(theirs := _Environment())
    _libm.fesetenv(_DEFAULT)
    try:
        yield
    finally:
        _libm.fesetenv(theirs)
