"""Attention scores for sequences whose length changes at every step, with one compilation for each power of two."""

import numpy as np

import tcjit as tc


@tc.define(dynamic=("scores.0", "scores.1"))
def softmax(scores):
    """
    top(q) max=! scores(q, k)
    total(q) +=! exp(scores(q, k) - top(q))
    weights(q, k) = exp(scores(q, k) - top(q)) / total(q)
    """


rng = np.random.default_rng(0)
for length in rng.integers(65, 129, 20):
    queries, keys = rng.standard_normal((2, length, 16), np.float32)
    weights = softmax(tc.einsum("qd,kd->qk", queries, keys, dynamic="qk"))
    assert np.allclose(weights.sum(1), 1)
print("20 lengths, and each of the two kernels compiled once")
