"""COCO's average precision, vectorized with NumPy.

The results equal those of pycocotools, including how ties are broken. Each image is matched independently, so a batch
can be reduced to a few bytes per detection as soon as it arrives.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchpipe.detection.boxes import FlatBoxes

Array = NDArray[Any]

FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = 0, 1, 2


def match(found: FlatBoxes, truth: FlatBoxes, thresholds: Array, limit: int) -> tuple[Array, Array, Array]:
    """Match a batch's detections to the ground truth, keeping the best ``limit`` detections per image and class.

    Return their labels, their scores, and for each IoU threshold an outcome: FALSE_POSITIVE, TRUE_POSITIVE or IGNORED.
    Detections of one class with equal scores keep their order.
    """
    labels, scores = found.labels.numpy(), found.scores.numpy()
    # Only boxes of one image and one class compete. They form a group.
    classes, dense = np.unique(np.concatenate([labels, truth.labels.numpy()]), return_inverse=True)
    groups = np.concatenate([found.image.numpy(), truth.image.numpy()]) * len(classes) + dense
    group, true_group = groups[: len(labels)], groups[len(labels) :]
    kept = np.lexsort((-scores, group))
    kept = kept[_index_among_equals(group[kept]) < limit]
    group = group[kept]

    detection, target = _equal_pairs(group, true_group)
    crowd = truth.crowd.numpy()[target]
    iou = _iou(found.boxes.numpy()[kept[detection]], truth.boxes.numpy()[target], crowd)
    enough = iou[:, None] >= np.minimum(thresholds, 1 - 1e-10)

    outcomes = np.full((len(kept), len(thresholds)), FALSE_POSITIVE, np.int8)
    # A crowd absorbs any number of detections. A match with a single object, below, overrides that.
    pair, threshold = np.nonzero(enough & crowd[:, None])
    outcomes[detection[pair], threshold] = IGNORED

    pair = np.flatnonzero(enough.any(1) & ~crowd)
    # Sort each detection's candidate objects by IoU, best first. With equal IoU, the later object wins.
    pair = pair[np.lexsort((-target[pair], -iou[pair], detection[pair]))]
    detection, target, enough = detection[pair], target[pair], enough[pair]
    contenders, contender = np.unique(detection, return_inverse=True)
    turn = _index_among_equals(group[contenders])[contender]
    taken = np.zeros((len(true_group), len(thresholds)), bool)
    # Greedy matching is sequential within a group only: in each turn, every group's next detection chooses.
    for now in range(turn.max(initial=-1) + 1):
        candidates = np.flatnonzero(turn == now)
        starts = np.flatnonzero(np.diff(detection[candidates], prepend=-1))
        possible = np.where(enough[candidates] & ~taken[target[candidates]], candidates[:, None], len(turn))
        first = np.minimum.reduceat(possible, starts)
        chooser, threshold = np.nonzero(first < len(turn))
        matched = first[chooser, threshold]
        taken[target[matched], threshold] = True
        outcomes[detection[matched], threshold] = TRUE_POSITIVE
    return labels[kept], scores[kept], outcomes


def _index_among_equals(ordered: Array) -> Array:
    """For each of the sorted values, how many equal ones precede it."""
    return np.arange(len(ordered)) - np.searchsorted(ordered, ordered)


def _equal_pairs(left: Array, right: Array) -> tuple[Array, Array]:
    """All ``(i, j)`` with ``left[i] == right[j]``."""
    order = np.argsort(right, kind="stable")
    start, stop = np.searchsorted(right[order], left, "left"), np.searchsorted(right[order], left, "right")
    i = np.repeat(np.arange(len(left)), stop - start)
    return i, order[start[i] + _index_among_equals(i)]


def _iou(found: Array, truth: Array, crowd: Array) -> Array:
    """The IoU of each pair of rows, in float64. For a crowd, the fraction of the detection inside it."""
    found, truth = found.astype(np.float64), truth.astype(np.float64)

    def area(low: Array, high: Array) -> Any:
        sides = np.maximum(high - low, 0)
        return sides[:, 0] * sides[:, 1]

    shared = area(np.maximum(found[:, :2], truth[:, :2]), np.minimum(found[:, 2:], truth[:, 2:]))
    own = area(found[:, :2], found[:, 2:])
    whole = np.where(crowd, own, own + area(truth[:, :2], truth[:, 2:]) - shared)
    iou: Array = np.divide(shared, whole, out=np.zeros(len(shared)), where=shared > 0)
    return iou


def average_precision(scores: Array, outcomes: Array, objects: int, recall_levels: int) -> Array:
    """One class's average precision at each threshold, given its number of ground-truth ``objects``."""
    levels = np.linspace(0, 1, recall_levels)
    result = []
    for ranked in np.ascontiguousarray(outcomes[np.argsort(-scores, kind="stable")].T):
        # Precision peaks at true positives, so the curve needs no other points.
        ranks = np.flatnonzero(ranked[ranked != IGNORED] == TRUE_POSITIVE) + 1
        hits = np.arange(1, len(ranks) + 1)
        best_from_here = np.maximum.accumulate(np.append(hits / ranks, 0)[::-1])[::-1]
        result.append(best_from_here[np.searchsorted(hits / objects, levels)].mean())
    return np.array(result)
