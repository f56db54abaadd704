"""Assignment at any subscripts, and updates in place."""

import numpy as np

rng = np.random.default_rng(4)


def whole(*shape, dtype=np.float32):
    return rng.integers(-9, 9, shape).astype(dtype)


def with_set(array, place, values):
    result = np.array(array)
    result[place] = values
    return result


A, B, C, X, Y = whole(37), whole(37), whole(5), whole(13, 24), whole(13, 24)
SQUARE, NEW, SLOTS, OTHERS = whole(13, 13), whole(3, 24), np.int64([7, 0, 12]), np.int64([0, 12, 3])
HALVES, NEW_HALVES, APPENDED = X.astype(np.float16), NEW.astype(np.float16), with_set(X, SLOTS, NEW)
ORDER = rng.permutation(37).astype(np.int32)
TABLE = "(float(S, D) x, int64(B) slot, float(B, D) new)"

ASSIGNMENTS = {
    "stack": (
        "(float(N) a, float(N) b) -> (float(N, 2) y) { y(i, 0) = a(i)  y(i, 1) = b(i) * a(i) }",
        [A, B],
        np.stack([A, A * B], 1),
    ),
    "concatenate": (
        "(float(N) a, float(M) c) -> (float(N + M + 1) y) { y(N + i) = c(i)  y(i) = a(i) }",
        [A, C],
        np.concatenate([A, C, np.float32([0])]),
    ),
    "concatenate after a bare index": (
        "(float(N) a, float(M) c) -> (float(N + M) y) { y(i) = a(i)  y(N + i) = c(i) }",
        [A, C],
        np.concatenate([A, C]),
    ),
    "flatten": ("(float(N, D) x) -> (float(N * D) y) { y(i * D + j) = x(i, j) }", [X], X.ravel()),
    "unflatten": (
        "(float(N) a) -> (float(N / 5 + 1, 5) y) { y(k / 5, k % 5) = a(k) }",
        [A],
        np.pad(A, (0, 3)).reshape(8, 5),
    ),
    "spread backwards": (
        "(float(N) c) -> (float(3 * N) y) { y(3 * (N - 1 - i) + 1) = c(i) }",
        [C],
        with_set(np.zeros(15, np.float32), slice(1, None, 3), C[::-1]),
    ),
    "diagonal": ("(float(N) c) -> (float(N, N) y) { y(i, i) = c(i) }", [C], np.diag(C)),
    "reduce into slices": (
        """(half(N, D) x) -> (half(N, 3) y) {
            y(n, 0) max=! x(n, d)  y(n, 2) = 1  y(n, 2) += x(n, d)  y(n + 1, 0) min= x(n, d) where n in 0:N - 1 }""",
        [HALVES],
        np.float16([np.minimum(X.max(1), [np.inf, *X.min(1)[:-1]]), [-np.inf] * 13, 1 + X.sum(1)]).T,
    ),
    "any and all in slices": (
        """(float(N, D) x) -> (bool(2, N) y) {
            y(1, n) *=! x(n, d) > -9  y(0, n) *= x(n, d) < 8  y(1, n) += x(n, d) > 7 }""",
        [X],
        np.stack([(X < 8).all(1), (X > -9).all(1) | (X > 7).any(1)]),
    ),
    "permute bools": (
        "(float(N) a, int32(N) to) -> (bool(N) y) { y(to(i)) = a(i) > 0 }",
        [A, ORDER],
        with_set(A > 0, ORDER, A > 0),
    ),
    "equal terms on one element": (
        "(int32(N) at) -> (int8(50) y) { y(at(i) / 2) = int8(at(i) / 2) }",
        [ORDER],
        np.int8([*range(19), *[0] * 31]),
    ),
    "into a temporary": (
        TABLE + " -> y { t(s, d) = x(s, d)  t(slot(b), d) = new(b, d)  y(s) +=! t(s, d) }",
        [X, SLOTS, NEW],
        APPENDED.sum(1),
    ),
}

