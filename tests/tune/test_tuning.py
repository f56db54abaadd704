import contextlib
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.schedule import Schedule
from tcjit.runtime.binaries.build import compile_plan
from tcjit.runtime.cpu.launch import cpu_model
from tcjit.runtime.cuda.device import gpu_count
from tcjit.tune.measure import fixture
from tcjit.tune.measure.runner import Runner, WrongAnswer
from tcjit.tune.workers import measure_pool
from tests.harness.cases import assert_matches_reference, choose, plan_for
from tests.harness.examples import ROOT
from tests.harness.processes import environment, run_python
from tests.harness.tuning import example, outcomes, sabotage

pytestmark = [pytest.mark.usefixtures("own_cache"), pytest.mark.graph]
QUICK = {"pop_size": 4, "generations": 2, "threads": 2}
UNSPLIT = {"schedule": {"split": 1}}


def test_tuning_stores_a_winner_that_later_calls_and_processes_use(device, tmp_path, own_cache):
    kernel, rng = tc.load(ROOT / "examples/matmul.tc"), np.random.default_rng(0)
    a, b = rng.random((96, 80), np.float32).T, rng.random((96, 72), np.float32)
    saved = a.copy(), b.copy()
    gpus = {"gpus": "0,0"} if device == "cuda" else {}
    best = kernel.autotune(a, b, options=tc.Options("conv"), cache=tmp_path / "f.tc", **QUICK, **gpus)

    [winner] = best.tuned
    assert 0 < winner.best_us <= winner.default_us
    assert winner.problem.target == device
    assert tc.Options.load(tmp_path / "f.tc.yaml").tuned == best.tuned
    assert not (tmp_path / "f.tc").exists()
    assert not best.schedule
    np.testing.assert_equal((a, b), saved)
    np.testing.assert_allclose(kernel(a, b, device=device), a @ b, rtol=1e-4)
    shown = run_python(
        "-m", "tcjit", "show", ROOT / "examples/matmul.tc", "--size", "M=80,K=96,N=72", "--target", device
    )
    assert "The tuned schedule" in shown


@pytest.mark.parametrize("name", ["softmax", "embedding_bag"])
def test_fused_programs_and_gathers_from_shapes_alone(name, device):
    kernel, inputs = example(name)
    kernel.autotune(*(each.shape for each in inputs), gpus=0 if device == "cuda" else None, **QUICK)
    assert_matches_reference(kernel, inputs, kernel(*inputs, device=device))


def test_a_scatter_with_a_dynamic_size_is_tuned_for_its_whole_bucket(device):
    source = "def count(int32(N) ids, float(N) w, int32 K) -> (float(K) h) { h(ids(n)) +=! w(n) }"
    kernel, rng = tc.define(source, dynamic="N"), np.random.default_rng(0)
    [outcome] = outcomes(kernel, [(1000,), (1000,), 17], candidates=5, gpus=0 if device == "cuda" else None)
    assert (outcome.measured >= 5, outcome.failures) == (True, {})
    ids, w = rng.integers(17, size=700, dtype=np.int32), rng.random(700, np.float32)
    np.testing.assert_allclose(kernel(ids, w, 17, device=device), np.bincount(ids, w, 17), rtol=1e-5)


@pytest.mark.gpu
def test_inputs_on_one_gpu_tune_on_all_of_them():
    kernel, inputs = example("embedding_bag")
    on_last = [tc.to_device(each, gpu_count() - 1) for each in inputs]
    [outcome] = outcomes(kernel, on_last, gpus="all", **QUICK)
    assert outcome.measured >= 4
    assert not outcome.failures
    assert_matches_reference(kernel, inputs, kernel(*on_last))


@pytest.mark.gpu
def test_the_call_as_upstream_users_wrote_it_from_a_script_with_no_guard_after_cuda_has_started(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "script.py").write_text("""
import torch
import tcjit as tc
f = tc.define("def f(float(B, L, H) x, float(L) w, int32(P, Q) idx) -> y { y(b, p, h) +=! x(b, idx(p, q), h) * w(idx(p, q)) }")
x, w, idx = torch.randn(4, 32, 100).cuda(), torch.randn(32).cuda(), torch.randint(32, (8, 3)).int().cuda()
f.autotune(x, w, idx, options=tc.Options("conv"), cache="function.tc", pop_size=10, generations=2, gpus="0,0", threads=15)
torch.testing.assert_close(f(x, w, idx), (x[:, idx] * w[idx][:, :, None]).sum(2))
print("once")""")  # noqa: E501
    assert run_python("script.py", cwd=tmp_path) == "once\n"
    assert tc.Options.load(tmp_path / "function.tc.yaml").tuned


def before_the_first_store(line):
    return lambda source: re.sub(r"(?m)^( +)(?=C\[|store\w*\(C\b)", rf"\1{line}\n\1", source, count=1)


@pytest.mark.parametrize(
    ("change", "on_cpu", "on_gpu"),
    [
        (lambda source: source.replace("float32(0.0)", "float32(1.0)"), *["wrong answer"] * 2),
        (before_the_first_store("if block == 0: return"), *["wrong answer"] * 2),
        (lambda source: source.replace("def ", "fed "), *["did not compile"] * 2),
        (before_the_first_store("C[2**45] = 1"), "crashed", "device fault"),
        (before_the_first_store("while A[0] < 2: C[0] += A[0]"), *["hung"] * 2),
    ],
    ids=["value", "unwritten", "syntax", "address", "hang"],
)
def test_a_broken_candidate_is_recorded_and_never_wins(change, on_cpu, on_gpu, device, monkeypatch, recwarn):
    kernel, inputs = example("matmul")
    cause, inputs = (on_cpu, inputs) if device == "cpu" else (on_gpu, list(map(tc.to_device, inputs)))
    monkeypatch.setattr(measure_pool, "_MIN_PATIENCE_S", 1 if cause == "hung" else 60)
    sabotage(monkeypatch, change)
    [outcome] = outcomes(kernel, inputs, UNSPLIT, candidates=4)
    assert (outcome.measured, outcome.failures) == (3, {cause: 1})
    assert [record.schedule for record in outcome.records if record.cause] != [outcome.best.choice["C"]]
    assert_matches_reference(kernel, list(map(tc.to_numpy, inputs)), kernel(*inputs))
    assert ["a bug in tcjit" in str(each.message) for each in recwarn] == [True] * (cause == "wrong answer")


