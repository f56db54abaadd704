"""Loops, recurrences in one line, and running reductions."""

import numpy as np

from tests.harness.forms.updates import whole

rng = np.random.default_rng(19)
X, ROW, CUBE = whole(5, 70), whole(300), whole(3, 21, 12)
SIGNS = rng.choice(np.float32([-1, 0, 1, 1, -1]), (5, 70))
GATES = rng.choice(np.float32([-1, 1]), (3, 21, 12))
DECAY, INTO, OUT_OF = rng.choice(np.float32([-1, 0, 1]), (12, 6)), whole(3, 21, 6), whole(3, 21, 6)
MOVES, SCORES = whole(12, 12), whole(3, 21, 12)
LOWER, RIGHT = rng.choice(np.float32([-1, 0, 0, 1]), (9, 7, 7)), whole(9, 7)
COSTS, PICKS = np.abs(whole(9, 11)), rng.integers(0, 4, (5, 70)).astype(np.int32)
LENGTHS, TABLE = np.int32([70, 0, 3, 41, 69]), X[:, :11] // 2


def states(step, first, *sequences, axis=1):
    """Each state that follows the first, stacked along the axis."""
    found = [first]
    for values in zip(*(np.moveaxis(each, axis, 0) for each in sequences), strict=True):
        found.append(step(found[-1], *values))
    return np.stack(found[1:], axis).astype(np.asarray(first).dtype)


def linear(a, x):
    return states(lambda h, a, x: a * h + x, np.zeros_like(x[:, 0]), a, x)


def selective_scan():
    h = states(lambda h, x, into: DECAY * h + x[..., None] * into[:, None], np.zeros((3, 12, 6), "f"), CUBE, INTO)
    return np.einsum("btdn,btn->btd", h, OUT_OF)


def viterbi():
    v = states(lambda v, e: (v[..., None] + MOVES).max(1) + e, np.zeros((3, 12), "f"), SCORES)
    before = np.concatenate([np.zeros((3, 1, 12), "f"), v[:, :-1]], 1)
    return v[:, -1], (before[..., None] + MOVES).argmax(2)


def second_order():
    y = np.zeros((5, 72), "f")
    for t in range(70):
        y[:, t + 2] = y[:, t + 1] - y[:, t] + X[:, t]
    return y[:, 2:]


def warping():
    d = np.full((10, 12), np.inf, "f")
    d[0, 0] = 0
    for i, j in np.ndindex(9, 11):
        d[i + 1, j + 1] = COSTS[i, j] + min(d[i, j + 1], d[i + 1, j], d[i, j])
    return d[1:, 1:]


def diffusion(steps):
    u = X
    for _ in range(steps):
        padded = np.pad(u, 1)
        u = padded[:-2, 1:-1] - padded[1:-1, 2:] + u
    return u


def substitution():
    x = np.zeros_like(RIGHT)
    for t in range(7):
        x[:, t] = RIGHT[:, t] - (LOWER[:, t, :t] * x[:, :t]).sum(1)
    return x


def network():
    def step(h, x):
        z = (h + x) @ np.concatenate([MOVES, MOVES.T]).T
        return np.clip(z[:, :12], -2, 2) - np.clip(z[:, 12:], 0, 1)

    return states(step, np.zeros((3, 12), "f"), CUBE)


def normalised():
    return states(lambda h, x: h + x - (h + x).max(1, keepdims=True), np.zeros((3, 12), "f"), CUBE)


def best_so_far():
    return np.array([[row[: t + 1].argmax() for t in range(70)] for row in X])


ONE_HOT = PICKS[..., None] == np.arange(4)
TWO = "(float(B, T) a, float(B, T) x)"
EVERY = "where b in 0:B"

