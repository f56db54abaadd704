"""Sizes that change from call to call."""

import pickle
import random
import warnings
from dataclasses import replace

import numpy as np
import pytest

import tcjit as tc
from tcjit.jit import compiler
from tcjit.runtime.call.general import GeneralCall
from tcjit.runtime.cpu.launch import cpu_model
from tests.harness.cases import (
    H100,
    SMALL_GPU,
    assert_matches_reference,
    choose,
    define_quietly,
    interpret,
    plan_for,
    random_choice,
)
from tests.harness.examples import ROOT

rng = np.random.default_rng(0)
SCALE = "def scale(float(N) x, float a) -> y { y(i) = a * x(i) }"
MATMUL = "def f(float(M, K) a, float(K, N) b) -> y { y(m, n) +=! a(m, k) * b(k, n) }"
SOFTMAX = (ROOT / "examples/softmax.tc").read_text()

# Each program, its dynamic sizes, and the shapes that a length n gives it.
PROGRAMS = {
    "matmul": (MATMUL, "M K N", lambda n: [(n, 97 - n), (97 - n, n)]),
    "softmax": (SOFTMAX, "N D", lambda n: [(97 - n, n)]),
    "mean": ("def f(float(B, T, 4) x) -> y { y(b, d) +=! x(b, t, d) / T }", "T", lambda n: [(3, n, 4)]),
    "convolution": (
        "def f(float(H, W) x, float(3, 3) w) -> y { y(h, v) +=! x(2 * h + p, v + q) * w(p, q) }",
        "H W",
        lambda n: [(n, n), (3, 3)],
    ),
    "padded": (
        "def f(float(H, W) x) -> y { y(h, v) max=! pad(x(h + p, v + p), 0) where h in 0:H, v in 0:W, p in -1:2 }",
        "H W",
        lambda n: [(n, n)],
    ),
    "tail": (
        "def f(float(N) x) -> (y, z) { y(i) = x(i)  y(i) *= 2 where i in N - 3:N  z argmax=! y(N - 1 - i) }",
        "N",
        lambda n: [(n,)],
    ),
    "scatter": ("def f(float(N, 4) x) -> (float(N, 4) y) { y(i * i % N, d) +=! x(i, d) }", "N", lambda n: [(n, 4)]),
}


def floats(*shapes):
    return [rng.random(shape, np.float32) for shape in shapes]


@pytest.fixture
def compiled(monkeypatch):
    """The sizes of every compilation."""
    sizes, real = [], compiler.make_recipe
    monkeypatch.setattr(
        compiler, "make_recipe", lambda plan, *rest: sizes.append(plan.bound.sizes) or real(plan, *rest)
    )
    return sizes


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_compilation_serves_a_whole_bucket(name, device, compiled):
    text, dynamic, shapes = PROGRAMS[name]
    kernel = tc.define(text, dynamic=dynamic)
    for length in [50, *range(33, 65)]:
        inputs = floats(*shapes(length))
        assert_matches_reference(kernel, inputs, kernel(*inputs, device=device))
    assert len(compiled) == 1


@pytest.mark.parametrize("name", PROGRAMS)
def test_gpu_code_at_both_ends_of_a_bucket(name):
    text, dynamic, shapes = PROGRAMS[name]
    kernel = tc.define(text, dynamic=dynamic)
    planned = plan_for(kernel, shapes(50), SMALL_GPU)
    for choice in [choose(planned), *(random_choice(random.Random(seed), planned) for seed in range(2))]:
        for length in (33, 64):
            inputs = floats(*shapes(length))
            plan = replace(plan_for(kernel, inputs, SMALL_GPU), regions=planned.regions)
            assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))


def test_a_thousand_random_lengths_compile_at_most_twenty_times(device, compiled):
    kernel, x = tc.define(SCALE, dynamic=("N",)), rng.random(100_000, np.float32)
    for length in rng.integers(1, 100_001, 1000):
        assert (kernel(x[:length], 2.0, device=device) == 2 * x[:length]).all()
    assert len(compiled) <= 18


def test_launches_get_the_grid_of_each_length(fake_cuda, compiled):
    kernel = tc.define(SOFTMAX, dynamic="N")
    for rows in (70, 128, 65):
        inputs = floats((rows, 40))
        assert_matches_reference(kernel, inputs, kernel(*inputs, device=1))
    assert len(compiled) == 1


def test_a_new_length_takes_the_warm_path(monkeypatch):
    kernel = tc.define(MATMUL, dynamic=("M", "K"))
    kernel(*floats((20, 30), (30, 4)))
    kernel(*floats((20, 30), (30, 4)), out=np.empty((20, 4), np.float32))
    with monkeypatch.context() as patch:
        patch.setattr(GeneralCall, "run", None)
        a, b, out = floats((31, 17), (17, 4), (31, 4))
        np.testing.assert_allclose(kernel(a, b), a @ b, rtol=1e-5)
        np.testing.assert_allclose(kernel(a, b, out=out), a @ b, rtol=1e-5)
    with pytest.raises(tc.ShapeError, match="size K is 17"):
        kernel(a, *floats((18, 4)))
    with pytest.raises(tc.ShapeError, match="expected shape"):
        kernel(a, b, out=out[1:])
    expected = a[:25] @ b
    np.testing.assert_allclose(kernel(a[:25], b, out=a.reshape(-1)[300:400].reshape(25, 4)), expected, rtol=1e-5)


