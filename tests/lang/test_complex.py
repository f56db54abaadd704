"""Complex numbers."""

import pickle

import numpy as np
import pytest

import tcjit as tc
from tests.harness.cases import H100, SMALL_GPU, choose, interpret, plan_for

HEADER = "def f(complex128(N, K) a, complex128(N, K) b, double(K) r, complex128 s) -> (y)"


def recurrence(a, b, r, s):
    states = [0 * a[:, 0]]
    for k in range(a.shape[1]):
        states.append(a[:, k] * states[-1] + b[:, k])
    return sum(state[:, None] * (r[k] == r) for k, state in enumerate(states[1:]))


# `np` is NumPy or PyTorch.
FORMS = {
    "y(n, k) = a(n, k) * b(n, k) - s / a(n, k) + r(k)": lambda np, a, b, r, s: a * b - s / a + r,
    "y(n, k) = -conj(a(n, k)) / r(k) + r(k) / b(n, k)": lambda np, a, b, r, s: -a.conj() / r + r / b,
    "y(n, k) = exp(a(n, k)) + log(b(n, k)) * sqrt(a(n, k))": lambda np, a, b, r, s: np.exp(a) + np.log(b) * np.sqrt(a),
    "y(n, k) = abs(a(n, k)) * real(b(n, k)) + imag(s) + imag(r(k))": lambda np, a, b, r, s: abs(a) * b.real + s.imag,
    "y(k) = exp(complex(0, 0.1) * r(k)) * complex(r(k), 0.3)": lambda np, a, b, r, s: np.exp(0.1j * r) * (r + 0.3j),
    "y(n, k) = a(n, k) == b(n, k) || r(k) < 0 ? a(n, k) : 0.7": lambda np, a, b, r, s: (
        (r < 0) * a + ~(r < 0) * (0 * a + 0.7)
    ),
    "y(n, m) +=! a(n, k) * conj(b(m, k))": lambda np, a, b, r, s: a @ b.conj().T,
    "y(n, m) +=! s * a(n, k) * r(k) * b(m, k) / K": lambda np, a, b, r, s: s * (a * r) @ b.T / 4,
    "y(n) +=! a(n, k) * b(n, k) * a(n, k)": lambda np, a, b, r, s: (a * a * b).sum(1),
    "y(n) +=! a(n, k) * r(k)": lambda np, a, b, r, s: (a * r).sum(1),
    "y(n) *=! a(n, k)": lambda np, a, b, r, s: a.prod(1),
    "y *=! a(n, k) + 1": lambda np, a, b, r, s: (a + 1).prod(),
    "y(n) = b(n, 0)  y(n) *= a(n, k)  y(n) *= s": lambda np, a, b, r, s: b[:, 0] * a.prod(1) * s,
    "y(n, k) = a(n, k)  y(n, k) = y(n, k) * y(n, k)  y(n, k) += y(n, k) * s": lambda np, a, b, r, s: a * a * (1 + s),
    "y(n, t) +=! a(n, k) * b(n, k) where k in 0:t + 1": lambda np, a, b, r, s: (a * b).cumsum(1),
    "y(n, k) = a(n, k) * pad(y(n, k - 1), 0) + b(n, k)": lambda np, *given: recurrence(*given),
    "y(n) = 1.0 where n in 0:N  for k in 0:K { y(n) = y(n) * a(n, k) }": lambda np, a, b, r, s: a.prod(1),
    "y(n) +=! pad(a(n, k + 3), s) where k in 0:2": lambda np, a, b, r, s: a[:, 3] + s,
    "y(i) = s where i in 0:1  y(k / K) += a(0, k) * b(0, k)": lambda np, a, b, r, s: s + (a * b).sum(1)[:1],
    "y(n) max=! abs(a(n, k))": lambda np, a, b, r, s: np.amax(abs(a), 1),
}


