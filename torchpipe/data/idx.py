"""Reading IDX, the file format of MNIST and Fashion-MNIST."""

import gzip
import io
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import torch

from torchpipe.storage.files import PathLike

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_BYTES = 1 << 30


def read_idx(path: PathLike) -> torch.Tensor:
    """The array in an IDX file, gzipped or not. Where ``path`` is missing, ``path.gz`` is read."""
    file = Path(path)
    if not file.exists() and Path(f"{file}.gz").exists():
        file = Path(f"{file}.gz")
    with file.open("rb") as raw:
        is_gzipped = raw.peek(2).startswith(b"\x1f\x8b")
        try:
            return _read(gzip.GzipFile(fileobj=raw) if is_gzipped else raw, file)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{file} is damaged ({error}). Download it again.") from error


def _read(stream: io.BufferedIOBase, file: Path) -> torch.Tensor:
    """Read the header first, so that no more is decompressed than the header declares."""
    head = stream.read(4)
    is_idx = len(head) == 4 and head[:2] == b"\0\0" and head[2] in _DTYPES
    if not is_idx or len(sizes := stream.read(4 * head[3])) < 4 * head[3]:
        raise ValueError(f"{file} is not an IDX file.")
    dtype = np.dtype(_DTYPES[head[2]])
    shape = struct.unpack(f">{head[3]}I", sizes)
    size = math.prod(shape) * dtype.itemsize
    if size > _MAX_BYTES:
        raise ValueError(
            f"{file} has the shape {shape}, which takes {size:,} bytes, and the limit is 1 GiB. "
            "If it is not damaged, unpack it and open it with numpy.memmap."
        )
    content = stream.read(size + 1)
    if len(content) != size:
        raise ValueError(f"{file} is damaged: its size does not fit its shape, {shape}. Download it again.")
    return torch.from_numpy(np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("=")))
