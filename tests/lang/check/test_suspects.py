"""Warnings for programs that are valid, but surely not meant. The configuration makes any other warning an error."""

import contextlib
import re
import sys
from unittest import mock

import numpy as np
import pytest

import tcjit as tc
from tcjit import library
from tcjit.compat.layers import database
from tcjit.lang.check.function import check
from tests.harness.examples import ROOT
from tests.harness.helps import applied

x, n = np.float32([-1.5, 0.5, 2.5, 1.25]), np.int32([1, 2, 3, 4])
m, b = np.float32(np.arange(12).reshape(3, 4) % 5), np.float32([1, 2, 3])
INPUTS = x, n, m, b, 0.5
HEADER = "float(N) x, int32(N) n, float(M, N) m, float(M) b, float s"


def in_function(body):
    return f"def f({HEADER}) -> (y) {{\n{body}\n}}"


def in_callee(body):
    return f"{in_function(body)}\ndef g({HEADER.replace(' x', ' u')}) -> (r) {{ r = f(u, n, m, b, s) }}"


MISTAKES = {
    "y(i) = x(i) * (1/2)": x / 2,
    "y(i) = 3 / 2 * x(i)": 1.5 * x,
    "y(i) = pow(n(i), 1 / 3)": n ** (1 / 3),
    "y(i) = x(i) > 1 / 2": x > 0.5,
    "y +=! 1 / N * x(i)": x.mean(),
    "y(i) = (1 - 1 / N) * x(i)": 0.75 * x,
    "y(i) = x(i) * sqrt(2 / x.0)": x * 0.5**0.5,
    "y(i) = x(i) * (-1 / n(i))": -x / n,
    "y(i) = x(i) * float(1 / 2)": x / 2,
    "y(i) = x(i) * c where c = 1 / N": x / 4,
    "y(i) = x(i) * (i / N)": x * np.arange(4) / 4,
    "y(i) = x(i)  y(i) += 1 / N": x + 0.25,
    "y(i) = 0 < x(i) < 2": (x > 0) & (x < 2),
    "y(i) = !(0 <= i - 1 < 2 <= N) ? x(i) : 0": x * [1, 0, 0, 1],
    "y(i) = n(i) == i + 1 == 2": n == 2,
    "y(i) +=! m(i, k) * x(k) + b(i)": m @ x + b,
    "y(i) +=! b(i) - m(i, k) * x(k)": b - m @ x,
    "y(i) +=! s * m(i, k) * x(k) - 2 * b(i)": m @ x / 2 - 2 * b,
    "y(i) +=! m(i, k) + b(i)": m.sum(1) + b,
    "y(i) +=! d * d / N + s where d = m(i, k) - b(i)": ((m - b[:, None]) ** 2).mean(1) + 0.5,
}


