"""Remembering the results of pure functions for the length of one compilation."""

import contextlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_MOST_RESULTS = 1 << 13  # of each function

_clearers: list[Callable[[], None]] = []


def remembered(function: F) -> F:
    cached = lru_cache(maxsize=_MOST_RESULTS)(function)
    _clearers.append(cached.cache_clear)
    return cast(F, cached)


@contextlib.contextmanager
def forgetting_afterwards() -> Iterator[None]:
    """What is remembered runs to a million objects, which would slow every later pass of the collector."""
    try:
        yield
    finally:
        for clear in _clearers:
            clear()
