"""Slips from NumPy, PyTorch, einsum and C. The text that a help offers must give the intended value."""

import pickle
import re

import numpy as np
import pytest

import tcjit as tc
from tests.harness.helps import applied, offers_text

x, z = np.float32([-1.5, 0.5, 2.5, 3.25]), np.float32([2, -0.75, 0.25, 1.5])
n = np.int32([-7, 0, 3, 5001])
m, w = np.float32(np.arange(12).reshape(3, 4) * 5 % 7 - 2.5), np.float32(np.arange(8).reshape(4, 2) % 5 - 1)
INPUTS = {"x": x, "z": z, "n": n, "m": m, "w": w, "s": np.float32(0.75)}
s = INPUTS["s"]
HEADER = "float(N) x, float(N) z, int32(N) n, float(M, N) m, float(N, P) w, float s"


def in_function(body):
    return f"def f({HEADER}) -> (y) {{\n{body}\n}}"


def in_callee(body):
    return f"{in_function(body)}\ndef outer({HEADER}) -> (r) {{ r = f({', '.join(INPUTS)}) }}"


def run_text(text):
    return tc.define(text).reference(**INPUTS)


def short_form(text, names):
    scope = {}
    exec(f"def f({', '.join(names)}): pass", scope)
    scope["f"].__doc__ = text
    return tc.define(scope["f"])


def run_short_form(text):
    used = {name: value for name, value in INPUTS.items() if re.search(rf"(?<![.\w]){name}\b", text)}
    return short_form(text, used).reference(**used)


def mended(text, run):
    """The value, once every help has been followed."""
    for attempt in range(5):
        try:
            value = run(text)
        except tc.Error as error:
            text = applied(error, text)
        else:
            assert attempt, "this is no slip"
            return value
    raise AssertionError(f"the helps lead nowhere: {text}")


def help_for(text, run=run_text):
    with pytest.raises(tc.ProgramError) as caught:
        run(text)
    return str(caught.value).rpartition("help: ")[2]


