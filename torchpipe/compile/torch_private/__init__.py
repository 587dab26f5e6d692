"""Every private part of torch that capture uses. Where one is missing, its caller takes a slower, public route."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.optim import Optimizer

from torchpipe.compile.torch_private.compiler import generate_kernels as generate_kernels
from torchpipe.compile.torch_private.compiler import in_memory as in_memory
from torchpipe.compile.torch_private.compiler import is_fake as is_fake
from torchpipe.compile.torch_private.compiler import lower as lower
from torchpipe.compile.torch_private.compiler import untraced as untraced
from torchpipe.compile.torch_private.cpp import build as build
from torchpipe.compile.torch_private.finding import find, unknown
from torchpipe.compile.torch_private.finding import version as version
from torchpipe.compile.torch_private.symbols import Symbols as Symbols
from torchpipe.compile.torch_private.symbols import usual as usual
from torchpipe.compile.torch_private.tracer import forget_traces_with as forget_traces_with
from torchpipe.compile.torch_private.tracer import marked_dynamic as marked_dynamic
from torchpipe.compile.torch_private.tracer import strict_tracing as strict_tracing
from torchpipe.compile.torch_private.tracer import traced_value as traced_value
from torchpipe.compile.torch_private.tracer import without_tracing as without_tracing

_GLOBAL_HOOK_TABLES = [f"_global_{kind}_hooks" for kind in ("forward", "forward_pre", "backward", "backward_pre")]


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """What tells, in one call, whether as many other tensors have these types, dtypes, devices, shapes and strides."""
    guards = find("torch._C._dynamo.guards", "TensorGuards")
    if guards is None:
        return lambda *_: False
    check: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check


def suggested_format(tensor: Tensor) -> torch.memory_format:
    """The layout that most of torch's kernels give their result for this input."""
    suggested: torch.memory_format = find("torch._prims_common", "suggest_memory_format")(tensor)
    return suggested


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether something waits to hear of this tensor's gradient from autograd."""
    return bool(getattr(tensor, "_backward_hooks", True) or getattr(tensor, "_post_accumulate_grad_hooks", True))


def is_known_to_sync(graph: GraphModule) -> bool:
    """Whether Inductor would keep this graph from a CUDA graph. Without its check, the warm-up finds the sync."""
    first_unfit_node = find("torch._inductor.utils", "get_first_incompatible_cudagraph_node")
    return first_unfit_node is not None and first_unfit_node(graph) is not None


def own_cublas_workspace() -> contextlib.AbstractContextManager[Any]:
    """Around a capture. Inductor frees cuBLAS's usual workspaces whenever it records a graph of its own."""
    manager: Callable[[], contextlib.AbstractContextManager[Any]]
    manager = find("torch._inductor.cudagraph_trees", "clear_cublas_manager") or contextlib.nullcontext
    return manager()


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """After a failed capture. While the allocator takes one to be under way, it holds back memory that was freed."""
    stop = find("torch._C", "_cuda_endAllocateToPool")
    if stop is not None:
        with contextlib.suppress(RuntimeError):  # torch has seen to it
            stop(device.index, pool)


def unguarded_hooks() -> str | None:
    """Why a trace cannot be trusted at the moment. The tracer sets no guard on hooks for all modules."""
    for name in _GLOBAL_HOOK_TABLES:
        table = getattr(torch.nn.modules.module, name, None)
        if table is None:
            return unknown(f"hook table {name}")
        if table:
            return "a hook is registered for all modules"
    return None


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether ``optimizer.step`` does more than its class does, other than tell a scheduler that it ran."""
    own, base = vars(optimizer), sys.modules[Optimizer.__module__]
    return bool(
        own.get("_optimizer_step_pre_hooks", True)
        or own.get("_optimizer_step_post_hooks", True)
        or getattr(base, "_global_optimizer_pre_hooks", True)
        or getattr(base, "_global_optimizer_post_hooks", True)
        or ("step" in own and not _only_tells_scheduler(own["step"], optimizer))
    )


def _only_tells_scheduler(step: Any, optimizer: Optimizer) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is type(optimizer).step


def note_step(optimizer: Any) -> None:
    """Keep a scheduler from warning that it ticked before the optimizer's first step."""
    optimizer._opt_called = True


assign_data = find("torch", "ops", "aten", "shallow_copy_data_")
onednn_lstm = find("torch", "ops", "aten", "mkldnn_rnn_layer", "default")
onednn_lstm_backward = find("torch", "ops", "aten", "mkldnn_rnn_layer_backward", "default")
cpu_attention = find("torch", "ops", "aten", "_scaled_dot_product_flash_attention_for_cpu", "default")
cpu_attention_backward = find("torch", "ops", "aten", "_scaled_dot_product_flash_attention_for_cpu_backward", "default")
fused_adam = find("torch", "_fused_adam_")
fused_adamw = find("torch", "_fused_adamw_")
fused_sgd = find("torch", "_fused_sgd_")


def copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A copy of each tensor, in few kernel launches."""
    if not hasattr(torch, "_foreach_copy_"):
        return [tensor.clone() for tensor in tensors]
    twins = [torch.empty_like(tensor) for tensor in tensors]
    # One stray dtype would send the whole list down the slow path.
    for dtype in {tensor.dtype for tensor in tensors}:
        torch._foreach_copy_([t for t in twins if t.dtype is dtype], [t for t in tensors if t.dtype is dtype])
    return twins


def add_to_each(tensors: list[Tensor], others: Any, **scale: float) -> None:
    """Add one number, or a tensor each, in place."""
    if hasattr(torch, "_foreach_add_"):
        torch._foreach_add_(tensors, others, **scale)
    else:
        for index, tensor in enumerate(tensors):
            tensor.add_(others[index] if isinstance(others, list) else others, **scale)
