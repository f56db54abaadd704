"""A bundle serves the calls that it was exported for, and no others."""

import itertools
import pickle

import numpy as np
import pytest

import tcjit as tc
from tcjit.jit.bundles import manifest
from tcjit.jit.bundles.coverage import cover
from tcjit.lang.sizes import Signed, Size
from tcjit.runtime.binaries import toolchain
from tcjit.runtime.cuda.driver import Attribute, driver
from tests.harness.differences import as_tuple
from tests.harness.examples import ROOT, small_example

SCALE = "def scale(float(N, D) x, float a) -> (y) { y(n, d) = a * x(n, d) }"
WINDOW = "def window(float(N) x, float(K) w) -> (y) { y(i) +=! x(i + k) * w(k) }"


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_agree(got, want):
    for one, other in zip(as_tuple(got), as_tuple(want), strict=True):
        np.testing.assert_allclose(tc.to_numpy(one), other, rtol=1e-4, atol=1e-4)


@pytest.fixture(params=["cpu", "fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    if request.param == "fake":
        request.getfixturevalue("fake_cuda")
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.mark.parametrize("name", ["adamw", "dft", "embedding_bag", "strided_conv", "triangular_solve"])
def test_examples_run_without_compiling(name, target, path, uninstall):
    kernel, inputs = small_example(ROOT / f"examples/{name}.tc")
    inputs = [x if x.ndim else x.item() for x in inputs]
    kernel.export(path, *inputs, target=target)
    uninstall()
    expected = kernel.reference(*inputs)
    assert_agree(tc.load(path)(*inputs, device=target), expected)


def test_ranges_cover_every_length(target, path, uninstall):
    kernel = tc.define(WINDOW)
    kernel.export(path, (8,), (3,), target=target, dynamic={"N": (0, 12)})
    uninstall()
    loaded = tc.load(path)
    for length in [*range(2, 17), *range(16, 1, -1)]:
        x, w = random(length), random(3)
        assert_agree(loaded(x, w, device=target), kernel.reference(x, w))
    with pytest.raises(tc.BundleError, match=r"(?s)inputs are \(float32\[17\], float32\[3\]\).*float32\[9\.\.16\]"):
        loaded(random(17), random(3), device=target)
    with pytest.raises(tc.BundleError, match=r"float32\[4\]"):
        loaded(random(12), random(4), device=target)


def test_loops_of_launches_take_their_steps(target, path, uninstall):
    text = """def power(float(N, N) a, float(N) x, int T) -> (v) {
        v(i) = x(i)
        for t in 0:T {
            best(r) max=! v(i) where r ranks 0:2
            w(i) +=! a(i, j) * v(j)
            v(i) = w(i) / (1 + fabs(best(1)))
        }
    }"""
    kernel, inputs = tc.define(text), (random(5, 5) / 3, random(5))
    kernel.export(path, *inputs, 6, target=target, dynamic={"T": (5, 8)})
    assert manifest.loads(path.read_bytes(), path).entries[0].build.recipe.steps
    uninstall()
    loaded = tc.load(path)
    for steps in (5, 8):
        assert_agree(loaded(*inputs, steps, device=target), kernel.reference(*inputs, steps))


def test_a_short_form_keeps_its_defaults_callees_and_equal_lengths(path, uninstall):
    twice = tc.define("def twice(float(N) x) -> (y) { y(i) = 2 * x(i) }")  # noqa: F841

    @tc.define
    def mix(x, z, a=0.5):
        """
        d = twice(x)
        y(i) = d(i) + a * z(i)
        """

    mix.export(path, (6,), (6,), dynamic={"z.0": (5, 8)}, also=[[(6,), (6,), 3]])
    uninstall()
    loaded, x = pickle.loads(pickle.dumps(tc.load(path))), random(7)
    assert_agree(loaded(x, x), 2.5 * x)
    assert_agree(loaded(x, z=x, a=2), 4 * x)
    with pytest.raises(tc.ShapeError):
        loaded(x, random(6))
    with pytest.raises(tc.BundleError, match="float64"):
        loaded(x, x.astype(np.float64))


def test_arguments_and_indices_are_checked(target, path, uninstall):
    tc.define("def pick(float(N) x, int(M) at) -> (y) { y(m) = x(at(m)) }").export(path, (4,), (2,), target=target)
    uninstall()
    loaded = tc.load(path)
    with pytest.raises(tc.ArgumentError, match="expected type int32 for 'at'"):
        loaded(random(4), random(2), device=target)
    with pytest.raises(tc.IndexOutOfRange, match="a subscript of 'x'"):
        loaded(random(4), np.array([1, 4], np.int32), device=target)


def test_what_it_was_not_built_for_is_compiled_or_explained(path, uninstall):
    tc.define(SCALE).export(path, (3, 4), ())
    x = random(4, 3).T
    assert_agree(tc.load(path)(x, 2), 2 * x)
    uninstall()
    loaded, x = tc.load(path), random(3, 4)
    assert_agree(loaded(x, 2), 2 * x)
    for reason, inputs, keywords in [
        (r"'x' as an array with strides \(4, 1\).* but got it .*\(1, 3\)", (random(4, 3).T, 2), {}),
        (r"'y' as an array with strides \(4, 1\)", (x, 2), {"out": random(3, 8)[:, ::2]}),
        ("'a' as a number", (x, np.array(2, np.float32)), {}),
        ("other options", (x, 2), {"options": {"precision": {"fast_math": True}}}),
    ]:
        with pytest.raises(tc.BundleError, match=f"(?s)kernel.tcb has no code .*{reason}.*no tool chain"):
            loaded(*inputs, **keywords)


def test_a_result_that_starts_from_out_is_not_started_from_zero(path, uninstall):
    with pytest.warns(tc.ProgramWarning):
        tc.define("def total(float(N, D) x) -> (y) { y(n) += x(n, d) }").export(path, (3, 4))
    uninstall()
    with pytest.raises(tc.BundleError, match="without out="):
        tc.load(path)(random(3, 4), out=random(3))


def test_a_processor_needs_every_feature(path, uninstall, monkeypatch):
    tc.define(SCALE).export(path, (3, 4), (), cpu_model="native")
    uninstall()
    name, features = toolchain.host_cpu()
    lost = next(each for each in features.split(",") if each.startswith("+"))
    monkeypatch.setattr(toolchain, "host_cpu", lambda: (name, features.replace(lost, "-" + lost[1:], 1)))
    with pytest.raises(tc.BundleError, match=f"this CPU lacks {lost[1:]}"):
        tc.load(path)(random(3, 4), 2)
    monkeypatch.setattr(toolchain, "host_triple", lambda: "riscv64-unknown-linux-gnu")
    with pytest.raises(tc.BundleError, match="this is riscv64"):
        tc.load(path)(random(3, 4), 2)


@pytest.mark.parametrize(
    ("models", "changes", "reason"),
    [
        (["T4", "A100"], {Attribute.SHARED_BYTES_OPT_IN: 163 << 10}, None),
        (["T4", "L4"], {}, r"Tesla T4 \(compute capability 7.5\), but GPU 0 .* has compute capability 8.0.*L4"),
        (["A100"], {}, "less than 163 KiB of shared memory"),
        (["H100"], {Attribute.COMPUTE_MAJOR: 9, Attribute.SHARED_BYTES_OPT_IN: 227 << 10}, "clusters"),
    ],
)
def test_a_gpu_needs_what_was_planned_for(models, changes, reason, fake_cuda, path, uninstall):
    fake_cuda.attributes |= changes
    tc.define(SCALE).export(path, (3, 4), (), gpu_model=models)
    uninstall()
    x = random(3, 4)
    if reason:
        with pytest.raises(tc.BundleError, match=reason):
            tc.load(path)(x, 2, device="cuda")
    else:
        assert_agree(tc.load(path)(x, 2, device="cuda:1"), 2 * x)


def test_gpu_code_needs_its_alignment_driver_and_device(fake_cuda, path, uninstall):
    tc.define(SCALE).export(path, (3, 4), (), target="cuda")
    uninstall()
    x = random(3, 4)
    with pytest.raises(tc.BundleError, match=r"alignment of 16 bytes, but .* alignment of 4 bytes"):
        tc.load(path)(fake_cuda.array(x, 0, shift_bytes=4), 2)
    with pytest.raises(tc.BundleError, match="the call runs on the CPU"):
        tc.load(path)(x, 2)
    driver().version = 12, 8
    with pytest.raises(tc.BundleError, match=r"from CUDA 13, and the driver supports 12\.8"):
        tc.load(path)(x, 2, device="cuda")
    assert not fake_cuda.launches


def test_gradients_come_along(device, path, uninstall):
    torch = pytest.importorskip("torch")
    kernel = tc.define("def f(float(N, D) x, float(D) w, float a) -> (y) { y(n) +=! a * x(n, d) * w(d) }")
    kernel.export(path, (6, 3), (3,), (), target=device, grad=True, dynamic={"N": (5, 8)})
    uninstall()
    loaded, inputs = tc.load(path), (random(7, 3), random(3), 2.0, random(7))
    assert_agree(loaded.grad()(*inputs, device=device), expected := kernel.grad().reference(*inputs))
    x, w, weights = (torch.tensor(inputs[at], device=device, requires_grad=at < 2) for at in (0, 1, 3))
    assert_agree(torch.autograd.grad(loaded(x, w, 2.0), (x, w), weights), expected[:2])
    loaded(x, w, 2.0).sum().backward()
    assert_agree(w.grad, 2 * inputs[0].sum(0))
    with pytest.raises(tc.BundleError, match="only the gradients that it was exported with"):
        loaded.grad("w")(*inputs, device=device)


def test_autograd_finds_the_gradient_of_a_generic_function_with_declared_numbers(path, uninstall):
    torch = pytest.importorskip("torch")
    tc.library.avg_pool2d.export(path, (4, 4), 2, 2, target="cpu", grad=True)
    uninstall()
    tc.load(path)(x := torch.ones(4, 4, requires_grad=True), 2, 2).sum().backward()
    assert x.grad.eq(0.25).all()


def test_a_gpu_takes_a_named_gradient(fake_cuda, path, uninstall):
    tc.define(SCALE).export(path, (6, 3), (), target="cuda", grad="x", dynamic={"N": (5, 8)})
    uninstall()
    dy = random(7, 3)
    assert_agree(tc.load(path).grad("x")(random(7, 3), 2.0, fake_cuda.array(dy, 0)), 2 * dy)


def test_a_backward_of_its_own_is_never_replaced_by_the_derived_one(path):
    torch = pytest.importorskip("torch")
    tc.define(SCALE, backward=lambda x, a, dy: dy).export(path, (3, 4), ())
    x = torch.ones(3, 4, requires_grad=True)
    with pytest.raises(tc.ArgumentError, match="its own backward="):
        pickle.loads(pickle.dumps(tc.load(path)))(x, 2.0).sum().backward()
    tc.load(path, backward=lambda x, a, dy: dy)(x, 2.0).sum().backward()
    assert x.grad.eq(1).all()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dynamic": {"M": (1, 4)}}, "has no size 'M'"),
        ({"dynamic": ("N",)}, "sizes and their ranges"),
        ({"dynamic": {"N": (4, 1)}}, "least and its greatest"),
        ({"dynamic": {"N": (1, 4), "x.0": (1, 4)}}, "the same size"),
        ({"dynamic": {"N": (1, 2**30), "D": (1, 2**30)}}, "at least 961 builds, and the limit is 512"),
        ({"gpu_model": "H1000"}, "no GPU model"),
        ({"cpu_model": "pentium"}, "no CPU model"),
        ({"target": "tpu"}, "'cuda' or 'cpu'"),
        ({"target": 3}, "a name or a list"),
        ({"grad": "z"}, "'z'"),
        ({"also": (3, 4)}, "a list of calls"),
        ({"also": [[(3,), ()]]}, "expected rank 2"),
        ({"options": {"schedule": {"nonsense": 1}}}, "nonsense"),
    ],
)
def test_a_failed_export_leaves_the_file(keywords, message, path):
    path.write_bytes(b"earlier")
    with pytest.raises(tc.Error, match=message):
        tc.define(SCALE).export(path, (3, 4), (), **keywords)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"earlier"]


