"""fit's options for long runs and for one's own code: updates, after, restore, valid_metrics and valid_step."""

import copy
import itertools
import os

import fsspec
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import torchpipe as tp
from tests.helpers import assert_same_weights, batches, noisy_net, plain_net, samples, sgd

CE = nn.CrossEntropyLoss()


def fit(net, *data, **options):
    return tp.fit(net, *data, **{"optimizer": sgd(net), "criterion": CE, "progress": False, "device": "cpu", **options})


@pytest.mark.parametrize("validate_every", [None, 4])
@pytest.mark.parametrize("endless", [False, True])
def test_updates_equal_a_hand_written_loop(endless, validate_every):
    data = batches(6)

    def start():
        net = noisy_net()
        return net, sgd(net, momentum=0.9)

    plain, optimizer = start()
    cosine, stream = lr_scheduler.CosineAnnealingLR(optimizer, 7), itertools.cycle(data)
    for _ in range(7):
        optimizer.zero_grad()
        for x, y in itertools.islice(stream, 2):
            (F.cross_entropy(plain(x), y) / 2).backward()
        optimizer.step()
        cosine.step()

    net, optimizer = start()
    history = fit(
        net,
        itertools.cycle(data) if endless else data,
        samples(8),
        optimizer=optimizer,
        updates=7,
        accumulate=2,
        validate_every=validate_every,
        scheduler=lambda total: lr_scheduler.CosineAnnealingLR(optimizer, total),
    )
    assert_same_weights(net, plain)
    assert history.steps("valid/loss") == ([4, 8, 12, 14] if validate_every else [14] if endless else [6, 12, 14])


@pytest.mark.parametrize("validate_every", [None, 4, 5])
@pytest.mark.parametrize(("epochs", "updates", "steps"), [(2, 7, 7), (2, 13, 10)])
def test_the_run_ends_at_whichever_limit_comes_first(epochs, updates, steps, validate_every):
    history = fit(plain_net(), batches(5), epochs=epochs, updates=updates, validate_every=validate_every)
    assert history.steps("train/loss")[-1] == steps


def test_a_schedule_in_epochs_is_told_the_epochs_that_the_updates_make():
    net, totals = plain_net(), []
    optimizer = sgd(net)

    def scheduler(total):
        totals.append(total)
        return lr_scheduler.ExponentialLR(optimizer, 0.5)

    fit(net, batches(4), optimizer=optimizer, updates=12, validate_every=2, scheduler=scheduler, schedule_on="epoch")
    assert totals == [3] and tp.models.learning_rates(optimizer) == [0.1 / 8]


def scripted(net, *scores):
    """Options under which validation gives these scores, and the weights that it saw."""
    seen = []

    def score(predictions, targets):
        seen.append(copy.deepcopy(net))
        return scores[tp.context().epoch]

    return {"valid_metrics": {"score": score}, "monitor": "score", "mode": "max", "epochs": len(scores)}, seen


@pytest.mark.parametrize("after", [None, lambda summaries: None], ids=["alone", "with after"])
@pytest.mark.parametrize(
    ("patience", "restore", "rounds", "kept"),
    [(2, None, 4, 1), (2, True, 4, 1), (2, False, 4, 3), (None, True, 6, 4), (None, None, 6, 5)],
)
def test_patience_says_when_to_stop_and_restore_which_weights_stay(patience, restore, rounds, kept, after):
    net = noisy_net()
    options, seen = scripted(net, 1, 3, 2, 3, 9, 8)
    fit(net, batches(), samples(8), patience=patience, restore=restore, after=after, **options)
    assert len(seen) == rounds
    assert_same_weights(net, seen[kept])


