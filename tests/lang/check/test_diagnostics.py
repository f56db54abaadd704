import pickle
import re

import numpy as np
import pytest

import tcjit as tc
from tests.harness.cases import bind

F32 = np.ones(4, np.float32)


def in_function(body, inputs="float(N) x, int32(N) n, float(N, N) m, float s"):
    return f"def f({inputs}) -> (y) {{ {body} }}"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (in_function("y(i) = x(i);"), "stray character ';'"),
        (in_function("y(i) = x[i]"), "subscripts use parentheses"),
        ("def f float(N) x) -> (y) { y(i) = x(i) }", r"expected \("),
        (in_function("y(i) = x(i) ** 3"), "write 'pow"),
        (in_function("y(i) -= x(i)"), "there is no '-='"),
        (in_function("y(i) max = x(i)"), "no space"),
        (in_function("y(i) = 1 where i in 0..4"), "lo:hi"),
        (in_function("y(i) = * x(i)"), "expected an expression"),
        (in_function("y(i) = min(1)"), "'min' takes 2 arguments"),
        ("def f(float(N + 1) x) -> (y) { y(i) = x(i) }", "no input fixes the size"),
        (in_function("y(i) = z(i)"), "undefined variable 'z'"),
        (in_function("y(i) = sqr(x(i))"), "did you mean 'sqrt'"),
        (in_function("y(i) = y(i) + x(i)"), "undefined variable 'y'"),
        (in_function("y(i) = x(i) * t  t = 1"), "undefined variable 't'"),
        (in_function("z(i) = x(i)"), "'y' is never written"),
        (in_function("y(i) = x(i)", "float(N) x, float(N) x"), "already defined"),
        (in_function("y(i) = t where t = x(i), t = 1"), "already defined"),
        (in_function("y(i, i) = x(i)"), "repeated on the left"),
        (in_function("y(N) = 1"), "is a size"),
        (in_function("y(i) = exp(i)", "float(N) exp"), "built-in function and cannot be redefined"),
        (in_function("y(i) = x(i) where N in 0:3"), "undefined variable 'N'"),
        (in_function("x(i) = 1  y(i) = x(i)"), "is an input"),
        (in_function("y(i) = m(i)"), "has 2 dimensions, but is read with 1 subscript"),
        (in_function("y = x"), "read with 0 subscripts"),
        (in_function("y(i) = N(i)"), "takes no subscripts"),
        (in_function("y(i) = x(i) + x.1"), "has 1 dimension"),
        (in_function("y(i) = x(i)  y(i) = y(i - 1)"), "recurrences"),
        (in_function("y(i) = x(i)  y(i) += y(i) * m(i, k)"), "while reducing over 'k'"),
        (in_function("y(i) = x(i)  y(i, j) = m(i, j)"), "first written with rank 1"),
        ("def f(float(N) x) -> (float(N, N) y) { y(i) = x(i) }", "declared with rank 2"),
        (in_function("y = g", "g"), "needs a type"),
        (in_function("y = g", "flaot g"), "did you mean 'float'"),
        (in_function("y(i) = x(x(i))"), "expected integral type"),
        (in_function("y(i) = 1 where i in 0:2.5"), "expected integral type"),
        (in_function("y(i) = n(i) ? 1 : 0"), "must be bool"),
        (in_function("y(i) = 0 where i in 0:N  y(i) += x(i)"), "wider than the int32"),
        ("def f(double(N) x) -> (float(N) y) { y(i) = x(i) }", "wider than the float32"),
        (in_function("y(i) = m(i, k)"), "'k' but does not specify a reduction"),
        (in_function("y(i) = x(i) where k in 0:3"), "but does not specify a reduction"),
        (in_function("y(i) = 1 where i in 0:n(0)"), "cannot infer the range of 'i'"),
        (in_function("y(i, j) = m(i, j) where j in 0:j"), "depends on 'j' itself"),
        (in_function("y(i) = 1 where i in 0:int32(sqrt(N))"), "cannot call 'sqrt'"),
        (in_function("y(i) = 1"), "where i in lo:hi"),
        (in_function("y(i) = 1 where i in 3:1"), "negative length"),
        (in_function("y = 99999999999999999999"), "does not fit"),
        ("def g(float x) -> (y) { y = x } " + in_function("y = s"), "give the name"),
    ],
)
def test_mistakes_are_explained(source, words):
    with pytest.raises(tc.ProgramError, match=words):
        tc.define(source)


