"""Results that are remembered while a program is lowered."""

import tcjit as tc
from tcjit.support.memo import remembered


def test_lowering_a_program_leaves_nothing_remembered():
    make = remembered(object)
    first = make()
    assert make() is first
    tc.define("def f(float(N) x) -> y { y(n) = x(n) }").source((8,), target="cuda")
    assert make() is not first
