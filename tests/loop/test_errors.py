"""An error loses no finished work, and nothing is trained, logged or counted twice."""

import csv
import signal

import pytest
import torch
import torchmetrics
from torch import nn

import torchpipe as tp
from tests.helpers import assert_same_weights, batches, learn, noisy_net, report, run, samples, sgd, step

LOSS = tp.Select("loss")


class Launch:
    """One start of a script in which the ``site`` fails at its nth call. ``trained`` counts its batches."""

    def __init__(self, folder, site=None, at=0, seed=0):
        self.site, self.at, self.calls, self.trained = site, at, [], []
        self.net = net = noisy_net(seed)
        fail, log = self.failing, tp.Log
        data = tp.Feed(samples(24), 4, shuffle=True, transform=fail("training data"))
        train = tp.Epoch(step() ** learn(sgd(net, momentum=0.9)) ** log("loss") ** self.trained.append, net, data)
        measures = tp.Split(
            LOSS ** tp.Every(2, log("now")), report(), LOSS ** tp.Max() ** fail("its end") ** log("max")
        )
        data = tp.Feed(samples(12), 4, transform=fail("validation data"))
        valid = tp.Epoch(step() ** measures ** fail("validation"), net, data)
        drawn = tp.Lambda(lambda _: torch.rand(2).unbind())
        branches = tp.Split(log("a"), log("b") ** fail("a branch") ** log("c"), log("d"))
        self.loop = tp.Loop(
            tp.AtStart(log("start") ** fail("at the start")),
            train**LOSS ** log("last") ** fail("right of training") ** log("later"),
            valid**LOSS ** tp.EarlyStop(9) ** fail("right of validation") ** branches,
            tp.Repeat(3, drawn ** tp.ToAll(log("drawn") ** fail("an item"))),
            tp.AtEnd(tp.Select("valid/loss") ** log("end") ** fail("at the end") ** log("after")),
            epochs=3,
            run_dir=folder and tp.RunDir(folder, resume=True),
            progress=False,
        )

    def failing(self, site):
        def maybe(value):
            if site not in ("training data", "validation data"):
                torch.rand(1)
            self.calls.extend([site] * (site == self.site))  # a counter would be set back, and fail again
            if site == self.site and len(self.calls) == self.at:
                raise OSError(site)
            return value

        return tp.Lambda(maybe) if "data" not in site else maybe


SITES = {
    "training data": 38,
    "validation data": 19,
    "validation": 5,
    "its end": 2,
    "right of training": 2,
    "right of validation": 2,
    "a branch": 2,
    "an item": 10,
    "at the end": 1,
}


