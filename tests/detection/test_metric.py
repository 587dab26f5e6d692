import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import torchpipe as tp
from benchmarks.detection import as_coco, coco_precision, scenes
from tests.detection.scenes import entry, scene
from torchpipe.detection import MeanAveragePrecision

SQUARE = (0, 0, 10, 10)


def measure(predictions, targets, batch=3, **options):
    results = []
    chain = MeanAveragePrecision(**options) ** tp.Lambda(results.append)
    for start in range(0, len(targets), batch):
        chain((predictions[start : start + batch], targets[start : start + batch]))
    chain.finish()
    return results[0]


def pycocotools(predictions, targets, **params):
    """Each class's average precision at each threshold."""
    labels = sorted({label for image in [*predictions, *targets] for label in image["labels"].tolist()})
    precision = coco_precision(as_coco(predictions, labels), as_coco(targets, labels), **params).mean(1)
    return {label: column for label, column in zip(labels, precision.T) if column[0] > -1}


def assert_equals_pycocotools(predictions, targets, batch):
    theirs = pycocotools(predictions, targets)
    assume(theirs)
    table = np.array(list(theirs.values()))
    expected = {"map": table.mean(), "map_50": table[:, 0].mean(), "map_75": table[:, 5].mean()}
    expected |= {f"ap/{label}": row.mean() for label, row in theirs.items()}
    assert measure(predictions, targets, batch, per_class=True) == pytest.approx(expected, abs=1e-12)


@settings(max_examples=200)
@given(st.lists(scene(), min_size=1, max_size=5), st.integers(1, 5))
def test_equals_pycocotools(images, batch):
    assert_equals_pycocotools(*zip(*images), batch)


@settings(max_examples=60)
@given(
    st.lists(scene(), min_size=1, max_size=4),
    st.lists(st.sampled_from([0, 0.1, 1 / 3, 0.5, 0.8, 1]), min_size=1, max_size=3, unique=True),
    st.sampled_from([2, 11, 101]),
    st.sampled_from([1, 3, 100]),
)
def test_options_equal_pycocotools(images, thresholds, levels, limit):
    predictions, targets = zip(*images)
    theirs = pycocotools(predictions, targets, iouThrs=thresholds, recThrs=np.linspace(0, 1, levels), maxDets=[limit])
    assume(theirs)
    ours = measure(predictions, targets, iou_thresholds=thresholds, recall_levels=levels, max_detections=limit)
    assert ours["map"] == pytest.approx(np.mean(list(theirs.values())), abs=1e-12)
    assert ours.keys() == ({"map", "map_50"} if 0.5 in thresholds else {"map"})


def test_equals_pycocotools_on_full_scenes():
    predictions, targets = scenes(40)
    ours, theirs = measure(predictions, targets, 16), pycocotools(predictions, targets)
    assert 0.1 < ours["map"] < 0.9
    assert ours["map"] == pytest.approx(np.mean(list(theirs.values())), abs=1e-12)


def test_of_two_equal_overlaps_the_later_object_is_taken():
    targets = [entry([(0, 0, 10, 10), (4, 0, 14, 10)])]
    between, first = (2, 0, 12, 10), (0, 0, 10, 10)
    predictions = [entry([between, first], scores=[0.9, 0.8])]
    assert measure(predictions, targets, iou_thresholds=0.5)["map"] == 1
    assert pycocotools(predictions, targets)[1][0] == pytest.approx(1)


def test_eleven_recall_levels_by_hand():
    # Hit, miss, hit of two objects: precision is 1 up to a recall of 0.5, and 2/3 beyond.
    other = (20, 20, 30, 30)
    predictions = [entry([SQUARE, (50, 50, 60, 60), other], scores=[0.9, 0.8, 0.7])]
    result = measure(predictions, [entry([SQUARE, other])], iou_thresholds=0.5, recall_levels=11)
    assert result == pytest.approx(dict.fromkeys(["map", "map_50"], (6 + 5 * 2 / 3) / 11))


def test_no_detections_score_zero():
    assert measure([entry(scores=[])] * 4, [entry([SQUARE]), entry()] * 2) == {"map": 0, "map_50": 0, "map_75": 0}


def test_nothing_to_find_is_nan():
    result = measure([entry([SQUARE], scores=[1.0])] * 2, [entry(), entry([SQUARE], iscrowd=[1])])
    assert len(result) == 3 and all(map(math.isnan, result.values()))


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (["background", "cat", "dog"], ["ap/cat", "ap/dog"]),
        ({2: "dog"}, ["ap/1", "ap/dog"]),
        (["background", "crane", "crane"], ["ap/crane_1", "ap/crane_2"]),
    ],
)
def test_classes_by_name(names, keys):
    result = measure([entry([SQUARE], [1], scores=[1.0])], [entry([SQUARE] * 2, [1, 2])], per_class=names)
    assert list(result.items())[3:] == list(zip(keys, [1, 0]))


def test_takes_lists_arrays_and_half_precision():
    predictions = [{"boxes": torch.tensor([SQUARE]).bfloat16(), "labels": [3], "scores": torch.ones(1).bfloat16()}]
    targets = [{"boxes": np.array([SQUARE]), "labels": np.array([3], np.uint8), "iscrowd": [False]}]
    assert measure(predictions, targets)["map"] == 1


@pytest.mark.parametrize(
    ("prediction", "target", "message"),
    [
        (entry([(9, 0, 1, 5)], scores=[1.0]), entry(), "predictions of image 1 of the batch, box 0 is inverted"),
        (entry([SQUARE], scores=[math.nan]), entry(), "image 1 of the batch, box 0 has a score of NaN"),
        (entry([SQUARE]), entry(), "predictions of image 1 .* 'scores'"),
        (entry(scores=[]), entry([SQUARE, (0, 0, math.inf, 1)], image_id=42), r"\(image_id 42\), box 1 is not finite"),
    ],
)
def test_bad_boxes_name_the_image(prediction, target, message):
    with pytest.raises(ValueError, match=message):
        measure([entry([SQUARE], scores=[1.0]), prediction], [entry([SQUARE]), target])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((0.5, [], []), "Select"),
        (({"cls_logits": torch.zeros(1)}, [entry()]), "SSDDecode"),
        (([entry(scores=[])], [entry(), entry()]), "for 1 images, but targets for 2"),
    ],
)
def test_wrong_input_names_the_repair(data, message):
    with pytest.raises(ValueError, match=message):
        (MeanAveragePrecision() ** tp.Log("boxes"))(data)


@pytest.mark.parametrize(
    "options",
    [{"iou_thresholds": 50}, {"iou_thresholds": []}, {"recall_levels": 1}, {"max_detections": 0}, {"per_class": "cat"}],
)
def test_bad_options(options):
    with pytest.raises(tp.PipelineError, match=next(iter(options))):
        MeanAveragePrecision(**options)
