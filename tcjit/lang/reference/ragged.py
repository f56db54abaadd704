"""Listing the points of a statement with ragged ranges, so that the reference's work follows them too."""

from collections.abc import Callable, Iterator, Mapping
from math import prod

import numpy as np

from tcjit.errors import IndexOutOfRange
from tcjit.lang.dtypes import Array
from tcjit.lang.program import Bounds, Statement, indices_in, leaves_hull_message, reads_in, with_those_in_bounds
from tcjit.lang.sizes import LONGEST

Points = Mapping[str, Array]  # the value of each index at each point of a list

_USUAL_LENGTH = 1024  # of a range that nothing limits


def ragged_points(
    statement: Statement,
    hulls: Mapping[str, range],
    wanted: Mapping[str, Array | range],
    evaluate: Callable[[Bounds, Points], list[Array]],
    at_once: int,
) -> Iterator[Points]:
    """Those with `wanted` values, in lists of at most `at_once`."""
    order = with_those_in_bounds([*statement.bounds, *wanted], statement.bounds)
    order = [index for index in order if index not in statement.loop_indices]

    def extended(points: Points, count: int) -> Iterator[Points]:
        if len(points) == len(order):
            yield points
            return
        values, hull = wanted[index := order[len(points)]], hulls[index]
        ends = evaluate(statement.bounds[index], points) if index in statement.bounds else (hull.start, hull.stop)
        lo, hi = (np.broadcast_to(end, count) for end in ends)
        if ((lo < hi) & ((lo < hull.start) | (hi > hull.stop))).any():
            raise IndexOutOfRange(leaves_hull_message(statement, index))
        first, stop = (_count_below(values, end) for end in (lo, np.maximum(lo, hi)))
        totals = np.cumsum(stop - first)
        for start in range(0, totals[-1], at_once):
            numbers = np.arange(start, min(start + at_once, totals[-1]))
            owners = np.searchsorted(totals, numbers, "right")
            at = stop[owners] - (totals[owners] - numbers)
            own = at + values.start if isinstance(values, range) else values[at]
            yield from extended({name: each[owners] for name, each in points.items()} | {index: own}, len(numbers))

    fixed = (each for index, each in wanted.items() if index not in statement.bounds)
    return extended({}, 1) if all(map(len, fixed)) else iter(())


def _count_below(values: Array | range, limits: Array) -> Array:
    if isinstance(values, range):
        return np.asarray(np.clip(limits, values.start, values.stop) - values.start)
    return np.searchsorted(values, limits)


def likely_points(statement: Statement, hulls: Mapping[str, range], wanted: Mapping[str, Array | range]) -> int:
    """Ranges that start at offsets are taken to share their hull."""

    def length(index: str) -> float:
        if index not in statement.bounds:
            return len(wanted[index])
        lo, _ = statement.bounds[index]
        sharing = prod(len(hulls[each]) for each in indices_in([lo])) if reads_in([lo]) else 1
        return _USUAL_LENGTH if len(hulls[index]) == LONGEST else len(wanted[index]) / max(sharing, 1)

    searched = with_those_in_bounds(statement.bounds, statement.bounds)
    return int(
        prod(map(length, wanted)) + prod(length(x) for x in searched if x not in statement.bounds) * bool(searched)
    )
