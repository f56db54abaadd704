"""Every operator of the library, against PyTorch."""

import pickle
import warnings

import numpy as np
import pytest

import tcjit as tc
from tcjit import library
from tests.harness.cases import bind

torch = pytest.importorskip("torch")
F = torch.nn.functional


def rotary(x, cosine, sine):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cosine - second * sine, second * cosine + first * sine], -1)


def linear_recurrence(a, x):
    states = [torch.zeros_like(x[..., 0])]
    for t in range(x.shape[-1]):
        states.append(a[..., t] * states[-1] + x[..., t])
    return torch.stack(states[1:], -1)


def group_norm(x, weight, bias, eps):
    return F.group_norm(x.flatten(1, 2), x.shape[1], weight.flatten(), bias.flatten(), eps).reshape(x.shape)


def depthwise(x, weight, bias, stride, padding):
    return F.conv2d(x, weight[:, None], bias, stride, padding, groups=len(weight))


ROWS, IMAGES, HEADS = (2, 3, 7), (2, 3, 7, 6), (2, 3, 5, 4)
# A tuple is the shape of a float argument.
TWINS = {
    "relu": (F.relu, ROWS),
    "sigmoid": (torch.sigmoid, ROWS),
    "silu": (F.silu, ROWS),
    "gelu": (F.gelu, ROWS),
    "softplus": (F.softplus, ROWS),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), ROWS),
    "mish": (F.mish, ROWS),
    "leaky_relu": (F.leaky_relu, ROWS, 0.1),
    "elu": (F.elu, ROWS, 0.7),
    "swiglu": (lambda gate, up: F.silu(gate) * up, ROWS, ROWS),
    "softmax": (lambda x: x.softmax(-1), ROWS),
    "log_softmax": (lambda x: x.log_softmax(-1), ROWS),
    "logsumexp": (lambda x: x.logsumexp(-1), ROWS),
    "layer_norm": (lambda x, *rest: F.layer_norm(x, (7,), *rest), ROWS, (7,), (7,), 1e-3),
    "rms_norm": (lambda x, *rest: F.rms_norm(x, (7,), *rest), ROWS, (7,), 1e-3),
    "normalize": (lambda x, eps: F.normalize(x, dim=-1, eps=eps), ROWS, 1e-3),
    "batch_norm": (lambda x, w, b, eps: F.batch_norm(x, None, None, w, b, True, eps=eps), IMAGES, (3,), (3,), 1e-3),
    "group_norm": (group_norm, (2, 3, 2, 4, 5), (3, 2), (3, 2), 1e-3),
    "linear": (F.linear, ROWS, (5, 7), (5,)),
    "rotary": (rotary, HEADS, (5, 2), (5, 2)),
    "attention": (F.scaled_dot_product_attention, (2, 3, 7, 4), HEADS, (2, 3, 5, 6)),
    "causal_attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), HEADS, HEADS, HEADS),
    "cross_entropy": (lambda x, y: F.cross_entropy(x, y, reduction="none"), (3, 7), torch.tensor([6, 0, 2])),
    "binary_cross_entropy_with_logits": (
        lambda *xy: F.binary_cross_entropy_with_logits(*xy, reduction="none"),
        ROWS,
        ROWS,
    ),
    "huber_loss": (lambda x, y, delta: F.huber_loss(x, y, reduction="none", delta=delta), ROWS, ROWS, 0.5),
    "conv1d": (F.conv1d, ROWS, (4, 3, 3), (4,), 2, 1),
    "conv2d": (F.conv2d, IMAGES, (4, 3, 3, 2), (4,), 2, 1),
    "conv3d": (F.conv3d, (1, 2, 4, 5, 3), (3, 2, 2, 3, 2), (3,), 1, 1),
    "depthwise_conv2d": (depthwise, IMAGES, (3, 3, 2), (3,), 2, 1),
    "conv_transpose2d": (F.conv_transpose2d, IMAGES, (3, 4, 3, 2), (4,), 2, 1),
    "max_pool2d": (F.max_pool2d, IMAGES, 3, 2),
    "avg_pool2d": (F.avg_pool2d, IMAGES, 3, 2),
    "squared_distances": (lambda a, b: torch.cdist(a, b) ** 2, ROWS, (2, 4, 7)),
    "euclidean_distances": (torch.cdist, ROWS, (2, 4, 7)),
    "manhattan_distances": (lambda a, b: torch.cdist(a, b, p=1), ROWS, (2, 4, 7)),
    "cosine_similarity": (lambda a, b, eps: F.cosine_similarity(a, b, -1, eps), ROWS, ROWS, 1e-3),
    "cumsum": (lambda x: x.cumsum(-1), ROWS),
    "cumprod": (lambda x: x.cumprod(-1), ROWS),
    "cummax": (lambda x: x.cummax(-1).values, ROWS),
    "linear_recurrence": (linear_recurrence, ROWS, ROWS),
}


def arguments(name, dtype, device="cpu"):
    torch.manual_seed(0)
    values = [torch.randn(each).to(dtype) if isinstance(each, tuple) else each for each in TWINS[name][1:]]
    return [each.to(device) if torch.is_tensor(each) else each for each in values]


def floats(values):
    return [each for each in values if torch.is_tensor(each) and each.is_floating_point()]


