"""The ranks' copies of the weights: making them alike, and checking that they stay so."""

import hashlib
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchpipe.distributed import ranks
from torchpipe.distributed.mesh import Mesh
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.gradients import local_values
from torchpipe.utils.state_dicts import is_sharded

_SAMPLES = 64  # of each tensor, beside its norm
_TOLERANCE = 1e-4  # relative. Machines with other processors may round an optimizer's step differently.


def _pipeline_parallelism(evidence: str) -> PipelineError:
    return PipelineError(
        f"{evidence} torchpipe does not run pipeline parallelism.",
        "Build the whole model on every rank, and shard it with fully_shard or parallelize_module.",
    )


def check_no_pipeline(objects: Iterable[object]) -> None:
    for kind in map(type, objects):
        if any(base.__module__.startswith("torch.distributed.pipelining") for base in kind.__mro__):
            raise _pipeline_parallelism(f"This Loop uses a {kind.__name__}.")


def _layout(tensors: Iterable[Tensor]) -> bytes:
    shapes = [(tuple(each.shape), each.dtype) for each in tensors if not nn.parameter.is_lazy(each)]
    return hashlib.sha256(repr(shapes).encode()).digest()


def broadcast_weights(mesh: Mesh, tensors: list[Tensor], found: Mapping[str, list[Tensor]]) -> None:
    """Give all ranks rank 0's ``tensors``, and those of each module in ``found`` that all of them have."""
    layouts, named = zip(*ranks.gather((_layout(tensors), {name: _layout(each) for name, each in found.items()})))
    if len(set(layouts)) > 1:
        other = next(rank for rank, layout in enumerate(layouts) if layout != layouts[0])
        raise _pipeline_parallelism(f"The models of ranks 0 and {other} differ in their tensors' shapes or dtypes.")
    shared = [name for name, layout in named[0].items() if all(each.get(name) == layout for each in named)]
    tensors = list(dict.fromkeys([*tensors, *(each for name in shared for each in found[name])]))
    if any(map(nn.parameter.is_lazy, tensors)):
        raise PipelineError(
            "A lazy layer would draw other first weights on each rank.", "Run one batch through the model first."
        )
    if not mesh.has_shards and _first_parted(mesh, mesh.peers, tensors) is not None:
        raise PipelineError(
            "Ranks that share a batch hold different weights, none of which is a DTensor. A checkpoint would keep only "
            "the first rank's.",
            "Shard the model with parallelize_module, or give all ranks one seed. torchpipe does not run pipeline "
            "parallelism.",
        )
    broadcast(mesh, tensors)


def broadcast(mesh: Mesh, tensors: Iterable[Tensor]) -> None:
    """Overwrite each tensor, or this rank's shard of it, with that of the first rank that holds the same."""
    for tensor in tensors:
        local = local_values([tensor.detach()])[0] if is_sharded(tensor) else tensor.detach()
        groups = [
            mesh.group(members, local.device)
            for members in (mesh.members, mesh.peers)
            if len(members) > 1 and not mesh.spans(tensor, members)
        ]
        for dimension, placement in enumerate(tensor.placements if is_sharded(tensor) else ()):  # type: ignore[attr-defined]
            groups += [tensor.device_mesh.get_group(dimension)] if placement.is_replicate() else []  # type: ignore[attr-defined]
        for group in groups:
            dense = local.contiguous()
            dist.broadcast(dense, group=group, group_src=0)
            if dense.data_ptr() != local.data_ptr():
                local.copy_(dense)


def check_alike(mesh: Mesh, named: Mapping[Tensor, str], when: str) -> None:
    """Raise on all ranks if their weights have parted. ``fully_shard``'s parameters exist only once."""
    tensors = [each for each in named if not nn.parameter.is_lazy(each) and not mesh.spans(each, mesh.members)]
    for members in (mesh.members,) if mesh.has_shards else (mesh.members, mesh.peers):
        if (parted := _first_parted(mesh, members, tensors)) is not None:
            raise PipelineError(
                f"{when}, the ranks hold different values of {named[tensors[parted]]!r}.",
                "Train through tp.Backward and tp.Optimize, which average the gradients. Change weights in other ways "
                "only inside a tp.PerUpdate, and alike on all ranks. That goes for an Embedding's max_norm too.",
            )


def _first_parted(mesh: Mesh, members: tuple[int, ...], tensors: list[Tensor]) -> int | None:
    """The index of the first tensor that differs among the ``members`` of any rank."""
    if len(members) == 1 or not tensors:
        return None
    own = torch.stack([_checksum(each) for each in local_values([each.detach() for each in tensors])])
    first = own.clone()
    dist.broadcast(first, group=mesh.group(members, own.device), group_src=0)
    sizes = torch.cat([first[:, :-1].abs().amax(1, keepdim=True).expand(-1, _SAMPLES), first[:, -1:]], 1)
    differs = ((own - first).abs() > _TOLERANCE * sizes).any(1).int()
    dist.all_reduce(differs, group=ranks.connect())
    return int(differs.nonzero()[0]) if differs.any() else None


def _checksum(tensor: Tensor) -> Tensor:
    """Some of a tensor's values, and its norm."""
    if not tensor.numel() or tensor.is_meta or not tensor.is_floating_point() or tensor.itemsize == 1:
        return torch.zeros(_SAMPLES + 1, dtype=torch.float32, device="cpu")
    places = torch.arange(_SAMPLES, device=tensor.device) * (tensor.numel() - 1) // (_SAMPLES - 1)
    norm = torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
    return torch.cat([tensor.take(places).float(), norm.float()[None]]).cpu().nan_to_num(0, 0, 0)
