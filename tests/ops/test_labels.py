"""Metrics read labels as the loss does."""

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F

import torchpipe as tp
from tests.hugging_face import language_model, padded, reported, sentences

ACCURACY = {"accuracy": tp.Accuracy()}


def masks(void):
    logits, labels = torch.randn(6, 4, 5, 5), torch.randint(4, (6, 5, 5))
    is_void = torch.rand(labels.shape) < 0.4
    right = (logits.argmax(1) == labels)[~is_void].double().mean().item()
    return (logits, labels.masked_fill(is_void, void)), right


@pytest.mark.parametrize("void", [255, -1, -100])
def test_accuracy_ignores_what_the_criterion_ignores(void):
    data, right = masks(void)
    criterion = nn.CrossEntropyLoss(ignore_index=void)
    assert tp.evaluate(nn.Identity(), data, criterion=criterion, metrics=ACCURACY, batch_size=4)["accuracy"] == right
    assert tp.Epoch(tp.Accuracy(ignore_index=void) ** tp.Log("a"), nn.Identity(), [data]).run()["a"] == right


def test_a_label_that_is_no_class_is_refused():
    (logits, labels), _ = masks(255)
    loop = tp.Loop(tp.Epoch(tp.Accuracy() ** tp.Log("a"), nn.Identity(), [(logits, labels)]), epochs=2, progress=False)
    assert "ignore_index=" in reported(loop)
    with pytest.raises(tp.PipelineError, match="ignore_index="):
        loop.run()
    history = loop.replace(tp.Accuracy, tp.Accuracy(ignore_index=255)).run()
    assert history["valid/a"] == [(logits.argmax(1) == labels)[labels != 255].double().mean().item()] * 2


def test_a_pair_that_was_altered_is_not_read_by_the_criterion():
    logits, labels = torch.randn(30, 3), torch.randint(3, (30,))
    chain = (
        tp.Step(nn.CrossEntropyLoss(ignore_index=0)) ** (lambda out: (out[1], out[2])) ** tp.Accuracy() ** tp.Log("a")
    )
    assert (
        tp.Epoch(chain, nn.Identity(), [(logits, labels)]).run()["a"] == (logits.argmax(1) == labels).sum().item() / 30
    )


@pytest.mark.parametrize("dim", [1, -1])
def test_one_hot_masks_give_pixel_accuracy(dim):
    logits, labels = torch.randn(4, 7, 5, 5) - 3, torch.randint(7, (4, 5, 5))
    batch = logits.movedim(1, dim), F.one_hot(labels, 7).movedim(-1, dim).float()
    right = (logits.argmax(1) == labels).sum().item() / 100
    assert tp.Epoch(tp.Accuracy() ** tp.Log("a"), nn.Identity(), [batch]).run()["a"] == right


@pytest.mark.parametrize("kind", ["GPT2", "Llama", "BERT", "T5"])
def test_accuracy_shifts_where_the_model_does(kind):
    net, batch = language_model(kind).eval(), padded(sentences())
    optimizer = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(15):
        optimizer.zero_grad()
        net(**batch).loss.backward()
        optimizer.step()
    guesses, labels = net(**batch).logits.argmax(2), batch["labels"]
    shifted, plain = (
        (g == y)[y != -100].double().mean().item() for g, y in ((guesses[:, :-1], labels[:, 1:]), (guesses, labels))
    )
    assert abs(shifted - plain) > 0.1
    metrics = {**ACCURACY, "plain": tp.Accuracy(shift=False), "shifted": tp.Accuracy(shift=True)}
    found = tp.evaluate(net, [batch], metrics=metrics)
    del found["loss"]
    assert found == {"accuracy": shifted if kind in ("GPT2", "Llama") else plain, "plain": plain, "shifted": shifted}


def test_a_collection_names_its_results_as_torchmetrics_does():
    def collection():
        by_class = {name: getattr(torchmetrics, name)("multiclass", num_classes=3, average=None) for name in NAMES}
        members = {name: torchmetrics.ClasswiseWrapper(metric, prefix="class") for name, metric in by_class.items()}
        return torchmetrics.MetricCollection(members, prefix="val_")

    NAMES = ("Precision", "Recall")
    logits, labels = torch.randn(40, 3), torch.randint(3, (40,))
    expected = {f"m/{name}": value.item() for name, value in collection()(logits, labels).items()}
    found = tp.Epoch(tp.Metric(collection()) ** tp.Log("m"), nn.Identity(), tp.Feed((logits, labels), 16)).run()
    assert len(expected) == 6 and found == pytest.approx(expected)


def test_a_metric_function_gets_ragged_batches_padded_with_the_ignored_label():
    net = language_model()

    def own_loss(logits, labels):
        return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])

    found = tp.evaluate(net, sentences(), batch_size=3, collate=padded, metrics={"own": own_loss})
    assert found["own"] == pytest.approx(net(**padded(sentences())).loss.item(), rel=1e-5)


def test_padding_that_the_data_does_not_use_has_to_be_asked_for():
    data = [(torch.ones(2, length), torch.ones(2, length)) for length in (3, 4)]
    with pytest.raises(tp.PipelineError, match="pad="):
        tp.evaluate(nn.Identity(), data, metrics={"sum": lambda p, t: t.nansum()})
    padded_sum = tp.Metric(lambda p, t: t.nansum() + p.sum(), pad=float("nan"))
    assert tp.evaluate(nn.Identity(), data, metrics={"sum": padded_sum}) == {"sum": 28}
