"""Graphs that are saved, and einsum in a graph."""

import numpy as np
import pytest

import tcjit as tc
from tests.harness.processes import run_python

torch = pytest.importorskip("torch")

from tcjit.pytorch.operator import run  # noqa: E402
from tcjit.pytorch.portable import from_handle, portable  # noqa: E402

SQUARE = """def square(float(N) x) -> (y) { y(i) = x(i) * x(i) }  # '''"\\ {0} %s /
def wrong(float(N) x, float(N) g) -> (d) { d(i) = 7 * g(i) }"""
square = tc.define(SQUARE, name="square", backward="wrong")
double = tc.define("def double_it(float(N) x) -> (x) { x(i) = 2 * x(i) }", dynamic="N")

LOAD = """
import sys, torch, tcjit.pytorch.operator
x, state = torch.ones(5, device=sys.argv[2], requires_grad=True), torch.ones(5, device=sys.argv[2])
squared, total = torch.export.load(sys.argv[1]).module()(x, state)
print(total.item(), state.tolist(), torch.autograd.grad(squared.sum(), x)[0].tolist())
"""


@tc.define
def scaled(x, a):
    """s = square(x)  y(i) = a * s(i)"""


class Model(torch.nn.Module):
    def forward(self, x, state):
        return square(x), tc.einsum("i,i", scaled(x.detach(), 3.0), double(state))


def test_a_saved_graph_loads_in_a_fresh_process(tmp_path, device):
    length, inputs = torch.export.Dim("length"), (torch.ones(3, device=device), torch.ones(3, device=device))
    torch.export.save(torch.export.export(Model(), inputs, dynamic_shapes=[{0: length}] * 2), tmp_path / "model.pt2")
    assert run_python("-c", LOAD, tmp_path / "model.pt2", device) == f"30.0 {[2.0] * 5} {[7.0] * 5}\n"


def test_a_handle_carries_options_and_holds_only_plain_characters():
    kernel = tc.define(SQUARE, name="square", options={"precision": {"fast_math": True}}, dynamic="N")
    handle = portable(kernel.__tcjit__.handle)
    loaded = from_handle(handle)
    assert handle.isascii() and set(handle).isdisjoint("\"'\\/{} \n")
    assert loaded is not kernel.__tcjit__ and loaded.compiler.select().fast_math
    assert loaded.parsed.dynamic_names == ("N",)


def test_a_gradient_that_waits_for_its_types_is_carried():
    x = torch.ones(2)
    handle = portable((gradient := scaled.grad("x")).__tcjit__.handle)
    assert run(handle, [x, x], [3.0], "tnt", "", None)[0].tolist() == gradient(x, 3.0, x).tolist() == [6, 6]


def test_a_backward_in_python_stays_in_its_process():
    kernel, x = tc.define(SQUARE, name="square", backward=lambda x, g: 7 * g), torch.ones(2, requires_grad=True)
    handle = portable(kernel.__tcjit__.handle)
    assert torch.autograd.grad(run(handle, [x], [], "t", "", None)[0].sum(), x)[0].tolist() == [7, 7]
    [y] = run(handle.replace(kernel.__tcjit__.handle, "square.gone.0"), [x], [], "t", "", None)
    with pytest.raises(tc.ArgumentError, match="cannot carry"):
        y.sum().backward()


def test_a_program_that_cannot_be_read():
    handle = portable(square.__tcjit__.handle)
    for changed, message in ((handle[:-9], "damaged"), (handle.replace("%3A1%2C", "%3A2%2C", 1), "newer version")):
        with pytest.raises(tc.ArgumentError, match=message):
            from_handle(changed)


def test_a_graph_that_only_names_its_kernels():
    """Release 0.1.0 stored such handles."""
    kernel, x = tc.define("def old(float(N) x) -> (y) { y(i) = x(i) * x(i) }"), torch.full((2,), 3.0)
    handle = "old.f83c7edbead5fb06.0"
    assert run(handle, [x], [], "t", "", None)[0].tolist() == kernel(x).tolist()
    assert run(handle + '/[null, ["x"], ["y"]]', [x, x], [], "tt", "", None)[0].tolist() == [18, 18]
    with pytest.raises(tc.ArgumentError, match="has not defined"):
        from_handle("old.0000000000000000.0")


def test_einsum_in_a_whole_graph(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    def function(einsum, x, w):
        return einsum("i,i->", einsum("bi,bi->i", x, w), x[0])

    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *x: function(tc.einsum, *x), fullgraph=True, dynamic=True, backend=counter)
    for rows in (2, 4):
        x, w = torch.rand(rows, 3, device=device, requires_grad=True), torch.rand(1, 3, device=device)
        found, expected = compiled(x, w), function(torch.einsum, x, w)
        torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (found, expected)))
    assert counter.frame_count == 1


def test_a_mistake_in_a_compiled_einsum():
    torch._dynamo.reset()
    with pytest.raises(Exception, match="does not fit rank 1"):
        torch.compile(lambda x: tc.einsum("ij->", x), fullgraph=True, backend="eager")(torch.ones(2))


@pytest.mark.parametrize("name", ["0.block/größe", 'a"\nb'])
def test_any_text_may_name_a_short_form(name):
    def cube(x):
        """y(i) = x(i) * x(i) * x(i)"""

    kernel = tc.define(cube, name=name)
    assert from_handle(portable(kernel.__tcjit__.handle)).name == name
    assert kernel.grad().reference(torch.ones(1), torch.ones(1)).tolist() == [3]


def test_a_numpy_double_keeps_its_type():
    scale = tc.define("def scale(any(N) x, any a) -> (y) { y(i) = x(i) * a }")

    class Scaled(torch.nn.Module):
        def forward(self, x):
            return scale(x, np.sqrt(2.0))

    x = torch.ones(3)
    torch.testing.assert_close(torch.export.export(Scaled(), (x,)).module()(x), x.double() * 2**0.5, rtol=0, atol=0)