def test_what_changes_within_a_bucket_is_noticed():
    """The result is empty, or negative in length; a read leaves its tensor; a write covers all of its target."""
    valid = tc.define("def f(float(N) x, float(6) w) -> y { y(i) +=! x(i + k) * w(k) }", dynamic="N")
    assert [len(valid(*floats(n, 6))) for n in (8, 5, 6, 7)] == [3, 0, 1, 2]
    with pytest.raises(tc.ShapeError, match="negative length"):
        valid(*floats(4, 6))
    other = tc.define("def f(float(N) x, float(M) z) -> y { y(i) = x(i)  y(i) = z(i) where i in 0:6 }", dynamic="N M")
    for n in (6, 8, 6):
        x, z = floats(n, 7)
        assert other(x, z).tolist() == [*z[:6], *x[6:]]
    for shapes in [(6, 5), (5, 7)]:
        with pytest.raises(tc.ShapeError, match=r"out of range|outside"):
            other(*floats(*shapes))


def test_views_whose_strides_follow_the_length_compile_once(device, compiled):
    kernel = tc.define("def f(float(B, T, D) x) -> y { y(t, d) +=! x(b, t, d) }", dynamic="T")
    for length in range(17, 25):
        [x] = floats((2, length, 3, 8))
        np.testing.assert_allclose(kernel(x[::-1, :, 1], device=device), x[:, :, 1].sum(0), rtol=1e-6)
    assert len(compiled) == 1


def test_lengths_that_must_be_equal_are_dynamic_together(compiled):
    @tc.define(dynamic="z.0")
    def distance(w, x, z):
        """
        t(i) = w(i) - x(i)
        y +=! t(i) * z(i)
        """

    for length in range(17, 33):
        w, x, z = floats(length, length, length)
        np.testing.assert_allclose(distance(w, x, z), (w - x) @ z, atol=1e-5)
    assert len(compiled) == 1
    with pytest.raises(tc.ShapeError, match="runs over"):
        distance(w[1:], x, z)


def test_an_integer_scalar_can_be_dynamic(device, compiled):
    kernel = tc.define("def f(int64(E) to, int nodes) -> (int32(nodes) y) { y(to(e)) +=! 1 }", dynamic="E nodes")
    kernel = pickle.loads(pickle.dumps(kernel))
    for nodes in range(9, 17):
        edges = rng.integers(0, nodes, 60 + 4 * nodes)
        np.testing.assert_array_equal(kernel(edges, nodes, device=device), np.bincount(edges, minlength=nodes))
    assert len(compiled) == 1
    with pytest.raises(IndexError):
        kernel(np.full(100, 9), 9, device=device)


def test_continuing_from_out():
    kernel = define_quietly("def f(float(B, N) x) -> y { y(b, i) += x(b, i) }", dynamic="N")
    for length in (5, 8):
        x, out = floats((2, length), (2, length))
        np.testing.assert_array_equal(x + out, kernel(x, out=out))


def test_dynamic_rows_get_the_schedule_of_static_ones():
    def tiles(plan):
        """Dynamic rows are not copied in bulk, which can make shorter steps better."""
        steps = [("block", "depth"), ("stages",)]
        return {name: {k: v for k, v in each.items() if k not in steps} for name, each in choose(plan).items()}

    for text, shapes, rows in [(MATMUL, [(4096, 4096)] * 2, "M"), (SOFTMAX, [(8192, 4096)], "N")]:
        static, dynamic = (plan_for(tc.define(text, dynamic=names), shapes, H100) for names in (None, rows))
        assert tiles(static) == tiles(dynamic)


def test_one_winner_serves_a_bucket(own_cache):
    kernel = tc.define(SCALE, dynamic="N")
    [winner] = kernel.autotune((3000,), 2.0, generations=1, pop_size=2).tuned
    assert winner.problem.inputs == ("float32[2049..4096]", "float32[]")
    for length, found in [(2049, winner), (4096, winner), (100_000, None)]:
        plan = plan_for(kernel, [(length,), 2.0], cpu_model())
        assert kernel.__tcjit__.compiler.select().winner(plan) == found


@pytest.mark.parametrize(
    ("dynamic", "words"), [("n", "no size 'n'; did you mean 'N'"), (["x.1"], "no size 'x.1'"), (3, "names of sizes")]
)
def test_a_bad_name_is_explained(dynamic, words):
    with pytest.raises(tc.ArgumentError, match=words):
        tc.define(SCALE, dynamic=dynamic)


def test_the_eighth_recompilation_warns_once(fake_cuda):
    kernel = tc.define("def total(float(B, T) x) -> y { y +=! x(b, t) }")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in range(1, 12):
            kernel(*floats((2 + length % 2, length)), device=0)
            assert len(caught) == (length > 8)
    assert caught[0].category is tc.RecompilationWarning
    assert "the size T keeps changing" in str(caught[0].message)
    assert "dynamic=('T',)" in str(caught[0].message)


@pytest.mark.gpu
@pytest.mark.graph
def test_torch_tensors_of_changing_lengths_and_a_graph_of_two():
    torch = pytest.importorskip("torch")
    kernel = tc.define(SOFTMAX, dynamic="N D")
    inputs = [torch.randn(n, 1100 - n, device="cuda") for n in (520, 587, 513, 550)]
    for x in inputs:
        torch.testing.assert_close(kernel(x), x.softmax(1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [kernel(x) for x in inputs[:2]]
    graph.replay()
    torch.testing.assert_close(results, [x.softmax(1) for x in inputs[:2]])


def test_a_loop_whose_one_kernel_breaks_a_limit_takes_launches_in_each_step():
    text = """def f(double(T, N) x, double(N) w) -> (h) {
        h(t, n) = x(t, n)
        for t in 0:T { for j in t + 1:T { h(j, n) = h(j, n) - 0.2 * h(t, n) * w(n) } } }"""
    inputs = rng.random((67, 5)), rng.random(5), rng.random((67, 5))
    gradient = tc.define(text, dynamic="T N").grad()
    for got, want in zip(gradient(*inputs), tc.define(text).grad()(*inputs), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-12)
