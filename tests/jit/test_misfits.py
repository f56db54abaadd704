"""Winners for other kernels than a plan has."""

import json

import numpy as np
import pytest

import tcjit as tc
from tcjit.cli.request import Request
from tcjit.cli.show import show
from tcjit.codegen.schedule import Schedule
from tcjit.options.winners import Winner
from tcjit.runtime.cpu.launch import cpu_model
from tests.harness.cases import H100, choose, plan_for

TEXT = "def f(float(N, K) x) -> (y, z) { y(n) +=! x(n, k)  z(k) +=! x(n, k) * y(n) }  # sizes: N=800, K=500"


@pytest.fixture
def tuned_with(tmp_path, own_cache):
    """An options file whose winner has the kernels y and z under other names, or not at all."""

    def save(names):
        kernel, options = tc.define(TEXT), tc.Options()
        plan, selection = plan_for(kernel, [(800, 500)], cpu_model()), kernel.__tcjit__.compiler.select()
        choice = choose(plan, Schedule({("fuse",): False}))
        schedules = {new: choice[old] for old, new in names.items()}
        options.tuned = [Winner(selection.problem(plan), "f", selection.function.identity[1], schedules, 2, 1)]
        options.save(tmp_path / "o.yaml")
        return str(tmp_path / "o.yaml")

    return save


def shown(options, tmp_path, capsys):
    (tmp_path / "f.tc").write_text(TEXT)
    show(Request(str(tmp_path / "f.tc"), None, options, None, None), "cpu", None, False, False, True)
    return json.loads(capsys.readouterr().out)


def test_a_winner_that_fits_is_shown_as_tuned(tuned_with, tmp_path, capsys):
    assert shown(tuned_with({"y": "y", "z": "z"}), tmp_path, capsys)["tuned"]


@pytest.mark.parametrize(
    ("names", "used"), [({"y": "gone"}, []), ({"y": "y", "z": "gone"}, ["y"]), ({"z": "z"}, ["z"])]
)
def test_one_that_does_not_is_warned_of_once(names, used, tuned_with, tmp_path, capsys):
    kernel, x = tc.define(TEXT, options=(options := tuned_with(names))), np.ones((800, 500), np.float32)
    with pytest.warns(tc.TuningWarning, match="tune it again") as caught:
        assert [kernel(each)[1].tolist() for each in (x, np.asfortranarray(x))] == [[400_000] * 500] * 2
    assert len(caught) == 1
    with pytest.warns(tc.TuningWarning, match="tune it again"):
        report = shown(options, tmp_path, capsys)
    assert (report["tuned"], report["tuned_schedules"]) == (False, used)


SUMS = "def f(float(N,D,K) X) -> (A, B) { S(n,d) +=! X(n,d,k)  A(n) +=! S(n,d)  B(d) +=! S(n,d) }"


@pytest.mark.parametrize(
    "pins", [{"A": {"width": {"k": 8}, "lanes": "k"}}, {"B+A": {"rows": 1}}, {"S.mma": {"stages": 3}}], ids=str
)
def test_pins_for_another_grouping_are_passed_over(pins):
    kernel, x = tc.define(SUMS, options={"schedule": pins}), np.ones((6, 10, 40), np.float32)
    with pytest.warns(tc.TuningWarning, match="pin or tune it again") as caught:
        assert [kernel(each)[0].tolist() for each in (x, np.asfortranarray(x))] == [[400] * 6] * 2
    assert len(caught) == 1


@pytest.mark.parametrize(
    "pins",
    [
        {"A": {"width": {"q": 8}}},
        {"A": {"widht": {"k": 8}}},
        {"A": {"width": {"k": "x"}}},
        {"C": {"split": 1}},
        {"X": {"split": 1}},
    ],
    ids=str,
)
def test_any_other_unknown_pin_is_an_error(pins):
    with pytest.raises(tc.ScheduleError):
        tc.define(SUMS).source((6, 10, 40), options={"schedule": pins})


def test_renaming_a_program_renames_only_its_own_words_in_a_winner():
    text = "def f(half({0}, depth) a, half(N, depth) {1}) -> (c) {{ c(m, n) +=! a(m, k) * {1}(n, k) }}"
    old, new = (tc.define(text.format(*names)) for names in (("rows", "mma"), ("M", "b")))
    plans = [plan_for(kernel, [(256, 256)] * 2, H100) for kernel in (old, new)]
    names = [kernel.__tcjit__.parsed.function.identity[1] for kernel in (old, new)]
    for pins in ({("instruction",): "mma"}, {("tensor_cores",): False}):
        winner = Winner(None, "f", names[0], choose(plans[0], pins), 2, 1)
        assert winner.choice_for(names[1], plans[1].families) == choose(plans[1], pins)