def test_after_gets_every_round_up_to_the_one_that_is_stopped(tmp_path):
    net, got, saved = plain_net(), [], []
    options, seen = scripted(net, 1, 3, 2, 3, 9)
    after = [
        tp.Select("valid/loss") ** torch.tensor**torch.exp ** tp.Log("valid/perplexity"),
        got.append,
        lambda _: saved.append(torch.load(tmp_path / "best.pt", weights_only=True)),
    ]
    history = fit(net, batches(), samples(8), patience=2, after=after, run_dir=tmp_path, **options)
    assert got == [{name: values[number] for name, values in history.items()} for number in range(4)]
    assert set(got[0]) == {"train/loss", "valid/loss", "valid/score", "valid/perplexity"}
    assert "EarlyStop" in history.stop_reason
    assert_same_weights(saved[1], seen[1])


def test_a_stop_in_after_does_not_lose_that_rounds_best_weights(tmp_path):
    net = plain_net()
    options, seen = scripted(net, 1, 2, 3, 4)
    after = tp.If(lambda summaries: summaries["valid/score"] == 2, tp.StopAfter(0))
    history = fit(net, batches(), samples(8), patience=3, after=after, run_dir=tmp_path, **options)
    assert len(seen) == 2 and "StopAfter" in history.stop_reason
    assert_same_weights(net, seen[1])
    assert_same_weights(torch.load(tmp_path / "best.pt", weights_only=True), seen[1])


def test_after_takes_any_stage_and_needs_no_validation():
    net, held_out = plain_net(), samples(8)
    test = tp.Epoch(tp.Step(CE) ** tp.Select("loss") ** tp.Mean() ** tp.Log("loss"), net, [held_out])
    history = fit(net, batches(), epochs=4, patience=9, after=(tp.Every(2, test), tp.AtEnd(test)))
    assert history.epochs("valid/loss") == [1, 3]
    assert history["end/loss"] == pytest.approx([CE(net(held_out[0]), held_out[1]).item()])


def test_a_fit_with_all_of_them_resumes_with_its_patience_and_its_best_weights(tmp_path):
    def launch(folder, seed, crash_at=None):
        net, rounds, steps = noisy_net(seed), [], itertools.count(1)
        options, _ = scripted(net, 1, 3, 2, 3, 2, 9)
        options |= {"updates": 28, "patience": 3, "after": lambda _: rounds.append(tp.context().epoch)}
        with register_optimizer_step_post_hook(lambda *_: next(steps) == crash_at and 1 / 0):
            fit(net, batches(), samples(8), run_dir=tp.RunDir(tmp_path / folder, resume=True), **options)
        return net, rounds

    unbroken, rounds = launch("whole", 0)
    with pytest.raises(ZeroDivisionError):
        launch("parts", 0, crash_at=17)
    resumed, later_rounds = launch("parts", 1)
    assert (rounds, later_rounds) == ([0, 1, 2, 3, 4], [3, 4])
    assert_same_weights(resumed, unbroken)


