"""The manual is short, and its examples run as a reader would paste them."""

import re
from pathlib import Path

import pytest

from tests.helpers import ROOT, assert_same_weights, code_blocks, executed

README = ROOT / "README.rst"
MANUAL = [README, *sorted(ROOT.glob("docs/*.rst"))]
SCRIPTS = {page.stem: "".join(code_blocks(page)) for page in MANUAL if code_blocks(page)}
WARNINGS = {"checkpoints": "lr=0.01 (was 0.1)"}  # the page says that allow_changes warns
TWICE = """
import runpy, sys
for _ in range(2):
    runpy.run_path(sys.argv[1], run_name="__main__")
"""


def squeezed(text):
    return "".join(text.split())


def test_the_manual_has_at_most_18_pages_18000_words_and_six_terms():
    assert len(MANUAL) <= 18
    assert sum(len(page.read_text("utf-8").split()) for page in MANUAL) <= 18_000
    (glossary,) = re.findall(r"\.\. glossary::\n((?:\n| .*\n)+)", "".join(page.read_text("utf-8") for page in MANUAL))
    assert 0 < len(re.findall(r"^    \w", glossary, re.MULTILINE)) <= 6


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_page_runs_twice_prints_what_it_shows_and_writes_no_file_of_another(name, python, tmp_path_factory):
    (page,) = (page for page in MANUAL if page.stem == name)
    (script := tmp_path_factory.mktemp("page") / "page.py").write_text(SCRIPTS[name], "utf-8")
    printed = squeezed(python.code(TWICE, script, warning=WARNINGS.get(name)))
    assert [shown for shown in code_blocks(page, "text") if printed.count(squeezed(shown)) < 2] == []

    # So the pages run in any order.
    written = {str(path) for pattern in ("*", "runs/*") for path in Path().glob(pattern)} - {"runs"}
    others = "".join(script for other, script in SCRIPTS.items() if other != name)
    assert [path for path in written if re.search(rf"[\"']{re.escape(path)}[\"'/]", others)] == []


def test_no_example_escapes_the_tests():
    for page in MANUAL:
        text = page.read_text("utf-8")
        assert len(code_blocks(page)) == len(re.findall(r"code(-block)?:: *py", text)), page
        assert not re.search(r"^(?! *\.\. ).*::$", text, re.MULTILINE), page


def test_the_tutorials_script_is_killed_and_ends_as_an_uninterrupted_one(python):
    (script,) = (block for block in code_blocks(ROOT / "docs/tutorial.rst") if "RunDir" in block)
    script = script.replace("epochs=10", "epochs=1")
    python.code(script, killed_at=450)
    resumed, whole = executed(script), executed(script.replace("runs/rings", "runs/whole"))
    assert "resumed from" in Path("runs/rings/log.txt").read_text()
    assert_same_weights(resumed.net, whole.net)
    assert dict(resumed.history) == dict(whole.history) and whole.history.last("valid/accuracy") > 0.9


def test_the_readme_lists_every_page_and_no_link_is_dead():
    linked = set(re.findall(r"<docs/(\w+)\.rst>", README.read_text()))
    assert linked == {page.stem for page in ROOT.glob("docs/*.rst")} - {"index"}
    for page in ROOT.glob("*.rst"):
        assert [link for link in re.findall(r"<([\w/]+\.rst)>", page.read_text()) if not (ROOT / link).exists()] == []
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        links = re.findall(r"\]\(([\w./]+)\)", notebook.read_text("utf-8"))
        assert links and [link for link in links if not (notebook.parent / link).exists()] == []


@pytest.mark.parametrize(
    ("page", "pattern"), [("examples", "examples/cookbook/*.py"), ("logging", "notebooks/*.ipynb")]
)
def test_a_page_lists_all_files_of_its_folder(page, pattern):
    table = re.findall(
        r"^=[= ]+\n(?:Script|Notebook) .*?\n\n", (ROOT / f"docs/{page}.rst").read_text() + "\n", re.M | re.S
    )
    assert set(re.findall(r"^``(\w+)", table[0], re.MULTILINE)) == {path.stem for path in ROOT.glob(pattern)}
