"""Running a few samples whole and in slices, without randomness and without leaving a trace."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchpipe.ops.steps import StepNode
from torchpipe.state.rehearsal import rehearsal
from torchpipe.utils.errors import PipelineError
from torchpipe.utils.gradients import parameters_of
from torchpipe.utils.modules import layer_paths
from torchpipe.utils.nested import tensors
from torchpipe.utils.torch_private import dispatch_mode, is_batch_norm, named_arguments

_DROPOUT_ARGUMENTS = ("dropout_p", "dropout")


def _without_randomness(op: Any, args: Any, kwargs: Any) -> Any:
    """Call an ATen operator. A random one gives the same value for each element, so the batch's shape plays no part."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return op(*args, **kwargs)
    given, name = named_arguments(op, args, kwargs), op.overloadpacket.__name__
    rates = given.keys() & (("p",) if "dropout" in name else _DROPOUT_ARGUMENTS)
    if rates or "attention" in name or "rnn" in name:
        values = list((given | dict.fromkeys(rates, 0.0)).items())
        return op(*(value for _, value in values[: len(args)]), **dict(values[len(args) :]))
    result = op(*args, **kwargs)
    if not isinstance(result, Tensor) or "rrelu" in name:
        return result
    if name == "randperm":
        return result.sort().values
    return result.fill_(1 if "bernoulli" in name else 0.5 if result.is_floating_point() else given.get("low", 0))


@contextlib.contextmanager
def dry_run(step: StepNode, dtypes: set[torch.dtype], with_autocast: bool) -> Iterator[None]:
    """Within a block the Step draws no random numbers of torch's, and whatever it changes is put back.

    ``dtypes`` gets those of all that it computes.
    """

    def call(op: Any, args: Any, kwargs: Any) -> Any:
        result = _without_randomness(op, args, kwargs)
        dtypes.update(each.dtype for each in tensors(result) if each.is_floating_point())
        return result

    with rehearsal(step.scope, [step]), dispatch_mode(call):
        step.autocast = step.autocast if with_autocast else None
        yield


def tolerance_of(step: StepNode, computed: set[torch.dtype]) -> float:
    """How far rounding may move a value, relative to its size. On a GPU, float32 may be multiplied with ten bits."""
    dtypes = {each.dtype for each in parameters_of(*step.scope.run.modules) if each.is_floating_point()}
    if any(dtype.itemsize < 4 for dtype in computed):
        return 5e-2
    return 1e-6 if dtypes == {torch.float64} else 1e-4 if step.scope.device.type == "cpu" else 1e-2


def batch_norm_error(step: StepNode) -> PipelineError | None:
    for layer, path in layer_paths(step.scope.module).items():
        if is_batch_norm(layer) and (layer.training or layer.running_mean is None):
            return PipelineError(
                f"micro_batch would change the result: the layer {path!r} ({type(layer).__name__}) would normalise "
                "each slice by its own statistics.",
                "Put such layers in eval mode, or use GroupNorm or LayerNorm. If statistics of a few samples will do, "
                "use a smaller batch with Optimize(..., accumulate=n).",
            )
    return None


def mismatch_error(step: StepNode, what: str) -> PipelineError:
    return batch_norm_error(step) or PipelineError(
        f"micro_batch would change the result: {what} is not the same when {step} runs on slices.",
        "If a loss couples the samples, let the Step return a row for each sample, and compute the loss in "
        "tp.WholeBatch(function). If it is a mean over other items, say so with tp.context().set_num_items(n). "
        "If the samples do not lie along the first axis, pass split=.",
    )
