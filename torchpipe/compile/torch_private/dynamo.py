"""Settings and patches for Dynamo, which turns Python code into a traced graph and its guards."""

import contextlib
import dis
import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torchpipe.compile.torch_private.lookup import MissingTorchName, checked_settings, find, patched, require
from torchpipe.utils.nested import tensors

# By default Dynamo assumes that hooks and parameters do not change, and replaces NumPy's random numbers with torch's.
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "specialize_float": True,
    "specialize_int": True,
    "trace_numpy": False,
    "suppress_errors": False,
    "trace_autograd_ops": True,
    "allow_rnn": True,
}
_RUN, _RESET_CODE = "torch._dynamo:run", "torch._dynamo.eval_frame:reset_code"
# A compiled Step uses these names where it cannot fall back to eager, so they are checked before it is traced.
_USED_OUTSIDE_TRACING = [
    _RUN,
    _RESET_CODE,
    "torch:_foreach_add_",
    "torch._C:_set_grad_enabled",
    "torch:_assert_async",
    "torch:Tensor._backward_hooks",
    "torch:Tensor._post_accumulate_grad_hooks",
]
_LOGGING_METHODS = ("debug", "info", "warn", "error", "critical", "log")  # prefixes, which also match `warning_once`
_VARS = "torch._dynamo.variables"


@contextlib.contextmanager
def strict_tracing(
    max_traces: int, call_later: Callable[..., None], substitutes: dict[Any, Any], is_whole: bool = True
) -> Iterator[None]:
    """Make ``torch.compile`` guard everything that the code reads, and trace more than it does by default.

    Args:
        max_traces: How many traces one function may have.
        call_later: Traced in place of a log message or a warning, as ``call_later(logger, "info", ...)`` or
            ``call_later(warnings, "warn", ...)``. Dynamo's own settings for this drop the messages.
        substitutes: Maps torch functions to the functions that are traced in their place.
        is_whole: The code is traced as one graph. If not, calls of autograd break the graph, and code that the tracer
            fails on runs eagerly, since earlier code has had its effects by then.
    """
    for path in _USED_OUTSIDE_TRACING:
        require(path)
    with_breaks = {} if is_whole else {"trace_autograd_ops": False, "suppress_errors": True}
    # The profiler's marks around Dynamo's own bytecode take eleven calls for each batch.
    unmarked = {"record_runtime_overhead": False} if find("torch._dynamo.config:record_runtime_overhead") else {}
    handlers = require(f"{_VARS}.torch:TorchInGraphFunctionVariable._get_handlers")()
    our_handlers = {
        original: lambda _, tracer, *args, function=function: _trace_call(tracer, function, args, {})
        for original, function in substitutes.items()
    }
    with (
        _configured("torch._dynamo.config", _SETTINGS | {"recompile_limit": max_traces} | with_breaks | unmarked),
        _configured("torch.fx.experimental._config", {"use_duck_shape": False}),  # two sizes may be equal by chance
        mock.patch.dict(handlers, our_handlers),
        # This check rejects a loss that depends on `x.requires_grad_()`, for a part of torch that our traces skip.
        patched("torch._dynamo.output_graph:OutputGraph._check_requires_grad_intermediate_outputs", lambda *_: None),
        patched(f"{_VARS}.tensor:TensorVariable.call_method", _reject_backward)
        if is_whole
        else contextlib.nullcontext(),
        patched(f"{_VARS}.misc:LoggingLoggerVariable.call_method", functools.partial(_defer_log, call_later)),
        patched(f"{_VARS}.functions:SkipFunctionVariable.call_function", functools.partial(_defer_warn, call_later)),
        _keeping_side_effects(),
    ):
        yield


def _configured(config: str, settings: dict[str, Any]) -> Any:
    return require(config).patch(checked_settings(config, settings))


