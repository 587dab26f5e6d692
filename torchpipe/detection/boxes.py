"""Collate, validate and flatten the boxes of a batch, in which each image has its own number of boxes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

PerImage = Sequence[Mapping[str, Any]]

_DTYPES = {"boxes": torch.float32, "labels": torch.int64, "scores": torch.float32, "iscrowd": torch.int64}


class FlatBoxes(NamedTuple):
    """The boxes of a whole batch, one row each. ``image`` is a row's image index, ``counts`` the boxes per image."""

    boxes: Tensor
    labels: Tensor
    crowd: Tensor
    scores: Tensor
    image: Tensor
    counts: list[int]

    def learnable(self) -> Tensor:
        """A mask of the rows to train on: all but crowd annotations and boxes with no area."""
        return ~self.crowd & (self.boxes[:, 2:] > self.boxes[:, :2]).all(1)


class _Checked(list[dict[str, Any]]):
    """Targets that were validated on the CPU, so that a loss needs no host sync to validate them again.

    The result is recorded as the list's type, because the type survives pickling, pinning and moving to a device.
    """

    min_label = 0


class _CheckedFromOne(_Checked):
    """Checked targets without the label 0, which an SSD would silently learn as background."""

    min_label = 1


def collate(samples: Sequence[Any]) -> tuple[Tensor | list[Tensor], list[dict[str, Any]]]:
    """Batch ``(image, target)`` samples, for ``Feed(collate=...)`` or ``DataLoader(collate_fn=...)``.

    Images are stacked if they have the same shape, and stay a list otherwise. Targets become one mapping per image.
    Their ``boxes``, ``labels`` and ``iscrowd`` become tensors and are checked. Other keys pass through.

    Crowds, marked by ``iscrowd``, and boxes without area are not learned. An image may have no objects. An inverted or
    non-finite box is a ValueError that names the image, by its ``image_id`` if it has one.

    Checking here saves the loss one host sync for each batch. In return, on a GPU, later changes to the boxes go
    unchecked, and too high a label fails with PyTorch's own error. Decoding and mAP always sync, so keep them out of
    the training chain.
    """
    images, given = [], []
    for index, sample in enumerate(samples):
        if not isinstance(sample, (tuple, list)) or len(sample) != 2:
            raise ValueError(f"Sample {index} of the batch must be a pair (image, target), not {describe(sample)}.")
        if not isinstance(sample[0], (Tensor, np.ndarray)):
            raise ValueError(
                f"Image {index} of the batch is {describe(sample[0])}. "
                "Make it a tensor in the transform, with torchvision.transforms.v2.ToImage() for example."
            )
        images.append(_as_tensor(sample[0]))
        given.append(sample[1])
    targets = [read_entry(given, index, "targets") for index in range(len(given))]
    objects = checked_boxes(targets, "targets")
    if (objects.labels >= 0).all():
        targets = _CheckedFromOne(targets) if objects.labels.all() else _Checked(targets)
    return torch.stack(images) if len({image.shape for image in images}) == 1 else images, targets


