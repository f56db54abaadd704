"""Work that is shared among threads."""

import threading

import pytest

from tcjit.support.threads import side_by_side
from tests.harness.processes import run_python


def test_items_are_under_way_together_and_come_back_in_order():
    together = threading.Barrier(3, timeout=60)
    assert list(side_by_side(lambda item: (together.wait(), -item)[1], [1, 2, 3], 8)) == [-1, -2, -3]


def test_a_failure_reaches_the_caller():
    with pytest.raises(ValueError, match="two"):
        list(side_by_side(int, ["1", "two", "3"], 2))


@pytest.mark.parametrize("earlier", ["", "work()"])
def test_it_works_after_the_main_thread_has_ended(earlier):
    script = f"""
import atexit
from tcjit.support.threads import side_by_side
work = lambda: list(side_by_side(abs, [-1, -2], 2))
{earlier}
atexit.register(lambda: print(work()))
"""
    assert run_python("-c", script) == "[1, 2]\n"
