import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.testing import assert_close
from torchvision.ops import batched_nms, clip_boxes_to_image, generalized_box_iou

import torchpipe as tp
from tests.detection.scenes import entry, random_targets, total
from torchpipe.detection import YoloAnchors, YoloDecode, YoloHead, YoloLoss

SIZE, MAPS = (48, 64), [(3, 4), (6, 8)]
ANCHORS = YoloAnchors([[(30, 20), (20, 35)], [(6, 6), (8, 14), (14, 8)]], [16, 8])


def outputs(images, maps=MAPS):
    return [
        torch.randn(images, len(group), *size, 5 + 4, requires_grad=True) for group, size in zip(ANCHORS.groups, maps)
    ]


def slow_box(values, group, anchor, row, column):
    x, y, w, h = values[:4].sigmoid()
    x, y = (2 * x - 0.5 + column) * ANCHORS.strides[group], (2 * y - 0.5 + row) * ANCHORS.strides[group]
    w, h = (2 * w) ** 2 * ANCHORS.groups[group][anchor][0], (2 * h) ** 2 * ANCHORS.groups[group][anchor][1]
    return torch.stack([x - w / 2, y - h / 2, x + w / 2, y + h / 2])


def slow_places(box):
    """Every (group, anchor, row, column) that has to find the box, by looking at each."""
    left, top, right, bottom = box.tolist()
    width, height, fit = right - left, bottom - top, {}
    for group, shapes in enumerate(ANCHORS.groups):
        for anchor, (w, h) in enumerate(shapes):
            shared = min(w, width) * min(h, height)
            fit[group, anchor] = shared / (w * h + width * height - shared)
    for (group, anchor), overlap in fit.items():
        x, y = (left + right) / 2 / ANCHORS.strides[group], (top + bottom) / 2 / ANCHORS.strides[group]
        for row, column in itertools.product(*map(range, MAPS[group])):
            near = abs(x - column - 0.5) < 1 and abs(y - row - 0.5) < 1 and (row == int(y) or column == int(x))
            if near and (overlap > 0.2 or overlap == max(fit.values())):
                yield group, anchor, row, column


def test_v3_anchors():
    anchors = YoloAnchors.v3()
    assert anchors.strides == (32, 16, 8)
    areas = [width * height for group in anchors.groups[::-1] for width, height in group]
    assert len(areas) == 9 and areas == sorted(areas)
    maps = [torch.zeros(1, 2, 416 // stride, 416 // stride) for stride in anchors.strides]
    assert anchors.decode(YoloHead(anchors, [2] * 3, 80)(maps)).shape == (1, 10647, 4)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=3), st.integers(0, 99))
def test_assignment_equals_a_search_of_all_cells(counts, seed):
    torch.manual_seed(seed)
    # The last boxes fit no anchor well, lie in the corners, and lie in the very middle of a cell.
    targets = [*random_targets(counts, *SIZE), entry([(0, 0, 1, 1), (62, 47, 64, 48), (9, 9, 15, 15)])]
    expected = [
        (*place, image, label, box.tolist())
        for image, target in enumerate(targets)
        for box, label in zip(target["boxes"], target["labels"].tolist())
        for place in slow_places(box)
    ]
    found = []
    for group, to in enumerate(ANCHORS.assign(targets, MAPS)):
        fields = (to.anchor, to.row, to.column, to.image, to.labels, to.boxes)
        found += [(group, *row) for row in zip(*(field[to.used].tolist() for field in fields))]
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize("counts", [[3, 0, 6], [0, 0]])
def test_loss_and_gradient_equal_a_loop(counts):
    targets, given = random_targets(counts, *SIZE, labels=(0, 4)), outputs(len(counts))
    parts = dict.fromkeys(["box", "object", "class"], torch.zeros(()))
    for (image, target), group in itertools.product(enumerate(targets), range(2)):
        output = given[group][image]
        wanted, boxes, classes = torch.zeros(output.shape[:3]), [], []
        for box, label in zip(target["boxes"], target["labels"]):
            for place in (place[1:] for place in slow_places(box) if place[0] == group):
                fit = generalized_box_iou(slow_box(output[place], group, *place)[None], box[None])[0, 0]
                boxes.append(1 - fit)
                classes.append(cross_entropy(output[place][5:], torch.eye(4)[label]))
                wanted[place] = max(wanted[place], fit.detach())
        means = [
            sum(boxes) / max(len(boxes), 1),
            cross_entropy(output[..., 4], wanted),
            sum(classes) / max(len(boxes), 1),
        ]
        for key, weight, mean in zip(parts, [0.05, [0.4, 4][group], 0.5], means):
            parts[key] = parts[key] + weight * mean / len(counts)
    ours = YoloLoss(ANCHORS, object_weight=[0.4, 4])(given, targets)
    assert_close(ours, parts)
    assert_close(torch.autograd.grad(total(ours), given), torch.autograd.grad(total(parts), given))


