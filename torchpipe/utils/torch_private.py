"""Accessors for private names of torch that have been stable for years and have no public equivalent.

No private name is looked up on import, so a name that torch removes breaks only the feature that uses it.
The tables of a module are returned as they are, not copied: writing to a table changes the module.
In a scripted module they are not dicts, but they have `items`, `values`, `in` and indexing.
"""

import contextlib
import datetime
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

COMPILED_CHILD = "_orig_mod"
"""The name of the original module inside the wrapper that ``torch.compile`` returns."""

DCP_METADATA_GLOBALS = {("torch", "Size"), ("torch.serialization", "_get_layout"), ("collections", "OrderedDict")}
"""Globals that the pickled index of a ``torch.distributed.checkpoint`` refers to, besides that package's classes."""


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The parameters registered on `module` itself, including tied ones and those that are None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The buffers registered on `module` itself, including tied ones and those that are None."""
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    """The direct children of `module`, including repeated ones and those that are None."""
    return module._modules


def non_persistent_buffers(module: nn.Module) -> set[str]:
    """The names of the buffers of `module` itself that `state_dict()` leaves out."""
    return module._non_persistent_buffers_set


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    """The hooks added with `register_forward_pre_hook`, by handle id."""
    return module._forward_pre_hooks


def pruned_tensor_name(hook: Any) -> str:
    """The name of the parameter that a hook of `torch.nn.utils.prune` masks."""
    return str(hook._tensor_name)


def copy_state_dict_metadata(source: Any, target: Any) -> None:
    """Give the OrderedDict `target` the layer versions that `load_state_dict` reads from the state dict `source`."""
    target._metadata = getattr(source, "_metadata", None)


def is_convolution(module: nn.Module) -> bool:
    """Whether `module` is a convolution or a transposed convolution, of any dimension."""
    return isinstance(module, nn.modules.conv._ConvNd)


def is_batch_or_instance_norm(module: nn.Module) -> bool:
    """Whether `module` is a norm layer that can track running statistics."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


def is_batch_norm(module: nn.Module) -> bool:
    """Whether `module` normalises by statistics over the samples of a batch, in train mode."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def is_dropout(module: nn.Module) -> bool:
    """Whether `module` is one of torch's dropout layers."""
    return isinstance(module, nn.modules.dropout._DropoutNd)


tensor_version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
"""Autograd's count of the in-place changes to a tensor."""


def preserved_versions(tensors: Iterable[torch.Tensor]) -> Any:
    """A block whose in-place changes to these tensors autograd does not hold against an earlier graph."""
    counted = (each for each in tensors if not (nn.parameter.is_lazy(each) or each.is_inference()))
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(counted))


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that `tensor` is a view of, or None if it is not a view."""
    return tensor._base


def has_step_post_hooks(optimizer: object) -> bool:
    """Whether a hook was added with `register_step_post_hook`."""
    return bool(getattr(optimizer, "_optimizer_step_post_hooks", None))


def has_step_hooks(optimizer: Any) -> bool:
    """Whether `optimizer.step` has hooks, or a wrapper other than torch's and the one that a scheduler adds."""
    base, step, wrapper = sys.modules["torch.optim.optimizer"], type(optimizer).step, vars(optimizer).get("step")
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return True
    if base._global_optimizer_pre_hooks or base._global_optimizer_post_hooks:
        return True
    if getattr(step, "__globals__", None) is not vars(base):
        return True
    return wrapper is not None and not (
        getattr(wrapper, "__wrapped__", None) is step and hasattr(wrapper, "_wrapped_by_lr_sched")
    )


def mark_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that it stepped before the optimizer did."""
    optimizer._opt_called = True


def step_optimizer(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """`optimizer.step`, without torch's wrapper if no hook or profiler needs that. It costs a small model 3%."""
    try:
        is_bare = not (has_step_hooks(optimizer) or torch._C._autograd._profiler_enabled())
    except AttributeError:
        is_bare = False
    if not is_bare:
        return optimizer.step(*args, **kwargs)
    mark_stepped(optimizer)
    return type(optimizer).step.__wrapped__(optimizer, *args, **kwargs)


def is_unscale_kernel(function: object) -> bool:
    """Whether `function` is the kernel that `GradScaler.unscale_` runs."""
    return function is torch._amp_foreach_non_finite_check_and_unscale_


def sequential_schedulers(scheduler: Any) -> list[Any]:
    """The schedulers inside a SequentialLR or a ChainedScheduler."""
    return list(scheduler._schedulers)


def sequential_milestones(scheduler: Any) -> list[int]:
    """The steps at which a SequentialLR switches to its next scheduler."""
    return list(scheduler._milestones)


def process_group_timeouts(group: Any) -> list[datetime.timedelta]:
    """The timeout of each backend of a process group. Raises AttributeError for a backend without options."""
    return [group._get_backend(device).options._timeout for device in group._device_types]


def saved_by(node: Any, name: str) -> Any:
    """What an autograd node has saved for its backward pass under `name`, or None."""
    value = getattr(node, f"_saved_{name}", None)
    if name in ("ignore_index", "dim") and value is not None:  # torch gives negative numbers as unsigned ones
        return _signed(value) if name == "ignore_index" else tuple(map(_signed, value))
    return value


