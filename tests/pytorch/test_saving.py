"""Forward values that are kept for the backward pass."""

import pytest

import tcjit as tc
from tcjit.jit import saving
from tcjit.jit.comprehension import Placeholder
from tcjit.jit.derived import for_training
from tcjit.lang.dtypes import DType

torch = pytest.importorskip("torch")
F = torch.nn.functional

SWIGLU = """def swiglu(any(T, D) x, any(F, D) a, any(F, D) b) -> (y) {
    g(t, f) +=! x(t, d) * a(f, d)  u(t, f) +=! x(t, d) * b(f, d)
    y(t, d) +=! silu(g(t, f)) * u(t, f) * a(f, d) }"""
LOSS = """def loss(any(T, D) x, any(V, D) w, int64(T) target) -> (y) {
    z(t, v) +=! x(t, d) * w(v, d)  y = cross_entropy(z, target) }"""
NEAREST = "def nearest(any(N, D) x, any(M, D) c) -> (y) { d(n, m) +=! abs(x(n, k) - c(m, k))  y(n) min=! d(n, m) }"
OVERWRITTEN = (
    "def f(any(M, K) x, any(N, K) w) -> (y, z) { y(m, n) +=! x(m, k) * w(n, k)  y(m, n) = exp(y(m, n))  z +=! x(m, k) }"
)
ATTENTION = str(tc.library.causal_attention)


@pytest.fixture
def at_any_size(monkeypatch):
    for name in ("_LEAST_TERMS", "_TERMS_FOR_A_STORE", "_TERMS_FOR_A_LOAD"):
        monkeypatch.setattr(saving, name, 1)


def saved_names(text, *shapes, guessed=(), options=None):
    function = tc.define(text).__tcjit__
    inputs = function.parsed.describe(shapes)
    wrt = [name for name, each in zip(function.parsed.inputs, inputs, strict=True) if not each.dtype]
    saves = for_training(function, inputs, wrt, options, guessed).saves
    return [function.parsed.bind(inputs).program.statements[at].target for at in (saves.statements if saves else ())]


def test_what_is_saved():
    assert saved_names(SWIGLU, (8192, 1024), (4096, 1024), (4096, 1024)) == ["g", "u"]
    assert saved_names(ATTENTION, *[(8, 4096, 512)] * 3) == ["top", "total", "mix"]
    assert saved_names(LOSS, (4096, 4096), (32000, 4096), Placeholder((4096,), DType.INT64)) == ["top", "total"]


def test_what_is_not():
    assert not saved_names(SWIGLU, (64, 32), (128, 32), (128, 32))
    assert not saved_names(str(tc.library.softmax), (65536, 8192))
    assert not saved_names(NEAREST, (16384, 512), (4096, 512))
    pinned = tc.Options.from_dict({"schedule": {"recompute": True}})
    assert not saved_names(ATTENTION, *[(8, 4096, 64)] * 3, options=pinned)
    assert not saved_names(SWIGLU, *[(4096, 4096)] * 3, guessed=[(0, 0), (1, 0)])


def leaves(*shapes, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(each, dtype=torch.float64, device=device, requires_grad=True) for each in shapes]


def kept_by(run):
    """The result, and the shapes that autograd holds for it."""
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (shapes.append(tuple(x.shape)), x)[1], lambda x: x):
        return run(), shapes


CASES = {
    "attention": (ATTENTION, [(2, 9, 3)] * 3, lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), 3),
    "swiglu": (SWIGLU, [(5, 3), (7, 3), (7, 3)], lambda x, a, b: (F.silu(x @ a.T) * (x @ b.T)) @ a, 2),
    "overwritten": (OVERWRITTEN, [(5, 3), (4, 3)], lambda x, w: (x @ w.T).exp(), 1),
}


@pytest.mark.parametrize("how", ["eager", "checkpoint", "compiled", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_gradients(name, how, at_any_size, device):
    text, shapes, twin, count = CASES[name]
    kernel, given = tc.define(text), leaves(*shapes, device=device)

    def first(*given):
        found = kernel(*given)
        return (found[0] if isinstance(found, tuple) else found).mul_(2)  # so no result may be among the saved

    run = {
        "eager": first,
        "checkpoint": lambda *x: torch.utils.checkpoint.checkpoint(first, *x, use_reentrant=False),
        "compiled": torch.compile(first, backend="aot_eager", fullgraph=True, dynamic=False),
        "dynamic": torch.compile(first, backend="aot_eager", fullgraph=True, dynamic=True),
    }[how]
    torch._dynamo.reset()
    found, kept = kept_by(lambda: run(*given))
    assert how not in ("eager", "compiled") or len(kept) == len(given) + count
    wanted = 2 * twin(*given)
    upstream = torch.randn_like(wanted)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(each, given, upstream) for each in (found, wanted)))


def test_second_derivatives(at_any_size):
    text, shapes, twin, _ = CASES["overwritten"]
    given, found = leaves(*shapes), []
    for result in (tc.define(text)(*given)[0], twin(*given)):
        [first] = torch.autograd.grad(result.sum(), given[0], create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), given))
    torch.testing.assert_close(*found)


def test_a_call_that_needs_no_gradient_saves_nothing(at_any_size):
    kernel = tc.define(SWIGLU)
    with torch.no_grad():
        kernel(*leaves(*CASES["swiglu"][1]))
    assert not kernel.__tcjit__.gradients


def test_tuning_for_training_reaches_all_three_kernels(at_any_size):
    kernel, given = tc.define(OVERWRITTEN), leaves(*CASES["overwritten"][1])
    tuned = kernel.autotune(*given, generations=1, pop_size=2)
    sum(each.sum() for each in kernel(*given)).backward()
    used = [kernel.__tcjit__, *kernel.__tcjit__.gradients.values()]
    assert {each.problem.program for each in tuned.tuned} == {each.parsed.function.fingerprint for each in used}
    assert len(used) == 3


def test_a_gradient_that_was_tuned_by_itself_stays_in_use(at_any_size, own_cache):
    kernel, given = tc.define(OVERWRITTEN), leaves(*CASES["overwritten"][1])
    kernel.grad().autotune(*(each.detach() for each in (*given, *kernel(*given))), generations=1, pop_size=2)
    assert kept_by(lambda: tc.define(OVERWRITTEN)(*given))[1] == CASES["overwritten"][1]


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "width"), [(1000, 128), (1531, 64)])
def test_attention_on_the_tensor_cores(length, width):
    exact = [
        each.detach().bfloat16().double().requires_grad_()
        for each in leaves(*[(2, 3, length, width)] * 4, device="cuda")
    ]
    *given, upstream = (each.detach().bfloat16().requires_grad_() for each in exact)
    result, kept = kept_by(lambda: tc.library.causal_attention(*given))
    assert len(kept) == 6
    wanted = torch.autograd.grad(F.scaled_dot_product_attention(*exact[:3], is_causal=True), exact[:3], exact[3])
    for found, each in zip(torch.autograd.grad(result, given, upstream.detach()), wanted, strict=True):
        assert (found - each).norm() < 1e-2 * each.norm()
