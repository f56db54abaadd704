"""Several GPUs, on a simulated machine."""

import os
import signal
import time
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

import tcjit as tc
from tcjit.runtime.binaries import toolchain
from tcjit.runtime.cuda import driver
from tcjit.tune.task import measured_by_device
from tcjit.tune.workers import compile_pool, measure_pool
from tests.harness.fake_gpus import MATMUL, ONE_LAUNCH, Machine
from tests.harness.processes import still_running, wait_until
from tests.harness.tuning import outcomes, sabotage

SHAPES = [(64, 64)] * 2


@pytest.fixture
def machine(own_cache, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(models, visible=None, **details):
        if visible:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return Machine(str(tmp_path / "log"), list(models), **details).install(monkeypatch)

    return install


def tune(inputs=SHAPES, **settings):
    return outcomes(tc.define(MATMUL), inputs, ONE_LAUNCH, **settings)


def cards(notes):
    return {note["card"] for note in notes}


@pytest.mark.parametrize("count", [2, 8])
def test_every_gpu_measures_on_its_own_copy_of_the_inputs(count, machine):
    box = machine("A" * count, kernel_us=8000)
    [outcome] = tune(gpus="all", candidates=4 * count)
    assert (outcome.measured, outcome.failures) == (4 * count, {})
    assert set(measured_by_device(outcome.records)) == {f"GPU {number}" for number in range(count)}
    assert outcome.best.best_us == pytest.approx(min(record.time_us for record in outcome.records), rel=0.01)

    contexts = box.notes("context")
    assert sorted(note["card"] for note in contexts) == list(range(count))
    assert len({note["pid"] for note in contexts} - {os.getpid()}) == count
    assert list(Counter(note["checksum"] for note in box.notes("upload")).values()) == [count, count]
    assert not still_running(note["pid"] for note in contexts)


def test_a_loop_is_tuned(machine):
    machine("A")
    kernel = tc.define("""def f(float(M, K) A, float(K, N) B) -> (C) { C(m, n) = 0.0 where m in 0:M, n in 0:N
        for k in 0:K { C(m, n) += A(m, k) * B(k, n) } }""")
    [outcome] = outcomes(kernel, SHAPES, {"schedule": {"C.loop": {"split": 1}}}, candidates=6, gpus="0")
    assert (outcome.measured, outcome.failures) == (6, {})


def test_gpus_are_numbered_as_cuda_saw_them_and_the_others_are_left_alone(machine, monkeypatch):
    box = machine("AAAA", visible="3,0,2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")  # too late to count
    tune(gpus="0,2", candidates=6)
    assert cards(box.notes("context")) == cards(box.notes("allocation")) == {3, 2}


def test_a_gpu_that_does_not_exist_is_refused_before_any_work(machine):
    box = machine("AAAA", visible="1,2")
    with pytest.raises(tc.DeviceError, match="there is no GPU 2"):
        tune(gpus=[0, 2])
    assert not box.notes("context")


def test_inputs_on_a_gpu_that_was_not_selected_cost_it_no_memory(machine):
    box, rng = machine("AAA"), np.random.default_rng(0)
    kernel = tc.define("def f(float(N) x, int32(M) at) -> y { y(i) = x(at(i)) }")
    at = np.int32([0, 1, 0, 2, 0, 99, 0, 3])[::-2]
    inputs = [driver.driver().library.array(each, 2) for each in (rng.random(9, np.float32), at)]
    with pytest.raises(tc.IndexOutOfRange):  # the reference saw the caller's indices
        kernel.autotune(*inputs, gpus="0,1")
    assert 2 not in cards(box.notes("allocation"))
    assert {note["pid"] for note in box.notes("context") if note["card"] == 2} == {os.getpid()}


def test_a_slow_gpu_holds_nobody_up(machine):
    machine("AAA", slowness=[40], kernel_us=3000)
    [outcome] = tune(gpus="all", candidates=30)
    counts = measured_by_device(outcome.records)
    assert counts["GPU 0"] < min(counts["GPU 1"], counts["GPU 2"])


def test_a_gpu_with_no_memory_left_drops_out(machine):
    machine("AA", full=[0], kernel_us=5000)
    with pytest.warns(tc.TuningWarning, match="went on without GPU 0: out of memory"):
        [outcome] = tune(gpus="all", candidates=10)
    assert measured_by_device(outcome.records) == {"GPU 1": 10}
    with pytest.raises(tc.OutOfMemory):
        tune(gpus=0)


def test_each_model_gets_its_own_winner_and_they_are_tuned_at_once(machine):
    box = machine("ABA", kernel_us=2000)
    first, second = tune(gpus="all", candidates=16)
    assert set(measured_by_device(second.records)) == {"GPU 1"}
    assert first.best.choice != second.best.choice
    spans = [[note["at"] for note in box.notes("work") if (note["card"] == 1) == is_b] for is_b in (False, True)]
    assert max(map(min, spans)) < min(map(max, spans))
    for ordinal, outcome in enumerate((first, second)):
        arrays = [tc.to_device(np.ones(shape, np.float32), ordinal) for shape in SHAPES]
        assert tc.define(MATMUL).source(*arrays, options=ONE_LAUNCH) == outcome.best.jobs[0].source


def test_two_workers_on_one_card_take_turns(machine):
    box = machine("A", kernel_us=1000)
    tune(gpus="0,0", candidates=12)
    work = sorted(box.notes("work"), key=lambda note: note["at"])
    changes = [(first, second) for first, second in pairwise(work) if first["pid"] != second["pid"]]
    assert changes
    assert all(first["until"] <= second["at"] for first, second in changes)


def test_the_call_as_upstream_users_wrote_it(machine, tmp_path, monkeypatch):
    machine("AAAA")
    monkeypatch.chdir(tmp_path)
    f, (x, w) = tc.define(MATMUL, options=ONE_LAUNCH), np.ones((2, 4, 4), np.float32)
    settings = dict(pop_size=10, generations=3, gpus="0,1,2,3", threads=15)
    best = f.autotune(x, w, options=tc.Options("conv"), cache="function.tc", **settings)
    assert tc.Options.load("function.tc.yaml").tuned == best.tuned


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("compile", "did not compile"),
        ("compiler_crash", "did not compile"),
        ("slow_compile", "did not compile"),
        ("hang", "hung"),
        ("memory", "out of memory"),
        ("address", "device fault"),
        ("kill", "crashed"),
        ("wrong", "wrong answer"),
    ],
)
def test_a_fault_is_recorded_and_the_search_goes_on(fault, cause, machine, monkeypatch, recwarn):
    box = machine("A")
    monkeypatch.setattr(measure_pool, "_MIN_PATIENCE_S", 1 if fault == "hang" else 60)
    monkeypatch.setattr(compile_pool, "_MIN_PATIENCE_S", 1 if fault == "slow_compile" else 60)
    sabotage(monkeypatch, lambda source: f"{source}\n# fault: {fault}")
    [outcome] = tune(gpus=0, candidates=10)
    assert (outcome.measured, outcome.failures) == (9, {cause: 1})
    assert "fault" not in outcome.best.jobs[0].source
    workers = [note["pid"] for note in box.notes("context")]
    assert len(workers) == (1 if "compile" in fault else 2)
    assert not still_running(workers)
    assert [each.category for each in recwarn] == [tc.TuningWarning] * (fault == "wrong")


