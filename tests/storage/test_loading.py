"""Taking up a checkpoint elsewhere: start_from, load_checkpoint with an optimizer, and a Loop's own."""

import json

import pytest
import torch
from torch import nn

import torchpipe as tp
from tests.helpers import assert_same_weights, batches, learn, noisy_net, plain_net, run, step
from tests.storage.on_disk import Died, contents, dies_in, loop_at, names, scores
from torchpipe.loop.runner import Runner


@pytest.mark.parametrize("source", ["trunk", "trunk/checkpoints/000001-step-5.pt"])
def test_a_branch_carries_on_exactly_and_only_reads_its_source(tmp_path, source):
    unbroken = loop_at(None, net=(expected := noisy_net()), epochs=4).run()
    loop_at(tmp_path / "trunk", net=noisy_net()).run()
    before = contents(tmp_path / "trunk")
    loop_at(tmp_path / "branch", net=noisy_net(1), epochs=3, start_from=tmp_path / source, resume=False).run()
    assert contents(tmp_path / "trunk") == before
    # Once it has a checkpoint of its own, the source is not needed.
    history = loop_at(tmp_path / "branch", net=(net := noisy_net(2)), epochs=4, start_from=tmp_path / "gone").run()
    assert_same_weights(net, expected)
    assert dict(history) == dict(unbroken)
    assert json.loads((tmp_path / "branch/run.json").read_text())["start_from"] == str(tmp_path / source)


def test_a_branch_has_neither_the_stop_nor_the_best_file_of_its_source(tmp_path):
    def build(name, stop, **options):
        net = plain_net()
        watch = scores(1, 2, 4, 3) ** tp.Save(net, tmp_path / name / "best.pt", keep=3)
        return loop_at(tmp_path / name, watch, stop, net=net, epochs=4, **options)

    assert build("trunk", lambda _: tp.context().epoch == 1 and tp.context().stop("enough")).run().stop_reason
    history = build("branch", lambda _: None, start_from=tp.RunDir(tmp_path / "trunk")).run()
    assert history.stop_reason is None and history.epochs("train/loss") == [0, 1, 2, 3]
    assert names(tmp_path / "branch", "*best*") == ["best-0003.pt", "best.pt"]


def test_a_new_folder_branches_and_gets_a_checkpoint_although_nothing_is_left_to_train(tmp_path):
    loop_at(tmp_path / "trunk", net=(expected := plain_net())).run()
    loop = loop_at(None, net=plain_net(1))
    loop.run_dir = tp.RunDir.new(tmp_path, start_from=tmp_path / "trunk", allow_changes=True, save_frozen=False)
    loop.run()
    assert_same_weights(tp.load_checkpoint(loop.run_dir, plain_net(2)), expected)


@pytest.mark.parametrize(("source", "message"), [("gone", "start_from=.*does not exist"), (".", "holds no checkpoint")])
def test_a_source_without_a_checkpoint_is_an_error_that_spoils_no_folder(tmp_path, source, message):
    with pytest.raises(tp.CheckpointError, match=message):
        loop_at(tmp_path / "run", start_from=tmp_path / source).run()
    loop_at(tmp_path / "run", resume=False).run()


def test_the_edits_that_a_launch_let_in_are_recorded_once(tmp_path, monkeypatch):
    def resume(runner, state, allow_changes, real=Runner.resume):
        return [*real(runner, state, allow_changes), "the rate is 0.5, and was 0.1"] if allow_changes else []

    loop_at(tmp_path, dies_in(None), epochs=1).run()
    monkeypatch.setattr(Runner, "resume", resume)
    with pytest.raises(Died):
        loop_at(tmp_path, dies_in(1), allow_changes=True).run()
    loop_at(tmp_path, dies_in(None), allow_changes=True).run()
    (change,) = json.loads((tmp_path / "run.json").read_text())["changes"]
    assert (change["step"], change["differences"]) == (5, ["the rate is 0.5, and was 0.1"])
    assert "changed: the rate is 0.5, and was 0.1" in (tmp_path / "log.txt").read_text()


