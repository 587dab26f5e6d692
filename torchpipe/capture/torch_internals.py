"""Every private part of torch that capture uses. Where one is missing, its caller takes a slower, public route."""

import contextlib
import importlib
import inspect
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule
from torch.optim import Optimizer

# By default the tracer takes it on trust that hooks and parameters stay as they are, and swaps NumPy's random numbers
# for torch's.
_TRACER_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "specialize_float": True,
    "specialize_int": True,
    "trace_numpy": False,
    "trace_autograd_ops": True,
    "suppress_errors": False,
}
_COMPILER_SETTINGS = {
    "fallback_random": True,  # the same draws as in an eager run
    "emulate_precision_casts": True,  # under autocast, the same rounding and overflows
    "pattern_matcher": False,  # it would undo some of our rewrites
    "size_asserts": False,  # the guards have checked them
    "alignment_asserts": False,
    "triton.cudagraphs": False,
}
_LOGGING_METHODS = ("debug", "info", "warn", "error", "critical", "log")  # with the likes of `warning_once`


def find(module: str, *names: str) -> Any:
    """An attribute of one of torch's modules, or None if this release has no such thing."""
    try:
        found: Any = importlib.import_module(module)
    except ImportError:
        return None
    for name in names:
        found = getattr(found, name, None)
    return found


def _known(config: Any, settings: dict[str, Any]) -> dict[str, Any]:
    names = config.get_config_copy()
    return {name: value for name, value in settings.items() if name in names}


@contextlib.contextmanager
def strict_tracing(most_traces: int, later: Callable[..., None]) -> Iterator[None]:
    """Have ``torch.compile`` guard everything that it reads, and take in more than it does by default.

    Args:
        most_traces: How many traces one function may have.
        later: Traced as ``later(logger, "info", ...)`` or ``later(warnings, "warn", ...)`` in place of such a call.
    """
    config = find("torch._dynamo.config")
    # The tracer refuses a loss that comes from `x.requires_grad_()`, for a part of torch that such a trace never meets.
    trace = find("torch._dynamo.output_graph", "OutputGraph")
    with (
        config.patch(_known(config, {**_TRACER_SETTINGS, "recompile_limit": most_traces})),
        _replaced(trace, "_check_requires_grad_intermediate_outputs", lambda *_: None),
        _refusing_backward(),
        _keeping_side_effects(),
        _deferring_messages(later),
    ):
        yield


def _refusing_backward() -> contextlib.AbstractContextManager[Any]:
    """``backward()`` would be traced along with ``autograd.grad``, and gradient hooks would not hear of it."""
    tensors = find("torch._dynamo.variables.tensor", "TensorVariable")
    call_method = tensors.call_method

    def call(tensor: Any, tracer: Any, name: str, *arguments: Any, **options: Any) -> Any:
        if name == "backward":
            raise NotImplementedError("it calls backward in forward")
        return call_method(tensor, tracer, name, *arguments, **options)

    return _replaced(tensors, "call_method", call)


