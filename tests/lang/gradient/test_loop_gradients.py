"""The gradients of programs with loops, on the reference evaluator."""

import re
from random import Random

import numpy as np
import pytest

import tcjit as tc
from tcjit.lang.gradient.loops import tapes
from tests.harness.cases import define_quietly
from tests.harness.differences import as_tuple, assert_matches_differences, is_real
from tests.harness.forms.loops import LOOPS
from tests.lang.gradient.random_loops import random_loops

rng = np.random.default_rng(0)

SMOOTH = "def smooth(float(B, T) a, float(B, T) x) -> (h) { h(b, t) = a(b, t) * pad(h(b, t - 1), 0) + x(b, t) }"
SCAN = """def scan(float(B, T, D) x, float(B, T, D) dt, float(D, N) A, float(B, T, N) In, float(B, T, N) Out) -> (y) {
    h(b, d, n) = 0.0 where b in 0:B, d in 0:D, n in 0:N
    for t in 0:T {
        h(b, d, n) = exp(dt(b, t, d) * A(d, n)) * h(b, d, n) + dt(b, t, d) * In(b, t, n) * x(b, t, d)
        y(b, t, d) +=! h(b, d, n) * Out(b, t, n) } }"""
LSTM = """def lstm(float(B, T, I) x, float(G, I) W, float(G, H) U) -> (y) {
    h(b, j) = float(0) where b in 0:B, j in 0:H
    c(b, j) = h(b, j)
    for t in 0:T {
        z(b, g) +=! x(b, t, k) * W(g, k)
        z(b, g) += h(b, k) * U(g, k)
        c(b, j) = sigmoid(z(b, j + H)) * c(b, j) + sigmoid(z(b, j)) * tanh(z(b, j + 2 * H)) where j in 0:H
        h(b, j) = sigmoid(z(b, j + 3 * H)) * tanh(c(b, j)) where j in 0:H
        y(b, t, j) = h(b, j) } }"""


def values(*shape):
    return rng.uniform(-1, 1, shape)


def in_type(text, dtype="double"):
    return re.sub(r"\bfloat\b", dtype, text)


def scan_inputs(steps):
    return [values(2, steps, 3), values(2, steps, 3) / 4, values(3, 2), values(2, steps, 2), values(2, steps, 2)]


def lstm_inputs(steps):
    return [values(2, steps, 3), values(8, 3), values(8, 2)]


def loops_of(gradient):
    return re.findall(r"for (\w+) in (reversed)?", str(gradient))


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(tapes, "CHUNK", 2)


FORMS = [name for name, (text, _, _) in LOOPS.items() if "float" in text and "running" not in name]


@pytest.mark.parametrize("name", FORMS)
def test_the_forms_of_loops(name):
    text, inputs, _ = LOOPS[name]
    shapes = [
        [min(length, 9) if "chunks" not in name else min(length, 19) for length in np.shape(each)] for each in inputs
    ]
    shapes = [np.shape(x) for x in inputs] if "float(G, H)" in text else shapes
    inputs = [values(*shape) / 2 if is_real(x) else x for x, shape in zip(inputs, shapes, strict=True)]
    assert_matches_differences(define_quietly(f"def f{in_type(text)}"), inputs)


