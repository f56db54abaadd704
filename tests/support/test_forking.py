"""A child works whatever another thread of its parent was doing."""

import pytest

from tests.harness.processes import run_python

SCRIPT = """
import gc, os, signal, sys, threading, time
import numpy as np
import tcjit as tc

def work():
    kernel = tc.define("def f(float(N, K) x) -> y { y(n) +=! x(n, k) }")
    kernel.source((8, 9), target="cuda")
    return kernel(np.ones((2, 3), np.float32)).tolist() if sys.argv[3] == "call" else [3, 3]

def linger(frame, event, _):
    code = frame.f_code
    if code.co_name == sys.argv[2] and sys.argv[1] in f"{code.co_filename} {frame.f_back.f_code.co_filename}":
        sys.settrace(None)
        reached.set()
        time.sleep(0.3)

signal.alarm(100)
reached = threading.Event()
threading.Thread(target=lambda: (sys.settrace(linger), work())).start()
reached.wait()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(work() != [3, 3] or not gc.isenabled())
print(os.wait()[1])
"""


@pytest.mark.parametrize(
    ("file", "function", "work"),
    [
        pytest.param("logging/__init__.py", "<module>", "plan", id="first use"),
        pytest.param("lark/__init__.py", "<module>", "plan", id="an import that logs"),
        pytest.param("tcjit", "knobs", "plan", id="cached property"),
        pytest.param("expr.py", "setdefault", "plan", id="interning"),
        pytest.param("ctypeslib", "<module>", "call", id="an import inside a library"),
        pytest.param("numba/__init__.py", "<module>", "call", id="compiling"),
    ],
)
def test_a_fork_in_the_middle_of(file, function, work, own_cache):
    assert run_python("-c", SCRIPT, file, function, work) == "0\n"


def test_a_fork_waits_for_threads_inside_a_library():
    script = """
import os, threading, time
from tcjit.support.forking import delaying_forks

def work():
    with delaying_forks():
        inside.wait()
        time.sleep(0.2)
        finished.append(1)

inside, finished = threading.Barrier(3, timeout=60), []
for _ in range(2):
    threading.Thread(target=work).start()
inside.wait()
if os.fork() == 0:
    os._exit(len(finished))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python("-W", "ignore", "-c", script) == "2\n"
