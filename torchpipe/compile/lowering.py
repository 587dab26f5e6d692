"""Turn a function of tensors into generated kernels. A stage that fails is skipped."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from torchpipe.compile import channels_last, cpu, cuda_graph
from torchpipe.compile.autocast_state import restored_after_error
from torchpipe.compile.torch_private import inductor
from torchpipe.compile.torch_private.lookup import MissingTorchName
from torchpipe.compile.verify import Kernel, detached, first_line


class Lowered(NamedTuple):
    """The fastest working form of a function, whether a CUDA graph can hold it, and a warning if a stage failed."""

    kernel: Kernel
    can_capture: bool
    warning: str | None


def compile_function(eager: Kernel, examples: Sequence[Any]) -> Lowered:
    """Compile a function that autograd need not track. With dynamic shapes, ``examples`` are fake tensors."""
    examples, warning = detached(examples), None
    is_on_gpu = cuda_graph.are_on_one_gpu(examples)
    try:
        table = channels_last.decompositions() if is_on_gpu else cpu.plugin().make_decompositions()
        lowered = inductor.lower(eager, examples, table)
    except Exception as error:  # torch's own operators give the same results
        lowered = inductor.lower(eager, examples, {})
        if isinstance(error, MissingTorchName):
            warning = f"runs without torchpipe's faster CPU operators: {error}"
    try:
        can_capture = is_on_gpu and cuda_graph.can_capture(lowered)
    except MissingTorchName as error:
        can_capture, warning = False, f"runs without a CUDA graph: {error}"
    try:
        placeholders = lowered.graph.find_nodes(op="placeholder")
        kernel = compile_with_inductor(lowered, list(map(inductor.fake_value, placeholders)))
    except Exception as error:
        kernel = eager if is_on_gpu else torch.no_grad()(lowered.forward)
        warning = f"runs on torch's own kernels, as none could be generated: {first_line(error)}"
    return Lowered(kernel, can_capture, warning)


def compile_with_inductor(module: GraphModule, examples: Sequence[Any]) -> Kernel:
    """Generate kernels for a graph. If an input requires a gradient, Inductor also compiles a backward pass."""
    copied = GraphModule(module, copy.deepcopy(module.graph))  # Inductor edits the graph that it is given
    with restored_after_error():
        return inductor.generate_kernels(copied, examples, cpu.plugin().graph_pass)
