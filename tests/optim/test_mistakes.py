"""Chains that would train wrongly are refused, and the nearest correct ones equal a plain loop."""

import copy

import pytest
import timm.optim
import timm.scheduler
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler

import torchpipe as tp
from tests.helpers import assert_same_weights, batches, learn, noisy_net, plain_net, report, run, sgd, step, update

LOSS = step() ** tp.Select("loss")


def by_hand(net, optimizer, data, before_step=lambda: None):
    for inputs, targets in data:
        optimizer.zero_grad()
        cross_entropy(net(inputs), targets).backward()
        before_step()
        optimizer.step()
    return net


def trained_by_hand(data=None):
    net = plain_net()
    return by_hand(net, sgd(net), data or batches())


def test_gradients_that_nothing_clears_are_refused_before_a_wrong_step():
    net = plain_net()
    optimizer = sgd(net)
    with pytest.raises(tp.PipelineError, match=r"Nothing clears.*ZeroGrad"):
        tp.Epoch(LOSS ** tp.Backward() ** tp.Optimize(optimizer), net, batches())
    with pytest.raises(tp.PipelineError, match=r"Nothing clears.*ZeroGrad"):
        tp.Epoch(LOSS ** tp.Lambda(abs) ** tp.Backward() ** tp.Optimize(optimizer), net, batches()).run()
    assert_same_weights(net, trained_by_hand(batches()[:1]))


CLEARING = {
    "none": lambda net: net.zero_grad(),
    "zeros": lambda net: net.zero_grad(set_to_none=False),
    "data": lambda net: [each.grad.data.zero_() for each in net.parameters()],
}


@pytest.mark.parametrize("how", CLEARING)
def test_a_function_or_the_caller_may_clear_the_gradients(how):
    net, other = plain_net(), plain_net()
    clear = tp.Lambda(lambda _: CLEARING[how](net))
    tp.Epoch(LOSS ** tp.Backward() ** tp.Optimize(sgd(net)) ** clear, net, batches()).run()
    chain = LOSS ** tp.Backward() ** tp.Optimize(sgd(other))
    for batch in batches():
        chain(other, batch)
        CLEARING[how](other)
    assert_same_weights(net, trained_by_hand())
    assert_same_weights(other, net)


def test_a_backward_without_an_optimize_has_to_be_meant():
    net = plain_net()
    chain = LOSS ** tp.ZeroGrad(net) ** tp.Backward()
    with pytest.raises(tp.PipelineError, match=r"change no weight.*train="):
        tp.Epoch(chain, net, batches())
    assert tp.Epoch(chain ** tp.GradNorm(), net, batches(), train=False).run()["grad_norm"] > 0
    optimizer = sgd(net)
    tp.Epoch(chain ** (lambda _: optimizer.step()), net, batches()).run()
    assert_same_weights(net, trained_by_hand())


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"scaler": torch.amp.GradScaler("cpu")}])
def test_a_function_before_optimize_may_do_anything_but_use_unfinished_gradients(options):
    def trained(function):
        net = plain_net()
        between = tp.Split(lambda loss: function(net, loss))
        tp.Epoch(LOSS ** update(sgd(net), between, **copy.deepcopy(options)), net, batches(4)).run()
        return net

    with pytest.raises(tp.PipelineError, match="PerUpdate"):
        trained(lambda net, _: tp.context().batch == 2 and nn.utils.clip_grad_norm_(net.parameters(), 0.1))
    assert_same_weights(trained(lambda net, loss: loss + net[0].weight.norm()), trained(lambda net, loss: None))


