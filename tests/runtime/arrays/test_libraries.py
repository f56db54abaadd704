import gc
import os
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tcjit as tc
from tcjit.runtime.arrays.libraries import view_of
from tests.harness.protocols import OnlyDLPack, OnlyInterface

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def doubling():
    @tc.define
    def double(x):
        """y(i, j) = x(i, j) + x(i, j)"""

    return double


def centring():
    """Two launches, with a temporary between them."""
    source = "def f(float(N, D) x) -> y { m(d) +=! x(n, d) / N  y(n, d) = x(n, d) - m(d) }"
    return tc.define(source, options={"schedule": {"fuse": False}})


@pytest.mark.parametrize("dtype", "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 bool".split())
def test_torch_dtypes_cold_and_warm(dtype, device, torch):
    kernel, x = doubling(), torch.from_numpy(X).to(device, getattr(torch, dtype))
    for view in (x, x, x.T, x.T, x[1:, 1:], x[1:, 1:], x[:1].expand(3, 4)):
        torch.testing.assert_close(kernel(view), view + view)


def test_a_warm_call_notices_what_changes(device, torch):
    kernel, x = doubling(), torch.randn(64, 64, device=device)
    flat = torch.randn(64 * 64 + 1, device=device)
    for view in (x, x, flat[1:].view(64, 64), torch._neg_view(x), x.cpu(), x.double(), x):
        torch.testing.assert_close(kernel(view), view + view)
    assert isinstance(kernel(x.cpu().numpy()), np.ndarray)


def test_results_follow_the_first_gpu_input_or_else_the_first(device, torch):
    kernel, tensor = (
        tc.define("def f(float(N, D) a, float(N, D) b) -> y { y(i, j) = a(i, j) + b(i, j) }"),
        torch.tensor(X, device=device),
    )
    for _ in range(2):
        assert kernel(tensor, X).device == tensor.device
        assert isinstance(kernel(X, tensor), np.ndarray if device == "cpu" else torch.Tensor)
        assert kernel(tensor, tensor, device="cpu").device == tensor.device


