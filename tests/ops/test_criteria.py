"""The default Step gives its criterion what that expects, and metrics read from the loss what the predictions are."""

import copy
import functools

import pytest
import torch
import torchmetrics
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F

import torchpipe as tp
from tests.helpers import assert_same_weights, learn, plain_net, samples, sgd
from tests.hugging_face import language_model, padded, sentences

SMOOTHED = nn.CrossEntropyLoss(label_smoothing=0.2)


def smoothed_by_hand(net, kind, batch):
    logits, labels = net(**batch).logits, batch["labels"]
    if kind in ("GPT2", "Llama"):
        logits, labels = logits[:, :-1], labels[:, 1:]
    return SMOOTHED(logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("kind", ["GPT2", "Llama", "BERT", "T5"])
def test_a_criterion_is_the_loss_of_a_hugging_face_model_in_chains_and_in_fit(kind):
    net = language_model(kind)
    in_fit, by_hand = copy.deepcopy(net), copy.deepcopy(net)
    expected = smoothed_by_hand(by_hand, kind, padded(sentences()))
    expected.backward()
    sgd(by_hand).step()
    data = tp.Feed(sentences(), 2, collate=padded)
    summary = tp.Epoch(
        tp.Step(SMOOTHED) ** learn(sgd(net), accumulate=4) ** tp.Mean() ** tp.Log("loss"), net, data
    ).run()
    criterion = {"smoothed": SMOOTHED}
    tp.fit(in_fit, [padded(sentences())], optimizer=sgd(in_fit), criterion=criterion, epochs=1, progress=False)
    assert summary["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_same_weights(net, by_hand, 1e-6)
    assert_same_weights(in_fit, by_hand, 1e-6)


def test_accuracy_shifts_with_the_criterion():
    net, data, metrics = language_model("GPT2"), [padded(sentences())], {"accuracy": tp.Accuracy(topk=10)}
    own, given = (tp.evaluate(net, data, criterion=each, metrics=metrics) for each in (None, nn.CrossEntropyLoss()))
    assert given == pytest.approx(own) and own["accuracy"] > 0


def test_a_model_of_ones_own_gets_the_labels_that_it_takes():
    class Margin(nn.Linear):
        def forward(self, features, labels=None):
            return super().forward(features) - (0 if labels is None else F.one_hot(labels, 3))

    net, (x, y) = Margin(6, 3), samples()
    loss = tp.evaluate(net, [{"features": x, "labels": y}], criterion=F.cross_entropy)["loss"]
    assert loss == pytest.approx(F.cross_entropy(net(x, y), y).item())


@pytest.mark.parametrize("form", ["mapping", "pair", "shifted pair"])
@pytest.mark.parametrize("kind", ["GPT2", "BERT"])
def test_distillation_covers_the_positions_that_predict_the_labels(kind, form):
    student, teacher = language_model(kind).eval(), language_model(kind).eval()
    for parameter in teacher.parameters():
        parameter.data.normal_()
    ids = torch.randint(1, 10, (3, 6))
    labels = ids.masked_fill(torch.arange(6) != 4, -100)
    batch = {
        "mapping": {"input_ids": ids, "labels": labels},
        "pair": (ids, labels),
        "shifted pair": (ids, labels.roll(-1, 1)),
    }
    position = 3 if kind == "GPT2" or form == "shifted pair" else 4
    learnt, taught = (model(ids).logits[:, position].log_softmax(-1) for model in (student, teacher))
    loss = tp.Step(tp.losses.Distillation(teacher, temperature=1, dim=-1))(student, batch[form]).loss
    assert loss.item() == pytest.approx(
        F.kl_div(learnt, taught, log_target=True, reduction="batchmean").item(), rel=1e-4
    )


def test_an_encoder_decoder_is_distilled():
    student, batch = language_model("T5").eval(), padded(sentences())
    criterion = tp.losses.Distillation(copy.deepcopy(student), nn.CrossEntropyLoss(), dim=-1)
    assert tp.Step(criterion)(student, batch).loss.item() == pytest.approx(student(**batch).loss.item() / 2, rel=1e-5)


@pytest.mark.parametrize("criterion", [nn.MSELoss(), F.l1_loss, nn.BCEWithLogitsLoss(), {"a": nn.HuberLoss()}])
def test_an_elementwise_criterion_gets_targets_in_the_shape_of_the_predictions(criterion):
    x, y = torch.randn(8, 1), torch.rand(8)
    row, column = (tp.evaluate(nn.Identity(), (x, each), criterion=criterion)["loss"] for each in (y, y[:, None]))
    assert row == column


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("error", [lambda p, t: (2 * p - t.float()).abs().mean(), lambda p, t: F.mse_loss(p, t)])
def test_a_function_that_broadcasts_is_refused_and_one_that_reshapes_is_not(error):
    data = torch.randn(8, 1), torch.rand(8)
    for options in (lambda f: {"criterion": f}, lambda f: {"metrics": {"error": f}}):
        with pytest.raises(tp.PipelineError, match=r"\(8, 1\).*\(8,\) broadcast"):
            tp.evaluate(nn.Identity(), data, **options(error))
        for right in (lambda p, t: error(p[:, 0], t), lambda p, t: error(p, t[:, None]) + 0 * (p - p.T).sum()):
            (value,) = tp.evaluate(nn.Identity(), data, **options(right)).values()
            assert value == pytest.approx(error(data[0][:, 0], data[1]).item())


@pytest.mark.parametrize("batch_size", [7, 50])
def test_a_summing_criterion_is_logged_per_sample(batch_size):
    net, (x, y), summing = plain_net(), samples(), nn.CrossEntropyLoss(reduction="sum")
    expected = pytest.approx(F.cross_entropy(net(x), y).item())
    assert tp.evaluate(net, (x, y), criterion={"a": summing}, batch_size=batch_size) == {
        "loss": expected,
        "loss/a": expected,
    }
    divided = (
        tp.Step(summing) ** tp.Select("loss") ** (lambda loss: loss / tp.context().size) ** tp.Mean() ** tp.Log("loss")
    )
    assert tp.Epoch(divided, net, tp.Feed((x, y), batch_size)).run()["loss"] == expected


def own_step(criterion):
    return {"step": lambda net, batch: (criterion(net(batch[0]), batch[1]), net(batch[0]), batch[1])}


OF_LOGITS = [
    {"criterion": nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))},
    {"criterion": tp.losses.BinaryFocal()},
    {"criterion": lambda p, t: F.binary_cross_entropy_with_logits(p, t)},
    own_step(F.binary_cross_entropy_with_logits),
]
OF_PROBABILITIES = [
    {"criterion": nn.BCELoss()},
    {"criterion": functools.partial(F.binary_cross_entropy, reduction="sum")},
    own_step(F.binary_cross_entropy),
]


