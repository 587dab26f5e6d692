"""Datasets of image files. They need Pillow."""

import collections
import functools
import importlib
import io
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from torchpipe.data.collate import UnevenSamples, collate, fits_tensor, to_tensor
from torchpipe.data.image_formats import (
    can_open,
    other_image_suffixes,
    pillow,
    readable_suffixes,
    suffix_of,
    unsupported_format,
)
from torchpipe.data.table import Rows, is_array
from torchpipe.storage.files import PathLike
from torchpipe.utils import nested
from torchpipe.utils.errors import PipelineError, one_of, whole_number

_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
_BILINEAR = 2
_FEW_LEVELS = 32
_ORIENTATION = 0x0112
# Maps an EXIF orientation to the value of PIL.Image.Transpose that sets the image upright.
_UPRIGHT = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}


class Images(Dataset[Any]):
    """Image files as RGB tensors, channels first and upright.

    A sample is ``(image, target)``, or the image alone where there are no targets.

    Args:
        paths: The files.
        targets: One for each file: labels of any kind, or masks. A mask is the path of an image file, which is read
            as int64 class numbers, or an array whose last two sizes are its image's.
        size: Resize to this square or ``(height, width)``: images bilinearly, and masks to the nearest pixel.
        dtype: ``torch.uint8``, or ``torch.float32`` for values from 0 to 1 that keep all bits of 16-bit images.
        skip_unreadable: Leave out the files that Pillow cannot open, with their targets. Otherwise they are an error.

    If torchvision is installed, a sample's mask is its ``tv_tensors.Mask``, which ``transforms.v2`` move with the
    image. So are the masks that ``batch_transform`` gets. A finished batch has plain tensors.

    Greyscale, palette and CMYK become RGB, alpha is dropped, 16 bits are scaled to 8, and EXIF rotation is applied. As
    float32, a floating image keeps its values. A 16-bit or floating image that would keep at most 32 grey levels as
    uint8 is an error. For 16-bit colour that holds with either ``dtype``, since Pillow reads it as 8 bits.

    Every format that Pillow or a registered plugin reads counts; HEIC or a camera's raw file is otherwise unreadable. A
    truncated file, or one over Pillow's pixel limit, is an OSError that names it.
    """

    dtype = torch.uint8

    def __init__(
        self,
        paths: Iterable[PathLike],
        targets: Any = None,
        size: int | tuple[int, int] | None = None,
        *,
        dtype: torch.dtype = torch.uint8,
        skip_unreadable: bool = False,
    ) -> None:
        unknown = other_image_suffixes()
        # The default stays on the class, since a cache key hashes the instance's attributes.
        if one_of("dtype", dtype, torch.uint8, torch.float32) != self.dtype:
            self.dtype = dtype
        if isinstance(paths, (str, os.PathLike)):
            raise PipelineError("Images needs a list of paths. For a folder with a subfolder per class, ImageFolder.")
        self.paths = [os.fspath(path) for path in paths]
        if hasattr(targets, "to_numpy"):
            targets = targets.to_numpy()  # pandas would look rows up by label
        self.targets = targets if targets is None or is_array(targets) else list(targets)
        if self.targets is not None and len(self.targets) != len(self.paths):
            raise PipelineError(f"There are {len(self.paths)} paths and {len(self.targets)} targets. Give one each.")
        if skip_unreadable:
            rows = [row for row, path in enumerate(self.paths) if suffix_of(path) not in unknown and can_open(path)]
            self.paths = [self.paths[row] for row in rows]
            if (kept := self.targets) is not None:
                self.targets = [kept[row] for row in rows] if isinstance(kept, list) else kept[rows]
        elif others := [path for path in self.paths if path.lower().endswith(unknown)]:
            counts = sorted(collections.Counter(map(suffix_of, others)).items())
            raise PipelineError(
                f"Pillow cannot read {len(others)} image files, such as {others[0]}: "
                f"{', '.join(f'{count} {suffix}' for suffix, count in counts)}.",
                "Convert them, register a plugin such as pillow-heif, or leave them out with skip_unreadable=True.",
            )
        sides = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
        self.size = None if size is None else (whole_number("size", sides[0]), whole_number("size", sides[1]))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        image, target = self._read(index)
        pixels = self._empty(3, image.height, image.width)
        _write_planes(image, pixels)
        return torch.from_numpy(pixels) if self.targets is None else with_masks((torch.from_numpy(pixels), target))

    def _empty(self, *shape: int) -> NDArray[Any]:
        return np.empty(shape, np.uint8 if self.dtype == torch.uint8 else np.float32)

    def _gatherer(self) -> Callable[[Rows], Any]:
        return self._batch

    def _batch(self, rows: Rows) -> Any:
        """Decode straight into the batch, which saves a copy and the memory for it."""
        indices, targets = rows.tolist(), []
        for number, index in enumerate(indices):
            try:
                image, target = self._read(index)
            except Exception as error:
                error.add_note(f"While loading sample {index} of {type(self).__name__}.")
                raise
            if not number:
                batch = self._empty(len(indices), 3, image.height, image.width)
            elif batch.shape[2:] != (image.height, image.width):
                raise UnevenSamples(
                    f"{self.paths[indices[0]]} is {batch.shape[2]} high and {batch.shape[3]} wide, but "
                    f"{self.paths[index]} is {image.height} and {image.width}. Give {type(self).__name__} a size=."
                )
            _write_planes(image, batch[number])
            targets.append(target)
        return torch.from_numpy(batch) if self.targets is None else (torch.from_numpy(batch), collate(targets))

    def _read(self, index: int) -> tuple[Any, Any]:
        path, target = self.paths[index], None if self.targets is None else self.targets[index]
        is_mask_file = isinstance(target, (str, os.PathLike)) and _is_image_name(os.fspath(target))
        image, shape, transpose = _load(path, self.size)
        if is_mask_file:
            target = _load_mask(str(target), shape, transpose, resized=self.size is not None)
        if _is_high_depth(image):
            image = _as_bytes(image, path) if self.dtype == torch.uint8 else _as_floats(image)
        elif image.mode != "RGB":
            image = (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")
        if self.size is not None:
            image = image if image.size == self.size[::-1] else image.resize(self.size[::-1], _BILINEAR)
            if is_mask_file or (is_array(target) and tuple(np.shape(target)[-2:]) == shape):  # type: ignore[arg-type]
                target = _nearest(target, self.size)
        return image, target


def with_masks(data: Any) -> Any:
    """An ``(image, target)``, or a batch of them, in which a target of the image's height and width is a Mask."""
    if type(data) is not tuple or len(data) != 2:
        return data
    image, target = data
    shape = getattr(image, "shape", ())
    is_numeric = isinstance(target, torch.Tensor) or (isinstance(target, np.ndarray) and fits_tensor(target.dtype))
    if not (is_numeric and target.ndim >= len(shape) - 1 >= 2 and target.shape[-2:] == shape[-2:]):
        return data
    return image, (target if isinstance(target, torch.Tensor) else to_tensor(target)).clone().as_subclass(_mask_class())


def without_masks(data: Any) -> Any:
    return nested.map_tensors(lambda t: t.as_subclass(torch.Tensor) if type(t).__name__ == "Mask" else t, data)


@functools.cache
def _mask_class() -> Any:
    try:
        return importlib.import_module("torchvision.tv_tensors").Mask
    except Exception:  # missing, or built for another torch
        return torch.Tensor


class ImageFolder(Images):
    """A folder with one subfolder of images for each class. A sample is ``(image, class number)``.

    Subfolders are searched to any depth. Hidden files and folders, and files of other kinds, are skipped.

    Args:
        root: The folder.
        size: As for :class:`Images`.
        classes: The names in the order of their numbers, such as those of the training folder. One may have no
            subfolder here. The default is the subfolders' names, sorted.
        dtype: As for :class:`Images`.
        skip_unreadable: As for :class:`Images`.

    Attributes:
        classes: The names. A class's number is its index in this list.
        paths: The files, sorted within each class.
        targets: Their class numbers.

    A Loop refuses two datasets that give one class different numbers, if they share at least half of the shorter list
    of ``classes``. Where that is meant, set one dataset's ``classes`` to None.
    """

    def __init__(
        self,
        root: PathLike,
        size: int | tuple[int, int] | None = None,
        *,
        classes: Iterable[str] | None = None,
        dtype: torch.dtype = torch.uint8,
        skip_unreadable: bool = False,
    ) -> None:
        folder = Path(root).expanduser()
        present = sorted(entry.name for entry in folder.iterdir() if entry.is_dir() and _is_content(entry.name))
        self.classes = present if classes is None else _class_names(classes)
        suffixes = readable_suffixes().union(other_image_suffixes())
        numbers = {name: number for number, name in enumerate(self.classes)}
        files = [(path, name) for name in present for path in _find(folder / name, set())]
        found = [(path, name) for path, name in files if suffix_of(path) in suffixes]
        if unknown := sorted({name for _, name in found} - numbers.keys()):
            raise PipelineError(
                f"{folder} has images under {unknown[0]!r}, which is not among classes=.",
                "Add it to the classes of all your folders, or move it away.",
            )
        if not found:
            raise PipelineError(
                f"{folder} has no subfolder with images in it.",
                "ImageFolder needs one for each class, such as cats/1.jpg. For images without classes, "
                "write Images(paths).",
            )
        paths, targets = [path for path, _ in found], [numbers[name] for _, name in found]
        super().__init__(paths, targets, size, dtype=dtype, skip_unreadable=skip_unreadable)


def _class_names(classes: Any) -> list[str]:
    names = list(classes) if isinstance(classes, Iterable) and not isinstance(classes, (str, set)) else [None]
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise PipelineError(
            f"classes= must be a list of different names, not {classes!r:.200}.",
            "Write classes=train.classes, or list the subfolders in the order of their numbers.",
        )
    return [str(name) for name in names]


def _is_content(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


def _is_image_name(name: str) -> bool:
    return "." in name and suffix_of(name) in readable_suffixes()


def _find(folder: PathLike, ancestors: set[str]) -> Iterable[str]:
    if (real := os.path.realpath(folder)) in ancestors:  # a symlink to one of its own parents
        return
    with os.scandir(folder) as entries:
        listed = sorted((entry for entry in entries if _is_content(entry.name)), key=lambda entry: entry.name)
    for entry in listed:
        if entry.is_dir():
            yield from _find(entry.path, ancestors | {real})
        else:
            yield entry.path


def _load(path: str, size: tuple[int, int] | None) -> tuple[Any, tuple[int, int], int | None]:
    """The upright image, its full height and width, and the transposition that set it upright."""
    module = pillow()
    # One read, because a thread must wait for the GIL again after each system call.
    with open(path, "rb", buffering=0) as file:
        content = io.BytesIO(file.read())
    try:
        image = module.open(content)
        stored = image.size
        if module.MAX_IMAGE_PIXELS is not None and stored[0] * stored[1] > module.MAX_IMAGE_PIXELS:
            raise module.DecompressionBombError
        # A large JPEG decodes several times faster at a reduced scale. Twice the final size loses nothing visible.
        reduced = size is not None and image.draft(None, (2 * max(size),) * 2) is not None
        # Pillow keeps only the upper 8 bits of 16-bit colour, and only its decoder's raw mode shows that.
        loses_bits = image.format != "JPEG" and not _is_high_depth(image) and re.search(";16[BLN]", str(image.tile))
        image.load()
        untagged = image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info
        transpose = None if untagged else _UPRIGHT.get(image.getexif().get(_ORIENTATION))
    except MemoryError:
        raise
    except module.UnidentifiedImageError:
        if (name := unsupported_format(path, content.getvalue())) is not None:
            raise OSError(
                f"{path} is in the format {name}, which this Pillow cannot read. Convert it, or install a plugin."
            ) from None
        raise OSError(f"{path} is damaged or is not an image. Replace it or leave it out.") from None
    except (module.DecompressionBombError, module.DecompressionBombWarning):
        raise OSError(
            f"{path} has more pixels than Pillow's limit of {module.MAX_IMAGE_PIXELS}. "
            "If you trust the file, raise PIL.Image.MAX_IMAGE_PIXELS."
        ) from None
    except Exception as error:
        raise OSError(f"{path} is damaged ({error}). Replace it or leave it out.") from error
    if loses_bits and 0 < np.asarray(image.convert("RGB")).max() < _FEW_LEVELS:
        raise PipelineError(
            f"Pillow reads only 8 of the 16 bits of each colour, which leaves {path} at most {_FEW_LEVELS} levels.",
            "Scale the file to its full range, or load it with another library, in a Feed's transform=.",
        )
    width, height = stored if reduced else image.size
    shape = (width, height) if transpose in (2, 4, 5, 6) else (height, width)
    return image if transpose is None else image.transpose(transpose), shape, transpose


def _is_high_depth(image: Any) -> bool:
    """Whether the image has more than 8 bits per pixel value."""
    return bool(image.mode == "F" or image.mode.startswith("I"))


def _as_floats(image: Any) -> Any:
    values = np.asarray(image).astype(np.float32)
    return image if image.mode == "F" else pillow().fromarray(values / 65535)


def _as_bytes(image: Any, path: str) -> Any:
    """Scale a high-depth image to 8 bits. Pillow's own conversion would clip at 255."""
    values = np.asarray(image)
    top = 1.0 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= top:
        raise OSError(
            f"{path} has values outside 0 to {top}, so its scale is unknown. "
            "Give dtype=torch.float32, and scale it in a transform."
        )
    scaled = (np.rint(values * 255) if image.mode == "F" else values >> 8).astype(np.uint8)
    levels = int(scaled.max()) - int(scaled.min()) + 1
    if levels <= _FEW_LEVELS and len(np.unique(values)) > levels:
        raise PipelineError(
            f"{path} has 16 bits or more, and uses so little of that range that uint8 would keep {levels} grey levels.",
            "Give Images or ImageFolder dtype=torch.float32 to keep them all.",
        )
    return pillow().fromarray(scaled).convert("RGB")


def _write_planes(image: Any, out: NDArray[Any]) -> None:
    if image.mode == "F":
        out[:] = np.asarray(image)
        return
    for plane, band in zip(out, "RGB"):
        plane.reshape(-1)[:] = np.frombuffer(image.tobytes("raw", band), np.uint8)
    if out.dtype != np.uint8:
        out /= 255


def _load_mask(path: str, shape: tuple[int, int], transpose: int | None, *, resized: bool) -> torch.Tensor:
    mask, own_shape, own_transpose = _load(path, None)
    if own_shape != shape and own_shape == shape[::-1] and own_transpose is None and transpose is not None:
        mask = mask.transpose(transpose)  # the mask was drawn on the image before its EXIF rotation
    elif own_shape != shape and not resized:
        raise ValueError(f"The mask {path} has the shape {own_shape}, and its image {shape}. Give a size= for both.")
    values = np.asarray(mask) != 0 if mask.mode == "1" else np.asarray(mask)  # a palette's indices, not its colours
    if values.ndim == 3:
        colours = values[..., : 1 if mask.mode in ("LA", "PA") else 3]
        values = colours[..., 0] if (colours == colours[..., :1]).all() else colours.transpose(2, 0, 1)
    return to_tensor(values.astype(np.float32 if mask.mode == "F" else np.int64))


def _nearest(mask: Any, size: tuple[int, int]) -> Any:
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(mask.shape[-2:], size))
    return mask[..., rows[:, None], columns]
