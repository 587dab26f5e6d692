"""From a function of tensors to the fastest form of it that works."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torchpipe.compile import cpu, torch_private
from torchpipe.compile.cpu.bounds import check_indices
from torchpipe.compile.cuda_graph import Replayed, can_replay
from torchpipe.compile.verify import Fallback, Kernel, Trial, dry_run, first_line


def fastest(eager: Kernel, examples: Sequence[Any], trial: Trial, resident: set[int]) -> tuple[Kernel, str | None]:
    """For a function that needs no autograd around it. Also gives what kept it from being faster."""
    examples, shortfall = detached(examples), None
    try:
        lowered = torch_private.lower(eager, examples, cpu.rewrites())
    except Exception:  # a rewrite is never the reason to give up
        lowered = torch_private.lower(eager, examples, {})
    try:
        placeholders = [node.meta["val"] for node in lowered.graph.find_nodes(op="placeholder")]
        kernel = generated(lowered, placeholders)
    except Exception as error:
        kernel = torch.no_grad()(lowered.forward)
        shortfall = f"runs on torch's own kernels, as none could be generated: {first_line(error)}"
    if not can_replay(lowered, examples):
        return kernel, shortfall
    try:
        replayed = dry_run(lambda *given: Replayed(kernel, given, resident), trial.inputs)
        if not trial.accepts(trial.run(replayed)):
            raise Fallback("its first replay gave other results than an eager step")
    except Exception as error:
        return kernel, shortfall or f"runs without a CUDA graph: {first_line(error)}"
    return replayed, shortfall


def generated(module: GraphModule, examples: Sequence[Any]) -> Kernel:
    """A graph on generated kernels."""
    threaded = torch.get_num_threads() > 1  # a guard watches this
    twin = GraphModule(module, copy.deepcopy(module.graph))  # the compiler edits what it is given
    return torch_private.generate_kernels(twin, examples, check_indices if threaded else None)


def detached(values: Sequence[Any]) -> list[Any]:
    return [value.detach() if isinstance(value, Tensor) else value for value in values]