def describe(value: Any) -> str:
    """Describe a value's type and size, for an error message."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a mapping with the keys {list(value)}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, (tuple, list)) else "")


def _entry_name(entries: PerImage, index: int, role: str) -> str:
    name = f"the {role} of image {index} of the batch"
    if isinstance(entries[index], Mapping) and (known := entries[index].get("image_id")) is not None:
        name += f" (image_id {known.tolist() if isinstance(known, (Tensor, np.ndarray, np.generic)) else known!r})"
    return name


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value if type(value) is Tensor else value.as_subclass(Tensor)
    # Copy, because torch accepts neither negative strides nor read-only arrays.
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else torch.as_tensor(value)


def read_entry(entries: PerImage, index: int, role: str, needs: Sequence[str] = ("boxes", "labels")) -> dict[str, Any]:
    """Return one image's mapping with its known fields as tensors. Shapes and dtypes are checked, but values are not.

    ``role`` names the entries in error messages, such as "targets".
    """

    def invalid(text: str) -> ValueError:
        return ValueError(f"In {_entry_name(entries, index, role)}, {text}")

    entry = entries[index]
    # This is how torchvision's COCO wrapper represents an image with no objects.
    if isinstance(entry, Mapping) and entry.keys() <= {"image_id"}:
        entry = {**entry, **dict.fromkeys(needs, ())}
    if not isinstance(entry, Mapping) or any(key not in entry for key in needs):
        raise invalid(f"there must be a mapping with the keys {list(needs)}, not {describe(entry)}.")
    if (layout := getattr(entry["boxes"], "format", None)) is not None and getattr(layout, "name", "XYXY") != "XYXY":
        raise invalid(f'the boxes are {layout.name}. Add v2.ConvertBoundingBoxFormat("XYXY") to the transform.')
    result = dict(entry)
    for key, dtype in _DTYPES.items():
        if key not in entry:
            continue
        try:
            value = _as_tensor(entry[key])
        except (TypeError, ValueError, RuntimeError) as error:
            raise invalid(f"{key} must be a tensor, an array or a list of numbers: {error}") from error
        if not value.numel():
            value = value.new_zeros((0, 4) if key == "boxes" else 0, dtype=dtype)
        if key == "boxes":
            if value.ndim != 2 or value.shape[1] != 4:
                raise invalid(f"boxes must have one row (left, top, right, bottom) per box, but is {describe(value)}.")
        elif value.shape != result["boxes"].shape[:1]:
            raise invalid(f"there are {len(result['boxes'])} boxes, but {key} is {describe(value)}. Give one per box.")
        if key == "labels" and value.is_floating_point():
            raise invalid(f"labels must be integers, not {value.dtype}. Convert them with .long().")
        is_wide_enough = value.dtype == dtype or (value.dtype == torch.float64 and dtype.is_floating_point)
        result[key] = value if is_wide_enough else value.to(dtype)
    return result


def checked_boxes(
    entries: PerImage, role: str, labels: range | None = None, device: torch.device | None = None, scored: bool = False
) -> FlatBoxes:
    """Concatenate one mapping per image into flat tensors, on ``device`` if given, and validate them."""
    if not isinstance(entries, (tuple, list)):
        repair = "Batch them with detection.collate." if role == "targets" else "Put SSDDecode or YoloDecode first."
        raise ValueError(f"The {role} must be a list with one mapping per image, not {describe(entries)}. {repair}")
    needs = ("boxes", "labels", "scores") if scored else ("boxes", "labels")
    images = [read_entry(entries, index, role, needs) for index in range(len(entries))]
    counts = [image["boxes"].shape[0] for image in images]
    filled = list(itertools.compress(images, counts))

    def column(key: str) -> Tensor:
        if not any(key in image for image in filled):
            return torch.zeros((0, 4) if key == "boxes" else sum(counts), dtype=_DTYPES[key], device=device)
        flat = torch.cat([image[key] if key in image else torch.zeros_like(image["labels"]) for image in filled])
        return flat.detach().to(device=device)

    boxes = column("boxes")
    device = boxes.device
    image = torch.from_numpy(np.repeat(np.arange(len(counts)), counts)).to(device, non_blocking=True)
    objects = FlatBoxes(boxes, column("labels"), column("iscrowd") != 0, column("scores"), image, counts)
    is_checked = isinstance(entries, _Checked) and entries.min_label >= (0 if labels is None else labels.start)
    if boxes.is_cpu or not is_checked:
        _check_values(objects, entries, role, labels)
    return objects


def _check_values(objects: FlatBoxes, entries: PerImage, role: str, labels: range | None) -> None:
    """Raise for the first box that is inverted or not finite, has a NaN score, or has a label outside ``labels``."""
    boxes = objects.boxes
    sides = boxes[:, 2:] - boxes[:, :2]
    finite, is_ordered, scored = sides.isfinite().all(1), (sides >= 0).all(1), ~objects.scores.isnan()
    good = finite & is_ordered & scored
    if labels is not None:
        good &= (objects.labels >= labels.start) & (objects.labels < labels.stop)
    if good.all():
        return
    row = int((~good).nonzero()[0])
    index = int(objects.image[row])
    box = f"In {_entry_name(entries, index, role)}, box {row - sum(objects.counts[:index])}"
    if not finite[row]:
        raise ValueError(f"{box} is not finite: {boxes[row].tolist()}. Repair or drop it.")
    if not is_ordered[row]:
        raise ValueError(
            f"{box} is inverted: {boxes[row].tolist()}. Boxes are (left, top, right, bottom); "
            "torchvision.ops.box_convert converts other formats."
        )
    if labels is None or not scored[row]:
        raise ValueError(f"{box} has a score of NaN, so it cannot be ranked. Repair or drop it.")
    label = int(objects.labels[row])
    repair = (
        "Raise num_classes." if label > 0 else "Label 0 is SSD's background: add 1." if label == 0 else "Repair it."
    )
    raise ValueError(f"{box} has the label {label}, but labels go from {labels.start} to {labels.stop - 1}. {repair}")


def checked_targets(targets: PerImage, images: int, device: torch.device, labels: range) -> FlatBoxes:
    """Flatten and validate a loss's targets. ``images`` is the batch size of the model's outputs."""
    objects = checked_boxes(targets, "targets", labels, device)
    if len(targets) != images:
        raise ValueError(f"The model gave outputs for {images} images, but there are targets for {len(targets)}.")
    return objects
