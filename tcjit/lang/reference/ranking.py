"""`argmax`, `argmin` and the best K, for the reference evaluator."""

from collections.abc import Sequence

import numpy as np

from tcjit.lang.dtypes import Array
from tcjit.lang.program import Reducer, Statement
from tcjit.lang.reference import rounding
from tcjit.lang.reference.rounding import Estimate


def best(statement: Statement, terms: Estimate, points: Array, count: int) -> Estimate:
    """The best `count` along the last axis, or their `points`. Where there are fewer, the rest are as for none."""
    assert statement.reducer
    values, slack = terms.value, np.broadcast_to(terms.slack, terms.value.shape)
    order = _best_first(values, statement.reducer, count)
    if not statement.gives_position:
        found, missing = np.take_along_axis(values, order, -1), statement.reducer.identity(statement.value.dtype)
        error = np.broadcast_to(slack.max(-1, keepdims=True, initial=0), order.shape)
    else:
        found, missing, error = points[order], -1, np.zeros(order.shape)
        if terms.error is not None and order.size:
            error = _doubt(terms, points, order) if count == 1 else _doubt_in_order(terms, points, statement, count)
    gap = [(0, 0)] * (order.ndim - 1) + [(0, count - order.shape[-1])]
    return Estimate(np.pad(found, gap, constant_values=np.array(missing, found.dtype)), np.pad(error, gap))


def _best_first(values: Array, reducer: Reducer, count: int) -> Array:
    """NaN comes first, and the lower position wins a tie."""
    if count == 1 and values.size:
        return np.asarray((np.argmax if reducer is Reducer.MAX else np.argmin)(values, -1, keepdims=True))
    if reducer is Reducer.MAX:
        values = -values if values.dtype.kind == "f" else ~values
    return np.asarray(np.lexsort((values, values == values), -1)[..., :count])


def _doubt(terms: Estimate, points: Array, winner: Array) -> Array:
    """Any term may win that comes within its error of the extreme."""
    rivals = rounding.may_tie(terms, winner)
    return np.asarray(np.where(rivals, np.abs(points - points[winner]), 0.0).max(-1, keepdims=True))


def _doubt_in_order(terms: Estimate, points: Array, statement: Statement, count: int) -> Array:
    """A rank is certain only if rounding cannot bring its term level with either neighbour."""
    assert statement.reducer
    ordered = np.take_along_axis(terms.value, _best_first(terms.value, statement.reducer, count + 1), -1)
    room = 4 * np.broadcast_to(terms.slack, terms.value.shape).max(-1, keepdims=True)
    is_close = (rounding.distance(ordered[..., 1:], ordered[..., :-1]) <= room) & (room > 0)
    is_close = np.pad(is_close, [(0, 0)] * (ordered.ndim - 1) + [(1, 1)])
    return np.where(is_close[..., 1:] | is_close[..., :-1], float(np.ptp(points)), 0)[..., :count]


def joined(parts: Sequence[Estimate]) -> Estimate:
    """The parts, concatenated along the last axis."""
    values = np.concatenate([part.value for part in parts], -1)
    if all(part.error is None for part in parts):
        return Estimate(values)
    return Estimate(values, np.concatenate([np.broadcast_to(part.slack, part.value.shape) for part in parts], -1))
