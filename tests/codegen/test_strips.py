"""Gradients that take a huge temporary a strip at a time."""

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.planner import strips
from tcjit.codegen.planner.workspace import workspace
from tcjit.codegen.schedule import Schedule
from tests.harness.cases import H100, assert_matches_reference, choose, interpret, plan_for

LOSS = """def loss({0}(T, D) x, {0}(V, D) w, int64(T) target) -> (y) {{
    z(t, v) +=! float(x(t, d)) * w(v, d)  y = cross_entropy(z, target) }}"""
# One input has two parts to its gradient, and the scores do not start at 0.
TIED = """def tied(float(T, D) x, float(V, D) w) -> (y, s) {
    z(t, v) +=! x(t, d) * w(v, d) where v in 3:V
    y(t) +=! tanh(z(t, v))  s(t, d) = x(t, d) * x(t, d) }"""
BATCHED = """def batched(float(B, T, D) x, float(B, T, D) w) -> (y) {
    z(b, s, t) +=! x(b, s, d) * w(b, t, d)  y(b, s) +=! tanh(z(b, s, t)) }"""
CASES = {
    "with_a_rest": (LOSS.format("float"), [(251, 20), (331, 20), None, (251,)]),
    "half": (LOSS.format("half"), [(331, 24), (307, 24), None, (331,)]),
    "tied": (TIED, [(251, 20), (334, 20), (251,), (251, 20)]),
    "batched": (BATCHED, [(5, 120, 20), (5, 120, 20), (5, 120)]),
}


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr("tcjit.codegen.planner.tensor_cores.chains_in", lambda *_: [])  # as for wide operands
    monkeypatch.setattr(strips, "_SMALL_BYTES", 0)
    monkeypatch.setattr("tcjit.codegen.fusion.inlining._USES_IN_A_BLOCK", 1)


def gradient_and_inputs(name):
    text, shapes = CASES[name]
    gradient, rng = tc.define(text).grad(), np.random.default_rng(0)
    program = gradient.__tcjit__.parsed.declared
    values = [rng.normal(size=shape) / 2 if shape else rng.integers(0, 288, shapes[0][0]) for shape in shapes]
    return gradient, [
        x.astype(program.tensors[name].dtype.numpy) for name, x in zip(program.inputs, values, strict=True)
    ]


@pytest.mark.parametrize("name", ["with_a_rest", "tied", "batched", pytest.param("half", marks=pytest.mark.gpu)])
def test_values(name, at_any_size, device):
    gradient, given = gradient_and_inputs(name)
    assert_matches_reference(gradient, given, gradient(*given, device=device))
    [[executable]] = gradient.__tcjit__.compiler.executables.values()
    whole_bytes = given[0].itemsize * given[0].shape[-2] * given[1].size // given[1].shape[-1]
    assert executable.workspace_bytes < whole_bytes or device == "cuda"  # which stores parts of sums this small


def test_the_tensor_cores_in_the_interpreter(at_any_size):
    gradient, given = gradient_and_inputs("half")
    plan = plan_for(gradient, given, H100)
    choice = choose(plan, Schedule.from_nested({"tensor_cores": True, "fuse": False}))
    assert {"dz.strip.mma", "dz.rest.mma"} <= choice.keys()
    assert_matches_reference(gradient, given, interpret(plan, choice, given))


def test_a_loss_never_holds_its_logits():
    gradient, shapes = tc.define(LOSS.format("bfloat16")).grad(), [(16384, 2048), (65536, 2048), (16384,), (16384,)]
    plan = plan_for(gradient, shapes, H100)
    choice = choose(plan)
    assert {"dz.strip.mma", "dw.strip.mma"} <= choice.keys()
    assert workspace(plan, plan.lower(choice))[1] < 16384 * 65536 * 2 / 3