UPDATES = {
    "append": (
        "(half(S, D) cache, int64(B) slot, half(B, D) new) -> (cache) { cache(slot(b), d) = new(b, d) }",
        [HALVES, SLOTS, NEW_HALVES],
        APPENDED.astype(np.float16),
    ),
    "append and read": (
        TABLE + " -> (y, x) { x(slot(b), d) = new(b, d)  y(s) +=! x(s, d) }",
        [X, SLOTS, NEW],
        (APPENDED.sum(1), APPENDED),
    ),
    "read before and after": (
        TABLE + " -> (x, y) { t(s, d) = x(s, d)  x(slot(b), d) = new(b, d)  y(s, d) = x(s, d) - t(s, d) }",
        [X, SLOTS, NEW],
        (APPENDED, APPENDED - X),
    ),
    "move rows": (
        "(float(S, D) x, int64(B) to, int64(B) at) -> x { t(b, d) = x(at(b), d)  x(to(b), d) = t(b, d) }",
        [X, SLOTS, OTHERS],
        with_set(X, SLOTS, X[OTHERS]),
    ),
    "three scatters and a scaling": (
        TABLE + " -> x { x(s, d) *= 2  x(slot(b), d) += new(b, d)  x(1, d) = 5  x(slot(b), 0) max= 0 }",
        [X, SLOTS, NEW],
        with_set(
            with_set(with_set(2 * X, SLOTS, 2 * X[SLOTS] + NEW), 1, 5),
            (SLOTS, 0),
            np.maximum(2 * X[SLOTS, 0] + NEW[:, 0], 0),
        ),
    ),
    "a scattered sum of halves": (
        "(half(S, D) x, int64(B) slot, half(B, D) new) -> x { x(slot(b), d) += new(b, d) }",
        [HALVES, SLOTS, NEW_HALVES],
        with_set(HALVES, SLOTS, HALVES[SLOTS] + NEW_HALVES),
    ),
    "a step with momentum": (
        """(float(N) p, float(N) m, float(N) g, int64 t) -> (p, m, t) {
            old(i) = m(i)  m(i) = 2 * m(i) + g(i)  p(i) = p(i) - m(i) * old(i) * t  t = t + 1 }""",
        [A, B, A + 1, np.array(3)],
        (A - (2 * B + A + 1) * B * 3, 2 * B + A + 1, np.array(4)),
    ),
    "swap": ("(float(N) a, float(N) b) -> (a, b) { t(i) = a(i)  a(i) = b(i)  b(i) = t(i) }", [A, B], (B, A)),
    "swap backwards": (
        "(float(N) a, float(N) b) -> (a, b) { t(i) = a(i)  a(i) = b(N - 1 - i)  b(i) = t(N - 1 - i) }",
        [A, B],
        (B[::-1], A[::-1]),
    ),
    "transpose": ("(float(N, N) x) -> x { t(i, j) = x(j, i)  x(i, j) = t(i, j) }", [SQUARE], SQUARE.T),
    "part": (
        "(float(N) a) -> a { a(i) = a(i) * 3 where i in 2:9  a(i) += 1 where i in 5:30 }",
        [A],
        with_set(A, slice(2, 9), A[2:9] * 3) + ((np.arange(37) >= 5) & (np.arange(37) < 30)),
    ),
    "add a product": (
        "(float(N, N) c, float(N, K) x, float(N, K) y) -> c { c(i, j) += x(i, k) * y(j, k) }",
        [SQUARE, X, Y],
        SQUARE + X @ Y.T,
    ),
    "centre rows": (
        "(float(N, K) x) -> (top, x) { top(n) max=! x(n, k)  x(n, k) = x(n, k) - top(n) }",
        [X],
        (X.max(1), X - X.max(1, keepdims=True)),
    ),
    "follow pointers": (
        "(int32(N) at, int32(N) next) -> at { at(i) = next(at(i)) + N }",
        [ORDER, ORDER[::-1]],
        ORDER[::-1][ORDER] + 37,
    ),
    "overwrite": ("(float(N) a, float(N, K) x) -> a { a(n) +=! x(n, k) }", [A[:13], X], X.sum(1)),
    "leave as it is": ("(float(N) a) -> (a, y) { a(i) = a(i)  y(i) = a(i) + 1 }", [A], (A, A + 1)),
}