LOOPS = {
    "a recurrence in one line": (
        f"{TWO} -> (h) {{ h(b, t) = a(b, t) * pad(h(b, t - 1), 0) + x(b, t) }}",
        [SIGNS, X],
        linear(SIGNS, X),
    ),
    "a recurrence from the end": (
        f"{TWO} -> (h) {{ h(b, t) = x(b, t) + pad(h(b, t + 1), 0) * a(b, t) }}",
        [SIGNS, X],
        linear(SIGNS[:, ::-1], X[:, ::-1])[:, ::-1],
    ),
    "time in the middle, with a prologue and an epilogue": (
        """(float(B, T, D) g, float(B, T, D) x) -> (y) {
            a(b, t, d) = -g(b, t, d)
            h(b, t, d) = a(b, t, d) * pad(h(b, t - 1, d), 0) + x(b, t, d)
            y(b, t, d) = h(b, t, d) * x(b, t, d) }""",
        [GATES, CUBE],
        linear(-GATES, CUBE) * CUBE,
    ),
    "a first value from an input": (
        "(float(B, T) x, float(B) s) -> (h) { h(b, t) = max(pad(h(b, t - 1), s(b)) + x(b, t), 0) }",
        [X, ROW[:5]],
        states(lambda h, x: np.maximum(h + x, 0), ROW[:5], X),
    ),
    "a second-order filter": (
        "(float(B, T) x) -> (y) { y(b, t) = pad(y(b, t - 1), 0) - pad(y(b, t - 2), 0) + x(b, t) }",
        [X],
        second_order(),
    ),
    "a recurrence in integers that does not compose": (
        "(int32(B, T) x) -> (h) { h(b, t) = (pad(h(b, t - 1), 1) * pad(h(b, t - 1), 1) + x(b, t)) % 11 }",
        [PICKS],
        states(lambda h, x: (h * h + x) % 11, np.ones(5, np.int32), PICKS),
    ),
    "a recurrence along two indices": (
        """(float(N, M) c) -> (d) { d(i, j) = c(i, j)
            + min(min(pad(d(i - 1, j), inf), pad(d(i, j - 1), inf)), pad(d(i - 1, j - 1), i + j == 0 ? 0 : inf)) }""",
        [COSTS],
        warping(),
    ),
    "a recurrence that reads its neighbours": (
        "(float(T, N) x) -> (u) { u(t, i) = max(pad(u(t - 1, i - 1), 0), pad(u(t - 1, i + 1), 0)) + x(t, i) }",
        [X],
        states(lambda u, x: np.maximum(np.pad(u, 1)[:-2], np.pad(u, 1)[2:]) + x, np.zeros(70, "f"), X, axis=0),
    ),
    "a last state": (
        f"{TWO} -> (h) {{ h(b) = 0 {EVERY}  for t in 0:T {{ h(b) = a(b, t) * h(b) + x(b, t) }} }}",
        [SIGNS, X],
        linear(SIGNS, X)[:, -1],
    ),
    "a state of literals that widens": (
        "(double(T) x) -> (y, s) { s = 0  for t in reversed(0:T) { y(t) = s  s += x(t) } }",
        [ROW.astype("d")],
        (np.cumsum(ROW[::-1], dtype="d")[::-1] - ROW, np.array(ROW.sum(), "d")),
    ),
    "a state that is updated in place": (
        "(float(B, T) x, float(B) s) -> (s, y) { for t in 0:T { s(b) max= x(b, t)  y(b, t) = s(b) } }",
        [X, ROW[:5]],
        (np.maximum(X.max(1), ROW[:5]), np.maximum(np.maximum.accumulate(X, 1), ROW[:5, None])),
    ),
    "an input that is summed in place": (
        "(float(B, T) x) -> (x) { for t in 1:T { x(b, t) += x(b, t - 1) } }",
        [X],
        np.cumsum(X, 1),
    ),
    "a read of the step before, under a guard": (
        f"""{TWO} -> (h) {{ h(b, t) = x(b, t)
            for t in 0:T {{ h(b, t) += t > 0 ? a(b, t) * h(b, t - 1) : 0 }} }}""",
        [SIGNS, X],
        linear(SIGNS, X),
    ),
    "slices after a first one": (
        "(float(B, T) x) -> (float(B, T + 1) y) { y(b, 0) = 0.0  for t in 0:T { y(b, t + 1) = y(b, t) + x(b, t) } }",
        [X],
        np.cumsum(np.pad(X, [(0, 0), (1, 0)]), 1),
    ),
    "lengths from data": (
        f"""(float(B, T) x, int32(B) n) -> (h) {{ h(b) = 0.0 {EVERY}
            for t in 0:T {{ h(b) = t < n(b) ? x(b, t) - h(b) : h(b) }} }}""",
        [X, LENGTHS],
        np.float32([(row[:n][::-1] * (-1) ** np.arange(n)).sum() for row, n in zip(X, LENGTHS, strict=True)]),
    ),
    "a selective scan": (
        """(float(B, T, D) x, float(D, N) A, float(B, T, N) In, float(B, T, N) Out) -> (y) {
            h(b, d, n) = 0.0 where b in 0:B, d in 0:D, n in 0:N
            for t in 0:T {
                h(b, d, n) = A(d, n) * h(b, d, n) + In(b, t, n) * x(b, t, d)
                y(b, t, d) +=! h(b, d, n) * Out(b, t, n) } }""",
        [CUBE, DECAY, INTO, OUT_OF],
        selective_scan(),
    ),
    "a selective scan in one line": (
        """(float(B, T, D) x, float(D, N) A, float(B, T, N) In, float(B, T, N) Out) -> (y) {
            h(b, t, d, n) = A(d, n) * pad(h(b, t - 1, d, n), 0) + In(b, t, n) * x(b, t, d)
            y(b, t, d) +=! h(b, t, d, n) * Out(b, t, n) }""",
        [CUBE, DECAY, INTO, OUT_OF],
        selective_scan(),
    ),
    "Viterbi scores with their pointers": (
        f"""(float(B, T, S) e, float(S, S) A) -> (v, back) {{ v(b, s) = 0.0 {EVERY}, s in 0:S
            for t in 0:T {{
                best(b, j) max=! v(b, i) + A(i, j)
                back(b, t, j) argmax=! v(b, i) + A(i, j)
                v(b, j) = best(b, j) + e(b, t, j) }} }}""",
        [SCORES, MOVES],
        viterbi(),
    ),
    "following pointers back": (
        f"""(int32(B, T, S) back) -> (path) {{ at(b) = 0 {EVERY}
            for t in reversed(0:T) {{ at(b) = back(b, t, at(b))  path(b, t) = at(b) }} }}""",
        [PICKS.reshape(5, 14, 5)],
        states(lambda at, back: back[range(5), at], np.zeros(5, "i"), PICKS.reshape(5, 14, 5)[:, ::-1])[:, ::-1],
    ),
    "a recurrent network": (
        f"""(float(B, T, H) x, float(G, H) W) -> (y) {{ h(b, j) = 0.0 {EVERY}, j in 0:H
            for t in 0:T {{
                z(b, g) +=! x(b, t, k) * W(g, k)
                z(b, g) += h(b, k) * W(g, k)
                h(b, j) = clamp(z(b, j), -2, 2) - clamp(z(b, j + H), 0, 1) where j in 0:H
                y(b, t, j) = h(b, j) }} }}""",
        [CUBE, np.concatenate([MOVES, MOVES.T])],
        network(),
    ),
    "a state that is normalised in each step": (
        f"""(float(B, T, H) x) -> (y) {{ h(b, j) = 0.0 {EVERY}, j in 0:H
            for t in 0:T {{ h(b, j) += x(b, t, j)  top(b) max=! h(b, j)
                h(b, j) += -top(b)  y(b, t, j) = h(b, j) }} }}""",
        [CUBE],
        normalised(),
    ),
    "forward substitution": (
        """(float(B, N, N) L, float(B, N) r) -> (x) { x(b, i) = r(b, i)
            for t in 0:N { s(b) +=! L(b, t, k) * x(b, k) where k in 0:t  x(b, t) = r(b, t) - s(b) } }""",
        [LOWER, RIGHT],
        substitution(),
    ),
    "forward substitution by columns": (
        """(float(B, N, N) L, float(B, N) r) -> (x) { x(b, i) = r(b, i)
            for t in 0:N { p(b) = x(b, t)  x(b, i) += -L(b, i, t) * p(b) where i in t + 1:N } }""",
        [LOWER, RIGHT],
        substitution(),
    ),
    "a stencil with no independent axis": (
        """(float(N, M) x, int steps) -> (u) { u(i, j) = x(i, j)
            for s in 0:steps { v(i, j) = pad(u(i - 1, j), 0) - pad(u(i, j + 1), 0) + u(i, j)  u(i, j) = v(i, j) } }""",
        [X, 5],
        diffusion(5),
    ),
    "a loop with no steps": (
        "(float(B, T) x) -> (u, v) { u(b, i) = x(b, i)  for t in T:3 { u(b, i) += 1  v(b, i) = u(b, i) } }",
        [X],
        (X, np.zeros_like(X)),
    ),
    "loops over chunks": (
        f"""(float(B, T) x) -> (y, ends) {{ s(b) = 0.0 {EVERY}
            for c in 0:(T + 15) / 16 {{
                for t in 16 * c:min(16 * c + 16, T) {{ s(b) += x(b, t)  y(b, t) = s(b) }}
                ends(c, b) = s(b) }} }}""",
        [X],
        (np.cumsum(X, 1), np.cumsum(X, 1)[:, [15, 31, 47, 63, 69]].T),
    ),
    "a scatter into each slice": (
        "(int32(B, T) at) -> (int32(T, 4) n) { for t in 0:T { n(t, at(b, t)) +=! 1 } }",
        [PICKS],
        ONE_HOT.sum(0, dtype=np.int32),
    ),
    "a scatter into a state": (
        f"""(int32(B, T) at) -> (seen) {{ n(b, k) = 0 {EVERY}, k in 0:4
            for t in 0:T {{ n(b, at(b, t)) += 1  seen(b, t) = n(b, at(b, t)) }} }}""",
        [PICKS],
        np.take_along_axis(ONE_HOT.cumsum(1, dtype=np.int32), PICKS[..., None], 2)[..., 0],
    ),
    "two loops, there and back": (
        f"""(float(B, T) x) -> (y) {{ f(b) = 0.0 {EVERY}  g(b) = 0.0 {EVERY}
            for t in 0:T {{ f(b) += x(b, t)  y(b, t) = f(b) }}
            for t in reversed(0:T) {{ g(b) max= y(b, t)  y(b, t) = g(b) }} }}""",
        [X],
        np.maximum(np.maximum.accumulate(np.cumsum(X, 1)[:, ::-1], 1)[:, ::-1], 0),
    ),
    "a running sum of one row": ("(float(N) x) -> (c) { c(t) +=! x(k) where k in 0:t + 1 }", [ROW], np.cumsum(ROW)),
    "a running sum that leaves out its own term": (
        "(int32(B, N) x) -> (c) { c(b, t) +=! x(b, k) where t in 0:N + 1, k in 0:t }",
        [PICKS],
        np.cumsum(np.pad(PICKS, [(0, 0), (1, 0)]), 1, dtype=np.int32),
    ),
    "a running minimum from the end": (
        "(float(B, N, D) x) -> (c) { c(b, t, d) min=! x(b, k, d) where t in 0:N, k in t:N }",
        [CUBE],
        np.minimum.accumulate(CUBE[:, ::-1], 1)[:, ::-1],
    ),
    "a running product": (
        "(float(B, N, D) x) -> (c) { c(b, t, d) *=! x(b, k, d) where k in 0:t + 1 }",
        [GATES],
        np.cumprod(GATES, 1),
    ),
    "a running sum that each term is spread over": (
        "(float(B, N) x) -> (c) { c(b, t) = x(b, t)  c(b, t) += x(b, k) where t in 0:k + 1 }",
        [X],
        X + np.cumsum(X[:, ::-1], 1)[:, ::-1],
    ),
    "a running sum with a factor for each element": (
        "(float(B, N, D) x, float(B, N) w) -> (c) { c(b, t) +=! x(b, k, d) * w(b, t) where k in 0:t + 1 }",
        [CUBE, X[:3, :21].copy()],
        np.cumsum(CUBE.sum(2), 1) * X[:3, :21],
    ),
    "a summed-area table": (
        "(float(H, W) x) -> (c) { c(h, w) +=! x(p, q) where p in 0:h + 1, q in 0:w }",
        [TABLE],
        np.pad(TABLE.cumsum(0).cumsum(1), [(0, 0), (1, 0)]),
    ),
    "a maximum that each term is spread over in two directions": (
        """(float(H, W) x) -> (c) {
            c(p, q) = 0 * x(p, q)  c(p, q) max= x(h, w) where p in h:H, q in 0:w }""",
        [TABLE],
        np.float32([[TABLE[: p + 1, q + 1 :].max(initial=0) for q in range(11)] for p in range(5)]),
    ),
    "linear attention": (
        "(float(T, D) q, float(T, D) k) -> (o) { o(t, j) +=! q(t, i) * k(s, i) * k(s, j) * 2 where s in 0:t + 1 }",
        [TABLE, TABLE[::-1].copy()],
        2 * np.tril(TABLE @ TABLE[::-1].T) @ TABLE[::-1],
    ),
    "a running mean of the earlier terms": (
        "(float(N) x) -> (c) { c(t) +=! x(k) * (1.0 / t) where k in 0:t }",
        [np.float32([2, 6, 1])],
        np.float32([0, 2, 4, 3]),
    ),
    "two triangles, and a read that only one keeps in range": (
        """(float(H, W) x) -> (c) {
            c(h, w) +=! x(p, q) * x(p, w - q) where h in 0:H, w in 0:W, p in 0:h + 1, q in 0:w + 1 }""",
        [TABLE],
        np.float32([np.convolve(row, row)[:11] for row in TABLE]).cumsum(0),
    ),
    "a running position": (
        "(float(B, N) x) -> (c) { c(b, t) argmax=! x(b, k) where k in 0:t + 1 }",
        [X],
        best_so_far(),
    ),
}
