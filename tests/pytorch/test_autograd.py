import pickle
import runpy

import numpy as np
import pytest

import tcjit as tc
from tests.harness.examples import ROOT

torch = pytest.importorskip("torch")

LAYER = """
def layer(double(N, K) X, double(K) W, double a) -> (Y, Sum, At) {
    Y(n, k) = tanh(a * X(n, k) * W(k))
    Sum(n) +=! Y(n, k)
    At(n) argmax=! X(n, k)
}"""
SQUARE = """
def square(float(N) X) -> (Y) { Y(i) = X(i) * X(i) }
def wrong(float(N) X, float(N) G) -> (D) { D(i) = 7 * G(i) }
"""


def plain_layer(x, w, a):
    y = (a * x * w).tanh()
    return y, y.sum(1), x.argmax(1)


@tc.define
def windows(X, W, stride, scale=0.5):
    """Y(i) +=! scale * X(stride * i + k) * W(k)"""


def leaves(*shapes, device="cpu", dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def assert_same_gradients(found, expected, inputs, **tolerances):
    torch.testing.assert_close(found, expected, **tolerances)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (found, expected)), **tolerances)


@pytest.fixture
def compiler():
    torch._dynamo.reset()
    return lambda function, **keywords: torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **keywords})


def test_gradcheck_and_gradgradcheck(device):
    kernel, inputs = tc.define("def f(double(N) X, double(K) W) -> Y { Y(i) +=! sin(X(2 * i + k)) * W(k) }"), (7, 3)
    assert torch.autograd.gradcheck(kernel, leaves(*inputs, device=device))
    assert torch.autograd.gradgradcheck(kernel, leaves(*inputs, device=device))


