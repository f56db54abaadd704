"""Streams that a protocol does not name, and CUDA graphs that another library captures."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tcjit as tc
from tcjit.runtime.cuda.driver import EVERY_STREAM
from tests.harness.fake_cuda import OWN_STREAM, FakeCuda
from tests.harness.processes import wait_until
from tests.harness.protocols import OnlyDLPack, OnlyInterface

N = 1 << 12
TWICE = "def twice(float(N) x) -> (y) { y(i) = 2 * x(i) }"
ADD = "def add(float(N) a, float(N) b) -> (y) { y(i) = a(i) + b(i) }"
ONES = np.ones(N, np.float32)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.cuda._sleep(1), torch.ones(N, device="cuda").fill_(1).clone()  # loading a kernel waits for the GPU
    return torch


def hold_up(torch, seconds=0.3):
    torch.cuda._sleep(int(seconds * 1.7e9))


def values(array):
    return set(tc.to_numpy(array).tolist())


def test_a_foreign_array_is_let_go_when_the_call_returns(fake_cuda):
    x = fake_cuda.array(ONES[:4], 0)
    alive = weakref.ref(x)
    tc.define(TWICE)(x)
    del x
    assert alive() is None and fake_cuda.waits == [(EVERY_STREAM, 0)]


def test_exported_memory_is_freed_after_every_stream(fake_cuda):
    OnlyInterface(tc.to_device(ONES))
    assert fake_cuda.waits == [(EVERY_STREAM, 0), (OWN_STREAM, EVERY_STREAM)] and not fake_cuda.blocks


def test_an_older_driver_waits_on_the_host(fake_cuda, monkeypatch):
    waits = []
    monkeypatch.delattr(FakeCuda, "_CtxWaitEvent")
    fake_cuda._StreamSynchronize, fake_cuda._CtxSynchronize = waits.append, lambda: waits.append(EVERY_STREAM)
    OnlyInterface(tc.to_device(ONES))
    assert waits == [0, EVERY_STREAM] and not fake_cuda.blocks


def test_freeing_is_put_off_during_a_capture(fake_cuda):
    x = tc.to_device(ONES)
    fake_cuda.capturing.add(0)
    del x
    assert fake_cuda.blocks
    fake_cuda.capturing.clear()
    tc.synchronize()
    assert not fake_cuda.blocks


@pytest.mark.gpu
def test_jax_does_not_wait_for_an_unrelated_stream(torch):
    twice, side = tc.define(TWICE), torch.cuda.Stream()
    y = twice(twice(pytest.importorskip("jax.numpy").ones(N)))
    with torch.cuda.stream(side):
        hold_up(torch, 2)
    for _ in range(5):
        y = twice(y)
    assert not side.query()
    assert values(y) == {128}


@pytest.mark.gpu
def test_jax_overwrites_a_donated_input_only_after_the_call(torch):
    jax = pytest.importorskip("jax")
    twice, step = tc.define(TWICE), jax.jit(lambda v: v + 1, donate_argnums=0)
    twice(step(jax.numpy.ones(N) + 1))
    x = (jax.numpy.ones(N) + 1).block_until_ready()
    hold_up(torch)
    y = twice(x)
    step(x)
    assert x.is_deleted() and values(y) == {4}


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", [OnlyDLPack, OnlyInterface])
def test_a_stream_that_is_not_named_is_ordered_before_and_after(protocol, torch):
    x, side, twice = torch.ones(N, device="cuda"), torch.cuda.Stream(), tc.define(TWICE)
    twice(protocol(x)), torch.cuda.synchronize(), hold_up(torch)
    with torch.cuda.stream(side):
        before = twice(protocol(x))
        x.fill_(5), hold_up(torch), x.fill_(3)
        after = twice(protocol(x))
    assert (values(before), values(after)) == ({2}, {6})


@pytest.mark.gpu
@pytest.mark.parametrize("take", ["as_tensor", "from_dlpack"])
def test_torch_reads_a_device_array_on_any_stream(take, torch):
    twice, side = tc.define(TWICE), torch.cuda.Stream()
    for value, x in enumerate([tc.to_device(value * ONES) for value in (1, 2, 3)], 1):
        hold_up(torch)
        y = twice(x)
        with torch.cuda.stream(side):
            assert set(getattr(torch, take)(y, device="cuda").tolist()) == {2 * value}


@pytest.mark.gpu
def test_exported_memory_is_not_reused_while_another_stream_reads_it(torch):
    side, copy = torch.cuda.Stream(), torch.empty(N, device="cuda")
    x = torch.from_dlpack(tc.to_device(ONES))
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        hold_up(torch), copy.copy_(x)
    del x
    others = [tc.to_device(7 * ONES) for _ in range(4)]
    side.synchronize()
    assert values(copy) == {1} and values(others[0]) == {7}


@pytest.mark.gpu
@pytest.mark.graph
@pytest.mark.parametrize("view", [slice(N), slice(None, None, 2), slice(None, None, -2)])
def test_a_graph_keeps_its_host_input_and_reads_it_at_each_replay(view, torch):
    add, a, host = tc.define(ADD), torch.zeros(N, device="cuda"), np.ones(2 * N, np.float32)
    add(a, host[view])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = add(a, host[view])
    alive = weakref.ref(host)
    del host
    for value in (2, 3):
        alive()[view] = value
        graph.replay()
        assert values(y) == {value}
    del graph
    wait_until(lambda: tc.synchronize() or alive() is None, 5)


@pytest.mark.gpu
@pytest.mark.graph
@pytest.mark.parametrize("protocol", [lambda x: x, OnlyDLPack, OnlyInterface])
def test_a_graph_keeps_a_device_array_that_it_reads(protocol, torch):
    add, a, b = tc.define(ADD), torch.ones(N, device="cuda"), tc.to_device(ONES)
    add(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = add(a, protocol(b))
        del b
    others = [tc.to_device(7 * ONES) for _ in range(4)]
    graph.replay()
    assert values(y) == {2} and values(others[0]) == {7}


@pytest.mark.gpu
@pytest.mark.graph
@pytest.mark.threaded
def test_device_arrays_may_die_during_a_capture(torch):
    twice, x = tc.define(TWICE), torch.ones(N, device="cuda")
    here, there = ([torch.from_dlpack(tc.to_device(ONES)), tc.to_device(ONES)] for _ in range(2))
    twice(x)
    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        here.clear(), gc.collect(), pool.submit(there.clear).result()
        y = twice(x)
    graph.replay()
    assert values(y) == {2}


@pytest.mark.gpu
@pytest.mark.graph
def test_what_a_graph_cannot_record_is_refused_and_the_capture_goes_on(torch):
    twice, x, own = tc.define(TWICE), torch.ones(N, device="cuda"), tc.to_device(ONES)
    twice(x), twice(own)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in (
            lambda: twice(own),
            lambda: twice(own, out=own),
            lambda: twice(OnlyDLPack(x)),
            lambda: twice(ONES, device="cuda"),
            lambda: twice(x, device="cpu"),
            lambda: twice(x, out=ONES.copy()),
            lambda: tc.to_device(x),
            lambda: tc.to_numpy(x),
            lambda: tc.to_numpy(own),
            tc.synchronize,
        ):
            with pytest.raises(tc.DeviceError, match="is being captured"):
                call()
        y = twice(x)
    graph.replay()
    assert values(y) == {2}


@pytest.mark.gpu
@pytest.mark.graph
@pytest.mark.parametrize("non_blocking", [False, True])
def test_cupy_captures_too(non_blocking):
    cupy = pytest.importorskip("cupy")
    add, dying = tc.define(ADD), [cupy.asarray(tc.to_device(ONES))]
    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        a, out, own = cupy.ones(N, np.float32), cupy.zeros(N, np.float32), tc.to_device(ONES)
        add(a, own, out=out), out.fill(0), tc.synchronize()
        stream.begin_capture()
        dying.clear()
        add(a, own, out=out)
        stream.end_capture().launch(stream)
        assert values(out) == {2}
