import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.models.detection import ssd as reference
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou

import torchpipe as tp
from tests.detection.scenes import entry, random_targets, total
from torchpipe.detection import DefaultBoxes, SSDDecode, SSDHead, SSDLoss

SIZE, MAPS, SCALES, RATIOS = (48, 64), [(6, 8), (3, 4)], [0.2, 0.5, 0.9], [[2], [2, 3]]
DEFAULTS = DefaultBoxes(SIZE, MAPS, SCALES, RATIOS)


def generated(generator, size, maps):
    return generator(ImageList(torch.empty(1, 1, *size), [size]), [torch.empty(1, 1, *shape) for shape in maps])[0]


def torchvision_ssd(**options):
    generator = DefaultBoxGenerator(RATIOS, scales=SCALES)
    return reference.SSD(torch.nn.Identity(), generator, SIZE, 4, head=torch.nn.Identity(), **options)


def outputs(images, classes=4):
    shapes = {"bbox_regression": 4, "cls_logits": classes}
    return {key: torch.randn(images, len(DEFAULTS), last, requires_grad=True) for key, last in shapes.items()}


def test_ssd300_for_coco_is_torchvisions():
    with torch.device("meta"):
        generator = reference.ssd300_vgg16(weights=None, weights_backbone=None).anchor_generator
    ours = DefaultBoxes.ssd300()
    assert len(ours) == 8732 and ours.per_cell == generator.num_anchors_per_location()
    assert_close(ours.boxes, generated(generator, (300, 300), ours.feature_maps), atol=1e-4, rtol=0)


def test_ssd300_for_voc_starts_with_larger_boxes():
    boxes, between = DefaultBoxes.ssd300("voc").boxes, math.sqrt(30 * 60) / 2
    assert len(boxes) == 8732
    assert_close(boxes[:2], 4 + torch.tensor([[-15, -15, 15, 15], [-between, -between, between, between]]))


@pytest.mark.parametrize("steps", [None, [7, 15]])
@pytest.mark.parametrize("clip", [True, False])
def test_oblong_default_boxes_are_torchvisions(steps, clip):
    scales = [0.2, 0.8, 1.1]
    theirs = generated(DefaultBoxGenerator(RATIOS, scales=scales, steps=steps, clip=clip), SIZE, MAPS)
    assert_close(DefaultBoxes(SIZE, MAPS, scales, RATIOS, steps, clip=clip).boxes, theirs, atol=1e-4, rtol=0)


@given(st.lists(st.integers(0, 12), min_size=1, max_size=4), st.sampled_from([0.3, 0.5, 0.7]), st.integers(0, 99))
def test_encoding_is_torchvisions(counts, threshold, seed):
    torch.manual_seed(seed)
    targets = random_targets(counts, *SIZE)
    # Two objects in one place make both kinds of tie.
    targets.append(entry([(4, 4, 20, 20)] * 2, [1, 2]))
    model = torchvision_ssd(iou_thresh=threshold)
    for target, offsets, labels in zip(targets, *DEFAULTS.encode(targets, threshold)):
        expected_offsets, expected_labels = torch.zeros_like(offsets), torch.zeros_like(labels)
        if len(target["boxes"]):
            matches = model.proposal_matcher(box_iou(target["boxes"], DEFAULTS.boxes))
            on = matches >= 0
            expected_labels[on] = target["labels"][matches[on]]
            expected_offsets[on] = model.box_coder.encode_single(target["boxes"][matches[on]], DEFAULTS.boxes[on])
        assert torch.equal(labels, expected_labels)
        assert_close(offsets, expected_offsets, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scales", [{}, {"center_scale": 1, "size_scale": 0.5}])
def test_encoding_then_decoding_returns_the_boxes(scales):
    defaults = DefaultBoxes(SIZE, MAPS, SCALES, RATIOS, **scales)
    targets = [entry([(1, 2, 3, 4), (10, 5, 60, 40), (40, 30, 64, 48)], [3, 2, 1]), entry(), entry([(0, 0, 64, 48)])]
    offsets, labels = defaults.encode(targets)
    # Certain of each matched box, and surer the lower the label.
    logits = torch.nn.functional.one_hot(labels, 4) * (12.0 - labels[..., None])
    for found, target in zip(SSDDecode(defaults)((offsets, logits)), targets):
        assert_close(found["labels"].flip(0), target["labels"])
        assert_close(found["boxes"].flip(0), target["boxes"], atol=1e-4, rtol=0)


def test_crowds_and_boxes_without_area_or_outside_are_not_learned():
    real = (10, 10, 30, 30)
    mixed = entry([(0, 0, 13, 10), real, (5, 5, 5, 20), (900, 900, 950, 950)], iscrowd=[1, 0, 0, 0])
    assert_close(DEFAULTS.encode([mixed]), DEFAULTS.encode([entry([real])]))


def test_head_is_torchvisions_and_takes_any_container():
    theirs, ours = reference.SSDHead([5, 7], DEFAULTS.per_cell, 4), SSDHead(DEFAULTS, [5, 7], 4)
    ours.load_state_dict(theirs.state_dict())
    maps = [torch.randn(2, 5, 6, 8), torch.randn(2, 7, 3, 4)]
    assert_close(ours(maps), theirs(maps))
    assert_close(ours(dict(zip("ab", maps))), theirs(maps))
    assert SSDHead(DefaultBoxes(SIZE, MAPS[:1], SCALES[:2], [[]]), [5], 3)(maps[0])["cls_logits"].shape == (2, 96, 3)
    with pytest.raises(ValueError, match=r"feature_maps=\[\(8, 6\), \(3, 4\)\]"):
        ours([maps[0].mT, maps[1]])


@pytest.mark.parametrize("counts", [[3, 0, 1, 5], [0, 0]])
@pytest.mark.parametrize("ratio", [3, 1.5])
def test_loss_and_gradient_are_torchvisions(counts, ratio):
    targets, given = random_targets(counts, *SIZE), outputs(len(counts))
    model = torchvision_ssd(positive_fraction=1 / (1 + ratio))
    model.neg_to_pos_ratio = ratio
    matches = [
        model.proposal_matcher(box_iou(target["boxes"], DEFAULTS.boxes)) if count else torch.full((len(DEFAULTS),), -1)
        for target, count in zip(targets, counts)
    ]
    box, classes = model.compute_loss(targets, given, [DEFAULTS.boxes] * len(counts), matches).values()
    ours = SSDLoss(DEFAULTS, **({} if ratio == 3 else {"negative_ratio": ratio}))(given, targets)
    assert_close(ours, {"box": box, "class": classes})
    leaves = list(given.values())
    assert_close(torch.autograd.grad(total(ours), leaves), torch.autograd.grad(box + classes, leaves))


def test_matched_boxes_count_once_when_negatives_run_out():
    targets, given = random_targets([4], *SIZE), outputs(1)
    labels = DEFAULTS.encode(targets)[1][0]
    everything = torch.nn.functional.cross_entropy(given["cls_logits"][0], labels, reduction="sum")
    assert_close(SSDLoss(DEFAULTS, negative_ratio=1e6)(given, targets)["class"], everything / (labels > 0).sum())


def test_loss_per_image_is_the_mean_of_single_images():
    targets, given = random_targets([1, 6, 0], *SIZE), outputs(3)
    singles = [SSDLoss(DEFAULTS)([part[i : i + 1] for part in given.values()], targets[i : i + 1]) for i in range(3)]
    assert_close(total(SSDLoss(DEFAULTS, per_image=True)(given, targets)), sum(map(total, singles)) / 3)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"score_threshold": 0.6}, {"score_thresh": 0.6}),
        # So much is suppressed that the first candidates are too few.
        ({"nms_threshold": 0.02, "max_detections": 30}, {"nms_thresh": 0.02, "detections_per_img": 30}),
    ],
)
def test_decoding_is_torchvisions(ours, theirs):
    given = outputs(3)
    with torch.no_grad():
        given["bbox_regression"][0, 0] = 1e4
        given["cls_logits"][1, :, 0] = 50
        expected = torchvision_ssd(**theirs).postprocess_detections(given, [DEFAULTS.boxes] * 3, [SIZE] * 3)
    assert len(expected[0]["boxes"]) and not len(expected[1]["boxes"])
    assert_close(SSDDecode(DEFAULTS, **ours)(given), expected, atol=1e-4, rtol=1e-5)


