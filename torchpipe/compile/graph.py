"""One trace of a Step: joined with its backward pass, compiled, and compared with eager mode."""

import copy
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torchpipe.compile import cuda_graph, traced_counts
from torchpipe.compile.assignments import defer_assignments
from torchpipe.compile.autocast_state import restored_after_error
from torchpipe.compile.gradient_buffers import GradientBuffers
from torchpipe.compile.index_ranges import insert_range_checks
from torchpipe.compile.joint_gradients import JointGradients
from torchpipe.compile.lowering import compile_function, compile_with_inductor
from torchpipe.compile.torch_private.dynamic_shapes import SymbolicInputs
from torchpipe.compile.torch_private.dynamo import example_value, fake_tensors, written_inputs
from torchpipe.compile.verify import (
    Fallback,
    Kernel,
    Mismatch,
    NeedsTorchKernels,
    Verifier,
    detached,
    first_line,
    is_strided,
    precision_of,
)
from torchpipe.utils.modules import autograd_nodes
from torchpipe.utils.torch_private import foreach


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def mark_loss(loss: Tensor, num_parameters: int) -> Tensor:
    """Mark the loss with a node in the trace. Passing ``num_parameters`` makes Dynamo guard on that number."""
    return loss


class Graph:
    """A graph that Dynamo traced, and its compiled form.

    Attributes:
        module: The traced graph.
        traced: Runs that graph on eager kernels, under autograd.
        loss: The index of the loss among the outputs, if the compiled form also computes the gradients.
        guarded_values: The shapes and Python values that the trace is guarded on, by the expression that read them.
        name: A hash of ``guarded_values``. Checkpoints store it, so the text of those values must not change.
        assigned: The indices of the inputs whose ``data`` is assigned to. Their new values are the last outputs.
        compiled: The compiled form, or None before ``compile``.
        is_checked: Whether the compiled form has been compared with eager mode.
        gives_norm: The compiled form returns the gradients' squared norm, between the outputs and the gradients.
        counted: The indices of the outputs whose item counts follow all outputs.
        on_torch_kernels: Why it runs as it was traced, without generated kernels. A resumed run keeps to that.
        warning: What to tell the user, if a stage has failed.
    """

    def __init__(
        self, module: GraphModule, inputs: Sequence[Any], counts_items: bool = False, gives_norm: bool = False
    ) -> None:
        self.module, self.name, graph = module, "", module.graph
        self.compiled: Any = None
        self.loss: int | None = None
        self.guarded_values: dict[str, str] = {}
        self.is_checked = False
        self.on_torch_kernels: str | None = None
        self.warning: str | None = None
        placeholders = graph.find_nodes(op="placeholder")
        self._size_indices = [index for index, value in enumerate(inputs) if not isinstance(value, Tensor)]
        self._fake_inputs = list(map(example_value, placeholders)) if self._size_indices else []
        for node, value in zip(placeholders, self._fake_inputs or inputs):
            if isinstance(value, Tensor):
                kind = f"{tuple(value.shape)} {value.dtype}{' with a gradient' * value.requires_grad}"
                self.guarded_values[f"the tensor {node.name.strip('_').removeprefix('l_')}"] = kind
        self.assigned = defer_assignments(graph, inputs)
        outputs = graph.find_nodes(op="output")[0].args[0]
        # Activation checkpointing saves memory only if the backward pass is compiled separately.
        recomputes = any("checkpoint" in str(node.target) for node in graph.nodes if node.op == "call_function")
        for mark in graph.find_nodes(op="call_function", target=mark_loss):
            if mark.args[0] in outputs and not recomputes:
                self.loss = outputs.index(mark.args[0])
            graph.erase_node(mark)
        insert_range_checks(module)
        self.code = module.code
        self.counted = traced_counts.add_counts(module) if counts_items else []
        self.traced: Kernel = restored_after_error()(module.forward)
        if self.counted and not any(tensor.requires_grad and not tensor.is_leaf for tensor in fake_tensors(module)):
            self.traced = traced_counts.watched(self.traced)
        self._num_outputs = len(graph.find_nodes(op="output")[0].args[0])
        self.gives_norm = gives_norm and self.loss is not None
        self._first_gradient = self._num_outputs + self.gives_norm
        bounds = len(outputs), self._num_outputs, self._first_gradient
        self._verifier = Verifier(written_inputs(module), bounds, precision_of(fake_tensors(module)))
        self._buffers: list[Tensor] = []
        self._leaf_indices: list[int] = []

    def set_name(self, with_code: bool) -> None:
        """Set ``name``, once ``guarded_values`` is complete. A branch on a dynamic size shows only in the code."""
        text = repr(sorted(self.guarded_values.values())) + (self.code if self._size_indices or with_code else "")
        self.name = hashlib.sha256(text.encode()).hexdigest()[:16]

    def compile(
        self,
        inputs: Sequence[Any],
        size_hints: list[int],
        grad_output: Tensor | None,
        parameters: set[Tensor] | None,
        has_later_backward: bool,
    ) -> None:
        """Set ``compiled``. The inputs and the RNG state do not change.

        Args:
            inputs: This batch's inputs.
            size_hints: The typical value of each dynamic size, by which kernels are chosen.
            grad_output: The gradient of the loss itself, if there is a loss.
            parameters: The parameters that need gradients, or None for all.
            has_later_backward: Whether a later Backward in the chain takes its loss from another Step.
        """
        dependencies = self._verifier.dry_run(self._dependencies, inputs)
        self._eager = self.traced
        if self.loss is not None:
            used = dependencies[self.loss]
            leaves = [i for i in used if parameters is None or inputs[i] in parameters or not inputs[i].is_leaf]
            self._leaf_indices = leaves
            if not leaves:
                raise Fallback("its loss depends on none of the parameters that are optimized")
            if has_later_backward and any(each and set(leaves).isdisjoint(each) for each in dependencies):
                raise Fallback("it leaves a tensor with an autograd graph that a later Step might use. Detach it")
            self._eager, inputs = self._forward_and_backward(self.loss), [*inputs, grad_output]
        elif len({tuple(each) for each in dependencies if each}) > 1:
            # A compiled backward pass gives zeros where autograd gives None, and optimizers treat those differently.
            raise Fallback(
                "its outputs depend on different parameters. Compute the loss in the Step, and put none of your own "
                "operators between the Step and Backward"
            )
        examples, symbolic = inputs, SymbolicInputs(self._fake_inputs, size_hints) if size_hints else None
        if symbolic is not None:
            examples = [*symbolic.inputs, *map(symbolic.fake, inputs[len(self._fake_inputs) :])]
        needs_autograd = self.loss is None and any(dependencies)
        if needs_autograd and self.module.graph.find_nodes(op="call_method", target="requires_grad_"):
            raise Fallback("it needs gradients for its inputs, and one of your operators comes before Backward")
        self._can_capture = not needs_autograd and cuda_graph.are_on_one_gpu(fake_tensors(self.module))
        self.compiled = self._eager
        try:
            if self.on_torch_kernels is None and needs_autograd:
                self.compiled = compile_with_inductor(self.module, examples)
            elif self.on_torch_kernels is None:
                self.compiled, self._can_capture, self.warning = compile_function(self._eager, examples)
        except Fallback:
            raise
        except Exception as error:
            causes = error, error.__cause__, error.__context__
            is_expected = any(isinstance(cause, NeedsTorchKernels) for cause in causes)
            self.on_torch_kernels = "" if is_expected else f"none could be generated: {first_line(error)}"
        if symbolic is not None:
            self._size_guard = symbolic.guard()

    def lengths(self, inputs: Sequence[Any]) -> list[int]:
        """This batch's value for each dynamic size."""
        return [inputs[index] for index in self._size_indices]

    def is_valid_for(self, inputs: Sequence[Any]) -> bool:
        """Whether the kernels are valid for this batch's sizes. A long sum needs another kernel than a short one."""
        return not self._size_indices or self._size_guard(*self.lengths(inputs))

    @functools.cached_property
    def for_other_sizes(self) -> "Graph":
        """An uncompiled copy of this trace, for the batches that the kernels are not valid for."""
        other = copy.copy(self)
        other.name, other.compiled, other.is_checked, other._buffers = f"{self.name}+", None, False, []
        return other

    def check(
        self, inputs: Sequence[Any], grad_output: Tensor | None, static_ids: set[int], buffers: GradientBuffers | None
    ) -> None:
        """Compare the compiled form with eager mode, on a batch that the kernels are valid for, and capture it.

        ``static_ids`` has the ``id`` of each input that is not part of the batch, such as a parameter.
        """
        inputs = inputs if grad_output is None else [*inputs, grad_output]

        def compiled(*args: Any) -> Any:
            results = self.compiled(*args)
            self._gradients_to_copy = self._find_gradients_to_copy(results, args)
            return results

        try:
            if self.compiled is not self._eager:
                self._verifier.compare("its compiled form", compiled, self._eager, inputs)
        except Mismatch as error:
            self.compiled, self.on_torch_kernels = self._eager, str(error)
        if self.compiled is self._eager:
            self._verifier.dry_run(compiled, inputs)
        if self.on_torch_kernels:
            self.warning = f"runs on torch's own kernels, as {self.on_torch_kernels}"
        if self._can_capture and buffers is not None:
            self._capture(inputs, static_ids, buffers)
        self.is_checked = True

    def _capture(self, inputs: Sequence[Any], static_ids: set[int], buffers: GradientBuffers) -> None:
        kernel, outputs = self.compiled, self._num_outputs
        leaves = [inputs[index] for index in self._leaf_indices]
        stay = all(leaf.is_leaf and id(leaf) in static_ids for leaf in leaves)
        gradients = list(map(buffers.latest, leaves)) if stay else []
        buffers.vacate(leaves, gradients)

        def in_place(*args: Any) -> Any:
            results = kernel(*args)
            foreach("copy_", gradients, list(results[outputs:]))
            return results[:outputs]

        def captured(*args: Any) -> cuda_graph.CudaGraphs:
            return cuda_graph.CudaGraphs(in_place if gradients else kernel, args, static_ids, self._verifier)

        try:
            graphs = self._verifier.dry_run(captured, inputs)
            self._verifier.compare("its first replay", lambda *args: [*graphs(*args), *gradients], self._eager, inputs)
            self.compiled, self._buffers = graphs, gradients
        except Exception as error:
            self.warning = self.warning or f"runs without a CUDA graph: {first_line(error)}"

    def run_with_gradients(
        self, inputs: Sequence[Any], grad_output: Tensor, buffers: GradientBuffers | None
    ) -> tuple[Sequence[Any], JointGradients]:
        """Return the trace's outputs, and the gradients of its loss."""
        leaves = [inputs[index] for index in self._leaf_indices]
        if self._buffers and buffers is not None:
            buffers.vacate(leaves, self._buffers)
            results = self.compiled(*inputs, grad_output)
            return results, JointGradients(results[self.loss], grad_output, leaves, self._buffers)
        results = self.compiled(*inputs, grad_output)
        gradients = list(results[self._first_gradient :])
        for index in self._gradients_to_copy:
            gradients[index] = torch.empty_like(leaves[index]).copy_(gradients[index])
        joint = JointGradients(results[self.loss], grad_output, leaves, gradients)
        joint.squared_norm = results[self._num_outputs] if self.gives_norm else None
        return results[: self._num_outputs], joint

    def _dependencies(self, *args: Any) -> list[list[int]]:
        """For each output, the indices of the inputs that its backward pass would give a gradient."""
        inputs = [v.detach().requires_grad_(v.requires_grad) if isinstance(v, Tensor) else v for v in args]
        indices = {id(value): index for index, value in enumerate(inputs)}
        before = _addresses_and_layouts(inputs)
        outputs = self.traced(*inputs)
        if _addresses_and_layouts(inputs) != before:
            raise Fallback(
                "it replaces the memory or the shape of a parameter or an input, as `weight.data = ...` does. "
                "Write `weight.data.copy_(...)`"
            )
        dependencies = []
        for output in outputs:
            nodes = autograd_nodes([output] if isinstance(output, Tensor) else [])
            found = (indices.get(id(getattr(node, "variable", None))) for node in nodes)
            dependencies.append(sorted(index for index in found if index is not None))
        return dependencies

    def _forward_and_backward(self, loss_index: int) -> Kernel:
        """The joint function: from the inputs and ``grad_output`` to the outputs and the gradients."""
        traced, leaf_indices, gives_norm = self.traced, self._leaf_indices, self.gives_norm

        def joint(*args: Any) -> list[Any]:
            *inputs, grad_output = detached(args)
            leaves = [inputs[index].requires_grad_() for index in leaf_indices]
            with torch.enable_grad():
                outputs = traced(*inputs)
                loss = outputs[loss_index]
                if loss.numel() != 1:
                    raise Fallback("its loss is not a single number")
                gradients = torch.autograd.grad(loss, leaves, grad_output.to(loss).expand_as(loss))
            if not all(map(is_strided, gradients)):
                raise Fallback("it has sparse gradients")
            norm = [functools.reduce(torch.add, map(_sum_of_squares, gradients))] if gives_norm else []
            return [*detached(outputs), *norm, *map(_in_layout_of_leaf, gradients, leaves)]

        return joint

    def _find_gradients_to_copy(self, results: Sequence[Any], inputs: Sequence[Any]) -> list[int]:
        """The gradients that have the wrong strides or share memory, as those of two added parameters do."""
        others = [*inputs, *results[: self._num_outputs], *self.module.buffers()]
        in_use = {value.untyped_storage().data_ptr() for value in others if is_strided(value)}
        to_copy = []
        for index, (gradient, leaf) in enumerate(zip(results[self._first_gradient :], self._leaf_indices)):
            address = gradient.untyped_storage().data_ptr()
            if address in in_use or gradient.stride() != inputs[leaf].stride():
                to_copy.append(index)
            in_use.add(address)
        return to_copy


def _addresses_and_layouts(values: Sequence[Any]) -> list[Any]:
    return [(value.data_ptr(), value.shape, value.stride()) for value in values if is_strided(value)]


def _sum_of_squares(gradient: Tensor) -> Tensor:
    values = gradient.abs() if gradient.is_complex() else gradient
    return values.to(torch.promote_types(values.dtype, torch.float32)).square().sum()


def _in_layout_of_leaf(gradient: Tensor, leaf: Tensor) -> Tensor:
    """``gradient`` with the strides that autograd would give ``leaf.grad``."""
    return gradient if gradient.stride() == leaf.stride() else torch.empty_like(leaf).copy_(gradient)
