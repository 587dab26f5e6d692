"""SSD, the Single Shot MultiBox Detector of Liu et al. (2016), with torchvision's layouts and labels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection import ssd as torchvision_ssd
from torchvision.ops import box_convert, box_iou

from torchpipe.detection.argument_checks import Features, Size, feature_list, fraction, height_and_width, one_per_map
from torchpipe.detection.boxes import FlatBoxes, PerImage, checked_boxes, checked_targets, describe
from torchpipe.detection.decoding import Decode
from torchpipe.losses.combined import as_batch_mean
from torchpipe.losses.focal import at_least_float32
from torchpipe.utils.errors import PipelineError, one_of, whole_number

_SSD300_SIDES = {"coco": (21, 45, 99, 153, 207, 261, 315), "voc": (30, 60, 111, 162, 213, 264, 315)}
# A box grows to at most 62.5 times its default, as in torchvision, so that exp cannot overflow.
_MAX_LOG_GROWTH = math.log(1000 / 16)


class DefaultBoxes:
    """SSD's default boxes, also called anchors or priors. The model predicts offsets from these boxes.

    Args:
        image_size: The input's side in pixels, or ``(height, width)``.
        feature_maps: Each feature map's side in cells, or ``(rows, columns)``.
        scales: Each map's box side as a fraction of the image, plus one final scale. Every cell has two square
            boxes: one at its map's scale, and one at the geometric mean of that scale and the next.
        aspect_ratios: For each map, its ratios other than 1. Each adds a wide and a tall box to every cell.
        steps: Each map's stride in pixels. By default the cells tile the image.
        clip: Whether to limit widths and heights to the image size.
        center_scale: The unit of an encoded centre, as a fraction of the default box's side.
        size_scale: The unit of an encoded size's logarithm.

    Attributes:
        boxes: All boxes as (left, top, right, bottom) in pixels, ordered by map, row, column and shape.
        per_cell: For each map, the number of boxes in a cell.
    """

    def __init__(
        self,
        image_size: Size,
        feature_maps: Sequence[Size],
        scales: Sequence[float],
        aspect_ratios: Sequence[Sequence[float]],
        steps: Sequence[float] | None = None,
        *,
        clip: bool = True,
        center_scale: float = 0.1,
        size_scale: float = 0.2,
    ) -> None:
        self.image_size = height, width = height_and_width("image_size", image_size)
        self.feature_maps = [height_and_width("feature_maps", size) for size in feature_maps]
        maps = whole_number("The number of feature_maps", len(self.feature_maps))
        if len(scales) != maps + 1 or not all(0 < scale <= 2 for scale in scales):
            raise PipelineError(
                f"scales must be {maps + 1} fractions of the image's side, one per feature map and one more, "
                f"not {scales!r}."
            )
        for ratios in one_per_map("aspect_ratios", aspect_ratios, maps):
            if not hasattr(ratios, "__len__") or not all(ratio > 0 for ratio in ratios):
                raise PipelineError(f"aspect_ratios must be lists of positive numbers, like [[2], [2, 3]]: {ratios!r}.")
        if steps is not None and not all(step > 0 for step in one_per_map("steps", steps, maps)):
            raise PipelineError(f"steps must be positive numbers of pixels, not {steps!r}.")
        if not (center_scale > 0 and size_scale > 0):
            raise PipelineError(f"center_scale and size_scale must be positive, not {center_scale} and {size_scale}.")
        self.center_scale, self.size_scale = center_scale, size_scale
        self.per_cell = [2 + 2 * len(ratios) for ratios in aspect_ratios]

        parts = []
        for index, (rows, columns) in enumerate(self.feature_maps):
            side, between = scales[index], math.sqrt(scales[index] * scales[index + 1])
            shapes = [(side, side), (between, between)]
            for root in map(math.sqrt, aspect_ratios[index]):
                shapes += [(side * root, side / root), (side / root, side * root)]
            sizes = torch.tensor(shapes).clamp(max=1 if clip else math.inf) * torch.tensor([width, height])
            step = (width / columns, height / rows) if steps is None else (steps[index], steps[index])
            cells = torch.stack(torch.meshgrid(torch.arange(columns), torch.arange(rows), indexing="xy"), -1)
            centers = (cells.view(-1, 1, 2) + 0.5) * torch.tensor(step)
            parts.append(torch.cat(torch.broadcast_tensors(centers, sizes), -1).flatten(0, 1))
        self.boxes: Tensor = box_convert(torch.cat(parts), "cxcywh", "xyxy")
        self._copies: dict[torch.device, Tensor] = {}

    @classmethod
    def ssd300(cls, dataset: Literal["coco", "voc"] = "coco") -> Self:
        """The 8,732 boxes of SSD300, with the scales for ``"coco"`` or the larger ones for ``"voc"``."""
        scales = [side / 300 for side in _SSD300_SIDES[one_of("dataset", dataset, *_SSD300_SIDES)]]
        ratios = [[2], [2, 3], [2, 3], [2, 3], [2], [2]]
        return cls(300, [38, 19, 10, 5, 3, 1], scales, ratios, steps=[8, 16, 32, 64, 100, 300])

    def __len__(self) -> int:
        return len(self.boxes)

    def __repr__(self) -> str:
        return f"DefaultBoxes({len(self)} boxes for {self.image_size[0]}x{self.image_size[1]})"

    def encode(self, targets: PerImage, iou_threshold: float = 0.5) -> tuple[Tensor, Tensor]:
        """Return the training targets: offsets ``(images, boxes, 4)`` and labels ``(images, boxes)``.

        A default box is matched to the object with the highest IoU, if that is at least ``iou_threshold``. Each object
        also claims its best default box, whatever the IoU. The other boxes get the background label 0 and offsets of 0.
        """
        objects = checked_boxes(targets, "targets", range(1, 2**31))
        return self._encode(objects, fraction("iou_threshold", iou_threshold))

    def decode(self, offsets: Tensor) -> Tensor:
        """Convert ``offsets`` of shape ``(..., boxes, 4)`` to boxes (left, top, right, bottom) in pixels."""
        centers, sizes = _centers_and_sizes(self._boxes_on(offsets.device))
        offsets = at_least_float32(offsets)
        centers = centers + offsets[..., :2] * self.center_scale * sizes
        half = (offsets[..., 2:] * self.size_scale).clamp(max=_MAX_LOG_GROWTH).exp() * sizes / 2
        return torch.cat([centers - half, centers + half], -1)

    def _boxes_on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = self.boxes.to(device)
        return self._copies[device]

    def _encode(self, objects: FlatBoxes, iou_threshold: float) -> tuple[Tensor, Tensor]:
        defaults = self._boxes_on(objects.boxes.device)
        shape = len(objects.counts), len(self)
        no_object = len(objects.boxes)  # the index that marks an unmatched default box
        if not len(objects.boxes):
            return defaults.new_zeros(*shape, 4), objects.labels.new_zeros(shape)
        overlaps = box_iou(objects.boxes, defaults).masked_fill_(~objects.learnable()[:, None], -1)
        rows = torch.arange(no_object, device=defaults.device)
        image = objects.image[:, None].expand_as(overlaps)

        # Ties break as in torchvision, on every device: the first of equal overlaps wins, and the last of two claims.
        best = overlaps.new_full(shape, iou_threshold).scatter_reduce_(0, image, overlaps, "amax")
        winners = torch.where(overlaps == best[objects.image], rows[:, None], no_object)
        chosen = rows.new_full(shape, no_object).scatter_reduce_(0, image, winners, "amin")
        overlap, best_default = overlaps.max(1)
        claims = torch.full_like(chosen, -1)
        flat_index = objects.image * len(self) + best_default
        claims.view(-1).scatter_reduce_(0, flat_index, rows.masked_fill(overlap <= 0, -1), "amax")
        chosen = torch.where(claims >= 0, claims, chosen)

        background, chosen = chosen == no_object, chosen.clamp(max=no_object - 1)
        centers, sizes = _centers_and_sizes(defaults)
        true_centers, true_sizes = (F.embedding(chosen, part) for part in _centers_and_sizes(objects.boxes))
        offsets = [(true_centers - centers) / sizes / self.center_scale, (true_sizes / sizes).log() / self.size_scale]
        labels = objects.labels[chosen].masked_fill_(background, 0)
        return torch.cat(offsets, -1).masked_fill_(background[..., None], 0), labels


def _centers_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    boxes = box_convert(boxes, "xyxy", "cxcywh")
    return boxes[:, :2].contiguous(), boxes[:, 2:].contiguous()


class SSDHead(nn.Module):
    """Predicts offsets and classes for every default box, from any backbone's feature maps.

    It takes one map, or a list or mapping of them. It gives torchvision's mapping of ``bbox_regression``
    ``(images, boxes, 4)`` and ``cls_logits`` ``(images, boxes, num_classes)``, and loads the weights of
    torchvision's head.

    Args:
        defaults: The default boxes.
        in_channels: Each feature map's channels.
        num_classes: The number of classes, counting the background, which is label 0.
    """

    def __init__(self, defaults: DefaultBoxes, in_channels: Sequence[int], num_classes: int) -> None:
        super().__init__()
        channels = one_per_map("in_channels", in_channels, len(defaults.per_cell))
        num_classes = whole_number("num_classes, which counts the background,", num_classes, least=2)
        self.feature_maps = defaults.feature_maps
        self.classification_head = torchvision_ssd.SSDClassificationHead(channels, defaults.per_cell, num_classes)
        self.regression_head = torchvision_ssd.SSDRegressionHead(channels, defaults.per_cell)

    def forward(self, features: Features) -> dict[str, Tensor]:
        maps = feature_list(features)
        if (sizes := [tuple(part.shape[-2:]) for part in maps]) != self.feature_maps:
            raise ValueError(
                f"The backbone gave feature maps of sizes {sizes}, but the default boxes are for {self.feature_maps}. "
                f"Resize the images, or build DefaultBoxes with feature_maps={sizes}."
            )
        return {"bbox_regression": self.regression_head(maps), "cls_logits": self.classification_head(maps)}


def _unpack(outputs: Any, defaults: DefaultBoxes) -> tuple[Tensor, Tensor]:
    """Check an SSD's outputs, and return the offsets and logits in at least float32."""
    parts = [outputs.get("bbox_regression"), outputs.get("cls_logits")] if isinstance(outputs, Mapping) else outputs
    if not (isinstance(parts, (tuple, list)) and len(parts) == 2 and all(isinstance(part, Tensor) for part in parts)):
        raise ValueError(
            "An SSD must give a mapping of bbox_regression and cls_logits, as SSDHead does, or those two as a pair, "
            f"not {describe(outputs)}."
        )
    offsets, logits = parts
    if offsets.shape[1:] != (len(defaults), 4) or logits.shape[:-1] != offsets.shape[:2]:
        raise ValueError(
            f"For these default boxes an SSD must give offsets (images, {len(defaults)}, 4) and logits "
            f"(images, {len(defaults)}, classes), not {tuple(offsets.shape)} and {tuple(logits.shape)}."
        )
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return offsets.to(dtype), logits.to(dtype)


