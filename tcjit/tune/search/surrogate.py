"""A Gaussian process that guesses, from the times so far, which of many children is worth compiling."""

import heapq
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice

import numpy as np

from tcjit.codegen.schedule import Knob, Setting
from tcjit.lang.dtypes import Array

Genes = tuple[Setting, ...]  # a value for each knob

_FASTEST, _LATEST = 48, 48  # the points that it learns from: few enough that BLAS starts no threads
_NOISE = 0.02
_OPTIMISM = 1.0  # in standard deviations, so that what is unknown gets its turn


class Surrogate:
    """A schedule's features are its knobs and the products that they form, such as a tile's size, in octaves."""

    def __init__(self, knobs: Sequence[Knob]) -> None:
        self._knobs = knobs
        quantities = dict.fromkeys(quantity for knob in knobs for quantity in knob.factor_of)
        factors = ([at for at, knob in enumerate(knobs) if each in knob.factor_of] for each in quantities)
        self._products = [each for each in factors if len(each) > 1]
        self._features = lru_cache(512)(self._features_of)

    def _features_of(self, genes: Genes) -> list[float]:
        pairs = list(zip(self._knobs, genes, strict=True))
        octaves = [math.log2(max(int(gene), 0.5)) if knob.is_number else 0 for knob, gene in pairs]
        flags = [float(gene == choice) for knob, gene in pairs if not knob.is_number for choice in knob.choices]
        return octaves + flags + [sum(octaves[at] for at in factors) for factors in self._products]

    def ranked(self, children: Sequence[Genes], times_us: Mapping[Genes, float]) -> list[Genes]:
        """The most promising first. `times_us` is in the order of measuring."""
        fastest = heapq.nsmallest(_FASTEST, times_us, key=times_us.__getitem__)
        points = sorted(dict.fromkeys([*fastest, *islice(reversed(list(times_us)), _LATEST)]), key=times_us.__getitem__)
        if len(points) < 2 or not children:
            return list(children)
        known, new = (np.array(list(map(self._features, each))) for each in (points, children))
        # Learning the root of the rank spends the model's detail on the fast end, and ignores how slow the slow are.
        scores = np.sqrt(np.arange(len(points)))
        scores = (scores - scores.mean()) / scores.std()
        distances = _squared_distances(known, known)
        reach = distances.mean() + 1
        similarity = np.exp(-_squared_distances(new, known) / reach)
        inverse = np.linalg.inv(np.exp(-distances / reach) + _NOISE * np.eye(len(points)))
        weights = np.einsum("cp,pq->cq", similarity, inverse)
        deviations = np.sqrt(np.maximum(1 - (weights * similarity).sum(1), 0))
        promise = (weights * scores).sum(1) - _OPTIMISM * deviations
        return [children[at] for at in np.argsort(promise.round(9), kind="stable")]


def _squared_distances(first: Array, second: Array) -> Array:
    crossed = np.einsum("af,bf->ab", first, second)
    return np.asarray((first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * crossed)
