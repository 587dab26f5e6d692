"""Anchor-based YOLO: v3's anchor groups, the bounded box formulas of later versions, and a GIoU loss."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, generalized_box_iou

from torchpipe.detection.argument_checks import Features, Size, feature_list, fraction, height_and_width, one_per_map
from torchpipe.detection.boxes import FlatBoxes, PerImage, checked_boxes, checked_targets, describe
from torchpipe.detection.decoding import Decode
from torchpipe.losses.combined import as_batch_mean
from torchpipe.losses.focal import at_least_float32
from torchpipe.utils.errors import PipelineError, whole_number


class Assignment(NamedTuple):
    """The candidate positions for each object in one anchor group's output. ``used`` marks the assigned positions.

    Every field has one row per object, anchor and nearby cell, so no shape depends on a tensor's values.
    """

    image: Tensor
    anchor: Tensor
    row: Tensor
    column: Tensor
    boxes: Tensor
    labels: Tensor
    used: Tensor


class YoloAnchors:
    """YOLO's anchors: the box shapes that the model's outputs are relative to. They work for any image size.

    Args:
        groups: For each feature map, its anchors as ``(width, height)`` in pixels.
        strides: Each feature map's stride in pixels.
    """

    def __init__(self, groups: Sequence[Sequence[Sequence[float]]], strides: Sequence[int]) -> None:
        try:
            self.groups = tuple(tuple((float(width), float(height)) for width, height in group) for group in groups)
        except (TypeError, ValueError):
            self.groups = ()
        if not self.groups or not all(group and all(w > 0 and h > 0 for w, h in group) for group in self.groups):
            raise PipelineError(
                "groups must hold, for each feature map, a list of positive (width, height) in pixels, "
                f"like [[(30, 61), (62, 45)], [(10, 13)]], not {groups!r}."
            )
        self.strides = tuple(whole_number("strides", step) for step in one_per_map("strides", strides, len(groups)))

    @classmethod
    def v3(cls) -> Self:
        """The nine anchors of YOLOv3 for COCO, for feature maps of strides 32, 16 and 8."""
        groups = [[(116, 90), (156, 198), (373, 326)], [(30, 61), (62, 45), (59, 119)], [(10, 13), (16, 30), (33, 23)]]
        return cls(groups, [32, 16, 8])

    def __repr__(self) -> str:
        return f"YoloAnchors({sum(map(len, self.groups))} anchors at strides {list(self.strides)})"

    def assign(self, targets: PerImage, feature_maps: Sequence[Size], iou_threshold: float = 0.2) -> list[Assignment]:
        """Assign each object to the anchors and cells that must predict it.

        An object is assigned to every anchor whose shape has an IoU above ``iou_threshold`` with its own, and always to
        the best anchor. Its cells are the cell of its centre and the nearer neighbour along each axis.

        Returns:
            For each group, a named tuple of ``image``, ``anchor``, ``row``, ``column``, ``boxes``, ``labels`` and
            ``used``, with one row per candidate position. The assignments are the rows where ``used`` is true.
        """
        objects = checked_boxes(targets, "targets")
        feature_maps = one_per_map("feature_maps", feature_maps, len(self.groups))
        sizes = [height_and_width("feature_maps", size) for size in feature_maps]
        return self._assign(objects, sizes, fraction("iou_threshold", iou_threshold))

    def decode(self, outputs: Sequence[Tensor]) -> Tensor:
        """Convert ``outputs`` to boxes ``(images, boxes, 4)`` in pixels, ordered by group, anchor, row and column.

        With ``s`` the sigmoid of an output, the centre is ``(2 * s - 0.5 + cell) * stride``, and a side is ``(2 * s) **
        2 * anchor``. So weights that were trained with Darknet's exponential formulas do not fit.
        """
        boxes = []
        for output, group, stride in zip(self._unpack(outputs), self.groups, self.strides):
            rows, columns = (torch.arange(count, device=output.device) for count in output.shape[2:4])
            cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
            shapes = _constant(group, output.device)
            boxes.append(_decode_boxes(output[..., :4], cells, shapes[:, None, None], stride).flatten(1, 3))
        return torch.cat(boxes, 1)

    def _assign(self, objects: FlatBoxes, sizes: Sequence[Sequence[int]], iou_threshold: float) -> list[Assignment]:
        device = objects.boxes.device
        centers, sides = box_convert(objects.boxes, "xyxy", "cxcywh").split(2, 1)
        shapes = _constant(sum(self.groups, ()), device)
        shared = torch.minimum(sides[:, None], shapes).prod(2)
        overlaps = shared / (sides.prod(1, keepdim=True) + shapes.prod(1) - shared)
        is_match = ((overlaps > iou_threshold) | (overlaps == overlaps.amax(1, True))) & objects.learnable()[:, None]

        moves = _constant(((0, 0), (1, 0), (0, 1)), device)
        result = []
        matches_by_group = is_match.split(list(map(len, self.groups)), 1)
        for matches, stride, (rows, columns) in zip(matches_by_group, self.strides, sizes):
            # Here a point is (x, y), and the axes are object, anchor and cell.
            position, last = centers[:, None] / stride, _constant(((columns - 1, rows - 1),), device)
            center_cell = torch.minimum(position.floor().clamp(min=0), last)
            cells = center_cell + moves * torch.where(position - center_cell < 0.5, -1, 1)
            inside = torch.minimum(cells.clamp(min=0), last)
            # A cell can only predict a centre that is less than one cell from its own centre.
            usable = ((cells == inside) & ((position - cells - 0.5).abs() < 1)).all(2)
            column, row = inside.long()[:, None].unbind(3)
            index = torch.arange(len(centers), device=device)[:, None, None]
            anchor = torch.arange(matches.shape[1], device=device)[:, None]
            fields = torch.broadcast_tensors(index, anchor, row, column, matches[:, :, None] & usable[:, None])
            index, anchor, row, column, used = (field.flatten() for field in fields)
            boxes, labels = objects.boxes[index], objects.labels[index]
            result.append(Assignment(objects.image[index], anchor, row, column, boxes, labels, used))
        return result

    def _unpack(self, outputs: Any) -> list[Tensor]:
        """A YOLO's outputs as a list, after checking that they fit these anchors."""
        parts = [outputs] if isinstance(outputs, Tensor) else outputs
        is_list = isinstance(parts, (tuple, list)) and all(isinstance(part, Tensor) for part in parts)
        if not (
            is_list
            and [part.shape[1] if part.ndim == 5 else None for part in parts] == list(map(len, self.groups))
            and all(part.shape[4] == parts[0].shape[4] > 5 for part in parts)
        ):
            expected = ", ".join(f"(images, {len(group)}, rows, columns, 5 + classes)" for group in self.groups)
            given = [tuple(part.shape) for part in parts] if is_list else describe(outputs)
            raise ValueError(f"For these anchors a YOLO must give [{expected}], as YoloHead does, not {given}.")
        # Padding can round a map's size either way, but by less than one cell of the coarsest map.
        for axis in (2, 3):
            covered = [part.shape[axis] * stride for part, stride in zip(parts, self.strides)]
            if max(covered) - min(covered) >= max(self.strides):
                raise ValueError(
                    f"Feature maps of sizes {[tuple(part.shape[2:4]) for part in parts]} cannot come from one image "
                    f"at strides {list(self.strides)}. Give the maps in the order of the anchor groups."
                )
        return list(parts)


