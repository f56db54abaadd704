"""Files as editors save them and people type them."""

import codecs
import json
import os
import pickle

import numpy as np
import pytest

import tcjit as tc
from tests.harness.examples import ROOT

MATMUL = ROOT / "examples/matmul.tc"
REMARK = "# Größe\u2019s café\u2026 plus: more\n"
FORMS = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "utf-32 with no mark": lambda text: text.encode("utf-32-be"),
    "a utf-8 mark before windows-1252": lambda text: codecs.BOM_UTF8 + text.encode("cp1252"),
    "windows-1252": lambda text: text.replace(" ", "\xa0").encode("cp1252"),
    "tabs": lambda text: text.replace("  ", "\t").replace(": ", ":\t").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "narrow spaces": lambda text: text.replace(" ", "\u202f").encode(),
}


def saved(sample, form, folder):
    path = folder / "my files" / f"é copy {sample.name}"
    path.parent.mkdir()
    path.write_bytes(FORMS[form](REMARK + sample.read_text()))
    return path


@pytest.mark.parametrize("form", FORMS)
def test_a_program(form, tmp_path, tcjit):
    clean = ROOT / "examples/kmeans.tc"
    assert tcjit("check", saved(clean, form, tmp_path)) == tcjit("check", clean)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sample", ["examples/options.yaml", "tests/options/version_1.yaml"])
def test_options_load_and_keep_their_comments(sample, form, tmp_path):
    clean, path = tc.Options.load(ROOT / sample), saved(ROOT / sample, form, tmp_path)
    assert tc.Options.load(path) == clean
    (change := tc.Options.from_dict({"tuner": {"seed": 9}})).save(path)
    assert tc.Options.load(path) == clean.updated_with(change)
    assert path.read_text(encoding="utf-8").replace("\t", " ").split()[:5] == REMARK.split()


@pytest.mark.parametrize(
    ("remark", "encoding"),
    [
        ("", "utf-8"),
        ("→≤ Σ αβ ²", "utf-8"),
        ("für Ärger", "cp1252"),
        ("žluťoučký", "cp1250"),
        ("行列の積", "shift_jis"),
    ],
)
def test_a_terse_program_with_a_comment_in_any_code_page(remark, encoding, tmp_path):
    text = "def f(float(N)x)->(y){y(i)=-x(i)*(1+x(i))>=0&&!(1<2)?1:0}"
    (tmp_path / "f.tc").write_bytes(f"# {remark}\n{text}".encode(encoding))
    assert str(tc.load(tmp_path / "f.tc")) == text


def test_saving_over_merged_keys(tmp_path):
    (tmp_path / "o.yaml").write_text("<<: {tuner: {seed: 1}, sizes: {M: 2}}\n")
    tc.Options.from_dict({"tuner": {"seed": 9}}).save(tmp_path / "o.yaml")
    assert tc.Options.load(tmp_path / "o.yaml").to_dict() == {"version": 1, "sizes": {"M": 2}, "tuner": {"seed": 9}}


def test_a_mark_that_the_caller_read_as_text():
    assert tc.define("\ufeff" + MATMUL.read_text()).name == "matmul"


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("tuner: {gpus: 0}", {"tuner": {"gpus": [0]}}),
        ("sizes: {OFF: 1_024, Yes: '1e3', null: 1__0}", {"sizes": {"OFF": 1024, "Yes": 1000, "null": 10}}),
        ("version: '1'\ntuner: {mutation_rate: '7'}", {"tuner": {"mutation_rate": 7}}),
        ("precision: {tf32: 'true'}", {"precision": {"tf32": True}}),
        ("schedule: {split: '4', threads: {NO: 1e2}}", {"schedule": {"split": 4, "threads": {"NO": 100}}}),
        ("sizes: [&a {M: 1, K: 2}, {M: 3, <<: *a}]", {"sizes": [{"M": 1, "K": 2}, {"M": 3, "K": 2}]}),
    ],
)
def test_values(text, meaning, tmp_path):
    (tmp_path / "o.yaml").write_text(text)
    assert tc.Options.load(tmp_path / "o.yaml").to_dict() == {"version": 1, **meaning}


