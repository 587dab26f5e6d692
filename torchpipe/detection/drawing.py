"""Draw detections and ground-truth boxes on images."""

import colorsys
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torchvision.utils import draw_bounding_boxes, make_grid

from torchpipe.core.context import context
from torchpipe.detection.argument_checks import fraction
from torchpipe.detection.boxes import PerImage, checked_boxes, describe, read_entry
from torchpipe.loggers.media import to_image
from torchpipe.models.class_indices import Names, names_by_index
from torchpipe.ops.accumulators import Accumulator
from torchpipe.utils import nested
from torchpipe.utils.errors import whole_number

# Smaller images are enlarged, or the captions would cover them.
_MIN_SIDE = 192


def draw_boxes(
    images: Tensor | Sequence[Tensor],
    detections: PerImage,
    targets: PerImage | None = None,
    *,
    names: Names | None = None,
    score_threshold: float = 0.3,
) -> Tensor:
    """Draw ``images`` with their boxes in a grid, and return it as a uint8 tensor ``(3, height, width)``.

    Args:
        images: A batch or list of grey or RGB images, channels first. Floats outside 0 to 1 are rescaled to fit.
        detections: For each image, boxes to draw in their class's colour with a caption. Scores are optional.
        targets: For each image, boxes to draw thin and white.
        names: The classes' names, as a list indexed by label or a mapping.
        score_threshold: Detections that score less are left out.
    """
    known = names_by_index("names", () if names is None else names)
    score_threshold = fraction("score_threshold", score_threshold)
    targets = [{}] * len(images) if targets is None else targets
    for role, entries in (("detections", detections), ("targets", targets)):
        checked_boxes(entries, role)
        if not len(entries) or len(entries) != len(images):
            raise ValueError(f"There are {len(images)} images to draw on, and {role} for {len(entries)}.")
    tiles = []
    for index, image in enumerate(images):
        tile, zoom = _to_rgb_canvas(image, index)
        if len(true_boxes := read_entry(targets, index, "targets")["boxes"]):
            tile = draw_bounding_boxes(tile, true_boxes.detach().cpu() * zoom, colors="white")
        found = read_entry(detections, index, "detections")
        labels = found["labels"].tolist()
        scores = found["scores"].tolist() if "scores" in found else [math.inf] * len(labels)
        # The highest scores are drawn last, on top.
        rows = sorted((row for row, score in enumerate(scores) if score >= score_threshold), key=scores.__getitem__)
        if rows:
            captions = [str(known.get(labels[row], labels[row])) for row in rows]
            if "scores" in found:
                captions = [f"{caption}: {scores[row]:.0%}" for caption, row in zip(captions, rows)]
            boxes, colors = found["boxes"].detach().cpu()[rows] * zoom, [_color(labels[row]) for row in rows]
            tile = draw_bounding_boxes(tile, boxes, captions, colors, width=2, fill_labels=True)
        tiles.append(tile)
    height, width = (max(tile.shape[axis] for tile in tiles) for axis in (1, 2))
    tiles = [F.pad(tile, (0, width - tile.shape[2], 0, height - tile.shape[1])) for tile in tiles]
    grid: Tensor = make_grid(tiles, nrow=max(4, math.ceil(math.sqrt(len(tiles)))), pad_value=128)
    return grid


def _to_rgb_canvas(image: Any, index: int) -> tuple[Tensor, int]:
    """Return the image as uint8 RGB on the CPU, and the factor by which it was enlarged."""
    if not isinstance(image, Tensor) or image.ndim != 3 or len(image) not in (1, 3) or not image.numel():
        raise ValueError(f"Image {index} must be a tensor (1 or 3, height, width) to draw on, not {describe(image)}.")
    zoom = math.ceil(_MIN_SIDE / max(image.shape[1:]))
    return to_image(image.as_subclass(Tensor)).repeat_interleave(zoom, 1).repeat_interleave(zoom, 2), zoom


def _color(label: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep the hues of consecutive labels far apart.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.6, 1))


class DrawBoxes(Accumulator):
    """Draws an epoch's first images with their boxes, and emits one picture for ``Log(kind="image")``.

    It takes ``detections`` or ``(detections, targets)``. The images are the first image tensors in the Step's batch.

    Args:
        count: How many images to draw.
        names: The classes' names, as a list indexed by label or a mapping.
        score_threshold: Detections that score less are left out.
    """

    def __init__(self, count: int = 8, *, names: Names | None = None, score_threshold: float = 0.3) -> None:
        super().__init__()
        self.count = whole_number("count", count)
        self.names = names_by_index("names", () if names is None else names)
        self.score_threshold = fraction("score_threshold", score_threshold)

    def reset(self) -> None:
        # For each image: its (batch, rank), its pixels, its detections and its targets.
        self.kept: list[tuple[tuple[int, int], Tensor, dict[str, Tensor], dict[str, Tensor]]] = []

    def forward(self, data: Any) -> None:
        if len(self.kept) >= self.count:
            return
        is_pair = isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], Mapping)
        detections, targets = data if is_pair else (data, None)
        checked_boxes(detections, "detections")
        checked_boxes([] if targets is None else targets, "targets")
        now = context()
        images = _images(now.sample, len(detections))
        for index in range(min(len(detections), self.count - len(self.kept))):
            found = _copy_for_drawing(read_entry(detections, index, "detections"))
            truth = {} if targets is None else _copy_for_drawing(read_entry(targets, index, "targets"))
            self.kept.append(((now.batch, now.rank), images[index].detach().to("cpu", copy=True), found, truth))

    def merge(self, other: "DrawBoxes") -> None:
        self.kept = sorted(self.kept + other.kept, key=lambda entry: entry[0])[: self.count]

    def calculate(self) -> Tensor:
        _, images, detections, targets = zip(*self.kept)
        return draw_boxes(images, detections, targets, names=self.names, score_threshold=self.score_threshold)


def _copy_for_drawing(entry: dict[str, Any]) -> dict[str, Tensor]:
    """Copy the drawn fields to the CPU. Other keys may hold objects that a checkpoint cannot store."""
    return {key: entry[key].to("cpu", copy=True) for key in ("boxes", "labels", "scores") if key in entry}


def _images(sample: Any, count: int) -> Any:
    """Find ``count`` images in the Step's batch, either as one 4-D tensor or as a list of 3-D tensors."""
    pictures = [tensor.as_subclass(Tensor) for tensor in nested.tensors(sample) if tensor.ndim >= 3]
    images = pictures[0] if pictures and pictures[0].ndim == 4 else pictures[:count]
    if len(images) != count:
        raise ValueError(
            f"DrawBoxes found no batch of {count} images in the Step's input. "
            "Put it after a Step whose batch is (images, targets), or call draw_boxes(images, detections) yourself."
        )
    return images
