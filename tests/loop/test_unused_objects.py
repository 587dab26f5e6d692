"""Parts that hold another model than the Loop trains."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import torchpipe as tp
from tests.helpers import assert_same_weights, batches, learn, plain_net, report, run, sgd, step

LOSS = tp.Select("loss")


def evaluation(module, **options):
    return tp.Epoch(step() ** report(), module, batches(), **options)


def training(net, optimizer, *more):
    return tp.Epoch(tp.Pipeline(step(), learn(optimizer), *more), net, batches())


STAGES = {
    "Save": lambda net, opt, old, _: [training(net, opt), evaluation(net) ** LOSS ** tp.Save(old, "best.pt")],
    "EarlyStop": lambda net, opt, old, _: [training(net, opt), evaluation(net) ** LOSS ** tp.EarlyStop(3, restore=old)],
    "EMA": lambda net, opt, old, _: [training(net, opt, tp.EMA(old, 0.9))],
    "Unfreeze": lambda net, opt, old, _: [training(net, opt) ** tp.Unfreeze(old)],
    "Schedule": lambda net, opt, _, old: [training(net, opt, tp.Schedule(lr_scheduler.StepLR(old, 1)))],
    "Schedule(<lambda>": lambda net, opt, _, old: [
        training(net, opt) ** tp.Schedule(lambda n: lr_scheduler.StepLR(old, n))
    ],
    "'valid'": lambda net, opt, old, _: [training(net, opt), evaluation(old)],
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("part", STAGES)
def test_a_part_of_an_earlier_model_is_refused(part, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old, net = plain_net(), plain_net()
    old_optimizer, optimizer = sgd(old), sgd(net)
    loop = tp.Loop(*STAGES[part](net, optimizer, old, old_optimizer), epochs=2, progress=False)
    assert [finding.kind for finding in tp.check(loop).findings] == ["foreign-model"]
    with pytest.raises(tp.PipelineError, match=f"{part.partition('(')[0]}.*nothing in this Loop"):
        loop.run()
    assert_same_weights(net, old)  # nothing was trained
    run(*STAGES[part](net, optimizer, net, optimizer), epochs=2)


def test_teachers_averages_and_baselines_are_no_strays(tmp_path):
    net, baseline, by_hand = plain_net(), plain_net(1), plain_net(2)
    ema, swa = tp.EMA(net, 0.9), swa_utils.AveragedModel(net)
    train = training(net, sgd(net), ema, lambda _: swa.update_parameters(net))
    copying = tp.Lambda(lambda _: by_hand.load_state_dict(net.state_dict()))
    for other in (ema.module, swa, by_hand, plain_net(3).requires_grad_(False)):
        loop = tp.Loop(
            train, copying, evaluation(other) ** LOSS ** tp.Save(other, tmp_path / f"{id(other)}.pt"), epochs=1
        )
        assert tp.check(loop).findings == []
        loop.run()
    history = run(train, evaluation(net), evaluation(baseline, name="baseline"), epochs=2)
    assert len(set(history["baseline/loss"])) == 1
    assert len(run(tp.AtStart(evaluation(baseline)), train)["start/loss"]) == 1


def test_a_used_optimizer_leaves_its_old_model_alone():
    old, net = plain_net(), plain_net()
    optimizer = sgd(old)
    training(old, optimizer).run()
    before = copy.deepcopy(old)
    epoch = tp.Epoch(step() ** LOSS ** tp.ZeroGrad(net) ** tp.Backward() ** tp.Optimize(optimizer), net, batches())
    assert "foreign-optimizer" in [finding.kind for finding in tp.check(epoch).findings]
    with pytest.raises(tp.PipelineError, match="another model's parameters"):
        epoch.run()
    assert_same_weights(old, before)


def test_an_optimizer_of_a_loose_tensor_is_no_stray():
    scale = nn.Parameter(torch.ones(()))
    scaled = tp.Step(forward=lambda net, batch: nn.functional.cross_entropy(net(batch[0]) * scale, batch[1]))
    net = plain_net().requires_grad_(False)
    run(tp.Epoch(scaled ** learn(torch.optim.SGD([scale], 0.1))[1:], net, batches()), evaluation(net))
    assert scale != 1
