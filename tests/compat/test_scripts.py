"""What scripts for upstream's two APIs do."""

import copy
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest

import tcjit
import tcjit.compat as tc
from tcjit.compat import switches, tclib
from tcjit.compat.hints import follow
from tcjit.compat.mapping_options import Options
from tests.harness.cases import H100, plan_for
from tests.harness.processes import run_python

torch = pytest.importorskip("torch")

LANG = """
def mv(float(M, K) A, float(K) x) -> (y) { y(m) +=! A(m, k) * x(k) }
def both(float(M, K) A, float(K) x) -> (scratch, y) { scratch(m, k) = A(m, k) * x(k)  y(m) +=! scratch(m, k) }
def twice(float(M, K) A, float(K) x, float(M) g) -> (dA, dx) {
    dA(m, k) = 2 * g(m) * x(k)
    dx(k) +=! 2 * g(m) * A(m, k)
}
"""
BRIEF = dict(generations=1, pop_size=2)
PROTOBUF = b"\n\x8a\x01\n\x02mv\x12\x06\x08\x03\x08\x04"


@pytest.fixture
def inputs(device):
    return torch.arange(12.0, device=device).view(3, 4), torch.ones(4, device=device)


@pytest.fixture(autouse=True)
def fresh_switches(monkeypatch):
    monkeypatch.setattr(switches, "enabled", set())
    monkeypatch.setattr(switches, "_has_warned", set())


def test_the_core_imports_neither_this_nor_pytorch():
    script = """
        import sys, tcjit, tcjit.cli.main, tcjit.tune.training
        tcjit.define("def f(float x) -> y { y = x * x }").grad()
        print([name for name in sys.modules if name.startswith(("torch", "tcjit.compat"))])"""
    assert run_python("-c", script).strip() == "[]"


def test_units(inputs):
    unit, out = tc.define(LANG, name="mv", unheard_of=1), torch.zeros(3, device=inputs[0].device)
    assert unit(*inputs, name="both", options=tc.Options("mlp")).tolist() == [6, 22, 38]
    assert unit(*inputs, outputs=out, options="naive", cache="missing") is out and out.tolist() == [6, 22, 38]
    results = tc.define(LANG)(*inputs, name="both")
    assert type(results) is list and results[1].tolist() == [6, 22, 38]
    with pytest.raises(tcjit.ShapeError):
        unit(*inputs, outputs=[out[:2]])
    scale = tc.define(tc.database["scale"]["lang"], name="scale", constants={"s": 2})
    assert scale(inputs[0])[0].tolist() == [0, 2, 4, 6]


def test_training(inputs):
    a, x = (each.requires_grad_() for each in inputs)
    unit = tc.define(LANG, name="both", training=True, backward="twice")
    _, y = unit(a, x, options=[tc.Options("mlp"), "naive"], reorder_function=lambda gradients: gradients[1:])
    y.backward(torch.ones_like(y))
    assert x.grad.tolist() == (2 * a.sum(0)).tolist()
    y = tc.define(LANG, name="mv", training=True)(a, x, outputs=torch.empty_like(y))
    assert torch.autograd.grad(y, x, torch.ones_like(y))[0].tolist() == a.sum(0).tolist()


@pytest.mark.graph
def test_tuning_a_unit_with_a_cache(inputs, tmp_path, own_cache):
    prefix, unit = str(tmp_path / "mv.tc"), tc.define(LANG, name="mv", training=True, backward="twice")
    Path(f"{prefix}_backward.options").write_bytes(PROTOBUF)
    with pytest.warns(tcjit.TuningWarning, match="own compiler"):
        settings = tc.small_sizes_autotuner_settings | BRIEF
        forward, backward = unit.autotune(*inputs, cache=prefix, options=tc.Options("mlp").tile([2]), **settings)
    assert [each.tuned[0].name for each in (forward, backward)] == ["mv", "twice"]
    assert Path(f"{prefix}_backward.options").read_bytes() == PROTOBUF
    assert "def compute" in Path(f"{prefix}.cuda").read_text()
    tc.decode(f"{prefix}.options")
    assert "name: mv" in Path(f"{prefix}.options.decoded").read_text()
    tuner = tc.TcAutotuner(LANG, **BRIEF)
    assert tuner.load(prefix, "mv", inputs).tuned == tuner.load(prefix, "mv", inputs, 5)[0].tuned == forward.tuned
    assert tc.define(LANG, name="mv")(*inputs, cache=prefix).tolist() == [6, 22, 38]
    assert tuner.tune_and_store("mv", [(3, 4), (4,)], tc.Options("mlp")).tuned[0].name == "mv"