def are_same_elements(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two tensors view the same part of one tensor. Traced tensors have no address to compare."""
    bases = [each if each._base is None else each._base for each in (one, other)]
    return bases[0] is bases[1] and (one.storage_offset(), one.shape) == (other.storage_offset(), other.shape)


def all_keywords(function: Any, given: dict[str, Any] | None) -> dict[str, Any]:
    """The keyword arguments of a call that a TorchFunctionMode gets. torch leaves `l1_loss`'s `weight` out of them."""
    if function is not nn.functional.l1_loss or torch.compiler.is_compiling():
        return given or {}
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    weight = frame and frame.f_locals.get("weight")
    return (given or {}) | ({} if weight is None else {"weight": weight})


def _signed(number: Any) -> Any:
    return number - 2**64 if type(number) is int and number >= 2**63 else number


def python_number(value: Any) -> Any:
    """The number that the user's code gave where autograd has saved `value`, or None if the code gave a tensor."""
    if not isinstance(value, torch.Tensor):
        return value
    if hasattr(value, "_wrapped_number"):  # a size that the compiler keeps symbolic
        return value._wrapped_number
    if type(value) is not torch.Tensor or value.ndim or not value.is_cpu or value.itemsize != 8:
        return None
    with torch.utils._python_dispatch._disable_current_modes():
        narrow = torch.zeros((), dtype=torch.float16 if value.is_floating_point() else torch.int8, device="cpu")
        return value.item() if torch.result_type(value, narrow) is narrow.dtype else None


def dispatch_mode(call: Callable[[Any, Any, Any], Any]) -> Any:
    """A block in which `call(op, args, kwargs)` runs in place of each ATen operator."""

    class Mode(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(op, args, kwargs or {})

    return Mode()  # type: ignore[no-untyped-call]


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of an ATen operator, by their names."""
    return dict(zip((each.name for each in op._schema.arguments), args)) | kwargs


def foreach(name: str, *args: Any, **kwargs: Any) -> Any:
    """Call one of torch's kernels for lists of tensors, such as `"mul_"`."""
    return getattr(torch, f"_foreach_{name}")(*args, **kwargs)


def flattened(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A new vector with the values of tensors of one dtype, in a single call."""
    joined: torch.Tensor = torch._C._nn.flatten_dense_tensors(tensors)
    joined = joined.detach() if joined.requires_grad else joined
    return joined.clone() if len(tensors) == 1 else joined


def without_grad(function: Any, *args: Any) -> Any:
    """Call a function with autograd off. `torch.no_grad` costs ten times as much."""
    was_enabled = torch.is_grad_enabled()
    try:
        torch._C._set_grad_enabled(False)
        return function(*args)
    finally:
        torch._C._set_grad_enabled(was_enabled)


def is_compiled(module: nn.Module) -> bool:
    """Whether `module` is what `torch.compile` returns, or has been compiled in place with its method `compile`."""
    return COMPILED_CHILD in own_modules(module) or module._compiled_call_impl is not None


def is_in_function_transform() -> bool:
    """Whether a transform of `torch.func`, such as `vmap`, is running. Its tensors must not leave it."""
    return torch._C._are_functorch_transforms_active()


def backward_pass_id() -> int:
    """A number that differs for each call of `backward`, nested ones too. It is that of the call which is running."""
    return int(torch._C._current_graph_task_id())


def count_collectives() -> int:
    """How many collectives this process has started, in all groups whose backend counts them, as gloo and NCCL do."""
    count = 0
    for group in torch.distributed.distributed_c10d._world.pg_map:
        for device in group._device_types:
            with contextlib.suppress(RuntimeError, AttributeError):
                count += group._get_backend(device)._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


class FullyShardCall(NamedTuple):
    """What one call of `fully_shard` was given. Each of its parameters comes with the mesh that it is sharded over."""

    modules: tuple[nn.Module, ...]
    parameters: list[tuple[Any, Any]]
    policies: dict[str, Any]


def fully_shard_call(module: Any) -> FullyShardCall:
    """The call that has sharded `module`."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [each for each in [state._fsdp_param_group] if each]
    parameters = [(each.sharded_param, each.mesh_info.mesh) for group in groups for each in group.fsdp_params]
    policies = {"mp_policy": state._mp_policy} | {"offload_policy": group.offload_policy for group in groups}  # noqa: B035
    return FullyShardCall(state._modules, parameters, policies)


@contextlib.contextmanager
def without_fully_shard(module: nn.Module) -> Iterator[None]:
    """In the block, `module` lacks the class, the hooks and the attributes that `fully_shard` has given it."""
    kind, attributes = type(module), dict(vars(module))
    for name, value in attributes.items():
        if name.startswith("__composable_api_state_key"):
            del vars(module)[name]
        elif name in ("_forward_pre_hooks", "_forward_hooks"):
            kept = [pair for pair in value.items() if "distributed.fsdp" not in getattr(pair[1], "__module__", "")]
            vars(module)[name] = type(value)(kept)
    module.__class__ = kind.__bases__[-1]
    try:
        yield
    finally:
        module.__class__ = kind
        vars(module).update(attributes)
