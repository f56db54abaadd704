"""Updates in place, as PyTorch sees them."""

import pytest

import tcjit as tc

torch = pytest.importorskip("torch")

SCALE = tc.define("def scale(float(N) x, float(N) w) -> (total, x) { x(i) = x(i) * w(i)  total +=! x(i) }")
APPEND = tc.define(
    "def append(float(S, D) c, int64(B) at, float(B, D) new, float by) -> c { c(at(b), d) = new(b, d) * by }"
)


def in_pytorch(x, w):
    return x.mul_(w).sum(), x


def loss(scale, base, w):
    whole = base * 2
    total, _ = scale(whole[1:], w)
    return total + (whole * whole).sum()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_through_a_view(backend, device):
    base, w = (torch.rand(length, device=device, requires_grad=True) for length in (6, 5))
    ours = torch.compile(loss, backend=backend, fullgraph=True) if backend else loss
    got, want = (torch.autograd.grad(each, (base, w)) for each in (ours(SCALE, base, w), loss(in_pytorch, base, w)))
    torch.testing.assert_close(got, want)


def test_a_leaf_is_refused_unless_gradients_are_off(device):
    x, w = torch.ones(4, device=device, requires_grad=True), torch.full((4,), 3.0, device=device)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        SCALE(x, w)
    with torch.no_grad():
        assert SCALE(x, w)[1] is x
    assert x.tolist() == [3] * 4


def test_autograd_notices_that_a_saved_tensor_has_changed(device):
    for _ in range(2):
        x, w = torch.ones(4, device=device), torch.ones(4, device=device, requires_grad=True)
        product = (x * w).sum()
        SCALE(x, w.detach())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


def test_compiled_code_updates_its_argument_with_no_copy(device):
    from torch._inductor.utils import run_and_get_code

    def step(cache, at, new, by):
        return APPEND(cache, at, new, by).sum(), SCALE(cache[0], new[0])[0]

    compiled, cache = torch.compile(step, fullgraph=True), torch.ones(5, 2, device=device)
    at, new = torch.tensor([3], device=device), torch.full((1, 2), 4.0, device=device)
    results, [code] = run_and_get_code(compiled, cache, at, new, 1.0)
    assert [each.item() for each in results] == [16, 8]
    assert "clone" not in code and "copy_" not in code
    for by in (2.0, 3.0):
        compiled(cache, at, new, by)
    assert cache[:, 0].tolist() == [64, 1, 1, 12, 1]


def test_one_array_cannot_take_two_updates():
    two = tc.define("def two(float(N) a, float(N) b) -> (a, b) { a(i) = a(i) + 1  b(i) = b(i) * 2 }")
    x = torch.ones(3, requires_grad=True) * 1
    for call in (lambda: two(x, x[:]), lambda: torch.vmap(lambda row: two(row, row))(torch.ones(2, 3))):
        with pytest.raises(tc.ArgumentError, match="same memory"):
            call()
    with pytest.raises(Exception, match="same memory"):
        torch.compile(lambda x: two(x, x), backend="aot_eager", fullgraph=True)(x)


def test_a_conjugate_view_is_refused():
    negate = tc.define("def negate(complex64(N) x) -> (x) { x(i) = -x(i) }")
    with pytest.raises(tc.ArgumentError, match="resolve_conj"):
        negate(torch.ones(2, dtype=torch.complex64).conj())


def test_vmap():
    x, w = torch.ones(3, 4), torch.arange(4.0)
    assert torch.vmap(lambda row: SCALE(row, w)[0])(x).tolist() == [6] * 3
    assert x.tolist() == [[0, 1, 2, 3]] * 3


class _Step(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, base, w):
        return loss(self.scale, base, w)


TRACERS = {
    "export": lambda step, inputs: torch.export.export(step, inputs).module(),
    "decomposed": lambda step, inputs: torch.export.export(step, inputs).run_decompositions().module(),
    "make_fx": lambda step, inputs: torch.fx.experimental.proxy_tensor.make_fx(step)(*inputs),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("wrt", [(0,), (1,), (0, 1)])
def test_a_graph_that_was_traced_without_gradients_gives_them(tracer, wrt, device):
    inputs = torch.rand(6, device=device), torch.rand(5, device=device)
    graph = TRACERS[tracer](_Step(SCALE), inputs)
    torch.testing.assert_close(graph(*inputs), loss(in_pytorch, *inputs))
    leaves = [inputs[at].requires_grad_() for at in wrt]
    torch.testing.assert_close(*(torch.autograd.grad(f(*inputs), leaves) for f in (graph, _Step(in_pytorch))))


def test_a_decomposed_graph_compiles_only_without_gradients():
    inputs = torch.rand(6), torch.rand(5, requires_grad=True)
    graph = TRACERS["decomposed"](_Step(SCALE), tuple(each.detach() for each in inputs))
    compiled = torch.compile(graph, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*inputs), loss(in_pytorch, *inputs))
    with pytest.raises(Exception, match="would lose its gradient"):
        compiled(*inputs)


@pytest.mark.parametrize("tracer", ["export", "make_fx", "compile"])
@pytest.mark.parametrize("updates", [False, True])
def test_no_graph_drops_a_tangent(tracer, updates):
    kernel = SCALE if updates else tc.define("def f(float(N) x, float(N) w) -> (t, y) { t +=! x(i)  y(i) = w(i) }")
    step, inputs = _Step(kernel), (torch.rand(6), torch.rand(5))
    with pytest.raises(Exception, match="forward mode"):
        if tracer == "compile":
            torch.compile(lambda: torch.func.jvp(step, inputs, inputs), backend="aot_eager")()
        else:
            torch.func.jvp(TRACERS[tracer](step, inputs), inputs, inputs)
