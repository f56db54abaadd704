"""The entries to `pytorch/` and `jax/`, which are imported only when a call needs them."""

from typing import Any

from tcjit.jit.function import Hooks


def _trace(*arguments: Any, **keywords: Any) -> Any:
    from tcjit.pytorch.operator import call_operator

    return call_operator(*arguments, **keywords)


def _dispatch(*arguments: Any) -> tuple[Any, ...]:
    from tcjit.pytorch.dispatch import dispatch

    return dispatch(*arguments)


def _stage(*arguments: Any) -> tuple[Any, ...]:
    from tcjit.jax.dispatch import dispatch

    return dispatch(*arguments)


HOOKS = Hooks(_trace, _dispatch, _stage)
