"""Bit operators, 8-bit floats, lengths that are expressions, and random numbers."""

import ml_dtypes
import numpy as np

from tcjit.lang import philox

rng = np.random.default_rng(3)
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
BYTES = np.arange(256, dtype=np.uint8)
PACKED, X = rng.integers(0, 256, (5, 12), np.uint8), rng.integers(-4, 5, (3, 24)).astype(np.float32)
NIBBLES = np.stack([PACKED & 15, PACKED >> 4], -1).reshape(5, 24).astype(np.float32) - 8
FLOATS = np.float32([0, -0.0, 1, -2.5, np.inf, 1e-40, 3e38, 7])
ROW, COLUMN = np.ogrid[:5, :19]


def _operators(dtype):
    info = np.iinfo(dtype)
    a, b = rng.integers(info.min, info.max, (2, 70), dtype, endpoint=True)
    counts = np.arange(-2, 68, dtype=np.int32)
    whole = [int(n) if 0 <= n < info.bits else info.bits for n in counts]
    left = np.array([(int(x) << n) % 2**64 for x, n in zip(a, whole, strict=True)], np.uint64).astype(dtype)
    right = np.array([int(x) >> n for x, n in zip(a, whole, strict=True)], dtype)
    text = f"""({dtype}(N) a, {dtype}(N) b, int32(N) n) -> (p, q, r, s, t) {{
        p(i) = a(i) & b(i) | ~a(i) ^ 0x71  q(i) = a(i) << n(i)  r(i) = a(i) >> n(i)
        s(i) = a(i) >> 3 & 0xF  t(i) = 1 << (b(i) & 3) }}"""
    return text, [a, b, counts], (a & b | ~a ^ 0x71, left, right, a >> 3 & 0xF, 1 << (b & 3))


def _float8(name, dtype):
    every, largest = BYTES.view(dtype), float(ml_dtypes.finfo(dtype).max)
    points = np.unique(every.astype(np.float32)[np.isfinite(every)])
    ties = (points[1:] + points[:-1]) / 2
    x = np.concatenate([points, ties, np.nextafter(ties, 9e9), np.nextafter(ties, -9e9), FLOATS, [np.nan, -1e9]])
    text = f"({name}(N) a, float(M) x) -> (y, z) {{ y(i) = float(a(i))  z(i) = {name}(x(i)) }}"
    x = x.astype(np.float32)
    return text, [every, x], (every.astype(np.float32), np.clip(x, -largest, largest).astype(dtype))


def _uniform(*arguments):
    return philox.uniform(*map(np.asarray, arguments)).astype(np.float32)


BITS = {
    **{f"operators on {each}": _operators(each) for each in "int8 uint8 int16 int32 uint32 int64 uint64".split()},
    "operators on bool": (
        "(bool(N) a, bool(N) b) -> (p, q) { p(i) = a(i) & ~b(i)  q(i) = a(i) ^ b(i) | a(i) & b(i) }",
        [BYTES & 1 > 0, BYTES & 2 > 0],
        (BYTES & 3 == 1, BYTES & 3 > 0),
    ),
    "operators on indices": (
        "(uint8(N) x) -> (y) { y(i) = x(i ^ 5) & 1 << (i & 7) | ~i >> 4 & 0x100 where i in 0:N }",
        [BYTES],
        (BYTES[BYTES ^ 5] & 1 << (BYTES & 7)).astype(np.int32) | 0x100,
    ),
    "a literal of 64 bits": (
        "(uint64(N) x) -> y { y(i) = x(i) ^ 0xFFFF_0000_0000_0001 }",
        [BYTES.astype(np.uint64)],
        BYTES ^ np.uint64(0xFFFF_0000_0000_0001),
    ),
    "four-bit weights": (
        """(uint8(N, K / 2) w, float(M, K) x) -> y {
            y(m, n) +=! x(m, k) * ((w(n, k >> 1) >> 4 * (k & 1) & 0xF) - 8) }""",
        [PACKED, X],
        X @ NIBBLES.T,
    ),
    "a mask that is inverted, and groups of a given length": (
        "(uint8(K) x, uint8(K / g) w, int g) -> y { y(k) = x(k) & ~0xF | w(k / g) }",
        [BYTES, BYTES[:8], 32],
        BYTES & 0xF0 | BYTES // 32,
    ),
    "bitcast": (
        """(float(N) x, uint8(M) b) -> (u, y, e, h) { u(i) = bitcast(uint32, x(i))  h(i) = bitcast(int16, half(x(i)))
            y(i) = bitcast(float, u(i) ^ 0x80000000)  e(i) = float(bitcast(float8_e5m2, b(i))) }""",
        [FLOATS, BYTES],
        (
            FLOATS.view(np.uint32),
            -FLOATS,
            BYTES.view(E5M2).astype(np.float32),
            np.float16([0, -0.0, 1, -2.5, np.inf, 0, np.inf, 7]).view(np.int16),
        ),
    ),
    "e4m3": _float8("float8_e4m3", E4M3),
    "e5m2": _float8("float8_e5m2", E5M2),
    "a sum of 8-bit floats": (
        "(float8_e4m3(M, K) a, float8_e5m2(N, K) b) -> (y) { s(m, n) +=! a(m, k) * b(n, k)  y(m, n) = s(m, n) }",
        [X.astype(E4M3), NIBBLES.astype(E5M2)],
        X @ NIBBLES.T,
    ),
    "random": (
        """(int64 seed, bool(N, M) x) -> (a, b, c) { a(i, j) = random(seed, i, j) where exists x(i, j)
            b(j) = random(seed, j - 7) where j in 0:M  c(i, j) = random(seed, j, 3, i) where exists x(i, j) }""",
        [np.array(-(2**40)), ROW < COLUMN],
        (_uniform(-(2**40), ROW, COLUMN), _uniform(-(2**40), COLUMN[0] - 7), _uniform(-(2**40), COLUMN, 3, ROW)),
    ),
}