@pytest.mark.parametrize("placed", [in_function, in_callee])
@pytest.mark.parametrize("body", MISTAKES)
def test_the_fix_of_a_warning_gives_the_intended_value(body, placed):
    with pytest.warns(tc.ProgramWarning) as caught:
        tc.define(text := placed(body))
    assert len(caught) == 1
    value = tc.define(applied(caught[0].message, text)).reference(*INPUTS)
    np.testing.assert_allclose(value.astype(float), MISTAKES[body], rtol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        "y(i) = x(i) * (4 / 2) + x(i) / 2 + 1 / x(i)",
        "y(i) = x(i) * int32(7 / 2)",
        "y(i) = x(i) * (N / 2) + exp(i - N / 2) + x(i) * (i - 5 / 2) + x(i) * (i / 2)",
        "y(i) = x(i + 1 / 2) where i in 0:7 / 2",
        "y(i) = n(i) + 7 / 2",
        "y(i) = n.dtype(clamp(v, 0, 9)) + n.dtype(2 * n(i)) where v = round(x(i))",
        "y +=! n(i) / 2  y += int32(n(i) / N)  y += n(i) / n(0)",
        "y(i) = (0 < x(i)) < 2",
        "y(i) = 0 < x(i) == (n(i) > 2)",
        "y(i) +=! m(i, k) - b(i)",
        "y(i) +=! (m(i, k) * x(k) + b(i))",
        "y(i) +=! m(i, k) * x(k) + b(i) / N",
        "y(i) +=! exp(m(i, k) - b(i)) + (m(i, k) + b(i)) * x(k)",
        "y(i) +=! -0.5 * m(i, k) * m(i, k) - log(b(i)) - 0.92",
        "y(i) +=! m(i, k) * x(k) + 1",
        "y(i) max=! m(i, k) * x(k) + b(i)",
        "y(i) = x(i) * b(i) where i in 0:M",
        "y(i) = x(i) * pad(b(i), 0)",
        "y(i) = m(i, i)",
        "d(i) = x(i + 1) - x(i)  y(i) = d(i) * x(i)",
        "y(i) = x(i)  y(i) += b(i)",
    ],
)
def test_what_may_be_meant_passes(body):
    tc.define(in_function(body)).reference(*INPUTS)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (in_function("y(i) = n(i) > 0 == i > 0"), "in parentheses"),
        (in_function("y(i) = n(i) > 0 & i < 2"), "in parentheses"),
        (in_function("y(i) +=! x(k) + b(i)"), "a statement of its own"),
        ("def over(v) = v / 2\n" + in_function("y(i) = x(i) * over(1)"), "pass a float"),
    ],
)
def test_a_warning_with_no_certain_text(text, words):
    with pytest.warns(tc.ProgramWarning, match=words):
        tc.define(text)


def test_the_short_form_warns_at_its_first_call():
    @tc.define
    def halved(x):
        """y(i) = x(i) * (1 / 2)"""

    halved.reference(n)
    with pytest.warns(tc.ProgramWarning, match=re.escape("write '(1.0 / 2)' here")):
        halved.reference(x)


def test_different_sizes_warn_only_where_the_lengths_differ():
    text = "def f(float(N) x, float(M) b) -> (y) { y(i) = x(i) * b(i) }"
    kernel = tc.define(text)
    kernel.reference(x, x)
    with pytest.warns(tc.ProgramWarning, match="'i' runs over 4 elements of 'x', but 3 of 'b'") as caught:
        kernel.reference(x, b)
    clause = re.search("'(where .*)'", str(caught[0].message))[1]
    np.testing.assert_array_equal(tc.define(text.replace("}", clause + "}")).reference(x, b), x[:3] * b)
    tc.define(text.replace("N", "4").replace("M", "3")).reference(x, b)


def assert_quiet(kernel):
    """At any lengths."""
    parsed = kernel.__tcjit__.parsed
    program = check(parsed.function, parsed.guessed_types())
    assert not [rule.span.text for rule in program.rules if "the shorter wins" in rule.message]


def assert_gradient_is_quiet(kernel):
    with contextlib.suppress(tc.Error):  # not every program has one
        rules = kernel.grad().__tcjit__.parsed.declared.rules
        assert all(rule.is_error for rule in rules)


def test_the_examples_are_quiet():
    for path in (ROOT / "examples").glob("*.tc"):
        assert_quiet(kernel := tc.load(path))
        assert_gradient_is_quiet(kernel)


def test_the_library_is_quiet():
    for name in library.__all__:
        assert_quiet(getattr(library, name))


def test_the_layers_are_quiet():
    for layer in database.values():
        for text in (layer[part] for part in ("lang", "grad") if part in layer):
            constants = dict.fromkeys(re.findall(r"\{(\w+)\}", text), 3)
            names = {"dimParams": "N", "dimIndices": "i"} if constants else {}
            assert_quiet(tc.define(text, constants=constants | names))


def test_the_corpus_is_quiet():
    pytest.importorskip("torch")
    with mock.patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]):
        import corpus
    for text in {each.source for each in corpus.WORKLOADS}:
        assert_quiet(tc.define(text))


def test_einsum_is_quiet():
    np.testing.assert_allclose(tc.einsum("ij,j->i", m, x), m @ x)