def test_every_operator_has_a_twin():
    assert {*TWINS, "sgd_step", "adamw_step"} == set(library.__all__) == set(dir(tc.library))


@pytest.mark.parametrize("name", TWINS)
def test_values_and_gradients(name, device):
    given = arguments(name, torch.float64, device)
    wrt = [each.requires_grad_() for each in floats(given)]
    found, wanted = getattr(library, name)(*given), TWINS[name][0](*given)
    torch.testing.assert_close(found, wanted, rtol=1e-12, atol=1e-12)
    upstream = torch.randn_like(wanted)
    torch.testing.assert_close(torch.autograd.grad(found, wrt, upstream), torch.autograd.grad(wanted, wrt, upstream))


@pytest.mark.parametrize("name", TWINS)
def test_half_stays_half(name):
    given = [each.numpy() if torch.is_tensor(each) else each for each in arguments(name, torch.float16)]
    kernel = getattr(library, name)
    found = kernel.reference(*given)
    widened = [each.astype(float) if getattr(each, "dtype", None) == np.float16 else each for each in given]
    np.testing.assert_allclose(found, kernel.reference(*widened), rtol=4e-3, atol=4e-3)
    bound = bind(kernel, given)
    assert bound.dtype(bound.program.results[0]).numpy == np.float16


@pytest.mark.parametrize("name", ["sgd_step", "adamw_step"])
def test_optimizers(name, device):
    theirs = torch.randn(3, 5, device=device, requires_grad=True)
    ours, (first, second) = theirs.detach().clone(), (torch.zeros(3, 5, device=device) for _ in "mv")
    is_sgd = name == "sgd_step"
    optimizer = torch.optim.SGD([theirs], 0.1, 0.9) if is_sgd else torch.optim.AdamW([theirs], 0.1, (0.9, 0.999))
    for step in (1, 2, 3):
        theirs.grad = torch.randn_like(theirs)
        optimizer.step()
        rest = (0.1, 0.9) if is_sgd else (second, step, 0.1, 0.9, 0.999, 1e-8, 0.01)
        getattr(library, name)(ours, theirs.grad, first, *rest)
    torch.testing.assert_close(ours, theirs.detach())


def test_rows_of_infinities_and_equal_points():
    assert library.logsumexp(np.float32([[-np.inf, -np.inf], [np.inf, 0]])).tolist() == [-np.inf, np.inf]
    points = np.ones((2, 3))
    assert not np.any(library.euclidean_distances.grad()(points, points, np.ones((2, 2))))


def test_a_program_calls_the_library_with_no_import():
    kernel = tc.define("""def block(float(N, C, H, W) x, float(F, C, P, Q) w, float(F) b) -> (y) {
        sums = conv2d(x, w, b, 1, 1)
        positive = relu(sums)
        y = max_pool2d(positive, 2, 2)
    }""")
    given = arguments("conv2d", torch.float32)[:3]
    for each in (kernel, pickle.loads(pickle.dumps(kernel)), tc.define(str(kernel))):
        torch.testing.assert_close(each(*given), F.max_pool2d(F.conv2d(*given, 1, 1).relu(), 2))


def test_an_operator_prints_tunes_and_pickles():
    kernel, x = pickle.loads(pickle.dumps(library.softmax)), np.ones((4, 8), np.float32)
    assert str(kernel).startswith("def softmax(any(..., D) x)")
    kernel.autotune(x, generations=1, pop_size=2)
    assert kernel(x).tolist() == (x / 8).tolist()


def test_a_row_of_zeros_has_a_finite_gradient():
    zeros, row = np.zeros((1, 2)), np.array([[3.0, 4.0]])
    assert library.normalize.grad("x").reference(zeros, 0.5, row).tolist() == [[6, 8]]
    np.testing.assert_allclose(library.cosine_similarity.grad("a").reference(zeros, row, 0.5, np.ones(1)), [[1.2, 1.6]])


@pytest.mark.parametrize("step", [2, np.array(2, np.int32), np.array(2, np.float32)])
def test_adamw_takes_a_step_count_of_any_type(step):
    p, *_ = library.adamw_step.reference(*np.float32([[1], [1], [0], [0]]), step, 1.0, 0.9, 0.999, 0.0, 0.0)
    np.testing.assert_allclose(p, 1 - (0.1 / 0.19) / np.sqrt(0.001 / 0.001999), rtol=1e-4)


def test_a_recurrence_in_half_does_not_stall():
    ones = torch.ones(3000, dtype=torch.float16)
    assert tc.library.linear_recurrence(ones, ones)[-1] == 3000


@pytest.mark.parametrize("name", TWINS)
def test_integers_give_the_right_values_or_a_warning(name):
    twin, *specs = TWINS[name]
    torch.manual_seed(0)
    whole = [torch.randint(1, 3, each) if isinstance(each, tuple) else each for each in specs]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = tc.define(str(getattr(library, name)), name=name).reference(*whole)
    if not any("fraction" in str(each.message) or "rounds down" in str(each.message) for each in caught):
        want = twin(*(x.double() if isinstance(spec, tuple) else x for x, spec in zip(whole, specs, strict=True)))
        np.testing.assert_allclose(got, want, rtol=1e-5)
