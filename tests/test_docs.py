import re

import pytest

import tcjit as tc
from tests.harness.examples import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(language, text, id=f"{page.stem}-{language}")
    for page in PAGES
    for language, text in re.findall(r"```(python|tc|yaml)\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize(("language", "text"), BLOCKS)
def test_code_blocks_work(language, text, tmp_path, monkeypatch, own_cache):
    monkeypatch.chdir(tmp_path)
    if language == "python":
        if "import torch" in text and not pytest.importorskip("torch").cuda.is_available():
            text = text.replace('"cuda"', '"cpu"')
        if "import jax" in text:
            pytest.importorskip("jax")
        names = {}
        exec(re.sub(r"budget=\d+", "budget=3", text), names)
        assert any(isinstance(value, tc.Kernel) for value in names.values())
    elif language == "tc":
        assert tc.define(text).name
    else:
        (tmp_path / "block.yaml").write_text(text)
        assert tc.Options.load("block.yaml") != tc.Options()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./]+)[#)]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