def test_sizes_are_spelled_alike_in_flags_comments_and_options(tcjit, tmp_path):
    (tmp_path / "f.tc").write_text(
        '# sizes: NO = "128"\ndef f(float(NO, ON, OFF) x, int M) -> y { y +=! x(a, b, c) where d in 0:M }'
    )
    (tmp_path / "o.yaml").write_text("sizes: {ON: 1e3}")
    printed = tcjit("check", "f.tc", "--options", "o.yaml", "--size", "OFF=1_024", "--input", "M=1e1", "--json")
    assert json.loads(printed.out)["sizes"] == {"NO": 128, "ON": 1000, "OFF": 1024, "M": 10}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("  M: 1,024", "write 1024, not 1,024"),
        ("  M: 1 024", "write 1024, not 1 024"),
        ("  M: \u22121", "MINUS SIGN: write '-'"),
        ("  M: \u201c128\u201d", "QUOTATION MARK: write '\"'"),
        ("  M: 128;", "';' separates nothing"),
        ("  M: {a: 1; b: 2}", "';' separates nothing"),
        ("  K: 2", "'K' appears twice, first on line 2"),
        ("  M: 2020-13-45", "cannot read '2020-13-45'"),
        ("  M: !!bool maybe", "cannot read 'maybe'"),
        ("  M: \x1b", "stray character"),
        ("  M: " + "9" * 400, "must be a whole number"),
        ("schedule: {split: 1,024}", "write 1024"),
        ("tuner: {seed: 1,024, budget: 1,024}", "write 1024"),
        ("tuner: {seed:1}", "with the space"),
        ("tuner: {gpus: 0,1}", r"\[0, 1\] for a list"),
    ],
)
def test_slips_in_options(line, words, tmp_path):
    (tmp_path / "o.yaml").write_text(f"sizes:\n  K: 1\n{line}\n", encoding="utf-8")
    with pytest.raises(tc.OptionsError, match=f"o.yaml:3: .*{words}"):
        tc.Options.load(tmp_path / "o.yaml")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("y(i) = x(i) \u2212 1", "MINUS SIGN: write '-'"),
        ("y(i) = x(i) \u00d7 2", "write '*'"),
        ("y(i) = x(i)\u200b", "ZERO WIDTH SPACE"),
        ("y(i) = x(i);", "statements need no separator"),
        ("y(i) = x(i) * 1,024", "write 1024, not 1,024"),
        ("y(i) = x(i) where i in 0:1,024", "write 1024, not 1,024"),
        ("y(i) = x(i) # sizes: N=1,024", "write 1024, not 1,024"),
        ("y(i) = x(i) # sizes: N=4; M=2", "';' separates nothing"),
        ("y(i) = x(i) # sizes: N=4, N=2", "N is given twice"),
    ],
)
def test_slips_in_a_program(line, words, tcjit, tmp_path):
    (tmp_path / "f.tc").write_text(f"def f(float(N) x) -> y {{\n{line}\n}}", encoding="utf-8")
    message = tcjit("check", "f.tc", status=1).err
    assert message.startswith("f.tc:2:")
    assert words in message


def test_digits_may_be_grouped_with_underscores():
    kernel = tc.define("def f(float(1_024) x) -> y { y = x(1_000) + 1_000_000.5 }")
    assert kernel.reference(np.arange(1024, dtype=np.float32)) == 1_001_000.5


def test_a_length_that_parses_as_two_is_pointed_out():
    with pytest.warns(tc.ProgramWarning, match="(?s):1:13: .*write 1024, not 1,024"):
        tc.define("def f(float(1,024) x) -> y { y +=! x(i, j) }")


def test_an_array_file_is_never_unpickled(tcjit, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    np.save("objects.npy", np.array([Marker()]))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Marker()))
    for name in ("objects.npy", "pickle.npy"):
        assert "not a whole .npy file" in tcjit("run", MATMUL, "--input", f"A={name}", status=1).err
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("mistake", ["def f(:", "import no_such_module", "undefined"])
def test_a_mistake_in_a_python_file_is_one_line(mistake, tcjit, tmp_path):
    (tmp_path / "k.py").write_text(f"import tcjit\n{mistake}\n")
    [line] = tcjit("check", "k.py:f", status=1).err.splitlines()
    assert line.startswith("k.py:2: error: ")