def test_a_gradient_is_exported_with_its_program(path):
    with pytest.raises(tc.ArgumentError, match="is a gradient"):
        tc.define(SCALE).grad().export(path, (3, 4), (), (3, 4))


def test_covering_misses_no_point():
    a, b = (Size.of(Signed(name)) for name in "ab")
    tests, excess, built = [a - 7, a // 3 - b, a * b - 90, b % 4 - 1, (a - 9).min(b - 2) // (b - 5)], b - a - 4, []

    def answers(point):
        return {each: each.evaluate(point) >= 0 for each in tests}

    cover({"a": range(30), "b": range(20)}, [excess], lambda point: built.append(answers(point)) or built[-1])
    points = [{"a": a, "b": b} for a, b in itertools.product(range(30), range(20))]
    wanted = {tuple(answers(each).values()) for each in points if excess.evaluate(each) <= 0}
    assert sorted(tuple(each.values()) for each in built) == sorted(wanted)


@pytest.mark.gpu
def test_tensor_maps_survive(path, uninstall):
    kernel = tc.define("def mm(half(M, K) a, half(K, N) b) -> (c) { c(m, n) +=! float(a(m, k)) * float(b(k, n)) }")
    a, b = (random(*shape).astype(np.float16) for shape in ((1024, 512), (512, 1024)))
    kernel.export(path, a, b, target="cuda")
    uninstall()
    np.testing.assert_allclose(
        tc.load(path)(a, b, device="cuda"), a.astype(np.float32) @ b.astype(np.float32), atol=1e-2
    )


def test_a_scalar_of_any_type_is_exported_as_a_number(path, uninstall):
    tc.library.leaky_relu.export(path, (2,), (), target="cpu")
    uninstall()
    assert tc.load(path)(np.float32([-2, 3]), 0.5).tolist() == [-1, 3]
