"""Bit operators, 8-bit floats, `random` and the built-ins that expand."""

import numpy as np
import pytest

import tcjit as tc
from tcjit.lang import philox
from tests.harness.cases import assert_matches_reference
from tests.harness.differences import assert_matches_differences

rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("key", "high", "low", "expected"),
    [  # from the known answers of Random123
        (0, 0, 0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        (2**64 - 1, 2**64 - 1, 2**64 - 1, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (0x299F31D0_A4093822, 0x03707344_13198A2E, 0x85A308D3_243F6A88, "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_philox(key, high, low, expected):
    assert " ".join(f"{each:08x}" for each in philox.words(*np.uint64([key, high, low]))) == expected


def test_random_numbers_are_uniform_and_the_seed_is_data(device):
    kernel = tc.define("def f(int64 seed) -> y { y(i, j) = random(seed, i, j) where i in 0:256, j in 0:256 }")
    first, second = (tc.to_numpy(kernel(seed, device=device)) for seed in (1, 2))
    assert not kernel.__tcjit__.parsed.declared.scalar_sizes
    assert np.abs(np.histogram(first, 16, (0, 1))[0] - 4096).max() < 260
    assert first.min() >= 0 and first.max() < 1
    others = [second, first.T, np.roll(first, 1, 0), np.roll(first, 1, 1)]
    assert all(abs(np.corrcoef(first.ravel(), each.ravel())[0, 1]) < 0.02 for each in others)


def test_the_gradient_of_dropout_has_the_same_mask(device):
    @tc.define
    def dropout(x, seed):
        """y(n, d) = random(seed, n, d) < 0.25 ? 0 : x(n, d) / 0.75"""

    ones = np.ones((9, 33), np.float32)
    kept = dropout(ones, 2**40 + 5, device=device)
    np.testing.assert_array_equal(dropout.grad("x")(ones, 2**40 + 5, ones, device=device), kept)
    assert not np.array_equal(dropout(ones, 5, device=device), kept)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_built_ins_that_expand_agree_with_pytorch(dtype, device):
    torch = pytest.importorskip("torch")
    kernel = tc.define(
        f"""def f({dtype}(N) x) -> (a, b, c, d, e, g, h) {{ a(i) = silu(x(i))  b(i) = gelu(x(i))  c(i) = softplus(x(i))
        d(i) = clamp(x(i), -1, 2.5)  e(i) = rint(x(i)) * pi  g(i) = isnan(x(i))  h(i) = isinf(x(i)) }}"""
    )
    x = np.array([0, -1, 2.5, 0.5, 1.5, -3, 19, 100, -100, np.nan, -np.inf], dtype)
    leaf, functional = torch.tensor(x, requires_grad=True), torch.nn.functional
    smooth = [functional.silu(leaf), functional.gelu(leaf), functional.softplus(leaf), leaf.clamp(-1, 2.5)]
    results = kernel(x, device=device)
    assert_matches_reference(kernel, [x], results)
    for got, want in zip(results, [*smooth, leaf.round() * np.pi, leaf.isnan(), leaf.isinf()], strict=True):
        np.testing.assert_allclose(got, want.detach(), rtol=1e-6, atol=1e-6)
    [expected] = torch.autograd.grad(sum(smooth).sum(), leaf)
    np.testing.assert_allclose(kernel.grad()(x, *[np.ones_like(x)] * 5, device=device)[:9], expected[:9], atol=1e-6)


def test_gradients_through_bits():
    kernel = tc.define("""def f(double(M, K) x, uint8(N, K / 2) w, double(2 * N) s, int32 seed) -> y {
        y(m, n) +=! x(m, k ^ 1) * (w(n, k >> 1) >> 4 * (k & 1) & 15) * s(n << 1 | 1) * (1 << (w(n, 0) & 3))
            * bitcast(float, 0x3F800000 | ~k & 0xFF << 10) * random(seed, m, w(n, k / 2)) where k in 0:K }""")
    inputs = [rng.random((3, 6)), rng.integers(0, 256, (4, 3), np.uint8), rng.random(8), 7]
    assert_matches_differences(kernel, inputs, order=2)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y(i) +=! x(pi) * pi where i in 0:1", [8]),
        ("y(pi) = x(pi)", [1, 2, 3]),
        ("y(i) = x(i) * pi", np.float32([1, 2, 3]) * np.float32(np.pi)),
        ("random(i) = x(i)  silu(i) = random(i)  rint = 2  y(i) = silu(i) * rint", [2, 4, 6]),
        ("y(i) = x(i) + clamp + ranks where clamp = 1, ranks = 2", [4, 5, 6]),
        ("y(i) = x(clamp(i + 1, 0, N - 1)) where i in 0:N", [2, 3, 3]),
    ],
)
def test_the_programs_own_names_win(body, expected):
    np.testing.assert_array_equal(
        tc.define(f"def f(float(N) x) -> y {{ {body} }}").reference(np.float32([1, 2, 3])), expected
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float(N) x) -> y { y(i) = x(i) ^ 3 }", r"pow\(x\(i\), 3\)"),
        ("(bool(N) x) -> y { y(i) = x(i) << 1 }", "has a bool"),
        ("(float(N) x) -> y { y(i) = bitcast(int64, x(i)) }", "one width"),
        ("(float(N) x) -> y { y(i) = bitcast(x(i), x(i)) }", "must be a type"),
        ("(float(N) x) -> y { y(i) = random(1, x(i)) }", "expected integral type"),
        ("(float(N) x) -> y { y(i) = clamp(x(i), 1) }", r"clamp\(x, lo, hi\)"),
        ("(int(N) x) -> y { y(i) = x(i) & 0x1_0000_0000_0000_0000 }", "64 bits"),
        ("(int(N) x) -> y { y(i) |= x(i) }", "only . . min and max reduce"),
        ("(float(K / 2) x) -> y { y(i) = x(i) }", "no input fixes the size 'K'"),
        ("(float(K, K / 2.0) x) -> y { y(i) = x(i, 0) }", "expected integral type"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(tc.ProgramError, match=message):
        tc.define(f"def f{text}")


def test_a_length_that_is_an_expression_is_checked_at_every_call():
    kernel = tc.define("def f(float(K / 2) w, float(K) x) -> y { y(k) = x(k) * w(k / 2) }", dynamic="K")
    for length in (10, 12):
        assert kernel(np.ones(length // 2, np.float32), np.ones(length, np.float32)).shape == (length,)
    with pytest.raises(tc.ShapeError, match=r"length \(K / 2\) = 7, but has 6"):
        kernel(np.ones(6, np.float32), np.ones(14, np.float32))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_pytorchs_8_bit_floats(name, device):
    torch = pytest.importorskip("torch")

    @tc.define
    def doubled(x):
        """y(i) = 2 * x(i)"""

    x = torch.tensor([0.5, -3, 96], device=device).to(getattr(torch, name))
    for y in (doubled(x), doubled(x)):
        assert (y.dtype, y.float().tolist()) == (x.dtype, [1, -6, 192])