def numbers(*shape, dtype=np.complex128, seed=0):
    rng = np.random.default_rng(seed)
    return np.asarray(rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(dtype)


def inputs():
    return [numbers(3, 4), numbers(4, 3, seed=1).T, np.float64([0.5, -1.5, 2, -0.25]), np.array(0.3 - 0.8j)]


def interpreted(kernel, given, device):
    plan = plan_for(kernel, [each.shape for each in given], device)
    return interpret(plan, choose(plan), [each.copy() for each in given])[0]


@pytest.mark.parametrize("body", FORMS)
def test_values(body, device):
    kernel, given = tc.define(f"{HEADER} {{ {body} }}"), inputs()
    wanted = np.asarray(FORMS[body](np, *given))
    for found in (kernel(*given, device=device), kernel.reference(*given), interpreted(kernel, given, SMALL_GPU)):
        np.testing.assert_allclose(found, wanted, rtol=1e-13, strict=True)


@pytest.mark.parametrize("body", FORMS)
def test_gradients_follow_pytorch(body):
    torch = pytest.importorskip("torch")
    given = [torch.tensor(each, requires_grad=True) for each in inputs()]
    result = FORMS[body](torch, *given)
    upstream = torch.randn_like(result)
    wanted = torch.autograd.grad(result, given, upstream, materialize_grads=True)
    found = tc.define(f"{HEADER} {{ {body} }}").grad().reference(*inputs(), upstream.numpy())
    torch.testing.assert_close(list(map(torch.tensor, found)), list(wanted))


@tc.define
def scaled(z, s):
    """y(i) = z(i) * z(i) * s"""


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_autograd_twice_and_compiled(backend, device):
    torch = pytest.importorskip("torch")
    z = torch.tensor(numbers(5), device=device, requires_grad=True)

    def loss(z):
        return scaled(z.conj(), 0.1 + 0.2j).abs().sum()

    found = torch.autograd.grad((torch.compile(loss, backend=backend, fullgraph=True) if backend else loss)(z), z)
    torch.testing.assert_close(found, torch.autograd.grad((z * z * (0.1 - 0.2j)).abs().sum(), z), rtol=1e-13, atol=0)
    assert backend or torch.autograd.gradgradcheck(loss, [z])


def test_a_lazy_conjugate_is_never_taken_for_its_memory(device):
    torch = pytest.importorskip("torch")
    z = torch.tensor(numbers(8), device=device)[::2]
    s = z[0].clone()
    for each in (z.conj(), z, z, z.conj()):
        torch.testing.assert_close(scaled(each, s), each * each * s)


@pytest.mark.parametrize(
    ("z", "s", "dtype"),
    [
        (np.complex64, 0.1 + 0.2j, np.complex64),
        (np.float32, 0.1j, np.complex64),
        (np.float64, 0.1j, np.complex128),
        (np.float16, 1j, np.complex64),
        (np.int32, np.complex128(0.1j), np.complex128),
        (np.complex64, np.float64(0.1), np.complex128),
    ],
)
def test_promotion(z, s, dtype):
    found = scaled(np.array([1, 2, 3], z), s)
    np.testing.assert_allclose(found, dtype([1, 4, 9]) * dtype(s), rtol=np.finfo(dtype).resolution, strict=True)


def test_numbers_out_and_updates(device):
    turn = pickle.loads(pickle.dumps(tc.define("def f(complex64(N) z, complex64 s) -> (z) { z(i) = z(i) * s }")))
    z = np.complex64([1, 2, 3, 4])
    for s in (1j, 2, 2, np.complex64(1j)):
        turn(z[::2], s, device=device)
    assert z.tolist() == [-4, 2, -12, 4]
    assert scaled(z[:2], 1j, out=z[2:], device=device).tolist() == [16j, 4j]
    with pytest.raises(tc.ArgumentError, match="expected type float32"):
        tc.define("def f(float s) -> (y) { y = s }")(1j)


@pytest.mark.parametrize("name", ["sqrt", "log", "exp", "abs", "1 /"])
def test_axes_cuts_and_extremes(name):
    parts = [0.0, -0.0, 1.0, -4.0, 1e-30, -3e30] + [80.0] * (name == "exp")
    z = np.complex64([complex(re, im) for re in parts for im in parts if name != "exp" or abs(im) < 100])
    with np.errstate(all="ignore"):
        wanted = 1 / z if name == "1 /" else getattr(np, name)(z)
    found = tc.define(f"def f(complex64(N) z) -> (y) {{ y(i) = {name}(z(i)) }}")(z)
    np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-29 * (name == "log"))


