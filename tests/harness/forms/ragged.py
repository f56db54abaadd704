"""Ranges that depend on indices or data."""

from itertools import pairwise

import numpy as np

from tests.harness.forms.updates import whole, with_set

rng = np.random.default_rng(5)
PTR = np.int32([0, 3, 3, 4, 90, 97, 97, 110, 131])
ROWS = [slice(*pair) for pair in pairwise(PTR)]
OWNER = np.repeat(np.arange(8), np.diff(PTR))
COL, VAL, X, V = rng.integers(0, 11, 131).astype(np.int32), whole(131), whole(11, 12), whole(70)
LENGTHS, TABLE = np.int64([5, 0, 70, -3, 33]), whole(5, 70)
VALID = np.arange(70) < LENGTHS[:, None]
TOKENS, WEIGHTS, STARTS = whole(40, 8), whole(3, 6, 8), np.int32([2, 19, 19, 37])
PAGES, PAGE_TABLE = whole(6, 4, 3), np.int32([[4, 1, -1], [0, -1, -1], [2, 3, 4]])
PAGES[5], PAGES[0, 1:] = np.nan, np.nan
SEGMENTS = "(int32(R) ptr, float(E) v)"
IN_ROW = "where e in ptr(r):ptr(r + 1)"


def each_row(function, dtype=np.float32):
    return np.array([function(VAL[row], row.start) for row in ROWS], dtype)


def grouped():
    y = np.zeros((40, 6), np.float32)
    for group, (lo, hi) in enumerate(pairwise(STARTS)):
        y[lo:hi] = TOKENS[lo:hi] @ WEIGHTS[group].T
    return y


