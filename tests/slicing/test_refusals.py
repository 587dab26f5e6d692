"""What slicing would change is refused, and the nearest program that it would not change runs."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchpipe as tp
from tests.helpers import assert_same_weights, learn, noisy_net, plain_net, samples, sgd, step, update
from tests.slicing.test_same_update import info_nce


def train(net, forward, batch, **options):
    tp.Epoch(tp.Step(forward=forward) ** update(sgd(net)), net, [batch], **options).run()
    return net


@pytest.mark.parametrize("micro_batch", [1, 4, "auto"])
def test_batch_norm_in_train_mode_is_refused_and_nothing_changes(micro_batch):
    net = noisy_net()
    epoch = tp.Epoch(step() ** learn(sgd(net)), net, [samples(8)], micro_batch=micro_batch)
    with pytest.raises(tp.PipelineError, match=r"'1' \(BatchNorm1d\).*eval mode"):
        epoch.run()
    assert_same_weights(net, noisy_net())
    net[1].eval()
    epoch.run()
    net[1].train()
    with pytest.raises(tp.PipelineError, match="BatchNorm1d"):
        epoch.run()


COUPLED = {
    "negatives": lambda net, x: info_nce((net(x), net(x + 1))),
    "a root": lambda net, x: net(x).square().mean().sqrt(),
    "standardised": lambda net, x: (net(x) * (x[:, :3] - x[:, :3].mean(0))).mean(),
}


@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_that_couples_samples_is_refused_also_under_dropout(name):
    net = nn.Sequential(plain_net(), nn.Dropout(0.5))
    with pytest.raises(tp.PipelineError, match=r"would change the result.*tp.WholeBatch"):
        train(net, COUPLED[name], samples(8)[0], micro_batch=4)


RANDOM = {
    "dropout": lambda net, x: F.dropout(net(x)).square().mean(),
    "noise": lambda net, x: (net(x + torch.randn_like(x)) * torch.randint(1, 4, (len(x), 1))).mean(),
    "numpy": lambda net, x: (net(x) * torch.from_numpy(np.random.rand(len(x), 1))).mean(),
    "attention": lambda net, x: F.scaled_dot_product_attention(*[net(x)[:, None, :, None]] * 3, dropout_p=0.5).mean(),
}


@pytest.mark.parametrize("name", RANDOM)
def test_randomness_is_no_coupling(name):
    assert not torch.equal(train(plain_net(), RANDOM[name], samples(8)[0], micro_batch=4)[0].bias, plain_net()[0].bias)


def test_a_sum_over_a_constant_is_seen_to_be_a_sum():
    def weights(**options):
        return train(plain_net(), lambda net, x: net(x).square().sum() / 64, samples(8)[0], **options)

    assert_same_weights(weights(micro_batch=3), weights(), 1e-6)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    names: tuple
    table: torch.Tensor


X = samples(8)[0]
LAYOUTS = {
    "mapping": ({"x": X, "scale": 2}, lambda batch: batch["x"] * batch["scale"]),
    "samples": ([{"x": row} for row in X], lambda batch: torch.stack([each["x"] for each in batch])),
    "dataclass": (Batch(X, tuple("abcdefgh"), X[:3]), lambda b: b.x[: len(b.names)] + b.table.sum(0)),
    "lists": ((list(X), [{"y": 1}] * 8), lambda batch: torch.stack(batch[0])[: len(batch[1])]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_batches_are_cut_without_help(layout):
    batch, inputs = LAYOUTS[layout]
    sizes = []

    def forward(net, batch):
        sizes.append(len(inputs(batch)))
        return net(inputs(batch)).square().mean()

    assert_same_weights(train(plain_net(), forward, batch), train(plain_net(), forward, batch, micro_batch=3), 1e-6)
    assert sizes[-3:] == [3, 3, 2]


def test_split_cuts_a_batch_with_time_first_and_its_outputs_are_joined_along_their_axis():
    net, batch, kept = nn.GRU(2, 3), (torch.randn(5, 8, 2), torch.zeros(8)), []
    chain = tp.Step(forward=lambda net, batch: net(batch[0])) ** kept.append
    errors = tp.Step(forward=lambda net, batch: net(batch[0])[0][-1, :, 0] - batch[1])
    with pytest.raises(RuntimeError, match="split="):
        tp.Epoch(errors, net, [batch], micro_batch=3).run()
    tp.Epoch(chain, net, [batch], micro_batch=3, split=lambda b, n: zip(b[0].split(n, 1), b[1].split(n))).run()
    torch.testing.assert_close(kept[0], net(batch[0]))


def test_bad_arguments():
    net = plain_net()
    for options, match in [
        ({"micro_batch": 0}, "at least 1"),
        ({"micro_batch": "all"}, '"auto"'),
        ({"split": id}, "goes with"),
    ]:
        with pytest.raises(tp.PipelineError, match=match):
            tp.Epoch(step(), net, [samples(8)], **options)
    with pytest.raises(tp.PipelineError, match=r"accumulate.*micro_batch"):
        tp.Epoch(step() ** tp.WholeBatch(info_nce) ** update(sgd(net), accumulate=2), net, [samples(8)]).run()


def test_a_coupled_loss_is_refused_in_16_bits_too_and_a_plain_one_is_not():
    def dice(logits, masks):
        scores = logits.float().sigmoid()
        return 1 - (2 * (scores * masks).sum() + 1) / (scores.sum() + masks.sum() + 1)

    def train(criterion, dtype=torch.float32):
        torch.manual_seed(0)
        net, data = (
            nn.Linear(4, 256),
            (torch.randn(8, 4).to(dtype), (torch.rand(8, 256) < 0.5 + torch.rand(8, 1) / 4).float()),
        )
        return tp.evaluate(net, data, criterion=criterion, precision="bf16", micro_batch=4)["loss"]

    with pytest.raises(tp.PipelineError, match="would change the result"):
        train(dice)
    assert train(nn.BCEWithLogitsLoss()) == pytest.approx(train(nn.BCEWithLogitsLoss(), torch.bfloat16))
