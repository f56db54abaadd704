"""Tensors that are not plain memory, and calls that PyTorch watches."""

import numpy as np
import pytest

import tcjit as tc

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*continues from:tcjit.ProgramWarning")

SQUARE = "def square(float(N) x) -> (y) { y(i) = x(i) * x(i) }"
SCALE = "def scale(float(N) x, float a) -> (y) { y(i) = a * x(i) }"
MIXED = "def mixed(float(N) x, float a, int32 n, bool flip) -> (y) { y(i) = (flip ? -a : a) * x(i) * x(i) + n }"
ACCUMULATE = "def accumulate(float(N) x) -> (y) { y(i) += x(i) }"


@tc.define
def short(x, a):
    """y(i) = a * x(i) * x(i)"""


@pytest.fixture
def x(device):
    return torch.arange(1.0, 5.0, device=device)


@pytest.fixture
def square(x):
    """Warm for the signature of `x`, with and without out=."""
    kernel = tc.define(SQUARE)
    kernel(x), kernel(x, out=torch.empty_like(x))
    return kernel


def test_gradient_penalty(square, x):
    [slope] = torch.autograd.grad(square(x.requires_grad_()).abs().sum(), x, create_graph=True)
    slope.square().sum().backward()
    assert x.grad.tolist() == [8, 16, 24, 32]


def test_zero_tensors(square, x):
    zeros = torch._efficientzerotensor(8, device=x.device)
    for view in (zeros[:4], zeros[4:], zeros[::2], zeros[::2]):
        assert square(view).tolist() == tc.to_numpy(view).tolist() == square.reference(view).tolist() == [0] * 4
    with pytest.raises(tc.ArgumentError, match="cannot be written"):
        square(x, out=zeros[:4])


@pytest.mark.parametrize(("start", "left"), [(0, 0), (0, 12), (4, 0), (4, 28)])
def test_a_storage_that_was_freed_or_shrunk(square, x, start, left):
    dynamic = tc.define(SQUARE, dynamic="N")
    dynamic(x[:3])
    whole = torch.ones(8, device=x.device)
    view, negated, half = whole[start:][:4], torch._neg_view(whole[start:][:4]), whole.half()[start:][:4]
    whole.untyped_storage().resize_(left), half.untyped_storage().resize_(left // 2)
    for use in (
        lambda: square(view),
        lambda: square(negated),
        lambda: square(x, out=view),
        lambda: dynamic(view),
        lambda: make_fx(lambda: square(x, out=view))(),
        lambda: torch.autocast(x.device.type)(square)(half),
        lambda: square.reference(view),
        lambda: square.autotune(view),
        lambda: tc.einsum("i->", view),
        lambda: tc.to_numpy(view),
        lambda: tc.to_device(view),
    ):
        with pytest.raises(tc.ArgumentError, match="freed or shrunk"):
            use()


def test_an_input_that_is_freed_before_the_backward_pass(square, x):
    loss = square(x.requires_grad_()).sum()
    x.untyped_storage().resize_(0)
    with pytest.raises(tc.ArgumentError, match="freed"):
        loss.backward()


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_cannot_work_are_refused(square, x):
    host = x.cpu()
    for tensor in (
        x.to_sparse(),
        x[None].to_sparse_csr(),
        torch.nested.nested_tensor([x, x[:2]]),
        torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged),
        torch.quantize_per_tensor(host, 1.0, 0, torch.qint8),
        torch.empty(len(x), dtype=torch.uint4, device=x.device),
    ):
        for use in (square, tc.to_numpy, lambda out: square(x, out=out), lambda x: tc.einsum("i->", x)):
            with pytest.raises(tc.Error):
                use(tensor)
    with pytest.raises(tc.ArgumentError, match="MaskedTensor"):
        square(torch.masked.masked_tensor(host, host > 1))


def test_values_cannot_be_taken_from_a_tensor_with_no_memory(square, x):
    for tensor in (x.to("meta"), TwoTensor(x, x), torch._to_functional_tensor(x), FakeTensorMode().from_tensor(x)):
        for use in (tc.to_numpy, tc.to_device, square.reference):
            with pytest.raises(tc.ArgumentError, match="no memory of its own"):
                use(tensor)
    with pytest.raises(tc.ArgumentError, match="no memory of its own"):
        torch.vmap(tc.to_numpy)(x)


def test_meta_tensors(square):
    x = torch.empty(4, device="meta", requires_grad=True)
    for y in (square(x), short(x, 2.0), tc.einsum("i,i->i", torch.ones(4), x), short.grad("x")(x, 2.0, x)):
        assert y.is_meta and y.shape == (4,) and torch.autograd.grad(y.sum(), x)[0].is_meta
    assert square.source(x) == square.source((4,))
    with pytest.raises(tc.ArgumentError, match="expected type"):
        square(x.double())
    with pytest.raises(tc.ShapeError):
        square.grad()(x, x[:3])


