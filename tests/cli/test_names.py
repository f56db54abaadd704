"""No name or text from a program or its options becomes code."""

import ast
import keyword

import numpy as np
import pytest

import tcjit as tc
from tests.harness.examples import ROOT

AWKWARD = "lambda cuda range float32_ None __import__ __debug__ KERNEL pointer numba t1 _ first_block".split()
ROLES = "def {0}(float({1}, K) {2}, float {3}) -> ({4}) {{ {5}({6}) +=! {2}({6}, {7}) * {3} \n {4}(j) = {5}(j) + {1} }}"
MATMUL = (ROOT / "examples/matmul.tc").read_text()
SHAPES = (64, 32), (32, 48)


def code_of(source):
    return ast.dump(ast.parse(source))


def is_free(name):
    try:
        return bool(tc.define(f"def f(float {name}) -> y {{ y = {name} }}"))
    except tc.ProgramError:  # a word of the language
        return False


@pytest.mark.parametrize("turn", [0, 4, 8])
def test_awkward_names_compute_the_same(turn, device):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    kernel = tc.define(ROLES.format(*(AWKWARD * 2)[turn:]))
    assert kernel(x, 2.0, device=device).tolist() == (2 * x.sum(1) + 3).tolist()


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "statement",
    [
        "y(m, n) +=! A(m, k) * A(k, n) * ({})",
        "y(m, n) = tanh(exp(A(m, n))) * ({})",
        "y(m) max=! pad(A(m - 1, k), 0) * ({}) where m in 0:N",
        "y(m) argmax=! half(A(m, k)) * ({})",
        "y(n) = A(n, 0)  y(int(A(m, 1)) % N) += A(m, 2) * ({})",
    ],
)
def test_no_input_hides_what_the_code_imports(statement, target):
    def tree(names):
        inputs = "".join(f", float {name}" for name in names)
        kernel = tc.define(f"def f(float(N, N) A{inputs}) -> y {{ {statement.format(' + '.join(names))} }}")
        return list(ast.walk(ast.parse(kernel.source((500, 500), *[1.0] * len(names), target=target))))

    def imports(nodes):
        return {node.name for node in nodes if isinstance(node, ast.alias)} | {"range"}

    nodes = tree(list(filter(is_free, sorted(imports(tree(["a"])) | set(keyword.kwlist)))))
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    assert not imports(nodes) & (assigned | {node.arg for node in nodes if isinstance(node, ast.arg)})


@pytest.mark.parametrize("text", ["\rboom()", "\x0cboom()", "\u2028boom()", '""" + boom() + """', "\\", "\0"])
def test_comments_and_the_kernels_name_stay_out_of_the_code(text):
    def product(A, B):
        pass

    product.__doc__ = f"C(m, n) +=! A(m, k) # {text}\n * B(k, n)"
    generated = tc.define(product, name=f"f\nboom(){text}").source(*SHAPES)
    assert code_of(generated) == code_of(tc.define(MATMUL).source(*SHAPES))


def test_text_in_options_stays_out_of_the_code():
    text, kernel = "n)\nboom()  #", tc.define(MATMUL)
    for pins in ({"lanes": text}, {"threads": {"m": text}}, {"threads": {text: 2}}, {text: {"lanes": "n"}}):
        with pytest.raises(tc.ScheduleError):
            kernel.source(*SHAPES, target="cuda", options={"schedule": pins})
    data = tc.Options.load(ROOT / "tests/options/version_1.yaml").to_dict()
    data["tuned"][0] |= {"name": text, "device": text}
    data["tuned"][0]["schedule"]["C"] |= {"lanes": text, "shared": {"A": text}, text: 1}
    generated = kernel.source(*SHAPES, target="cuda", options=data)
    assert "LAUNCH_BOUNDS = (24, 3)" in generated
    assert "boom" not in generated