def test_a_winner_that_fails_its_last_check_gives_way_to_the_default(machine, monkeypatch):
    machine("A")
    sabotage(monkeypatch, lambda source: f"{source}\n# fault: later")
    with pytest.warns(tc.TuningWarning, match="a bug in tcjit"):
        [outcome] = tune(gpus=0, candidates=2)
    assert outcome.failures == {"wrong answer": 1}
    assert (outcome.best.choice, outcome.best.best_us) == (outcome.history[0].choice, outcome.best.default_us)


def test_tuning_works_after_the_fork_servers_have_gone(machine):
    box = machine("A")
    tune(gpus=0, candidates=1)
    [server] = {note["parent"] for note in box.notes("context")}
    os.kill(server, signal.SIGKILL)
    wait_until(lambda: not still_running([server]))
    assert tune(gpus=0, candidates=3)[0].measured == 3


def test_a_pin_that_cannot_run_says_which_limit_it_breaks(machine):
    machine("A")
    with pytest.raises(tc.ScheduleError, match="4096 threads in a block, and the limit is 1024"):
        outcomes(tc.define(MATMUL), [(512, 512)] * 2, {"schedule": {"threads": {"m": 64, "n": 64}}}, 1, gpus=0)


def test_a_hang_does_not_outlast_the_budget(machine, monkeypatch):
    machine("A")
    monkeypatch.setattr(measure_pool, "_MIN_PATIENCE_S", 3600)
    sabotage(monkeypatch, lambda source: f"{source}\n# fault: hang", which=[3])
    started = time.monotonic()
    [outcome] = tune(gpus=0, budget=2)
    assert time.monotonic() - started < 20
    assert outcome.best.best_us <= outcome.best.default_us


def test_a_default_that_cannot_compile_is_explained_by_the_tool_chain(machine, monkeypatch):
    machine("A")
    sabotage(monkeypatch, lambda source: f"{source}\n# fault: compile", which=[0])
    with pytest.raises(tc.TuningError, match=r"did not compile.*the compiler refused"):
        tune(gpus=0)
    monkeypatch.setattr(toolchain, "cuda_version", lambda driver_major: (14, 0))
    with pytest.raises(tc.DeviceError, match=r"the installed tool chain is CUDA 14\.0"):
        tune(gpus=0)


def test_the_search_starts_from_the_winners_at_other_sizes(machine):
    machine("A")
    odd = {"schedule": {"split": 1, "threads": {"m": 3, "n": 5, "k": 1}, "repeat": {"m": 1, "n": 1, "k": 1}}}
    options = tc.define(MATMUL).autotune(*SHAPES, options=odd, gpus=0, pop_size=1, generations=1)
    options.schedule = ONE_LAUNCH["schedule"]
    [outcome] = outcomes(tc.define(MATMUL), [(256, 256)] * 2, options, gpus=0, candidates=2)
    assert not outcome.task.earlier
    assert options.tuned[0].schedules["C"] in [record.schedule for record in outcome.records]
