"""Mean average precision as an accumulator."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from torchpipe.core.context import context
from torchpipe.detection import coco
from torchpipe.detection.arguments import Names, fraction, names_by_label
from torchpipe.detection.boxes import check, describe, join
from torchpipe.ops.accumulators import Accumulator
from torchpipe.utils.errors import PipelineError, whole_number

__all__ = ["MeanAveragePrecision"]


class MeanAveragePrecision(Accumulator):
    """COCO's mean average precision over a pass, from ``(predictions, targets)``, each a list with a mapping per image.

    It emits a mapping: ``map``, the mean over classes and thresholds, and ``map_50`` and ``map_75`` where 0.5 and 0.75
    are among the thresholds. A class counts if the pass holds an object of it that is not a crowd. With no such
    object, the values are NaN.

    Args:
        iou_thresholds: One overlap from which a detection is right, or several. The default is 0.5, 0.55, ..., 0.95.
        recall_levels: At how many evenly spaced recalls precision is read. VOC 2007 used 11.
        per_class: True adds each class's value as ``ap/<label>``. The classes' names, as a list indexed by label or
            a mapping, add it as ``ap/<name>``.
        max_detections: How many detections count per image and class.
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
        self.names = {} if isinstance(per_class, bool) else names_by_label("per_class", per_class)

    def reset(self) -> None:
        # For each batch: its place in the data, and its detections' labels, scores and outcomes.
        self.judged: list[tuple[tuple[int, int], coco.Array, coco.Array, coco.Array]] = []
        self.objects: dict[int, int] = {}

    def forward(self, data: Any) -> None:
        if not isinstance(data, (tuple, list)) or len(data) != 2:
            raise ValueError(
                f"MeanAveragePrecision takes (predictions, targets), not {describe(data)}. "
                'Put tp.Select("predictions", "targets") and SSDDecode or YoloDecode before it.'
            )
        predictions, targets = data
        host = torch.device("cpu")
        # This waits for a GPU, as the NMS before it already has.
        found, truth = join(predictions, "predictions", host, scored=True), join(targets, "targets", host)
        if len(predictions) != len(targets):
            raise ValueError(f"There are predictions for {len(predictions)} images, but targets for {len(targets)}.")
        check(found, predictions, "predictions")
        check(truth, targets, "targets")
        now = context()
        outcomes = coco.match(found, truth, np.array(self.iou_thresholds), self.max_detections)
        self.judged.append(((now.batch, now.rank), *outcomes))
        self._count(Counter(truth.labels[~truth.crowd].tolist()))

    def merge(self, other: "MeanAveragePrecision") -> None:
        # Equal scores rank in the data's order, so the batches go back into it.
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
            names = [self.names.get(label, str(label)) for label in classes]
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
