"""Mean average precision as an accumulator."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from torchpipe.core.context import context
from torchpipe.detection import coco
from torchpipe.detection.argument_checks import fraction
from torchpipe.detection.boxes import checked_boxes, describe
from torchpipe.models.class_indices import Names, names_by_index
from torchpipe.ops.accumulators import Accumulator
from torchpipe.utils.errors import PipelineError, whole_number


class MeanAveragePrecision(Accumulator):
    """COCO's mean average precision over an epoch, from ``(predictions, targets)``: lists with a mapping per image.

    It emits a mapping: ``map``, the mean over classes and thresholds, and ``map_50`` and ``map_75`` if 0.5 and 0.75
    are among the thresholds. A class counts if the epoch has a target of that class that is not a crowd. With no such
    target, the values are NaN.

    Args:
        iou_thresholds: The minimum IoU of a true positive, or several values. The default is 0.5, 0.55, ..., 0.95.
        recall_levels: The number of evenly spaced recall values at which precision is sampled. VOC 2007 used 11.
        per_class: True adds each class's value as ``ap/<label>``. Pass class names, as a list indexed by label or
            as a mapping, to get ``ap/<name>`` instead.
        max_detections: How many detections count per image and class.

    The values equal pycocotools' first three to rounding, for any batch size and number of processes. There are none by
    object size, and no recall. Finding a crowd is neither rewarded nor punished. Matching is always COCO's: VOC's own
    tool counts pixels inclusively, and has a rule for ``difficult`` objects. It keeps 22 bytes for each detection.

    Any detector that gives ``boxes``, ``scores`` and ``labels`` works. For torchvision's, use ``tp.Step(forward=lambda
    model, batch: (model(batch[0]), batch[1]))``.
    """

    higher_is_better = True

    def __init__(
        self,
        iou_thresholds: float | Sequence[float] | None = None,
        *,
        recall_levels: int = 101,
        per_class: bool | Names = False,
        max_detections: int = 100,
    ) -> None:
        super().__init__()
        given: Any = np.linspace(0.5, 0.95, 10) if iou_thresholds is None else iou_thresholds
        given = given.tolist() if hasattr(given, "tolist") else given
        self.iou_thresholds = [
            fraction("Each of iou_thresholds", value) for value in (given if isinstance(given, Iterable) else [given])
        ]
        if not self.iou_thresholds:
            raise PipelineError("iou_thresholds is empty. Give one threshold or several, or None for COCO's ten.")
        self.recall_levels = whole_number("recall_levels", recall_levels, least=2)
        self.max_detections = whole_number("max_detections", max_detections)
        self.per_class = per_class is not False and per_class is not None
        self.names = names_by_index("per_class", () if per_class is True or not self.per_class else per_class)

    def reset(self) -> None:
        # For each batch: its (batch, rank), and its detections' labels, scores and outcomes.
        self.judged: list[tuple[tuple[int, int], coco.Array, coco.Array, coco.Array]] = []
        self.objects: dict[int, int] = {}  # the number of ground-truth objects of each label

    def forward(self, data: Any) -> None:
        if not isinstance(data, (tuple, list)) or len(data) != 2:
            raise ValueError(
                f"MeanAveragePrecision takes (predictions, targets), not {describe(data)}. "
                'Put tp.Select("predictions", "targets") and SSDDecode or YoloDecode before it.'
            )
        predictions, targets = data
        host = torch.device("cpu")
        # This is a host sync, but the NMS before it has already waited for the GPU.
        found = checked_boxes(predictions, "predictions", device=host, scored=True)
        truth = checked_boxes(targets, "targets", device=host)
        if len(predictions) != len(targets):
            raise ValueError(f"There are predictions for {len(predictions)} images, but targets for {len(targets)}.")
        now = context()
        outcomes = coco.match(found, truth, np.array(self.iou_thresholds), self.max_detections)
        self.judged.append(((now.batch, now.rank), *outcomes))
        self._count(Counter(truth.labels[~truth.crowd].tolist()))

    def merge(self, other: "MeanAveragePrecision") -> None:
        # Ties between scores are broken by the data's order, so restore that order.
        self.judged = sorted(self.judged + other.judged, key=lambda batch: batch[0])
        self._count(other.objects)

    def _count(self, objects: dict[int, int]) -> None:
        for label, count in objects.items():
            self.objects[label] = self.objects.get(label, 0) + count

    def calculate(self) -> dict[str, float]:
        classes = sorted(self.objects)
        table = self._table(classes) if classes else np.full((1, len(self.iou_thresholds)), math.nan)
        result = {"map": float(table.mean())}
        for threshold, column in zip(self.iou_thresholds, table.T):
            for percent in (50, 75):
                if math.isclose(threshold * 100, percent, rel_tol=1e-6):
                    result[f"map_{percent}"] = float(column.mean())
        if self.per_class:
            names = [str(self.names.get(label, label)) for label in classes]
            for label, name, row in zip(classes, names, table):
                result[f"ap/{name}" if names.count(name) == 1 else f"ap/{name}_{label}"] = float(row.mean())
        return result

    def _table(self, classes: list[int]) -> coco.Array:
        """The average precision of each class at each threshold."""
        labels, scores, outcomes = (np.concatenate(column) for column in list(zip(*self.judged))[1:])
        order = np.argsort(labels, kind="stable")
        starts, stops = (np.searchsorted(labels[order], classes, side) for side in ("left", "right"))
        rows = []
        for label, start, stop in zip(classes, starts, stops):
            own = order[start:stop]
            rows.append(coco.average_precision(scores[own], outcomes[own], self.objects[label], self.recall_levels))
        return np.stack(rows)
