"""``mode="auto"``: which way a value improves is read from the chain that made it."""

import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

import torchpipe as tp
from tests.helpers import assert_same_weights, batches, learn, plain_net, run, samples, sgd, step

PAIR = tp.Select("predictions", "targets")
MEMBERS = {
    "f1": torchmetrics.F1Score("multiclass", num_classes=3),
    "hamming": torchmetrics.HammingDistance("multiclass", num_classes=3),
}


class ErrorRate(tp.Accuracy):
    def calculate(self):
        return 1 - super().calculate()


def one_minus(value):
    return 1 - value


def unchanged(value):
    return value


# What the validation chain measures, what picks it from the summary, and which of its values is best.
KNOWN = {
    "accuracy": (PAIR ** tp.Accuracy(), "x", max),
    "loss": (tp.Select("loss") ** tp.Detach() ** tp.Mean(), "x", min),
    "loss by its index": (tp.Select(0) ** tp.Max(), "x", min),
    "through a function": (PAIR ** tp.Accuracy() ** unchanged, "x", max),
    "torchmetrics": (PAIR ** tp.Metric(MEMBERS["hamming"]), "x", min),
    "a rising member": (PAIR ** tp.Metric(torchmetrics.MetricCollection(MEMBERS)), "x/f1", max),
    "a falling member": (PAIR ** tp.Metric(torchmetrics.MetricCollection(MEMBERS)), "x/hamming", min),
}
UNKNOWN = {
    "a function": PAIR ** tp.Metric(lambda logits, _: logits.mean()),
    "a deviation": tp.Select("loss") ** tp.Std(),
    "a subclass": PAIR ** ErrorRate(),
    "an altered accuracy": PAIR ** tp.Accuracy() ** one_minus,
}


def stages(measure, name="x"):
    net = plain_net()
    train = tp.Epoch(step() ** learn(sgd(net, 0.3)), net, batches(12))
    return net, train, tp.Epoch(step() ** measure ** tp.Log(name), net, batches(12))


@pytest.mark.parametrize("as_a_stage", [False, True])
@pytest.mark.parametrize("kind", KNOWN)
def test_the_best_epoch_is_saved_restored_and_named(kind, as_a_stage, tmp_path):
    measure, name, best = KNOWN[kind]
    net, train, valid = stages(measure)
    weights, bests = [], []
    note = tp.Lambda(lambda _: weights.append({key: value.clone() for key, value in net.state_dict().items()}))
    watch = tp.Save(net, tmp_path / "best.pt") ** tp.EarlyStop(None, restore=net) ** tp.OnBest(bests.append)
    watching = [valid, tp.Select(f"valid/{name}") ** watch] if as_a_stage else [valid ** tp.Select(name) ** watch]
    history = run(train, *watching, note, epochs=5, run_dir=tmp_path / "run")
    values = history[f"valid/{name}"]
    epoch = values.index(best(values))
    assert epoch > 0 and bests[-1] == values[epoch]
    assert (
        history.best(f"valid/{name}") == tp.History.load(tmp_path / "run").best(f"valid/{name}") == (epoch, bests[-1])
    )
    assert_same_weights(net, weights[epoch])
    assert_same_weights(torch.load(tmp_path / "best.pt"), weights[epoch])


@pytest.mark.parametrize("kind", UNKNOWN)
def test_any_other_value_needs_a_mode(kind, tmp_path):
    net, train, valid = stages(UNKNOWN[kind])
    with pytest.raises(tp.PipelineError, match='mode="max"'):
        run(train, valid ** tp.Select("x") ** tp.Save(net, tmp_path / "best.pt"))
    assert not list(tmp_path.iterdir())
    history = run(train, valid ** tp.Select("x") ** tp.Save(net, tmp_path / "best.pt", "min"), epochs=2)
    with pytest.raises(tp.PipelineError, match="higher 'valid/x'"):
        history.best("valid/x")
    assert history.best("valid/x", "min")[1] == min(history["valid/x"])


def test_a_name_that_ends_in_loss_falls_although_it_was_made_from_an_accuracy():
    _, train, valid = stages(UNKNOWN["an altered accuracy"], "zero_one_loss")
    bests = []
    history = run(train, valid ** tp.Select("zero_one_loss") ** tp.OnBest(bests.append), epochs=4)
    assert bests[-1] == min(history["valid/zero_one_loss"]) < bests[0]


def test_a_finished_run_knows_its_directions_when_it_is_launched_again(tmp_path):
    for _ in range(2):
        _, train, valid = stages(KNOWN["accuracy"][0])
        history = run(train, valid, epochs=3, run_dir=tp.RunDir(tmp_path, resume=True, source=False))
        assert history.best("valid/x")[1] == max(history["valid/x"])


@pytest.mark.parametrize(("measure", "wrong", "right"), [("accuracy", "min", "max"), ("loss", "max", "min")])
def test_a_plateau_scheduler_has_to_wait_for_the_right_direction(measure, wrong, right):
    _, train, valid = stages(KNOWN[measure][0])

    def watched(mode, *between):
        schedule = tp.Schedule(ReduceLROnPlateau(train.find(tp.Optimize)[0].optimizer, mode), use_data=True)
        return run(train, tp.Pipeline(valid, tp.Select("x"), *between, schedule))

    for between in ([], [unchanged]):
        with pytest.raises(tp.PipelineError, match=f"Give it mode='{right}'"):
            watched(wrong, *between)
    watched(right)
    watched(wrong, one_minus)


def test_restore_takes_along_what_was_trained_with_the_model():
    class Scaled(nn.CrossEntropyLoss):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, logits, targets):
            return super().forward(logits * self.scale + shift, targets)

    net, criterion, shift, (x, y) = plain_net(), Scaled(), nn.Parameter(torch.zeros(3)), samples()
    optimizer = torch.optim.SGD([*net.parameters(), criterion.scale, shift], 0.5)
    options = {"optimizer": optimizer, "criterion": criterion, "restore": True, "progress": False}
    loop = tp.recipe(net, [(x, y)], [(x, (y + 1) % 3)], epochs=6, **options)
    losses = loop.run()["valid/loss"]
    assert criterion(net(x), (y + 1) % 3).item() == pytest.approx(min(losses)) != losses[-1]
    assert loop.run(more=1)["train/loss"][-1] < loop.history["train/loss"][-2]  # it goes on from the last weights
