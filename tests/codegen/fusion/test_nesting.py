"""Products inside larger sums, as gradients have them, reach the tensor cores."""

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.planner.workspace import workspace
from tcjit.codegen.schedule import Schedule
from tests.harness.cases import H100, assert_matches_reference, bind, choose, interpret, plan_for, random_values

HEAD = """def f(bfloat16(H, S, D) q, bfloat16(H, T, D) k, bfloat16(H, T, D) v, float(H) g) -> (o) {
    s(h, i, j) +=! q(h, i, d) * k(h, j, d)
"""
SOFTMAX = """z(h, i, j) = j <= i ? s(h, i, j) * g(h) : -inf  m(h, i) max=! z(h, i, j)
    p(h, i, j) = exp(z(h, i, j) - m(h, i))  l(h, i) +=! p(h, i, j)
"""
BODIES = {
    "normalised_first": SOFTMAX + "o(h, i, d) +=! bfloat16(p(h, i, j) / l(h, i)) * v(h, j, d)",
    "float_weights": SOFTMAX.replace("* g(h)", "/ 8") + "o(h, i, d) +=! p(h, i, j) / l(h, i) * v(h, j, d)",
    "gelu_with_a_bias": "o(h, i, d) +=! bfloat16(gelu(s(h, i, j) + g(h))) * v(h, j, d)",
    "retention": "o(h, i, d) +=! bfloat16(j <= i ? s(h, i, j) * exp(g(h) * (j - i)) : 0) * v(h, j, d)",
    "total": "o() +=! softplus(s(h, i, j) * g(h)) * v(h, j, 0)",
}


def gradient_and_shapes(name, heads, length, width):
    kernel, shapes = tc.define(f"{HEAD}{BODIES[name]} }}"), [*[(heads, length, width)] * 3, (heads,)]
    return kernel.grad(), [*shapes, bind(kernel, shapes).shape("o")]


@pytest.mark.parametrize("name", BODIES)
def test_the_backward_pass_is_chains(name):
    gradient, shapes = gradient_and_shapes(name, 16, 4096, 64)
    choice = choose(plan := plan_for(gradient, shapes, H100))
    assert any(each.endswith(".chain") for each in choice)
    assert workspace(plan, plan.lower(choice))[1] < 16 * 4096 * 4096 / 4
    tiled = [family.stage.root for each in choice if hasattr(family := plan.families[each], "stage")]
    assert not any(sweep.inner for root in tiled for sweep in root.inner)


@pytest.mark.parametrize("name", BODIES)
def test_values(name, device, monkeypatch):
    monkeypatch.setattr("tcjit.codegen.fusion.factoring.LEAST_WORK", 0)
    (gradient, shapes), rng = gradient_and_shapes(name, 2, 70, 32), np.random.default_rng(0)
    program = gradient.__tcjit__.parsed.declared
    inputs = [random_values(rng, x, str(program.tensors[n].dtype)) for n, x in zip(program.inputs, shapes, strict=True)]
    inputs[3] = np.float32([0.1, 0.3])
    pins = {"fuse": True, "tensor_cores": True}
    assert_matches_reference(gradient, inputs, gradient(*inputs, device=device, options={"schedule": pins}))
    plan = plan_for(gradient, inputs, H100)
    assert_matches_reference(gradient, inputs, interpret(plan, choose(plan, Schedule.from_nested(pins)), inputs))


def test_a_low_rank_product_of_halves_is_taken_in_two_steps():
    kernel = tc.define(
        "def f(half(T, D) x, half(R, D) a, half(D, R) b) -> (y) { y(t, e) +=! x(t, d) * a(r, d) * b(e, r) }"
    )
    rng = np.random.default_rng(0)
    inputs = [random_values(rng, shape, "half") for shape in [(130, 128), (4, 128), (128, 4)]]
    assert "y.factor0" in plan_for(kernel, inputs, H100).families
    assert_matches_reference(kernel, inputs, kernel(*inputs))


