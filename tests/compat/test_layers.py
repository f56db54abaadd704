import numpy as np
import pytest

import tcjit
from tcjit.compat import database

torch = pytest.importorskip("torch")
F = torch.nn.functional

IMAGE, MATRIX = (2, 3, 7, 6), (3, 4)
WINDOW, STRIDES = dict(kH=3, kW=2, sH=2, sW=1), dict(sh=2, sw=3)
CONVOLUTION, GROUPS = [IMAGE, (4, 3, 2, 3), (4,)], [(2, 2, 3, 7, 6), (2, 4, 3, 2, 3), (2, 4)]
ROWS = torch.tensor([[2, 0], [1, 1], [0, 2]], dtype=torch.int32)


def grouped(x, w, b, stride=1):
    return F.conv2d(x.flatten(1, 2), w.flatten(0, 1), b.flatten(), stride, groups=2).unflatten(1, (2, 4))


def batchnorm(x, mean, var):
    mean, var, (own_var, own_mean) = mean.clone(), var.clone(), torch.var_mean(x, (0, 2, 3), correction=0)
    y, gap = F.batch_norm(x, mean, var, training=True, momentum=0.25, eps=0.1), x - own_mean[:, None, None]
    return y, mean, var, own_mean, gap, gap**2, own_var, y


def mobilenet(x, w1, b1, w2, b2):
    first = F.conv2d(x, w1[:, None], b1, groups=3).relu()
    return first, F.conv2d(first, w2[..., None, None], b2).relu()


LAYERS = {
    "abs": ([MATRIX], {}, torch.abs),
    "add": ([(5,)] * 2, {}, torch.add),
    "avgpool": ([IMAGE], WINDOW, lambda x: F.avg_pool2d(x, (3, 2), (2, 1))),
    "batch_matmul": ([(2, 3, 4), (2, 4, 5)], {}, torch.bmm),
    "batchnorm": ([IMAGE, (3,), (3,)], dict(momentum=0.25, eps=0.1), batchnorm),
    "cast": ([MATRIX], dict(constant=0.3), lambda x: (x + 0.3).int()),
    "concat": ([MATRIX] * 2, {}, lambda x, y: torch.stack([x.T, y.T], 1)),
    "convolution": (CONVOLUTION, {}, F.conv2d),
    "convolution_strided": (CONVOLUTION, STRIDES, lambda *inputs: F.conv2d(*inputs, (2, 3))),
    "copy": ([(2, 3, 4)], dict(dimParams="D0, D1, D2", dimIndices="i0, i1, i2"), torch.clone),
    "copy2D": ([MATRIX], {}, torch.clone),
    "cosine": ([(5,)], {}, torch.cos),
    "cosine_similarity": (
        [MATRIX] * 2,
        dict(eps=1e-5),
        lambda x, y: (F.cosine_similarity(x, y), (x * x).sum(1), (y * y).sum(1)),
    ),
    "fcrelu": ([MATRIX, (5, 4), (5,)], {}, lambda *inputs: F.linear(*inputs).relu()),
    "fully_connected": ([MATRIX, (5, 4), (5,)], {}, F.linear),
    "group_convolution": (GROUPS, {}, grouped),
    "group_convolution_strided": (GROUPS, STRIDES, lambda *inputs: grouped(*inputs, (2, 3))),
    "indexing": ([MATRIX, ROWS[:, 0]], dict(L=2), lambda x, rows: x[rows[:2]]),
    "layernorm": (
        [(2, 3, 4)],
        dict(eps=0.1),
        lambda x: (F.layer_norm(x, [4], eps=0.1), x.mean(2), x - x.mean(2, True), x.var(2, correction=0)),
    ),
    "lookup_table": ([MATRIX, ROWS], {}, lambda table, rows: table[rows].sum(2)),
    "matmul": ([MATRIX, (4, 5)], {}, torch.mm),
    "maxpool": ([IMAGE], WINDOW, lambda x: F.max_pool2d(x, (3, 2), (2, 1))),
    "relu": ([MATRIX], {}, torch.relu),
    "scale": ([MATRIX], dict(s=-10), lambda x: -10 * x),
    "sigmoid": ([IMAGE], {}, torch.sigmoid),
    "small_mobilenet": ([(3, 7, 6), (3, 2, 3), (3,), (4, 3), (4,)], {}, mobilenet),
    "softmax": ([MATRIX], {}, lambda x: (x.softmax(1), (x - x.amax(1, True)).exp().sum(1), x.amax(1))),
    "Tanh": ([(5,)], {}, torch.tanh),
    "tensordot": ([(2, 3, 4, 2, 2), (2, 4, 5, 2, 2)], {}, lambda x, y: torch.einsum("nrkhw,nkchw->nrchw", x, y)),
    "transpose": ([IMAGE], {}, lambda x: x.permute(1, 0, 3, 2)),
}


def assert_computes(text, name, constants, inputs, expected):
    found = tcjit.define(text, name=name, constants=constants).reference(*inputs)
    for got, want in zip(*(each if isinstance(each, tuple) else [each] for each in (found, expected)), strict=True):
        np.testing.assert_allclose(got, want.numpy(), rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", sorted(database.keys() | LAYERS.keys()))
def test_each_layer_computes_what_its_name_says(name):
    shapes, constants, plain = LAYERS[name]
    torch.manual_seed(0)
    inputs = [each if torch.is_tensor(each) else torch.randn(each) for each in shapes]
    assert_computes(database[name]["lang"], database[name]["name"], constants, inputs, plain(*inputs))


def test_the_gradient_of_the_strided_convolution():
    inputs = [torch.randn(shape, requires_grad=True) for shape in CONVOLUTION]
    seed = torch.randn_like(result := F.conv2d(*inputs, (2, 3)))
    expected, entry = torch.autograd.grad(result, inputs, seed), database["convolution_strided"]
    assert_computes(entry["lang"] + entry["grad"], "convolution_strided_grad", STRIDES, [*inputs, seed], expected)
