"""Reading IDX, the file format of MNIST and Fashion-MNIST."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import torch

from torchpipe.base.files import PathLike

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: PathLike) -> torch.Tensor:
    """The array in an IDX file, gzipped or not. Where ``path`` is missing, ``path.gz`` is read."""
    file = Path(path)
    if not file.exists() and Path(f"{file}.gz").exists():
        file = Path(f"{file}.gz")
    content = file.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{file} is damaged ({error}). Download it again.") from error
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _DTYPES or len(content) < 4 + 4 * content[3]:
        raise ValueError(f"{file} is not an IDX file.")
    dtype, start = np.dtype(_DTYPES[content[2]]), 4 + 4 * content[3]
    shape = struct.unpack(f">{content[3]}I", content[4:start])
    if len(content) - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{file} is damaged: its size does not fit its shape, {shape}. Download it again.")
    return torch.from_numpy(np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("=")))
