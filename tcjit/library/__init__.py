"""Common operators, as kernels. Their text is in the `.tc` files beside this one."""

from tcjit.api import library
from tcjit.jit.comprehension import Comprehension
from tcjit.kernel import Kernel, make_kernel

__all__ = library.names()


def __getattr__(name: str) -> Kernel:
    """A kernel is made on its first use."""
    if not (function := library.function_named(name)):
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    kernel: Kernel = globals().setdefault(name, make_kernel(Comprehension(function)))
    return kernel


def __dir__() -> list[str]:
    return __all__