def test_a_function_may_unscale_and_clip_as_torchs_recipe_does():
    net, twin, scaler = plain_net(), plain_net(), torch.amp.GradScaler("cpu")
    optimizer = sgd(net)

    def clip(loss):
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        return loss

    tp.Epoch(LOSS ** update(optimizer, clip, scaler=scaler), net, batches()).run()
    assert_same_weights(
        net, by_hand(twin, sgd(twin), batches(), lambda: nn.utils.clip_grad_norm_(twin.parameters(), 0.1))
    )


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_schedule_outside_its_update_has_to_be_meant():
    net = plain_net()
    optimizer = sgd(net)
    scheduler = lr_scheduler.StepLR(optimizer, 1)
    rarely = step() ** tp.Every(2, learn(optimizer))
    with pytest.raises(tp.PipelineError, match=r"every batch.*tp.Every\(1"):
        tp.Epoch(rarely ** tp.Schedule(scheduler), net, batches())
    tp.Epoch(rarely ** tp.Every(1, tp.Schedule(scheduler)), net, batches()).run()
    assert scheduler.last_epoch == 5


def test_a_layer_that_was_replaced_after_the_optimizer_was_made_is_refused():
    net = trained_by_hand()  # so the old head has gradients
    optimizer = sgd(net)
    net[2] = nn.Linear(8, 3)
    before = copy.deepcopy(net)
    with pytest.raises(tp.PipelineError, match=r"'2.weight'.*never learn"):
        tp.Epoch(LOSS ** tp.ZeroGrad(net) ** tp.Backward() ** tp.Optimize(optimizer), net, batches()).run()
    assert_same_weights(net, before)
    net[2].requires_grad_(False)
    tp.Epoch(step() ** learn(optimizer), net, batches()).run()
    assert not torch.equal(net[0].weight, before[0].weight)


def test_an_optimizer_may_hold_only_a_part_of_the_model():
    net, twin = plain_net(), plain_net()
    tp.Epoch(step() ** learn(sgd(net[2])), net, batches()).run()
    assert_same_weights(net, by_hand(twin, sgd(twin[2]), batches()))


SCHEDULES = {
    "none": lambda optimizer: tp.Pipeline(),
    "torch": lambda optimizer: tp.Schedule(lr_scheduler.ConstantLR(optimizer, 1.0)),
    "timm": lambda optimizer: tp.Schedule(
        timm.scheduler.StepLRScheduler(optimizer, 99, warmup_t=1, warmup_lr_init=0.1)
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_layer_decay_is_applied_exactly_once(schedule):
    net, twin = plain_net(), plain_net()
    optimizer = torch.optim.SGD(
        [{"params": net[0].parameters(), "lr_scale": 0.25}, {"params": net[2].parameters()}], 0.1
    )
    history = run(tp.Epoch(step() ** learn(optimizer) ** SCHEDULES[schedule](optimizer), net, batches()))
    scaled = torch.optim.SGD([{"params": twin[0].parameters(), "lr": 0.025}, {"params": twin[2].parameters()}], 0.1)
    assert_same_weights(net, by_hand(twin, scaled, batches()))
    assert history.last("train/lr/0") == 0.025


@pytest.mark.parametrize("thrice", [lambda one: tp.Repeat(3, one), lambda one: tp.Split(one, one, one)])
@pytest.mark.parametrize("kind", ["factory", "rate"])
def test_several_updates_in_a_batch_keep_the_limit_and_share_one_schedule(thrice, kind):
    net, rates = plain_net(), []
    optimizer = sgd(net, 1.0)
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    factory = tp.Schedule(lambda total: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total))
    schedule = factory if kind == "factory" else tp.Schedule(rate=lambda tick: 1 - tick / 7, optimizer=optimizer)
    run(tp.Epoch(thrice(step() ** learn(optimizer) ** schedule), net, batches()), epochs=None, updates=7)
    assert rates == pytest.approx([1 - tick / 7 for tick in range(7)])


def test_a_schedule_that_two_epochs_share_resumes(tmp_path):
    def launch(folder, stop_at=None):
        net, rates = plain_net(), []
        optimizer = sgd(net, 1.0)
        linear = tp.Schedule(lambda total: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total))
        chain = step() ** learn(optimizer) ** linear ** (lambda _: rates.append(optimizer.param_groups[0]["lr"]))
        fail = tp.Lambda(lambda _: 1 / (tp.context().epoch != stop_at))
        epochs = tp.Epoch(chain, net, batches(2)), tp.Epoch(chain, net, batches(3), name="other")
        run(*epochs, fail, epochs=2, run_dir=tp.RunDir(tmp_path / folder, resume=True, source=False))
        return rates

    with pytest.raises(ZeroDivisionError):
        launch("broken", stop_at=0)
    assert launch("broken") == launch("unbroken")[5:] == pytest.approx([0.4, 0.3, 0.2, 0.1, 0.0])


