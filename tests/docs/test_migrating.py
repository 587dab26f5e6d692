"""What docs/migrating.rst tells users of other libraries to write."""

import inspect
import operator
import re
from pathlib import Path

import torch

import torchpipe as tp
from tests.helpers import batches, learn, plain_net, report, run, sgd, step

PAGE = (Path(__file__).parents[2] / "docs" / "migrating.rst").read_text()


def test_every_name_of_ours_on_the_page_exists():
    names = set(re.findall(r"\btp\.(\w+(?:\.\w+)*)", PAGE)) - {"iterations", "callbacks.EarlyStopping"}
    assert len(names) > 80
    for name in names:
        operator.attrgetter(name)(tp)


def test_every_keyword_in_a_call_of_ours_exists():
    calls = re.findall(r"\btp\.([\w.]+)\(([^()]*)\)", PAGE.partition("Lightning 2.6")[2])
    keywords = [(name, keyword) for name, arguments in calls for keyword in re.findall(r"(\w+)=", arguments)]
    assert len(keywords) > 12
    for name, keyword in keywords:
        assert keyword in inspect.signature(operator.attrgetter(name)(tp)).parameters, name


def test_on_splitted_tensor():
    assert (torch.unbind ** tp.ToAll(torch.sum))(torch.ones(2, 3)) == (3, 3)


def test_except():
    chain = tp.If(lambda _: tp.context().batch != 1, tp.Sum() ** tp.Log("sum"))
    assert tp.Epoch(chain, plain_net(), list(torch.tensor([[1.0], [2.0], [4.0]]))).run() == {"sum": 5}


def test_except_with_the_log_after_it():
    chain = tp.If(lambda _: tp.context().batch != 1, tp.Sum()) ** tp.Log("sum")
    assert run(tp.Epoch(chain, plain_net(), list(torch.tensor([1.0, 2.0, 4.0]))))["valid/sum"] == [5]


def test_data_dtype():
    feed = tp.Feed((torch.ones(2, 3, dtype=torch.uint8), torch.arange(2)), 2, batch_transform=tp.To(torch.float32))
    assert [part.dtype for part in feed.peek()] == [torch.float32, torch.int64]


def test_epoch_skip_and_load_epoch(tmp_path):
    net = plain_net()
    train, valid = (tp.Epoch(step() ** chain, net, batches()) for chain in (learn(sgd(net)), report()))
    history = run(train, tp.If(lambda _: tp.context().epoch >= 2, valid), epochs=4, run_dir=tmp_path)
    assert history.epochs("valid/loss") == [2, 3]
    assert torch.load(max(tmp_path.glob("checkpoints/*.pt")), weights_only=True)["position"]["epoch"] == 4
