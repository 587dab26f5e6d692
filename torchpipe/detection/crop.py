"""SSD's data augmentation, on plain tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from torchpipe.detection.argument_checks import Size, height_and_width
from torchpipe.detection.boxes import checked_boxes, describe, read_entry

_PER_BOX = ("labels", "iscrowd", "area", "difficult")


class SSDCrop:
    """The SSD paper's random crop, as a transform of one ``(image, target)`` sample.

    It keeps the image whole, or takes a patch whose IoU with an object is at least 0, 0.1, 0.3, 0.5, 0.7 or 0.9.
    Objects whose centres lie in the patch are kept and clipped. torchvision's ``RandomIoUCrop`` chooses the patch,
    with torch's global generator.

    The image is a tensor ``(channels, height, width)`` or a PIL image. Of the target, ``boxes``, ``labels``,
    ``iscrowd``, ``area``, ``difficult`` and ``masks`` follow the crop; other keys pass through.

    Args:
        size: The side, or ``(height, width)``, to resize the result to.
        **options: Passed to ``RandomIoUCrop``, such as ``min_scale``.

    It suits YOLO too. Use it with a Feed's ``workers``, not ``threads``. For flips and colours, add torchvision's
    ``transforms.v2``, which need the boxes as ``tv_tensors.BoundingBoxes``.
    """

    def __init__(self, size: Size | None = None, **options: Any) -> None:
        self.crop = v2.RandomIoUCrop(**options)
        self.resize = None if size is None else v2.Resize(height_and_width("size", size))

    def __call__(self, *sample: Any) -> tuple[Any, dict[str, Any]]:
        # Feed and Compose pass the pair; a torchvision dataset's `transforms` passes two arguments.
        pair: Sequence[Any] = sample[0] if len(sample) == 1 else sample
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise ValueError(f"SSDCrop takes a pair (image, target), not {describe(pair)}.")
        image, target = pair[0], read_entry(pair[1:], 0, "targets")
        checked_boxes([target], "targets")
        before = target["boxes"]
        parts = {"boxes": tv_tensors.BoundingBoxes(before, format="XYXY", canvas_size=v2.functional.get_size(image))}
        if "masks" in target:
            parts["masks"] = tv_tensors.Mask(target["masks"])
        if len(before):
            image, parts = self.crop(image, parts)
        if self.resize is not None:
            image, parts = self.resize(image, parts)

        after = parts["boxes"].as_subclass(Tensor)
        # RandomIoUCrop marks the objects that it dropped with boxes of no area.
        kept = (after[:, 2:] > after[:, :2]).all(1)
        if "area" in target:
            growth = (after[:, 2:] - after[:, :2]).prod(1) / (before[:, 2:] - before[:, :2]).prod(1)
            target["area"] = growth * growth.new_tensor(list(map(float, target["area"])))
        for key in target.keys() & _PER_BOX:
            values = target[key]
            target[key] = values[kept] if isinstance(values, Tensor) else [v for v, on in zip(values, kept) if on]
        for key, values in parts.items():
            # A TVTensor stays a TVTensor, so that later torchvision transforms still apply to it.
            is_typed = isinstance(pair[1].get(key), tv_tensors.TVTensor)
            target[key] = tv_tensors.wrap(values[kept], like=values) if is_typed else values[kept]
        return image, target
