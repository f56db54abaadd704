"""A batched program gives what its items do."""

import random

import numpy as np
import pytest

import tcjit as tc
from tcjit.jit.derived import batching
from tests.harness.cases import SMALL_GPU, define_quietly, interpret, plan_for, random_choice
from tests.harness.differences import as_tuple, assert_matches_differences
from tests.harness.forms import FORMS

LAYER = """def layer(double(K) x, double(N, K) w, double(N) item, double Batch) -> (y, norm) {
    norm(n) +=! w(n, k) * w(n, k)
    y(n) +=! x(k) * w(n, k) / norm(n)
    y(n) = y(n) * item(n) + Batch }"""


def batched(kernel, *mapped):
    return tc.Kernel(batching(kernel.__tcjit__, None, mapped))


class Batch:
    """Three different items of one of the forms, in some of its inputs."""

    def __init__(self, name):
        text, inputs, _ = FORMS[name]
        single, choose = define_quietly(f"def f{text}"), random.Random(name)
        program = single.__tcjit__.parsed.declared
        arrays = [each for each in program.inputs if each not in program.scalar_sizes]
        mapped = choose.sample(arrays, choose.randint(1, len(arrays)))

        def items(name, value):
            x = np.asarray(value, program.as_written(name).dtype.numpy)
            if name not in mapped:
                return [value] * 3
            if name in program.index_tensors or not x.ndim:
                return [x, np.where(x > 0, x - 1, x).astype(x.dtype), x]
            return [x, np.roll(x, 1, -1), np.roll(x, 2, 0)]

        self.kernel, columns = batched(single, *mapped), list(map(items, program.inputs, inputs))
        _, in_inputs, in_results = self.kernel.__tcjit__.batches
        results = zip(*(as_tuple(single.reference(*item)) for item in zip(*columns, strict=True)), strict=True)
        self.inputs, self.expected = (
            [np.stack(each) if varies else each[0] for each, varies in zip(*pair, strict=True)]
            for pair in ((columns, in_inputs), (results, in_results))
        )
        self.inputs = [each.copy() if isinstance(each, np.ndarray) else each for each in self.inputs]

    def check(self, results):
        for got, want in zip(results, self.expected, strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=1e-5, atol=1e-5)


def test_the_forms_of_the_language():
    for name in list(FORMS)[::2]:
        batch = Batch(name)
        batch.check(as_tuple(batch.kernel.reference(*batch.inputs)))


@pytest.mark.parametrize("name", list(FORMS)[::36])
def test_gpu_code_in_the_interpreter(name):
    batch = Batch(name)
    plan = plan_for(batch.kernel, batch.inputs, SMALL_GPU)
    batch.check(interpret(plan, random_choice(random.Random(0), plan), batch.inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("name", list(FORMS)[::8])
def test_on_a_gpu(name):
    batch = Batch(name)
    batch.check(as_tuple(batch.kernel(*batch.inputs, device="cuda")))


def test_what_does_not_vary_is_computed_once():
    rng, kernel = np.random.default_rng(0), batched(tc.define(LAYER), "x")
    inputs = [rng.random(shape) for shape in ((5, 3), (4, 3), 4)] + [np.array(0.5)]
    assert [each.shape for each in kernel.reference(*inputs)] == [(5, 4), (4,)]
    assert_matches_differences(kernel, inputs, order=2)


def test_a_mistake_is_described_for_one_item():
    with pytest.raises(tc.ShapeError, match="size K is 3 in dimension 0 of 'x', but 2"):
        batched(tc.define(LAYER), "x").reference(np.ones((5, 3)), np.ones((4, 2)), np.ones(4), 1.0)


def test_a_batch_of_gradients_stores_no_more_than_their_forward_passes():
    text = "def f(float(N, D) x, float(M, D) c) -> y { d(n, m) +=! abs(x(n, k) - c(m, k))  y(n) min=! d(n, m) }"
    shapes = (4, 4096, 16), (4096, 16), (4, 4096)
    plan = plan_for(batched(tc.define(text).grad(), "x", "dy"), shapes, SMALL_GPU)
    assert plan.bound.forward.shape("x") == shapes[0]