def test_a_mask_of_the_whole_sum_does_not_keep_it_from_being_factored():
    kernel = tc.define("""def f(float(T, D) q, float(T, D) k, float(T, D) v) -> (y) {
        y(t, e) +=! q(t, e) > 0 ? q(t, d) * k(s, d) * v(s, e) : 0 }""")
    inputs = list(np.random.default_rng(0).normal(size=(3, 130, 16)).astype("f"))
    inputs[2][5, 3] = np.nan
    assert "y.factor0" in plan_for(kernel, inputs, H100).families
    assert_matches_reference(kernel, inputs, kernel(*inputs), most_terms=10**6)


@pytest.mark.parametrize("term", ["k < n(j) ? t : 0", "c < n(j) ? t : 0"])
def test_a_sum_with_no_terms_is_0_whatever_its_other_factors(term, monkeypatch):
    monkeypatch.setattr("tcjit.codegen.fusion.factoring.LEAST_WORK", 0)
    kernel = tc.define(f"""def f(float(I, C, K) a, float(J, C, K) b, float(I, J) p, int32(J) n) -> (y) {{
        y(i, j) +=! {term} where t = a(i, c, k) * b(j, c, k) * p(i, j) }}""")
    inputs = [*[np.ones((2, 3, 40), "f")] * 2, np.float32([[np.nan, 1], [np.inf, 2]]), np.int32([0, 2])]
    np.testing.assert_array_equal(kernel(*inputs), kernel.reference(*inputs))
    assert not kernel(*inputs)[:, 0].any()


def test_the_gradient_of_a_convolution_of_an_activation(monkeypatch):
    monkeypatch.setattr("tcjit.codegen.fusion.factoring.LEAST_WORK", 0)
    gradient = tc.define("""def f(half(N, T, C) x, half(F, 3, C) w) -> (y) {
        y(n, t, f) +=! half(silu(x(n, t + p, c))) * w(f, p, c) }""").grad("x")
    rng = np.random.default_rng(0)
    inputs = [
        *(random_values(rng, x, "half") for x in [(2, 40, 16), (16, 3, 16)]),
        random_values(rng, (2, 38, 16), "half"),
    ]
    choice = choose(plan := plan_for(gradient, inputs, H100), {("tensor_cores",): True})
    assert list(choice) == ["dx.mma"]
    assert_matches_reference(gradient, inputs, interpret(plan, choice, inputs))
    assert_matches_reference(gradient, inputs, gradient(*inputs))


@pytest.mark.parametrize("packs", [False, True])
def test_scores_of_two_depths_are_one_chain(packs, device):
    kernel = tc.define("""def f(half(S, D) q, half(S, R) a, half(T, D) k, half(T, R) b, half(T, D) v) -> (o) {
        s(i, j) +=! a(i, r) * b(j, r)  s(i, j) += q(i, d) * k(j, d)  p = softmax(s)
        o(i, d) +=! half(p(i, j)) * v(j, d) }""")
    large = [(8192, 128), (8192, 64), (8192, 128), (8192, 64), (8192, 128)]
    assert list(choose(plan_for(kernel, large, H100))) == ["o.chain"]
    rng, pins = np.random.default_rng(0), {"fuse": True, "tensor_cores": True, "o.chain": {"pack": packs}}
    inputs = [random_values(rng, shape, "half") for shape in [(150, 32), (150, 12), (200, 32), (200, 12), (200, 32)]]
    inputs[1][:, -1], inputs[3][7, -1] = 1, -np.inf  # the padding must not make that NaN
    if device == "cuda":
        assert_matches_reference(kernel, inputs, kernel(*inputs, device=0, options={"schedule": pins}))
    plan = plan_for(kernel, inputs, H100)
    [found] = interpret(plan, choose(plan, Schedule.from_nested(pins)), inputs)
    assert np.isfinite(found).all()
    assert_matches_reference(kernel, inputs, found)


def test_a_sum_of_maxima_of_products_is_a_chain():
    kernel = tc.define("""def f(half(Q, L, D) q, half(P, M, D) p) -> (y) {
        s(a, b, l, m) +=! q(a, l, d) * p(b, m, d)  t(a, b, l) max=! s(a, b, l, m)  y(a, b) +=! t(a, b, l) }""")
    assert list(choose(plan_for(kernel, [(128, 32, 128), (1024, 180, 128)], H100))) == ["t.chain", "y"]
