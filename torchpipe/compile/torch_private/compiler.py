"""From a trace to basic operators, and through Inductor to kernels."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from torchpipe.compile.torch_private.cpp import building_together
from torchpipe.compile.torch_private.finding import find, known, replaced, version
from torchpipe.compile.torch_private.symbols import usual

_COMPILER_SETTINGS = {
    "fallback_random": True,  # the same draws as in an eager step, which a graph could not be compared with otherwise
    "triton.cudagraphs": False,
}
_CPU_SETTINGS = {
    "emulate_precision_casts": True,  # under autocast, the same rounding and overflows
    "pattern_matcher": False,  # it would undo some of our rewrites
    "size_asserts": False,  # the guards have checked them
    "alignment_asserts": False,
}


def is_fake(tensor: Tensor) -> bool:
    return bool(find("torch._subclasses.fake_tensor", "is_fake")(tensor))


def lower(function: Callable[..., Any], inputs: Sequence[Any], rewrites: dict[Any, Any]) -> GraphModule:
    """``function`` as a graph of torch's basic operators. Nothing is computed."""
    make_fx = find("torch.fx.experimental.proxy_tensor", "make_fx")
    mode = "fake" if all(isinstance(value, Tensor) for value in inputs) else "symbolic"
    trace = make_fx(lambda *given: function(*given), rewrites, tracing_mode=mode, _allow_non_fake_inputs=True)
    graph: GraphModule = trace(*inputs)
    return graph


def generate_kernels(
    graph: GraphModule, inputs: Sequence[Any], edit: Callable[[Graph], None] | None
) -> Callable[..., Any]:
    """Compile a graph with Inductor, which first gives its basic operators to ``edit``. It needs a C++ compiler."""
    is_on_cpu = all(value.is_cpu for value in inputs if isinstance(value, Tensor))
    settings = known(find("torch._inductor.config"), _COMPILER_SETTINGS | (_CPU_SETTINGS if is_on_cpu else {}))
    if edit is not None:
        passes = find("torch._inductor.custom_graph_pass")
        # The compiler's cache on disk tells edits apart by their source.
        methods = {
            "__call__": staticmethod(edit),
            "uuid": lambda _: passes.get_hash_for_files((inspect.getfile(edit),)),
        }
        settings["post_grad_custom_pre_pass"] = type("Edit", (passes.CustomGraphPass,), methods)()
    # Nor would it tell kernels apart that were made for other usual lengths, and may round differently.
    config = find("torch.compiler.config")
    lengths = "".join(f" {usual(value)}" for value in inputs if not isinstance(value, Tensor))
    with (
        config.patch(cache_key_tag=config.cache_key_tag + lengths),
        building_together(),
        _expanding_indices(),
        _listing_generated() as generated,
    ):
        compiled: Callable[..., Any] = find("torch._inductor", "compile")(graph, list(inputs), settings)
    has_backward = any(value.requires_grad for value in inputs if isinstance(value, Tensor))
    return _Unwrapped(compiled, *generated) if is_on_cpu and len(generated) == 1 and not has_backward else compiled


def _expanding_indices() -> contextlib.AbstractContextManager[Any]:
    """To find strides, Inductor has SymPy try all its ways to simplify an index, for a third of a warm-up."""
    import sympy  # type: ignore[import-untyped]

    quick = SimpleNamespace(**vars(sympy) | {"simplify": sympy.expand})
    return replaced(find("torch._inductor.sizevars"), "sympy", quick)


@contextlib.contextmanager
def _listing_generated() -> Iterator[list[Any]]:
    """The graphs that Inductor makes in the block, or finds on disk."""
    kind, found = find("torch._inductor.output_code", "CompiledFxGraph"), []
    finish: Any = getattr(kind, "post_compile", None)

    def noting(graph: Any, *arguments: Any, **options: Any) -> Any:
        if hasattr(graph, "current_callable"):
            found.append(graph)
        return finish(graph, *arguments, **options)

    with replaced(kind, "post_compile", noting):
        yield found


class _Unwrapped:
    """Calls generated code directly, once a first call has shown that its wrappers only pass the tensors through."""

    def __init__(self, wrapped: Callable[..., Any], generated: Any) -> None:
        self._wrapped, self._generated = wrapped, generated
        self._is_direct: bool | None = None
        self._written: list[int] = []

    def __call__(self, *inputs: Any) -> Any:
        if not self._is_direct:
            return self._watch(inputs) if self._is_direct is None else self._wrapped(*inputs)
        if self._written:
            torch.autograd.graph.increment_version([inputs[number] for number in self._written])
        had_gradients = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)
            return self._generated.current_callable(list(inputs))
        finally:
            torch._C._set_grad_enabled(had_gradients)

    def _watch(self, inputs: Sequence[Any]) -> Any:
        call, seen = self._generated.current_callable, []

        def noting(given: list[Any]) -> Any:
            seen.extend(given)
            seen.extend(results := call(given))
            return results

        versions = list(map(version, inputs))
        with replaced(self._generated, "current_callable", noting):
            outputs = self._wrapped(*inputs)
        passes_through = list(map(id, seen)) == list(map(id, [*inputs, *outputs]))
        self._is_direct = passes_through and not torch.is_autocast_enabled("cpu")
        changed = (number for number, value in enumerate(inputs) if version(value) != versions[number])
        self._written = [number for number in changed if isinstance(inputs[number], Tensor)]
        return outputs


def in_memory(tensor: Tensor) -> Tensor:
    """While lowering: have Inductor write this tensor out, and not work it out anew wherever it is read."""
    force = find("torch._inductor.inductor_prims", "force_stride_order")
    tensor = tensor.contiguous()
    return tensor if force is None else force(tensor, tensor.stride())


def untraced(operator: Any, *arguments: Any) -> Any:
    """While lowering: the shapes and strides that an operator would give, without putting it in the graph."""
    with find("torch.fx.experimental.proxy_tensor", "disable_proxy_modes_tracing")():
        return operator(*arguments)