def rows(folder):
    with (folder / "metrics.csv").open() as file:
        return sorted(row for row in csv.reader(file) if not row[0].endswith("per_second"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    launch = Launch(folder := tmp_path_factory.mktemp("unbroken"))
    launch.loop.run()
    launch.rows = rows(folder)
    return launch


@pytest.mark.parametrize("how", ["the same Loop", "a new launch"])
@pytest.mark.parametrize("site", SITES)
def test_a_run_carries_on_from_its_error(site, how, unbroken, tmp_path):
    first = second = Launch(tmp_path / "broken", site, SITES[site])
    with pytest.raises(OSError, match=site) as caught:
        first.loop.run()
    assert "is in a checkpoint" in caught.value.__notes__[-1] and len(first.trained) > 6
    torch.rand(3)
    if how == "a new launch":
        second = Launch(tmp_path / "broken", seed=1)
    assert dict(second.loop.run()) == dict(unbroken.loop.history)
    assert sum(len(launch.trained) for launch in {first, second}) == 18
    assert_same_weights(second.net, unbroken.net)
    assert rows(tmp_path / "broken") == unbroken.rows


def test_an_error_before_any_training_leaves_no_checkpoint_to_stand_in_the_way(tmp_path):
    with pytest.raises(OSError, match="at the start"):
        Launch(tmp_path, "at the start", 1).loop.run()
    net, unreadable = noisy_net(), tp.Feed([1], 1, transform=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(tp.Epoch(step() ** learn(sgd(net)), net, unreadable), run_dir=tmp_path / "other")
    assert not list(tmp_path.glob("**/checkpoints/*.pt"))


def training(net, *more):
    return tp.Epoch(tp.Pipeline(step(), learn(sgd(net)), *more), net, batches())


def test_a_repaired_operator_runs_again_and_the_training_does_not(tmp_path):
    def launch(pick, *more):
        net = noisy_net()
        stage = training(net, tp.Log("loss"), *more) ** pick ** tp.EarlyStop(3, "min") ** tp.Log("picked")
        return run(stage, run_dir=tp.RunDir(tmp_path, resume=True))

    trained = []
    with pytest.raises(tp.PipelineError, match="one number"):
        launch(tp.Lambda(lambda summary: [summary["loss"]]), trained.append)
    history = launch(tp.Lambda(lambda summary: summary["loss"]), trained.append)
    assert len(trained) == 5 and history["train/picked"] == history["train/loss"][-1:]


def test_the_best_file_is_written_once_there_is_room(tmp_path):
    net, blocked = noisy_net(), tmp_path / "weights"
    blocked.touch()
    stage = training(net, tp.Mean(), tp.Log("loss")) ** LOSS ** tp.Save(net, blocked / "best.pt")
    loop = tp.Loop(stage, updates=3, progress=False)
    with pytest.raises(OSError):
        loop.run()
    blocked.unlink()
    assert loop.run().steps("train/loss") == [3]
    assert_same_weights(torch.load(blocked / "best.pt"), net)
    assert loop.run(updates=7).steps("train/loss") == [3, 5, 7]


@pytest.mark.parametrize("cause", ["a training batch", "divergence", "a value that cannot be stored"])
def test_no_checkpoint_is_written_that_could_not_be_resumed_exactly(cause, tmp_path):
    net = noisy_net()
    stages = {
        "a training batch": [training(net, lambda _: 1 / (2 - tp.context().step))],
        "divergence": [training(net) ** (lambda _: tp.context().stop("no", checkpoint=False) or 1 / 0)],
        "a value that cannot be stored": [training(net), tp.Lambda(lambda _: object()) ** (lambda _: 1 / 0)],
    }
    with pytest.raises(ZeroDivisionError):
        run(*stages[cause], run_dir=tmp_path)
    assert not list(tmp_path.glob("checkpoints/*.pt"))


def test_an_error_at_the_end_of_a_training_pass_does_not_bring_its_batches_again():
    divisors = [1, 0]
    loop = tp.Loop(training(noisy_net(), tp.Mean(), lambda _: 1 / divisors.pop()), epochs=1, progress=False)
    with pytest.raises(ZeroDivisionError):
        loop.run()
    with pytest.warns(tp.TorchpipeWarning, match="was interrupted"):
        loop.run()
    assert loop.state_dict()["position"]["step"] == 5


def test_the_error_is_not_hidden_by_a_checkpoint_that_fails_too(tmp_path):
    def spoil(_):
        (tmp_path / "checkpoints").rmdir()
        (tmp_path / "checkpoints").touch()
        raise KeyError("the first cause")

    with pytest.raises(KeyError, match="no checkpoint could be written"):
        run(training(noisy_net()) ** spoil, run_dir=tmp_path)


GATHERERS = {
    "Collect": lambda: tp.Collect() ** (lambda pair: pair[0][:, -1] @ torch.arange(400.0)),
    "Metric": lambda: tp.Metric(lambda scores, labels: (scores[:, 0] * labels * torch.arange(len(labels))).sum()),
}


@pytest.mark.parametrize("width", [3, 5000])
@pytest.mark.parametrize("kind", GATHERERS)
def test_a_long_pass_is_stored_in_blocks_and_resumes(kind, width, tmp_path):
    data = torch.randn(400, width), torch.arange(400)

    def launch(folder, at=None):
        seen = []

        def watch(batch):
            seen.append(batch)
            if len(seen) == at:
                signal.raise_signal(signal.SIGINT)
            return batch

        epoch = tp.Epoch(watch ** GATHERERS[kind]() ** tp.Log("m"), nn.Identity(), tp.Feed(data, 1))
        return run(epoch, run_dir=tp.RunDir(tmp_path / folder, resume=True))["valid/m"], len(seen)

    for at in (150, 140):
        with pytest.raises(KeyboardInterrupt):
            launch("broken", at)
    gathered = torch.load(max(tmp_path.glob("broken/checkpoints/*.pt")))["ranks"][0]["operators"][1]["own"]
    assert (len(gathered["blocks"]), len(gathered["batches"])) == (2, 290 - 256)
    assert launch("broken") == (launch("unbroken")[0], 110)


def test_the_lists_of_a_torchmetrics_metric_are_stored_in_blocks_too():
    def build():
        ranking = tp.Metric(torchmetrics.AUROC("binary")) ** tp.Log("m")
        return tp.Loop(tp.Epoch(stop**ranking, nn.Identity(), tp.Feed(data, 1)), epochs=1, progress=False)

    @tp.Lambda
    def stop(batch):
        seen.append(batch)
        if len(seen) == 300:
            signal.raise_signal(signal.SIGINT)
        return batch

    data, seen = (torch.rand(400), torch.arange(400) % 2), []
    first, second = build(), build()
    with pytest.raises(KeyboardInterrupt):
        first.run()
    state = first.state_dict()
    assert len(state["ranks"][0]["operators"][1]["own"]["own"][0]["preds"]) == 300 - 256
    second.load_state_dict(state)
    assert second.run()["valid/m"] == [torchmetrics.AUROC("binary")(*data).item()] and len(seen) == 400