@pytest.mark.parametrize("options", [*OF_LOGITS, *OF_PROBABILITIES])
def test_the_loss_tells_accuracy_whether_values_between_0_and_1_are_probabilities(options):
    scores = torch.rand(40, 1)
    data = scores, (scores > 0.5).float()
    accuracy = tp.evaluate(nn.Identity(), data, metrics={"accuracy": tp.Accuracy()}, **options)["accuracy"]
    assert accuracy == pytest.approx(1 if options in OF_PROBABILITIES else data[1].mean().item())


def test_without_a_loss_accuracy_asks_for_a_threshold_only_where_it_matters():
    def accuracy(scores, **options):
        data = torch.tensor(scores), torch.tensor([0, 1, 1])
        return tp.evaluate(nn.Identity(), data, metrics={"accuracy": tp.Accuracy(**options)})["accuracy"]

    with pytest.raises(tp.PipelineError, match="threshold="):
        accuracy([0.2, 0.7, 0.9])
    assert accuracy([0.2, 0.7, 0.9], threshold=0.5) == accuracy([-0.2, 0.2, 0.9]) == accuracy([0.0, 1.0, 1.0]) == 1


@pytest.mark.parametrize("options", OF_LOGITS)
def test_torchmetrics_on_logits_equals_scikit_learn_at_any_batch_size(options):
    logits = torch.randn(60, 1)
    targets = (logits + torch.randn(60, 1) > 0).float()
    both = torchmetrics.MetricCollection({"auc": torchmetrics.AUROC("binary"), "mae": torchmetrics.MeanAbsoluteError()})
    result = tp.evaluate(nn.Identity(), (logits, targets), metrics={"m": both}, batch_size=1, **options)
    assert result["m/auc"] == pytest.approx(roc_auc_score(targets, logits))
    assert result["m/mae"] == pytest.approx((logits - targets).abs().mean().item())


def test_torchmetrics_is_refused_logits_that_it_has_taken_for_probabilities():
    def auc(*scores):
        data = torch.tensor(scores), torch.tensor([1, 0, 1])
        return tp.evaluate(nn.Identity(), data, metrics={"auc": torchmetrics.AUROC("binary")}, batch_size=1)["auc"]

    with pytest.raises(tp.PipelineError, match="criterion="):
        auc(0.1, -0.1, 2.0)
    assert auc(2.0, -0.1, 0.1) == auc(0.6, 0.1, 0.9) == 1


def test_an_undefined_metric_of_an_evaluation_is_nan_without_a_word():
    data = torch.randn(4), torch.zeros(4)
    result = tp.evaluate(nn.Identity(), data, metrics={"ratio": lambda p, t: t.sum() / t.sum()})
    assert result["ratio"] != result["ratio"]
    with pytest.warns(tp.TorchpipeWarning, match="loss is nan"):
        tp.evaluate(nn.Identity(), data, criterion=lambda p, t: t.sum() / t.sum())


def test_predict_pads_only_when_asked():
    data = [torch.ones(1, 2), torch.ones(1, 3)]
    with pytest.raises(tp.PipelineError, match="pad=0"):
        tp.predict(nn.Identity(), data)
    assert tp.predict(nn.Identity(), data, pad=-1).tolist() == [[1, 1, -1], [1, 1, 1]]


def test_a_step_that_gives_a_mapping_is_named():
    net = plain_net()
    with pytest.raises(tp.PipelineError, match=r"step= must give.*\['loss'\]"):
        tp.fit(net, samples(), optimizer=sgd(net), step=lambda net, batch: {"loss": net(batch[0]).sum()}, epochs=1)


@pytest.mark.parametrize("criterion", [tp.losses.Distillation(plain_net(1), SMOOTHED), {"a": SMOOTHED}], ids=type)
def test_check_finds_nothing_wrong_with_our_own_losses(criterion):
    net = plain_net()
    report = tp.check(tp.recipe(net, samples(), optimizer=sgd(net), criterion=criterion, epochs=1))
    assert (report.findings, report.notes) == ([], [])
