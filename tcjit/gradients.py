"""The two names by which release 0.1.0 pickled a gradient."""

from typing import Any

from tcjit.jit.derived import likeliest
from tcjit.kernel import Kernel


def Deferred(forward: Kernel, wrt: tuple[str, ...]) -> Kernel:
    return forward.grad(*wrt)


def _derive_again(forward: Kernel, _types: None, wrt: tuple[str, ...], _of: Any, winners: Any) -> Kernel:
    likeliest((gradient := forward.grad(*wrt)).__tcjit__).compiler.adopt(winners)
    return gradient
