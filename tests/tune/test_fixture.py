"""What candidates are timed and checked on, and what the reference may cost."""

import contextlib
import time

import numpy as np
import pytest

import tcjit as tc
from tcjit.cli.main import main
from tcjit.lang.reference import evaluator
from tcjit.runtime.binaries.build import compile_plan
from tcjit.runtime.cpu.launch import cpu_model
from tcjit.tune import tuner
from tcjit.tune.measure import fixture, random_inputs
from tcjit.tune.measure.runner import Runner, Trial, WrongAnswer
from tcjit.tune.report import progress
from tests.harness.cases import bind, choose, plan_for
from tests.harness.tuning import example, outcomes, sabotage

pytestmark = pytest.mark.usefixtures("own_cache")

MASKED = "def f(float(R, N) x, int32(R) length, bool(N) on) -> y { y(r) +=! n < length(r) && on(n) ? x(r, n) : 0.0 }"
SHAPES = [(16, 64), (16,), (64,)]
ONE = {"pop_size": 1, "generations": 1, "threads": 1}


def runner_for(source, shapes, **given):
    runner, plan = Runner(None), plan_for(tc.define(source), shapes, cpu_model())
    runner.load(fixture.make_fixture(plan, lambda names: {key: given[key] for key in given if key in names}, seed=0)[0])
    return runner


def recipe_of(source, shapes):
    plan = plan_for(tc.define(source), shapes, cpu_model())
    return compile_plan(plan, choose(plan), False, None)


@pytest.fixture
def timed_inputs(monkeypatch):
    """Of each fixture that is set: bytes, or numbers."""
    seen = []

    def spy(*arguments):
        found = fixture.make_fixture(*arguments)
        seen.append([each.memory.tobytes() if hasattr(each, "memory") else each for each in found[0].cases[0].inputs])
        return found

    monkeypatch.setattr(tuner, "make_fixture", spy)
    return seen


def test_timing_runs_on_the_callers_lengths_and_masks():
    source = "def f(int32(N) length, bool(N) on) -> y { y(i) = on(i) ? length(i) : 0 }"
    runner = runner_for(source, [(3,), (3,)], length=np.int32([100, 200, 300]), on=np.array([True, False, True]))
    runner.compare([Trial(recipe_of(source, [(3,), (3,)]), slice(None))])
    assert runner._result("y", runner.fixture.cases[0]).tolist() == [100, 0, 300]


@pytest.mark.parametrize(
    ("length", "on", "wrong"),
    [(0, False, "x(r, n) * 2"), (64, True, "(n < 32 ? x(r, n) : 0.0)")],
    ids=["hidden by the caller's data", "hidden by the random data"],
)
def test_a_wrong_kernel_fails_whichever_data_hides_it(length, on, wrong):
    runner = runner_for(
        MASKED, SHAPES, x=np.zeros(SHAPES[0], np.float32), length=np.full(16, length, np.int32), on=np.full(64, on)
    )
    runner.check(recipe_of(MASKED, SHAPES), None)
    with pytest.raises(WrongAnswer):
        runner.check(recipe_of(MASKED.replace("x(r, n)", wrong), SHAPES), None)


@pytest.mark.parametrize("most_terms", [0, 10**6])
def test_indices_that_only_the_callers_mask_hides(most_terms, monkeypatch):
    monkeypatch.setattr(fixture, "_MAX_TERMS", most_terms)
    kernel = tc.define("def f(float(N) x, int32(M) at, bool(M) on) -> y { y(i) = on(i) ? x(at(i)) : 0.0 }")
    at = np.int32([1, -1] * 20)
    [outcome] = outcomes(kernel, [(4,), at, at >= 0], **ONE)
    assert (outcome.measured, outcome.failures) == (1, {})


def test_the_backward_kernel_is_timed_on_the_callers_data_too(timed_inputs):
    source = "def f(float(N) x, int32(N) length, int32 least) -> y { y(i) = length(i) > least ? x(i) * x(i) : 0.0 }"
    length = np.int32([100, 200, 300])
    tc.define(source, training=True).autotune(np.ones(3, np.float32), length, 150, **ONE)
    assert [inputs[1:3] for inputs in timed_inputs] == [[length.tobytes(), 150]] * 2