def test_fake_tensors(square, x):
    with FakeTensorMode() as mode:
        y = square(mode.from_tensor(x))
    assert (y.shape, y.device, y.fake_mode) == (x.shape, x.device, mode)


def test_functional_tensors(square, x):
    def function(y):
        y = y.clone()
        y[:2].add_(1)
        return square(y) + square(x) + square(y, out=torch.empty_like(y))

    assert torch.func.functionalize(function)(x).tolist() == [9, 22, 27, 48]
    assert torch.vmap(torch.func.functionalize(square))(x[None]).tolist() == [[1, 4, 9, 16]]
    assert torch._from_functional_tensor(square(torch._to_functional_tensor(x))).tolist() == [1, 4, 9, 16]
    with pytest.raises(tc.ArgumentError, match="functionalize"):
        torch.func.functionalize(torch.func.grad(lambda x: square(x).sum()))(x)


def test_subclasses_see_the_call(square, x):
    class Tagged(torch.Tensor):
        pass

    tagged, pair = square(x.as_subclass(Tagged)), square(TwoTensor(x, 2 * x))
    assert type(tagged) is Tagged and tagged.tolist() == pair.a.tolist() == (pair.b / 4).tolist() == [1, 4, 9, 16]


def test_distributed_tensors(tmp_path):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        square, mesh = tc.define(SQUARE), init_device_mesh("cpu", (1,))
        x = DTensor.from_local(torch.arange(1.0, 5.0), mesh, [Shard(0)]).requires_grad_()
        y = square(x)
        y.sum().backward()
        assert y.full_tensor().tolist() == [1, 4, 9, 16] and x.grad.full_tensor().tolist() == [2, 4, 6, 8]
        assert square(x.detach(), out=torch.empty_like(x)).full_tensor().tolist() == [1, 4, 9, 16]
        with pytest.raises(tc.ArgumentError, match="DTensor"):
            tc.to_numpy(x)
    finally:
        torch.distributed.destroy_process_group()


