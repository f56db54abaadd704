import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Op
from tcjit.codegen.ir.statements import For, If, expressions_of
from tcjit.codegen.schedule import Schedule
from tests.harness.cases import (
    SMALL_GPU,
    assert_every_seed_is_right,
    assert_matches_reference,
    choose,
    interpret,
    on_gpu,
    plan_for,
)
from tests.harness.differences import as_tuple

TILE = {"threads": {"n": 8, "m": 1}, "repeat": {"n": 1, "m": 4}, "width": {"n": 2, "m": 1}}
SLOW_VALUES = [  # a body, and how many sines a thread needs for its 4 x 2 points
    ("y(m, n) = sin(s(0)) * x(m, n) + s(n)", "y", 1),
    ("y(m, n) = sin(s(n)) * x(m, n)", "y", 2),
    ("y(m, n) = sin(x(m, 0)) * x(m, n)", "y", 4),
    ("y(m, n) = sin(x(m, n)) + s(n)", "y", 8),
    ("y(m, n) = sin(x(m, n))\n z(m, n) = s(n) * sin(x(m, n))", "y, z", 8),
    ("y(m, n) +=! sin(s(n) * s(k)) * x(m, k)", "y", 2),
    ("y(m, n) +=! sin(s(k) * x(m, n))\n z(m, n) max=! sin(s(k) * x(m, n)) + s(k) * s(n)", "y, z", 8),
]


def copies_of(name, body):
    """How often an operation on floats stands in the code once it is unrolled."""
    count = 0
    for each in body:
        if isinstance(each, For):
            count += copies_of(name, each.body) * (each.trips if each.unrolled else 1)
        elif isinstance(each, If):
            count += max(copies_of(name, each.body), copies_of(name, each.otherwise))
        else:
            floats = [node for node in al.nodes_of(*expressions_of(each)) if node.dtype.is_float]
            count += sum(isinstance(node, Op) and node.name == name for node in floats)
    return count


def kernel_and_inputs(body, results, rows=6, columns=38):
    inputs = [np.random.default_rng(0).random(each, np.float32) for each in [(rows, columns), (columns,)]]
    return tc.define(f"def f(float(M, N) x, float(N) s) -> ({results}) {{ {body} }}"), inputs


def lowered_with_a_tile(body, results, columns):
    kernel, inputs = kernel_and_inputs(body, results, 8, columns)
    along_k = {"threads": {"k": 1}, "repeat": {"k": 1}, "width": {"k": 1}, "split": 1} if "s(k)" in body else {}
    pins = along_k | {knob: axes | along_k.get(knob, {}) for knob, axes in TILE.items()}
    plan = plan_for(kernel, inputs, SMALL_GPU)
    choice = choose(plan, Schedule.from_nested(pins))
    assert_matches_reference(kernel, inputs, interpret(plan, choice, inputs))
    [lowered] = plan.lower(choice)
    return lowered


@pytest.mark.parametrize("columns", [32, 37])
@pytest.mark.parametrize(("body", "results", "sines"), SLOW_VALUES)
def test_a_thread_computes_each_sine_once(body, results, sines, columns):
    assert copies_of("sin", lowered_with_a_tile(body, results, columns).body) == sines


def test_masked_points_share_a_root():
    assert copies_of("sqrt", lowered_with_a_tile("y(m, n) = sqrt(s(n)) * x(m, n)", "y", 37).body) == 2


def test_a_quotient_is_not_held_for_every_point():
    lowered = lowered_with_a_tile("y(m, n) = s(n) / x(m, n)\n z(m, n) = s(n) / x(m, n) + 1", "y, z", 37)
    assert copies_of("div", lowered.body) == 16


def test_a_loop_computes_the_sine_of_a_fixed_operand_once():
    kernel, inputs = in_family("fixed in a loop")
    plan = plan_for(kernel, inputs, SMALL_GPU)
    [lowered] = plan.lower(choose(plan))
    assert copies_of("sin", lowered.body) == copies_of("cos", lowered.body) == 1


IN_EACH_FAMILY = {
    "fixed in a loop": ("y(m, n) = cos(s(n)) * pad(y(m - 1, n), 0) + sin(pow(s(n), 0.3)) * x(m, n)", "y"),
    "fixed beside a sum": (
        "y(m, n) = x(m, n)  for t in 1:M { u +=! y(t - 1, k)  y(t, n) = sin(u / N) * cos(s(n)) + sin(s(n) * t) }",
        "y",
    ),
    "update": ("x(m, n) = x(m, n) * cos(s(n)) + sin(x(m, n))  y(m, n) = sin(x(m, n))", "x, y"),
    "rows": ("t(m) +=! x(m, n) * sin(s(n))  y(m, n) = pow(t(m) * t(m), 0.3) * sin(s(n))", "y"),
    "softmax": ("t(m) max=! x(m, n) * sin(s(n))  y(m) +=! exp(x(m, n) * sin(s(n)) - t(m))", "y"),
    "window": ("y(m, n) +=! x(m, k) * cos(s(k) * s(n)) where k in 0:n + 1", "y"),
    "ranking": ("y(m, r) max=! x(m, n) * cos(s(n)) where r ranks 0:3", "y"),
    "loop": ("y(m, n) = sin(pad(y(m - 1, n), 0)) * cos(s(m)) + x(m, n) where m in 0:M", "y"),
    "sum in a loop": ("y(m, n) = x(m, n)  for t in 1:M { y(t, n) += y(t - 1, k) * sin(x(t, k)) * s(n) / N }", "y"),
}


def in_family(name):
    return kernel_and_inputs(*IN_EACH_FAMILY[name])


@pytest.mark.parametrize("name", IN_EACH_FAMILY)
def test_every_seed_with_shared_values_is_right(name):
    assert_every_seed_is_right(*in_family(name))


@pytest.mark.gpu
@pytest.mark.parametrize("name", IN_EACH_FAMILY)
def test_shared_values_on_a_gpu(name):
    kernel, inputs = in_family(name)
    results = as_tuple(kernel(*map(on_gpu, inputs)))
    assert_matches_reference(kernel, inputs, list(map(np.asarray, results)))
