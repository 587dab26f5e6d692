"""The arithmetic of COCO's average precision, on whole arrays.

It follows pycocotools step by step, down to how ties break. Matching needs one image at a time and nothing else,
so a batch can be reduced to a few bytes per detection as it passes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchpipe.detection.boxes import Objects

Array = NDArray[Any]

MISS, HIT, IGNORED = 0, 1, 2


def match(found: Objects, truth: Objects, thresholds: Array, limit: int) -> tuple[Array, Array, Array]:
    """Judge a batch's detections: the labels, scores and outcomes of the best ``limit`` per image and class.

    An outcome is MISS, HIT or IGNORED, for each threshold. Equal scores of a class stay in the order given.
    """
    labels, scores = found.labels.numpy(), found.scores.numpy()
    # Only boxes of one image and one class compete. They form a group.
    classes, dense = np.unique(np.concatenate([labels, truth.labels.numpy()]), return_inverse=True)
    groups = np.concatenate([found.image.numpy(), truth.image.numpy()]) * len(classes) + dense
    group, true_group = groups[: len(labels)], groups[len(labels) :]
    kept = np.lexsort((-scores, group))
    kept = kept[_place_in_run(group[kept]) < limit]
    group = group[kept]

    detection, target = _pairs(group, true_group)
    crowd = truth.crowd.numpy()[target]
    iou = _iou(found.boxes.numpy()[kept[detection]], truth.boxes.numpy()[target], crowd)
    enough = iou[:, None] >= np.minimum(thresholds, 1 - 1e-10)

    outcomes = np.full((len(kept), len(thresholds)), MISS, np.int8)
    # A crowd takes any number of detections, but only those that no single object takes.
    pair, threshold = np.nonzero(enough & crowd[:, None])
    outcomes[detection[pair], threshold] = IGNORED

    pair = np.flatnonzero(enough.any(1) & ~crowd)
    # Each detection's wishes, best first. Of two equal overlaps the later object wins.
    pair = pair[np.lexsort((-target[pair], -iou[pair], detection[pair]))]
    detection, target, enough = detection[pair], target[pair], enough[pair]
    bidders, bidder = np.unique(detection, return_inverse=True)
    turn = _place_in_run(group[bidders])[bidder]
    taken = np.zeros((len(true_group), len(thresholds)), bool)
    # Greedy matching is sequential within a group only: in each turn, every group's next detection chooses.
    for now in range(turn.max(initial=-1) + 1):
        wishes = np.flatnonzero(turn == now)
        starts = np.flatnonzero(np.diff(detection[wishes], prepend=-1))
        possible = np.where(enough[wishes] & ~taken[target[wishes]], wishes[:, None], len(turn))
        first = np.minimum.reduceat(possible, starts)
        chooser, threshold = np.nonzero(first < len(turn))
        granted = first[chooser, threshold]
        taken[target[granted], threshold] = True
        outcomes[detection[granted], threshold] = HIT
    return labels[kept], scores[kept], outcomes


def _place_in_run(ordered: Array) -> Array:
    """For each of the sorted values, how many equal ones precede it."""
    return np.arange(len(ordered)) - np.searchsorted(ordered, ordered)


def _pairs(left: Array, right: Array) -> tuple[Array, Array]:
    """All ``(i, j)`` with ``left[i] == right[j]``."""
    order = np.argsort(right, kind="stable")
    start, stop = np.searchsorted(right[order], left, "left"), np.searchsorted(right[order], left, "right")
    i = np.repeat(np.arange(len(left)), stop - start)
    return i, order[start[i] + _place_in_run(i)]


def _iou(found: Array, truth: Array, crowd: Array) -> Array:
    """Row by row, in double precision. Against a crowd it is the share of the detection that lies inside."""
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
    """One class's average precision at each threshold, given how many ``objects`` there were to find."""
    levels = np.linspace(0, 1, recall_levels)
    result = []
    for ranked in np.ascontiguousarray(outcomes[np.argsort(-scores, kind="stable")].T):
        # Precision peaks at hits, so the curve needs no other points.
        ranks = np.flatnonzero(ranked[ranked != IGNORED] == HIT) + 1
        hits = np.arange(1, len(ranks) + 1)
        best_from_here = np.maximum.accumulate(np.append(hits / ranks, 0)[::-1])[::-1]
        result.append(best_from_here[np.searchsorted(hits / objects, levels)].mean())
    return np.array(result)