def test_modes_see_the_call(square, x):
    seen = []

    class Dispatches(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    class Functions(torch.overrides.TorchFunctionMode):
        __torch_function__ = Dispatches.__torch_dispatch__

    for mode, count in ((Dispatches(), 1), (Functions(), 1), (torch.device("meta"), 0)):
        seen.clear()
        with mode:
            y, host = square(x), square(np.ones(2, np.float32))
        assert y.tolist() == [1, 4, 9, 16] and host.tolist() == [1, 1]
        assert sum("tcjit" in str(each) for each in seen) == count


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


TRACERS = {
    "real": lambda f, x: make_fx(f)(x),
    "fake": lambda f, x: make_fx(f, tracing_mode="fake")(x),
    "symbolic": lambda f, x: make_fx(f, tracing_mode="symbolic")(x),
    "pre_dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "jit": lambda f, x: torch.jit.trace(f, x),
    "export": lambda f, x: torch.export.export(Module(f), (x,)).module(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_sees_the_call(tracer, square, x):
    mixed, accumulate = tc.define(MIXED), tc.define(ACCUMULATE)

    def function(x):
        total = accumulate(square(x), out=x + 1)
        return total + mixed(x, np.float64(0.5), 3, True) + tc.einsum("i,i->", x, x) + short.grad("x")(x, 2.0, x)

    function(x)
    assert TRACERS[tracer](function, x)(x + 1).tolist() == function(x + 1).tolist()


@pytest.mark.parametrize("tracer", ["real", "symbolic", "pre_dispatch"])
def test_a_tracer_sees_the_backward_pass(tracer, square, x):
    def slope(x):
        return torch.autograd.grad(square(x).sum(), x)[0]

    slope(x.requires_grad_())
    assert TRACERS[tracer](slope, x)(x + 1).tolist() == [4, 6, 8, 10]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_jit_trace_is_differentiable(x):
    traced = torch.jit.trace(lambda x: short(x, 0.5), x)
    assert torch.autograd.grad(traced(x.requires_grad_()).sum(), x)[0].tolist() == x.tolist()


def test_symbolic_trace_is_refused(square):
    with pytest.raises(tc.ArgumentError, match="make_fx"):
        torch.fx.symbolic_trace(lambda x: square(x))


def test_out_is_checked_under_a_tracer(square, x):
    for out in (x.double(), x.expand(2, 4).clone(), np.ones(4, np.float32), (x, x)):
        with pytest.raises(tc.Error, match="out"):
            make_fx(lambda x, out: square(x, out=out))(x, out)


def test_vectorized_jacobians(square, x):
    jacobian, hessian = torch.autograd.functional.jacobian, torch.autograd.functional.hessian
    torch.testing.assert_close(jacobian(square, x, vectorize=True), torch.diag(2 * x))
    torch.testing.assert_close(hessian(lambda x: (square(x) * x).sum(), x, vectorize=True), torch.diag(6 * x))
    twice = jacobian(lambda x: jacobian(square, x, vectorize=True, create_graph=True), x, vectorize=True)
    torch.testing.assert_close(twice, torch.diag_embed(2 * torch.eye(4, device=x.device)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_is_refused_however_it_is_asked_for(square, x):
    for derivative in (
        lambda x: torch.autograd.functional.jacobian(square, x, vectorize=True, strategy="forward-mode"),
        lambda x: torch.func.jvp(torch.vmap(square), (x[None],), (x[None],)),
        lambda x: torch.func.jvp(lambda x: square(x, out=x.clone()), (x,), (x,)),
        torch.func.jacfwd(square),
        torch.func.hessian(lambda x: square(x).sum()),
    ):
        with pytest.raises(tc.ArgumentError, match="forward mode"):
            derivative(x)


def test_transforms_with_captured_tensors_empty_batches_and_einsum(square, x):
    assert torch.func.grad(lambda w: (w * square(x)).sum())(x).tolist() == [1, 4, 9, 16]
    assert torch.vmap(square)(x.expand(0, 4)).shape == (0, 4)
    assert torch.vmap(lambda row: tc.einsum("i,i->", row, x))(x.expand(2, 4)).tolist() == [30, 30]
    _, pull = torch.func.vjp(square, x)
    with torch.no_grad():
        assert pull(x)[0].tolist() == [2, 8, 18, 32]


def test_a_sparse_gradient(square, x):
    square(x.requires_grad_()).gather(0, torch.tensor([2], device=x.device), sparse_grad=True).backward()
    assert x.grad.tolist() == [0, 0, 6, 0]


@pytest.fixture
def compile_counting():
    from torch._dynamo.testing import CompileCounterWithBackend

    torch._dynamo.reset()

    def compiled(function, backend="aot_eager", **keywords):
        counter = CompileCounterWithBackend(backend)
        return torch.compile(function, backend=counter, fullgraph=True, **keywords), counter

    return compiled


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("how", ["eager", "compiled", "exported"])
def test_autocast(how, dtype, square, x, compile_counting):
    def function(x):
        return square((x[:, None] @ x[None, :1])[:, 0])

    if how != "eager":
        function = compile_counting(function)[0] if how == "compiled" else TRACERS["export"](function, x)
    with torch.autocast(x.device.type, dtype):
        y = function(x.requires_grad_())
        assert short(x.to(dtype), 2.0).dtype == dtype
    y.sum().backward()
    assert (y.dtype, y.tolist(), x.grad.tolist()) == (torch.float32, [1, 4, 9, 16], [62, 4, 6, 8])
    with pytest.raises(tc.ArgumentError, match="expected type"):
        square(x.to(dtype))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_numbers_that_change_do_not_recompile(backend, x, compile_counting):
    mixed = tc.define(MIXED)
    compiled, counter = compile_counting(lambda x, a, n: mixed(x, a, n, True) + short(x, 3 * a), backend)
    for n in range(2, 14):
        y = compiled(x.requires_grad_(), n / 7, n)
        torch.testing.assert_close(y, 2 * n / 7 * x * x + n)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 4 * n / 7 * x)
    assert counter.frame_count <= 2  # as for PyTorch's operators, the first graph takes every number as a constant


def test_a_float_that_changes_keeps_all_its_bits(compile_counting):
    compiled, _ = compile_counting(lambda x, a: short(x, a))
    values = [0.1, 1 / 3, 1e-300, 1e300, -0.7]
    assert [compiled(torch.ones(1, dtype=torch.float64), a).item() for a in values] == values


@pytest.mark.gpu
@pytest.mark.graph
def test_a_float_that_changes_is_not_frozen_in_a_cuda_graph():
    torch._dynamo.reset()
    scale, x = tc.define(SCALE), torch.ones(4, device="cuda")
    compiled = torch.compile(lambda x, a: scale(x + 1, a) + 1, mode="reduce-overhead", fullgraph=True)
    assert [compiled(x, a / 2)[0].item() for a in range(1, 13)] == list(range(2, 14))


def test_vmap_and_continued_results_under_compile(square, x, compile_counting):
    accumulate = tc.define(ACCUMULATE)
    compiled, _ = compile_counting(lambda x: accumulate(torch.vmap(square)(x[None])[0], out=x + 1))
    assert compiled(x).tolist() == [3, 7, 13, 21]
