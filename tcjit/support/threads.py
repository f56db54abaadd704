"""Sharing work that releases the GIL among threads."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def side_by_side(function: Callable[[T], R], items: Sequence[T], threads: int) -> Iterator[R]:
    """As `map`. The calling thread does the work where no other can start, as once the main thread has ended."""
    if min(threads, len(items)) <= 1:
        return map(function, items)
    try:
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(threads, "tcjit")
        try:
            return pool.map(function, items)
        finally:
            pool.shutdown(wait=False)
    except RuntimeError:
        return map(function, items)
