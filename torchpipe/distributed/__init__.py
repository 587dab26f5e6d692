"""Distributed training. Under ``torchrun`` a Loop distributes itself; these functions are for the code around it."""

from torchpipe.distributed.launching import launch
from torchpipe.distributed.ranks import main_first, rank, world_size

__all__ = ["launch", "main_first", "rank", "world_size"]
