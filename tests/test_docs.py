import configparser
import re
import shlex

import pytest

import tcjit as tc
from tcjit.cli.main import main
from tcjit.jit.compiler import Compiler
from tests.harness.examples import ROOT

TUTORIAL, GALLERY = ROOT / "docs/tutorial.md", ROOT / "docs/gallery.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
BLOCKS = [
    pytest.param(language, text, id=f"{page.stem}-{language}")
    for page in PAGES
    for language, text in FENCED.findall(page.read_text())
    if page != TUTORIAL and language in ("python", "tc", "yaml")
]


def run_commands(text):
    for line in re.sub(r"--budget \d+", "--budget 2", text).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "tcjit"
        with pytest.raises(SystemExit) as ended:
            main(arguments)
        assert ended.value.code == 0, line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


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


def test_the_tutorial_works_from_top_to_bottom(tmp_path, monkeypatch, capsys, own_cache):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, text in FENCED.findall(TUTORIAL.read_text()):
        match language:
            case "tc":
                (tmp_path / f"{tc.define(text).name}.tc").write_text(text)
            case "sh":
                run_commands(text)
            case "python":
                if ".tcb" in text:
                    monkeypatch.setattr(Compiler, "lower", lambda *_: pytest.fail("the bundle did not serve the call"))
                exec(text, names)
            case _:
                assert text in capsys.readouterr().out


def test_the_gallery_has_each_example_once():
    listed = re.findall(r"^\| \[(.+?)\]\(\.\./examples/\1\)", GALLERY.read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(path.name for path in (ROOT / "examples").glob("[!._]*"))


def test_the_gallery_commands_work(monkeypatch):
    monkeypatch.chdir(ROOT)
    for _, text in FENCED.findall(GALLERY.read_text()):
        run_commands(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", FENCED.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_every_file_of_the_package_is_installed():
    """A checkout finds its files whether or not a wheel would hold them."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    files = {path for path in (ROOT / "tcjit").rglob("[!.]*") if path.is_file() and "__pycache__" not in path.parts}
    modules = {path for path in files if path.suffix == ".py" and path.with_name("__init__.py") in files}
    data = {
        path
        for package, pattern in setup["options.package_data"].items()
        for path in ROOT.joinpath(*package.split(".")).glob(pattern)
    }
    assert files == modules | data
