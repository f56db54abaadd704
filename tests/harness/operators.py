"""Programs with scatter, argmax, pad and scalar sizes, each with inputs and its result in plain NumPy."""

from math import inf, nan

import numpy as np

rng = np.random.default_rng(7)


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)


def at(ufunc, start, place, values):
    result = np.array(start)
    ufunc.at(result, place, values)
    return result


BYTES = rng.integers(0, 256, 1000).astype(np.uint8)
IDS, ROWS = rng.integers(0, 9, 50), rng.integers(-9, 9, (50, 8)).astype(np.float32)
X, W = rng.integers(-9, 9, 11).astype(np.float32), f32(1, -2, 4)
ODD = np.float32([[1, 3, 3, 0], [0, nan, inf, nan], [-0.0, 0, -1, -1], [-inf] * 4, [inf] * 4, [0, -nan, -0.0, -inf]])
CLOSE = np.float64([[1, 1 + 2**-52, 1, 1 - 2**-53], [0, 5e-324, -5e-324, 0], [1e308, -1e308, 1e308, -1e308]])
WIDE = np.int64([[2**62, 2**62 + 1, -(2**63), 0], [-(2**63), 2**63 - 1, 2**63 - 1, -(2**63)]])
ARG = "({}(N, K) x) -> (a, b) {{ a(n) argmax=! x(n, k)  b(n) argmin=! x(n, k) }}"
STRIDED = "(float(N) x, float(K) w, int s) -> y { y(i) +=! x(s * i + k) * w(k) }"


def _rows(dtype, operator):
    return f"({dtype}(N, D) g, int64(N) ids) -> ({dtype}(10, D) y) {{ y(ids(n), d) {operator} g(n, d) }}"


def _extremes(dtype, values):
    return ARG.format(dtype), [values], (values.argmax(1), values.argmin(1))


