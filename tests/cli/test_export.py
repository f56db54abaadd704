import json
from pathlib import Path

import numpy as np
import pytest

import tcjit as tc
from tcjit.jit.compiler import Compiler

TEXT = "def scale(float(N, D) x, float a) -> (y) { y(n, d) = a * x(n, d) }"


@pytest.fixture(autouse=True)
def program(tcjit):
    Path("scale.tc").write_text(TEXT)


def test_every_size_of_an_options_file_is_exported_with_its_pins(tcjit, monkeypatch):
    Path("o.yaml").write_text("sizes: [{D: 2}, {D: 5}]\nprecision: {fast_math: true}\nschedule: {fuse: false}")
    flags = "--target", "cpu", "--options", "o.yaml", "--dynamic", "N = 3 .. 4", "--json"
    report = json.loads(tcjit("export", "scale.tc", "-o", "out/scale.tcb", *flags).out)
    assert [each["inputs"] for each in report["builds"]] == [f"(float32[3..4,{d}], float32[])" for d in (2, 5)]
    monkeypatch.delattr(Compiler, "lower")
    assert tc.load("out/scale.tcb")(np.ones((3, 5), np.float32), 2).sum() == 30
    flags = "--size", "N=4,D=2", "--input", "a=2", "--device", "cpu", "--check"
    assert "check passed" in tcjit("run", "out/scale.tcb", *flags).out


def test_several_gpu_models_need_no_gpu(tcjit, fake_cuda):
    printed = tcjit(
        "export", "scale.tc", "-o", "s.tcb", "--size", "N=3,D=4", "--gpu-model", "T4, RTX 4090", "--wrt", "x"
    )
    assert "4 builds" in printed.out and "7.5" in printed.out and "8.9" in printed.out and not fake_cuda.opened


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--dynamic", "N"], 2, "as in N=1..4096"),
        (["--dynamic", "N=9..1"], 2, "as in N=1..4096"),
        (["--dynamic", "N=1..2,N=3..4"], 2, "twice"),
        (["--dynamic", "n=1..2"], 1, "did you mean 'N'"),
        (["--gpu-model", "H1"], 2, "the models are"),
        (["-o", "scale.tc"], 1, "not a bundle, and would be lost"),
        (["-o", "."], 1, "it is a folder"),
    ],
)
def test_mistakes_write_nothing(flags, status, message, tcjit):
    usual = "-o", "s.tcb", "--size", "N=3,D=4", "--target", "cpu"
    assert message in tcjit("export", "scale.tc", *usual, *flags, status=status).err
    assert [each.read_text() for each in Path().iterdir()] == [TEXT]
