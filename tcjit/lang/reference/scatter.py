"""What a scatter has combined so far in each element of its target, for the reference evaluator."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from tcjit.lang import numerics
from tcjit.lang.dtypes import Array, DType
from tcjit.lang.program import Reducer
from tcjit.lang.reference import rounding
from tcjit.lang.reference.rounding import Estimate


class Totals:
    def __init__(self, reducer: Reducer, start: Estimate, wide: np.dtype[np.generic], with_errors: bool) -> None:
        self.reducer, self.shape, self.with_errors = reducer, start.value.shape, with_errors
        self.values = start.value.astype(wide).reshape(-1)
        if with_errors:
            self.sizes = np.abs(self.values.astype(np.float64))
            self.counts = np.ones(self.values.size)
            self.strays = np.zeros(self.shape)
            self.slack = self._carried(self.sizes, np.broadcast_to(start.slack, self.shape).flatten())

    def _carried(self, sizes: Array, slack: Array) -> Array:
        """A product carries the largest size that each factor could have, and the others carry the error itself."""
        return sizes + slack if self.reducer is Reducer.PRODUCT else slack

    def add(self, terms: Estimate, slots: Sequence[Array], hits: Sequence[Array], unsure: Sequence[Array]) -> None:
        """For each dimension: where the terms go, whether that is kept at all, and whether rounding may move them."""
        kept, ufunc = reduce(np.logical_and, hits), numerics.UFUNCS[self.reducer]
        flat, values = np.ravel_multi_index(tuple(slots), self.shape)[kept], terms.value[kept]
        ufunc.at(self.values, flat, values.astype(self.values.dtype))
        is_exact = self.values.dtype.kind != "f" and terms.error is None and not any(each.any() for each in unsure)
        if is_exact or not self.with_errors:
            return
        sizes, slack = np.abs(values.astype(np.float64)), np.broadcast_to(terms.slack, kept.shape)
        ufunc.at(self.sizes, flat, sizes)
        np.add.at(self.counts, flat, 1.0)
        is_extreme = self.reducer in (Reducer.MIN, Reducer.MAX)
        (np.maximum if is_extreme else ufunc).at(self.slack, flat, self._carried(sizes, slack[kept]))
        if (stray := np.broadcast_to(reduce(np.logical_or, unsure), kept.shape)).any():
            # Such a term may land anywhere along the dimensions in doubt.
            reach = np.zeros([1 if each.any() else length for each, length in zip(unsure, self.shape, strict=True)])
            most = np.abs(terms.value[stray].astype(np.float64)) + slack[stray]
            place = tuple(np.asarray(slot)[stray] % length for slot, length in zip(slots, reach.shape, strict=True))
            np.add.at(reach, place, most if self.reducer is Reducer.SUM else np.inf)
            self.strays += reach

    def result(self, computed_as: DType) -> Estimate:
        values = self.values.reshape(self.shape)
        if not self.with_errors:
            return Estimate(values)
        error = np.nan_to_num(self.slack - self.sizes, posinf=np.inf) if self.reducer is Reducer.PRODUCT else self.slack
        if self.reducer in (Reducer.SUM, Reducer.PRODUCT):
            if computed_as.is_float:
                error = error + rounding.rounding_error(self.sizes, computed_as, rounding.roundings_in(self.counts))
            else:
                error = np.where(error > 0, np.inf, 0)
        return Estimate(values, error.reshape(self.shape) + self.strays)


class Assignments(Totals):
    """Of the terms that land on one element it keeps the last. The error reaches to any of the others."""

    def __init__(self, reducer: Reducer, start: Estimate, wide: np.dtype[np.generic], with_errors: bool) -> None:
        super().__init__(reducer, start, wide, with_errors)
        self.is_written = np.zeros(self.shape, bool)

    def add(self, terms: Estimate, slots: Sequence[Array], hits: Sequence[Array], unsure: Sequence[Array]) -> None:
        kept, is_written = reduce(np.logical_and, hits), self.is_written.reshape(-1)
        flat, values = np.ravel_multi_index(tuple(slots), self.shape)[kept], terms.value[kept]
        before = self.values[flat]
        self.values[flat] = values
        if self.with_errors:
            moved = self.slack[flat] + rounding.distance(before, self.values[flat])
            self.slack[flat] = np.where(is_written[flat], moved, 0)
            own = np.broadcast_to(terms.slack, kept.shape)[kept]
            np.maximum.at(self.slack, flat, own + rounding.distance(values, self.values[flat]))
            self.strays += np.inf if any(each.any() for each in unsure) else 0
        is_written[flat] = True
