import pickle

import numpy as np
import pytest

import tcjit as tc
from tests.harness.examples import ROOT
from tests.harness.processes import run_python

A, B = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)


@tc.define
def matmul(A, B):
    """C(m, n) +=! A(m, k) * B(k, n)"""


@tc.define(results=("mean", "top"))
def statistics(x, scale=2):
    """
    mean +=! x(i) * scale / x.0
    top max=! x(i)
    """


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64"])
def test_the_short_form_serves_every_dtype(dtype):
    np.testing.assert_array_equal(matmul(A.astype(dtype), B.astype(dtype)), (A @ B).astype(dtype), strict=True)


def test_the_short_form_needs_equal_lengths_as_einsum_does():
    with pytest.raises(tc.ShapeError, match="'k' runs over 3 elements of 'A', but 2 of 'B'"):
        matmul(A, A)


def test_inputs_by_keyword_defaults_and_several_results():
    x = np.float16([1, 2, 6])
    assert statistics(x) == statistics(scale=2, x=x) == (6, 6)
    mean, _ = statistics(x, 0.5)
    assert (mean, mean.dtype) == (1.5, np.float16)
    assert statistics(x, np.float32(0.5))[0].dtype == np.float32


def test_a_python_float_keeps_its_digits_beside_double_data():
    assert statistics(np.ones(1), 0.1)[0] == 0.1


def test_an_input_may_be_named_like_a_keyword_of_the_call():
    kernel = tc.define("def f(double(N) out, double device) -> y { y(i) = out(i) * device }")
    assert kernel(out=A[1], device=2).tolist() == kernel(A[1], 2, device="cpu").tolist() == [6, 8, 10]


def test_a_whole_def_in_a_docstring_and_its_text():
    @tc.define
    def anything():
        """
        def twice(double(N) x) -> (y) {
            y(i) = 2 * x(i)
        }
        """

    assert anything(A[1]).tolist() == [6, 8, 10]
    assert str(anything) == "def twice(double(N) x) -> (y) {\n    y(i) = 2 * x(i)\n}"
    assert str(statistics) == "mean +=! x(i) * scale / x.0\ntop max=! x(i)"
    assert (matmul.__name__, repr(matmul)) == ("matmul", "<tcjit.Kernel matmul(A, B)>")


def test_a_script_for_tensor_comprehensions():
    source = """
    def other(double(N) x) -> (y) {{ y(i) = x(i) }}
    def pool(double(N) x) -> (y) {{ y(i) max=! x({stride} * i + k) where k in 0:{stride} }}"""
    pool, out = tc.define(source, name="pool", constants={"stride": 3}), np.empty(4)
    assert pool(B.ravel(), options=tc.Options("naive"), outputs=out, cache="not-tuned-yet") is out
    assert out.tolist() == [2, 5, 8, 11]


def test_a_kernel_can_be_pickled():
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(matmul))(A, B), A @ B)


def test_source_needs_only_shapes():
    for target in ("cpu", "cuda"):
        source = matmul.source((64, 32), (32, 64), target=target)
        assert f"primitives.{target}" in source
        assert "# C(m, n) +=! A(m, k) * B(k, n)" in source
        compile(source, "generated", "exec")


def test_fast_math_is_close(device):
    kernel, x = tc.define("def f(float(N) x) -> y { y(i) = exp(x(i)) / sqrt(x(i)) }"), np.float32([0.5, 3])
    fast = kernel(x, options={"precision": {"fast_math": True}}, device=device)
    np.testing.assert_allclose(fast, np.exp(x) / np.sqrt(x), rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tc.define(lambda x: None), "no docstring"),
        (lambda: tc.define(3), "TC text or a function"),
        (lambda: tc.define("C(i) = A(i)"), "expected def"),
        (lambda: tc.define("# nothing"), "no function found"),
        (lambda: tc.define("def f() -> y { y = 1 }", name="g"), "no function 'g'"),
        (lambda: tc.define("def f() -> y { y = {n} }", constants={"n": 1}), "own braces"),
        (lambda: tc.load("missing.tc"), "cannot read missing.tc"),
        (lambda: matmul(A, B, options="defualt"), "did you mean 'default'"),
        (lambda: matmul.source(A, B, target="metal"), "'cuda' or 'cpu'"),
    ],
)
def test_misuse_is_explained(make, words):
    with pytest.raises(tc.Error, match=words):
        make()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_programs_as_editors_save_them(encoding, tmp_path):
    path = tmp_path / "a program.tc"
    path.write_bytes("# café\r\ndef f(double(N) x) -> y {\r\n\ty(i) =\u00a0x(i) + 1\r\n}".encode(encoding))
    assert tc.load(path)(A[0]).tolist() == [1, 2, 3]


def test_the_quickstart_example(tmp_path):
    assert "agrees with NumPy" in run_python(ROOT / "examples/quickstart.py", 3, cwd=tmp_path)
    assert tc.Options.load(tmp_path / "matmul.yaml").tuned


def test_the_variable_length_example():
    assert "compiled once" in run_python("-W", "error", ROOT / "examples/variable_length.py")


def test_the_pytorch_example():
    pytest.importorskip("torch")
    assert run_python(ROOT / "examples/pytorch_layer_norm.py").count("agrees with PyTorch") == 2
