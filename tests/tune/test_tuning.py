import os
import time
from dataclasses import replace

import numpy as np
import pytest

import tcjit as tc
from tcjit.autotuning import autotune
from tcjit.runtime.compiler import job_for
from tcjit.runtime.gpu import gpu_count
from tcjit.runtime.toolchain import Job
from tcjit.tune import lab, session
from tcjit.tune.workers import Failure, Worker
from tests.support.cases import assert_matches_reference
from tests.support.examples import ROOT, small_example
from tests.support.processes import run_python

pytestmark = [pytest.mark.usefixtures("own_cache"), pytest.mark.graph]
QUICK = {"pop_size": 4, "generations": 2, "threads": 2}


def example(name):
    return small_example(ROOT / f"examples/{name}.tc")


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


@pytest.mark.gpu
def test_inputs_on_one_gpu_tune_on_all_of_them():
    kernel, inputs = example("embedding_bag")
    on_last = [tc.to_device(each, gpu_count() - 1) for each in inputs]
    [outcome] = autotune(kernel, on_last, None, None, False, QUICK | {"gpus": "all"}).outcomes
    assert outcome.measured >= 4
    assert not outcome.failures
    assert_matches_reference(kernel, inputs, kernel(*on_last))


def test_tuning_on_several_gpus_sends_workers_data_and_never_pointers(fake_cuda, monkeypatch):
    kernel, inputs = example("embedding_bag")
    setups = []

    def record(self, greeting, descriptors=()):
        if greeting[0] == "setup":
            setup = greeting[1]
            ids = setup.inputs[1]
            setups.append((setup.ordinal, os.pread(setup.descriptor, ids.nbytes, ids.start)))

    def stop(self):
        raise KeyboardInterrupt

    for method, replacement in {"__init__": record, "close": id, "stop": id}.items():
        monkeypatch.setattr(Worker, method, lambda *arguments, replacement=replacement: replacement(*arguments))
    monkeypatch.setattr(session._Session, "_search", stop)
    with pytest.raises(KeyboardInterrupt):
        kernel.autotune(*(tc.to_device(each, 1) for each in inputs), gpus="0,1")
    assert setups == [(0, inputs[1].tobytes()), (1, inputs[1].tobytes())]
    assert fake_cuda.opened == {1}


def test_a_gpu_that_does_not_exist_is_refused_before_any_work(fake_cuda):
    kernel, inputs = example("matmul")
    with pytest.raises(tc.DeviceError, match="there is no GPU 3"):
        kernel.autotune(*inputs, gpus=[0, 3])
    assert not fake_cuda.opened


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (" * B_regs", " - B_regs", "wrong answer"),
        ("  C[", "  if block > 99: C[", "wrong answer"),
        ("def ", "fed ", "did not compile"),
        ("  C[", "  C[2**50 + ", "crashed"),
    ],
)
def test_a_broken_candidate_is_recorded_and_never_wins(old, new, cause, monkeypatch, own_cache, recwarn):
    kernel, inputs = example("matmul")
    default = kernel.source(*inputs)

    def sabotaged(*arguments):
        job = job_for(*arguments)
        return job if job.source == default or "combine" in job.source else Job(job.source.replace(old, new), None)

    monkeypatch.setattr(session, "job_for", sabotaged)
    pins = {"schedule": {"split": 1}}
    [outcome] = autotune(kernel, inputs, pins, None, False, QUICK | {"generations": 1}).outcomes
    assert set(outcome.failures) == {cause}
    assert kernel.source(*inputs) == default
    if cause == "wrong answer":
        assert "a bug in tcjit" in str(recwarn.pop(tc.TuningWarning).message)
        assert tc.Options.load(next(own_cache.glob("bugs/*.yaml"))).schedule["C"]


def test_inputs_whose_elements_share_memory():
    windows = np.lib.stride_tricks.sliding_window_view(np.ones(40, np.float32), 9)
    inputs = windows, np.broadcast_to(np.ones(7, np.float32), (9, 7))
    [outcome] = autotune(example("matmul")[0], inputs, None, None, False, QUICK | {"generations": 1}).outcomes
    assert (outcome.measured, outcome.failures) == (4, {})


def test_a_hasty_or_pinned_run_does_not_displace_a_better_winner(monkeypatch):
    kernel, shapes = example("matmul")[0], [(128, 128)] * 2
    good = kernel.source(*shapes)
    slow = {"schedule": {"width": {"m": 1, "n": 1, "k": 1}}}
    kernel.autotune(*shapes, budget=0.01, options=slow)
    assert example("matmul")[0].source(*shapes) == good

    [winner] = example("matmul")[0].autotune(*shapes, budget=0.01).tuned
    measured, measure = [], session.Lab.measure
    monkeypatch.setattr(session.Lab, "measure", lambda *given: measured.append(given[1].choice) or measure(*given))
    earlier = tc.Options()
    earlier.tuned = [replace(winner, schedules={"C": winner.schedules["C"] | {("repeat", "k"): 2}})]
    example("matmul")[0].autotune(*shapes, budget=0.01, options=earlier)
    assert earlier.tuned[0].schedules in measured


def test_a_program_too_large_for_the_reference_is_compared_with_its_default(monkeypatch):
    monkeypatch.setattr(lab, "_MOST_TERMS", 0)
    [outcome] = autotune(*example("matmul"), None, None, False, QUICK | {"generations": 1}).outcomes
    assert (outcome.has_reference, outcome.measured, outcome.failures) == (False, 4, {})


def test_ctrl_c_keeps_the_best_so_far(monkeypatch):
    kernel, inputs = example("matmul")
    collect = session._Session._collect

    def interrupt_once_measured(self, timeout_s):
        collect(self, timeout_s)
        if np.isfinite(self._default_us()):
            raise KeyboardInterrupt

    monkeypatch.setattr(session._Session, "_collect", interrupt_once_measured)
    tuned = autotune(kernel, inputs, None, None, False, {"budget": 600, "threads": 2})
    assert tuned.outcomes[0].interrupted
    assert tc.Options.load(tuned.stored_at).tuned == tuned.options.tuned


def test_the_callers_bad_indices_are_their_own_error():
    kernel, (table, ids) = example("embedding_bag")
    with pytest.raises(IndexError, match="'Table' is out of range"):
        kernel.autotune(table, ids + 1000, **QUICK)


def test_a_worker_that_does_not_answer_is_replaced():
    worker = Worker(("warm_up", None))
    try:
        with pytest.raises(Failure, match="timeout"):
            worker.ask("build", Job("import time; time.sleep(60)", None), timeout_s=0.2)
        assert worker.ask("build", Job("def KERNEL(): pass", None), timeout_s=60).code
    finally:
        worker.close()


def test_workers_exit_when_their_parent_is_killed():
    script = """
        import os
        from tcjit.tune.workers import Worker
        print(Worker(("warm_up", None))._process.pid, flush=True)
        os._exit(0)"""
    status = f"/proc/{int(run_python('-c', script))}/stat"

    def is_running():
        try:
            with open(status) as file:
                return file.read().split()[2] != "Z"
        except OSError:
            return False

    for _ in range(600):
        if not is_running():
            break
        time.sleep(0.1)
    assert not is_running()


@pytest.mark.parametrize(
    ("keywords", "words"),
    [({"popsize": 3}, "did you mean 'pop_size'"), ({"budget": 0}, "above 0"), ({"gpus": "a,b"}, "GPU numbers")],
)
def test_bad_keywords(keywords, words):
    with pytest.raises(tc.OptionsError, match=words):
        example("matmul")[0].autotune((2, 2), (2, 2), **keywords)