def test_a_trained_part_wakes_and_single_layers_and_frozen_parts_keep_their_modes():
    net = nn.Sequential(noisy_net(), nn.Dropout(), nn.BatchNorm1d(3), nn.Sequential(nn.Linear(3, 3), nn.Dropout()))
    net[0].append(nn.Sequential(nn.Linear(3, 3), nn.Dropout()).requires_grad_(False))
    net[3].requires_grad_(False)
    for part in net:
        part.eval()
    tp.Epoch(step() ** learn(sgd(net)), net, batches()).run()
    asleep = [name for name, part in net.named_modules() if not part.training]
    assert asleep == ["0.5", "0.5.0", "0.5.1", "1", "2", "3", "3.0", "3.1"]


def test_batch_norm_is_recalibrated_without_a_backward():
    net, twin = noisy_net(), noisy_net()
    run(tp.Epoch(tp.Step(), net, batches(), train=True))
    for inputs, _ in batches():
        twin(inputs)
    assert torch.equal(net[1].running_mean, twin[1].running_mean)


def test_a_function_after_validation_evaluates_unless_it_sets_modes_itself():
    def fitted(after):
        net = noisy_net()
        options = {"optimizer": sgd(net), "criterion": cross_entropy, "epochs": 2, "progress": False}
        tp.fit(net, batches(), batches(), after=after(net), **options)
        return net

    far = batches()[0][0] + 100
    expected = fitted(lambda net: None)
    assert_same_weights(fitted(lambda net: lambda _: net(far)), expected)
    assert_same_weights(
        fitted(lambda net: tp.Every(1, tp.Lambda(lambda _: net(far).mean()) ** tp.Log("far"))), expected
    )
    assert fitted(lambda net: lambda _: net[1].eval())[1].num_batches_tracked == 5
    recalibrated = fitted(lambda net: lambda _: torch.optim.swa_utils.update_bn([far], net))
    torch.testing.assert_close(recalibrated[1].running_mean, recalibrated[0](far).mean(0).detach())


def test_no_two_evaluations_draw_the_same_numbers_and_none_changes_training():
    net, draws = noisy_net(), []
    draw = tp.Lambda(lambda _: draws.append(torch.rand(()).item()))
    evaluations = [tp.Epoch(draw, net, [0], name=name) for name in "ab"]
    inner = tp.Lambda(lambda _: tp.predict(nn.Identity(), [0], step=lambda *_: (None, draw(0), None)))
    run(
        tp.Epoch(step() ** learn(sgd(net)), net, batches()),
        *evaluations,
        tp.Repeat(2, tp.Evaluating(draw)),
        inner,
        epochs=2,
    )
    twin = noisy_net()
    assert_same_weights(net, by_hand(twin, sgd(twin), batches() * 2))
    run(evaluations[0], epochs=2)
    assert len(set(draws)) == len(draws) == 12


def test_outside_a_loop_predict_draws_as_a_plain_loop_does():
    class Noisy(nn.Module):
        def forward(self, inputs):
            return inputs + torch.randn_like(inputs)

    data = [torch.zeros(2), torch.zeros(2)]
    torch.manual_seed(1)
    drawn = [tp.predict(Noisy(), data), torch.cat(list(tp.predict(Noisy(), data, stream=True)))]
    torch.manual_seed(1)
    assert torch.equal(torch.cat(drawn), torch.cat([torch.randn(2) for _ in range(4)]))


def test_a_total_that_is_behind_the_loop_is_refused():
    net = plain_net()
    loop = tp.Loop(tp.Epoch(step() ** tp.Split(learn(sgd(net)), report()), net, batches()), epochs=3, progress=False)
    loop.run()
    with pytest.raises(tp.PipelineError, match=r"run\(more=2\)"):
        loop.run(2)
    assert len(loop.run(3)["train/loss"]) == 3
