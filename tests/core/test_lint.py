"""Chains that could not do what they say, and ordinary models that must run."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import torchpipe as tp
from tests.helpers import assert_same_weights, batches, learn, noisy_net, plain_net, report, run, samples, sgd, step
from tests.hugging_face import fit, language_model, padded, reported, sentences


def by_hand(net, optimizer, data, clip=None):
    for x, y in data:
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        if clip:
            nn.utils.clip_grad_norm_(net.parameters(), clip)
        optimizer.step()


@pytest.mark.parametrize("watcher", [tp.EarlyStop(1), tp.OnBest(print), tp.StopAfter(1), tp.StopOnNan()], ids=repr)
def test_a_watcher_behind_an_accumulator_of_rounds_is_refused(watcher):
    stage = tp.Epoch(step() ** report(), plain_net(), batches()) ** tp.Select("loss") ** tp.Mean() ** watcher
    with pytest.raises(tp.PipelineError, match="first value when the run is over"):
        tp.Loop(stage, epochs=3)
    run(stage.without(stage[2]), epochs=3)


def test_a_result_that_nothing_gets_is_refused():
    chain, collected = step() ** tp.Select("predictions") ** tp.Collect(), []
    with pytest.raises(tp.PipelineError, match=r"Nothing gets the result of Collect"):
        tp.Epoch(chain, plain_net(), batches())
    tp.Epoch(chain**collected.append, plain_net(), batches()).run()
    assert collected[0].shape == (20, 3)


def test_arguments_are_checked_when_they_are_written():
    with pytest.raises(tp.PipelineError, match="Did you mean accumulate="):
        tp.Optimize(sgd(plain_net()), acumulate=4)
    for make in (tp.EarlyStop, lambda _, delta: tp.OnBest(print, delta=delta)):
        with pytest.raises(tp.PipelineError, match="Write 0"):
            make(1, delta=math.nan)


class Growing(torch.utils.data.Sampler):
    count = 8

    def set_epoch(self, epoch):
        self.count = 8 * (epoch + 1)

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(range(self.count))


def test_passes_that_grow_do_not_overrun_a_factory():
    net = plain_net()
    optimizer = sgd(net)
    cosine = tp.Schedule(lambda total: lr_scheduler.CosineAnnealingLR(optimizer, total))

    def epoch():
        return tp.Epoch(step() ** learn(optimizer) ** cosine, net, tp.Feed(samples(), 4, sampler=Growing()))

    with pytest.raises(tp.PipelineError, match=r"passes of 2 batches.*updates="):
        tp.Loop(epoch(), epochs=4, progress=False).run()
    tp.Loop(epoch(), updates=20, progress=False).run()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0)


@pytest.mark.parametrize(
    "every, epochs, accumulate, steps",
    [(500, 1, 1, [6]), (4, 3, 1, [4, 8, 12, 16, 18]), (4, 1, 2, [4, 6]), (3, 1, 1, [3, 6])],
)
def test_validate_every_trains_the_epochs_and_no_more(every, epochs, accumulate, steps):
    net = plain_net()
    optimizer = sgd(net)
    options = {"validate_every": every, "epochs": epochs, "accumulate": accumulate, "optimizer": optimizer}
    cosine = lambda total: lr_scheduler.CosineAnnealingLR(optimizer, total)  # noqa: E731
    assert fit(net, batches(6), batches(), scheduler=cosine, **options).steps("valid/loss") == steps
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0)


class SilentTrain(nn.Linear):
    def train(self, mode=True):
        super().train(mode)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.utils.weight_norm(nn.Linear(6, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)),
        lambda: prune.l1_unstructured(nn.Linear(6, 3), "weight", 0.5),
        lambda: SilentTrain(6, 3),
    ],
)
def test_ema_copies_any_layer(make):
    net = make()
    ema = tp.EMA(net, 0.0)
    tp.Epoch(step() ** learn(sgd(net)) ** ema, net, batches()).run()
    torch.testing.assert_close(ema.module(samples()[0]), net(samples()[0]))


@pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")
def test_opacus_steps_on_empty_batches_as_by_hand():
    import opacus

    def private():
        net, engine = plain_net(), opacus.PrivacyEngine()
        data = DataLoader(TensorDataset(*samples(20)), 1)
        options = {"noise_multiplier": 1.0, "max_grad_norm": 1.0}
        return engine, *engine.make_private(module=net, optimizer=sgd(net), data_loader=data, **options)

    its_engine, twin, optimizer, data = private()
    by_hand(twin, optimizer, data)
    engine, net, optimizer, data = private()
    sizes = []
    tp.Epoch(step() ** learn(optimizer) ** (lambda _: sizes.append(tp.context().size)), net, data).run()
    assert 0 in sizes and engine.accountant.history == its_engine.accountant.history
    assert_same_weights(net, twin)


def test_a_last_batch_of_one_under_batch_norm_names_drop_last():
    net = noisy_net()
    options = {"optimizer": sgd(net), "criterion": nn.CrossEntropyLoss(), "epochs": 1, "progress": False}
    loop = tp.recipe(net, samples(97), **options)
    assert [finding.kind for finding in tp.check(loop).findings] == ["batch-of-one"]
    with pytest.raises(ValueError, match="drop_last=True"):
        loop.run()
    loop = tp.recipe(net, samples(97), samples(97), drop_last=True, **options)
    assert reported(loop) == "" and loop.run().steps("valid/loss") == [3]


def test_fit_validates_with_a_step_that_needs_autograd():
    def steepness(net, x):
        (slope,) = torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.abs().mean(), None, None

    net, x = plain_net(), samples()[0]
    history = fit(net, [x], [x], criterion=None, step=tp.Step(forward=steepness, gradient=True))
    assert history["valid/loss"] == pytest.approx([steepness(net, x)[0].item()])


def test_clipping_sums_norms_in_the_models_order():
    net = nn.Sequential(*(plain_net(seed)[:2].append(nn.Linear(8, 6)) for seed in range(4)))
    twin = copy.deepcopy(net)
    by_hand(twin, torch.optim.AdamW(tp.models.decay_groups(twin, 0.1)), batches(30), clip=0.01)
    fit(net, batches(30), optimizer=torch.optim.AdamW(tp.models.decay_groups(net, 0.1)), clip=0.01)
    assert_same_weights(net, twin)


def test_recipes_batch_samples_as_they_are_told():
    net = language_model()
    expected = net(**padded(sentences()[2:4])).logits.detach()
    torch.testing.assert_close(tp.predict(net, sentences()[2:4], collate=padded, workers=1), expected)
    history = fit(net, sentences(), sentences(), criterion=None, batch_size=3, collate=padded, drop_last=True)
    assert history.steps("valid/loss") == [2]
    by_rows = tp.evaluate(net, sentences(), batch_size=1, collate=padded, size=lambda batch: 1)["loss"]
    assert by_rows == pytest.approx(sum(net(**padded([row])).loss.item() for row in sentences()) / 8)


class Heads(nn.Linear):
    def forward(self, input):
        return {"out": super().forward(input), "aux": input}


NAMED = [{"input": x, "label": y} for x, y in batches()]
MISTAKES = {
    "'label'.*\"labels\"": lambda net: fit(net, NAMED),
    "column 'label'": lambda net: fit(net, NAMED, criterion=None),
    "has a column 'label'": lambda net: tp.evaluate(net, NAMED, metrics={"accuracy": tp.Accuracy()}),
    r"output\['out'\]": lambda net: fit(Heads(6, 3), batches()),
    "Pass criterion=": lambda net: fit(net, batches(), criterion=None),
    "optimizer= needs": lambda net: fit(net, batches(), optimizer="adam"),
    "got a gradient.*Build it from the module": lambda net: fit(net, batches(), optimizer=sgd(plain_net())),
    "step=lambda": lambda net: tp.predict(net, [(*batch, 1) for batch in batches()]),
    "step= must give": lambda net: fit(net, batches(), criterion=None, step=lambda net, batch: net(batch[0]).sum()),
    "multiple of accumulate=3": lambda net: fit(net, batches(), validate_every=4, accumulate=3),
    "clip must": lambda net: fit(net, batches(), clip=-1),
    "scheduler= needs a": lambda net: fit(net, batches(), scheduler="cosine"),
    "got no batch.*drop_last": lambda net: fit(net, samples(4), drop_last=True),
    "workers= would do nothing": lambda net: fit(net, tp.Feed(samples(), 4), workers=2),
    "drop_last= would do nothing": lambda net: fit(net, batches(), samples(), drop_last=True),
    "cannot be multiplied": lambda net: tp.evaluate(net, (torch.zeros(4, 5), torch.zeros(4)), criterion=nn.MSELoss()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_recipes_error_names_a_repair_that_its_caller_can_make(message):
    with pytest.raises((tp.PipelineError, RuntimeError), match=message):
        MISTAKES[message](nn.Linear(6, 3))
