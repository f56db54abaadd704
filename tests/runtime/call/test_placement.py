"""Every placement of data, indices and out=, on fake GPUs that fault on a foreign pointer, and on real ones."""

import ctypes
import itertools

import numpy as np
import pytest

import tcjit as tc
from tcjit.runtime.arrays.libraries import view_of
from tcjit.runtime.cuda.device import gpu, gpu_count
from tcjit.runtime.cuda.driver import EVERY_STREAM
from tests.harness.cases import assert_matches_reference
from tests.harness.examples import EXAMPLES, ROOT, small_example

STEMS = (
    "conv_relu embedding_bag embedding_grad histogram matmul nearest softmax spmm transpose".split()
)  # one new result
PLACED = [path for path in EXAMPLES if path.stem in STEMS]
GPU_OF = {"host": None, "pinned": None, "managed": 0, "this": 0, "other": 1, None: None}


class DriverMemory:
    """Pinned or managed memory from the real driver."""

    def __init__(self, values, place):
        device = gpu(0)
        with device.current():
            address = device.driver.handle(
                "cuMemHostAlloc" if place == "pinned" else "cuMemAllocManaged", values.nbytes, 1
            )
        ctypes.memmove(address, values.ctypes.data, values.nbytes)
        self.__cuda_array_interface__ = dict(
            shape=values.shape, typestr=values.dtype.str, data=(address, False), version=3
        )


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def machine(request):
    """A function that puts values in a place, the places that there are, and the fake driver if there is one."""
    cuda = request.getfixturevalue("fake_cuda") if request.param == "fake" else None

    def put(values, place):
        if place == "host":
            return values.copy()
        if cuda:
            return cuda.array(values, GPU_OF[place], is_managed=place == "managed")
        return DriverMemory(values, place) if place in ("pinned", "managed") else tc.to_device(values, GPU_OF[place])

    return put, ["host", "pinned", "managed", "this"] + ["other"] * (gpu_count() > 1), cuda


@pytest.mark.parametrize("path", PLACED, ids=lambda path: path.stem)
def test_every_placement(path, machine):
    put, places, cuda = machine
    kernel, inputs = small_example(path)
    program, expected = kernel.__tcjit__.parsed.declared, kernel.reference(*inputs)
    is_index = [name in {*program.index_tensors, *program.scalar_sizes} for name in program.inputs]
    table = itertools.product(places, places, [None, *places], [None, "cpu", gpu_count() - 1])
    for first, second, out_place, device in table if len(inputs) > 1 else (row for row in table if row[0] == row[1]):
        chosen = [first] + [second] * (len(inputs) - 1)
        arguments = list(map(put, inputs, chosen))
        out = put(np.full_like(expected, 99), out_place) if out_place else None
        on_gpus = [GPU_OF[place] for place in chosen if GPU_OF[place] is not None]
        data = [GPU_OF[p] for p, index in zip(chosen, is_index, strict=True) if GPU_OF[p] is not None and not index]
        if device is None and len(set(data)) > 1:
            with pytest.raises(
                tc.PlacementError, match=f"'{program.inputs[0]}' is on GPU . but '.*' is on GPU .*device="
            ):
                kernel(*arguments, out=out)
            continue
        if cuda:
            cuda.launches.clear()
        result = kernel(*arguments, out=out, device=device)
        np.testing.assert_allclose(tc.to_numpy(result), expected, rtol=1e-4, atol=1e-5)
        assert result is out if out_place else view_of(result).gpu == [*on_gpus, None][0]
        if cuda:
            runs_on = [*data, *on_gpus, GPU_OF[out_place]][0] if device is None else None if device == "cpu" else device
            assert {ordinal for ordinal, _ in cuda.launches} == {runs_on} - {None}


@pytest.fixture
def two_gpus(machine):
    if gpu_count() < 2:
        pytest.skip("needs two GPUs")
    return machine[0]


def test_a_gpu_tensor_indexed_from_the_host(machine):
    kernel, (table, ids) = small_example(ROOT / "examples/embedding_bag.tc")
    result = kernel(machine[0](table, "this"), ids)
    assert result.gpu == 0
    assert_matches_reference(kernel, [table, ids], result)


def test_a_gpu_tensor_indexed_from_another_gpu(two_gpus):
    kernel, (table, ids) = small_example(ROOT / "examples/embedding_bag.tc")
    result = kernel(two_gpus(table, "other"), two_gpus(ids, "this"))
    assert result.gpu == 1
    assert_matches_reference(kernel, [table, ids], result)


def test_host_inputs_with_a_gpu_out_can_be_printed(machine):
    kernel, inputs = small_example(ROOT / "examples/matmul.tc")
    out = tc.to_device(np.zeros_like(kernel.reference(*inputs)))
    kernel(*inputs, out=out)
    assert_matches_reference(kernel, inputs, out)
    assert str(out) == str(tc.to_numpy(out))


def test_a_slice_of_a_device_array_prints(machine):
    values = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    array = tc.to_device(values)
    for key in [1, (slice(None), 2), (..., slice(None, None, -2)), (0, 1, 2), (None, slice(1, 1))]:
        assert str(array[key]) == str(np.asarray(values[key]))
    assert repr(array.T[4, 3]) == "DeviceArray([19., 39., 59.], dtype=float32, gpu=0)"
    with pytest.raises(tc.ArgumentError, match="to_numpy"):
        array[[0, 1]]


def test_a_call_opens_no_other_gpu(fake_cuda):
    kernel, inputs = small_example(ROOT / "examples/matmul.tc")
    kernel(*inputs, device="cuda:1")
    assert fake_cuda.opened == {1}


def test_a_gpu_that_does_not_exist_is_refused(fake_cuda):
    kernel, inputs = small_example(ROOT / "examples/matmul.tc")
    with pytest.raises(tc.DeviceError, match="there is no GPU 2: 2 GPUs can be seen"):
        kernel(*inputs, device=2)


def test_a_gpu_call_never_falls_back_to_the_cpu():
    if gpu_count():
        pytest.skip("needs a machine with no GPU")
    kernel, inputs = small_example(ROOT / "examples/matmul.tc")
    with pytest.raises(tc.DeviceError, match="no NVIDIA GPU"):
        kernel(*inputs, device="cuda")


def test_work_is_ordered_between_the_streams_of_its_arrays(fake_cuda):
    kernel, (a, b) = small_example(ROOT / "examples/matmul.tc")
    kernel(fake_cuda.array(a, 0, stream=70), fake_cuda.array(b, 0, stream=80))
    assert fake_cuda.launches == [(0, 0)]
    assert [set(fake_cuda.waits[:2]), set(fake_cuda.waits[2:])] == [{(0, 70), (0, 80)}, {(EVERY_STREAM, 0)}]


def test_a_result_outlives_the_stream_of_its_input(fake_cuda):
    kernel, (a, b) = small_example(ROOT / "examples/matmul.tc")
    result = kernel(fake_cuda.array(a, 0, stream=70), b)
    assert view_of(result).stream == 0
