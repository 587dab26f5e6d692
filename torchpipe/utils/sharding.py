"""DTensors, and modules that ``fully_shard`` has sharded. None of this imports torch's packages for them unasked."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.utils import torch_private
from torchpipe.utils.state_dicts import is_sharded


def local_shard(tensor: Any) -> Any:
    """This rank's part of a DTensor, in the same memory, or any other tensor itself."""
    return tensor if type(tensor) in (Tensor, nn.Parameter) or not is_sharded(tensor) else tensor.detach().to_local()


def whole(tensor: Any) -> Any:
    """A DTensor as a plain tensor. All its ranks must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def on_cpu(tensor: Any) -> Any:
    """A tensor that can be pickled. A tensor-parallel layer's output is a wrapper that waits for its values."""
    return whole(tensor).to("cpu", copy=type(tensor) is not Tensor)


def mixing_with_plain_tensors(tensors: Iterable[Tensor]) -> contextlib.AbstractContextManager[None]:
    """A block in which one kernel may take these tensors together, although only some are DTensors."""
    if not any(map(is_sharded, tensors)):
        return contextlib.nullcontext()
    from torch.distributed.tensor.experimental import implicit_replication

    return implicit_replication()


def sharded_like(value: Any, target: Any) -> Any:
    """``value`` on the mesh of ``target`` and with its placements, or whole if that is a plain tensor.

    Anything that is not a tensor of the same shape stays as it is. All ranks must call this.
    """
    if not (is_sharded(value) or is_sharded(target)) or getattr(value, "shape", ()) != getattr(target, "shape", None):
        return value
    if not is_sharded(target):
        return whole(value)
    if is_sharded(value) and (value.device_mesh, value.placements) == (target.device_mesh, target.placements):
        return value
    return _distributed(whole(value), target.device_mesh, target.placements).to(target.device)


def shard_state_like_parameters(optimizer: Any) -> None:
    """Place an optimizer's loaded state as its parameters are placed. All ranks must call this."""
    for parameter, state in getattr(optimizer, "state", {}).items():
        if isinstance(parameter, Tensor) and isinstance(state, dict):
            for key, value in state.items():
                state[key] = value if key == "step" else sharded_like(value, parameter)


def _distributed(tensor: Tensor, mesh: Any, placements: Any) -> Any:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)


def fully_sharded_parts(modules: Iterable[nn.Module]) -> list[Any]:
    """The modules that were given to ``fully_shard``, each before those inside it."""
    parts = (part for module in modules for part in module.modules())
    return list(dict.fromkeys(part for part in parts if hasattr(type(part), "set_requires_gradient_sync")))


def fully_sharded_meshes(modules: Iterable[nn.Module]) -> dict[Any, Any]:
    """For the mesh of each parameter of ``fully_shard``, the part of it that ``fully_shard`` was given."""
    units = map(torch_private.fully_shard_call, fully_sharded_parts(modules))
    return {parameter.device_mesh: mesh for unit in units for parameter, mesh in unit.parameters}


def reshard(modules: Iterable[nn.Module]) -> None:
    """After a forward pass without a backward pass, ``fully_shard`` keeps whole parameters, which would go stale."""
    for part in fully_sharded_parts(modules):
        part.reshard()


def copy_of_sharded(module: nn.Module, deep_copy: Callable[[nn.Module, dict[int, Any]], nn.Module]) -> nn.Module:
    """Copy a module, which ``fully_shard`` refuses to do, and shard the copy alike. All ranks must call this.

    The parameters of one call of ``fully_shard`` are whole at a time.
    """
    parts = fully_sharded_parts([module])
    if not parts:
        return deep_copy(module, {})
    from torch.distributed.fsdp import fully_shard

    reshard([module])
    units = list({unit.modules: unit for unit in map(torch_private.fully_shard_call, reversed(parts))}.values())
    copies: dict[int, Any] = {id(parameter): parameter for unit in units for parameter, _ in unit.parameters}
    with contextlib.ExitStack() as stack:
        for part in parts:
            stack.enter_context(torch_private.without_fully_shard(part))
        copied = deep_copy(module, copies)
    twins = dict(zip(module.modules(), copied.modules(), strict=True))
    for unit in (unit for unit in units if unit.parameters):
        wholes = {parameter: _before_fully_shard(parameter, mesh) for parameter, mesh in unit.parameters}
        for table in map(torch_private.own_parameters, twins.values()):
            table.update({name: wholes[parameter] for name, parameter in table.items() if parameter in wholes})
        axes = {wholes[each]: getattr(each.placements[mesh.ndim - 1], "dim", 0) for each, mesh in unit.parameters}
        ignored = {each for part in unit.modules for each in twins[part].parameters()}.difference(axes)
        fully_shard(
            [twins[part] for part in unit.modules],
            mesh=unit.parameters[0][1],
            shard_placement_fn=lambda each, axes=axes: torch.distributed.tensor.Shard(axes[each]),  # type: ignore[misc]
            ignored_params=ignored,
            **unit.policies,
        )
    return copied


def _before_fully_shard(parameter: Any, mesh: Any) -> nn.Parameter:
    """A copy of a parameter, which is sharded only as tensor parallelism had sharded it."""
    values, others = whole(parameter.detach().to(mesh.device_type)).clone(), slice(mesh.ndim, None)
    if parameter.placements[others]:
        inner = parameter.device_mesh[parameter.device_mesh.mesh_dim_names[others]]
        values = _distributed(values, inner, parameter.placements[others])
    return nn.Parameter(values, parameter.requires_grad)
