"""Where a traced call runs: on shards, on XLA's threads, and on its stream."""

from types import SimpleNamespace

import numpy as np
import pytest

import tcjit as tc
from tcjit.runtime.arrays import dlpack
from tcjit.runtime.arrays.libraries import view_of
from tcjit.runtime.cuda.driver import EVERY_STREAM, LEGACY_STREAM

jax = pytest.importorskip("jax")

STREAM = 0x7700
STEP = (
    "def step(float(N, K) x, float(N, K) y) -> (x, s) { s(k) +=! y(n, k)  x(n, k) = x(n, k) + s(k) * y(N - 1 - n, k) }"
)
X, Y = np.arange(600, dtype=np.float32).reshape(2, 100, 3) % 7

SQUARE = tc.define("def square(float(N) x, float a) -> y { y(i) = a * x(i) * x(i) }")


def test_shard_map():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "p")
    shards = jax.shard_map(SQUARE, mesh=mesh, in_specs=(jax.P("p"), jax.P()), out_specs=jax.P("p"))
    assert jax.jit(jax.grad(lambda a: shards(np.arange(4, dtype="f"), a).sum()))(2.0) == 14


def test_subnormal_numbers_survive_xlas_threads():
    x = np.full(4, 1e-20, "f")
    assert np.asarray(jax.jit(SQUARE)(x, 1.0)).tolist() == (x * x).tolist() != [0] * 4


class Buffer:
    """As much of XLA's as a callback uses."""

    def __init__(self, cuda, values, ordinal, shift_bytes=0):
        self.array, self.ordinal = cuda.array(values, ordinal, shift_bytes=shift_bytes), ordinal
        self.view = view_of(self.array)

    def __dlpack__(self):
        return dlpack.export(self.view, None)

    def __dlpack_device__(self):
        return dlpack.CUDA, self.ordinal


@pytest.fixture
def lowered_step(fake_cuda, monkeypatch):
    """The text that XLA gets for a GPU, and its callback."""
    from tcjit.jax import primitive

    launches, real = [], primitive.buffer_callback
    monkeypatch.setattr(primitive, "_first_gpu", lambda: 0)
    monkeypatch.setattr(primitive, "buffer_callback", lambda *x, **named: (launches.append(x[0]), real(*x, **named))[1])
    return jax.jit(tc.define(STEP)).trace(X, Y).lower(lowering_platforms=("cuda",)).as_text(), launches[0]


def run(cuda, launch, x, y):
    total, workspace = (Buffer(cuda, np.zeros(n, t), x.ordinal) for n, t in ((3, "f"), (launch.workspace_bytes, "B")))
    launch(SimpleNamespace(stream=STREAM), [x, total, workspace], x, y)
    return x.array.values


@pytest.mark.parametrize("ordinal", [0, 1])
def test_a_gpu_call_uses_only_xlas_stream_and_buffers(fake_cuda, lowered_step, ordinal):
    text, launch = lowered_step
    assert "xla_buffer_python_gpu_callback" in text and "output_operand_alias" in text
    x, y = (Buffer(fake_cuda, each, ordinal) for each in (X, Y))
    fake_cuda._MemAllocAsync = fake_cuda._MemcpyDtoDAsync = lambda *_: pytest.fail("it allocated or copied")
    np.testing.assert_array_equal(run(fake_cuda, launch, x, y), X + Y.sum(0) * Y[::-1])
    assert set(fake_cuda.launches) == {(ordinal, STREAM)} and not fake_cuda.waits


def test_unusual_buffers_are_ordered_with_xlas_stream(fake_cuda, lowered_step):
    shared, shifted = Buffer(fake_cuda, X, 0), Buffer(fake_cuda, X, 0, shift_bytes=4)
    for x, y, values in ((shared, shared, X), (shifted, Buffer(fake_cuda, Y, 0), Y)):
        fake_cuda.waits.clear()
        np.testing.assert_array_equal(run(fake_cuda, lowered_step[1], x, y), X + values.sum(0) * values[::-1])
        assert fake_cuda.waits == [(LEGACY_STREAM, STREAM), (EVERY_STREAM, LEGACY_STREAM)]


@pytest.mark.gpu
def test_work_is_ordered_with_xlas_own():
    """Each kernel follows a slow product, and no host code waits in between."""
    jnp, halve = jax.numpy, tc.define("def halve(float(N, K) x) -> y { y(n, k) = x(n, k) / 2 + 1 }")

    def steps(f):
        def step(x, _):
            return f(x @ jnp.full((2048, 2048), 1 / 2048)), None

        return jax.jit(lambda x: jax.lax.scan(step, x, length=6)[0])(jnp.zeros((2048, 2048)))

    assert (steps(halve) == 2 - 2**-5).all()


@pytest.mark.gpu
def test_a_batch_of_16_bit_products_and_its_gradient():
    jnp, rng = jax.numpy, np.random.default_rng(0)
    x, w = (jnp.asarray(rng.integers(-1, 2, shape), jnp.bfloat16) for shape in ((3, 64, 128), (192, 128)))

    def results(einsum):
        y, pull = jax.vjp(lambda x, w: jax.vmap(lambda x: einsum("mk,nk->mn", x, w))(x), x, w)
        return y, *pull(jnp.sign(y))

    for got, want in zip(*(jax.jit(lambda f=f: results(f))() for f in (tc.einsum, jnp.einsum)), strict=True):
        assert (got == want).all()