LOOP_INPUTS = "float(B, T) x, int32(B) n"
LOOP_FORM = "a loop is written 'for t in 0:T {"


@pytest.mark.parametrize(
    ("body", "marked", "words"),
    [
        ("for t in range(T):\n y(b, t) = x(b, t)", "range", LOOP_FORM),
        ("for t in reversed(range(T)) { y(b, t) = x(b, t) }", "range", "write '0:T' here"),
        ("for t in 0:T:\n y(b, t) = x(b, t)", ":\n", LOOP_FORM),
        ("for t in 0:T  # steps\n y(b, t) = x(b, t)", "y(b", LOOP_FORM),
        ("for (t = 0; t < T; t++) { y(b, t) = x(b, t) }", "for (", LOOP_FORM),
        ("for t in 0:T { if t > 0 { y(b, t) = x(b, t) } }", "> 0", "there is no 'if'"),
        ("for t in 0:T { y(b, t) = x(b, t)  break }", "}", "guard each update"),
        ("for t in 0:T { }", "}", "something to repeat"),
        ("for t in 0:n(0) { y(b, t) = x(b, t) }", "n(0)", "cannot depend on data"),
        ("for t in 0:S { y(b, t) = x(b, t) }", "S", "undefined variable 'S'"),
        ("for T in 0:3 { y(b) = x(b, T) }", "T in", "already defined, as a size"),
        ("for t in 0:T { y(b, t) = x(b, t) where t in 0:T }", "t in 0:T }", "the loop gives it one value"),
        ("y(b, t) = pad(y(b, t - 1), 0) + pad(y(b, t + 1), 0) + x(b, t)", "y(b, t + 1)", "has no order"),
        ("y(b, t) = pad(y(b, t), 0) + x(b, t)", "y(b, t), 0", "the element that is being defined"),
        ("y(b, t) = pad(y(b, t / 2), 0) + x(b, t)", "y(b, t / 2)", "shifted by literals"),
        ("y(b, t) = pad(y(b, t - 1), 0) + x(b, t) where t in 0:n(b)", "t) =", "cannot run along 't'"),
        ("for t in 0:T { y(b, t) = pad(y(b, t + 1), 0) + x(b, t) }", "y(b, t + 1)", "the other way"),
        ("".join(f"for t{at} in 0:2 {{" for at in range(9)) + "y = 1" + "}" * 9, "{y = 1", "the limit is 8"),
    ],
)
def test_mistakes_in_loops_are_located(body, marked, words):
    with pytest.raises(tc.ProgramError, match=re.escape(words)) as caught:
        tc.define(text := in_function(body, LOOP_INPUTS))
    line, column = map(int, str(caught.value).split(":")[1:3])
    assert text.splitlines(keepends=True)[line - 1][column - 1 :].startswith(marked)


def help_for(body):
    with pytest.raises(tc.ProgramError) as caught:
        tc.define(in_function(body, LOOP_INPUTS))
    return str(caught.value).partition("help: ")[2]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("h(b) = h(b) + x(b, t)  y(b, t) = h(b)", [-1, -3, -6]),
        ("h(b) += x(b, t)  y(b, t) = h(b)", [-1, -3, -6]),
        ("h(b) max= x(b, t)  y(b, t) = h(b)", [-1, -1, -1]),
        ("y(b, t) = h(b)  h(b) = x(b, t)", [0, -1, -2]),
        ("y(b, t) = x(b, t) + (t > 0 ? y(b, t - 1) : 0)", [-1, -3, -6]),
    ],
)
def test_the_first_value_that_an_error_suggests_works(step, expected):
    loop = f"for t in 0:T {{ {step} }}"
    first = re.search("such as '(.*?)'", help_for(loop))[1]
    kernel = tc.define(in_function(f"{first}  {loop}", LOOP_INPUTS))
    assert kernel.reference(np.float32([[-1, -2, -3]]), np.int32([0])).tolist() == [expected]


def test_a_recurrence_without_pad_is_shown_with_it():
    read = re.search("'(pad.*?)'", help_for("y(b, t) = y(b, t - 1) + x(b, t)"))[1]
    kernel = tc.define(in_function(f"y(b, t) = {read} + x(b, t)", LOOP_INPUTS))
    assert kernel.reference(np.float32([[1, 2, 3]]), np.int32([0])).tolist() == [[1, 3, 6]]