ROWS = "h(b) = x(b, 0) where b in 0:B"
EDGES = {
    "a result that starts past 0": "(y) { for t in 1:T { y(b, t) = sin(x(b, t) * x(b, t - 1)) } }",
    "slices that nothing writes": "(double(B, T + 2) y) { for t in 0:T { y(b, t + 1) = sin(x(b, t)) } }",
    "a read of slices that are still to come": """(y) { for t in 0:T { h(b, t) = sin(x(b, t))
        y(b, t) = x(b, t) * (pad(h(b, t + 1), 1) + h(b, T - 1 - t)) } }""",
    "every other slice": """(double(B, 2 * T) y) { for t in 0:T { y(b, 2 * t) = x(b, t)
        y(b, 2 * t + 1) = sin(y(b, 2 * t) * y(b, t)) } }""",
    "a diagonal": """(y) { y(i, j) = x(0, i) * x(1, j)
        for t in 0:T { y(t, t) = sin(y(t, t) + pad(y(t - 1, t - 1), 0)) } }""",
    "a lag that is a size": """(y) { y(b, i) = x(b, i)
        for t in B:T { y(b, t) = sin(y(b, t - B)) * x(b, t) } }""",
    "a window of earlier slices": """(y) { y(b, i) = x(b, i)
        for t in 2:T { y(b, t) +=! sin(y(b, t - k) * x(b, k)) where k in 1:3 } }""",
    "a window of the input": f"(h) {{ {ROWS}  for t in 0:T - 1 {{ s(b) +=! h(b) * x(b, t + k) where k in 0:2"
    "  h(b) = sin(s(b)) } }",
    "the last of many values": "(v) { for t in 0:T { v(b) = sin(x(b, t)) } }",
    "an inner loop that may not overwrite": f"""(y) {{ {ROWS}
        for t in 0:T {{ for r in t:2 {{ h(b) = sin(x(b, r + t)) }}  y(b, t) = h(b) * x(b, t) }} }}""",
    "three loops": f"""(h) {{ {ROWS}
        for i in 0:3 {{ for j in reversed(0:i + 1) {{
            for k in j:i + 1 {{ h(b) = sin(h(b) * x(b, k) + x(b, j)) }} }} }} }}""",
    "a ragged range in a dependent loop": f"""(h) {{ {ROWS}  for t in 0:T {{ for r in t:T {{
        s(b) +=! x(0, k) * x(b, r) * h(b) where k in 0:r  h(b) = sin(s(b)) }} }} }}""",
    "a flag and a position as states": f"""(h) {{ {ROWS}  on(b) = x(b, 0) > 0  at(b) argmax=! x(b, k)
        for t in 0:T {{ h(b) = on(b) ? sin(h(b) * x(b, at(b))) : h(b) + x(b, t)
            on(b) = h(b) > 0  at(b) argmax=! x(b, k) * h(b) }} }}""",
    "the best terms of each step": f"""(h) {{ {ROWS}  for t in 0:T {{
        top(b, r) max=! sin(x(b, k) + h(b)) where r ranks 0:2  h(b) = top(b, 0) * top(b, 1) }} }}""",
    "a softmax in each step": """(p) { p(b, i) = x(b, i)  for t in 0:3 { top(b) max=! p(b, i)
        e(b, i) = exp(p(b, i) - top(b))  s(b) +=! e(b, i)  p(b, i) = e(b, i) / s(b) + x(b, t) } }""",
    "a gradient that no loop passes": "(y) { n = 0  for t in 0:T { n += t }  y(b, i) = sin(n * x(b, i)) }",
    "names that the gradient would take": """(c) { c(b) = x(b, 0)  dc(b) = c(b)  c_2(b) = c(b)
        for t1 in 0:T { c(b) = sin(c(b) * c_2(b) + dc(b))  c_2(b) = x(b, t1) * c(b) } }""",
}


@pytest.mark.parametrize("name", EDGES)
def test_edge_cases_twice(name, short_chunks):
    assert_matches_differences(define_quietly(f"def f(double(B, T) x) -> {EDGES[name]}"), [values(2, 4)], order=2)


@pytest.mark.parametrize("seed", range(6))
def test_random_loops(seed, short_chunks):
    at = np.random.default_rng(seed).integers(0, 5, (3, 5)).astype(np.int32)
    inputs = [values(3, 5), values(3, 5), values(3), values(5, 5), values(3, 3), at, values(3, 5), values(3, 3)]
    assert_matches_differences(define_quietly(random_loops(Random(seed))), inputs)


