"""A bundle's gradients serve whichever inputs, results and layouts a framework asks for."""

import itertools

import numpy as np
import pytest

import tcjit as tc

torch = pytest.importorskip("torch")

THREE = """def three(float(N, D) x, float(D) w, float a) -> (y, total, root) {
    y(n, d) = a * x(n, d) * w(d)
    total(n) +=! x(n, d) * x(n, d) * w(d)
    root(d) = sqrt(w(d))
}"""
X, W = np.arange(12, dtype=np.float32).reshape(4, 3), np.float32([4, 0, 1])  # so that the slope of a root is infinite


def three(x, w, a, sqrt=torch.sqrt):
    return a * x * w, (x * x * w).sum(1), sqrt(w)


def subsets(count):
    return [each for size in range(count) for each in itertools.combinations(range(count), size + 1)]


def assert_same_gradients(kernel, loss, device, wrt=(0, 1)):
    inputs = [torch.tensor(each, device=device, requires_grad=at in wrt) for at, each in enumerate((X, W))]
    leaves, found = [inputs[at] for at in wrt], []
    for function in (kernel, three):
        value = loss(*function(*inputs, 2.0)) + sum(0 * each.sum() for each in leaves)
        found.append(torch.autograd.grad(value, leaves))
    torch.testing.assert_close(*found)


def test_autograd_may_ask_for_any_inputs_and_results(device, path, uninstall):
    tc.define(THREE).export(path, X, W, (), target=device, grad=True)
    uninstall()
    loaded = tc.load(path)
    for wrt, of in itertools.product(subsets(2), subsets(3)):
        assert_same_gradients(loaded, lambda *made, of=of: sum((made[at] + 1).square().sum() for at in of), device, wrt)


def test_autograd_may_pass_any_layout(device, path, uninstall):
    tc.define(THREE).export(path, X, W, (), target=device, grad=True)
    uninstall()
    loaded, weights = tc.load(path), torch.arange(12.0, device=device).reshape(3, 4)
    for loss in [
        lambda y, total, root: y.sum() + total.sum() + root.sum(),
        lambda y, total, root: y.sum() + total.square().sum() + root.sum(),
        lambda y, *_: y.sum(1).square().sum(),
        lambda y, *_: (weights * y.T).sum(),
        lambda y, total, _: torch.cat([weights[0, :1], total, y.flatten()]).square().sum(),
    ]:
        assert_same_gradients(loaded, loss, device)


def test_a_compiled_graph_takes_them_too(device, path, uninstall):
    tc.define(THREE).export(path, X, W, (), target=device, grad=True)
    uninstall()
    loaded = tc.load(path)
    graph = torch.compile(lambda x, w: loaded(x, w, 2.0)[0].sum(1), fullgraph=True, backend="aot_eager")
    graph(torch.tensor(X, device=device), w := torch.tensor(W, device=device, requires_grad=True)).sum().backward()
    assert w.grad.tolist() == (2 * X.sum(0)).tolist()


def test_an_input_that_was_left_out_is_named(path, uninstall):
    tc.define(THREE).export(path, X, W, (), target="cpu", grad="w")
    uninstall()
    loaded = tc.load(path)
    assert_same_gradients(loaded, lambda y, *_: y.sum(), "cpu", wrt=(1,))
    with pytest.raises(tc.BundleError, match=r"(?s)only the gradients that it was exported with.*--wrt"):
        assert_same_gradients(loaded, lambda y, *_: y.sum(), "cpu")


def test_what_is_compiled_instead_still_agrees(path):
    tc.define(THREE).export(path, (2, 3), W, (), target="cpu", grad=True)
    loaded, x, w = tc.load(path), torch.tensor(X), torch.tensor(W) + 1

    def derivatives(function):
        def part(w):
            y, total, _ = function(x, w, 2.0)
            return y.square().sum(1) + total

        vectorised = torch.autograd.functional.jacobian(part, w, vectorize=True)
        return vectorised, torch.func.jacrev(part)(w), torch.autograd.functional.hessian(lambda w: part(w).sum(), w)

    torch.testing.assert_close(derivatives(loaded), derivatives(three))


def test_jax_may_ask_for_any_inputs_and_results(path, uninstall):
    jax = pytest.importorskip("jax")
    inputs = X, W, np.array(2, np.float32)
    tc.define(THREE).export(path, *inputs, target=jax.default_backend().replace("gpu", "cuda"), grad=True)
    uninstall()

    def gradient(function, wrt, of):
        return jax.jit(jax.grad(lambda *each: sum(function(*each)[at].sum() for at in of), wrt))(*inputs)

    loaded = tc.load(path)
    for wrt, of in [((1,), (0,)), ((0, 2), (0, 1)), ((1,), (0, 1, 2))]:
        expected = gradient(lambda *each: three(*each, jax.numpy.sqrt), wrt, of)
        for got, want in zip(gradient(loaded, wrt, of), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-6)
