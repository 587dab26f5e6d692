"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) as tensors, for the benchmarks."""

from pathlib import Path

import torch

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


def generated(counts=(20_000, 2_000)):
    """The same form with no files: a random template for each of ten classes, under noise."""
    generator = torch.Generator().manual_seed(0)
    templates = torch.rand(10, 784, generator=generator)
    labels = [torch.randint(10, (count,), generator=generator) for count in counts]
    return tuple((torch.rand(len(y), 784, generator=generator).lerp_(templates[y], 0.2), y) for y in labels)
