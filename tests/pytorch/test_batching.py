"""vmap as one call."""

import pytest

import tcjit as tc
from tcjit.jit.function import JitFunction

torch = pytest.importorskip("torch")

LAYER = "def layer(float(K) x, float(N, K) w) -> (y, norm) { y(n) +=! sin(x(k)) * w(n, k)  norm +=! w(n, k) * w(n, k) }"
SCALE = """def scale(float(N) x, float(N) w) -> (y) { y(i) = x(i) * w(i) }
def wrong(float(N) x, float(N) w, float(N) g) -> (dx, dw) { dx(i) = 7 * g(i)  dw(i) = x(i) * g(i) }"""


def plain_layer(x, w):
    return (x.sin() * w).sum(1), (w * w).sum()


@pytest.fixture
def calls(monkeypatch):
    """The names of the functions that have run."""
    names, real = [], JitFunction.execute
    monkeypatch.setattr(JitFunction, "_repeat", lambda *_: None)
    monkeypatch.setattr(JitFunction, "execute", lambda self, *given: (names.append(self.name), real(self, *given))[1])
    return names


def loss(f):
    return lambda x, w: sum(each.cos().sum() for each in f(x, w))


NESTINGS = {
    "vmap of grad": lambda f: torch.vmap(torch.func.grad(loss(f), (0, 1)), (1, None)),
    "grad of vmap": lambda f: torch.func.grad(loss(torch.vmap(f, (1, None))), (0, 1)),
}


@pytest.mark.parametrize("name", NESTINGS)
def test_each_pass_is_one_call(name, calls, device):
    x, w = torch.rand(4, 5, device=device), torch.rand(3, 4, device=device)
    torch.testing.assert_close(*(NESTINGS[name](f)(x, w) for f in (tc.define(LAYER), plain_layer)))
    assert calls == ["layer", "layer_grad"]


def test_a_compiled_graph_has_one_call(calls):
    torch._dynamo.reset()
    kernel, inputs = tc.define(LAYER), [torch.rand(shape, requires_grad=True) for shape in ((4, 5), (3, 4))]
    compiled = torch.compile(loss(torch.vmap(kernel, (1, None))), fullgraph=True, backend="aot_eager")
    functions = compiled, loss(torch.vmap(plain_layer, (1, None)))
    torch.testing.assert_close(*(torch.autograd.grad(f(*inputs), inputs) for f in functions))
    assert calls == ["layer", "layer_grad"]


def test_batches_of_one_bucket_share_their_kernels():
    kernel, w = tc.define(LAYER), torch.rand(3, 4)
    for x in (torch.rand(size, 4) for size in (5, 8, 6)):
        torch.testing.assert_close(*(torch.vmap(f, (0, None))(x, w) for f in (kernel, plain_layer)))
    [whole] = kernel.__tcjit__.gradients.values()
    assert len(whole.compiler.executables) == 1


@pytest.mark.parametrize("backward", ["wrong", lambda x, w, g: (7 * g, torch.from_numpy(x.numpy(force=True)) * g)])
def test_a_handwritten_backward_is_for_one_item(backward):
    kernel = tc.define(SCALE, name="scale", backward=backward)
    x, w = torch.ones(2, 3, requires_grad=True), torch.ones(3, requires_grad=True)
    torch.vmap(kernel, (0, None))(x, w).sum().backward()
    assert (x.grad.tolist(), w.grad.tolist()) == ([[7] * 3] * 2, [2] * 3)


def test_a_size_that_differs_takes_a_call_for_each_item():
    head = tc.define("def head(float(N) x, int64 n) -> (y) { y +=! x(k) where k in 0:n }")
    assert torch.vmap(head, (None, 0))(torch.ones(4), torch.tensor([1, 2])).tolist() == [1, 2]