def test_the_best_weights_of_a_run_at_a_url_go_there(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    url = f"memory://{tmp_path.name}/run"
    fit(plain_net(), batches(), epochs=1, patience=1, run_dir=url)
    assert fsspec.filesystem("memory").exists(f"{url}/best.pt") and os.listdir() == []


def test_valid_metrics_add_to_the_others_and_replace_their_namesakes():
    net, (x, y) = plain_net(), samples(9)
    metrics = {"accuracy": tp.Accuracy(), "top": tp.Accuracy()}
    valid_metrics = {"top": tp.Accuracy(topk=3), "count": lambda _, targets: len(targets)}
    history = fit(net, batches(), (x, y), epochs=1, metrics=metrics, valid_metrics=valid_metrics)
    assert history["train/top"] == history["train/accuracy"] and "train/count" not in history
    assert history["valid/accuracy"] == pytest.approx([(net(x).argmax(1) == y).double().mean().item()])
    assert (history["valid/top"], history["valid/count"]) == ([1], [9])


def test_valid_step_needs_no_loss_and_gets_the_precision():
    net, (x, y), dtypes = plain_net(), samples(9), set()

    def flipped(module, sample):
        logits = module(sample[0])
        dtypes.add(logits.dtype)
        return None, -logits, sample[1]

    options = {"valid_step": flipped, "valid_metrics": {"accuracy": tp.Accuracy()}, "precision": "bf16", "epochs": 1}
    history = fit(net, batches(), (x, y), monitor="accuracy", restore=True, **options)
    assert set(history) == {"train/loss", "valid/accuracy"} and dtypes == {torch.bfloat16}
    assert history["valid/accuracy"] == pytest.approx([(net(x).argmin(1) == y).double().mean().item()])
    with pytest.raises(tp.PipelineError, match=r"'loss'.*Choose among 'accuracy'"):
        fit(net, batches(), (x, y), restore=True, **options)


@pytest.mark.parametrize("valid_step", [tp.recipes.Supervised, tp.Step(CE)], ids=["class", "built"])
def test_the_criterion_and_the_device_go_to_the_step_that_takes_them(valid_step):
    net, (x, y) = plain_net(), samples(10)
    y[:3] = -100

    def smoothed(module, sample):
        return F.cross_entropy(module(sample[0]), sample[1], label_smoothing=0.5), None, None

    options = {"step": smoothed, "valid_step": valid_step, "criterion": CE if isinstance(valid_step, type) else None}
    history = fit(net, batches(), tp.Feed((x, y), 4), epochs=1, valid_metrics={"accuracy": tp.Accuracy()}, **options)
    assert history["valid/loss"] == pytest.approx([CE(net(x), y).item()])


def test_each_option_is_a_public_operator_in_the_printed_loop():
    net = plain_net()
    options = {"optimizer": sgd(net), "criterion": CE, "updates": 9, "patience": 2, "after": tp.StopAfter(60)}
    printed = repr(tp.recipe(net, batches(), samples(8), **options))
    assert "".join(printed.split()).endswith(
        "**Select('loss')**EarlyStop(None,delta=0.0,restore=Sequential),StopAfter(60),"
        "Select('valid/loss')**EarlyStop(2,delta=0.0),updates=9)"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": None}, "epochs= or updates="),
        ({"updates": 0}, "updates must be a whole number"),
        ({"criterion": [("ce", CE)]}, "in a mapping"),
        ({"restore": "best"}, "restore must be one of"),
        ({"after": "print"}, "after= takes an operator"),
        ({"after": [print, tp.StopOnNan]}, r"Write StopOnNan\(\.\.\.\)"),
        ({"valid_metrics": [tp.Accuracy()]}, "valid_metrics maps names"),
        ({"valid_metrics": {"a": tp.Accuracy()}, "valid": None}, "valid_metrics= is for validation"),
        ({"valid_step": tp.Step, "valid": None}, "valid_step= is for validation"),
        ({"valid_step": "generate"}, "valid_step is a Step"),
        ({"step": print, "valid_step": print}, "computes its own loss"),
    ],
)
def test_mistakes_name_the_repair(options, message):
    with pytest.raises(tp.PipelineError, match=message):
        fit(plain_net(), batches(), **{"valid": samples(8), "epochs": 1, **options})


def test_an_early_stop_with_nothing_to_do_is_refused():
    with pytest.raises(tp.PipelineError, match="patience must be"):
        tp.EarlyStop(None)


def test_nested_columns_are_samples_and_the_best_weights_are_no_damaged_checkpoint(tmp_path):
    class TwoInputs(torch.nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs[0]) + inputs[1]

    inputs, labels = samples(40)
    net, data = TwoInputs(6, 3), ((inputs, inputs[:, :1]), labels)
    options = {"criterion": torch.nn.CrossEntropyLoss(), "epochs": 1, "patience": 1, "progress": False}
    assert tp.fit(net, data, data, optimizer=sgd(net), run_dir=tmp_path, **options).steps("train/loss") == [2]
    with pytest.raises(tp.CheckpointError, match=r"tp\.models\.load_weights"):
        tp.load_checkpoint(tmp_path / "best.pt", net)
