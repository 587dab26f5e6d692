"""Lists of parameters and gradients: finding them, and their norms and products in few calls into torch."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchpipe.utils.sharding import local_shard
from torchpipe.utils.state_dicts import is_sharded
from torchpipe.utils.torch_private import foreach


def parameters_of(*holders: Any) -> list[Tensor]:
    """The parameters of optimizers or modules, each once."""
    found: list[Tensor] = []
    for holder in holders:
        if hasattr(holder, "param_groups"):
            for group in holder.param_groups:
                found += group["params"]
        else:
            found += holder.parameters()
    return found if len(holders) == 1 else list(dict.fromkeys(found))


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


def local_values(tensors: list[Any]) -> list[Tensor]:
    """The dense values that this process holds of each tensor, which may be sparse or sharded."""
    return [each if type(each) is Tensor and not each.is_sparse else _local_values(each) for each in tensors]


def _local_values(tensor: Any) -> Any:
    return tensor.coalesce().values() if tensor.is_sparse else tensor.to_local() if is_sharded(tensor) else tensor


def _norms(tensors: list[Tensor]) -> list[Tensor]:
    if any(each.requires_grad or each.dtype is torch.float16 for each in tensors):
        tensors = [each.detach() for each in tensors]
        return [
            torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in tensors
        ]
    norms: list[Tensor] = foreach("norm", tensors)
    return norms


def read_norm(tensors: list[Tensor]) -> float:
    """``whole_norm`` as a number, up to rounding. On the CPU, each tensor's product with itself is faster."""
    squares = 0.0
    for each in tensors:
        if type(each) is not Tensor or not each.is_cpu or each.layout is not torch.strided:
            return whole_norm(tensors).item()
        if each.dtype is torch.float32 and each.is_contiguous():
            squares += (flat := each.view(-1)).dot(flat).item()
        else:
            squares += (norm := _norms([each])[0].item()) * norm
    return math.sqrt(squares)


def whole_norm(tensors: list[Any]) -> Tensor:
    """The norm of any mix of dense, sparse and sharded tensors, joined. All ranks that hold shards must call this."""
    by_groups: dict[tuple[Any, ...], list[Tensor]] = {}
    for tensor in tensors:
        placements = enumerate(tensor.placements if is_sharded(tensor) else ())
        groups = [tensor.device_mesh.get_group(axis) for axis, each in placements if not each.is_replicate()]
        by_groups.setdefault((tensor.device_mesh.device_type if groups else None, *groups), []).append(tensor)
    norms = []
    for (device, *groups), members in by_groups.items():
        norm = total_norm(local_values(members))
        if groups:
            square = norm.to(device, torch.promote_types(norm.dtype, torch.float32)).square()
            for group in groups:
                torch.distributed.all_reduce(square, group=group)
            norm = square.sqrt()
        norms.append(norm)
    return norms[0] if len(norms) == 1 else total_norm(norms or [torch.zeros(())])


def total_norm(tensors: list[Tensor]) -> Tensor:
    """The norm of dense tensors, joined. It is that of ``get_total_norm``, but does not overflow in float16."""
    norms = _norms(tensors)
    if len(set(map(Tensor.get_device, norms))) > 1:
        norms = [each.to(norms[0].device) for each in norms]
    norm: Tensor = torch.linalg.vector_norm(torch.stack(norms))
    return norm


def multiply(gradients: list[Tensor], factor: float | Tensor) -> None:
    """Multiply in place. A tensor ``factor`` may lie on another device."""
    are_alike = all(type(each) is Tensor and not each.is_sparse and each.dtype is torch.float32 for each in gradients)
    if gradients and are_alike and isinstance(factor, Tensor) and all(g.device == factor.device for g in gradients):
        foreach("mul_", gradients, factor.float())
        return
    for gradient in map(local_shard, gradients):
        gradient.mul_(factor.to(gradient.device) if isinstance(factor, Tensor) else factor)
