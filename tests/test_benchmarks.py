"""`benchmarks/all.sh`, with a script in place of Python, and the demo."""

import os
import shutil
import subprocess

import pytest

from tests.harness.examples import ROOT
from tests.harness.processes import run_python


@pytest.fixture
def run_all(tmp_path):
    """Gives the exit status, and the commands that ran. Those that match `failing` fail."""
    for folder in ("benchmarks", "tcjit"):
        (tmp_path / folder).mkdir()
    (tmp_path / "tcjit/source.py").touch()
    script, log, python = (
        shutil.copy(ROOT / "benchmarks/all.sh", tmp_path / "benchmarks"),
        tmp_path / "log",
        tmp_path / "py",
    )
    python.write_text(f'#!/bin/bash\necho "$*" >>{log}; [[ ! $* =~ $FAILING ]]')
    python.chmod(0o755)
    (smi := tmp_path / "nvidia-smi").write_text('#!/bin/bash\n[[ $GPU ]] && echo "$GPU"')
    smi.chmod(0o755)

    def run(*arguments, failing="nothing", gpu="H100"):
        log.write_text("")
        path = f"{tmp_path}:{os.environ['PATH']}"
        variables = os.environ | {"PYTHON": str(python), "FAILING": failing, "GPU": gpu, "PATH": path}
        done = subprocess.run([script, *arguments], env=variables, capture_output=True, timeout=60)
        return done.returncode, log.read_text().splitlines()

    return run


def test_a_run_goes_on_with_what_is_left(run_all, tmp_path):
    status, first = run_all(failing="cpu.py")
    assert status == 1 and "report.py" not in first and first[-1].startswith("fit.py")
    (results := tmp_path / "benchmarks/.run/suites.json").touch()
    status, second = run_all()
    assert status == 0 and [each.split()[0] for each in second] == ["cpu.py", "report.py"] and results.exists()
    assert run_all("report") == (0, ["report.py"]) and run_all("nonsense") == (2, []) and results.exists()
    status, third = run_all()
    assert status == 0 and set(third) == {*first, *second} and not results.exists()


def test_figures_of_two_versions_are_not_mixed(run_all, tmp_path):
    assert run_all("compiling") == (0, ["compiling.py"])
    (tmp_path / "tcjit/source.py").write_text("changed")
    assert run_all() == (1, [])
    assert run_all("--fresh", "compiling") == (0, ["compiling.py"])


def test_figures_of_two_gpus_are_not_mixed(run_all):
    assert run_all("compiling", gpu="") == (0, ["compiling.py"])
    assert run_all("accuracy") == (0, ["accuracy.py"])
    assert run_all(gpu="H200") == (1, [])
    assert run_all("compiling", gpu="") == (0, ["compiling.py"])


def test_the_demo_checks_and_times_every_side():
    printed = run_python(ROOT / "examples/demo.py", 64)
    assert [printed.count(f"\n  {side}") for side in ("tcjit  ", "NumPy", "SciPy")] == [2, 3, 1]