def test_a_workspace_that_does_not_fit_is_out_of_memory(device, monkeypatch):
    measure = measure_pool.MeasurePool.measure

    def greedy(self, trial, best_us, is_default):
        recipe = trial.recipe if is_default else replace(trial.recipe, workspace_bytes=1 << 50)
        return measure(self, replace(trial, recipe=recipe), best_us, is_default)

    monkeypatch.setattr(measure_pool.MeasurePool, "measure", greedy)
    [outcome] = outcomes(*example("matmul"), candidates=3, gpus=0 if device == "cuda" else None)
    assert (outcome.measured, outcome.failures) == (1, {"out of memory": 2})


def test_a_wrong_answer_leaves_a_script_that_reproduces_it(monkeypatch):
    @tc.define(dynamic="at.0")
    def pick(x, at):
        """y(i, j) = x(at(i), j) * 3"""

    sabotage(monkeypatch, lambda source: source.replace("3.0", "4.0"))
    with pytest.warns(tc.TuningWarning, match=r"because (y.*)\. That is a bug") as caught:
        pick.autotune(np.ones((8, 20), np.float32).T, np.int64([19, 2, 7]), pop_size=2, generations=1)
    detail, script = re.search(r"because (.*)\. That is .*: (.*)", str(caught[0].message)).groups()
    assert "passes" in run_python(script)
    with_the_bug = f"""if True:
        import runpy
        from tcjit.runtime.binaries import build as compiler
        print_right = compiler.to_source
        compiler.to_source = lambda *arguments: print_right(*arguments).replace("3.0", "4.0")
        runpy.run_path({script!r})"""
    failed = subprocess.run([sys.executable, "-c", with_the_bug], env=environment(), capture_output=True, text=True)
    assert f"WrongAnswer: {detail}" in failed.stderr


@pytest.mark.parametrize(("dtype", "length", "dropped"), [("half", 32768, 0), ("half", 8, 1), ("float", 100, 1)])
def test_the_tolerance_allows_reordering_and_not_a_dropped_term(dtype, length, dropped):
    source = f"def f({dtype}(R, N) x) -> y {{{{ y(r) +=! x(r, n) where n in 0:N - {{}} }}}}"
    whole, partial = (tc.define(source.format(count)) for count in (0, dropped))
    reordered = {"split": min(length // 8, 64), "width": {"n": 4}}
    runner = Runner(None)
    runner.load(fixture.make_fixture(plan_for(whole, [(16, length)], cpu_model()), lambda names: {}, seed=0)[0])
    plan = plan_for(partial, [(16, length)], cpu_model())
    with pytest.raises(WrongAnswer) if dropped else contextlib.nullcontext():
        runner.check(compile_plan(plan, choose(plan, Schedule.from_nested(reordered)), False, None), None)


def test_inputs_whose_elements_share_memory():
    windows = np.lib.stride_tricks.sliding_window_view(np.ones(40, np.float32), 9)
    inputs = windows, np.broadcast_to(np.ones(7, np.float32), (9, 7))
    [outcome] = outcomes(example("matmul")[0], inputs, candidates=4)
    assert (outcome.measured, outcome.failures) == (4, {})


def test_a_hasty_or_pinned_run_does_not_displace_a_better_winner():
    kernel, shapes = example("matmul")[0], [(128, 128)] * 2
    good = kernel.source(*shapes)
    slow = {"schedule": {"width": {"m": 1, "n": 1, "k": 1}}}
    kernel.autotune(*shapes, budget=0.01, options=slow)
    assert example("matmul")[0].source(*shapes) == good

    [winner] = example("matmul")[0].autotune(*shapes, budget=0.01).tuned
    earlier = tc.Options()
    earlier.tuned = [replace(winner, schedules={"C": winner.schedules["C"] | {("repeat", "k"): 2}})]
    [outcome] = outcomes(example("matmul")[0], shapes, earlier, budget=0.01)
    assert earlier.tuned[0].schedules["C"] in [record.schedule for record in outcome.records]


def test_a_program_too_large_for_the_reference_is_compared_with_its_default(monkeypatch):
    monkeypatch.setattr(fixture, "_MAX_TERMS", 0)
    [outcome] = outcomes(*example("matmul"), candidates=4)
    assert (outcome.has_reference, outcome.measured, outcome.failures) == (False, 4, {})


def test_the_callers_bad_indices_are_their_own_error():
    kernel, (table, ids) = example("embedding_bag")
    with pytest.raises(IndexError, match="'Table' is out of range"):
        kernel.autotune(table, ids + 1000, **QUICK)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [({"popsize": 3}, "did you mean 'pop_size'"), ({"budget": 0}, "above 0"), ({"gpus": "a,b"}, "GPU numbers")],
)
def test_bad_keywords(keywords, words):
    with pytest.raises(tc.OptionsError, match=words):
        example("matmul")[0].autotune((2, 2), (2, 2), **keywords)
