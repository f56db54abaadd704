import sys

import numpy as np
import pytest

import tcjit as tc
from tcjit.runtime.binaries import toolchain
from tcjit.runtime.cuda import driver
from tcjit.runtime.cuda.device import gpu, synchronize_all
from tcjit.runtime.cuda.driver import Attribute

TABLE, GOOD = np.float32([10, 20, 30]), np.int64([2, 0])
MESSAGE = r"'table' is out of range in the statement 'y\(i\) = table\(ids\(i\)\)'"


def lookup():
    return tc.define("def f(float(N) table, int64(M) ids) -> y { y(i) = table(ids(i)) }")


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    if request.param == "fake":
        request.getfixturevalue("fake_cuda")


@pytest.mark.parametrize("bad", [-1, 3, 2**32, -(2**63)])
def test_a_bad_index_is_raised_at_once_when_results_go_to_the_host(bad, device):
    kernel = lookup()
    for _ in range(2):
        with pytest.raises(IndexError, match=MESSAGE):
            kernel(TABLE, np.int64([0, bad]), device=device)
        assert kernel(TABLE, GOOD, device=device).tolist() == [30, 10]


def test_any_index_into_an_empty_tensor_is_bad(device):
    with pytest.raises(IndexError, match=MESSAGE):
        lookup()(TABLE[:0], GOOD, device=device)


def test_the_read_that_failed_is_the_one_named(device):
    kernel = tc.define("def f(float(N) a, float(M) b, int32(K) at) -> y { t(k) = a(at(k))  y +=! t(k) + b(at(k)) }")
    with pytest.raises(IndexError, match="a subscript of 'b'"):
        kernel(TABLE, TABLE[:2], np.int32([0, 2]), device=device)


@pytest.mark.parametrize("reporter", ["synchronize", "to_numpy", "call", "print"])
def test_on_a_gpu_it_is_raised_later_and_once(reporter, any_gpu):
    kernel, table, good = lookup(), tc.to_device(TABLE), tc.to_device(GOOD)
    result = kernel(table, tc.to_device(np.int64([7, 7])))
    if reporter == "call":
        synchronize_all()  # lets the kernel finish, and reports nothing
    report = {
        "synchronize": tc.synchronize,
        "to_numpy": lambda: tc.to_numpy(result),
        "call": lambda: kernel(table, good),
        "print": lambda: str(result),
    }[reporter]
    with pytest.raises(IndexError, match=MESSAGE):
        report()
    tc.synchronize()
    assert tc.to_numpy(kernel(table, good)).tolist() == [30, 10]


OUTER = "def f(float(N) x) -> y { y(i, j) = x(i) * x(j) }"


def test_out_of_memory_on_a_gpu_says_how_much_and_where(any_gpu):
    kernel = tc.define(OUTER)
    with pytest.raises(MemoryError, match=r"on GPU 0 \(.*\): 4 TiB more was needed"):
        kernel(tc.to_device(np.ones(2**20, np.float32)))
    assert tc.to_numpy(kernel(tc.to_device(TABLE)))[0, 0] == 100


@pytest.mark.parametrize("words", ["CUDA error: out of memory", "CUDA_ERROR_OUT_OF_MEMORY", "OutOfMemoryError"])
def test_each_librarys_out_of_memory_is_recognised(words, fake_cuda):
    with pytest.raises(tc.OutOfMemory, match="1 KiB more"), gpu(0).allocating(1024):
        raise RuntimeError(words)


def test_out_of_memory_on_the_host():
    with pytest.raises(tc.OutOfMemory, match=r"on the host: 4096 TiB more was needed"):
        tc.define(OUTER)(np.broadcast_to(np.float32(1), 2**25))


@pytest.mark.parametrize(
    ("driver_version", "capability", "words"),
    [
        ((12, 4), (8, 0), r"tool chain is CUDA 13.0, but the driver supports CUDA 12.4.*\[cu12\]"),
        ((13, 0), (7, 0), r"tool chain is CUDA 13.0, but .* compute capability 7.0.*\[cu12\]"),
        ((11, 8), (8, 0), "CUDA 11.8.*needs CUDA 12"),
    ],
)
def test_a_gpu_or_driver_too_old_gets_one_line(driver_version, capability, words, fake_cuda):
    driver.driver().version = driver_version
    fake_cuda.attributes |= {Attribute.COMPUTE_MAJOR: capability[0], Attribute.COMPUTE_MINOR: capability[1]}
    with pytest.raises(tc.DeviceError, match=words) as caught:
        lookup()(TABLE, GOOD, device="cuda")
    assert "\n" not in str(caught.value)


def test_a_missing_cuda_extra_gets_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    with pytest.raises(tc.DeviceError, match=r"^the CUDA tool chain is not installed: .*\[cu12\]'$"):
        toolchain.cuda_version.__wrapped__(12)


def test_numba_cuda_that_is_only_on_the_path_gets_one_line(monkeypatch):
    pytest.importorskip("numba_cuda")
    monkeypatch.setattr(toolchain._numba_cuda(), "implementation", "Built-in")
    with pytest.raises(tc.DeviceError, match=r"^numba-cuda is on the path but not active"):
        toolchain.cuda_version.__wrapped__(13)


def test_every_launch_is_checked(fake_cuda):
    fake_cuda._LaunchKernelEx = lambda *_: 701
    with pytest.raises(tc.DeviceError, match=r"a launch on GPU 0 .* failed with FAKE_ERROR_701"):
        lookup()(TABLE, GOOD, device="cuda")