def test_minimising_the_loss_then_decoding_returns_the_boxes():
    targets = [entry([(2, 3, 12, 17), (25, 10, 60, 40)], [0, 3]), entry()]
    given = [torch.zeros_like(output, requires_grad=True) for output in outputs(2)]
    optimizer, criterion = torch.optim.Adam(given, 0.2), YoloLoss(ANCHORS)
    for step in range(120):
        optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / 120)
        optimizer.zero_grad()
        total(criterion(given, targets)).backward()
        optimizer.step()
    found, nothing = YoloDecode(ANCHORS)(given)
    order = found["labels"].argsort()
    assert_close(found["labels"][order], targets[0]["labels"])
    assert_close(found["boxes"][order], targets[0]["boxes"], atol=0.5, rtol=0)
    assert nothing["boxes"].shape == (0, 4)


def test_crowds_and_boxes_without_area_or_outside_are_not_learned():
    real, given = (10, 10, 30, 30), outputs(1)
    mixed = entry([(0, 0, 13, 10), real, (5, 5, 5, 5), (900, 900, 950, 950)], iscrowd=[1, 0, 0, 0])
    assert_close(YoloLoss(ANCHORS)(given, [mixed]), YoloLoss(ANCHORS)(given, [entry([real])]))


@pytest.mark.parametrize("maps", [MAPS, [(5, 2), (10, 4)]])
def test_decoding_equals_a_loop_for_any_image_size(maps):
    given, candidates = [output.detach() for output in outputs(1, maps)], []
    for group, output in enumerate(given):
        for place in itertools.product(*map(range, output.shape[1:4])):
            values = output[0][place]
            box = clip_boxes_to_image(slow_box(values, group, *place), (8 * maps[1][0], 8 * maps[1][1]))
            scores = values[4].sigmoid() * values[5:].sigmoid()
            candidates += [(box, scores[label], label) for label in torch.arange(4) if scores[label] > 0.1]
    boxes, scores, labels = map(torch.stack, zip(*candidates))
    kept = batched_nms(boxes, scores, labels, 0.6)
    assert 300 < len(kept) < len(boxes)
    expected = {"boxes": boxes[kept[:300]], "scores": scores[kept[:300]], "labels": labels[kept[:300]]}
    targets = [entry()]
    found, passed = YoloDecode(ANCHORS)((tuple(given), targets))
    assert_close(found, [expected])
    assert passed is targets


def test_head_keeps_cells_in_place_and_starts_by_finding_nothing():
    head, maps = YoloHead(ANCHORS, [5, 7], 4), [torch.zeros(2, 5, *MAPS[0]), torch.zeros(2, 7, *MAPS[1])]
    before = head(maps)
    assert [output.shape for output in before] == [output.shape for output in outputs(2)]
    assert not any(len(found["boxes"]) for found in YoloDecode(ANCHORS)(before))
    maps[1][1, :, 2, 5] = 1
    assert (head(dict(enumerate(maps)))[1] != before[1]).any(4).all(1).nonzero().tolist() == [[1, 2, 5]]


def test_grids_cached_under_inference_mode_serve_training():
    anchors, given = YoloAnchors([[(3, 5)]], [4]), torch.randn(1, 1, 11, 13, 6, requires_grad=True)
    with torch.inference_mode():
        expected = anchors.decode(given)
    boxes = anchors.decode(given)
    boxes.sum().backward()
    assert_close(boxes, expected)


def test_half_precision_outputs_are_widened():
    targets, half = random_targets([2], *SIZE), [output.bfloat16() for output in outputs(1)]
    single = [output.float() for output in half]
    assert_close(YoloLoss(ANCHORS)(half, targets), YoloLoss(ANCHORS)(single, targets))
    assert_close(YoloDecode(ANCHORS)(half), YoloDecode(ANCHORS)(single))


@pytest.mark.parametrize(
    ("given", "targets", "message"),
    [
        (outputs(2), [entry(), entry([(0, 0, math.nan, 1)])], "image 1 of the batch, box 0 is not finite"),
        (outputs(1), [entry([(0, 0, 9, 9)], [4])], "from 0 to 3"),
        (outputs(1)[:1], [entry()], "as YoloHead does"),
        (
            [torch.zeros(1, 18, 3, 4), torch.zeros(1, 27, 6, 8)],
            [entry()],
            r"\(images, 2, rows, columns, 5 \+ classes\)",
        ),
        (outputs(1, MAPS[::-1]), [entry()], "order of the anchor groups"),
    ],
)
def test_loss_refuses(given, targets, message):
    with pytest.raises(ValueError, match=message):
        YoloLoss(ANCHORS)(given, targets)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: YoloAnchors([(10, 13), (16, 30)], [8, 16]), "groups"),
        (lambda: YoloAnchors([[(10, 0)]], [8]), "groups"),
        (lambda: YoloAnchors([[(10, 13)]], [8, 16]), "strides"),
        (lambda: YoloHead(ANCHORS, [5], 4), "in_channels"),
        (lambda: YoloLoss(ANCHORS, object_weight=[1]), "object_weight"),
        (lambda: YoloLoss(ANCHORS, box_weight=-1), "negative"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(tp.PipelineError, match=message):
        build()
