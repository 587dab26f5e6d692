"""Several processes. Under ``torchrun`` a Loop distributes itself; these functions serve the code around it."""

from torchpipe.distributed.launching import launch
from torchpipe.distributed.ranks import main_first
from torchpipe.utils.launcher import rank, world_size

__all__ = ["launch", "main_first", "rank", "world_size"]
