"""Lower a function to ATen operators with ``make_fx``, and generate kernels for it with Inductor."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torchpipe.compile.torch_private.cpp import batched_builds
from torchpipe.compile.torch_private.dynamic_shapes import size_hint
from torchpipe.compile.torch_private.lookup import checked_settings, optional, patched, require
from torchpipe.utils.torch_private import without_grad

_SETTINGS = {
    "fallback_random": True,  # draw the same random numbers as eager mode, so that the two can be compared
    "triton.cudagraphs": False,
}
_CPU_SETTINGS = {
    "emulate_precision_casts": True,  # under autocast, round and overflow as eager mode does
    "pattern_matcher": False,  # it would undo some of our decompositions
    "size_asserts": False,  # the guards have checked the sizes
    "alignment_asserts": False,
}
_POST_COMPILE = "torch._inductor.output_code:CompiledFxGraph.post_compile"


def lower(function: Callable[..., Any], inputs: Sequence[Any], decompositions: dict[Any, Any]) -> GraphModule:
    """Trace ``function`` into a graph of ATen operators, on fake tensors."""
    make_fx = require("torch.fx.experimental.proxy_tensor:make_fx")
    mode = "fake" if all(isinstance(value, Tensor) for value in inputs) else "symbolic"
    trace = make_fx(lambda *args: function(*args), decompositions, tracing_mode=mode, _allow_non_fake_inputs=True)
    graph: GraphModule = trace(*inputs)
    return graph


def generate_kernels(
    graph: GraphModule, inputs: Sequence[Any], graph_pass: Callable[[Graph], None] | None
) -> Callable[..., Any]:
    """Compile a graph with Inductor, which needs a C++ compiler. ``graph_pass`` may edit the ATen operators first."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    is_on_cpu = all(tensor.is_cpu for tensor in tensors)
    settings = checked_settings("torch._inductor.config", _SETTINGS | (_CPU_SETTINGS if is_on_cpu else {}))
    if graph_pass is not None:
        # The cache key on disk includes the source of the pass.
        key = require("torch._inductor.custom_graph_pass:get_hash_for_files")((inspect.getfile(graph_pass),))
        base = require("torch._inductor.custom_graph_pass:CustomGraphPass")
        methods = {"__call__": staticmethod(graph_pass), "uuid": lambda _: key}
        settings["post_grad_custom_pre_pass"] = type("GraphPass", (base,), methods)()
    # The cache key must also include the size hints: kernels for other hints may round differently.
    hints = "".join(f" {size_hint(value)}" for value in inputs if not isinstance(value, Tensor))
    config, generated = require("torch.compiler.config"), []

    def collect(original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
        """Inductor calls this for each graph that it generates or loads from disk."""
        generated.append(code)
        return original(code, *args, **kwargs)

    with (
        config.patch(cache_key_tag=config.cache_key_tag + hints),
        batched_builds(),
        patched(_POST_COMPILE, collect) if optional(_POST_COMPILE, "each step has more overhead") else nullcontext(),
    ):
        compiled: Callable[..., Any] = require("torch._inductor:compile")(graph, list(inputs), settings)
    has_backward = any(tensor.requires_grad for tensor in tensors)
    return _DirectCall(compiled, *generated) if is_on_cpu and len(generated) == 1 and not has_backward else compiled


class _DirectCall:
    """Skips Inductor's wrappers around generated code, if the first call shows that they only pass tensors through."""

    def __init__(self, wrapped: Callable[..., Any], generated: Any) -> None:
        self._wrapped, self._generated = wrapped, generated
        self._is_direct: bool | None = None
        self._mutated: list[int] = []

    def __call__(self, *inputs: Any) -> Any:
        if not self._is_direct:
            return self._first_call(inputs) if self._is_direct is None else self._wrapped(*inputs)
        if self._mutated:
            torch.autograd.graph.increment_version([inputs[index] for index in self._mutated])
        return without_grad(self._generated.current_callable, list(inputs))

    def _first_call(self, inputs: Sequence[Any]) -> Any:
        call, seen = self._generated.current_callable, []

        def spy(args: list[Any]) -> Any:
            seen.extend(args)
            seen.extend(results := call(args))
            return results

        versions = {index: value._version for index, value in enumerate(inputs) if isinstance(value, Tensor)}
        with mock.patch.object(self._generated, "current_callable", spy):
            outputs = self._wrapped(*inputs)
        passes_through = list(map(id, seen)) == list(map(id, [*inputs, *outputs]))
        self._is_direct = passes_through and not torch.is_autocast_enabled("cpu")
        self._mutated = [index for index, version in versions.items() if inputs[index]._version != version]
        return outputs


def is_known_to_sync(graph: GraphModule) -> bool:
    """Whether Inductor finds an operator that a CUDA graph cannot hold, such as one that syncs with the host."""
    return require("torch._inductor.utils:get_first_incompatible_cudagraph_node")(graph) is not None


def is_lowering() -> bool:
    """Whether calls are being recorded as ATen operators, and not only run on fake tensors for their shapes."""
    return require("torch.fx.experimental.proxy_tensor:get_proxy_mode")() is not None


def is_fake(tensor: Tensor) -> bool:
    """Whether this is one of the compiler's tensors, which have no data."""
    return bool(require("torch._subclasses.fake_tensor:is_fake")(tensor))


def fake_value(node: Node) -> Any:
    """The fake tensors or the symbolic size that a node of a lowered graph gives, or None."""
    return node.meta.get("val")


def insert_call(graph: Graph, op: Any, tensor: Node, *args: Any) -> Node:
    """Insert a call into a lowered graph, with the fake value that Inductor expects on each node."""
    node = graph.call_function(op, (tensor, *args))
    with fake_value(tensor).fake_mode:
        node.meta["val"] = op(*(fake_value(arg) if isinstance(arg, torch.fx.Node) else arg for arg in node.args))
    return node


def materialized(tensor: Tensor) -> Tensor:
    """In a decomposition: make Inductor store this tensor contiguously, and not recompute it for each reader."""
    tensor = tensor.contiguous()
    stored: Tensor = require("torch._inductor.inductor_prims:force_stride_order")(tensor, tensor.stride())
    return stored


def untraced(op: Any, *args: Any) -> Any:
    """In a decomposition: call ``op`` for the shapes and strides of its result, without adding it to the graph."""
    with require("torch.fx.experimental.proxy_tensor:disable_proxy_modes_tracing")():
        return op(*args)
