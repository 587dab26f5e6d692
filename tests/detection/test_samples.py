"""Collating, cropping and drawing."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.detection import test_ssd, test_yolo
from tests.detection.scenes import entry, total
from torchpipe.detection import SSDCrop, SSDLoss, YoloLoss, collate, draw_boxes
from torchpipe.utils import nested
from torchpipe.utils.batches import samples_in

IMAGE, BOX = torch.zeros(3, 48, 64), (8, 8, 24, 32)


def test_collate_stacks_images_and_keeps_targets_apart():
    flipped = np.zeros((3, 48, 64), np.float32)[..., ::-1]
    samples = [
        (IMAGE, {"boxes": [BOX], "labels": [1], "file": "a.png"}),
        (flipped, {"boxes": [], "labels": []}),
        (tv_tensors.Image(IMAGE), {"image_id": 7}),
    ]
    images, targets = collate(samples)
    assert images.shape == (3, 3, 48, 64) and targets[0].pop("file") == "a.png" and targets[2].pop("image_id") == 7
    assert_close(targets, [entry([BOX]), entry(), entry()])
    assert samples[0][1] == {"boxes": [BOX], "labels": [1], "file": "a.png"}


def test_collate_leaves_images_of_different_sizes_in_a_list():
    batch = collate([(IMAGE, entry([BOX])), (IMAGE.mT, entry())])
    assert [image.shape for image in batch[0]] == [IMAGE.shape, IMAGE.mT.shape]
    assert samples_in(batch) == 2


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ((IMAGE, entry([BOX, (9, 9, 3, 12)]) | {"image_id": "b.png"}), r"\(image_id 'b.png'\), box 1 is inverted"),
        ((IMAGE, entry([(0, 0, 1, math.nan)])), "box 0 is not finite"),
        ((IMAGE, entry([BOX], [1, 2])), "1 boxes, but labels"),
        ((IMAGE, {"boxes": BOX, "labels": [1]}), "one row"),
        ((IMAGE, {"boxes": [BOX], "labels": [1.5]}), "integers"),
        ((IMAGE, {"boxes": [BOX], "labels": ["cat"]}), "labels must be a tensor"),
        ((IMAGE, {"bboxes": [BOX], "labels": [1]}), "bboxes"),
        ((IMAGE, {"boxes": tv_tensors.BoundingBoxes(BOX, format="XYWH", canvas_size=(48, 64)), "labels": [1]}), "XYWH"),
        ((v2.functional.to_pil_image(IMAGE), entry()), "ToImage"),
        (IMAGE, "a pair"),
    ],
)
def test_collate_names_the_bad_image(sample, message):
    with pytest.raises(ValueError, match=f"1 of the batch.*{message}"):
        collate([(IMAGE, entry([BOX])), sample])


@pytest.mark.parametrize("boxes", [[BOX, BOX], []])
@pytest.mark.parametrize(
    ("criterion", "outputs"),
    [(SSDLoss(test_ssd.DEFAULTS), test_ssd.outputs), (YoloLoss(test_yolo.ANCHORS), test_yolo.outputs)],
)
def test_losses_never_read_a_device_tensor_of_collated_targets(criterion, outputs, boxes):
    # Reading a meta tensor raises, where reading a GPU's would wait.
    _, targets = collate([(IMAGE, entry(boxes)), (IMAGE, entry())])
    given, targets = nested.to_device((outputs(2), targets), torch.device("meta"))
    gradients = torch.autograd.grad(total(criterion(given, targets)), nested.tensors(given))
    assert all(gradient.is_meta for gradient in gradients)


def test_a_loss_reads_device_targets_that_it_cannot_trust():
    def on_device(criterion, outputs, targets):
        return criterion(*nested.to_device((outputs(1), targets), torch.device("meta")))

    _, from_zero = collate([(IMAGE, entry([BOX], [0]))])
    assert total(on_device(YoloLoss(test_yolo.ANCHORS), test_yolo.outputs, from_zero)).is_meta
    for targets in (from_zero, [entry([BOX])]):
        with pytest.raises(RuntimeError, match="meta"):
            on_device(SSDLoss(test_ssd.DEFAULTS), test_ssd.outputs, targets)


def painted():
    """An image in which object i fills its box in channel i."""
    boxes, image = [(4, 6, 30, 28), (36, 20, 60, 44), (20, 30, 32, 46)], torch.zeros(3, 48, 64)
    for channel, (left, top, right, bottom) in zip(image, boxes):
        channel[top:bottom, left:right] = 1
    areas = image.sum((1, 2)).tolist()
    return image, entry(boxes, [0, 1, 2], iscrowd=[0, 1, 0], area=areas, image_id=5) | {"masks": image.byte()}


@pytest.mark.parametrize("size", [None, (60, 40)])
def test_cropped_boxes_still_frame_their_objects(size):
    crop, sample, seen = SSDCrop(size, trials=5), painted(), set()
    for _ in range(40):
        image, target = crop(sample)
        assert size is None or image.shape[1:] == size
        assert target["image_id"] == 5 and target["iscrowd"].tolist() == (target["labels"] == 1).tolist()
        for box, label, area, mask in zip(*(target[key] for key in ("boxes", "labels", "area", "masks")), strict=True):
            rows, columns = (image[label] > 0.5).nonzero().T
            frame = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()
            assert_close(box, frame, atol=0 if size is None else 0.51, rtol=0)
            assert_close(area, (box[2:] - box[:2]).prod())
            assert size is not None or torch.equal(mask, image[label].byte())
        seen.add(len(target["boxes"]))
    assert seen == {1, 2, 3}
    assert_close(sample, painted())


def test_crop_resizes_an_image_with_no_objects():
    image, target = SSDCrop(32)(v2.functional.to_pil_image(IMAGE), {"boxes": [], "labels": []})
    assert image.size == (32, 32)
    assert_close(target, entry())


def test_crop_composes_with_torchvisions_transforms():
    image, target = painted()
    target["boxes"] = tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=(48, 64))
    transform = v2.Compose([SSDCrop((24, 32), sampler_options=[1.0]), v2.RandomHorizontalFlip(1)])
    _, target = transform(tv_tensors.Image(image), target)
    assert target["boxes"][0].tolist() == [17, 3, 30, 14]


def test_boxes_are_drawn_where_they_are():
    found = entry([(8, 8, 40, 40), (44, 4, 60, 20)], scores=[0.9, 0.1])
    picture = draw_boxes(IMAGE[None], [found], [entry([(2, 44, 20, 46)])])
    assert picture.shape == (3, 144, 192) and picture.dtype == torch.uint8
    rows, columns = (picture.amax(0) != picture.amin(0)).nonzero().T
    assert [columns.min(), rows.min(), columns.max(), rows.max()] == [24, 24, 120, 120]
    assert (picture[:, 138, 6:61] == 255).all()
    assert not torch.equal(picture, draw_boxes(IMAGE[None], [found], [entry([(2, 44, 20, 46)])], names={1: "猫 <b>"}))


def test_drawing_takes_normalised_grey_and_ragged_images_with_no_boxes():
    normalised = torch.linspace(-2, 2, 200).expand(1, 200, 200)
    picture = draw_boxes([normalised, torch.zeros(3, 100, 300, dtype=torch.uint8)], [entry(), entry([BOX])])
    assert picture.shape == (3, 204, 606)
    assert picture[:, 50, [2, 201]].tolist() == [[0, 255]] * 3


def test_drawing_refuses():
    with pytest.raises(ValueError, match="Image 0 must be a tensor"):
        draw_boxes([IMAGE.permute(1, 2, 0)], [entry()])
    with pytest.raises(ValueError, match="2 images to draw on, and detections for 1"):
        draw_boxes([IMAGE, IMAGE], [entry()])
