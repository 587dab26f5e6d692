"""The text tree and the HTML diagram."""

import re
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import learn, mean_loss
from tests.runs import looped, mlp, points

HOSTILE = '<script>alert("$x$")</script>\n&'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text, self.depth = set(), set(), "", 0
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)
        self.depth += 1

    def handle_endtag(self, tag):
        self.depth -= 1

    def handle_data(self, data):
        self.text += data


def test_a_chain_prints_as_a_tree_and_its_repr_is_as_written():
    optimizer = torch.optim.SGD(mlp().parameters())
    chain = tp.Step(nn.MSELoss()) ** tp.Split(learn(optimizer), tp.Every(5, float ** tp.Log("x")), mean_loss()) ** abs
    assert str(chain).splitlines() == [
        "Step(MSELoss)      per batch",
        "Split",
        "├─ Select('loss')  per batch",
        "│  ZeroGrad(SGD)   per update",
        "│  Backward()      per batch",
        "│  Optimize(SGD)   per update",
        "├─ Every(5)",
        "│  └─ float        every 5 batches",
        "│     Log('x')     every 5 batches",
        "└─ Select('loss')  per batch",
        "   Mean()          per batch",
        "   Log('loss')     per pass",
        "abs                per batch",
    ]
    assert repr(mean_loss()) == "Select('loss') ** Mean() ** Log('loss')"
    assert str(tp.Mean()) == "Mean()" and str(tp.Pipeline()) == "Pipeline()"


def test_a_chain_that_could_stand_anywhere_claims_no_pace():
    assert str(tp.Select("loss") ** tp.EarlyStop(2)) == "Select('loss')\nEarlyStop(2)"


def test_the_pace_shown_is_how_often_each_operator_really_runs():
    calls = {}

    class Count(tp.Operation):
        def __init__(self, name):
            self.name = name

        def forward(self, data):
            calls[repr(self)] = calls.get(repr(self), 0) + 1
            return data

    class Scheduler:
        def __init__(self, name):
            self.step = lambda: Count(name).forward(None)

    net = mlp()
    chain = tp.Step(nn.CrossEntropyLoss()) ** tp.Split(
        learn(torch.optim.SGD(net.parameters()), accumulate=3) ** tp.Schedule(Scheduler(0)) ** Count(1),
        tp.Every(2, Count(2) ** tp.Every(3, Count(3))),
        tp.Select("loss") ** tp.Mean(every=4) ** Count(4) ** tp.Max() ** Count(5),
        tp.Select("loss") ** tp.Split(tp.Min(), tp.Max(), return_modified=True) ** Count(6),
        tp.Select("loss") ** tp.Split(tp.Min() ** tp.Log("least")) ** Count(7),
    )
    stage = tp.Epoch(chain, net, tp.Feed(points(), 4)) ** Count(8) ** tp.Every(2, Count(9))
    tp.Loop(stage, epochs=2, progress=False).run()

    totals = {"ba": 24, "up": 8, "pa": 2}
    shown = re.findall(r"(Count.\d.) +(?:per|every (\d+)) (..)", str(stage).replace("Schedule(Scheduler)", "Count(0)"))
    assert calls == {label: totals[unit] // int(n or 1) for label, n, unit in shown}
    assert len(calls) == 10


def test_a_loop_shows_its_epochs_and_its_folder_keeps_the_tree(tmp_path):
    loop = looped(epochs=1, run_dir=tmp_path)
    lines = str(loop).splitlines()
    assert lines[0] == "Loop(epochs=1)" and lines[1].startswith("├─ Epoch 'train': Sequential on Feed(")
    loop.run()
    assert (tmp_path / "pipeline.txt").read_text("utf-8") == f"{loop}\n"


def hostile_loop():
    epoch = tp.Epoch(tp.Step(nn.CrossEntropyLoss()) ** mean_loss() ** tp.Log(HOSTILE), mlp(), [points()], name=HOSTILE)
    return tp.Loop(epoch, epochs=1, progress=False)


@pytest.mark.parametrize(
    "pick",
    [lambda loop: loop, lambda loop: loop.stages[0], lambda loop: loop.stages[0].pipeline, tp.Loop.run],
    ids=["Loop", "Epoch", "Pipeline", "History"],
)
def test_html_is_inert_and_names_stay_text(pick):
    shown = pick(hostile_loop())
    html = shown._repr_html_()
    page = Page(html)
    assert page.tags <= {"div", "b", "span", "table", "thead", "tbody", "tr", "th", "td"}
    assert page.attributes <= {"style", "title"} and page.depth == 0
    assert '<script>alert("$x$")</script>' in page.text and "$x$" not in html
    # Text takes the theme's colour, and every background lets the theme's through.
    assert set(re.findall(r"[;\"]color:(\w+)", html)) <= {"inherit"}
    assert set(re.findall(r"background:(\w+)", html)) <= {"rgba"}
    assert not any(line.startswith("&") for line in str(shown).splitlines())


def test_the_diagram_has_every_operator_with_its_pace():
    html = looped()._repr_html_()
    for pace, label in [("per batch", "Backward()"), ("per update", "Optimize(Adam)"), ("per pass", "Log(&#x27;loss")]:
        assert re.search(f"title='{pace}'[^>]*>{re.escape(label)}", html)
