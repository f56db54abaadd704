"""Any view gives what a contiguous copy gives, on the CPU, on a fake GPU and on a real one."""

import numpy as np
import pytest

import tcjit as tc
from tests.harness.cases import on_gpu

rng = np.random.default_rng(0)


@pytest.fixture(params=["cpu", "fake", pytest.param("real", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "fake":
        request.getfixturevalue("fake_cuda")
    return (lambda array: array) if request.param == "cpu" else on_gpu


def permutation(order):
    indices = [f"i{dim}" for dim in range(len(order))]
    header = f"def f(double({', '.join(index.upper() for index in indices)}) x) -> y"
    return tc.define(f"{header} {{ y({', '.join(indices[dim] for dim in order)}) = x({', '.join(indices)}) }}")


def misaligned(values):
    view = np.ndarray(values.shape, values.dtype, np.zeros(values.nbytes + 1, np.uint8), 1)
    view[...] = values
    return view


def read_only(values):
    values.flags.writeable = False
    return values


VIEWS = {
    "transposed": lambda x: x[:12, :8].copy().T,
    "sliced": lambda x: x[1:17:2, 3:15],
    "reversed": lambda x: x[7::-1, 11::-1],
    "broadcast": lambda x: np.broadcast_to(x[0, :12], (8, 12)),
    "read_only": lambda x: read_only(x[:8, :12].copy()),
    "shifted": lambda x: x.reshape(-1)[1:97].reshape(8, 12),
    "misaligned": lambda x: misaligned(x[:8, :12]),
    "field": lambda x: np.rec.fromarrays([x[:8, :12].astype(np.int8), x[:8, :12]])["f1"],
}


def scaled_rows():
    return tc.define("def f(float(N, D) x) -> y { s(n) +=! x(n, d)  y(n, d) = x(n, d) * s(n) }")


@pytest.mark.parametrize("name", VIEWS)
def test_input_views(name, place):
    view = VIEWS[name](rng.random((20, 20), np.float32))
    np.testing.assert_allclose(tc.to_numpy(scaled_rows()(place(view))), view * view.sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("name", sorted(VIEWS.keys() - {"broadcast", "read_only"}))
def test_output_views(name, place):
    x, out = rng.random((8, 12), np.float32), place(VIEWS[name](np.zeros((20, 20), np.float32)))
    assert scaled_rows()(place(x), out=out) is out
    np.testing.assert_allclose(tc.to_numpy(out), x * x.sum(1, keepdims=True), rtol=1e-5)


def test_a_strided_out_leaves_its_neighbours_alone(place):
    whole = place(np.zeros((6, 9), np.float32))
    scaled_rows()(np.ones((3, 4), np.float32), out=whole[::2, 7::-2])
    expected = np.zeros((6, 9))
    expected[::2, 7::-2] = 4
    np.testing.assert_array_equal(tc.to_numpy(whole), expected)


def test_an_out_that_overlaps_an_input(place):
    values = rng.random((40, 40))
    x = place(values.copy())
    transpose = permutation((1, 0))
    transpose(x, out=place(values.copy()))  # the next call is warm, and must still notice
    transpose(x, out=x)
    np.testing.assert_array_equal(tc.to_numpy(x), values.T)
    line = place(np.arange(5000.0))
    permutation((0,))(line[:-1], out=line[1:])
    np.testing.assert_array_equal(tc.to_numpy(line)[1:], np.arange(4999))


def test_a_warm_call_still_refuses_a_read_only_out():
    kernel, x = scaled_rows(), np.ones((2, 2), np.float32)
    assert kernel(x, out=x.copy()).tolist() == kernel(x, out=x.copy()).tolist() == [[2, 2], [2, 2]]
    with pytest.raises(tc.ArgumentError, match="cannot be written"):
        kernel(x, out=read_only(x.copy()))


def test_big_endian_inputs():
    x = rng.random((3, 4))
    for _ in range(2):
        np.testing.assert_array_equal(permutation((1, 0))(x.astype(">f8")), x.T)


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((31, 549, 2, 3), (3, 0, 2, 1)),
        ((5, 1, 7), (2, 1, 0)),
        ((1, 1), (1, 0)),
        ((4, 0, 3), (2, 0, 1)),
        ((), ()),
        ((2, 3, 1, 2, 2, 3, 2, 1, 2, 3, 2, 2), (11, 3, 7, 0, 9, 1, 5, 10, 2, 8, 4, 6)),
    ],
)
def test_transposes_with_lengths_of_one_and_awkward_shapes(shape, order, place):
    x = np.asarray(rng.random(shape))
    np.testing.assert_array_equal(tc.to_numpy(permutation(order)(place(x))), x.transpose(order), strict=True)


def test_python_scalars_are_data_and_compile_nothing_new(place):
    kernel = tc.define("def f(float a, half h, int8 n, bool on, float(N) x) -> y { y(i) = on ? a * x(i) + h + n : 0 }")
    x = place(np.float32([1, 2]))
    assert tc.to_numpy(kernel(2, 0.5, -3, True, x)).tolist() == [-0.5, 1.5]
    assert tc.to_numpy(kernel(np.float32(1e3), 0.25, 1, True, x)).tolist() == [1001.25, 2001.25]
    assert tc.to_numpy(kernel(1e99, 0.5, 1, False, x)).tolist() == [0, 0]
    assert len(kernel.__tcjit__.compiler.executables) == 1
    assert tc.to_numpy(kernel(place(np.array(3, np.float32)), 0, 0, True, x)).tolist() == [3, 6]
    for bad in (128, 1.5):
        with pytest.raises(tc.ArgumentError, match="expected type int8"):
            kernel(2, 0.5, bad, True, x)


def test_offsets_past_2_to_the_31_on_the_cpu():
    memory = np.zeros(2**31 + 2**20, np.uint8)  # untouched pages cost nothing
    memory[:: 2**28] = np.arange(9)
    assert tc.define("def f(uint8(N) x) -> y { y +=! int32(x(i)) }")(memory[:: 2**28]) == 36


def test_a_length_past_2_to_the_31_is_refused():
    with pytest.raises(tc.ShapeError, match="the limit is 2147483647"):
        permutation((0,))(np.broadcast_to(0.0, 2**31))


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    fill = tc.define("def f(int32(N) a, int32(M) b) -> y { y(i, j) = uint8(a(i) + b(j)) }")
    a, b = np.arange(70_001, dtype=np.int32), np.arange(65_537, dtype=np.int32) * 3
    table = fill(tc.to_device(a), b)
    turned = tc.define("def f(uint8(N, M) x) -> (y, s) { y(j, i) = x(i, j)  s +=! int64(x(i, j)) }")
    transposed, total = turned(table)
    np.testing.assert_array_equal(tc.to_numpy(transposed[-1]), (a + b[-1]).astype(np.uint8))
    counts = np.outer(np.bincount(a % 256), np.bincount(b % 256))
    assert int(total) == (counts * (np.add.outer(np.arange(256), np.arange(256)) % 256)).sum()