def test_autograd_learns_that_out_was_overwritten(torch):
    saved, weight = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    loss = (saved * weight).sum()
    doubling()(torch.ones(2, 2), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_with_no_dense_memory_are_refused(torch):
    kernel = doubling()
    kernel(torch.ones(2, 2))
    with pytest.raises(tc.ArgumentError, match="pass a dense one"):
        kernel(torch.ones(2, 2).to_sparse())


def test_dlpack_alone_is_enough(device, torch):
    x, out = torch.tensor(X, device=device).bfloat16().T, torch.zeros(4, 3, dtype=torch.bfloat16, device=device)
    assert tc.to_numpy(doubling()(OnlyDLPack(x))).dtype == ml_dtypes.bfloat16
    doubling()(OnlyDLPack(x), out=OnlyDLPack(out))
    torch.testing.assert_close(out, 2 * x)


def test_a_device_array_exports_itself(fake_cuda):
    for values in (X, X.astype(ml_dtypes.bfloat16)):
        exported = view_of(OnlyDLPack(tc.to_device(values, 1).T))
        gc.collect()
        assert (exported.gpu, exported.dtype.label) == (1, values.dtype.name)
        np.testing.assert_array_equal(tc.to_numpy(tc.DeviceArray(exported)), values.T)
    del exported
    tc.synchronize()
    gc.collect()
    assert not fake_cuda.blocks


def test_jax(device):
    jax = pytest.importorskip("jax")
    for dtype in ("float32", "bfloat16"):
        x = jax.device_put(X.astype(dtype), jax.devices(device)[0])
        result = doubling()(x)
        assert (type(result), result.devices(), result.dtype) == (type(x), x.devices(), x.dtype)
        np.testing.assert_array_equal(np.asarray(result, np.float32), 2 * X)
    with pytest.raises(tc.ArgumentError, match="cannot be written"):
        doubling()(x, out=x)


def test_jax_never_narrows_a_result(device):
    jax = pytest.importorskip("jax")
    total = tc.define("def total(int32(N) x) -> (y) { y +=! int64(x(i)) }")
    third = tc.define("def third(int32(N) x) -> (y) { y(i) = double(x(i)) / 3 }")
    x = jax.device_put(np.full(8, 2**30, np.int32), jax.devices(device)[0])
    for call in (total, third, lambda x: tc.einsum("i,i", x, np.ones(8))):
        with pytest.raises(tc.ArgumentError, match="jax_enable_x64"):
            call(x)
    assert total(x, out=np.zeros((), np.int64)) == total.reference(x) == 2**33
    with jax.enable_x64(True):
        assert int(total(x)) == 2**33


def test_a_jax_array_can_be_donated_after_a_call(device):
    jax = pytest.importorskip("jax")
    x, step = jax.device_put(X, jax.devices(device)[0]) + 0, jax.jit(lambda v: v + 1, donate_argnums=0)
    y = doubling()(x)
    step(x).block_until_ready()
    assert x.is_deleted()
    np.testing.assert_array_equal(step(y), 2 * X + 1)
    with pytest.raises(tc.ArgumentError, match="donated"):
        doubling()(x)


@pytest.mark.gpu
def test_cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(X)
        result = centring()(x[::-1])
        assert isinstance(result, cupy.ndarray)
        np.testing.assert_allclose(result.get(), (X - X.mean(0))[::-1], atol=1e-5)
        assert isinstance(doubling()(OnlyInterface(x)), tc.DeviceArray)
    np.testing.assert_array_equal(cupy.asarray(tc.to_device(X).T).get(), X.T)


@pytest.mark.gpu
def test_numba_device_arrays():
    doubling()(X, device="cuda")
    from numba import cuda

    for stream in (0, cuda.stream()):
        result = centring()(cuda.to_device(X, stream=stream))
        assert cuda.is_cuda_array(result) and hasattr(result, "copy_to_host")
        np.testing.assert_allclose(tc.to_numpy(result), X - X.mean(0), atol=1e-5)


@pytest.mark.gpu
def test_torch_reads_a_device_array_in_place(torch):
    for values in (X, X.astype(ml_dtypes.bfloat16)):
        assert torch.from_dlpack(tc.to_device(values)[1:]).float().tolist() == X[1:].tolist()


@pytest.mark.gpu
def test_work_follows_torchs_current_stream(torch):
    kernel, x = centring(), torch.zeros(256, 256, device="cuda")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):  # loading a kernel, or growing a stream's pool, waits for the GPU
        torch.cuda._sleep(1), x.normal_(), kernel(x), kernel(x)
    for keywords in ({}, {"device": "cuda"}):
        result = None
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(400_000_000)
            x.normal_()
            result = kernel(x, **keywords)
            # With its cache off, PyTorch's allocator itself waits.
            assert not stream.query() or "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ, "the call waited for the GPU"
            torch.testing.assert_close(result, x - x.mean(0))


@pytest.mark.gpu
def test_a_pinned_input_may_change_as_soon_as_the_call_returns(torch):
    kernel, pinned, out = doubling(), torch.ones(64, 64).pin_memory(), torch.empty(64, 64, device="cuda")
    kernel(pinned, out=out)
    torch.cuda._sleep(100_000_000)
    kernel(pinned, out=out)
    pinned.zero_()
    assert out.min() == 2


@pytest.mark.gpu
@pytest.mark.graph
def test_a_warm_call_is_captured_and_allocates_through_torch(torch):
    kernel, x, out = centring(), torch.randn(300, 200, device="cuda"), torch.empty(200, 300, device="cuda")
    kernel(x), kernel(x, out=out.T)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = kernel(x)
        kernel(x, out=out.T)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] - before >= 3
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, x - x.mean(0))
    torch.testing.assert_close(out.T, result)


@pytest.mark.gpu
def test_torchs_out_of_memory_is_worded_like_any_other(torch):
    with pytest.raises(tc.OutOfMemory, match="4 TiB more was needed"):
        tc.define("def f(float(N) x) -> y { y(i, j) = x(i) * x(j) }")(torch.ones(2**20, device="cuda"))


@pytest.mark.threaded
def test_calls_from_several_threads(device, torch):
    kernel = centring()

    def work(seed):
        x = torch.full((600 + seed % 2, 700), float(seed), device=device) * torch.arange(700, device=device)
        x[0] += 1
        return all(torch.allclose(kernel(x), x - x.mean(0), atol=0.1) for _ in range(20))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(12)))
