"""Object detection with ordinary chains: SSD, YOLO, and COCO's mean average precision.

Boxes follow torchvision: for each image, a mapping of ``boxes`` (left, top, right, bottom, in pixels), ``labels``,
and ``scores`` or ``iscrowd``.
"""

from torchpipe.utils.errors import require

require("torchvision", "detection", "torchpipe.detection")

# ruff: noqa: E402
from torchpipe.detection.boxes import collate
from torchpipe.detection.crop import SSDCrop
from torchpipe.detection.drawing import DrawBoxes, draw_boxes
from torchpipe.detection.metric import MeanAveragePrecision
from torchpipe.detection.ssd import DefaultBoxes, SSDDecode, SSDHead, SSDLoss
from torchpipe.detection.yolo import YoloAnchors, YoloDecode, YoloHead, YoloLoss

__all__ = [
    "DefaultBoxes",
    "DrawBoxes",
    "MeanAveragePrecision",
    "SSDCrop",
    "SSDDecode",
    "SSDHead",
    "SSDLoss",
    "YoloAnchors",
    "YoloDecode",
    "YoloHead",
    "YoloLoss",
    "collate",
    "draw_boxes",
]
