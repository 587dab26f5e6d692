"""All private torch API that ``compile=True`` uses. ``lookup`` says what happens when a name is missing.

This file covers tensors, hooks, optimizers and CUDA. The other files cover torch's compiler.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchpipe.compile.torch_private.dynamo import free_traces_with as free_traces_with
from torchpipe.compile.torch_private.dynamo import marked_dynamic as marked_dynamic
from torchpipe.compile.torch_private.dynamo import strict_tracing as strict_tracing
from torchpipe.compile.torch_private.dynamo import without_tracing as without_tracing
from torchpipe.compile.torch_private.lookup import MissingTorchName, optional, require
from torchpipe.utils import torch_private

_GLOBAL_HOOK_TABLES = [f"_global_{kind}_hooks" for kind in ("forward", "forward_pre", "backward", "backward_pre")]
_TENSOR_GUARDS = "torch._C._dynamo.guards:TensorGuards"
_NOT_FUSED = "optimizers run their own step"


def global_hook_reason() -> str | None:
    """Return a fallback reason if a hook is registered for all modules. Dynamo has no guard for such hooks."""
    for name in _GLOBAL_HOOK_TABLES:
        table = getattr(torch.nn.modules.module, name, None)
        if table is None:
            return str(MissingTorchName(f"torch.nn.modules.module:{name}"))
        if table:
            return "a hook is registered for all modules"
    return None


def compile_with_inductor(graph: Any, inputs: Sequence[Any]) -> Any:
    """The default backend of ``torch.compile``."""
    return require("torch._inductor.compile_fx:compile_fx")(graph, list(inputs))


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether the tensor has a hook that autograd must call with its gradient."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def scaler_state(scaler: Any) -> tuple[Tensor, Tensor]:
    """A GradScaler's scale factor and its count of steps without an overflow."""
    return scaler._scale, scaler._growth_tracker


def can_queue_scaler(scaler: Any) -> bool:
    """Whether this is torch's own GradScaler, and torch has the names that doing its work takes."""
    if type(scaler) not in (torch.amp.GradScaler, torch.cuda.amp.GradScaler) or not scaler.is_enabled():
        return False
    kernels = "torch:_amp_foreach_non_finite_check_and_unscale_", "torch:_amp_update_scale_"
    has_state = all(isinstance(getattr(scaler, name, None), Tensor) for name in ("_scale", "_growth_tracker"))
    return has_state and all(optional(path, "a gradient scaler syncs with the host") for path in kernels)


def unscale(gradients: list[Tensor], scale: Tensor, found_inf: Tensor) -> None:
    """Divide the gradients by ``scale``, and set ``found_inf`` to whether one of them is not finite."""
    found_inf.zero_()
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, scale.double().reciprocal().float())


def update_scale(scale: Tensor, good_steps: Tensor, found_inf: Tensor, *settings: Any) -> None:
    torch._amp_update_scale_(scale, good_steps, found_inf, *settings)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raise unless ``condition`` holds. On CUDA the host does not wait, and the error comes at the next sync."""
    torch._assert_async(condition, message)


def suggested_format(tensor: Tensor) -> Any:
    """The memory format that most of torch's kernels give their result for this input."""
    return require("torch._prims_common:suggest_memory_format")(tensor)


@functools.cache
def private_op(name: str) -> Any:
    """An ATen operator that torch does not document."""
    return require(f"torch:ops.aten.{name}.default")


def data_assignment_op() -> Any:
    """The operator that Dynamo traces for ``tensor.data = value``, or None."""
    return optional("torch:ops.aten.shallow_copy_data_", "a Step that assigns to `tensor.data` runs eagerly")


@functools.cache
def fused_kernel(name: str) -> Any:
    """The fused optimizer kernel "sgd", "adam" or "adamw", or None if torch lacks a name that a fused step needs."""
    has_helpers = optional("torch:_foreach_add_", _NOT_FUSED) and optional(_TENSOR_GUARDS, _NOT_FUSED)
    return optional(f"torch:_fused_{name}_", _NOT_FUSED) if has_helpers else None


def layout_guard(tensors: Sequence[Tensor]) -> Any:
    """A fast function that tells whether its arguments have these tensors' types, dtypes, devices and layouts."""
    return require(_TENSOR_GUARDS)(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether ``optimizer.step`` may do more than its class defines."""
    try:
        return torch_private.has_step_hooks(optimizer)
    except AttributeError as error:
        optional(f"{Optimizer.__module__}:{error.name}", _NOT_FUSED)  # it warns, once
        return True


@contextlib.contextmanager
def protecting_capture(device: torch.device, pool: Any) -> Iterator[None]:
    """Work around two problems of CUDA graph capture.

    The graph needs a cuBLAS workspace of its own: Inductor frees the usual one whenever it captures a graph.
    After a failed capture, the allocator may stay in capture mode, in which it never reuses freed memory.
    """
    end_capture_mode = require("torch._C:_cuda_endAllocateToPool")
    own_workspace = require("torch._inductor.cudagraph_trees:clear_cublas_manager")
    try:
        with own_workspace():
            yield
    except BaseException:
        with contextlib.suppress(RuntimeError):  # torch has already ended it
            end_capture_mode(device.index, pool)
        raise
