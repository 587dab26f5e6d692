"""Distributed training. Under ``torchrun`` a Loop distributes itself; these functions are for the code around it."""

from torchpipe.distributed.gathering import gather
from torchpipe.distributed.launching import launch
from torchpipe.distributed.ranks import main_first, rank
from torchpipe.utils.launcher import size_for_users as world_size

__all__ = ["gather", "launch", "main_first", "rank", "world_size"]