@pytest.mark.graph
def test_the_tuner_binding(inputs, tmp_path, own_cache):
    tuner, prefix = tc.autotuner.ATenAutotuner(LANG), str(tmp_path / "mv")
    tuner.pop_size(2), tuner.generations(1), tuner.threads(1)
    assert tuner.load(prefix, "mv", list(inputs), 1) == []
    best = tuner.tune(prefix, "mv", list(inputs), tc.Options("mlp"), [tc.Options("mlp")])
    assert [each.tuned for each in tuner.load(prefix, "mv", list(inputs), 3)] == [best.tuned]
    assert tc.define(LANG, name="mv")(*inputs, options=best).tolist() == [6, 22, 38]


def test_compilation_unit(inputs):
    unit = tc.TcCompilationUnit()
    unit.define(LANG)
    handle = unit.compile("mv", list(inputs), options="mlp")
    for [result] in (unit.run(handle, "mv", inputs), unit.compile_and_run("mv", inputs)):
        assert result.tolist() == [6, 22, 38]
    with pytest.raises(tcjit.ArgumentError, match="not a handle"):
        unit.run(handle, "both", inputs)


def test_master(inputs):
    asked, out = [], torch.zeros(3, device=inputs[0].device)
    functions = tc.define(LANG, lambda *call: asked.append(call[1]) or tc.make_naive_options_factory()(*call))
    assert functions.mv(*inputs, outputs=(out,)) is out
    tc.assert_almost_equal(functions("mv", *inputs, unchecked=True), inputs[0].sum(1), *inputs, operations=4)
    assert type(functions.both(*inputs)) is tuple and asked == ["mv", "both"]
    with pytest.raises(AssertionError, match="difference is 1"):
        tc.assert_almost_equal(out, out + 1, *inputs)
    with pytest.raises(tcjit.OptionsError, match="no options"):
        tc.define(LANG, tc.make_load_from_cache_options_factory("missing")).mv(*inputs)

    a, x = inputs[0], inputs[1].clone().requires_grad_()
    tc.make_autograd(functions.mv, functions.twice)(a, x).backward(torch.ones_like(out))
    assert x.grad.tolist() == (2 * a.sum(0)).tolist()


def test_executors(inputs):
    executor, cache = tc.compile(LANG, "mv", "naive", *inputs), tclib.CompilationCache(LANG)
    with pytest.raises(tcjit.ShapeError, match="was compiled for"):
        executor(inputs[0][:2], inputs[1])
    assert not cache.is_compiled("mv", inputs) and tclib.parse_defs(LANG) == ["mv", "both", "twice"]
    cache.compile("mv", inputs, tclib.MappingOptions("naive"))
    cache.unchecked_run("mv", inputs, outputs := tuple(cache.alloc_outputs("mv", inputs)))
    for result in (executor(*inputs), outputs[0], tclib.compile(LANG, "mv", inputs, "naive").run(inputs)):
        assert result.tolist() == [6, 22, 38]


@pytest.mark.graph
def test_tuning_as_on_master(inputs, tmp_path, own_cache):
    (file := tmp_path / "cache.bin").touch()
    config = tc.TunerConfig().generations(1).pop_size(2).threads(64).tuner_min_launch_total_threads(1 << 30)
    keywords = dict(tuner_config=config, cache_filename=str(file))
    for wrong in ({}, dict(starting_options="naive"), dict(load_from_cache=True)):
        with pytest.raises(AssertionError):
            tc.autotune(LANG, "mv", *inputs, **keywords, **wrong)
    factory = tc.make_autotuned_options_factory("naive", config, str(file), False, True)
    assert tc.define(LANG, factory).mv(*inputs).tolist() == [6, 22, 38]
    [stored] = tc.MappingOptionsCache(str(file)).load(LANG, "mv", inputs, 10)
    assert tc.MappingOptionsCache(str(file)).load(LANG, "both", inputs, 10) == []
    assert tc.Tuner(LANG).tune("mv", inputs, stored, tc.TunerConfig().generations(0)) is stored
    assert tc.autotune_and_compile(LANG, "mv", *inputs, load_from_cache=True, **keywords)(*inputs).tolist() == [
        6,
        22,
        38,
    ]