SLIPS = {
    # Python's operators
    "y(i) = x(i) if x(i) > 0 else z(i)": np.where(x > 0, x, z),
    "y(i) = 1 + x(i) if x(i) > 1 else 2 if z(i) > 0 else 3": np.where(x > 1, 1 + x, np.where(z > 0, 2, 3)),
    "y(i) = x(i) > 0 and z(i) > 0": (x > 0) & (z > 0),
    "y(i) = x(i) < 0 or z(i) > 1 and x(i) > 3": (x < 0) | ((z > 1) & (x > 3)),
    "y(i) = not x(i) > 0": x <= 0,
    "y(i) = not (x(i) > 0) and z(i) > 0": (x <= 0) & (z > 0),
    "y(i) = x(i) > 0 & z(i) > 0": (x > 0) & (z > 0),
    "y(i) = x(i) ** 2": x**2,
    "y(i) = -x(i) ** 2": -(x**2),
    "y(i) = 1 / x(i) ** 2": 1 / x**2,
    "y(i) = n(i) ** 2 - 25010000": n**2 - 25010000,
    "y(i) = 3 * (x(i) - z(i)) ** 3": 3 * (x - z) ** 3,
    "y(i) = 2 ** -z(i) ** 2 * 3": 2 ** -(z**2) * 3,
    "y(i) = 2 * x(i) ^ 2 + z(i) ^ 3": 2 * x**2 + z**3,
    "y(i) = x(i ^ 1) ^ 2 where i in 0:4": x[[1, 0, 3, 2]] ** 2,
    "y(i) = x(i) // 2": x // 2,
    "y(i) = 3 * n(i) // 2": 3 * n // 2,
    "y(i) = x(i // 2)": x.repeat(2),
    "y(i) = +x(i)": x,
    "y(i) = x(i)  y(i) -= z(i) + 1": x - z - 1,
    "y(i) = x(i)  y(i) /= z(i) * 2": x / (z * 2),
    "y(j) = x(j)  y(j) -= m(i, j)": x - m.sum(0),
    "y(j) = x(j)  y(j) /= m(i, j)": x / m.prod(0),
    "y(i) = n(i)  y(i) &= 4 | 1": n & 5,
    "y(i) = n(i)  y(i) %= 4": n % 4,
    "y(i) = x(i)  y(i) **= 2": x**2,
    # Subscripts and lengths
    "y[i] = x[i]": x,
    "y(i, j) = m[i, j]": m,
    "y[i][j] = m[i][j]": m,
    "y(i, j) = m(i)(j)": m,
    "y(j, i) = m.T[j, i]": m.T,
    "y(i) = x(i) - x(-1)": x - x[-1],
    "y(i) = m[i, -2]": m[:, -2],
    "y(i) = x(i) / x.shape[0]": x / 4,
    "y(i) +=! m(i, k) / m.size(1)": m.mean(1),
    "y(i) +=! m(i, k) / m.size()[1]": m.mean(1),
    "y(i) = x(i) / len(x)": x / 4,
    "y(i) +=! m(i, :)": m.sum(1),
    "y(i, :) = m(i, :) * x(:)": m * x,
    "y(i, j) = x[:, None] * z[None, :]": np.outer(x, z),
    "y = x[:, np.newaxis] - z[:]": x[:, None] - z,
    "y(i) = x(i) where i in range(3)": x[:3],
    "y +=! x(i) where i in range(1, len(x))": x[1:].sum(),
    "y(i) = x(i) where i in 0..2": x[:2],
    # Whole arrays
    "y = x + z": x + z,
    "y = np.exp(m) * x + s": np.exp(m) * x + s,
    "y(i) = x(i) * z": x * z,
    "y = m.T": m.T,
    "y = m @ w": m @ w,
    "y = w.T @ m.T": (m @ w).T,
    "y = torch.matmul(m, w)": m @ w,
    "y = F.relu(m @ w + 1)": np.maximum(m @ w + 1, 0),
    "y(i, j) = m(i, k) @ w(k, j)": m @ w,
    "y = np.dot(x, z)": x @ z,
    "y = np.outer(x, z)": np.outer(x, z),
    'y = np.einsum("ij,jk->ki", m, w)': (m @ w).T,
    "y(ik) +=! m(ij) * w(jk)": m @ w,
    "y = F.softmax(m, dim=-1)": np.exp(m) / np.exp(m).sum(1, keepdims=True),
    # Reductions
    "y = sum(x(i))": x.sum(),
    "y = x.sum()": x.sum(),
    "y = sum(x(i) - s)": (x - s).sum(),
    "y = sum(x(i) * z(i) + s)": (x * z + s).sum(),
    "y = sum(x(i) > 0)": (x > 0).sum(),
    "y = sum(x(k) * z(k) for k in range(3))": x[:3] @ z[:3],
    "y(i) = sum(m(i, k))": m.sum(1),
    "y(i) = sum(m(i, :))": m.sum(1),
    "y(j) = np.sum(m(i, j), axis=0)": m.sum(0),
    "y(i) = m.sum(1)": m.sum(1),
    "y = m.sum(dim=0)": m.sum(0),
    "y = (m * m).sum(axis=(0, 1))": (m * m).sum(),
    "y = m / m.sum(-1, keepdim=True)": m / m.sum(-1, keepdims=True),
    "y(i) = x(i) / sum(x(i))": x / x.sum(),
    "y(j) = sum(m(i, j)) + x(j)": m.sum(0) + x,
    "y(i) = sum(m(i, k) * x(k)) / sum(x(k))": m @ x / x.sum(),
    "y(i) = mean(m(i, k) + 1)": m.mean(1) + 1,
    "y = n.mean()": n.mean(),
    "mean(i) = mean(m(i, k))  y(i) = mean(i)": m.mean(1),
    "y = sqrt(mean((x - z) ** 2))": np.sqrt(np.mean((x - z) ** 2)),
    "y(i) = max(m(i, k))": m.max(1),
    "y = np.min(m, 0)": m.min(0),
    "y = np.prod(x)": x.prod(),
    "y(i) = argmax(m(i, k))": m.argmax(1),
    "y = any(x(i) > 3)": True,
    "y = n.all()": False,
    "y(i) max =! m(i, k)": m.max(1),
    "y(i) argmin= m(i, k)": m.argmin(1),
    # Functions
    "y(i) = np.exp(x(i))": np.exp(x),
    "y(i) = torch.sigmoid(x[i])": 1 / (1 + np.exp(-x)),
    "y(i) = torch.nn.functional.relu(x(i))": np.maximum(x, 0),
    "y(i) = math.tanh(x(i))": np.tanh(x),
    "y(i) = jnp.arctan2(x(i), z(i))": np.arctan2(x, z),
    "y(i) = (x(i) - 1).abs().sqrt()": np.sqrt(abs(x - 1)),
    "y(i) = np.maximum(x(i), 0)": np.maximum(x, 0),
    "y(i) = torch.min(x(i), z(i))": np.minimum(x, z),
    "y(i) = max(x(i), z(i), 1)": np.maximum(np.maximum(x, z), 1),
    "y(i) = np.clip(x(i), 0, 1)": x.clip(0, 1),
    "y(i) = np.clip(x(i), None, 1)": x.clip(None, 1),
    "y(i) = x(i).clamp(min=0)": x.clip(0, None),
    "y(i) = np.power(x(i), 3)": x**3,
    "y(i) = 1 / np.square(x(i))": 1 / x**2,
    "y(i) = np.round(x(i))": np.round(x),
    "y(i) = 2 * np.remainder(n(i), 4)": 2 * (n % 4),
    "y(i) = np.mod(x(i), 2)": x % 2,
    "y(i) = math.log(x(i) + 2, 2)": np.log2(x + 2),
    "y(i) = sign(x(i)) / 2": np.sign(x) / 2,
    "y(i) = 2 * torch.add(x(i), z(i))": 2 * (x + z),
    "y(i) = where(x(i) > 0, x(i), z(i))": np.where(x > 0, x, z),
    "y(i) = 1 + torch.where(x(i) > 0, x(i), 0) * 2": 1 + np.where(x > 0, x, 0) * 2,
    "y(i) = x(i).masked_fill(z(i) < 0, 9)": np.where(z < 0, 9, x),
    "y(i) = np.logical_and(x(i) > 0, z(i) > 0)": (x > 0) & (z > 0),
    # Types and constants
    "y(i) = n(i).astype(np.float32) / 2": n / 2,
    "y(i) = (n(i).astype(float) + 1e9) % 7": (n + 1e9) % 7,
    "y(i) = x(i).to(torch.int32)": x.astype(np.int32),
    "y(i) = n(i).to(x.dtype) / 2": n / 2,
    "y(i) = n(i).float() / 2": n / 2,
    "y(i) = x(i).long()": x.astype(np.int64),
    "y(i) = x(i) * math.pi": x * np.pi,
    "y(i) = x(i) * np.e": x * np.e,
    'y(i) = x(i) > 0 ? x(i) : float("inf")': np.where(x > 0, x, np.inf),
    "y(i) = x(i) > 0 ? x(i) : float('-inf')": np.where(x > 0, x, -np.inf),
    "y(i) = x(i) > 0 ? x(i) : -np.inf": np.where(x > 0, x, -np.inf),
    "y(i) = x(i) > 0 ? x(i) : np.nan": np.where(x > 0, x, np.nan),
    "y(i) = x(i) > 0 ? True : False": x > 0,
    # C
    "y(i) = x(i) * 0.5f": x / 2,
    "y(i) = n(i) * 1000000L": n.astype(np.int64) * 1000000,
    "y(i) = expf(x(i))": np.exp(x),
    "y(i) = fmaxf(x(i), 0)": np.maximum(x, 0),
    "y(i) = std::exp(x(i))": np.exp(x),
    "y(i) = (float)n(i) / 2": n / 2,
    "y(i) = (int)(x(i) * 3) + 1": (x * 3).astype(np.int32) + 1,
    "y(i) = x(i) * M_PI": x * np.pi,
    "t(i) = x(i); y(i) = t(i);": x,
    "// doubled\ny(i) = 2 * x(i)": 2 * x,
    "y(i) = 2 * x(i) // x is doubled": 2 * x,
    "y(i) = 2 * x(i) /* doubled */": 2 * x,
    "y(i) = 2 /* twice */ * x(i)": 2 * x,
    # Control flow
    "y(i) = x(i)\nreturn y": x,
    "y = 0.0  for t in range(4) { y = 2 * y + x(t) }": x @ [8, 4, 2, 1],
    "y = 0.0  for t in reversed(range(4)) { y = 2 * y + x(t) }": x @ [1, 2, 4, 8],
    "y = 0.0  for (int t = 0; t < 4; t++) { y = 2 * y + x(t) }": x @ [8, 4, 2, 1],
}
# These need the ranks that a header gives.
RANKED_SLIPS = {
    "y(i) +=! m(i, k) / m.shape[-1]": m.mean(1),
    "y +=! m(i, k) / m.numel()": m.mean(),
    "y = m @ x": m @ x,
    "y = m.max()": m.max(),
    "y = np.cumsum(x)": x.cumsum(),
    "y(i) = x(i) where i in range(N - 1)": x[:3],
}


