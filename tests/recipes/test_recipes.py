import copy

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from sklearn.metrics import f1_score
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import InceptionOutputs

import torchpipe as tp
from tests.processes import run_on_two_ranks


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))


def points(count):
    x = torch.randn(count, 4)
    return x, x[:, :3].argmax(1)


def same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def quick(net, *data, lr=0.1, **options):
    defaults = {"criterion": nn.CrossEntropyLoss(), "epochs": 2, "progress": False, "device": "cpu"}
    return tp.fit(net, *data, **{"optimizer": torch.optim.SGD(net.parameters(), lr), **defaults, **options})


def test_fit_is_bit_equal_to_the_chain_that_recipe_prints():
    def start():
        tp.seed(1)
        net = network()
        optimizer = torch.optim.AdamW(net.parameters())
        scheduler = lr_scheduler.StepLR(optimizer, 2, 0.5)
        options = {"criterion": nn.CrossEntropyLoss(), "metrics": {"accuracy": tp.Accuracy()}, "batch_size": 8}
        options |= {"optimizer": optimizer, "scheduler": scheduler, "schedule_on": "update", "progress": False}
        return net, (points(38), points(10)), {**options, "epochs": 3, "accumulate": 2, "clip": 0.5, "patience": 5}

    fitted, data, options = start()
    history = tp.fit(fitted, *data, **options)

    net, data, options = start()
    printed = repr(tp.recipe(net, *data, **options))
    # A chain prints each object that it was handed as the name of its class.
    feeds = iter([tp.Feed(data[0], 8, shuffle=True), tp.Feed(data[1], 8)])
    handed = {type(value).__name__: value for value in (net, *options.values())}
    names = {**vars(tp), "Supervised": tp.recipes.Supervised, **handed, "feeds": feeds}
    again = eval(printed.replace("Feed", "next(feeds)"), names).run()
    same_weights(net, fitted)
    assert dict(again) == dict(history)
    assert set(history) == {"train/loss", "train/accuracy", "valid/loss", "valid/accuracy"}


@pytest.mark.parametrize("schedule_on", ["update", "epoch", "metric"])
def test_fit_is_bit_equal_to_a_hand_written_loop(schedule_on):
    loader, (xv, yv) = DataLoader(TensorDataset(*points(30)), 8, shuffle=True), points(10)

    def start():
        torch.manual_seed(1)
        net = network()
        optimizer = torch.optim.AdamW(net.parameters(), 0.05)
        plateau = schedule_on == "metric"
        options = {"patience": 0, "threshold": 0.2} if plateau else {"step_size": 2, "gamma": 0.8}
        return (
            net,
            optimizer,
            (lr_scheduler.ReduceLROnPlateau if plateau else lr_scheduler.StepLR)(optimizer, **options),
        )

    plain, optimizer, scheduler = start()
    for _ in range(5):
        plain.train()
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(plain(x), y).backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            optimizer.step()
            if schedule_on == "update":
                scheduler.step()
        if schedule_on != "update":
            scheduler.step(*([F.cross_entropy(plain.eval()(xv), yv).item()] if schedule_on == "metric" else []))
    assert optimizer.param_groups[0]["lr"] < 0.05

    net, optimizer, scheduler = start()
    quick(net, loader, (xv, yv), optimizer=optimizer, scheduler=scheduler, schedule_on=schedule_on, clip=0.5, epochs=5)
    same_weights(net, plain)


@pytest.mark.parametrize("form", ["mapping", "function", "weighted"])
def test_named_losses_are_logged_apart_and_summed(form):
    net, x, y = nn.Linear(4, 2), torch.randn(10, 4), torch.randn(10, 2)
    plain, named, weight = copy.deepcopy(net), {"l1": nn.L1Loss(), "l2": F.mse_loss}, 0.25 if form == "weighted" else 1
    output = plain(x)
    l1, l2 = F.l1_loss(output, y), F.mse_loss(output, y)
    (l1 + weight * l2).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    criterion = {
        "mapping": named,
        "function": lambda *pair: {name: loss(*pair) for name, loss in named.items()},
        "weighted": tp.losses.Weighted(named, {"l2": weight}),
    }[form]
    history = quick(net, [(x, y)], criterion=criterion, epochs=1)
    same_weights(net, plain)
    expected = {"train/loss": (l1 + weight * l2).item(), "train/loss/l1": l1.item(), "train/loss/l2": l2.item()}
    assert {name: values[0] for name, values in history.items()} == pytest.approx(expected)