@pytest.mark.parametrize("steps", [0, 3, 4])
@pytest.mark.parametrize(
    ("text", "inputs"), [(SMOOTH, lambda n: [values(2, n), values(2, n)]), (SCAN, scan_inputs), (LSTM, lstm_inputs)]
)
def test_any_number_of_steps(text, inputs, steps, short_chunks):
    assert_matches_differences(define_quietly(in_type(text)), inputs(steps), order=2 if steps == 3 else 1)


def test_a_selective_scan_matches_autograd():
    torch = pytest.importorskip("torch")
    inputs, dy = scan_inputs(70), values(2, 70, 3)
    x, dt, decay, into, out_of = leaves = [torch.tensor(each, requires_grad=True) for each in inputs]
    h, loss = 0, 0
    for t in range(70):
        h = (dt[:, t, :, None] * decay).exp() * h + (dt * x)[:, t, :, None] * into[:, t, None]
        loss = loss + ((h * out_of[:, t, None]).sum(2) * torch.tensor(dy[:, t])).sum()
    found = tc.define(in_type(SCAN), dynamic=["T"]).grad().reference(*inputs, dy)
    for got, expected in zip(found, torch.autograd.grad(loss, leaves), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-12)


def test_a_selective_scan_stores_no_state_for_each_step():
    program = tc.define(SCAN).grad().__tcjit__.parsed.program(None)
    sizes = {"B": 8, "T": 2048, "D": 2048, "N": 16}
    counts = [np.prod([each.length.evaluate(sizes) for each in tensor.box]) for tensor in program.tensors.values()]
    assert max(counts) == 8 * 2048 * 2048


def test_a_linear_recurrence_carries_one_number_for_each_row():
    kernel = tc.define(SMOOTH)
    assert loops_of(kernel.grad()) == [("t", ""), ("t", "reversed")]
    assert "+=" not in str(kernel.grad())
    assert re.findall(r"(\S+\(.*?\)) = 0.0", str(kernel.grad())) == ["dh_next(b)"]


@pytest.mark.parametrize("text", [SMOOTH, SCAN])
def test_no_forward_loop_runs_for_a_gradient_that_needs_no_state(text):
    assert loops_of(tc.define(text).grad("x")) == [("t", "reversed")]


def test_weights_get_their_sums_after_the_loop():
    gradient = tc.define(LSTM).grad()
    assert loops_of(gradient) == [("t", ""), ("t", "reversed")]
    assert re.findall(r"^    (d\w+)\(.*\+=!", str(gradient), re.MULTILINE) == ["dU", "dx", "dW"]


@pytest.mark.parametrize(
    ("text", "inputs"),
    [(SMOOTH, [values(2, 9), values(2, 9)]), (SCAN, scan_inputs(9)), (LSTM, lstm_inputs(9))],
)
@pytest.mark.parametrize(("keyword", "tolerance"), [("half", 0.01), ("bfloat16", 0.08)])
def test_16_bit_data(text, inputs, keyword, tolerance, short_chunks):
    dtype = np.float16 if keyword == "half" else pytest.importorskip("ml_dtypes").bfloat16
    narrow, inputs = tc.define(in_type(text, keyword)), [each.astype(dtype) for each in inputs]
    result = narrow.reference(*inputs)
    inputs.append(values(*result.shape).astype(result.dtype))
    exact = tc.define(in_type(text)).grad().reference(*(each.astype("d") for each in inputs))
    for got, expected in zip(as_tuple(narrow.grad().reference(*inputs)), exact, strict=True):
        assert got.dtype == dtype
        np.testing.assert_allclose(got.astype("d"), expected, atol=tolerance * np.abs(expected).max())


def test_the_short_form():
    @tc.define(results=["x"])
    def update(x, at):
        """for t in 1:x.1 { x(at(b), t) += sin(x(b, t - 1))  x(b, t) *= x(b, t - 1) }"""

    assert_matches_differences(update, [values(3, 4), np.int32([0, 0, 2])])
