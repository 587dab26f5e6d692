"""From a score for every box and class to a few detections per image."""

from typing import Any

import torch
from torch import Tensor
from torchvision.ops import batched_nms, clip_boxes_to_image

from torchpipe.core.operation import Operation
from torchpipe.detection.arguments import fraction
from torchpipe.utils.errors import whole_number


class Decode(Operation):
    """What SSDDecode and YoloDecode share: all but reading the model's outputs."""

    _first_label = 0

    def __init__(self, score_threshold: float, nms_threshold: float, max_detections: int) -> None:
        self.score_threshold = fraction("score_threshold", score_threshold)
        self.nms_threshold = fraction("nms_threshold", nms_threshold)
        self.max_detections = whole_number("max_detections", max_detections)

    def _read(self, outputs: Any) -> tuple[Tensor, Tensor, tuple[int, int]]:
        """Boxes ``(images, boxes, 4)``, scores ``(images, boxes, classes)``, and the images' height and width."""
        raise NotImplementedError

    def forward(self, data: Any) -> Any:
        """Turn ``outputs`` into ``detections``, or ``(outputs, targets)`` into ``(detections, targets)``."""
        if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[1], Tensor):
            return self._detect(data[0]), data[1]
        return self._detect(data)

    @torch.no_grad()
    def _detect(self, outputs: Any) -> list[dict[str, Tensor]]:
        boxes, scores, size = self._read(outputs)
        # NaN passes no threshold, so a broken model would look like one that finds nothing.
        broken = ~(boxes.sum((1, 2)) + scores.sum((1, 2))).isfinite()
        if broken.any():
            raise ValueError(
                f"The model's outputs for image {int(broken.nonzero()[0])} of the batch are not finite. "
                "If training diverged, lower the learning rate, add tp.ClipGrad, or end the run with tp.StopOnNan."
            )
        return [self._suppress(*image) for image in zip(clip_boxes_to_image(boxes, size), scores)]

    def _suppress(self, boxes: Tensor, scores: Tensor) -> dict[str, Tensor]:
        classes, scores = scores.shape[1], scores.flatten()
        candidates = (scores > self.score_threshold).nonzero()[:, 0]
        scores = scores[candidates]
        # Only a better box can suppress a box. So once the best few candidates leave enough detections, the others
        # cannot matter, and an untrained model's hundreds of thousands need not meet in quadratic NMS.
        few = 2 * self.max_detections
        while True:
            best_scores, best = scores.topk(min(few, len(scores)))
            best = candidates[best]
            best_boxes, labels = boxes[best // classes], best % classes + self._first_label
            kept = batched_nms(best_boxes, best_scores, labels, self.nms_threshold)[: self.max_detections]
            if len(kept) == self.max_detections or few >= len(scores):
                return {"boxes": best_boxes[kept], "scores": best_scores[kept], "labels": labels[kept]}
            few *= 4
