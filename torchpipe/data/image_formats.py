"""Which files are images, and which of those the installed Pillow reads."""

import os
from typing import Any

from torchpipe.utils.errors import require

# Pillow registers these formats, but has no decoder for them or needs another program.
_NOT_DECODABLE = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PALM", "PDF", "WMF"}
_KNOWN_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm", ".ppm"}
    | {".tga", ".tif", ".tiff", ".webp"}
)
_OTHER_SUFFIXES = frozenset(
    {".heic", ".heif", ".hif", ".jxl", ".jxr", ".svg", ".eps", ".emf", ".wmf", ".exr", ".hdr", ".dcm", ".dicom", ".xcf"}
    | {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw"}  # cameras' raw files
)
# (offset, magic bytes, format), for formats whose decoder is a plugin or an optional part of Pillow.
_SIGNATURES = (
    (4, b"ftypavi", "AVIF"),
    (4, b"ftyphe", "HEIF"),
    (4, b"ftypmif", "HEIF"),
    (0, b"\xff\x0a", "JXL"),
    (4, b"JXL ", "JXL"),
    (8, b"WEBP", "WEBP"),
    (128, b"DICM", "DICOM"),
    (0, b"v/1\x01", "EXR"),
)


def pillow() -> Any:
    return require("PIL.Image", "images", "Reading images")


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def readable_suffixes() -> frozenset[str]:
    """The file suffixes that Pillow and its registered plugins can read."""
    registered = pillow().registered_extensions()
    return _KNOWN_SUFFIXES.union(suffix for suffix, name in registered.items() if name not in _NOT_DECODABLE)


def other_image_suffixes() -> tuple[str, ...]:
    """The suffixes of image files that neither Pillow nor a registered plugin reads."""
    return tuple(_OTHER_SUFFIXES - readable_suffixes())


def can_open(path: str) -> bool:
    """Whether Pillow recognises the file by its header. Nothing is decoded."""
    module = pillow()
    try:
        module.open(path).close()
    except (OSError, ValueError, module.DecompressionBombError):
        return False
    return True


def unsupported_format(path: str, content: bytes) -> str | None:
    """The format of a file that Pillow could not identify, if Pillow has no decoder for it."""
    names = [name for offset, start, name in _SIGNATURES if content.startswith(start, offset)]
    if not names:
        return suffix_of(path)[1:].upper() if suffix_of(path) in _OTHER_SUFFIXES else None
    if names[0] in ("AVIF", "WEBP"):
        is_there = names[0].lower() in require("PIL.features", "images", "Reading images").get_supported_modules()
    else:
        is_there = names[0] in pillow().OPEN
    return None if is_there else names[0]
