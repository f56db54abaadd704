"""Ctrl-C and kill -9, sent to a real tuner."""

import json
import os
import signal
import subprocess
import sys

import pytest

import tcjit as tc
from tcjit.cli.main import main
from tcjit.options import store
from tcjit.tune import journal
from tests.harness.examples import ROOT
from tests.harness.processes import descendants, environment, still_running, wait_until

pytestmark = [pytest.mark.usefixtures("own_cache"), pytest.mark.graph]


@pytest.fixture
def command(device):
    where = ["--cpu"] if device == "cpu" else ["--gpus", "0"]
    return ["tune", str(ROOT / "examples/matmul.tc"), "--size", "M=64,K=64,N=64", "--threads", "2", "--json", *where]


@pytest.fixture
def tuner(command):
    """One that has measured a few candidates."""
    full = [sys.executable, "-m", "tcjit", *command, "--budget", "600"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A test runner in the background ignores Ctrl-C, and would pass that on.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(full, env=environment(), **pipes) as process:
        signal.signal(signal.SIGINT, before)
        try:
            wait_until(lambda: any(len(journal.read(path)) >= 6 for path in journal.files()), 100)
            yield process
        finally:
            process.kill()


def test_ctrl_c_keeps_the_best_so_far(tuner):
    workers = descendants(tuner.pid)
    tuner.send_signal(signal.SIGINT)
    out, errors = tuner.communicate(timeout=30)
    assert (tuner.returncode, "Traceback" in errors) == (130, False)
    [row], [winner] = json.loads(out), tc.Options.load(*store.files()).tuned
    assert row["best_us"] == winner.best_us <= winner.default_us
    wait_until(lambda: not still_running(workers))


def test_ctrl_c_while_the_command_is_importing_prints_nothing():
    script = """if True:
        import runpy, sys
        def interrupt(event, arguments):
            if event == "import" and arguments[0] == "numpy":
                raise KeyboardInterrupt
        sys.addaudithook(interrupt)
        runpy.run_module("tcjit", run_name="__main__")"""
    done = subprocess.run([sys.executable, "-c", script, "devices"], env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")


def test_kill_9_leaves_nothing_behind_and_a_rerun_resumes(tuner, command, capsys):
    workers = descendants(tuner.pid)
    assert len(workers) >= 4
    shared = {os.readlink(entry) for entry in os.scandir(f"/proc/{tuner.pid}/fd") if os.path.isfile(entry)}
    assert all(name.endswith("(deleted)") for name in shared if "tcjit" in name and "unfinished" not in name)
    tuner.kill()
    wait_until(lambda: not still_running(workers))

    [path] = journal.files()
    known = len(journal.read(path))
    with path.open("a") as file:
        file.write('\n["C", {"width": {"m": 2}}, 0.1, ""]\n["C", {"wid')  # from another release, and cut short
    with pytest.raises(SystemExit):
        main([*command, "--generations", "1", "--pop-size", str(known + 2)])
    [row] = json.loads(capsys.readouterr().out)
    assert row["resumed"] == known
    assert row["measured"] <= 2 + 4  # the default and the best three are timed again
    assert not journal.files()
