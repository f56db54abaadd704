import math
import random
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import tcjit as tc
from benchmarks.tuner.replay import RECORDINGS, Recording
from tcjit.codegen.planner.pins import Pins
from tcjit.codegen.schedule import Schedule
from tcjit.tune.measure.random_inputs import random_inputs
from tcjit.tune.search.genetic import GeneticSearch, Settings
from tcjit.tune.search.portfolio import Portfolio
from tcjit.tune.task import Task
from tests.harness.cases import H100, bind, plan_for
from tests.harness.examples import ROOT

FAMILY = plan_for(tc.load(ROOT / "examples/matmul.tc"), [(1024, 1024)] * 2, H100).families["C"]
IDEAL = {("threads", "m"): 8, ("threads", "n"): 32, ("repeat", "k"): 8, ("width", "m"): 4, ("width", "n"): 2}


def distance(schedule):
    return 1 + sum(abs(math.log2(schedule[path] / ideal)) for path, ideal in IDEAL.items())


def explore(count, seed=0, pins=None, family=FAMILY):
    pins = Schedule(pins)
    search, tried = GeneticSearch(family, [family.repair(pins)], pins, Settings(seed=seed)), []
    while len(tried) < count and (schedule := next(search.untried(), None)) is not None:
        tried.append(schedule)
        search.tell(schedule, distance(schedule) if family is FAMILY else 1)
    return search, tried


@pytest.mark.parametrize("seed", range(3))
def test_it_climbs_from_the_plainest_schedule(seed):
    search, tried = explore(300, seed)
    assert len(set(tried)) == 300
    assert (distance(tried[0]), search.best_us) == (15, 1)


def test_a_seed_repeats_the_search_and_the_users_random_stream_is_untouched():
    before = random.getstate()
    assert explore(50, seed=3)[1] == explore(50, seed=3)[1] != explore(50, seed=4)[1]
    assert random.getstate() == before


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_on_recorded_timings_it_needs_at_most_half_of_what_random_search_needs(path):
    space = Recording(path)
    assert len(space.times_us) > 900
    assert space.needed(space.genetic) <= min(100, space.needed(space.shuffled) / 2)
    first, again, other = (list(islice(space.genetic(seed), 40)) for seed in (1, 1, 2))
    assert first == again != other


def test_pinned_knobs_never_move():
    assert {schedule["width", "m"] for schedule in explore(100, pins={("width", "m"): 2})[1]} == {2}


def test_a_small_space_runs_out():
    [family] = plan_for(tc.define("def f(float(N) x) -> y { y(i) = x(i) }"), [(2,)], H100).families.values()
    assert 4 <= len(explore(1000, family=family)[1]) < 100


@pytest.mark.parametrize(
    ("subscript", "lowest", "highest"),
    [("at(i)", 0, 49), ("at(i) + k", 0, 47), ("2 * at(i) - 4", 2, 26), ("int32(spot(i))", None, None)],
)
def test_random_indices_fill_the_valid_range(subscript, lowest, highest):
    source = f"def f(float(N) x, int32(M) at, float(M) spot) -> y {{ y(i) +=! x({subscript}) where k in 0:3 }}"
    kernel = tc.define(source)
    inputs = random_inputs(bind(kernel, [(50,), (2000,), (2000,)]), {}, np.random.default_rng(0))
    values = inputs["spot" if lowest is None else "at"]
    assert (values.min(), values.max()) == ((0, 49) if lowest is None else (lowest, highest))


@pytest.mark.parametrize("least_threads", [1 << 14, 1 << 30])
def test_candidates_with_too_few_threads_are_skipped_but_never_the_default(least_threads):
    plan = plan_for(tc.define("def f(float(N) x) -> y { y(i) = 2 * x(i) }"), [(1 << 15,)], H100)
    lines = Portfolio(Task([], Pins(plan, {}), False, {}, [], Path()), Settings(least_threads=least_threads))
    assert lines.by_name["y"].required == [lines.default["y"]]
    proposal = lines.propose(lambda: True)
    if least_threads > 1 << 15:
        assert proposal is None
    else:
        [kernel] = plan.families["y"].lower(proposal[1])
        assert kernel.block.extent * kernel.thread.extent >= least_threads