def test_einsum(device):
    a, b, r = numbers(3, 4, dtype=np.complex64), numbers(4, 5, dtype=np.complex64), np.ones(5, np.float32)
    np.testing.assert_allclose(tc.einsum("ij,jk,k,->i", a, b, r, 2j, device=device), a @ b @ r * 2j, 1e-5, strict=True)
    with pytest.raises(tc.ArgumentError, match="cannot hold"):
        tc.einsum("ij->i", a, dtype=np.float64)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_product_is_one_on_the_tensor_cores(dtype):
    kernel = tc.define(f"def f({dtype}(M, K) a, {dtype}(K, N) b) -> (y) {{ y(m, n) +=! a(m, k) * b(k, n) }}")
    assert "y.mma" in choose(plan_for(kernel, [(2048, 2048)] * 2, H100))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_a_large_product(dtype):
    a, b = numbers(520, 1000, dtype=dtype), numbers(1000, 770, dtype=dtype)
    found = tc.to_numpy(tc.einsum("ij,jk->ik", tc.to_device(a), tc.to_device(b.T.copy().T)))
    np.testing.assert_allclose(found, a.astype(complex) @ b, atol=1000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries(library):
    xp, z = pytest.importorskip(library), numbers(6, dtype=np.complex64)
    found = scaled(xp.asarray(z)[::2], 1j)
    assert type(found) is type(xp.asarray(z))
    np.testing.assert_allclose(tc.to_numpy(found), z[::2] ** 2 * 1j, rtol=1e-6)


def test_dynamic_sizes_and_tuning():
    kernel = tc.define("def f(complex64(N, K) z) -> (y) { y(n) +=! z(n, k) * z(n, k) }", dynamic="K")
    kernel.autotune(numbers(4, 7, dtype=np.complex64), generations=1, pop_size=2)
    for z in (numbers(4, k, dtype=np.complex64) for k in (7, 6, 5, 6)):
        np.testing.assert_allclose(kernel(z), (z * z).sum(1), rtol=1e-5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = s < 1", "'<' takes real numbers"),
        ("y = sin(s)", "'sin' takes real numbers"),
        ("y = double(s)", r"take its real\(...\)"),
        ("y = complex(s, 1)", "'complex' takes real numbers"),
        ("y max=! a(n, k)", "'max=!' takes real numbers"),
        ("y = r(s)", "expected integral type"),
        ("y(k) = pad(r(k - 1), s) where k in 0:K", "cannot be padded with a complex"),
        ("y(k) = r(k)  y(k) = s", "wider than the float64"),
        ("y(t) *=! a(0, k) where k in 0:t + 1", "in a recurrence"),
    ],
)
def test_mistakes(body, message):
    with pytest.raises(tc.ProgramError, match=message):
        tc.define(f"{HEADER} {{ {body} }}")


def test_a_program_may_use_the_new_words_as_names():
    kernel = tc.define("def f(float(N) real, float(N) imag) -> (complex) { complex(conj) = real(conj) + imag(conj) }")
    assert kernel(np.float32([1]), np.float32([2])).tolist() == [3]


def test_an_update_in_place_on_a_gpu():
    kernel, z = tc.define("def f(complex64(N) z) -> (z) { z(i) *= z(i) }"), np.complex64([1 + 2j, 3j])
    plan = plan_for(kernel, [z], H100)
    assert interpret(plan, choose(plan), [z])[0].tolist() == [-3 + 4j, -9]