def assert_mends(text, run, expected):
    value = mended(text, run)
    assert value.shape == np.shape(expected)
    np.testing.assert_allclose(value.astype(float), np.asarray(expected, float), rtol=1e-5)


@pytest.mark.parametrize("body", SLIPS | RANKED_SLIPS)
def test_a_help_gives_the_intended_value(body):
    assert_mends(in_function(body), run_text, (SLIPS | RANKED_SLIPS)[body])


@pytest.mark.parametrize("body", SLIPS)
def test_in_the_short_form(body):
    assert_mends(body, run_short_form, SLIPS[body])


@pytest.mark.parametrize("body", SLIPS)
def test_in_a_called_function(body):
    assert_mends(in_callee(body), run_text, SLIPS[body])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("v ** 2", x**2),
        ("v ^ 3", x**3),
        ("expf(v)", np.exp(x)),
        ("v if v > 0 else 0", x.clip(0)),
        ("v * M_PI", x * np.pi),
    ],
)
def test_in_a_function_of_values(value, expected):
    assert_mends(f"def g(v) = {value}\n" + in_function("y(i) = g(x(i))"), run_text, expected)


@pytest.mark.parametrize(
    "parameter",
    [
        "float32[M, N] m",
        "float m[M][N]",
        "float m(M, N)",
        "m: float(M, N)",
        "m: np.float32[M, N]",
        "const float(M, N) m",
    ],
)
def test_a_parameter_is_respelled(parameter):
    text = f"def f(float(N) x, {parameter}) -> (y) {{ y(i) +=! m(i, k) * x(k) }}"
    assert_mends(text, lambda text: tc.define(text).reference(x, m), m @ x)