def test_an_error_shows_the_place_the_text_and_a_fix(tmp_path):
    path = tmp_path / "mm.tc"
    path.write_text("def mm(float(M,K) A, float(K,N) B) -> (C) {\n  C(m,n) = A(m,k) * B(k,n)\n}\n")
    with pytest.raises(tc.Error) as caught:
        tc.load(path)
    assert str(pickle.loads(pickle.dumps(caught.value))).splitlines() == [
        f"{path}:2:16: error: this statement has the reduction variable 'k' but does not specify a reduction",
        "    C(m,n) = A(m,k) * B(k,n)",
        "                 ^",
        "help: write '+=!' to sum over k, starting from zero, or correct the name",
    ]


def test_an_error_in_a_docstring_points_into_the_python_file():
    with pytest.raises(tc.ProgramError) as caught:

        @tc.define
        def broken(x):
            """
            t(i) = x(i)
            y(i) = missing(i)
            """

    filename, line, column = str(caught.value).split(":")[:3]
    with open(filename) as file:
        assert file.read().splitlines()[int(line) - 1][int(column) - 1 :] == "missing(i)"


@pytest.mark.parametrize(
    ("inputs", "keywords", "kind", "words"),
    [
        ([F32], {}, TypeError, "expected 2 inputs"),
        ([F32, F32], {}, TypeError, "expected type int32"),
        ([F32, np.ones((4, 4), np.int32)], {}, TypeError, "expected rank 1"),
        ([F32[:3], np.ones(4, np.int32)], {}, ValueError, "must have length 4"),
        ([np.ma.array(F32), F32], {}, TypeError, "has a mask"),
        ([F32, [1, 2]], {}, TypeError, "'n': it is a list"),
        ([F32, np.ones(4, "datetime64[s]")], {}, TypeError, "datetime64"),
        ([F32], {"m": F32}, TypeError, "'m' is not one of its inputs"),
        ([F32, np.ones(4, np.int32)], {"out": [F32, F32]}, TypeError, "expected 1 output"),
        ([F32, np.ones(4, np.int32)], {"out": np.ones(4)}, TypeError, "expected type float32 in out="),
        ([F32, np.ones(4, np.int32)], {"out": np.ones(5, np.float32)}, ValueError, r"expected shape \(4,\)"),
        ([F32, np.ones(4, np.int32)], {"out": np.broadcast_to(F32[0], 4)}, TypeError, "cannot be written"),
        ([F32, np.ones(4, np.int32)], {"device": "tpu"}, ValueError, "unknown device"),
    ],
)
def test_bad_calls_are_explained(inputs, keywords, kind, words):
    kernel = tc.define(in_function("y(i) = x(i) + n(i)", "float(4) x, int32(N) n"))
    with pytest.raises(kind, match=words) as caught:
        kernel(*inputs, **keywords)
    assert isinstance(caught.value, tc.Error)


def test_one_size_with_two_lengths():
    with pytest.raises(tc.ShapeError, match="size N is 4 in dimension 0 of 'a', but 3 in dimension 0 of 'b'"):
        tc.define(in_function("y(i) = a(i) + b(i)", "float(N) a, float(N) b"))(F32, F32[:3])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (in_function("y(i) += m(i, k)"), r"\+=! instead of \+="),
        (in_function("y(i) = x(i + 2)"), r"does not start at 0(.|\n)*'i - 2'"),
        (in_function("t(i) = i < N ? x(i) : z(i - N)  y +=! t(i)", "float(N) x, float(M) z"), r"in 0:M \+ N"),
        (in_function("y +=! b(i)", "uint8(N) b"), r"wraps(.|\n)*int32\(b\(i\)\)"),
        (in_function("y +=! x(i) > 0"), "a sum into bool"),
        (in_function("t(i) = i > 0 ? x(i - 1) : 0  y +=! t(i)"), "where i in 0:N"),
        (in_function("y(i) = i < N - 1 ? x(i + 1) : x(i)"), "where i in 0:N"),
        (in_function("y = 1") + in_function("y = 2"), "the first definition is used"),
    ],
)
def test_warnings_say_how_to_fix(source, words):
    with pytest.warns(tc.ProgramWarning, match=words):
        kernel = tc.define(source)
        bind(
            kernel,
            [(3,) * len(kernel.__tcjit__.parsed.declared.tensors[name].box) for name in kernel.__tcjit__.parsed.inputs],
        )
