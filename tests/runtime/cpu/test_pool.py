"""The threads that share out a CPU kernel's blocks."""

import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

import tcjit as tc
from tcjit.runtime.cpu.pool import run_in_parallel


def run(body, blocks, threads):
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(lambda _, *ends: body(*ends))
    run_in_parallel(ctypes.cast(kernel, ctypes.c_void_p).value, None, blocks, threads)


@pytest.mark.parametrize(("blocks", "threads"), [(2, 2), (7, 3), (1000, 4), (2**40 + 1, 2)])
def test_each_block_runs_once(blocks, threads):
    ranges = []
    run(lambda *ends: ranges.append(ends), blocks, threads)
    ranges.sort()
    assert (ranges[0][0], ranges[-1][1]) == (0, blocks)
    assert all(first[0] < first[1] == second[0] for first, second in pairwise(ranges))


def test_workers_that_have_gone_to_sleep_all_join_in():
    for _ in range(3):
        meeting, arrivals = threading.Barrier(3, timeout=20), []
        run(lambda *_, meeting=meeting, arrivals=arrivals: arrivals.append(meeting.wait()), 3, 3)
        assert sorted(arrivals) == [0, 1, 2]
        time.sleep(0.05)


def test_callers_on_many_threads_each_get_their_own_results():
    kernel, x = tc.define("def f(float(N, K) x, float a) -> y { y(n) +=! a * x(n, k) }"), np.ones((512, 1024), "f")
    with ThreadPoolExecutor(6) as callers:
        totals = list(callers.map(lambda a: set(kernel(x, float(a)).tolist()), range(600)))
    assert totals == [{1024 * a} for a in range(600)]


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "half", "float", "double"])
def test_arguments_of_mixed_widths_reach_every_thread(dtype):
    text = f"def f({dtype} a, float(N, K) x, int8 b, {dtype} c) -> y {{ y(n) +=! (x(n, k) * float(a) + b * float(c)) }}"
    found = tc.define(text, dynamic=("N", "K"))(3, np.ones((700, 900), "f"), -2, 5)
    assert found.tolist() == [900 * (3 - 2 * 5)] * 700
