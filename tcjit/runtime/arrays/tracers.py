"""Recognising JAX's arrays and tracers, without importing JAX."""

import sys
from collections.abc import Sequence
from typing import Any


def is_jax_array(value: Any) -> bool:
    """A tracer is one too."""
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def has_tracers(values: Sequence[Any]) -> bool:
    kind = getattr(sys.modules.get("jax.core"), "Tracer", None)
    return kind is not None and any(isinstance(each, kind) for each in values)


def is_traced_number(value: Any) -> bool:
    """Whether it is what JAX makes of a Python number that is an argument of a transformed function."""
    return has_tracers([value]) and not value.shape and bool(value.weak_type)
