"""One trace of a Step: joined with its backward pass, compiled, and checked against an eager run."""

import copy
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torchpipe.compile import torch_private
from torchpipe.compile.assignments import defer_assignments
from torchpipe.compile.compiling import detached, fastest, generated
from torchpipe.compile.joint_gradients import Computed
from torchpipe.compile.verify import Fallback, Kernel, Trial, dry_run


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def mark_loss(loss: Tensor, held: int) -> Tensor:
    """Leave a node in the trace that says which tensor is the loss, and a guard on ``held``."""
    return loss


class Graph:
    """A trace, and what runs in its place.

    Attributes:
        module: The trace itself, which runs eager kernels under autograd.
        loss: Which of its outputs is the loss, if the gradients are worked out along with it.
        facts: The shapes and Python values that it holds for, by where they were read.
        name: A digest of those facts.
        assigned: The inputs whose ``data`` it assigns to. Their new values are its last outputs.
        compiled: What runs in its place.
        is_checked: Whether that has been compared with an eager step.
    """

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        self.module, self.name, nodes = module, "", module.graph
        self.compiled: Any = None
        self.loss: int | None = None
        self.facts: dict[str, str] = {}
        self.is_checked = False
        placeholders = nodes.find_nodes(op="placeholder")
        self._lengths = [number for number, value in enumerate(inputs) if not isinstance(value, Tensor)]
        self._traced = [torch_private.traced_value(node) for node in placeholders] if self._lengths else []
        for node, value in zip(placeholders, self._traced or inputs):
            if isinstance(value, Tensor):
                kind = f"{tuple(value.shape)} {value.dtype}{' with a gradient' * value.requires_grad}"
                self.facts[f"the tensor {node.name.strip('_').removeprefix('l_')}"] = kind
        self.assigned = defer_assignments(nodes, inputs)
        outputs = nodes.find_nodes(op="output")[0].args[0]
        # Only a separate backward pass saves the memory that activation checkpointing is there to save.
        recomputes = any("checkpoint" in str(node.target) for node in nodes.nodes if node.op == "call_function")
        for mark in nodes.find_nodes(op="call_function", target=mark_loss):
            if mark.args[0] in outputs and not recomputes:
                self.loss = outputs.index(mark.args[0])
            nodes.erase_node(mark)
        module.recompile()
        self._outputs = len(outputs)
        self._leaves: list[int] = []
        self._shared: list[int] = []

    def take_name(self) -> None:
        """Once the facts are complete. Branches on a dynamic length are no facts, but show in the code."""
        known = repr(sorted(self.facts.values())) + (self.module.code if self._lengths else "")
        self.name = hashlib.sha256(known.encode()).hexdigest()[:16]

    def compile(
        self,
        inputs: Sequence[Any],
        lengths: list[int],
        seed: Tensor | None,
        wanted: set[Tensor] | None,
        others_follow: bool,
        resident: set[int],
    ) -> str | None:
        """Set ``compiled``, and say in what it falls short. The inputs and the random generators stay as they are.

        Args:
            inputs: This batch's inputs.
            lengths: The usual value of each dynamic length, by which kernels are chosen.
            seed: The gradient of the loss itself, if there is a loss.
            wanted: The parameters to differentiate, or None for all.
            others_follow: Whether the chain goes on to a Backward that this graph does not feed.
            resident: The ``id`` of each input that is not the batch's, such as a parameter.
        """
        reaches = dry_run(self._reaches, inputs)
        eager: Kernel = self.module
        if self.loss is not None:
            reached = reaches[self.loss]
            self._leaves = [n for n in reached if wanted is None or inputs[n] in wanted or not inputs[n].is_leaf]
            if not self._leaves:
                raise Fallback("its loss reaches none of the parameters that are optimized")
            if others_follow and any(reach and set(self._leaves).isdisjoint(reach) for reach in reaches):
                raise Fallback("it leaves a tensor with a graph that a later Step might use. Detach it")
            eager, inputs = self._joint(self.loss), [*inputs, seed]
        elif len({tuple(reach) for reach in reaches if reach}) > 1:
            # A compiled backward pass gives zeros where autograd gives None, and an optimizer tells the two apart.
            raise Fallback(
                "its outputs depend on different parameters. Work out the loss in the Step, and put none of your own "
                "operators between it and Backward"
            )
        symbols = torch_private.Symbols(self._traced, lengths) if lengths else None
        examples = inputs if symbols is None else [*symbols.inputs, *map(symbols.fake, inputs[len(self._traced) :])]
        if self.loss is None and any(reaches):
            if self.module.graph.find_nodes(op="call_method", target="requires_grad_"):
                raise Fallback("it differentiates by its inputs, and one of your operators stands before its Backward")
            self.compiled, shortfall = generated(self.module, examples), None
        else:
            self.compiled, shortfall = fastest(eager, examples, Trial(eager, inputs, self._outputs), resident)
        self._eager = eager
        if symbols is not None:
            self._holds_for = symbols.conditions()
        return shortfall

    def lengths(self, inputs: Sequence[Any]) -> list[int]:
        """This batch's value for each dynamic length."""
        return [inputs[number] for number in self._lengths]

    def fits(self, inputs: Sequence[Any]) -> bool:
        """Whether the kernels hold for these lengths. A long sum, for one, is added up otherwise than a short one."""
        return not self._lengths or self._holds_for(*self.lengths(inputs))

    @functools.cached_property
    def for_other_lengths(self) -> "Graph":
        """The same trace, yet to be compiled, for the batches that do not fit."""
        twin = copy.copy(self)
        twin.name = f"{self.name}+"
        twin.compiled, twin.is_checked = None, False
        return twin

    def check(self, inputs: Sequence[Any], seed: Tensor | None) -> None:
        """Compare the compiled form with an eager step, on a batch that fits."""
        trial = Trial(self._eager, inputs if seed is None else [*inputs, seed], self._outputs)
        outcome = trial.run(self.compiled)
        if not trial.accepts(outcome):
            raise Fallback("its compiled form gave other results than an eager step")
        self._shared = self._shared_gradients(outcome.results, trial.inputs)
        self.is_checked = True

    def run_with_gradients(self, inputs: Sequence[Any], seed: Tensor) -> tuple[Sequence[Any], Computed]:
        """The trace's outputs, and the gradients of its loss."""
        results = self.compiled(*inputs, seed)
        leaves = [inputs[number] for number in self._leaves]
        gradients = list(results[self._outputs :])
        for number in self._shared:
            gradients[number] = torch.empty_like(leaves[number]).copy_(gradients[number])
        return results[: self._outputs], Computed(results[self.loss], seed, leaves, gradients)

    def _reaches(self, *given: Any) -> list[list[int]]:
        """For each output, the inputs that its gradient would reach."""
        inputs = [v.detach().requires_grad_(v.requires_grad) if isinstance(v, Tensor) else v for v in given]
        numbers = {id(value): number for number, value in enumerate(inputs)}
        before = _memory(inputs)
        outputs = self.module(*inputs)
        if _memory(inputs) != before:
            raise Fallback(
                "it gives a parameter or an input other memory or another shape, as `weight.data = ...` does. "
                "Write `weight.data.copy_(...)`"
            )
        reaches = []
        for output in outputs:
            seen, waiting = set(), [getattr(output, "grad_fn", None)]
            while waiting:
                if (node := waiting.pop()) is not None and node not in seen:
                    seen.add(node)
                    waiting += [earlier for earlier, _ in node.next_functions]
            found = (numbers.get(id(getattr(node, "variable", None))) for node in seen)
            reaches.append(sorted(number for number in found if number is not None))
        return reaches

    def _joint(self, position: int) -> Kernel:
        """The function from the inputs and the seed to the outputs and the gradients."""
        module, numbers = self.module, self._leaves

        def joint(*given: Any) -> list[Any]:
            *inputs, seed = detached(given)
            leaves = [inputs[number].requires_grad_() for number in numbers]
            with torch.enable_grad():
                outputs = module(*inputs)
                loss = outputs[position]
                if loss.numel() != 1:
                    raise Fallback("its loss is not one number")
                gradients = torch.autograd.grad(loss, leaves, seed.to(loss).expand_as(loss))
            if any(gradient.layout is not torch.strided for gradient in gradients):
                raise Fallback("it has sparse gradients")
            return [*detached(outputs), *map(_laid_out, gradients, leaves)]

        return joint

    def _shared_gradients(self, results: Sequence[Any], inputs: Sequence[Any]) -> list[int]:
        """Those that are not theirs alone to overwrite, as when two parameters are added and get the same tensor."""
        others = [*inputs, *results[: self._outputs], *self.module.buffers()]
        taken = {v.untyped_storage().data_ptr() for v in others if isinstance(v, Tensor) and v.layout is torch.strided}
        shared = []
        for number, (gradient, leaf) in enumerate(zip(results[self._outputs :], self._leaves)):
            address = gradient.untyped_storage().data_ptr()
            if address in taken or gradient.stride() != inputs[leaf].stride():
                shared.append(number)
            taken.add(address)
        return shared


def _memory(values: Sequence[Any]) -> list[Any]:
    dense = [value for value in values if isinstance(value, Tensor) and value.layout is torch.strided]
    return [(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in dense]


def _laid_out(gradient: Tensor, leaf: Tensor) -> Tensor:
    """``gradient`` in the memory layout that autograd would give ``leaf.grad``."""
    return gradient if gradient.stride() == leaf.stride() else torch.empty_like(leaf).copy_(gradient)