def test_a_docstring_in_the_notation_of_einsum():
    assert_mends("ij,jk->ik", lambda text: short_form(text, "mw").reference(m, w), m @ w)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y(i) = x(i) + eps", "add it as a parameter, such as 'float eps'"),
        ("y +=! x(i) * scale", "add it as a parameter, such as 'float scale'"),
        ("y(i) = 1 where i in 0:count", "add it as a parameter, such as 'int count'"),
        ("y(i) = x(i) // step", "'#' to start a comment"),
        ("y(i) = x(i) > 0 ? x(i) : None", "leave out the indices"),
        ("y(i) = x[1:]", "subscripts use parentheses"),
        ("y(i) = x(1:3)", "use an index"),
        ("y = m.reshape(12)", "compute the subscripts"),
        ("y = topk(x, 2)", "r ranks 0:K"),
        ("y = frobnicate(x)", "define a function of that name"),
        ("y = torch.cat([x, z])", "write each part"),
        ("y = np.zeros(N)", "with a range"),
        ("y = x.std()", "which sums over"),
        ("y(i) = np.max(x(i), 0)", "built-ins"),
        ("y(i) = F.gelu(x(i), approximate='tanh')", "built-ins"),
        ("y = F.softmax(m, dim=0)", "built-ins"),
        ("y(i) = x(i) where i in range(0, N, 2)", "lo:hi"),
        ("y(i) = x(i)  return y(i) * 2", "name that after '->'"),
        ("float y(i) = x(i)", "leave the type out"),
        ("y(i) = x(i)  y(i) =+ z(i)", "'+='"),
        ("y(i) = softmax(x(i))", "write 'p = softmax(x)'"),
        ("for i in range(N):\n  y(i) = x(i)", "a loop is written"),
        ("pi(i) = x(i)  y(i) = pi(i) * math.pi", "built-ins"),
    ],
)
def test_no_text_is_offered_where_it_could_mean_something_else(body, words):
    with pytest.raises(tc.ProgramError, match=re.escape(words)) as caught:
        tc.define(in_function(body))
    assert not offers_text(caught.value)


