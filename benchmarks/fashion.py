"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) as tensors, for the benchmarks."""

from pathlib import Path

from torchpipe.data.idx import read_idx

ROOT = "/usr/share/datasets/fashion-mnist"  # where Debian's dataset-fashion-mnist puts it


def load(root=ROOT):
    """``(train_x, train_y), (test_x, test_y)``: float32 rows of 784 pixels from 0 to 1, and int64 labels."""
    return tuple(
        (
            read_idx(Path(root, f"{part}-images-idx3-ubyte")).flatten(1).float().div_(255),
            read_idx(Path(root, f"{part}-labels-idx1-ubyte")).long(),
        )
        for part in ("train", "t10k")
    )