RAGGED = {
    "a scatter of empty sums through padded ids": (
        """(int32(T) n, int32(T) ids, int32(N) to, float(T, K) x) -> (float(N) y) {
            y(to(ids(t))) +=! x(t, k) where k in 0:n(t) }""",
        [np.int32([2, 0, 1]), np.int32([0, -1, 1]), np.int32([1, 0]), np.ones((3, 2), "f")],
        np.float32([1, 2]),
    ),
    "a paged append that ends with its table": (
        """(float(N, 2) cache, int32(B, M) table, int32(B) at, int32(B) n, float(B, T) new) -> (cache) {
            cache(table(b, (at(b) + t) / 2), (at(b) + t) % 2) = new(b, t) where t in 0:n(b) }""",
        [np.zeros((4, 2), "f"), np.int32([[0, 1], [2, 3]]), np.int32([0, 3]), np.int32([3, 1]), np.ones((2, 3), "f")],
        np.float32([[1, 1], [1, 0], [0, 0], [0, 1]]),
    ),
    "a scatter in a loop through padded ids": (
        """(float(N) y, int32(S) n, int32(S, T) ids, int32(N) to) -> (y) {
            for s in 0:S { y(to(ids(s, t))) += 1.0 where t in 0:n(s) } }""",
        [np.zeros(3, "f"), np.int32([1, 2]), np.int32([[0, -1], [0, 2]]), np.int32([2, 0, 1])],
        np.float32([0, 1, 2]),
    ),
    "sparse product": (
        f"(int32(R) ptr, int32(E) col, float(E) v, float(N, F) x) -> y {{ y(r, f) +=! v(e) * x(col(e), f) {IN_ROW} }}",
        [PTR, COL, VAL, X],
        np.stack([VAL[row] @ X[COL[row]] for row in ROWS]),
    ),
    "every reducer over segments": (
        f"""{SEGMENTS} -> (top, at, low, count, all, any) {{ top(r) max=! v(e) {IN_ROW}  at(r) argmax=! v(e) {IN_ROW}
            low(r) argmin=! double(v(e)) {IN_ROW}  count(r) +=! 1 {IN_ROW}
            all(r) min=! v(e) > -9 {IN_ROW}  any(r) max=! v(e) > 7 {IN_ROW} }}""",
        [PTR, VAL],
        (
            each_row(lambda v, _: v.max(initial=-np.inf)),
            each_row(lambda v, first: first + v.argmax() if v.size else -1, np.int64),
            each_row(lambda v, first: first + v.argmin() if v.size else -1, np.int64),
            np.diff(PTR),
            each_row(lambda v, _: (v > -9).all(), bool),
            each_row(lambda v, _: (v > 7).any(), bool),
        ),
    ),
    "offsets that fall": (
        f"{SEGMENTS} -> y {{ y(r) +=! v(e) {IN_ROW} }}",
        [np.int32([500, 9, 100, -7, -7]), VAL],
        np.float32([0, VAL[9:100].sum(), 0, 0]),
    ),
    "spread over segments": (
        f"{SEGMENTS} -> (y) {{ top(r) max=! v(e) {IN_ROW}  y(e) = v(e) - top(r) {IN_ROW} }}",
        [PTR, VAL],
        VAL - each_row(lambda v, _: v.max(initial=-np.inf))[OWNER],
    ),
    "a ragged temporary": (
        f"{SEGMENTS} -> y {{ t(r, e) = v(e) * r {IN_ROW}  y(r) +=! t(r, e) }}",
        [PTR, VAL],
        each_row(lambda v, _: v.sum()) * np.arange(8, dtype=np.float32),
    ),
    "transposed sparse product": (
        f"(int32(R) ptr, int32(E) col, float(E) v) -> (float(11) y) {{ y(col(e)) +=! v(e) * r {IN_ROW} }}",
        [PTR, COL, VAL],
        np.bincount(COL, VAL * OWNER, 11).astype(np.float32),
    ),
    "pairs within segments": (
        f"{SEGMENTS} -> y {{ y(r) +=! v(e) * v(j) {IN_ROW}, j in ptr(r):e }}",
        [PTR, VAL],
        each_row(lambda v, _: np.tril(np.outer(v, v), -1).sum()),
    ),
    "grouped product": (
        """(float(T, K) x, float(G, N, K) w, int32(B) start) -> y {
            y(t, n) +=! x(t, k) * w(g, n, k) where t in start(g):start(g + 1) }""",
        [TOKENS, WEIGHTS, STARTS],
        grouped(),
    ),
    "groups that overlap": (
        "(float(N) v, int32(G) lo, int32(G) hi) -> y { y(t) max=! v(t) + g where t in lo(g):hi(g) }",
        [V[:6], np.int32([0, 1]), np.int32([3, 4])],
        V[:6] + np.float32([0, 1, 1, 1, -np.inf, -np.inf]),
    ),
    "prefix and suffix": (
        """(float(N) v) -> (c, s, e) { c(t) +=! v(k) where k in 0:t + 1  s(t) +=! v(k) where k in t:N
            e(t) +=! v(k) where k in 0:t }""",
        [V],
        (V.cumsum(), V[::-1].cumsum()[::-1], np.float32([0, *V.cumsum()])),
    ),
    "windows": (
        """(float(N) v) -> (a, b, c) { a(t) max=! v(k) where k in t:t + 3  b(t) +=! v(k) where k in max(0, t - 2):t + 1
            c(t) +=! v(t - k) where k in 0:min(t + 1, 3), t in 0:N }""",
        [V],
        (np.max([V[:-2], V[1:-1], V[2:]], 0), *[np.convolve(V, np.ones(3, np.float32))[:70]] * 2),
    ),
    "lengths": (
        """(float(B, T) x, int64(B) n) -> (y, z, s) { y(b, t) = x(b, t) + 1 where t in 0:n(b)
            z(b, t) = x(b, t)  z(b, t) = 2 * z(b, t) where t in 0:n(b)  s(b) +=! k where k in 0:n(b) }""",
        [TABLE, LENGTHS],
        (np.where(VALID, TABLE + 1, 0), np.where(VALID, 2 * TABLE, TABLE), np.int32([10, 0, 2415, 0, 528])),
    ),
    "a triangle of products": (
        "(float(T, K) x) -> y { y(i, j) +=! x(i, k) * x(j, k) where j in 0:i + 1 }",
        [TOKENS],
        np.tril(TOKENS @ TOKENS.T),
    ),
    "pages with unused slots": (
        """(float(P, 4, D) kv, int32(B, M) table, int32(B) n) -> y {
            y(b, d) +=! kv(table(b, t / 4), t % 4, d) where t in 0:n(b) }""",
        [PAGES, PAGE_TABLE, np.int32([7, 1, 12])],
        np.stack([PAGES[row].reshape(12, 3)[:n].sum(0) for row, n in zip(PAGE_TABLE, (7, 1, 12), strict=True)]),
    ),
    "a length that is computed": (
        "(float(B, T) x) -> y { n(b) +=! int32(x(b, t) > 0)  y(b) +=! x(b, k % T) where k in 0:2 * n(b) }",
        [TABLE],
        np.float32([np.tile(row, 2)[: 2 * (row > 0).sum()].sum() for row in TABLE]),
    ),
    "a ragged update": (
        "(float(B, T) x, int64(B) n) -> x { x(b, t) = 0 where t in n(b):T }",
        [TABLE, LENGTHS.clip(0)],
        with_set(TABLE, ~VALID, 0),
    ),
}