def test_a_plain_loop_carries_on_from_load_checkpoint_with_its_optimizer(tmp_path):
    def parts(seed):
        net, scale = plain_net(seed), nn.Parameter(torch.ones(()))
        return net, scale, torch.optim.Adam([{"params": net.parameters()}, {"params": [scale]}], 0.01 + seed)

    def train(net, scale, opt, **options):
        criterion = lambda logits, targets: nn.functional.cross_entropy(logits * scale, targets)  # noqa: E731
        run(tp.Epoch(tp.Step(criterion) ** learn(opt), net, batches()), **options)

    train(*(expected := parts(0)), epochs=2)
    train(*parts(0), run_dir=tmp_path)
    net, scale, opt = parts(1)
    tp.load_checkpoint(tmp_path, net, optimizer=opt)
    for inputs, targets in batches():
        opt.zero_grad()
        nn.functional.cross_entropy(net(inputs) * scale, targets).backward()
        opt.step()
    assert_same_weights(net, expected[0])


def test_the_optimizer_is_that_of_the_module_and_a_misfit_loads_nothing(tmp_path):
    def adam(net):
        return torch.optim.Adam(net.parameters())

    nets = {name: plain_net(seed) for seed, name in enumerate("ab")}
    opts = {name: adam(net) for name, net in nets.items()}
    run(*(tp.Epoch(step() ** learn(opts[name]), nets[name], batches(), name=name) for name in nets), run_dir=tmp_path)
    net = plain_net(5)
    with pytest.raises(tp.CheckpointError, match="fits this SGD over 4 parameters: a/optimizer is Adam over 4"):
        tp.load_checkpoint(tmp_path, net, optimizer=torch.optim.SGD(net.parameters()))
    with pytest.raises(tp.PipelineError, match="already made"):
        tp.load_checkpoint(tmp_path, net, optimizer=adam)
    assert_same_weights(net, plain_net(5))
    tp.load_checkpoint(tmp_path, net, name="b/module", optimizer=(opt := adam(net)))
    torch.testing.assert_close(opt.state_dict()["state"], opts["b"].state_dict()["state"], rtol=0, atol=0)


def test_a_loop_loads_its_newest_checkpoint_and_then_carries_on_from_it(tmp_path):
    loop_at(None, net=(expected := noisy_net()), epochs=3).run()
    history = loop_at(tmp_path, net=(trained := noisy_net())).run()
    before = contents(tmp_path)
    loop = loop_at(tmp_path, net=(net := noisy_net(1)), epochs=3, resume=False)
    loop.load_checkpoint()
    assert_same_weights(net, trained)
    assert dict(loop.history) == dict(history) and contents(tmp_path) == before
    torch.rand(1)
    loop.run()
    assert_same_weights(net, expected)


def test_an_edit_between_loading_and_running_stays(tmp_path):
    loop_at(tmp_path).run()
    loop = loop_at(tmp_path, net=(net := plain_net(1)))
    loop.load_checkpoint()
    net[0].bias.data.zero_()
    loop.run()
    assert not net[0].bias.any()


def test_a_loop_goes_back_to_its_checkpoint_and_may_look_at_a_run_in_progress(tmp_path):
    def look(_):
        watcher = loop_at(tmp_path)
        if tp.context().step == 7:
            with torch.random.fork_rng():
                watcher.load_checkpoint()
            seen.append(watcher.history.steps("train/loss"))
            if len(seen) == 1:
                raise Died

    seen = []
    loop_at(None, net=(expected := plain_net())).run()
    loop = loop_at(tmp_path, net=(net := plain_net()), side=look)
    with pytest.raises(Died):
        loop.run()
    loop.load_checkpoint()
    loop.run()
    assert seen == [[5], [5]]
    assert_same_weights(net, expected)


def test_a_loop_with_nothing_to_load_says_so(tmp_path):
    with pytest.raises(tp.PipelineError, match="no run folder"):
        loop_at(None).load_checkpoint()
    with pytest.raises(tp.CheckpointError, match="holds no checkpoint"):
        loop_at(tmp_path / "run").load_checkpoint()
    assert names(tmp_path) == []


def test_an_optimizer_that_is_loaded_alone_keeps_its_own_functions(tmp_path):
    def built():
        net = plain_net()
        return net, torch.optim.SGD([{"params": net.parameters(), "shape": torch.tanh}], 0.1)

    net, optimizer = built()
    tp.fit(
        net, batches(), optimizer=optimizer, criterion=nn.CrossEntropyLoss(), run_dir=tmp_path, progress=False, epochs=1
    )
    net, optimizer = built()
    tp.load_checkpoint(tmp_path, net, optimizer=optimizer)
    assert optimizer.param_groups[0]["shape"] is torch.tanh
