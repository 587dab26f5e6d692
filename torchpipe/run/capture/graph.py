"""One trace of a Step: joined with its backward pass, compiled, and checked against an eager run."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torchpipe.core import generators
from torchpipe.run.capture import private
from torchpipe.run.capture.replay import Replayed, can_replay

Kernel = Callable[..., Any]


class Unfit(Exception):
    """A Step that was traced, and still has to run eagerly. The message says why."""


@torch.compiler.allow_in_graph
def mark_loss(loss: Tensor, held: int) -> Tensor:
    """Leave a node in the trace that says which tensor is the loss, and a guard on ``held``."""
    return loss


class Graph:
    """A trace, and what runs in its place.

    Attributes:
        module: The trace itself, which runs eager kernels under autograd.
        loss: Which of its outputs is the loss, if the gradients are worked out along with it.
        facts: The shapes and Python values that it holds for, by where they were read.
    """

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        self.module, self.name = module, ""
        self.compiled: Kernel | None = None
        self.loss: int | None = None
        self.facts = {"the number of operations": str(len(module.graph.nodes))}
        for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs):
            if isinstance(value, Tensor):
                kind = f"{tuple(value.shape)} {value.dtype}{' with a gradient' * value.requires_grad}"
                self.facts[f"the tensor {node.name.strip('_').removeprefix('l_')}"] = kind
        outputs = module.graph.find_nodes(op="output")[0].args[0]
        for mark in module.graph.find_nodes(op="call_function", target=mark_loss):
            # Only a separate backward pass saves the memory that activation checkpointing is there to save.
            recomputes = any(
                "checkpoint" in str(node.target) for node in module.graph.nodes if node.op == "call_function"
            )
            if mark.args[0] in outputs and not recomputes:
                self.loss = outputs.index(mark.args[0])
            module.graph.erase_node(mark)
        module.recompile()
        self._outputs = len(outputs)
        self._leaves: list[int] = []
        self._shared: list[int] = []

    def compile(
        self,
        inputs: Sequence[Any],
        seed: Tensor | None,
        wanted: list[Tensor] | None,
        others_follow: bool,
        resident: set[int],
    ) -> str | None:
        """Set ``compiled``, and say in what it falls short. The inputs and the random generators stay as they are.

        Args:
            inputs: This batch's inputs.
            seed: The gradient of the loss itself, if there is a loss.
            wanted: The parameters to differentiate, or None for all.
            others_follow: Whether the chain goes on to a Backward that this graph does not feed.
            resident: The ``id`` of each parameter and buffer.
        """
        reaches = _dry_run(lambda *given: self._reaches(given), inputs)
        eager: Kernel = self.module
        if seed is not None and self.loss is not None:
            allowed = None if wanted is None else set(wanted)
            self._leaves = [
                i for i in reaches[self.loss] if allowed is None or inputs[i] in allowed or not inputs[i].is_leaf
            ]
            if not self._leaves:
                raise Unfit("its loss reaches none of the parameters that are optimized")
            if others_follow and any(reach and set(self._leaves).isdisjoint(reach) for reach in reaches):
                raise Unfit("it leaves a tensor with a graph that a later Step might use. Detach it")
            eager, inputs = self._joint(), [*inputs, seed]
        elif len({tuple(reach) for reach in reaches if reach}) > 1:
            # A compiled backward pass gives zeros where autograd gives None, and an optimizer tells the two apart.
            raise Unfit(
                "its outputs depend on different parameters. Work out the loss in the Step, and put none of your own "
                "operators between it and Backward"
            )
        expected = _dry_run(eager, inputs)
        if seed is None and any(reaches):
            compiled = private.generate_kernels(copy.deepcopy(self.module), inputs)
            shortfall = None
        else:
            compiled, shortfall = _fastest(eager, inputs, expected, resident)
        results = _dry_run(compiled, inputs)
        if not _agree(results, expected):
            raise Unfit("its compiled form gave other results than an eager step")
        self._shared = self._shared_gradients(results, inputs)
        self.compiled = compiled
        return shortfall

    def _reaches(self, inputs: Sequence[Any]) -> list[list[int]]:
        """For each output, the inputs that its gradient would reach."""
        inputs = [v.detach().requires_grad_(v.requires_grad) if isinstance(v, Tensor) else v for v in inputs]
        numbers = {id(value): number for number, value in enumerate(inputs)}
        reaches = []
        for output in self.module(*inputs):
            seen, waiting = set(), [getattr(output, "grad_fn", None)]
            while waiting:
                if (node := waiting.pop()) is not None and node not in seen:
                    seen.add(node)
                    waiting += [earlier for earlier, _ in node.next_functions]
            found = (numbers.get(id(getattr(node, "variable", None))) for node in seen)
            reaches.append(sorted(number for number in found if number is not None))
        return reaches

    def _joint(self) -> Kernel:
        """The function from the inputs and the seed to the outputs and the gradients."""
        module, numbers, position = self.module, self._leaves, self.loss

        def joint(*given: Any) -> list[Any]:
            inputs = [value.detach() if isinstance(value, Tensor) else value for value in given[:-1]]
            leaves = [inputs[number].requires_grad_() for number in numbers]
            with torch.enable_grad():
                outputs = module(*inputs)
                loss = outputs[position]
                if loss.numel() != 1:
                    raise Unfit("its loss is not one number")
                gradients = torch.autograd.grad(loss, leaves, given[-1].to(loss).expand_as(loss))
            if any(gradient.layout is not torch.strided for gradient in gradients):
                raise Unfit("it has sparse gradients")
            detached = [value.detach() if isinstance(value, Tensor) else value for value in outputs]
            return [*detached, *map(_laid_out, gradients, leaves)]

        return joint

    def _shared_gradients(self, results: Sequence[Any], inputs: Sequence[Any]) -> list[int]:
        """Those that are not theirs alone to overwrite, as when two parameters are added and get the same tensor."""
        others = [*inputs, *results[: self._outputs]]
        taken = {value.untyped_storage().data_ptr() for value in others if isinstance(value, Tensor)}
        constants = {buffer.untyped_storage().data_ptr() for buffer in self.module.buffers()}
        shared = []
        for number, (gradient, leaf) in enumerate(zip(results[self._outputs :], self._leaves)):
            address = gradient.untyped_storage().data_ptr()
            if address in taken | constants or _laid_out(gradient, inputs[leaf]) is not gradient:
                shared.append(number)
            taken.add(address)
        return shared

    def run_with_gradients(
        self, inputs: Sequence[Any], seed: Tensor
    ) -> tuple[Sequence[Any], Tensor, list[Tensor], list[Tensor]]:
        """The outputs, the loss, the inputs that have a gradient, and those gradients."""
        results = self.compiled(*inputs, seed)  # type: ignore[misc]
        leaves = [inputs[number] for number in self._leaves]
        gradients = list(results[self._outputs :])
        for number in self._shared:
            gradients[number] = torch.empty_like(leaves[number]).copy_(gradients[number])
        return results[: self._outputs], results[self.loss], leaves, gradients


def _fastest(
    eager: Kernel, inputs: Sequence[Any], expected: Sequence[Any], resident: set[int]
) -> tuple[Kernel, str | None]:
    """The fastest working form of a function that needs no autograd around it, and what kept it from being faster."""
    detached = [value.detach() if isinstance(value, Tensor) else value for value in inputs]
    lowered = private.lower(lambda *given: eager(*given), detached)
    shortfall = None
    try:
        kernel = private.generate_kernels(copy.deepcopy(lowered), detached)
    except Exception as error:
        kernel = torch.no_grad()(lowered.forward)
        shortfall = f"runs on torch's own kernels, as none could be generated: {_first_line(error)}"
    if not can_replay(lowered, inputs):
        return kernel, shortfall
    try:
        graphed = _dry_run(lambda *given: Replayed(kernel, given, resident), inputs)
        if not _agree(_dry_run(graphed, inputs), expected):
            raise Unfit("its first replay gave other results than an eager step")
    except Exception as error:
        return kernel, shortfall or f"runs without a CUDA graph: {_first_line(error)}"
    return graphed, shortfall


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _laid_out(gradient: Tensor, leaf: Tensor) -> Tensor:
    """``gradient`` in the memory layout that autograd would give ``leaf.grad``."""
    return gradient if gradient.stride() == leaf.stride() else torch.empty_like(leaf).copy_(gradient)


def _dry_run(function: Kernel, inputs: Sequence[Any]) -> Any:
    """Call ``function``, then undo its random draws and what it wrote to its inputs, such as running statistics."""
    before = [(value, value.detach().clone()) for value in inputs if isinstance(value, Tensor)]
    try:
        with generators.preserved():
            return function(*inputs)
    finally:
        for value, earlier in before:
            if value.layout is torch.strided and not torch.equal(value, earlier):
                value.data.copy_(earlier)


def _agree(results: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Whether two runs differ by no more than rounding can explain. It is there to catch gross faults."""
    pairs = [
        (got.detach().float().nan_to_num(0, 0, 0), wanted.detach().float().nan_to_num(0, 0, 0))
        for got, wanted in zip(results, expected, strict=True)
        if isinstance(wanted, Tensor) and wanted.is_floating_point()
    ]
    sizes = [float(wanted.norm()) for _, wanted in pairs]
    # Some gradients are nothing but rounding, such as that of a bias before a BatchNorm.
    floor = 1e-2 * max(sizes, default=0)
    return all(float((got - wanted).norm()) <= 0.25 * size + floor + 1e-6 for (got, wanted), size in zip(pairs, sizes))