def _reject_backward(original: Any, tensor: Any, tracer: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """``trace_autograd_ops`` also traces ``backward()``, which would then skip gradient hooks."""
    if name == "backward":
        raise NotImplementedError("it calls backward in forward")
    return original(tensor, tracer, name, *args, **kwargs)


def _defer_log(call_later: Any, original: Any, logger: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
    if not name.startswith(_LOGGING_METHODS):
        return original(logger, tracer, name, args, kwargs)
    method = require(f"{_VARS}:ConstantVariable").create(name)
    return _trace_call(tracer, call_later, [logger, method, *args], kwargs)


def _defer_warn(call_later: Any, original: Any, function: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    if function.value is not warnings.warn:
        return original(function, tracer, args, kwargs)
    method = require(f"{_VARS}:ConstantVariable").create("warn")
    return _trace_call(tracer, call_later, [_variable(tracer, "warnings"), method, *args], kwargs)


def _trace_call(tracer: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Trace a call to a module-level function."""
    return _variable(tracer, function.__module__, function.__name__).call_function(tracer, list(args), kwargs)


def _variable(tracer: Any, module: str, name: str | None = None) -> Any:
    """Dynamo's VariableTracker for a Python module, or for one of its attributes."""
    value, source = sys.modules[module], tracer.import_source(module)
    if name is not None:
        value, source = getattr(value, name), require("torch._dynamo.source:AttrSource")(source, name)
    return require(f"{_VARS}:VariableTracker").build(tracer, value, source)


def _keeping_side_effects() -> contextlib.AbstractContextManager[Any]:
    """Fix a bug in Dynamo, which loses attribute assignments that follow a tensor hook or a ``torch.cond``.

    There Dynamo switches to a copy of its table of side effects, while each SideEffectsProxyDict keeps the old table.
    """
    path = f"{_VARS}.dicts:SideEffectsProxyDict"
    if (proxy_class := require(path)) is None:
        return contextlib.nullcontext()
    # The target is an instance attribute, so only the constructor shows whether it still has this name.
    if "side_effects" not in _assigned_attributes(proxy_class.__init__):
        raise MissingTorchName(f"{path}.side_effects")
    current_table = property(
        lambda proxy: proxy.output_graph().side_effects,
        lambda proxy, table: setattr(proxy, "output_graph", table.output_graph_weakref),
    )
    return mock.patch.object(proxy_class, "side_effects", current_table, create=True)


@functools.cache
def _assigned_attributes(function: FunctionType) -> set[str]:
    return {op.argval for op in dis.Bytecode(function) if op.opname == "STORE_ATTR"}


def without_tracing(function: FunctionType) -> Callable[..., Any] | None:
    """Wrap ``function`` to run an existing trace whose guards pass, or else its own code. It never traces."""
    run = find(_RUN)
    return None if run is None else run(function)


def is_graph_break(error: BaseException) -> bool:
    """Whether tracing has failed at code that ``torch.compile`` would run eagerly between two graphs."""
    return isinstance(error, (require("torch._dynamo.exc:Unsupported"), require("torch._dynamo.exc:UserError")))


def free_traces_with(owner: object, codes: list[CodeType]) -> Callable[[], Any]:
    """Free the traces of ``codes`` with ``owner``, or when the result is called. The garbage collector misses them."""
    reset = find(_RESET_CODE) or (lambda _: None)
    forget = weakref.finalize(owner, lambda: [reset(code) for code in codes])
    forget.atexit = False
    return forget


@contextlib.contextmanager
def marked_dynamic(axes: list[tuple[Tensor, int]]) -> Iterator[None]:
    """Within a block, trace these axes with dynamic sizes where the code allows it. The tensors keep no marks."""
    before = [(tensor, set(vars(tensor))) for tensor, _ in axes]
    for tensor, axis in axes:
        require("torch._dynamo:maybe_mark_dynamic")(tensor, axis)
    marks = [(tensor, name) for tensor, names in before for name in vars(tensor).keys() - names]
    try:
        yield
    finally:
        for tensor, name in marks:
            vars(tensor).pop(name, None)


def traced_code() -> list[CodeType]:
    """While a backend is called: the code of each function that the trace has inlined."""
    return list(require("torch._guards:TracingContext.get_traced_code")())


def fake_tensors(module: GraphModule) -> list[Tensor]:
    """The fake form of each dense tensor that a trace or one of its subgraphs takes or computes."""
    nodes = (node for part in module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes)
    values = tensors([node.meta.get("example_value") for node in nodes])
    return [value for value in values if value.layout is torch.strided]


def written_inputs(module: GraphModule) -> set[int]:
    """The indices of the inputs that a trace writes to, also through a view or through ``data``."""
    inputs = list(map(example_value, module.graph.find_nodes(op="placeholder")))
    written = {each.untyped_storage()._cdata for each in fake_tensors(module) if each.is_inference() or each._version}
    return {
        index
        for index, value in enumerate(inputs)
        if isinstance(value, Tensor) and value.layout is torch.strided and value.untyped_storage()._cdata in written
    }


def example_value(node: Node) -> Any:
    """The fake tensor or symbolic size that Dynamo has for a node. None for a node that was added later."""
    return node.meta.get("example_value")
