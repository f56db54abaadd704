"""Calls that update their arguments."""

import pickle

import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.planner.workspace import workspace
from tcjit.runtime.binaries import build
from tests.harness.cases import H100, choose, define_quietly, plan_for
from tests.harness.differences import assert_matches_differences
from tests.harness.forms.updates import ASSIGNMENTS, UPDATES

ADD = "def add(float(N) x, float(N) y) -> (x) { x(i) += y(i) }"
ADAMW = """def adamw(float(N) p, float(N) m, float(N) v, float(N) g, float rate) -> (p, m, v) {
    m(i) = 0.9 * m(i) + 0.1 * g(i)
    v(i) = 0.99 * v(i) + 0.01 * g(i) * g(i)
    p(i) = p(i) - rate * (m(i) / (sqrt(v(i)) + 1e-8) + 0.01 * p(i))
}"""


def numbers(count=9):
    return np.arange(count, dtype=np.float32)


def kernels_of(text, *shapes):
    plan = plan_for(tc.define(text), shapes, H100)
    kernels = plan.lower(choose(plan))
    return plan, kernels, workspace(plan, kernels)[1]


@pytest.mark.parametrize("dynamic", [None, "N"])
def test_the_same_array_comes_back_from_every_call(dynamic, device):
    add = tc.define(ADD, dynamic=dynamic)
    for length in (9, 9, 11, 9):
        x = numbers(2 * length)
        assert add(view := x[::2] if length == 9 else x[:length], numbers(length), device=device) is view
        assert view.tolist() == ((3 if length == 9 else 2) * numbers(length)).tolist()
        assert x[-1] == 2 * length - 1


def test_a_step_and_an_append_take_one_kernel_and_no_workspace():
    plan, [kernel], nbytes = kernels_of(ADAMW, *[(1 << 20,)] * 4, ())
    assert nbytes == 0
    assert build.job_for(kernel, plan, False).source.count("load_global(") == 2  # only `g` and `rate` never change
    _, [kernel], nbytes = kernels_of(f"def f{UPDATES['append'][0]}", (1 << 20, 128), (8,), (8, 128))
    assert nbytes == 0 and kernel.block.extent * kernel.thread.extent <= 1024


@pytest.mark.parametrize("name", ["append and read", "move rows"])
def test_a_large_table_is_not_copied(name):
    text, inputs, _ = UPDATES[name]
    assert kernels_of(f"def f{text}", (1 << 20, 24), *(each.shape for each in inputs[1:]))[2] < 1024


def test_stacking_takes_one_kernel():
    assert len(kernels_of(f"def f{ASSIGNMENTS['concatenate'][0]}", (1000,), (3000,))[1]) == 1


def test_an_argument_that_overlaps_is_read_as_it_was(device):
    add = tc.define(ADD)
    add(numbers(999), numbers(999), device=device)
    x = numbers(1000)
    add(x[1:], x[:-1], device=device)
    assert x.tolist() == [0, *range(1, 1999, 2)]
    add(x := numbers(), x[::-1], device=device)
    assert x.tolist() == [8] * 9


def test_two_updated_arrays_may_interleave_but_not_coincide():
    swap, both = tc.define(f"def f{UPDATES['swap'][0]}"), numbers(6)
    swap(both[::2], both[1::2])
    assert both.tolist() == [1, 0, 3, 2, 5, 4]
    with pytest.raises(tc.ArgumentError, match="same memory"):
        swap(both, both)


def test_what_cannot_be_written_is_refused():
    add, frozen = tc.define(ADD), numbers()
    add(numbers(), numbers())
    frozen.flags.writeable = False
    for bad, why in ((frozen, "read-only"), (np.broadcast_to(np.float32(1), 9), "broadcast")):
        with pytest.raises(tc.ArgumentError, match=f"'x' is updated in place, but is {why}"):
            add(bad, numbers())
    with pytest.raises(tc.ArgumentError, match="must have None"):
        add(numbers(), numbers(), out=numbers())
    with pytest.raises(tc.ArgumentError, match="cannot be a number"):
        tc.define("def f(int64 t) -> t { t += 1 }")(3)


def test_the_short_form_needs_the_input_among_its_results():
    def step(x, rate):
        """x(i) = x(i) - rate"""

    with pytest.raises(tc.ProgramError, match=r"results=\['x'\]"):
        tc.define(step)
    x = np.ones(3, np.float16)
    assert pickle.loads(pickle.dumps(tc.define(step, results=["x"])))(x, 0.25) is x
    assert x.tolist() == [0.75] * 3


def test_jax_gets_a_new_array():
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.ones(9)
    assert (tc.define(ADD)(x, x).tolist(), x.tolist()) == ([2] * 9, [1] * 9)


def test_an_array_on_the_host_is_updated_from_a_gpu(fake_cuda):
    x = numbers()
    assert tc.define(ADD)(x, numbers(), device=0) is x
    assert x.tolist() == (2 * numbers()).tolist()


def test_tuning_and_the_reference_leave_the_arrays_alone():
    text, inputs, expected = UPDATES["follow pointers"]
    kernel, given = tc.define(f"def f{text}"), [np.repeat(inputs[0], 2)[::2], inputs[1].copy()]
    kernel.reference(*given)
    assert kernel.autotune(*given, generations=1, pop_size=3, threads=1).tuned
    np.testing.assert_array_equal(given, inputs)
    np.testing.assert_array_equal(kernel(*given), expected)


@pytest.mark.parametrize("name", [name for name, form in (ASSIGNMENTS | UPDATES).items() if "float" in form[0]])
def test_gradients(name):
    text, inputs, _ = (ASSIGNMENTS | UPDATES)[name]
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(-1, 1, x.shape) if x.dtype.kind == "f" else x for x in inputs]
    if "bool" not in text:
        assert_matches_differences(define_quietly(f"def f{text}".replace("float", "double")), inputs, order=2)