OPERATORS = {
    "histogram": ("(uint8(N) x) -> (int32(256) h) { h(x(i)) +=! 1 }", [BYTES], np.bincount(BYTES, minlength=256)),
    "empty histogram": ("(uint8(N) x) -> (int32(4) h) { h(x(i)) +=! 1 }", [BYTES[:0]], [0] * 4),
    "bins by macro": (
        "(uint8(N) x, int64 bins) -> (int64(bins) h) { h(bin) +=! 1 where bin = x(i) * bins / 256 }",
        [BYTES, 5],
        np.bincount(BYTES.astype(int) * 5 // 256),
    ),
    "scatter sum": (_rows("float", "+=!"), [ROWS, IDS], at(np.add, np.zeros((10, 8)), IDS, ROWS)),
    "scatter max": (_rows("float", "max=!"), [ROWS, IDS], at(np.maximum, np.full((10, 8), -inf), IDS, ROWS)),
    "scatter product": (
        _rows("int64", "*=!"),
        [ROWS.astype(int), IDS],
        at(np.multiply, np.ones((10, 8), int), IDS, ROWS.astype(int)),
    ),
    "scatter of bytes wraps": (
        _rows("uint8", "+=!"),
        [BYTES[:400].reshape(50, 8), IDS],
        at(np.add, np.zeros((10, 8), np.uint8), IDS, BYTES[:400].reshape(50, 8)),
    ),
    "scatter of bools": (
        _rows("bool", "min=!"),
        [ROWS > -8, IDS],
        at(np.minimum, np.ones((10, 8), bool), IDS, ROWS > -8),
    ),
    "halves are summed in float": (
        "(half(N) x) -> (half(2) y) { y(i % 2) +=! x(i) }",
        [np.ones(8192, np.float16)],
        [4096, 4096],
    ),
    "nan wins a scatter": (
        "(float(N) x) -> (float(3) a, float(3) b) { a(i / 3) max=! x(i)  b(i / 3) min=! x(i) }",
        [f32(1, nan, -2, -1, -nan, 2, -3, -1, -2)],
        ([nan, nan, -1], [nan, nan, -3]),
    ),
    "scatter continues, and is read": (
        "(float(N) x, int32(M) ids) -> z { y(i) = x(i)  y(ids(m)) += 1  y(ids(m) + 1) *= 2  z(i) = y(i) + 1 }",
        [f32(1, 2, 3), i32(0, 0, 1)],
        [4, 13, 7],
    ),
    "a refill covers all of the target": (
        "(float(N) x) -> y { y(i) = x(i)  y(0) +=! x(i) }",
        [f32(1, 2, 3)],
        [6, 0, 0],
    ),
    "transposed convolution": (
        "(float(N) g, float(K) w) -> y { y(j) = 0.0 where j in 0:2 * N + K - 2  y(2 * i + k) += g(i) * w(k) }",
        [X, W],
        np.convolve(np.kron(X, [1, 0])[:-1], W),
    ),
    "diagonal": ("(float(N) x) -> (float(N, N) y) { y(i, i) +=! x(i) }", [W], np.diag(W)),
    "scatter of row sums": (
        "(float(N, D) g, int64(N) ids) -> (float(9) y) { y(ids(n)) +=! g(n, d) }",
        [ROWS, IDS],
        np.bincount(IDS, ROWS.sum(1)),
    ),
    "a box that starts at 1": (
        "(float(N) x) -> z { y(i) = x(i - 1)  y(2 * k + 1) += 10 where k in 0:2  z(i) = y(i + 1) }",
        [f32(1, 2, 3)],
        [11, 2, 13],
    ),
    "extremes": _extremes("float", ROWS),
    "extremes with ties and nan": _extremes("float", ODD),
    "extremes of halves": _extremes("half", ODD.astype(np.float16)),
    "extremes of doubles": _extremes("double", np.concatenate([ODD, CLOSE])),
    "extremes of int64": _extremes("int64", WIDE),
    "extremes of uint64": _extremes("uint64", WIDE.astype(np.uint64)),
    "extremes of int32": _extremes("int32", (WIDE >> 32).astype(np.int32)),
    "extremes of bytes": _extremes("uint8", BYTES.reshape(10, 100)),
    "extremes of bools": _extremes("bool", ROWS > 3),
    "a position is the index's value": (
        "(float(N) x) -> y { y argmax=! x(k) where k in 2:N }",
        [f32(9, 0, 1, 2, 1)],
        3,
    ),
    "argmax is not reserved": (
        "(bool c) -> (argmax, y) { y = c argmax=!c && argmin where argmin=!c }",
        [np.array(False)],
        (True, False),
    ),
    "same convolution": (
        "(float(N) x, float(K) w) -> y { y(i) +=! pad(x(i + k - 1), 0) * w(k) where i in 0:N }",
        [X, W],
        np.correlate(X, W, "same"),
    ),
    "a bare index in pad is the last resort": (
        "(float(N, D) x) -> y { y(n, d) max=! pad(x(n, d + k), -inf) where d in 0:D, k in -1:2 }",
        [ROWS],
        np.lib.stride_tricks.sliding_window_view(np.pad(ROWS, ((0, 0), (1, 1)), "edge"), 3, 1).max(2),
    ),
    "pad gives no bound": (
        "(float(K) w, float(N) x) -> y { y(i) = pad(w(i), 0) + x(i) }",
        [W, X],
        np.pad(W, (0, 8)) + X,
    ),
    "pad promotes": (
        "(int32(N) x, int64(M) ids) -> y { y(i) = pad(x(ids(i)), 0.5) }",
        [i32(4, 5), np.int64([1, -1, 2**32, 0, 2])],
        [5, 0.5, 0.5, 4, 0.5],
    ),
    "pad concatenates": (
        "(float(N) a, float(M) b) -> y { y(i) = pad(a(i), b(i - N)) where i in 0:N + M }",
        [X, W],
        [*X, *W],
    ),
    "pad of nothing": ("(float(N) x) -> y { y(i) = pad(x(i), 7) where i in 0:2 }", [f32()], [7, 7]),
    "pad is not reserved": ("(float(N, N) pad) -> y { y(i) = pad(i, 0) }", [ODD[2:]], ODD[2:, 0]),
    "a scalar called pad": (
        "(float(N) x, int pad) -> y { y(i) = pad(x(i - pad), 0) where i in 0:N + 2 * pad }",
        [W, 2],
        np.pad(W, 2),
    ),
    "stride": (STRIDED, [X, W, 3], np.correlate(X, W)[::3]),
    "stride in an array": (STRIDED, [X, W, np.array(2, np.int32)], np.correlate(X, W)[::2]),
    "negative stride": ("(float(N) x, int s) -> y { y(i) = x(N - 1 + s * i) }", [X, -2], X[::-2]),
    "negative bound": ("(int8 lo) -> y { y +=! i where i in lo:max(lo + 2, 0) }", [-4], -10),
    "a size keeps its type as data": (
        "(int32(N) x, int64 n) -> y { y(i) = x(i) * n where i in 0:n }",
        [i32(2**30, 1, 2, 3, 4), 4],
        [2**32, 4, 8, 12],
    ),
}
