"""The best K."""

import numpy as np

from tests.harness.forms.ragged import IN_ROW, PTR, ROWS, VAL
from tests.harness.forms.updates import whole

ODD = np.float32([[1, 3, 3, 0, -0.0], [0, np.nan, np.inf, np.nan, -np.inf], [-np.inf] * 5])
QUERIES, POINTS, LONG = whole(9, 3), whole(150, 3), whole(300)
DISTANCES = ((QUERIES[:, None] - POINTS) ** 2).sum(2)


def order(x, largest):
    """Along the last axis, in plain Python."""

    def of(row):
        values = [-value if largest else value for value in row.tolist()]
        return sorted(
            range(len(row)), key=lambda k: (values[k] == values[k], values[k] if values[k] == values[k] else 0)
        )

    return np.int64([of(row) for row in x])


def _best(dtype, x, count, word="max"):
    at = order(x, word == "max")[:, :count]
    text = f"""({dtype}(N, K) x) -> (top, at) {{ top(n, r) {word}=! x(n, k) where r ranks 0:{count}
        at(n, r) arg{word}=! x(n, k) where r ranks 0:{count} }}"""
    return text, [x], (np.take_along_axis(x, at, 1), at)


def _in_segments(count):
    at = [[row.start + k for k in order(VAL[None, row], True)[0, :count]] for row in ROWS]
    at = np.int64([[*each, *[-1] * (count - len(each))] for each in at])
    text = f"""(int32(R) ptr, float(E) v) -> (top, at) {{ top(r, j) max=! v(e) {IN_ROW}, j ranks 0:{count}
        at(r, j) argmax=! v(e) {IN_ROW}, j ranks 0:{count} }}"""
    return text, [PTR, VAL], (np.where(at < 0, -np.inf, VAL[at]), at)


RANKS = {
    "nearest neighbours": (
        """(float(N, D) q, float(M, D) x) -> near { dist(n, m) +=! (q(n, d) - x(m, d)) * (q(n, d) - x(m, d))
            near(n, r) argmin=! dist(n, m) where r ranks 0:8 }""",
        [QUERIES, POINTS],
        order(DISTANCES, False)[:, :8],
    ),
    "largest with NaN": _best("float", ODD, 4),
    "smallest with NaN": _best("double", ODD.astype(np.float64), 5, "min"),
    "largest of 64 bits": _best("int64", whole(3, 70, dtype=np.int64) + np.int64([[2**62], [-(2**62)], [0]]), 3),
    "smallest bytes": _best("uint8", whole(40, 33, dtype=np.uint8), 2, "min"),
    "the best one": _best("half", whole(2, 300, dtype=np.float16), 1),
    "of one term": _best("int32", whole(4, 1, dtype=np.int32), 1),
    "in two rounds": _best("float", whole(2, 100), 37),
    "doubles by merging": _best("double", whole(2, 50, dtype=np.float64), 40, "min"),
    "best in segments": _in_segments(4),
    "sort a vector": (
        "(float(N) x) -> at { at(r) argmin=! x(k) where r ranks 0:N }",
        [LONG],
        np.argsort(LONG, stable=True),
    ),
    "ranks down the columns": (
        "(float(N, D) x) -> y { y(r, d) min=! x(k, d) where r ranks 0:3, k in 2:N }",
        [POINTS],
        np.sort(POINTS[2:], 0)[:3],
    ),
}