def test_early_stopping_leaves_and_saves_the_best_weights(tmp_path):
    net, train, valid, scores, seen = network(), points(16), points(8), [1, 3, 2, 3, 9], []

    def score(predictions, targets):
        if len(targets) == 16:
            return 0
        seen.append(copy.deepcopy(net))
        return scores[len(seen) - 1]

    options = {"metrics": {"score": score}, "monitor": "valid/score", "mode": "max", "patience": 2}
    history = quick(net, train, valid, epochs=9, run_dir=tmp_path / "run", **options)
    assert history["valid/score"] == [1, 3, 2, 3] and "EarlyStop" in history.stop_reason
    same_weights(net, seen[1])
    torch.testing.assert_close(torch.load(tmp_path / "run" / "best.pt"), dict(seen[1].state_dict()))


def test_validating_every_n_batches_changes_neither_training_nor_the_epochs_of_a_schedule():
    train, valid, nets, histories = points(48), points(8), [], []
    for every in (None, 2):
        torch.manual_seed(1)
        nets.append(network())
        optimizer = torch.optim.SGD(nets[-1].parameters(), 0.1)
        options = {"optimizer": optimizer, "scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5), "batch_size": 8}
        histories.append(quick(nets[-1], train, valid, schedule_on="epoch", validate_every=every, **options))
    same_weights(*nets)
    assert histories[1].steps("valid/loss") == [2, 4, 6, 8, 10, 12]
    assert histories[1]["valid/loss"][2::3] == histories[0]["valid/loss"]


def test_a_schedule_from_a_function_gets_the_number_of_updates():
    net, totals = network(), []
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def scheduler(total):
        totals.append(total)
        return lr_scheduler.LinearLR(optimizer, 1, 0, total)

    quick(net, points(40), optimizer=optimizer, scheduler=scheduler, batch_size=8, accumulate=2)
    assert totals == [6] and tp.models.learning_rates(optimizer) == [0]


def test_precision_reaches_the_forward_pass():
    net, seen = nn.Linear(4, 3), set()
    net.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    quick(net, points(4), points(4), precision="bf16")
    assert seen == {torch.bfloat16} == {tp.predict(net, points(4), precision="bf16").dtype}


def test_a_resumed_fit_equals_an_unbroken_one(tmp_path):
    train, valid, nets = points(20), points(8), []
    # The relaunch has another seed, so that only the checkpoint can lead to the unbroken result.
    for folder, epochs, seed in (("whole", 4, 1), ("parts", 2, 1), ("parts", 4, 2)):
        torch.manual_seed(seed)
        nets.append(network())
        quick(nets[-1], train, valid, epochs=epochs, batch_size=8, run_dir=tp.RunDir(tmp_path / folder, resume=True))
    same_weights(nets[0], nets[2])


def test_a_compiled_fit_follows_the_eager_one_with_a_teacher():
    train, teacher, nets = points(48), nn.Linear(4, 3), []
    for compiled in (False, True):
        torch.manual_seed(1)
        nets.append(nn.Linear(4, 3))
        criterion = tp.losses.Distillation(teacher, nn.CrossEntropyLoss())
        history = quick(nets[-1], train, criterion=criterion, batch_size=8, compile=compiled)
    torch.testing.assert_close(nets[0].state_dict(), nets[1].state_dict(), rtol=1e-4, atol=1e-4)
    assert set(history) == {"train/loss", "train/loss/task", "train/loss/distillation"}


@pytest.mark.parametrize("labelled", [False, True])
def test_an_autoencoder_is_scored_against_its_inputs(labelled):
    net, (x, y) = nn.Linear(4, 4), points(10)
    expected = F.mse_loss(net(x), x).item()
    history = quick(net, (x, y) if labelled else x, criterion=nn.MSELoss(), step=tp.recipes.Autoencoder)
    assert history["train/loss"][0] == pytest.approx(expected) and history["train/loss"][1] < expected


class Tez(nn.Linear):
    def forward(self, features, targets=None):
        output = super().forward(features)
        if targets is None:
            return output, 0, {}
        return output, F.cross_entropy(output, targets), {"right": (output.argmax(1) == targets).float().mean()}


@pytest.mark.parametrize("as_mapping", [False, True])
def test_a_model_that_scores_itself(as_mapping):
    net, (x, y), step = Tez(4, 3), points(11), tp.recipes.SelfScoring
    data = {"features": x, "targets": y} if as_mapping else (x, y)
    options = {"metrics": {"accuracy": tp.Accuracy()}, "monitor": "metrics/right", "mode": "max", "patience": 3}
    history = quick(net, data, data, criterion=None, step=step, batch_size=4, epochs=1, **options)
    output, loss, metrics = net(x, y)
    assert history["valid/loss"] == pytest.approx([loss.item()])
    assert history["valid/metrics/right"] == pytest.approx([metrics["right"].item()]) == history["valid/accuracy"]
    torch.testing.assert_close(tp.predict(net, {"features": x} if as_mapping else x, step=step), output)


def test_a_function_is_a_step():
    net, (x, y) = nn.Linear(4, 3), points(10)

    def step(module, sample):
        logits = module(sample[0] * sample[1])
        return F.cross_entropy(logits, sample[2]), logits, sample[2]

    history = quick(net, (x, x, y), (x, x, y), criterion=None, step=step, metrics={"accuracy": tp.Accuracy()})
    assert history["valid/accuracy"][-1] == pytest.approx((net(x * x).argmax(1) == y).float().mean().item())


def test_auxiliary_heads_are_trained_and_the_main_one_is_measured():
    class Inception(nn.ModuleList):
        def forward(self, x):
            return InceptionOutputs(self[0](x), self[1](x)) if self.training else self[0](x)

    net, (x, y) = Inception([nn.Linear(4, 3), nn.Linear(4, 3)]), points(10)
    main, auxiliary = (F.cross_entropy(head(x), y).item() for head in net)
    right = (net[0](x).argmax(1) == y).float().mean().item()
    criterion = tp.losses.Auxiliary(nn.CrossEntropyLoss())
    history = quick(net, (x, y), (x, y), criterion=criterion, metrics={"accuracy": tp.Accuracy()})
    assert (history["train/loss"][0], history["train/accuracy"][0]) == pytest.approx((main + 0.4 * auxiliary, right))


def test_a_hugging_face_model_gives_its_logits_and_its_loss_unless_there_is_a_criterion():
    config = transformers.DistilBertConfig(vocab_size=9, dim=4, n_layers=1, n_heads=1, hidden_dim=4)
    net = transformers.DistilBertForSequenceClassification(config).eval()
    data = {"input_ids": torch.randint(9, (5, 3)), "labels": torch.randint(2, (5,))}
    output, focal = net(**data), tp.losses.MulticlassFocal()
    torch.testing.assert_close(tp.predict(net, data, batch_size=2), output.logits)
    assert tp.evaluate(net, data, batch_size=2) == pytest.approx({"loss": output.loss.item()})
    assert tp.evaluate(net, data, criterion=focal) == pytest.approx(
        {"loss": focal(output.logits, data["labels"]).item()}
    )


def test_evaluate_is_exact_for_every_kind_of_metric_and_needs_no_loss():
    net, (x, y) = network(), points(23)
    metrics = {
        "accuracy": tp.Accuracy(),
        "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        "sklearn": lambda logits, targets: f1_score(targets, logits.argmax(1), average="macro"),
    }
    scores = tp.evaluate(net, TensorDataset(x, y), metrics=metrics, batch_size=5)
    assert net.training
    guesses = net.eval()(x).argmax(1)
    f1 = f1_score(y, guesses, average="macro")
    assert scores == pytest.approx({"accuracy": (guesses == y).float().mean().item(), "f1": f1, "sklearn": f1})


@pytest.mark.parametrize(
    "data",
    [
        lambda x, y: x,
        lambda x, y: x.numpy(),
        lambda x, y: (x, y),
        lambda x, y: TensorDataset(x),
        lambda x, y: DataLoader(TensorDataset(x, y), 7),
        lambda x, y: list(x.split(9)),
    ],
)
def test_predict_keeps_the_order_and_leaves_no_trace(data):
    net, (x, y) = network(), points(70)
    expected, generator = copy.deepcopy(net).eval()(x).detach(), torch.get_rng_state()
    torch.testing.assert_close(tp.predict(net, data(x, y)), expected)
    streamed = []
    for outputs in tp.predict(net, data(x, y), stream=True):
        assert net.training and torch.is_grad_enabled() and not outputs.requires_grad
        streamed.append(outputs)
    torch.testing.assert_close(torch.cat(streamed), expected)
    assert len(streamed) > 1
    assert isinstance(data(x, y), DataLoader) or torch.equal(generator, torch.get_rng_state())  # a loader draws a seed


def test_a_stream_reads_one_batch_at_a_time():
    source = iter([torch.ones(1), torch.zeros(1)])
    assert next(tp.predict(nn.Identity(), source, stream=True)) == 1 and next(source) == 0


def test_predict_joins_several_outputs_in_the_order_of_the_dataset():
    class Heads(nn.Module):
        def forward(self, x):
            return {"same": x, "sum": x.sum(1)}

    x = torch.randn(5, 2)
    torch.testing.assert_close(tp.predict(Heads(), x, batch_size=2), Heads()(x))
    for data in (tp.Feed(x, 2, shuffle=True), DataLoader(x, 2, shuffle=True), tp.Feed(x, 2, drop_last=True)):
        torch.testing.assert_close(tp.predict(Heads(), data), Heads()(x))


def test_two_processes_predict_and_fit_as_one_does(tmp_path):
    run_on_two_ranks("-m", "tests.recipes.two_processes", tmp_path)

    from tests.recipes.two_processes import results

    alone, ranks = results(batch_size=8), [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    assert sum(rank.pop("seen") for rank in ranks) == alone.pop("seen")
    for rank in ranks:
        torch.testing.assert_close(rank, alone)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda opt: {"scheduler": lr_scheduler.StepLR(opt, 1)}, "updates or epochs"),
        (lambda opt: {"scheduler": lr_scheduler.StepLR(opt, 1), "schedule_on": "batch"}, "'update'"),
        (lambda opt: {"scheduler": lr_scheduler.StepLR(opt, 1), "schedule_on": "metric"}, "ReduceLROnPlateau"),
        (lambda opt: {"scheduler": lr_scheduler.StepLR(opt, 1), "schedule_on": "epoch", "validate_every": 2}, "divide"),
        (lambda opt: {"scheduler": lr_scheduler.ReduceLROnPlateau(opt, "max")}, "mode='min'"),
        (lambda opt: {"schedule_on": "epoch"}, "needs a scheduler"),
        (lambda opt: {"monitor": "accuracy", "patience": 1}, r"Choose among \['loss'\]"),
        (lambda opt: {"metrics": {"f": F.cross_entropy}, "monitor": "f", "patience": 1}, 'mode="max"'),
        (lambda opt: {"metrics": [tp.Accuracy()]}, "maps names"),
        (lambda opt: {"metrics": {"loss": tp.Accuracy()}}, "taken"),
        (lambda opt: {"step": tp.Step()}, "built already"),
        (lambda opt: {"step": tp.recipes.SelfScoring}, "Leave the criterion out"),
        (lambda opt: {"criterion": None}, "criterion"),
    ],
)
def test_mistakes_name_the_repair_before_anything_is_trained(options, message):
    net = nn.Linear(4, 3)
    before, optimizer = copy.deepcopy(net), torch.optim.SGD(net.parameters(), 0.1)
    with pytest.raises(tp.PipelineError, match=message):
        quick(net, points(12), points(4), optimizer=optimizer, batch_size=4, **options(optimizer))
    same_weights(net, before)
