"""Dynamo, which turns Python into a trace and its guards."""

import contextlib
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import Node

from torchpipe.compile.torch_private.finding import find, known, replaced, unknown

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
    "suppress_errors": False,
}
_HAS_ALL_SETTINGS = "2.14"  # an earlier release that lacks one also lacks what it turns off
_LOGGING_METHODS = ("debug", "info", "warn", "error", "critical", "log")  # with the likes of `warning_once`


@contextlib.contextmanager
def strict_tracing(most_traces: int, later: Callable[..., None], stand_ins: dict[Any, Any]) -> Iterator[None]:
    """Have ``torch.compile`` guard everything that it reads, and take in more than it does by default.

    Args:
        most_traces: How many traces one function may have.
        later: Traced as ``later(logger, "info", ...)`` or ``later(warnings, "warn", ...)`` in place of such a call.
        stand_ins: For some of torch's recurrent functions, what is traced in their place.
    """
    config, shapes = find("torch._dynamo.config"), find("torch.fx.experimental._config")
    handlers = find("torch._dynamo.variables.torch", "TorchInGraphFunctionVariable", "_get_handlers")
    missing = _TRACER_SETTINGS.keys() - known(config, _TRACER_SETTINGS)
    if missing and torch.__version__ >= _HAS_ALL_SETTINGS:
        raise NotImplementedError(unknown(f"tracer setting {min(missing)}"))
    reach = {"recompile_limit": most_traces, "trace_autograd_ops": True, "allow_rnn": handlers is not None}
    replacements = {
        original: lambda _, tracer, *arguments, function=function: _trace_call(tracer, function, arguments, {})
        for original, function in stand_ins.items()
    }
    # The tracer refuses a loss that comes from `x.requires_grad_()`, for a part of torch that such a trace never meets.
    trace = find("torch._dynamo.output_graph", "OutputGraph")
    with (
        config.patch(known(config, _TRACER_SETTINGS | reach)),
        shapes.patch(known(shapes, {"use_duck_shape": False})),  # two lengths may be equal by chance
        mock.patch.dict(handlers() if handlers else {}, replacements),
        replaced(trace, "_check_requires_grad_intermediate_outputs", lambda *_: None),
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

    return replaced(tensors, "call_method", call)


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

    with replaced(loggers, "call_method", log), replaced(skipped, "call_function", warn):
        yield


def _keeping_side_effects() -> contextlib.AbstractContextManager[Any]:
    """Mend a fault of the tracer, which loses what is assigned to attributes after a tensor hook or a ``torch.cond``.

    It goes on with a copy of its table of side effects there, while the objects that it has met keep the old table.
    """
    current_table = property(
        lambda attributes: attributes.trace().side_effects,
        lambda attributes, table: setattr(attributes, "trace", table.output_graph_weakref),
    )
    return replaced(find("torch._dynamo.variables.dicts", "SideEffectsProxyDict"), "side_effects", current_table)


def without_tracing(function: FunctionType) -> Callable[..., Any] | None:
    """What runs the trace of ``function`` whose guards hold, and ``function`` itself if there is none."""
    run = find("torch._dynamo", "run")
    return None if run is None else run(function)


def forget_traces_with(owner: object, function: FunctionType) -> Callable[[], Any]:
    """Free a function's traces when ``owner`` goes, or the result is called. The garbage collector cannot see them."""
    reset = find("torch._dynamo", "eval_frame", "reset_code") or (lambda _: None)
    forget = weakref.finalize(owner, reset, function.__code__)
    forget.atexit = False
    return forget


@contextlib.contextmanager
def marked_dynamic(axes: list[tuple[Tensor, int]]) -> Iterator[None]:
    """Have the tracer leave the lengths of these axes open, where the code allows it."""
    attributes = [(tensor, dict(vars(tensor))) for tensor, _ in axes]
    for tensor, axis in axes:
        find("torch._dynamo", "maybe_mark_dynamic")(tensor, axis)
    marks = [(tensor, vars(tensor).keys() - earlier.keys()) for tensor, earlier in attributes]
    try:
        yield
    finally:
        for tensor, names in marks:
            for name in names:
                vars(tensor).pop(name, None)


def traced_value(node: Node) -> Any:
    """The fake tensor or symbol that the tracer has for a node."""
    return node.meta["example_value"]
