"""Batches on their way to the GPU, CUDA's autocast, and waits of the host in an eager run."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import torchpipe as tp
from tests.gpu.helpers import losses, no_host_sync, sequences, training
from tests.helpers import plain_net, run, samples, sgd

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("columns", [(), (3,)])
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64", "int16", "bool", "float16", "complex64"])
def test_an_array_of_a_rare_dtype_is_gathered_as_on_the_cpu(dtype, columns):
    array = np.random.default_rng(0).integers(5, size=(24, *columns)).astype(dtype)
    there, here = (list(tp.Feed(array, 8, shuffle=True, seed=0, device=place)) for place in ("cuda", None))
    assert there[0].device.type == "cuda"
    assert [batch.cpu().tolist() for batch in there] == [batch.tolist() for batch in here]


@pytest.mark.parametrize("through_a_feed", [False, True])
@pytest.mark.parametrize("size", [1 << 10, 1 << 19])
def test_a_pinned_buffer_is_copied_before_its_source_fills_it_again(size, through_a_feed):
    buffer, seen = torch.empty(size).pin_memory(), []

    class Refilling:
        def __iter__(self):
            return (buffer.fill_(number) for number in range(5))

    def lagging(_, batch):
        torch.cuda._sleep(50_000_000)
        seen.append(batch.mean())

    data = tp.Feed(Refilling(), device="cuda") if through_a_feed else Refilling()
    tp.Epoch(tp.Step(forward=lagging, device="cuda"), nn.Identity(), data).run()
    assert torch.stack(seen).tolist() == list(range(5))


def test_seeding_a_batch_transform_does_not_make_an_lstms_dropout_wait():
    lstm = nn.LSTM(6, 12, num_layers=2, dropout=0.5).to("cuda")
    batches = iter(tp.Feed(sequences()[0], 8, device="cuda", batch_transform=torch.neg))
    lstm(next(batches))
    with no_host_sync():
        outputs = [lstm(next(batches))[0] for _ in range(2)]
    assert not torch.equal(*outputs)


class Counter(nn.Module):
    """A language model that shifts its own labels, and always predicts the next number."""

    def __init__(self):
        super().__init__()
        self.scores = nn.Parameter(2 * torch.eye(40).roll(1, 1) + torch.rand(40, 40) / 2)

    def forward(self, input_ids, labels):
        logits = functional.one_hot(input_ids, 40).float() @ self.scores
        return {
            "logits": logits,
            "loss": functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),
        }


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
def test_accuracy_sees_shifted_labels_under_autocast(precision):
    ids = torch.arange(32).view(4, 8)
    options = {"metrics": {"accuracy": tp.Accuracy()}, "precision": precision, "device": "cuda"}
    assert tp.evaluate(Counter(), [{"input_ids": ids, "labels": ids}], **options)["accuracy"] == 1


def test_bceloss_under_autocast_is_refused_with_the_repair():
    net, feed = nn.Sequential(plain_net(), nn.Sigmoid()), tp.Feed((samples()[0], torch.rand(50, 3)), 10)
    with pytest.raises(tp.PipelineError, match="BCEWithLogitsLoss"):
        run(training(net, sgd(net), feed, criterion=nn.BCELoss(), precision="bf16"))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["BinaryFocal", "MulticlassFocal"])
def test_a_focal_loss_under_autocast_starts_as_in_float32(name, precision):
    def trained(precision):
        net, (inputs, labels) = plain_net(), samples()
        feed = tp.Feed((inputs, functional.one_hot(labels).float() if name == "BinaryFocal" else labels), 10)
        return losses(training(net, sgd(net, 1e-3), feed, criterion=getattr(tp.losses, name)(), precision=precision))

    torch.testing.assert_close(trained(precision), trained(None), rtol=0.05, atol=0.01)


def ssd():
    boxes = tp.detection.DefaultBoxes(32, [4], [0.25, 0.7], [[2]])
    return tp.detection.SSDHead(boxes, [6], 3), tp.detection.SSDLoss(boxes), tp.detection.SSDDecode(boxes)


def yolo():
    anchors = tp.detection.YoloAnchors([[(9, 9), (20, 14)]], [8])
    return tp.detection.YoloHead(anchors, [6], 3), tp.detection.YoloLoss(anchors), tp.detection.YoloDecode(anchors)


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
@pytest.mark.parametrize("detector", [ssd, yolo])
def test_a_detector_is_trained_and_scored_and_its_loss_makes_no_host_sync(detector, precision):
    pytest.importorskip("torchvision")
    head, criterion, decode = detector()
    net = nn.Sequential(nn.Conv2d(3, 6, 8, stride=8), nn.Tanh(), head)
    boxes, labels = torch.tensor([[1.0, 3, 12, 13], [8, 14, 29, 30]]), torch.tensor([2, 1])
    scenes = [(torch.rand(3, 32, 32), {"boxes": boxes[: n % 3], "labels": labels[: n % 3]}) for n in range(8)]
    feed = tp.Feed(scenes, 4, collate=tp.detection.collate, device="cuda")
    options = {"optimizer": sgd(net, 0.01), "criterion": criterion, "precision": precision, "device": "cuda"}
    metrics = {"boxes": decode ** tp.detection.MeanAveragePrecision()}
    history = tp.fit(net, feed, feed, epochs=2, valid_metrics=metrics, progress=False, **options)
    assert np.isfinite(list(history["valid/loss"])).all() and any("boxes" in name for name in history)
    images, targets = feed.peek()
    with no_host_sync():
        sum(criterion(net(images), targets).values()).backward()
