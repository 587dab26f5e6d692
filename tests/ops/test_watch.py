"""Watch, against a plain loop that measures the same."""

import collections
import copy
import math

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import assert_same_weights, batches, learn, mean_loss, noisy_net, plain_net, run, sgd, step, update


def flat(tensors):
    return torch.cat([each.detach().flatten() for each in tensors])


def measured_by_hand(net, data, every, accumulate):
    optimizer, measured = sgd(net), collections.defaultdict(list)
    for number, start in enumerate(range(0, len(data), accumulate)):
        hidden, targets = map(torch.cat, zip(*data[start : start + accumulate]))
        before, values = copy.deepcopy(net), {}
        for name, layer in net.named_children():
            hidden = layer(hidden)
            values |= {f"activation_mean/{name}": hidden.mean(), f"activation_std/{name}": hidden.std(correction=0)}
        optimizer.zero_grad()
        nn.functional.cross_entropy(hidden, targets).backward()
        values |= {f"grad_norm/{index}": flat(p.grad for p in net[index].parameters()).norm() for index in (0, 2)}
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        for index in (0, 2):
            old, new = flat(before[index].parameters()), flat(net[index].parameters())
            values[f"update_ratio/{index}"] = (new - old).norm() / old.norm()
        for name, value in values.items() if number % every == 0 else ():
            measured[f"train/watch/{name}"].append(value.item())
    return dict(measured)


@pytest.mark.parametrize(
    ("place", "accumulate", "precision"), [(0, 1, None), (2, 2, None), (3, 2, "fp16"), (5, 2, None)]
)
def test_it_measures_what_a_plain_loop_does_wherever_it_stands(place, accumulate, precision):
    net, data = plain_net(), batches(5)  # with accumulation, the third update is short
    optimizer = sgd(net)
    parts = [
        step(precision=precision),
        tp.Select(0),
        tp.Backward(),
        tp.ClipGrad(0.1),
        tp.Optimize(optimizer, accumulate),
    ]
    parts.insert(place, tp.Watch(net, every=2))
    history = run(tp.Epoch(tp.Pipeline(*parts, tp.ZeroGrad(optimizer)), net, data))
    tolerance = 5e-3 if precision else 1e-4
    expected = measured_by_hand(plain_net(), data, 2, accumulate)
    torch.testing.assert_close(dict(history), expected, rtol=tolerance, atol=tolerance / 20)


def test_training_is_the_same_and_layers_have_hooks_only_while_watched():
    def trained(watch):
        net, hooks = noisy_net(), []
        net[0].register_forward_hook(lambda layer, *_: hooks.append(len(layer._forward_hooks) - 1))
        chain = step() ** learn(sgd(net))
        run(tp.Epoch(chain ** tp.Watch(net, 3) if watch else chain, net, batches()))
        return net, hooks

    net, hooks = trained(watch=True)
    assert hooks == [1, 0, 0, 1, 0]
    assert_same_weights(net, trained(watch=False)[0])


def test_an_update_that_overflows_is_not_logged_and_the_next_one_is():
    net, data = plain_net(), batches(3)
    data[0][0].fill_(math.inf)
    history = run(tp.Epoch(step(precision="fp16") ** learn(sgd(net)) ** tp.Watch(net), net, data))
    assert history.steps("train/watch/grad_norm/0") == [1]
    assert all(math.isfinite(value) for values in history.values() for value in values)


def test_a_run_resumes_inside_a_watched_update_and_may_gain_a_watch(tmp_path):
    def launch(folder, watch=True, epochs=1):
        net = plain_net()
        chain = step() ** learn(sgd(net), accumulate=4)
        epoch = tp.Epoch(chain ** tp.Watch(net, 1) if watch else chain, net, batches(4))
        return dict(run(epoch, epochs=epochs, run_dir=tp.RunDir(tmp_path / folder, every=3, keep=5, resume=True)))

    expected = launch("a")
    for later in sorted((tmp_path / "a/checkpoints").glob("*.pt"))[1:]:
        later.unlink()
    assert launch("a") == expected
    launch("b", watch=False)
    assert launch("b", epochs=2).keys() == expected.keys()
    assert launch("b", watch=False, epochs=3).keys() == expected.keys()


def test_each_update_of_a_gan_logs_its_own_layers_under_their_full_names():
    nets = nn.ModuleDict({"maker": nn.Sequential(nn.Linear(6, 6), nn.Tanh()), "critic": plain_net()})
    score = tp.Step(forward=lambda nets, batch: nets.critic(nets.maker(batch[0])).mean())
    chain = tp.Split(score ** update(sgd(nets.critic)), score ** update(sgd(nets.maker)))
    history = run(tp.Epoch(chain ** tp.Watch(nets), nets, batches(2)))
    assert {len(values) for values in history.values()} == {1}
    assert {"train/watch/activation_std/maker.1", "train/watch/update_ratio/critic.2"} <= set(history)


def test_unusual_layers_are_measured():
    head = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
    net = nn.ModuleDict({"words": nn.Embedding(3, 4, sparse=True), "rnn": nn.GRU(4, 4), "head": head})
    nn.init.zeros_(net.words.weight)
    score = tp.Step(forward=lambda net, batch: torch.vmap(net.head)(net.rnn(net.words(batch[1]))[0]).square().mean())
    history = run(tp.Epoch(score ** update(sgd(net)) ** tp.Watch(net), net, batches(1)))
    assert history["train/watch/update_ratio/words"] == [1]
    assert history["train/watch/grad_norm/head"] == [pytest.approx(flat(p.grad for p in head.parameters()).norm())]
    assert history["train/watch/activation_std/rnn"][0] > 0


def test_it_is_refused_where_it_would_not_do_as_written():
    net = plain_net()
    train = step() ** learn(sgd(net))
    for chain, words in [
        (step() ** tp.Watch(net), "its chain has none"),
        (train ** tp.Every(2, tp.Watch(net)), "counts updates itself"),
        (train ** tp.Watch(plain_net()), "nothing in this Loop trains"),
    ]:
        with pytest.raises(tp.PipelineError, match=words):
            run(tp.Epoch(chain, net, batches()))


def test_layers_share_a_panel_and_stay_out_of_the_progress_lines(tmp_path, capsys):
    net = plain_net()
    epoch = tp.Epoch(step() ** tp.Watch(net, 2) ** tp.Split(learn(sgd(net)), mean_loss()), net, batches())
    history = tp.Loop(epoch, epochs=1, run_dir=tmp_path).run()
    progress = capsys.readouterr().err
    assert "train/loss" in progress
    assert "watch" not in progress
    assert len(str(history).splitlines()) < 8
    panels = {axes.get_title(): axes for axes in tp.History.load(tmp_path).plot().axes if axes.get_title()}
    assert len(panels) == 5
    drawn = [list(line.get_ydata()) for line in panels["watch/grad_norm"].lines]
    assert drawn == [history[f"train/watch/grad_norm/{layer}"] for layer in "02"]
    assert [len(axes.lines) for axes in history.plot("watch/activation_std").axes] == [3, 0]
    assert b"custom_scalars" in next(tmp_path.glob("events.*")).read_bytes()