def test_mapping_options_shape_the_kernel():
    matmul = tcjit.define(tc.database["matmul"]["lang"])
    plan = plan_for(matmul, [(256, 256)] * 2, H100)

    def kernel(options):
        return plan.lower(follow(options.hints, plan, {}))[0]

    assert kernel(Options().mapToThreads([32, 4]).tile([16, 64])).thread.extent == 128
    assert kernel(Options().mapToThreads(32, 4).tile(16, 64)).block.extent == 16 * 4
    assert kernel(Options().mapToThreads([32, 4]).tile([4, 32]).mapToBlocks([4, 8])).block.extent <= 32
    assert kernel(Options().mapToThreads([16, 16]).useSharedMemory(False)).shared_bytes == 0
    assert kernel(Options().mapToThreads([16, 16]).maxSharedMemory(64)).shared_bytes <= 64
    assert kernel(Options().mapToThreads([16, 16]).usePrivateMemory(False)).block.extent == 16 * 16


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        ("(float(M, K) a, float(K, N) b) -> y { y(m, n) +=! a(m, k) * b(k, n) }", [(4096, 4096)] * 2),
        ("(half(M, K) a, half(K, N) b) -> y { y(m, n) +=! a(m, k) * b(k, n) }", [(4096, 4096)] * 2),
        ("(float(M, K) a) -> y { y(k) +=! a(m, k) }", [(1 << 16, 4096)]),
        ("(float(M) a) -> y { y(i) = 0.0 where i in 0:9999  y(m % 9999) += a(m) }", [(1 << 24,)]),
    ],
)
def test_no_launch_has_more_blocks_than_map_to_blocks_allows(body, shapes):
    plan = plan_for(tcjit.define(f"def f{body}"), shapes, H100)
    kernels = plan.lower(follow(Options().mapToBlocks([3, 2]).hints, plan, {}))
    assert max(kernel.block.extent for kernel in kernels) == 6


def test_blocks_loop_over_the_tiles_that_are_left(device):
    a = np.arange(300 * 70, dtype=np.float32).reshape(300, 70) % 7
    given = [tcjit.to_device(each) if device == "cuda" else each for each in (a, a.T)]
    options = Options().mapToThreads([8, 4]).tile([16, 16]).mapToBlocks([5])
    product = tc.define(tc.database["matmul"]["lang"], name="matmul")(*given, options=options)
    np.testing.assert_array_equal(tcjit.to_numpy(product), a @ a.T)


def test_options_that_do_not_fit_still_run(inputs):
    options = tc.Options("conv").mapToThreads([4, 16, 4]).mapToBlocks([1]).tile([4, 0, 8, 8]).unroll(128)
    assert tc.define(LANG, name="both")(*inputs, options=options)[1].tolist() == [6, 22, 38]
    assert Options(options.serialize()) == pickle.loads(pickle.dumps(options)) == copy.deepcopy(options) != Options()
    assert "tile([4, 0, 8, 8])" in str(options) and tc.tc.Options is Options
    with pytest.raises(tcjit.OptionsError, match="1024"):
        options.mapToThreads([64, 64])


@pytest.mark.parametrize(
    "ignored",
    [
        lambda: tc.Options().scheduleFusionStrategy("Max").tile([1]),
        lambda: tc.TunerConfig().stderrthreshold(0).pop_size(2),
        lambda: tc.llvm_flags("-O3"),
        lambda: tc.GlobalDebugInit(["tc", "--debug_halide=true"]),
    ],
)
def test_what_has_no_meaning_warns_once(ignored):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ignored(), ignored()
    assert ["is ignored" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize(
    "refused",
    [
        lambda: tc.define(LANG, name="mv", inject_kernel="k", cuda_code="..."),
        lambda: tc.TcCompilationUnit().manual_cuda_injection("mv"),
        tc.ATenCompilationUnit,
    ],
)
def test_what_cannot_be_done_is_refused(refused):
    with pytest.raises(tcjit.ArgumentError, match=r"CUDA C|binding"):
        refused()


def test_dumps(capsys):
    unit, inputs = tc.define(LANG, name="mv"), (torch.ones(3, 4), torch.ones(4))
    tc.GlobalDebugInit(["--dump_cuda=true"])
    unit(*inputs), unit(*inputs)
    assert capsys.readouterr().out.count("def compute") == 1
    tc.dump_cuda(False), tc.debug_lang(True), tc.dump_ptx(True), tc.logtostderr(True)
    unit(*inputs)
    printed = capsys.readouterr().err
    assert "# y: float32[3]" in printed and ".entry" in printed and "def compute" not in printed


def test_dumped_ptx_has_the_kernels_that_the_pins_name(capsys):
    text = "def f(float(N,D,K) X) -> (A, B) { S(n,d) +=! X(n,d,k)  A(n) +=! S(n,d)  B(d) +=! S(n,d) }"
    pins = {"schedule": {"fuse": False}}
    tc.dump_ptx(True)
    a, b = tc.define(text, name="f")(torch.ones(6, 10, 40), options=pins)
    assert capsys.readouterr().out.count(".entry") == 3
    assert a.tolist() == [400] * 6 and b.tolist() == [240] * 10


def test_the_decorator_works_here_too():
    @tc.define
    def double(X):
        """Y(i) = 2 * X(i)"""

    assert isinstance(double, tcjit.Kernel)
