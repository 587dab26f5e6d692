"""What a run says of itself unasked: how it ended, its commit, and its tokens per second."""

import json
import subprocess
import sys
import types

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.distributed.test_ranks import on_all
from tests.runs import at_step, looped, run_until


def manifest(folder):
    return json.loads((folder / "run.json").read_bytes())


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        ("finished", "the planned end is reached"),
        ("stopped", "enough"),
        ("interrupted", "interrupted at step 5"),
        ("diverged", "not finite"),
        ("failed", "failed at step 4: ZeroDivisionError"),
    ],
)
def test_run_json_says_how_the_latest_launch_ended(status, reason, tmp_path):
    run_until(status, run_dir=tmp_path)
    assert (manifest(tmp_path)["status"], manifest(tmp_path)["reason"]) == (status, reason)
    if status != "stopped":
        seen = []
        looped(at_step(9, lambda: seen.append(manifest(tmp_path))), run_dir=tp.RunDir(tmp_path, resume=True)).run(4)
        assert (seen[0]["status"], seen[0]["reason"], manifest(tmp_path)["status"]) == ("running", None, "finished")


def test_a_second_ctrl_c_is_an_interruption_too(tmp_path):
    def abort():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        looped(at_step(1, abort), run_dir=tmp_path).run()
    assert manifest(tmp_path)["status"] == "interrupted"


def test_run_json_has_the_commit_of_the_script_if_there_is_one(tmp_path, monkeypatch):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.run(
            ["git", *identity, *words], cwd=project, check=True, capture_output=True, text=True
        ).stdout

    def recorded():
        run_dir = tp.RunDir.new(tmp_path / "runs")
        looped(run_dir=run_dir).run(0)
        return manifest(run_dir)["git"]

    project = tmp_path / "project"
    project.mkdir()
    (project / "train.py").write_text("lr = 0.1\n")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace(__file__=str(project / "train.py")))
    monkeypatch.chdir(tmp_path)
    assert recorded() is None
    git("init")
    assert recorded() is None
    git("add", "train.py")
    git("commit", "-m", "first")
    commit = git("rev-parse", "HEAD").strip()
    (project / "notes.txt").touch()
    assert recorded() == {"commit": commit, "dirty": False}
    (project / "train.py").write_text("lr = 0.25\n")
    assert recorded() == {"commit": commit, "dirty": True}

    monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace())  # as in a notebook
    assert recorded() is None
    monkeypatch.chdir(project)
    assert recorded()["commit"] == commit
    monkeypatch.setenv("PATH", "")
    assert recorded() is None


class Tagger(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids).movedim(-1, 1)


def tokens_per_sample(shape=(7, 6), criterion=None, **options):
    """By the two rates that each pass logs. On average, three labels of a sample count."""
    net, rates = Tagger(5, 5), {}
    ids = torch.randint(5, shape)
    is_padding = torch.arange(6) >= torch.tensor([1, 1, 2, 3, 4, 4, 6])[:, None]
    labels = ids.masked_fill(is_padding, -100) if ids.ndim == 2 else ids
    options |= {"optimizer": torch.optim.SGD(net.parameters(), 0.1), "criterion": criterion or nn.CrossEntropyLoss()}
    loggers = [lambda name, value, step: rates.update({name: value})]
    tp.fit(net, (ids, labels), (ids, labels), batch_size=2, epochs=2, loggers=loggers, progress=False, **options)
    names = [name for name in ("train", "valid") if f"{name}/tokens_per_second" in rates]
    return [rates[f"{name}/tokens_per_second"] / rates[f"{name}/samples_per_second"] for name in names]


def test_tokens_per_second_are_logged_where_the_weight_is_tokens():
    assert tokens_per_sample() == pytest.approx([3, 3])
    assert tokens_per_sample(size=lambda batch: batch[0].numel()) == pytest.approx([6, 6])
    assert on_all(tokens_per_sample)[0] == pytest.approx([3, 3])


@pytest.mark.parametrize(
    "options",
    [
        {"shape": (7,)},
        {"shape": (7, 4, 4)},
        {"shape": (7, 4, 4), "size": lambda batch: batch[1].numel()},
        {"size": lambda batch: len(batch[0])},
        {"criterion": nn.CrossEntropyLoss(weight=torch.full((5,), 2.0))},
    ],
    ids=["samples", "pixels", "pixels by size", "samples by size", "class weights"],
)
def test_other_weights_are_not_called_tokens(options):
    assert tokens_per_sample(**options) == []
