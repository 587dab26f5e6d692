"""Turn scores for every box and class into detections, with a threshold and non-maximum suppression (NMS)."""

from typing import Any

import torch
from torch import Tensor
from torchvision.ops import batched_nms, clip_boxes_to_image

from torchpipe.core.operation import Operation
from torchpipe.detection.argument_checks import fraction
from torchpipe.utils.errors import whole_number


class Decode(Operation):
    """The base of SSDDecode and YoloDecode. A subclass implements ``_boxes_and_scores``."""

    _first_label = 0

    def __init__(self, score_threshold: float, nms_threshold: float, max_detections: int) -> None:
        self.score_threshold = fraction("score_threshold", score_threshold)
        self.nms_threshold = fraction("nms_threshold", nms_threshold)
        self.max_detections = whole_number("max_detections", max_detections)

    def _boxes_and_scores(self, outputs: Any) -> tuple[Tensor, Tensor, tuple[int, int]]:
        """Boxes ``(images, boxes, 4)``, scores ``(images, boxes, classes)``, and the images' height and width."""
        raise NotImplementedError

    def forward(self, data: Any) -> Any:
        """Turn ``outputs`` into ``detections``, or ``(outputs, targets)`` into ``(detections, targets)``."""
        if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[1], Tensor):
            return self._detect(data[0]), data[1]
        return self._detect(data)

    @torch.no_grad()
    def _detect(self, outputs: Any) -> list[dict[str, Tensor]]:
        boxes, scores, size = self._boxes_and_scores(outputs)
        # NaN passes no threshold, so a diverged model would seem to find nothing.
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
        # NMS is quadratic, and an untrained model has hundreds of thousands of candidates. Only a higher score can
        # suppress a box, so run NMS on the top k, and raise k only if that leaves too few detections.
        top_k = 2 * self.max_detections
        while True:
            best_scores, best = scores.topk(min(top_k, len(scores)))
            best = candidates[best]
            best_boxes, labels = boxes[best // classes], best % classes + self._first_label
            kept = batched_nms(best_boxes, best_scores, labels, self.nms_threshold)[: self.max_detections]
            if len(kept) == self.max_detections or top_k >= len(scores):
                return {"boxes": best_boxes[kept], "scores": best_scores[kept], "labels": labels[kept]}
            top_k *= 4
