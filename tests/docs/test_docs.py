"""The examples in the docstrings run, the manual builds, and the demo learns."""

import importlib.util
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest
import torch

import torchpipe as tp
from tests.helpers import ROOT, code_blocks, learn, plain_net, report, samples, sgd, step
from torchpipe import demo

MAIN_NAMES = [
    *("Operation", "Stateful", "Accumulator", "Step", "Select", "Split", "Every", "Optimize", "PerUpdate", "Schedule"),
    *("EMA", "Metric", "Log", "EarlyStop", "Save", "Epoch", "Loop", "Feed", "RunDir", "History", "fit", "sweep"),
]


def a_classifier():
    net, (x, y) = plain_net(), samples()
    opt, feed = sgd(net), tp.Feed((x, y), 16)
    names = {"torch": torch, "tp": tp, "net": net, "opt": opt, "x": x, "y": y, "feed": feed}
    names |= {"step": step(), "learn": learn(opt), "report": report()}
    names["train"], names["valid"] = (tp.Epoch(step() ** chain, net, feed) for chain in (learn(opt), report()))
    return names


@pytest.fixture
def names(monkeypatch):
    """The globals of an example. They are a module's, so that its classes can be pickled."""
    monkeypatch.setitem(sys.modules, "example", types.ModuleType("example"))
    return vars(sys.modules["example"])


@pytest.mark.parametrize("name", MAIN_NAMES)
def test_a_main_names_docstring_has_an_example_that_runs(name, names):
    _, example = getattr(tp, name).__doc__.split("Example::")
    names |= a_classifier()
    exec(textwrap.dedent(example), names)


def test_the_manual_builds_without_warnings(python):
    python.code(
        "import sys, sphinx.cmd.build\nsys.exit(sphinx.cmd.build.main(sys.argv[1:]))", "-Wq", ROOT / "docs", "site"
    )
    assert "torchpipe.Optimize" in Path("site/api.html").read_text("utf-8")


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


def test_the_contributors_guide_names_real_files_and_its_operator_works(names):
    guide = ROOT / "CONTRIBUTING.rst"
    paths = re.findall(r"``([\w/]+(?:/|\.py|\.rst|\.txt))``", guide.read_text())
    assert len(paths) > 50
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "torchpipe" / path).exists()] == []
    (block,) = code_blocks(guide)
    exec(block, names)
    assert names["Clamp"](1.0)(torch.tensor(3.0)) == 1
