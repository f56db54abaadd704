"""Kernels under jit, grad and vmap."""

import numpy as np
import pytest

import tcjit as tc
from tcjit.jit import saving

jax = pytest.importorskip("jax")
jnp = jax.numpy

LAYER = tc.define("def layer(float(K) x, float(N, K) w, float a) -> (y) { y(n) +=! sin(a * x(k)) * w(n, k) }")
APPEND = tc.define("def append(float(S) c, int32(B) at, float(B) new) -> (c) { c(at(b)) = new(b) }")
REVERSE = tc.define("def reverse(float(N) x, float(N) y) -> (x) { x(i) = x(i) + y(N - 1 - i) }")
CENTRE = tc.define("def centre(float(N, K) x) -> (y) { m(k) +=! x(n, k) / N  y(n, k) = x(n, k) - m(k) }")
SQUARE = (
    "def square(float(N) x) -> (y) { y(i) = x(i) * x(i) }  def wrong(float(N) x, float(N) g) -> d { d(i) = 7 * g(i) }"
)


@tc.define
def windows(x, stride, scale=0.5):
    """y(i) +=! scale * x(stride * i + k) where k in 0:2"""


def plain_layer(x, w, a):
    return (w * jnp.sin(a * x)).sum(1)


@pytest.fixture
def on_device(device):
    with jax.default_device(jax.devices(device)[0]):
        yield


def values(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.uniform(-1, 1, shape).astype(dtype)) for shape in shapes]


def assert_close(found, expected, tolerance=1e-5):
    for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def total(f):
    return lambda *inputs: jnp.cos(f(*inputs)).sum()


def scanned(f):
    return lambda x, w, a: jax.lax.scan(lambda h, _: (f(h, w, a), None), x, length=3)[0]


NESTINGS = {
    "jit": (lambda f: f, ()),
    "grad": (lambda f: jax.grad(total(f), (0, 1, 2)), ()),
    "grad of scan": (lambda f: jax.grad(total(scanned(jax.checkpoint(f))), (0, 1, 2)), ()),
    "vmap of grad": (lambda f: jax.vmap(jax.grad(total(f), (0, 1, 2)), (1, None, None)), (5,)),
    "grad of vmap": (lambda f: jax.grad(total(jax.vmap(jax.jit(f), (1, None, None))), (0, 1, 2)), (5,)),
    "vmap of vmap": (lambda f: jax.vmap(jax.vmap(f, (1, None, None)), (1, None, None)), (2, 5)),
    "grad of grad": (lambda f: jax.grad(total(jax.grad(total(f)))), ()),
    "hessian": (lambda f: jax.hessian(total(f)), ()),
}


@pytest.mark.parametrize("name", NESTINGS)
def test_nestings(name, device, on_device):
    transform, batch = NESTINGS[name]
    inputs = *values((4, *batch), (4, 4)), 0.5
    found = jax.jit(transform(LAYER))(*inputs)
    assert_close(found, jax.jit(transform(plain_layer))(*inputs))
    assert jax.tree.leaves(found)[0].devices() == {jax.devices(device)[0]}


def test_transforms_with_no_jit(on_device):
    x, w = values((4, 5), (4, 4))
    transform, _ = NESTINGS["vmap of grad"]
    assert_close(transform(LAYER)(x, w, 0.5), jax.jit(transform(plain_layer))(x, w, 0.5))


def test_a_batch_is_one_call():
    x, w = values((5, 4), (4, 4))
    [call] = jax.make_jaxpr(jax.vmap(lambda x: LAYER(x, w, 0.5)))(x).eqns
    assert call.primitive.name == "tcjit" and [each.aval.shape for each in call.invars] == [(5, 4), (4, 4), ()]
    assert jax.vmap(lambda x: LAYER(x, w, 0.5))(x[:0]).shape == (0, 4)


def test_an_update_gives_a_new_array(on_device):
    cache, at, new = jnp.zeros(4), jnp.array([[1], [3]]), jnp.ones(1)
    assert jax.jit(APPEND)(cache, at[0], new).tolist() == [0, 1, 0, 0]
    assert jax.vmap(APPEND, (None, 0, None))(cache, at, new).tolist() == [[0, 1, 0, 0], [0, 0, 0, 1]]
    assert cache.tolist() == [0] * 4
    donating = jax.jit(APPEND, donate_argnums=0).lower(cache, at[0], new).compile()
    assert " copy(" not in donating.as_text()
    assert donating(cache + 2, at[0], new).tolist() == [2, 1, 2, 2]