def _trace_call(tracer: Any, function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """Have the tracer follow a call to a function at the top of one of our modules."""
    return _variable(tracer, function.__module__, function.__name__).call_function(tracer, list(arguments), options)


def _variable(tracer: Any, module: str, name: str | None = None) -> Any:
    """A module, or something in it, as the tracer sees it."""
    value, source = sys.modules[module], tracer.import_source(module)
    if name is not None:
        value, source = getattr(value, name), find("torch._dynamo.source", "AttrSource")(source, name)
    return find("torch._dynamo.variables", "VariableTracker").build(tracer, value, source)


@contextlib.contextmanager
def _deferring_messages(later: Callable[..., None]) -> Iterator[None]:
    """The tracer's own settings for this drop the messages."""
    loggers = find("torch._dynamo.variables.misc", "LoggingLoggerVariable")
    skipped = find("torch._dynamo.variables.functions", "SkipFunctionVariable")
    call_method, call_function = getattr(loggers, "call_method", None), getattr(skipped, "call_function", None)
    if call_method is None or call_function is None:
        yield
        return
    constant = find("torch._dynamo.variables", "ConstantVariable").create

    def log(logger: Any, tracer: Any, name: str, arguments: Any, options: Any) -> Any:
        if not name.startswith(_LOGGING_METHODS):
            return call_method(logger, tracer, name, arguments, options)
        return _trace_call(tracer, later, [logger, constant(name), *arguments], options)

    def warn(function: Any, tracer: Any, arguments: Any, options: Any) -> Any:
        if function.value is not warnings.warn:
            return call_function(function, tracer, arguments, options)
        return _trace_call(tracer, later, [_variable(tracer, "warnings"), constant("warn"), *arguments], options)

    with _replaced(loggers, "call_method", log), _replaced(skipped, "call_function", warn):
        yield


def _replaced(owner: Any, name: str, value: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if owner is None else mock.patch.object(owner, name, value, create=True)


def _keeping_side_effects() -> contextlib.AbstractContextManager[Any]:
    """Mend a fault of the tracer, which loses what is assigned to attributes after a tensor hook or a ``torch.cond``.

    It goes on with a copy of its table of side effects there, while the objects that it has met keep the old table.
    """
    current_table = property(
        lambda attributes: attributes.trace().side_effects,
        lambda attributes, table: setattr(attributes, "trace", table.output_graph_weakref),
    )
    return _replaced(find("torch._dynamo.variables.dicts", "SideEffectsProxyDict"), "side_effects", current_table)


def without_tracing(function: FunctionType) -> Callable[..., Any] | None:
    """What runs the trace of ``function`` whose guards hold, and ``function`` itself if there is none."""
    run = find("torch._dynamo", "run")
    return None if run is None else run(function)


def forget_traces_with(owner: object, function: FunctionType) -> None:
    """Free a function's traces when ``owner`` goes. The garbage collector cannot see them."""
    reset = find("torch._dynamo", "eval_frame", "reset_code")
    if reset is not None:
        weakref.finalize(owner, reset, function.__code__).atexit = False


def lower(function: Callable[..., Any], inputs: Sequence[Tensor], rewrites: dict[Any, Any]) -> GraphModule:
    """``function`` as a graph of torch's basic operators. Nothing is computed."""
    make_fx = find("torch.fx.experimental.proxy_tensor", "make_fx")
    trace = make_fx(lambda *given: function(*given), rewrites, tracing_mode="fake", _allow_non_fake_inputs=True)
    graph: GraphModule = trace(*inputs)
    return graph


def generate_kernels(
    graph: GraphModule, inputs: Sequence[Tensor], edit: Callable[[Graph], None] | None
) -> Callable[..., Any]:
    """Compile a graph with Inductor, which first gives its basic operators to ``edit``. It needs a C++ compiler."""
    settings = _known(find("torch._inductor.config"), _COMPILER_SETTINGS)
    if edit is not None:
        passes = find("torch._inductor.custom_graph_pass")
        # The compiler's cache on disk tells edits apart by their source.
        methods = {
            "__call__": staticmethod(edit),
            "uuid": lambda _: passes.get_hash_for_files((inspect.getfile(edit),)),
        }
        settings["post_grad_custom_pre_pass"] = type("Edit", (passes.CustomGraphPass,), methods)()
    compile_graph = find("torch._inductor", "compile")
    compiled: Callable[..., Any] = compile_graph(graph, list(inputs), settings)
    return compiled


def untraced(operator: Any, *arguments: Any) -> Any:
    """While lowering: the shapes and strides that an operator would give, without putting it in the graph."""
    with find("torch.fx.experimental.proxy_tensor", "disable_proxy_modes_tracing")():
        return operator(*arguments)


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether something waits to hear of this tensor's gradient from autograd."""
    return bool(getattr(tensor, "_backward_hooks", True) or getattr(tensor, "_post_accumulate_grad_hooks", True))


def version(tensor: Tensor) -> object:
    """Something that differs once the tensor has been written to."""
    return getattr(tensor, "_version", object())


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


def has_global_module_hooks() -> bool:
    """Whether a hook is registered for all modules. The tracer sets no guard on that."""
    return any(_GLOBAL_MODULE_HOOKS)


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
onednn_linear = find("torch", "ops", "mkldnn", "_linear_pointwise", "default")
cpu_attention = find("torch", "ops", "aten", "_scaled_dot_product_flash_attention_for_cpu", "default")
cpu_attention_backward = find("torch", "ops", "aten", "_scaled_dot_product_flash_attention_for_cpu_backward", "default")
_GLOBAL_MODULE_HOOKS = [
    find("torch.nn.modules.module", f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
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
