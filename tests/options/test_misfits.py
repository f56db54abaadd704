"""Winners for other kernels than a plan has."""

import json

import numpy as np
import pytest

import tcjit as tc
from tcjit.cli.inspecting import show
from tcjit.cli.request import Request
from tcjit.codegen.schedule import Schedule
from tcjit.options.winners import Winner
from tcjit.runtime.launch_cpu import cpu_model
from tests.support.cases import plan_for

TEXT = "def f(float(N, K) x) -> (y, z) { y(n) +=! x(n, k)  z(k) +=! x(n, k) * y(n) }  # sizes: N=800, K=500"


@pytest.fixture
def tuned_with(tmp_path, own_cache):
    """An options file whose winner has the kernels y and z under other names, or not at all."""

    def save(names):
        kernel, options = tc.define(TEXT), tc.Options()
        plan, selection = plan_for(kernel, [(800, 500)], cpu_model()), kernel._selection(None)
        choice = plan.choose(Schedule({("fuse",): False}))
        schedules = {new: choice[old] for old, new in names.items()}
        options.tuned = [Winner(selection.problem(plan), "f", selection.function.identity[1], schedules, 2, 1)]
        options.save(tmp_path / "o.yaml")
        return str(tmp_path / "o.yaml")

    return save


def shown(options, tmp_path, capsys):
    (tmp_path / "f.tc").write_text(TEXT)
    show(Request(str(tmp_path / "f.tc"), None, options, None, None), "cpu", None, False, True)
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
