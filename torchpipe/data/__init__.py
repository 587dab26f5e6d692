"""Feeds, which turn data into batches, and the datasets and batch operators that go with them."""

from torchpipe.data.augment import Normalize, RandomFlip
from torchpipe.data.collate import pad_collate
from torchpipe.data.feed import Feed
from torchpipe.data.images import ImageFolder, Images
from torchpipe.data.lengths import by_length
from torchpipe.data.seeding import rng
from torchpipe.data.streams import mix, pack
from torchpipe.data.subsets import split
from torchpipe.data.windows import Windows

__all__ = [
    "Feed",
    "ImageFolder",
    "Images",
    "Normalize",
    "RandomFlip",
    "Windows",
    "by_length",
    "mix",
    "pack",
    "pad_collate",
    "rng",
    "split",
]