def test_half_precision_outputs_are_widened():
    targets, half = random_targets([2], *SIZE), {key: part.bfloat16() for key, part in outputs(1).items()}
    single = {key: part.float() for key, part in half.items()}
    assert_close(SSDLoss(DEFAULTS)(half, targets), SSDLoss(DEFAULTS)(single, targets))
    assert_close(SSDDecode(DEFAULTS)(half), SSDDecode(DEFAULTS)(single))


@pytest.mark.parametrize("key", ["bbox_regression", "cls_logits"])
def test_a_diverged_model_does_not_pass_for_one_that_finds_nothing(key):
    given = outputs(3)
    given[key].detach()[2, 5, 1] = math.nan
    with pytest.raises(ValueError, match=r"image 2 .* not finite"):
        SSDDecode(DEFAULTS)(given)


@pytest.mark.parametrize(
    ("given", "targets", "message"),
    [
        (outputs(2), [entry(), entry([(5, 0, 1, 1)])], "image 1 of the batch, box 0 is inverted"),
        (outputs(1), [entry([(0, 0, 9, 9)], [0])], "Label 0 is SSD's background"),
        (outputs(1), [entry([(0, 0, 9, 9)], [4])], "from 1 to 3. Raise num_classes"),
        (outputs(2), [entry()], "2 images, but there are targets for 1"),
        (outputs(1), entry(), "collate"),
        (torch.zeros(1, 4), [entry()], "as SSDHead does"),
        ((torch.zeros(1, 4, 264), torch.zeros(1, 4, 264)), [entry()], r"offsets \(images, 264, 4\)"),
    ],
)
def test_loss_refuses(given, targets, message):
    with pytest.raises(ValueError, match=message):
        SSDLoss(DEFAULTS)(given, targets)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DefaultBoxes(SIZE, MAPS, [0.2, 0.5], RATIOS), "3 fractions"),
        (lambda: DefaultBoxes(SIZE, MAPS, [21, 45, 99], RATIOS), "3 fractions"),
        (lambda: DefaultBoxes(SIZE, MAPS, SCALES, [2, 3]), "aspect_ratios"),
        (lambda: DefaultBoxes(SIZE, MAPS, SCALES, RATIOS, [8]), "steps"),
        (lambda: DefaultBoxes((3, 48, 64), MAPS, SCALES, RATIOS), "image_size"),
        (lambda: DefaultBoxes.ssd300("kitti"), "'coco', 'voc'"),
        (lambda: SSDHead(DEFAULTS, [5], 4), "in_channels"),
        (lambda: SSDHead(DEFAULTS, [5, 7], 1), "background"),
        (lambda: SSDLoss(DEFAULTS, negative_ratio=0), "negative_ratio"),
        (lambda: SSDDecode(DEFAULTS, nms_threshold=45), "nms_threshold"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(tp.PipelineError, match=message):
        build()