def test_the_command_times_on_the_data_that_it_is_given(timed_inputs, tmp_path):
    (tmp_path / "f.tc").write_text("def f(int32(N) length, int32 least) -> y { y(i) = length(i) > least }")
    np.save(tmp_path / "length.npy", length := np.int32([100, 200, 300]))
    flags = [
        "--input",
        f"length={tmp_path}/length.npy",
        "--input",
        "least=150",
        "--generations",
        "1",
        "--pop-size",
        "1",
    ]
    with contextlib.suppress(SystemExit):
        main(["tune", str(tmp_path / "f.tc"), *flags, "--generations", "1", "--pop-size", "1"])
    assert timed_inputs == [[length.tobytes(), 150]]


def test_the_reference_of_a_whole_reduction_ends_within_the_budget():
    step = tc.define("""def step(float(N) p, float(N) g, float(N) m, float(N) v) -> (q, a, b) {
        norm +=! g(i) * g(i)
        clipped(i) = g(i) * fmin(rsqrt(norm), 1)
        a(i) = 0.9 * m(i) + 0.1 * clipped(i)
        b(i) = 0.95 * v(i) + 0.05 * clipped(i) * clipped(i)
        q(i) = p(i) - 1e-3 * a(i) / (sqrt(b(i)) + 1e-8) }""")
    [outcome] = outcomes(step, [(2**20,)] * 4, candidates=2, budget=30)
    assert outcome.has_reference


def endless(bound, inputs, wanted, tf32, report):
    while True:
        time.sleep(0.01)
        report(0.9)


def test_a_reference_that_does_not_end_shows_progress_and_gives_way_to_the_default(monkeypatch, capsys):
    monkeypatch.setattr(evaluator, "estimate", endless)
    monkeypatch.setattr(progress, "_LOG_INTERVAL_S", 0.1)
    kernel, inputs = example("matmul")
    assert kernel.autotune(*inputs, budget=1, progress=True).tuned
    assert "computing the reference, 90%" in capsys.readouterr().err


def test_candidates_are_still_checked_when_the_reference_is_given_up(monkeypatch):
    monkeypatch.setattr(evaluator, "estimate", endless)
    monkeypatch.setattr(tuner, "_REFERENCE_SHARE", 0)
    monkeypatch.setattr(fixture, "_MIN_S", 0)
    sabotage(monkeypatch, lambda source: source.replace("3.0", "4.0"))
    kernel = tc.define("def f(float(M, N) x) -> y { y(i, j) = x(i, j) * 3 }")
    with pytest.warns(tc.TuningWarning, match="a bug in tcjit"):
        [outcome] = outcomes(kernel, [(20, 8)], candidates=2, budget=600)
    assert (outcome.has_reference, outcome.failures) == (False, {"wrong answer": 1})


def test_a_slow_reference_takes_a_smaller_sample(monkeypatch):
    estimate = evaluator.estimate

    def slow_if_whole(bound, inputs, wanted, tf32, report):
        if len(wanted["y"][0]) == 4096:
            report(0)
            time.sleep(0.6)
            report(1e-4)
        return estimate(bound, inputs, wanted, tf32, report)

    monkeypatch.setattr(evaluator, "estimate", slow_if_whole)
    plan = plan_for(tc.define("def f(float(N) x) -> y { y(i) = x(i) }"), [(4096,)], cpu_model())
    [case] = fixture.make_fixture(plan, lambda names: {}, 0, time.monotonic() + 600)[0].cases
    assert 2 < case.expected["y"].value.size < 4096


def test_a_slow_start_is_not_taken_for_the_references_pace(monkeypatch):
    estimate = evaluator.estimate

    def importing(bound, inputs, wanted, tf32, report):
        time.sleep(0.6)
        report(1e-4)
        return estimate(bound, inputs, wanted, tf32, report)

    monkeypatch.setattr(evaluator, "estimate", importing)
    plan = plan_for(tc.define("def f(float(N) x) -> y { y(i) = x(i) }"), [(4096,)], cpu_model())
    [case] = fixture.make_fixture(plan, lambda names: {}, 0, time.monotonic() + 600)[0].cases
    assert case.expected["y"].value.size == 4096


def test_long_random_inputs_are_filled_to_their_ends(monkeypatch):
    monkeypatch.setattr(random_inputs, "_PERIOD", 7)
    bound = bind(tc.define("def f(float(M, N) x) -> y { y(i, j) = x(i, j) }"), [(4, 6)])
    x = random_inputs.random_inputs(bound, {}, np.random.default_rng(0))["x"]
    assert len(set(x.flat)) == 7
    np.testing.assert_array_equal(x, np.resize(x.flat[:7], (4, 6)))
