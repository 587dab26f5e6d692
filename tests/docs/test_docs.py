"""The examples in the README, the manual and the docstrings run, the manual builds, and the demo learns."""

import importlib.util
import inspect
import re
import subprocess
import sys
import textwrap
import time
import types
from pathlib import Path

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import ROOT, code_blocks, learn, plain_net, report, samples, sgd, step
from torchpipe import demo

# test_cookbook.py, test_libraries.py and extending/test_package.py run each of their blocks.
HAVE_TESTS_OF_THEIR_OWN = {"cookbook", "libraries", "extending"}
PAGES = {page.stem: page for page in [ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst"))] if code_blocks(page)}
# The others show times, which differ from run to run.
PRINT_WHAT_THEY_SHOW = {"tutorial", "notebooks", "recipes", "toolboxes", "export", "sweeps"}
MAIN_NAMES = [
    *("Operation", "Stateful", "Accumulator", "Step", "Select", "Split", "Every", "Optimize", "PerUpdate", "Schedule"),
    *("EMA", "Metric", "Log", "EarlyStop", "Save", "Epoch", "Loop", "Feed", "RunDir", "History", "fit", "sweep"),
]


def a_classifier():
    net, (x, y) = plain_net(), samples()
    opt, feed = sgd(net), tp.Feed((x, y), 16)
    names = {"torch": torch, "tp": tp, "net": net, "opt": opt, "x": x, "y": y, "feed": feed, "valid_feed": feed}
    names |= {"step": step(), "learn": learn(opt), "report": report()}
    names["train"], names["valid"] = (tp.Epoch(step() ** chain, net, feed) for chain in (learn(opt), report()))
    return names


def photos():
    from PIL import Image

    for name in ("cat", "dog"):
        (folder := Path("photos", name)).mkdir(parents=True)
        Image.new("RGB", (30, 20)).save(folder / "first.jpg")
    return {}


def a_tez_model():
    class Model(nn.Linear):
        def forward(self, inputs, targets):
            outputs = super().forward(inputs)
            return outputs, nn.functional.cross_entropy(outputs, targets), {}

        def optimizer_scheduler(self):
            optimizer = sgd(self)
            return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 5)

    rows = [{"inputs": inputs, "targets": target} for inputs, target in zip(*samples())]
    return {"tp": tp, "model": Model(6, 3), "train_dataset": rows, "valid_dataset": rows}


def detectors():
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn as faster_rcnn

    class Backbone(nn.Module):
        def forward(self, images):
            return [nn.functional.adaptive_avg_pool2d(images, side) for side in (38, 19, 10, 5, 3, 1)]

    target = {"boxes": torch.tensor([[20.0, 30.0, 200.0, 250.0]]), "labels": torch.tensor([1])}
    images = [(torch.rand(3, 300, 300), target)] * 2
    names = {"backbone": Backbone(), "in_channels": [3] * 6, "train_set": images, "valid_set": images}
    return names | {"names": ["background", "cat", "dog"], "faster_rcnn": faster_rcnn(weights_backbone=None)}


# What a page leaves to its reader.
GIVEN = {"speed": a_classifier, "feeds": photos, "migrating": a_tez_model, "detection": detectors}


@pytest.fixture
def names(tmp_path, monkeypatch):
    """The globals of an example. They are a module's, so that its classes can be pickled."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", types.ModuleType("example"))
    return vars(sys.modules["example"])


@pytest.mark.parametrize("name", sorted(PAGES.keys() - HAVE_TESTS_OF_THEIR_OWN))
def test_the_examples_run(name, names, capsys):
    names |= GIVEN.get(name, dict)()
    for block in code_blocks(PAGES[name]):
        exec(compile(block, name, "exec"), names)
    for test in [value for key, value in names.items() if key.startswith("test_") and inspect.isfunction(value)]:
        test()
    printed = "".join(capsys.readouterr().out.split())
    for shown in code_blocks(PAGES[name], "text") if name in PRINT_WHAT_THEY_SHOW else ():
        assert "".join(shown.split()) in printed


def test_no_example_escapes_the_tests():
    for page in [ROOT / "README.rst", *ROOT.glob("docs/*.rst")]:
        text = page.read_text("utf-8")
        assert len(code_blocks(page)) == len(re.findall(r"code(-block)?:: *py", text)), page
        assert not re.search(r"^(?! *\.\. ).*::$", text, re.MULTILINE), page


@pytest.mark.parametrize("name", MAIN_NAMES)
def test_a_main_names_docstring_has_an_example_that_runs(name, names):
    _, example = getattr(tp, name).__doc__.split("Example::")
    names |= a_classifier()
    exec(textwrap.dedent(example), names)


def test_the_tutorials_script_is_killed_and_ends_as_an_unbroken_one(tmp_path):
    (script,) = (block for block in code_blocks(PAGES["tutorial"]) if "RunDir" in block)
    (tmp_path / "train.py").write_text(script.replace("epochs=20", "epochs=6"))

    def launch(name):
        (tmp_path / name).mkdir(exist_ok=True)
        return subprocess.Popen([sys.executable, "../train.py"], cwd=tmp_path / name, stdout=subprocess.PIPE, text=True)

    with launch("parts") as killed:
        while killed.poll() is None and not any(tmp_path.glob("parts/runs/rings/checkpoints/[0-9]*.pt")):
            time.sleep(0.01)
        killed.kill()
    assert killed.returncode < 0
    resumed, unbroken = (launch(name).communicate()[0].splitlines()[-1] for name in ("parts", "whole"))
    assert "resumed from" in (tmp_path / "parts/runs/rings/log.txt").read_text()
    assert resumed == unbroken and resumed.count("0.9") >= 6


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"<docs/(\w+)\.rst>", (ROOT / "README.rst").read_text()))
    assert linked == {page.stem for page in ROOT.glob("docs/*.rst")} - {"index", "api", "changelog"}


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


def test_the_contributors_guide_names_real_files_and_its_operator_works(names):
    guide = ROOT / "CONTRIBUTING.rst"
    paths = re.findall(r"``([\w/]+(?:/|\.py|\.rst|\.txt))``", guide.read_text())
    assert len(paths) > 50
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "torchpipe" / path).exists()] == []
    (block,) = code_blocks(guide)
    exec(block, names)
    assert names["Clamp"](1.0)(torch.tensor(3.0)) == 1
