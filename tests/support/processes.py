import os
import subprocess
import sys
import textwrap

from tests.support.examples import ROOT


def environment(**changes):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths} | changes


def run_python(*arguments, cwd=None, **variables):
    """What it printed. It must succeed."""
    command = [sys.executable, *(textwrap.dedent(str(each)) for each in arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout
