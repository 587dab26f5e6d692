"""Turn a function of tensors into generated kernels and a CUDA graph. A stage that fails is skipped."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torchpipe.compile import cpu
from torchpipe.compile.autocast_state import restored_after_error
from torchpipe.compile.cuda_graph import CudaGraphRunner, can_capture
from torchpipe.compile.torch_private import inductor
from torchpipe.compile.torch_private.lookup import MissingTorchName
from torchpipe.compile.verify import Kernel, Verifier, detached, first_line


def compile_function(
    eager: Kernel, examples: Sequence[Any], inputs: Sequence[Any], verifier: Verifier, static_ids: set[int]
) -> tuple[Kernel, str | None]:
    """Return the fastest working form of a function that autograd need not track, and a warning if a stage failed.

    Args:
        eager: The function.
        examples: The inputs to compile for. With dynamic shapes they are fake tensors.
        inputs: The real inputs of one batch.
        verifier: Makes dry runs of the function.
        static_ids: The ``id`` of each input that is expected to keep its address.
    """
    examples, warning = detached(examples), None
    try:
        lowered = inductor.lower(eager, examples, cpu.plugin().make_decompositions())
    except Exception as error:  # torch's own operators give the same results
        lowered = inductor.lower(eager, examples, {})
        if isinstance(error, MissingTorchName):
            warning = f"runs without torchpipe's faster CPU operators: {error}"
    try:
        placeholders = lowered.graph.find_nodes(op="placeholder")
        kernel = compile_with_inductor(lowered, list(map(inductor.fake_value, placeholders)))
    except Exception as error:
        kernel = torch.no_grad()(lowered.forward)
        warning = f"runs on torch's own kernels, as none could be generated: {first_line(error)}"
    try:
        if not can_capture(lowered, examples):
            return kernel, warning
        runner = verifier.dry_run(lambda *args: CudaGraphRunner(kernel, args, static_ids, verifier), inputs)
        verifier.compare("its first replay", runner, eager, inputs)
    except Exception as error:
        return kernel, warning or f"runs without a CUDA graph: {first_line(error)}"
    return runner, warning


def compile_with_inductor(module: GraphModule, examples: Sequence[Any]) -> Kernel:
    """Generate kernels for a graph. If an input requires a gradient, Inductor also compiles a backward pass."""
    copied = GraphModule(module, copy.deepcopy(module.graph))  # Inductor edits the graph that it is given
    with restored_after_error():
        return inductor.generate_kernels(copied, examples, cpu.plugin().graph_pass)