def test_the_short_form_takes_a_value_as_a_parameter_of_the_python_function():
    assert help_for("y(i) = x(i) + eps", run_short_form) == "add 'eps' as a parameter of the Python function"
    assert "'x.0'" in help_for("y +=! x(i) / N", run_short_form)


def test_a_slip_in_a_kernel_that_is_called():
    square = short_form("y(i) = v(i) ^ 2", "v")
    with pytest.raises(tc.TypeMismatch, match=r"(?s)docstring of f.*in this call.*write 'v\(i\) \* v\(i\)' here"):
        tc.define(f"def g(float(N) x) -> (y) {{ y = square(x) }}  # {square.name}")


@pytest.mark.parametrize("name", "sum mean np range and not if len True nan expf F return clip".split())
def test_a_program_keeps_its_own_names(name):
    text = f"def f(float(N) {name}) -> (y) {{ y(i) = 2 * {name}(i) + {name}.0 MORE }}"
    np.testing.assert_array_equal(tc.define(text.replace("MORE", "")).reference(x), 2 * x + 4)
    assert_mends(text.replace("MORE", f"+ {name}[i] ** 2"), lambda text: tc.define(text).reference(x), 2 * x + 4 + x**2)
    assert "one subscript for each" in help_for(text.replace("MORE", f"+ {name}(i, i)"), tc.define)


def test_a_valid_program_is_not_searched(monkeypatch):
    monkeypatch.setattr("tcjit.lang.habits.helps.Scene", None)
    assert run_text(in_function("y +=! x(i) * pi")) == pytest.approx(x.sum() * np.pi)


def test_an_error_with_a_help_keeps_its_class_and_pickles():
    with pytest.raises(tc.TypeMismatch) as caught:
        tc.define(in_function("y(i) = x(i) ^ 2"))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    "value",
    [
        "x(i)" + " ** 2" * 20_000,
        "x(i)" + " ** 2" * 190,
        "sign(" * 90 + "x(i)" + ")" * 90,
        "np.exp(" * 70 + "x" + ")" * 70,
        "sum(" * 100 + "m" + ")" * 100,
        "m" + ".T" * 190,
        "not " * 390 + "x(i)",
        "x(i) " + "/* " * 30_000,
        "x(i) //" + " " * 100_000 + "$",
        "x(i) $ " + "// a b =" * 10_000,
        "x" + "[i]" * 30_000,
        "x(i) $" + "'a" * 50_000,
    ],
    ids=range(12),
)
def test_a_hostile_text_is_refused(value):
    with pytest.raises(tc.ProgramError):
        tc.define(in_function(f"y(i) = {value}"))


def test_a_transpose_in_place_is_not_taken_for_a_recurrence():
    with pytest.raises(tc.ProgramError, match=r"help: write the result to another tensor$"):
        tc.define("def f(float(N, N) m) -> (m) { m(i, j) = m(j, i) }")
