"""The interpreter must catch broken kernels, or the properties prove nothing."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir import statements
from tcjit.codegen.ir.expr import Space
from tcjit.codegen.schedule import Schedule
from tests.harness.cases import SMALL_GPU, assert_matches_reference, interpret, plan_for
from tests.harness.interpreter import KernelFault

MATMUL = tc.define("def f(float(M, K) A, float(K, N) B) -> C { C(m, n) +=! A(m, k) * B(k, n) }")
STAGED = {"threads": {"m": 4, "n": 8}, "width": {"n": 4}, "repeat": {"k": 8}, "shared": {"A": "m", "B": "n"}}


def run_changed(change):
    def changed(body):
        return tuple(
            replace(each, body=changed(each.body)) if isinstance(each, statements.For | statements.If) else each
            for each in filter(None, map(change, body))
        )

    inputs = [np.random.default_rng(0).random(shape, np.float32) for shape in [(8, 16), (16, 32)]]
    plan = plan_for(MATMUL, inputs, SMALL_GPU)
    [kernel] = plan.lower({"C": Schedule.from_nested(STAGED)})
    with mock.patch.object(type(plan), "lower", return_value=[replace(kernel, body=changed(kernel.body))]):
        assert_matches_reference(MATMUL, inputs, interpret(plan, None, inputs))


def shift_global_loads(by):
    def change(statement):
        if isinstance(statement, statements.Move) and statement.source.buffer.name == "B":
            return replace(statement, source=al.load(statement.source.buffer, al.add(statement.source.offset, by)))
        return statement

    return change


def drop_stores_to(space):
    return lambda each: None if isinstance(each, statements.Move) and each.target.buffer.space is space else each


def test_the_unchanged_kernel_passes():
    run_changed(lambda statement: statement)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda statement: None if isinstance(statement, statements.Barrier) else statement, "races"),
        (shift_global_loads(4), "access outside B"),
        (shift_global_loads(1), "misaligned"),
        (drop_stores_to(Space.SHARED), "read of unwritten"),
        (drop_stores_to(Space.GLOBAL), "never written"),
    ],
)
def test_faults_are_caught(change, words):
    with pytest.raises(KernelFault, match=words):
        run_changed(change)
