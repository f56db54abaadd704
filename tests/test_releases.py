"""What release 0.1.0 stored opens whole. Its own code wrote the files in release_0_1_0/."""

import pickle
import pickletools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tcjit as tc
from tcjit.runtime.cpu.launch import cpu_model

STORED = Path(__file__).with_name("release_0_1_0")
X, C = (np.random.default_rng(rows).random((rows, 8), np.float32) for rows in (300, 200))
SCORES = np.exp(-((X[:, None] - C) ** 2).sum(2))


@pytest.fixture(params=["as stored", "pickled again"])
def kernels(request):
    loaded = pickle.loads((STORED / "kernels.pickle").read_bytes())
    return loaded if request.param == "as stored" else pickle.loads(pickle.dumps(loaded))


def test_an_options_file_keeps_every_entry(tmp_path):
    options = tc.Options.load(STORED / "options.yaml")
    options.save(tmp_path / "again.yaml")
    assert (tmp_path / "again.yaml").read_text() == (STORED / "options.yaml").read_text()


def test_its_winners_are_still_used(kernels):
    assert kernels["options"] == tc.Options.load(STORED / "options.yaml")
    for name, inputs, winner in zip(
        ("tuned", "gradient"), ([X, C], [X, C, X[:, 0]]), kernels["options"].tuned, strict=True
    ):
        compiler = kernels[name].__tcjit__.compiler
        assert compiler.winners == [winner]
        device = replace(cpu_model(), name=winner.problem.device)
        call = compiler.specialise(compiler.parsed.describe([each.shape for each in inputs]), device)
        assert compiler.lower(*call, compiler.select()).choice == winner.schedules


@pytest.mark.filterwarnings("ignore:.*was tuned on")
def test_pickled_kernels_run(kernels):
    np.testing.assert_allclose(kernels["tuned"](X, C), SCORES.sum(1), rtol=1e-4)
    dx, _ = kernels["gradient"](X, C, np.ones(300, np.float32))
    np.testing.assert_allclose(dx, (-2 * SCORES[..., None] * (X[:, None] - C)).sum(1), atol=1e-3)
    np.testing.assert_allclose(kernels["short_form"](X)[1], 2 * (X - X.mean(1, keepdims=True)), atol=1e-5)
    np.testing.assert_allclose(kernels["short_gradient"](X, 2.0, np.ones(300, np.float32), 0 * X), 1 / 8)
    np.testing.assert_allclose(kernels["einsum"](X, C), X @ C.T, rtol=1e-5)
    function = kernels["by_hand"].__tcjit__
    assert (function.backward.name, function.training) == ("by_hand", True)
    assert kernels["short_form"].__tcjit__.parsed.dynamic_names == ("x.0",)


def test_a_new_pickle_names_only_the_kernel_module(kernels):
    data = pickle.dumps([each for each in kernels.values() if isinstance(each, tc.Kernel)])
    texts = {value for _, value, _ in pickletools.genops(data) if isinstance(value, str)}
    assert {text for text in texts if text.startswith("tcjit")} == {"tcjit.kernel"}
