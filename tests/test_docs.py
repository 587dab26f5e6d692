"""The examples in the README and the manual run, the manual builds, and the demo learns."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import code_blocks
from torchpipe import demo

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README", "docs/language", "docs/operators", "docs/running", "docs/checkpoints"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = code_blocks(ROOT / f"{page}.rst"), {}
    assert blocks
    for block in blocks:
        exec(compile(block, page, "exec"), names)


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"<docs/(\w+)\.rst>", (ROOT / "README.rst").read_text()))
    assert linked == {page.stem for page in ROOT.glob("docs/*.rst")} - {"index", "api"}


def test_the_manual_builds_without_warnings(tmp_path):
    built = subprocess.run([sys.executable, "-m", "sphinx", "-W", "-q", ROOT / "docs", tmp_path], capture_output=True)
    assert built.returncode == 0, built.stderr.decode()
    assert "torchpipe.Optimize" in (tmp_path / "api.html").read_text()


def accuracy_in(output):
    return float(re.search(r"Accuracy on .*: ([\d.]+)", output)[1])


def test_the_demo_learns_digits(tmp_path, capsys):
    demo.main(["--runs", str(tmp_path)])
    output = capsys.readouterr().out
    assert "of digits" in output and accuracy_in(output) >= 0.95
    assert f"tensorboard --logdir {next(tmp_path.iterdir())}" in output


def test_without_scikit_learn_the_demo_learns_spirals(tmp_path, capsys, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "sklearn" else find_spec(name, *rest)
    )
    demo.main(["--runs", str(tmp_path), "--epochs", "6"])
    output = capsys.readouterr().out
    assert "scikit-learn is not installed" in output and accuracy_in(output) >= 0.95


def test_the_demo_says_where_fashion_mnist_comes_from(tmp_path, capsys):
    with pytest.raises(SystemExit):
        demo.main(["--data", "fashion-mnist", "--root", str(tmp_path)])
    assert "dataset-fashion-mnist" in capsys.readouterr().err
