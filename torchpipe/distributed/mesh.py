"""The ranks as a grid of two dimensions: data-parallel ranks get different batches, and their peers share a batch."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from torchpipe.distributed import placement, ranks
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.sharding import fully_sharded_meshes
from torchpipe.utils.state_dicts import is_sharded

Grid = tuple[tuple[int, ...], ...]
"""A row for each data-parallel rank, with the ranks that share its batch."""

_REPAIR = (
    'Shard over one mesh of all ranks, such as init_device_mesh("cuda", (2, 4), mesh_dim_names=("dp", "tp")). Give '
    "fully_shard and data_parallel= all the dimensions whose ranks get different batches, and no other."
)


class Mesh:
    """This rank's place in a grid. All ranks make theirs together.

    Attributes:
        rank: The data-parallel rank.
        size: The number of data-parallel ranks.
        members: This rank's column: one rank for each batch. They hold the same part of the model.
        peers: This rank's row: the ranks that share its batch and its random numbers.
        leaders: The first rank of each row.
        has_shards: Some parameter is a DTensor.
        key: A seed that all ranks share. It is set when a pass begins.
    """

    def __init__(self, grid: Grid, has_shards: bool = False) -> None:
        own = ranks.rank()
        self.has_shards = has_shards
        self.key: int | None = None
        self.peers = next(row for row in grid if own in row)
        self.rank, self.size = grid.index(self.peers), len(grid)
        self.members = tuple(row[self.peers.index(own)] for row in grid)
        self.leaders = tuple(row[0] for row in grid)
        self._groups = _subgroups(ranks.connect(), grid) if 1 < self.size < ranks.world_size() else {}

    def group(self, members: tuple[int, ...], device: torch.device) -> Any:
        """torch's process group of ``members`` or ``peers``, for tensors on this device. None is the default group."""
        return self._groups.get(members) or (ranks.connect() if device.type == "cpu" else None)

    def spans(self, tensor: Any, members: tuple[int, ...]) -> bool:
        """Whether ``tensor`` is a DTensor that lies on all these ranks, so that torch keeps them in step."""
        return is_sharded(tensor) and _ranks_of(tensor.device_mesh).issuperset(members)


@functools.lru_cache(maxsize=8)
def _subgroups(_world: Any, grid: Grid) -> dict[tuple[int, ...], Any]:
    backend = "cpu:gloo,cuda:nccl" if placement.backend_for(torch.device("cuda")) == "nccl" else "gloo"
    return {each: dist.new_group(list(each), ranks.timeout(), backend) for each in (*grid, *zip(*grid))}


def _ranks_of(mesh: Any) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


def mesh_for(modules: Sequence[nn.Module], data_parallel: Any = None) -> Mesh:
    """The grid that the parameters are sharded over. All ranks call this, and all raise if there is none."""
    own = ranks.rank()
    of_fully_shard = fully_sharded_meshes(modules)
    parameters: list[Any] = parameters_of(*modules)
    meshes = {each.device_mesh for each in parameters if is_sharded(each)} | of_fully_shard.keys()
    columns = {_ranks_of(each) for each in (*of_fully_shard.values(), data_parallel) if each is not None}
    peers = {own}
    for mesh in meshes:
        with_own_batches = _ranks_of(of_fully_shard[mesh]) if mesh in of_fully_shard else frozenset()
        for dimension in range(mesh.ndim):
            if not with_own_batches.issuperset(along := dist.get_process_group_ranks(mesh.get_group(dimension))):
                peers.update(along)
    of_ranks = ranks.gather((peers, columns, bool(meshes)))
    all_peers, all_columns, have_shards = zip(*of_ranks)
    if data_parallel is None:
        grid = _joined(all_peers)
    else:
        grid = tuple(zip(*_joined([frozenset().union(*each) for each in all_columns])))
    _check(grid, all_peers, all_columns)
    return Mesh(grid, any(have_shards))


def _joined(sets: Sequence[Iterable[int]]) -> Grid:
    """The ranks in classes, where each of the ``sets`` lies within one class."""
    classes = {rank: frozenset([rank]) for rank in range(len(sets))}
    for each in set(map(frozenset, sets)):
        joined = frozenset().union(*(classes[rank] for rank in each))
        classes |= dict.fromkeys(joined, joined)
    return tuple(sorted(tuple(sorted(each)) for each in set(classes.values())))


def _check(grid: Grid, all_peers: Sequence[set[int]], all_columns: Sequence[set[frozenset[int]]]) -> None:
    if sum(map(len, grid)) != len(all_peers) or len(set(map(len, grid))) > 1:
        raise PipelineError("The ranks' parameters are sharded over meshes of different sizes.", _REPAIR)
    columns = list(map(frozenset, zip(*grid)))
    for row in grid:
        for rank, column in zip(row, columns):
            if others := all_peers[rank].difference(row):
                raise PipelineError(
                    f"Ranks {rank} and {min(others)} hold parts of one tensor-parallel layer, so they need the same "
                    "batch, but data_parallel= gives them different ones.",
                    _REPAIR,
                )
            for other in all_columns[rank] - {column}:
                raise PipelineError(
                    f"fully_shard averages rank {rank}'s gradients over the ranks {sorted(other)}, but the ranks that "
                    f"get different batches are {sorted(column)}.",
                    _REPAIR,
                )
