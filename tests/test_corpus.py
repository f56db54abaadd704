"""Each program of the benchmark corpus means what its PyTorch twin does."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

torch = pytest.importorskip("torch")

with mock.patch.object(sys, "path", [str(Path(__file__).parents[1] / "benchmarks"), *sys.path]):
    import corpus
    import field
    import irregular
    import measure
    import real_ops
    import recurrent
    import workloads


def test_the_corpus_has_many_programs_of_many_kinds():
    assert len({each.source for each in corpus.WORKLOADS}) >= 150
    assert len({each.group for each in corpus.WORKLOADS}) >= 20
    assert sum(each.gradient for each in corpus.WORKLOADS) >= 40


def test_no_two_workloads_share_a_name():
    suites = corpus, field, irregular, real_ops, recurrent, workloads
    names = [each.name for suite in suites for each in suite.WORKLOADS]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("workload", corpus.workloads(small=True), ids=lambda each: each.name)
def test_a_program_agrees_with_its_twin(workload):
    torch.manual_seed(0)
    inputs = [spec.make("cpu") for spec in workload.inputs]
    results = measure.as_tuple(workload.kernel().reference(*inputs))
    results = [torch.from_numpy(np.array(x, np.float64)).to(getattr(torch, x.dtype.name)) for x in results]
    exact = workload.torch_fn(*[x.double() if x.is_floating_point() else x for x in inputs])
    eager = workload.torch_fn(*inputs)
    for each in (results, eager):
        measure.check(each, exact, [x.dtype for x in eager])
    memory = {x.untyped_storage().data_ptr() for x in inputs}
    assert not any(y.untyped_storage().data_ptr() in memory for y in eager), "timing overwrites the results"