def test_a_batch_of_gradients_through_an_update_of_what_is_not_mapped(on_device):
    add = tc.define("def add(float(N) y, float(N) x) -> (y) { y(i) = y(i) * x(i) + x(i) * x(i) }")
    y, batch = values(2, (4, 3, 2))

    def derivatives(update):
        def loss(x):
            return (update(y, x) ** 2).sum()

        return jax.vmap(jax.vmap(jax.grad(loss)))(batch), jax.hessian(loss)(batch[0, 0])

    assert_close(derivatives(add), derivatives(lambda y, x: y * x + x * x))


def test_a_key_is_not_a_seed():
    with pytest.raises(tc.ArgumentError, match="'seed': its dtype is key"):
        tc.define("def noise(int seed) -> (y) { y = random(seed, 0) }")(jax.random.key(0))


def test_an_update_reads_the_same_array_as_it_was(on_device):
    assert jax.jit(lambda x: REVERSE(y := x + 1, y))(jnp.arange(4096.0)).tolist() == [4097] * 4096


def test_temporaries_lie_in_memory_of_xlas(on_device):
    [x] = values((3000, 64))
    assert_close(jax.jit(lambda x: CENTRE(2 * x) + 1)(x), 2 * (x - x.mean(0)) + 1)


def test_numbers_keep_their_meaning(on_device):
    [x] = values(6, dtype=jnp.bfloat16)
    for scaled in (jax.jit(lambda x: windows(x, 2)), lambda x: jax.jit(windows, static_argnums=1)(x, 2, 0.5)):
        assert_close(scaled(x), windows(x, 2), 0)
    assert_close(jax.vmap(lambda x: windows(x, 2))(x[None])[0], windows(x, 2), 0)
    noise = tc.define("def noise(int64 seed) -> (y) { y(i) = random(seed, i) where i in 0:4 }")
    assert_close(jax.jit(noise)(-3), noise(-3), 0)


def test_complex_gradients_follow_jax(on_device):
    kernel = tc.define("def f(complex64(N) z) -> (y) { y(i) = z(i) * z(i) + 2 * conj(z(i)) }")
    z = jnp.array([1 + 2j, -3j])
    ours, theirs = (
        jax.jit(lambda z, f=f: jax.vjp(f, z)[1](z + 1))(z) for f in (kernel, lambda z: z * z + 2 * z.conj())
    )
    assert_close(ours, theirs)


def test_saved_values_serve_the_gradient(monkeypatch):
    for name in ("_LEAST_TERMS", "_TERMS_FOR_A_STORE", "_TERMS_FOR_A_LOAD"):
        monkeypatch.setattr(saving, name, 1)
    kernel = tc.define("def f(float(K) x, float(N, K) w) -> (y) { s(n) +=! x(k) * w(n, k)  y(n) = sin(s(n)) }")
    inputs = values(3, (4, 3))
    ours, theirs = (jax.jit(jax.grad(total(f)))(*inputs) for f in (kernel, lambda x, w: jnp.sin((w * x).sum(1))))
    assert_close(ours, theirs)
    assert any(each.saves for each in kernel.__tcjit__.gradients.values())


def test_a_handwritten_backward_wins():
    kernel = tc.define(SQUARE, name="square", backward=lambda x, g: 7 * g)
    assert jax.jit(jax.grad(lambda x: jax.vmap(kernel)(x).sum()))(jnp.ones((2, 2))).tolist() == [[7, 7]] * 2


def test_einsum():
    x, w = values((5, 4), (4, 3))
    assert_close(jax.jit(jax.vmap(lambda x: tc.einsum("i,ij", x, w)))(x), (x[..., None] * w).sum(1))


def test_a_bad_index_is_reported(on_device):
    with pytest.raises((tc.IndexOutOfRange, ValueError, jax.errors.JaxRuntimeError), match="out of range"):
        jax.jit(APPEND)(jnp.zeros(4), jnp.array([4]), jnp.ones(1)).block_until_ready()
        tc.synchronize()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, n: windows(x, n), "static_argnums"),
        (lambda x, n: windows(x, 2, out=np.zeros(3, "f")), "no out="),
        (lambda x, n: windows(x, 2, device="cpu"), "no device="),
        (lambda x, n: LAYER(x.astype("float16"), x[None], 1.0), "expected type float32"),
        (lambda x, n: LAYER(x, x, 1.0), "expected rank 2"),
        (lambda x, n: LAYER(x[1:], x[None], 1.0), "size K is 5"),
        (lambda x, n: tc.define("def f(float(N) x) -> y { y argmax=! x(i) }")(x), "jax_enable_x64"),
        (lambda x, n: tc.define("def f(int32 a) -> y { y = a }")(n / 2), "expected type int32"),
        (lambda x, n: windows.reference(x, 2), "it is traced"),
    ],
)
def test_mistakes_are_found_while_tracing(call, message):
    with pytest.raises(tc.Error, match=message):
        jax.eval_shape(call, jnp.ones(6), 2)
