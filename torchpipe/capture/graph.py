"""One trace of a Step: joined with its backward pass, compiled, and checked against an eager run."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torchpipe.capture import torch_internals
from torchpipe.capture.assignments import defer_assignments
from torchpipe.capture.bounds import check_indices
from torchpipe.capture.cuda_graph import Replayed, can_replay
from torchpipe.capture.gradients import Computed
from torchpipe.capture.rewrites import rewrites
from torchpipe.capture.verify import Kernel, Trial, dry_run


class Unfit(Exception):
    """A Step that was traced, and still has to run eagerly. The message says why."""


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
    """

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        self.module, self.name, nodes = module, "", module.graph
        self.compiled: Any = None
        self.loss: int | None = None
        self.facts: dict[str, str] = {}
        for node, value in zip(nodes.find_nodes(op="placeholder"), inputs):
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

    def compile(
        self,
        inputs: Sequence[Any],
        seed: Tensor | None,
        wanted: set[Tensor] | None,
        others_follow: bool,
        resident: set[int],
    ) -> str | None:
        """Set ``compiled``, and say in what it falls short. The inputs and the random generators stay as they are.

        Args:
            inputs: This batch's inputs.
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
                raise Unfit("its loss reaches none of the parameters that are optimized")
            if others_follow and any(reach and set(self._leaves).isdisjoint(reach) for reach in reaches):
                raise Unfit("it leaves a tensor with a graph that a later Step might use. Detach it")
            eager, inputs = self._joint(self.loss), [*inputs, seed]
        elif len({tuple(reach) for reach in reaches if reach}) > 1:
            # A compiled backward pass gives zeros where autograd gives None, and an optimizer tells the two apart.
            raise Unfit(
                "its outputs depend on different parameters. Work out the loss in the Step, and put none of your own "
                "operators between it and Backward"
            )
        trial = Trial(eager, inputs, self._outputs)
        if self.loss is None and any(reaches):
            if self.module.graph.find_nodes(op="call_method", target="requires_grad_"):
                raise Unfit("it differentiates by its inputs, and one of your operators stands before its Backward")
            compiled, shortfall = _generated(self.module, inputs), None
        else:
            compiled, shortfall = _fastest(eager, trial, resident)
        outcome = trial.run(compiled)
        if not trial.accepts(outcome):
            raise Unfit("its compiled form gave other results than an eager step")
        self.compiled, self._shared = compiled, self._shared_gradients(outcome.results, inputs)
        return shortfall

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
            raise Unfit(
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
            *inputs, seed = _detached(given)
            leaves = [inputs[number].requires_grad_() for number in numbers]
            with torch.enable_grad():
                outputs = module(*inputs)
                loss = outputs[position]
                if loss.numel() != 1:
                    raise Unfit("its loss is not one number")
                gradients = torch.autograd.grad(loss, leaves, seed.to(loss).expand_as(loss))
            if any(gradient.layout is not torch.strided for gradient in gradients):
                raise Unfit("it has sparse gradients")
            return [*_detached(outputs), *map(_laid_out, gradients, leaves)]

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


def _fastest(eager: Kernel, trial: Trial, resident: set[int]) -> tuple[Kernel, str | None]:
    """The fastest working form of a function that needs no autograd around it, and what kept it from being faster."""
    inputs, shortfall = _detached(trial.inputs), None
    try:
        lowered = torch_internals.lower(eager, inputs, rewrites())
    except Exception:  # a rewrite is never the reason to give up
        lowered = torch_internals.lower(eager, inputs, {})
    try:
        placeholders = [node.meta["val"] for node in lowered.graph.find_nodes(op="placeholder")]
        kernel = _generated(lowered, placeholders)
    except Exception as error:
        kernel = torch.no_grad()(lowered.forward)
        shortfall = f"runs on torch's own kernels, as none could be generated: {first_line(error)}"
    if not can_replay(lowered, inputs):
        return kernel, shortfall
    try:
        replayed = dry_run(lambda *given: Replayed(kernel, given, resident), trial.inputs)
        if not trial.accepts(trial.run(replayed)):
            raise Unfit("its first replay gave other results than an eager step")
    except Exception as error:
        return kernel, shortfall or f"runs without a CUDA graph: {first_line(error)}"
    return replayed, shortfall


def _generated(module: GraphModule, inputs: Sequence[Any]) -> Kernel:
    threaded = torch.get_num_threads() > 1  # a guard watches this
    return torch_internals.generate_kernels(copy.deepcopy(module), inputs, check_indices if threaded else None)


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def _detached(values: Sequence[Any]) -> list[Any]:
    return [value.detach() if isinstance(value, Tensor) else value for value in values]


def _memory(values: Sequence[Any]) -> list[Any]:
    dense = [value for value in values if isinstance(value, Tensor) and value.layout is torch.strided]
    return [(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in dense]


def _laid_out(gradient: Tensor, leaf: Tensor) -> Tensor:
    """``gradient`` in the memory layout that autograd would give ``leaf.grad``."""
    return gradient if gradient.stride() == leaf.stride() else torch.empty_like(leaf).copy_(gradient)
