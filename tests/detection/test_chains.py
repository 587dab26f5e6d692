"""The detection pieces inside Epochs and Loops."""

import copy
import importlib
import signal
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close

import torchpipe as tp
from tests.detection import tied
from tests.detection.scenes import entry, random_targets, total
from tests.helpers import update
from tests.processes import run_on_two_ranks
from torchpipe import detection

DEFAULTS = detection.DefaultBoxes(32, [4], [0.3, 0.6], [[2]])
ANCHORS = detection.YoloAnchors([[(8, 8), (16, 16)]], [8])
DETECTORS = {
    "ssd": lambda: (detection.SSDHead(DEFAULTS, [8], 4), detection.SSDLoss(DEFAULTS, per_image=True)),
    "yolo": lambda: (detection.YoloHead(ANCHORS, [8], 4), detection.YoloLoss(ANCHORS)),
}


@pytest.fixture
def samples():
    return [(torch.rand(3, 32, 32), target) for target in random_targets([2, 0, 1, 4, 0, 0, 3], 32, 32)]


def detector(kind):
    head, criterion = DETECTORS[kind]()
    return nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), head), criterion


def train(net, criterion, data, accumulate=1):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    learn = tp.Lambda(total) ** update(optimizer, accumulate=accumulate)
    chain = tp.Step(criterion) ** tp.Select("loss") ** tp.Split(learn, tp.Mean() ** tp.Log("loss"))
    return tp.Epoch(chain, net, data).run()


@pytest.mark.parametrize("kind", DETECTORS)
def test_a_chain_is_the_hand_written_loop_and_logs_each_part(kind, samples):
    net, criterion = detector(kind)
    twin, expected = copy.deepcopy(net), {}
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for images, targets in torch.utils.data.DataLoader(samples, 2, collate_fn=detection.collate):
        losses = criterion(twin(images), targets)
        optimizer.zero_grad()
        total(losses).backward()
        optimizer.step()
        for key, loss in losses.items():
            expected[f"loss/{key}"] = expected.get(f"loss/{key}", 0) + loss.item() * len(images) / len(samples)
    assert train(net, criterion, tp.Feed(samples, 2, collate=detection.collate)) == pytest.approx(expected)
    assert_close(net.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", DETECTORS)
def test_accumulated_ragged_batches_make_the_joined_batchs_update(kind, samples):
    net, criterion = detector(kind)
    twin = copy.deepcopy(net)
    train(net, criterion, tp.Feed(samples, 2, collate=detection.collate), accumulate=4)
    train(twin, criterion, tp.Feed(samples, 7, collate=detection.collate))
    assert_close(net.state_dict(), twin.state_dict())


def test_fit_sums_the_parts_and_scores_the_boxes(samples):
    net, criterion = detector("ssd")
    twin, feed = copy.deepcopy(net), tp.Feed(samples, 2, collate=detection.collate)
    metrics = {"boxes": detection.SSDDecode(DEFAULTS) ** detection.MeanAveragePrecision()}
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    history = tp.fit(net, feed, feed, optimizer=optimizer, criterion=criterion, metrics=metrics, epochs=1)
    assert history["train/loss/box"] == [pytest.approx(train(twin, criterion, feed)["loss/box"])]
    assert_close(net.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert 0 < history["valid/boxes/map_50"][0] < 1


def test_the_first_images_are_drawn_once_per_pass_and_reach_tensorboard(samples, tmp_path):
    net, criterion = detector("ssd")
    decode = detection.SSDDecode(DEFAULTS, max_detections=2)
    draw = detection.DrawBoxes(5, score_threshold=0) ** tp.Log("found", kind="image")
    chain = tp.Step(criterion) ** tp.Select("predictions", "targets") ** decode**draw
    epoch = tp.Epoch(chain, net, tp.Feed(samples, 3, collate=detection.collate))
    images, targets = detection.collate(samples[:6])
    found = decode(net(images[:3])) + decode(net(images[3:]))
    assert_close(epoch.run()["found"], detection.draw_boxes(images[:5], found[:5], targets[:5], score_threshold=0))

    tp.Loop(epoch, epochs=2, run_dir=tmp_path, progress=False).run()
    events = EventAccumulator(str(next(tmp_path.rglob("events.*")).parent)).Reload()
    assert [(image.width, image.height) for image in events.Images("valid/found")] == [(778, 390)] * 2


def test_drawing_needs_a_step_with_images():
    with pytest.raises(ValueError, match="draw_boxes"):
        (detection.DrawBoxes() ** tp.Log("found"))([entry()])


def test_equal_scores_make_the_order_of_batches_matter():
    # This is the order that the two processes below would give, if one's batches simply followed the other's.
    by_rank = [sample for _, sample in sorted(enumerate(tied.SAMPLES), key=lambda pair: pair[0] // 2 % 2)]
    assert abs(tied.epoch().run()["boxes/map"] - tied.epoch(by_rank).run()["boxes/map"]) > 1e-3


def test_an_evaluation_that_is_interrupted_resumes_with_the_same_result(tmp_path):
    def run(watch):
        epoch = tied.epoch(watch=watch)
        tp.Loop(epoch**results.append, epochs=1, run_dir=tp.RunDir(tmp_path, resume=True), progress=False).run()

    results, seen = [], []
    with pytest.raises(KeyboardInterrupt):
        run(lambda batch: batch == 1 and signal.raise_signal(signal.SIGINT))
    run(seen.append)
    assert seen == [2, 3, 4, 5, 6]
    assert_close(results, [tied.epoch().run()], rtol=0, atol=0)


def test_two_processes_give_one_processs_result(tmp_path):
    run_on_two_ranks("-m", tied.__name__, tmp_path)
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt", weights_only=True), tied.epoch().run(), rtol=0, atol=0)


def test_without_torchvision_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(ModuleNotFoundError, match="pip install torchvision"):
        importlib.reload(detection)