class SSDLoss(nn.Module):
    """The multibox loss of ``(outputs, targets)``. It returns a mapping of terms to sum: ``box`` and ``class``.

    Args:
        defaults: The default boxes.
        iou_threshold: The minimum IoU at which a default box is matched to an object.
        negative_ratio: Hard negative mining: the number of background boxes that count per matched box of an image.
        per_image: By default the batch's loss is divided by its number of matched boxes, as in the paper and in
            torchvision. True normalizes each image by its own matches, and averages over images.

    Gradient accumulation and several processes weight each batch by what its loss is divided by. An image without
    objects adds nothing. Unlike in torchvision, an image with too few background boxes counts each once, and an object
    that overlaps no default box claims none.
    """

    def __init__(
        self, defaults: DefaultBoxes, *, iou_threshold: float = 0.5, negative_ratio: float = 3, per_image: bool = False
    ) -> None:
        super().__init__()
        if not negative_ratio > 0:
            raise PipelineError(f"negative_ratio must be positive, not {negative_ratio!r}.")
        self.defaults, self.negative_ratio, self.per_image = defaults, negative_ratio, per_image
        self.iou_threshold = fraction("iou_threshold", iou_threshold)

    def forward(self, outputs: Any, targets: PerImage) -> dict[str, Tensor]:
        offsets, logits = _unpack(outputs, self.defaults)
        objects = checked_targets(targets, len(logits), logits.device, range(1, logits.shape[-1]))
        expected, labels = self.defaults._encode(objects, self.iou_threshold)
        # Multiply by masks throughout: indexing with a mask would be a host sync.
        matched = labels > 0
        matches = matched.sum(1)
        box = (F.smooth_l1_loss(offsets, expected.to(offsets.dtype), reduction="none").sum(2) * matched).sum(1)
        errors = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
        hardest = errors.masked_fill(matched, 0).sort(1, descending=True).values
        mined = torch.arange(len(self.defaults), device=logits.device) < self.negative_ratio * matches[:, None]
        classes = (errors * matched).sum(1) + (hardest * mined).sum(1)
        divisor = matches.clamp(min=1) * len(logits) if self.per_image else matches.sum().clamp(min=1)
        losses = {"box": (box / divisor).sum(), "class": (classes / divisor).sum()}
        return {name: as_batch_mean(loss) for name, loss in losses.items()} if self.per_image else losses


class SSDDecode(Decode):
    """Turns an SSD's outputs into detections: per image, ``boxes``, ``scores`` and ``labels``, best first.

    Given ``(outputs, targets)`` it gives ``(detections, targets)``.

    Args:
        defaults: The default boxes.
        score_threshold: The probability that a detection must exceed.
        nms_threshold: The IoU above which the lower-scoring of two boxes of one class is dropped.
        max_detections: The maximum number of detections per image.

    torchvision gives NMS at most 400 candidates for each class. Here there is no such limit.
    """

    _first_label = 1

    def __init__(
        self,
        defaults: DefaultBoxes,
        *,
        score_threshold: float = 0.01,
        nms_threshold: float = 0.45,
        max_detections: int = 200,
    ) -> None:
        super().__init__(score_threshold, nms_threshold, max_detections)
        self.defaults = defaults

    def _boxes_and_scores(self, outputs: Any) -> tuple[Tensor, Tensor, tuple[int, int]]:
        offsets, logits = _unpack(outputs, self.defaults)
        return self.defaults.decode(offsets), logits.softmax(-1)[..., 1:], self.defaults.image_size