@pytest.mark.gpu
def test_gradcheck_of_a_gather():
    kernel = tc.define("def f(double(V, D) E, int64(N) T) -> Y { Y(n, d) = sin(E(T(n), d)) }")
    inputs = *leaves((4, 3), device="cuda"), torch.tensor([0, 3, 3, 1, 0])
    assert torch.autograd.gradcheck(kernel, inputs, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(kernel, inputs, nondet_tol=1e-12)


def test_only_what_is_needed_is_computed(device):
    kernel, (x, w) = tc.define(LAYER), leaves((3, 4), 4, device=device)
    _, total, at = kernel(x.detach(), W=w, a=0.5)
    assert not at.requires_grad
    assert_same_gradients(total, plain_layer(x, w, 0.5)[1], [w])
    [backward] = kernel.__tcjit__.gradients.values()
    assert backward.parsed.inputs[3:] == ("dSum",) and backward.parsed.declared.results == ("dW",)


def test_host_arrays_beside_a_tensor_that_requires_gradients(device):
    [w], [scale], x = leaves(3, device=device), leaves(()), np.arange(9.0)[::-1]
    expected = scale * torch.tensor(x.copy(), device=device).view(3, 3) @ w
    assert_same_gradients(windows(x, w, 3, scale), expected, [w, scale])


@pytest.mark.gpu
def test_device_applies_to_the_backward_pass():
    x, w = leaves(9, 3)
    assert_same_gradients(windows(x, w, 3, device="cuda"), x.view(3, 3) @ w / 2, [x, w])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_products(dtype):
    x, w = leaves((256, 128), (192, 128), device="cuda", dtype=dtype)
    found, seed = tc.einsum("mk,nk->mn", x, w), torch.randn(256, 192, device="cuda", dtype=dtype)
    for got, want in zip(torch.autograd.grad(found, [x, w], seed), (seed @ w, seed.T @ x), strict=True):
        torch.testing.assert_close(got, want, rtol=2e-2, atol=0.1)


def test_out_cannot_pass_gradients_back():
    kernel, [x] = tc.define(SQUARE, name="square"), leaves(3, dtype=torch.float32)
    with pytest.raises(tc.ArgumentError, match="no_grad"):
        kernel(x, out=torch.empty(3))
    with torch.no_grad():
        assert not kernel(x, out=torch.empty(3)).requires_grad
    assert kernel(x).requires_grad


@pytest.mark.parametrize("backward", ["wrong", tc.define(SQUARE, name="wrong"), lambda x, g: 7 * g])
def test_a_handwritten_backward_wins(backward, compiler):
    kernel, [x] = tc.define(SQUARE, name="square", backward=backward), leaves(3, dtype=torch.float32)
    for call in (kernel, compiler(lambda x: kernel(x))):
        assert torch.autograd.grad(call(x), x, torch.ones(3))[0].tolist() == [7] * 3


def test_mistakes_in_a_handwritten_backward():
    [x] = leaves(3, dtype=torch.float32)
    with pytest.raises(tc.ArgumentError, match="1 gradient, one for each input, but gave 2"):
        tc.define(SQUARE, name="square", backward=lambda x, g: (g, g))(x).sum().backward()
    with pytest.raises(tc.ProgramError, match="did you mean 'wrong'"):
        tc.define(SQUARE, name="square", backward="wrung")
    with pytest.raises(tc.ArgumentError, match="backward= takes"):
        tc.define(SQUARE, name="square", backward=True)
    assert (
        pickle.loads(pickle.dumps(tc.define(SQUARE, name="square", backward="wrong"))).__tcjit__.backward.name
        == "wrong"
    )


def test_torch_func():
    x, w = (each.detach() for each in leaves((4, 9), 3))
    per_sample = torch.vmap(torch.func.grad(lambda w, x: windows(x, w, 3).sum()), (None, 0))(w, x)
    torch.testing.assert_close(per_sample, x.view(4, 3, 3).sum(1) / 2)
    torch.testing.assert_close(torch.vmap(lambda x: windows(x, w, 3))(x), x.view(4, 3, 3) @ w / 2)
    torch.testing.assert_close(torch.func.jacrev(lambda w: windows(x[0], w, 3))(w), x[0].view(3, 3) / 2)


def test_opcheck(device):
    from tcjit.pytorch.operator import arguments, run

    x, w, row = leaves((3, 4), 4, 9, device=device)
    layer = tc.define(LAYER)
    for call in (arguments(layer, x, w, 0.5), arguments(windows, row, w, 2, 0.5)):
        assert set(torch.library.opcheck(run, call).values()) == {"SUCCESS"}


def test_compile_with_other_kernels_shapes_and_numbers(compiler):
    compiled = compiler(lambda kernel, x, w, stride: kernel(x * 2, W=w, stride=stride) + 1)
    for length, stride in [(9, 3), (12, 3), (12, 2)]:
        x, w = leaves(length, 3)
        assert_same_gradients(compiled(windows, x, w, stride), x.unfold(0, 3, stride) @ w + 1, [x, w])

    @tc.define
    def other(X, W, stride):
        """Y(i) +=! X(stride * i + k) + 0 * W(k)"""

    torch.testing.assert_close(compiled(other, x, w, 2), 2 * x.unfold(0, 3, 2).sum(1) + 1)


def test_compile_with_keywords_and_gradient_kernels(compiler):
    kernel, options, gradient = tc.define(SQUARE, name="square"), tc.Options("default"), windows.grad("W")

    def function(x, out):
        kernel(x, out=out, options=options, device="cpu")
        return kernel(x, options={"precision": {"tf32": False}}), gradient(x, x, 1, 2.0, x[:1])

    x, out = torch.tensor([1.0, 2, 3]), torch.zeros(3)
    assert [each.tolist() for each in (*compiler(function)(x, out), out)] == [[1, 4, 9], [2, 4, 6], [1, 4, 9]]
    assert compiler(kernel)(x).tolist() == [1, 4, 9]


@pytest.mark.gpu
def test_compile_with_inductor(compiler):
    kernel, inputs = tc.define(LAYER), leaves((3, 4), 4, device="cuda")
    compiled = compiler(lambda x, w: kernel(x.cos(), w, 0.5)[1] * 2, backend="inductor")
    assert_same_gradients(compiled(*inputs), plain_layer(inputs[0].cos(), inputs[1], 0.5)[1] * 2, inputs)


@pytest.mark.graph
def test_autotune_tunes_the_backward_kernel_that_training_calls(device, own_cache, tmp_path):
    x, w = leaves((8, 16), 16, device=device)
    text, settings = (
        "def f(double(N, K) X, double(K) W) -> Y { Y(n) +=! X(n, k) * W(k) }",
        dict(generations=1, pop_size=2),
    )
    best = tc.define(text).autotune(x.detach(), w, cache=tmp_path / "f", **settings)
    assert [winner.name for winner in tc.Options.load(tmp_path / "f.yaml").tuned] == ["f", "f_grad"]
    kernel = tc.define(text, options=best)
    assert_same_gradients(kernel(x.detach(), w), x @ w, [w])
    [backward] = kernel.__tcjit__.gradients.values()
    assert backward.parsed.function.identity[0] == backward.compiler.options.tuned[1].problem.program


def test_training_tunes_a_handwritten_backward_from_shapes(own_cache):
    best = tc.define(SQUARE, name="square", training=True, backward="wrong").autotune((64,), budget=1)
    assert [winner.name for winner in best.tuned] == ["square", "wrong"]


def test_the_example_learns_as_plain_pytorch_does(device):
    ours, theirs = runpy.run_path(str(ROOT / "examples" / "train_rbf.py"))["loss_curves"](device, steps=40)
    assert ours[-1] < ours[0] / 2
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_is_refused_even_on_a_warm_call():
    kernel, x = tc.define(SQUARE, name="square"), torch.ones(3)
    kernel(x)
    with torch.autograd.forward_ad.dual_level():
        assert kernel(x).tolist() == [1, 1, 1]
        with pytest.raises(tc.ArgumentError, match="forward mode"):
            kernel(torch.autograd.forward_ad.make_dual(x, x))


def test_a_llama_learns_as_plain_pytorch_does(device):
    example = runpy.run_path(str(ROOT / "examples" / "train_llama.py"))
    config = example["Config"](16, 16, 1, 1, 2, 16, torch.float32)
    ours, theirs = (list(example["train"](side, config, device, steps=20)) for side in ("tcjit", "eager"))
    assert ours[-1] < ours[0]
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
