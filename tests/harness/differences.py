"""Checking derived programs against finite differences, with the reference evaluator on both sides."""

import re

import numpy as np

import tcjit as tc
from tests.harness.cases import Case, random_case

_STEP = 1e-6


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def is_real(value):
    return isinstance(value, np.ndarray) and value.dtype.kind not in "biu"


def random_seeds(kernel, inputs, rng):
    results = filter(is_real, as_tuple(kernel.reference(*inputs)))
    return [np.asarray(rng.uniform(-1, 1, each.shape)).astype(each.dtype) for each in results]


def assert_matches_differences(kernel, inputs, order=1):
    """Along a random direction in each input. Gives the derived kernel."""
    rng = np.random.default_rng(order)
    wrt = [name for name, each in zip(kernel.__tcjit__.parsed.inputs, inputs, strict=False) if is_real(each)]
    gradient, seeds = kernel.grad(*wrt), random_seeds(kernel, inputs, rng)
    found = as_tuple(gradient.reference(*inputs, *seeds))

    def moved(at, step):
        results = as_tuple(kernel.reference(*inputs[:at], np.asarray(inputs[at] + step), *inputs[at + 1 :]))
        return [np.where(np.isinf(each), 0, each) for each in results if is_real(each)]

    for at, got in zip((at for at, each in enumerate(inputs) if is_real(each)), found, strict=True):
        direction = rng.uniform(-1, 1, inputs[at].shape)
        above, below = moved(at, _STEP * direction), moved(at, -_STEP * direction)
        expected = sum(((a - b) * seed).sum() for a, b, seed in zip(above, below, seeds, strict=True)) / (2 * _STEP)
        noise = sum(np.abs(each).sum() for each in above) * 1e-14 / _STEP
        assert (got.shape, got.dtype) == (inputs[at].shape, inputs[at].dtype)
        error = abs((got * direction).sum() - expected)
        assert error <= 1e-6 * np.abs(got).sum() + noise + 1e-8, f"input {at} is off by {error}\n{gradient}"
    if order > 1:
        assert_matches_differences(gradient, [*inputs, *seeds], order - 1)
    return gradient


def differentiable_case(random, in_double):
    while True:
        case = random_case(random)
        if in_double:
            rng = np.random.default_rng(random.getrandbits(32))
            inputs = [np.asarray(rng.uniform(-1, 1, x.shape)) if is_real(x) else x for x in case.inputs]
            text = re.sub(r"\b(float|half|bfloat16|float8_e4m3)\b", "double", case.text)
            case = Case(re.sub(r"\b(tanh|fabs|sigmoid|silu|clamp)\(", r"\1(double(0) + ", text), inputs)
        try:
            case.kernel.grad()
        except tc.ArgumentError:
            continue
        return case