# A tensor made under inference_mode could not be used in training afterwards, so this cache turns it off.
@functools.lru_cache(maxsize=256)
def _constant(points: tuple[tuple[float, float], ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(points, dtype=torch.float32, device=device)


def _decode_boxes(logits: Tensor, cells: Tensor, shapes: Tensor, stride: int) -> Tensor:
    """Turn logits into boxes. A centre moves by at most one cell, and a side is at most four times the anchor's."""
    doubled = 2 * at_least_float32(logits).sigmoid()
    centers, half = (doubled[..., :2] - 0.5 + cells) * stride, doubled[..., 2:].square() * shapes / 2
    return torch.cat([centers - half, centers + half], -1)


def _giou(boxes: Tensor, assigned: Assignment) -> Tensor:
    """The GIoU of each box with its assigned object. torchvision's GIoU loss indexes with a mask: a host sync."""
    if not len(boxes):
        return boxes.sum(1)
    # Two boxes with no area would give NaN, even at a weight of 0. So unused rows get a unit box.
    unit_box = _constant(((0, 0), (1, 1)), boxes.device).view(4)
    expected = torch.where(assigned.used[:, None], assigned.boxes.to(boxes.dtype), unit_box)
    fit: Tensor = torch.vmap(generalized_box_iou)(boxes[:, None], expected[:, None])
    return fit.flatten()


class YoloHead(nn.Module):
    """Predicts a box, its objectness and its classes for every anchor and cell, from any backbone's feature maps.

    It takes one map, or a list or mapping of them in the order of the anchor groups. It gives a list with one tensor
    ``(images, anchors, rows, columns, 5 + num_classes)`` per group: logits of x, y, width, height, objectness and
    each class.

    Args:
        anchors: The anchors.
        in_channels: Each feature map's channels.
        num_classes: The number of classes. Labels go from 0, and there is no background.
    """

    def __init__(self, anchors: YoloAnchors, in_channels: Sequence[int], num_classes: int) -> None:
        super().__init__()
        self.values = 5 + whole_number("num_classes", num_classes)
        self.convolutions = nn.ModuleList()
        for channels, group in zip(one_per_map("in_channels", in_channels, len(anchors.groups)), anchors.groups):
            convolution = nn.Conv2d(channels, len(group) * self.values, 1)
            assert convolution.bias is not None
            # Initialize the biases with priors: few cells hold an object, and an object has one class of many.
            bias = convolution.bias.detach().view(len(group), self.values)
            bias[:, :4], bias[:, 4], bias[:, 5:] = 0, math.log(0.01), -math.log(num_classes)
            self.convolutions.append(convolution)

    def forward(self, features: Features) -> list[Tensor]:
        maps = feature_list(features)
        if len(maps) != len(self.convolutions):
            raise ValueError(
                f"The backbone gave {len(maps)} feature maps, but there are {len(self.convolutions)} anchor groups."
            )
        outputs = (convolution(part) for convolution, part in zip(self.convolutions, maps))
        return [output.unflatten(1, (-1, self.values)).movedim(2, 4).contiguous() for output in outputs]


class YoloLoss(nn.Module):
    """The loss of ``(outputs, targets)``. It returns a mapping of terms to sum: ``box``, ``object`` and ``class``.

    In each image and group, ``box`` is the mean of 1 - GIoU and ``class`` the mean binary cross-entropy over the
    assigned predictions. ``object`` is the mean binary cross-entropy over all predictions, with the GIoU as the
    target if assigned and 0 if not. The terms are weighted, summed over groups and averaged over images.

    Args:
        anchors: The anchors.
        iou_threshold: See :meth:`YoloAnchors.assign`.
        box_weight: The weight of ``box``.
        object_weight: The weight of ``object``, or one for each group.
        class_weight: The weight of ``class``.
    """

    def __init__(
        self,
        anchors: YoloAnchors,
        *,
        iou_threshold: float = 0.2,
        box_weight: float = 0.05,
        object_weight: float | Sequence[float] = 1.0,
        class_weight: float = 0.5,
    ) -> None:
        super().__init__()
        self.anchors, self.iou_threshold = anchors, fraction("iou_threshold", iou_threshold)
        self.box_weight, self.class_weight = box_weight, class_weight
        weights = object_weight if isinstance(object_weight, Sequence) else [object_weight] * len(anchors.groups)
        self.object_weights = one_per_map("object_weight", weights, len(anchors.groups))
        if not all(0 <= weight < math.inf for weight in (box_weight, class_weight, *weights)):
            raise PipelineError(f"Weights cannot be negative: {box_weight}, {object_weight} and {class_weight}.")

    def forward(self, outputs: Sequence[Tensor], targets: PerImage) -> dict[str, Tensor]:
        anchors = self.anchors
        outputs = anchors._unpack(outputs)
        images, device = len(outputs[0]), outputs[0].device
        objects = checked_targets(targets, images, device, range(outputs[0].shape[4] - 5))
        assignments = anchors._assign(objects, [output.shape[2:4] for output in outputs], self.iou_threshold)
        parts = []
        for index, (output, assigned) in enumerate(zip(outputs, assignments)):
            _, count, rows, columns, _ = output.shape
            flat = output.flatten(0, 3)
            flat_index = ((assigned.image * count + assigned.anchor) * rows + assigned.row) * columns + assigned.column
            chosen = at_least_float32(flat.index_select(0, flat_index))
            used = assigned.used.to(chosen.dtype)
            used_per_image = used.new_zeros(images).index_add_(0, assigned.image, used).clamp(min=1)
            row_weights = used / used_per_image[assigned.image] / images

            cells = torch.stack([assigned.column, assigned.row], 1)
            shapes = _constant(anchors.groups[index], device)[assigned.anchor]
            giou = _giou(_decode_boxes(chosen[:, :4], cells, shapes, anchors.strides[index]), assigned)
            classes = torch.zeros_like(chosen[:, 5:]).scatter_(1, assigned.labels[:, None], 1)
            classes = F.binary_cross_entropy_with_logits(chosen[:, 5:], classes, reduction="none").mean(1)
            # If a prediction is assigned to two objects, its objectness target is the higher GIoU.
            expected = used.new_zeros(len(flat)).scatter_reduce_(0, flat_index, giou.detach() * used, "amax")
            objectness = F.binary_cross_entropy_with_logits(at_least_float32(flat[:, 4]), expected)
            box_loss = self.box_weight * ((1 - giou) * row_weights).sum()
            class_loss = self.class_weight * (classes * row_weights).sum()
            parts.append((box_loss, self.object_weights[index] * objectness, class_loss))
        totals = (as_batch_mean(torch.stack(part).sum()) for part in zip(*parts))
        return dict(zip(("box", "object", "class"), totals))


class YoloDecode(Decode):
    """Turns a YOLO's outputs into detections: per image, ``boxes``, ``scores`` and ``labels``, best first.

    Given ``(outputs, targets)`` it gives ``(detections, targets)``. One box may be found under several classes.

    Args:
        anchors: The anchors.
        score_threshold: The confidence, objectness times class probability, that a detection must exceed.
        nms_threshold: The IoU above which the lower-scoring of two boxes of one class is dropped.
        max_detections: The maximum number of detections per image.
    """

    def __init__(
        self,
        anchors: YoloAnchors,
        *,
        score_threshold: float = 0.1,
        nms_threshold: float = 0.6,
        max_detections: int = 300,
    ) -> None:
        super().__init__(score_threshold, nms_threshold, max_detections)
        self.anchors = anchors

    def _boxes_and_scores(self, outputs: Any) -> tuple[Tensor, Tensor, tuple[int, int]]:
        outputs = self.anchors._unpack(outputs)
        scores = torch.cat([at_least_float32(output[..., 5:]).flatten(1, 3) for output in outputs], 1).sigmoid_()
        scores *= torch.cat([at_least_float32(output[..., 4:5]).flatten(1, 3) for output in outputs], 1).sigmoid_()
        stride = min(self.anchors.strides)
        rows, columns = outputs[self.anchors.strides.index(stride)].shape[2:4]
        return self.anchors.decode(outputs), scores, (rows * stride, columns * stride)
