"""The programs in examples/, at sizes that tests can afford."""

from pathlib import Path

import numpy as np

import tcjit as tc
from tcjit.jit.comprehension import as_given
from tcjit.tune.measure.random_inputs import random_inputs
from tests.harness.cases import bind

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples").glob("*.tc"))


def small_example(path):
    """The kernel, and random inputs of odd sizes."""
    kernel = tc.load(path)
    program = kernel.__tcjit__.parsed.declared
    lengths = {
        name: 2 if name in ("KH", "KW", "stride", "padding", "count") else (5, 3, 7, 6, 4)[at % 5]
        for at, name in enumerate(program.size_names)
    }
    shapes = [tuple(dim.hi.evaluate(lengths) for dim in program.as_written(name).box) for name in program.inputs]
    given = {name: np.array(lengths[name], program.tensors[name].dtype.numpy) for name in program.scalar_sizes}
    bound = bind(kernel, [given.get(name, shape) for name, shape in zip(program.inputs, shapes, strict=True)])
    values = random_inputs(bound, given, np.random.default_rng(0))
    return kernel, [as_given(bound, name, each) for name, each in values.items()]
