"""Mistakes that show in the arguments of one call, to a loss or to a layer."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.diagnose.findings import Finding, shape_of
from torchpipe.utils.torch_private import is_convolution

_CLASSIFYING = ("cross_entropy", "nll_loss")
_ELEMENTWISE = (
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
LOSSES = (*_CLASSIFYING, *_ELEMENTWISE)
_RESHAPING = ("View", "Reshape", "Squeeze", "Unsqueeze", "Select", "ToCopy")


def in_loss(
    name: str, output: Tensor, target: Tensor, options: Mapping[str, Any], last_softmax: str
) -> Iterator[Finding]:
    """What is wrong with a call of the loss ``name``. ``last_softmax`` names the last softmax or sigmoid."""
    if name in _ELEMENTWISE:
        yield from broadcast(name, output, target)
    if name == "binary_cross_entropy_with_logits" and _ends_in_sigmoid(output):
        problem = "Its sigmoid goes into BCEWithLogitsLoss, which applies a sigmoid again, so the model barely learns."
        yield Finding("softmax", last_softmax, problem, "Remove the sigmoid, and give the loss the raw logits.")
    if name == "binary_cross_entropy_with_logits" and not target.is_meta and ((target < 0) | (target > 1)).any():
        problem = f"They run from {target.min():g} to {target.max():g}, so the loss has no minimum."
        yield Finding("label-range", f"the targets of {name}", problem, "Give targets from 0 to 1.")
    if name not in _CLASSIFYING or not output.ndim or not output.numel() or output.is_meta or target.is_meta:
        return
    classes = output.shape[output.ndim > 1]
    if classes > 1 and _are_probabilities(output.detach()):
        problem, repair = (
            ("CrossEntropyLoss, which applies softmax again", "Remove the softmax, and give the loss the raw logits.")
            if name == "cross_entropy"
            else ("NLLLoss, which takes their logarithms", "Use log_softmax, or raw logits with CrossEntropyLoss.")
        )
        yield Finding(
            "softmax", last_softmax, f"Its probabilities go into {problem}, so the model learns slowly.", repair
        )
    if not target.is_floating_point():
        labels = target.long()[target.long() != options.get("ignore_index", -100)]
        low, high = map(int, labels.aminmax()) if len(labels) else (0, 0)
        if low < 0 or high >= classes:
            repair = f"Give the last layer {high + 1} outputs, or renumber the labels from 0."
            yield Finding(
                "label-range",
                f"the targets of {name}",
                f"They run from {low} to {high}, but the model scores {classes} classes, 0 to {classes - 1}.",
                repair if low >= 0 else f"Renumber them from 0, or pass ignore_index={low} if that label means none.",
            )


def _are_probabilities(scores: Tensor) -> bool:
    slack = max(4 * torch.finfo(scores.dtype).eps, 1e-4) if scores.is_floating_point() else 0
    return bool((scores >= 0).all() and ((scores.float().sum(int(scores.ndim > 1)) - 1).abs() <= slack).all())


def _ends_in_sigmoid(output: Tensor) -> bool:
    node = output.grad_fn
    while node is not None and node.name().startswith(_RESHAPING):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")


def broadcast(name: str, output: Tensor, target: Tensor) -> Iterator[Finding]:
    """Whether an elementwise ``name`` would pair predictions with other samples' targets."""
    try:
        joint = torch.broadcast_shapes(output.shape, target.shape)
    except RuntimeError:
        return  # the call itself will say so
    if target.ndim and joint.numel() > output.numel():
        fits = output.numel() == target.numel()
        yield Finding(
            "broadcast",
            f"the targets of {name}",
            f"Their shape {list(target.shape)} and the predictions' {list(output.shape)} broadcast to {list(joint)}, "
            "so each prediction would be compared with several targets.",
            "Give both one shape: " + ("targets.reshape_as(predictions)." if fits else "check the last layer's size."),
        )


def in_first_layer(part: str, layer: Any, given: Tensor) -> Iterator[Finding]:
    """Whether the first layer got one dimension too few. Most layers take that for a single sample, silently."""
    if is_convolution(layer):
        wanted, width, axis, other = len(layer.kernel_size) + 2, layer.in_channels, 0, "channel"
    elif isinstance(layer, (nn.BatchNorm2d, nn.BatchNorm3d)):
        wanted, width, axis, other = 4 + isinstance(layer, nn.BatchNorm3d), layer.num_features, 0, "channel"
    elif isinstance(layer, nn.Linear):
        wanted, width, axis, other = 2, layer.in_features, 0, "feature"
    elif isinstance(layer, nn.RNNBase):
        wanted, width, axis, other = 3, layer.input_size, -1, "feature"
    else:
        return
    if given.ndim != wanted - 1:
        return
    problem = f"It takes {wanted} dimensions, and got {shape_of(given)}"
    if width == 1 and given.shape[axis] != 1:
        repair = f"Add it with inputs.unsqueeze({1 if axis == 0 else -1})."
        yield Finding("batch-dimension", part, f"{problem}: the {other} dimension is missing.", repair)
    else:
        repair = "Batch the samples, as in tp.Feed(samples, batch_size), or add the dimension with unsqueeze."
        yield Finding("batch-dimension", part, f"{problem}, which is one sample with no batch dimension.", repair)


def in_failure(part: str, name: str, given: list[Tensor]) -> Iterator[Finding]:
    """Why the call ``name`` may have failed on these tensors."""
    # A number on the CPU may join tensors of any device.
    if len(devices := {str(tensor.device) for tensor in given if tensor.ndim or not tensor.is_cpu}) > 1:
        yield Finding(
            "device",
            part,
            f"Its call of {name} got tensors on {' and on '.join(sorted(devices))}.",
            "Keep a module's tensors as parameters or with register_buffer, so that they move with it; make new ones "
            "with device=inputs.device; and let tp.Step(device=...) place the model.",
        )
    elif len(kinds := {tensor.dtype for tensor in given if tensor.is_floating_point()}) > 1 and torch.float64 in kinds:
        yield float64(part, f"Its call of {name} got {', '.join(map(shape_of, given[:4]))}")


def float64(part: str, symptom: str) -> Finding:
    """The finding for float64 values that meet narrower ones."""
    return Finding(
        "dtype",
        part,
        f"{symptom}, and cannot mix float64, which is NumPy's default, with a narrower type.",
        "Convert the data with .float() or .astype('float32'), or put tp.To(torch.float32) before the Step. "
        "If the model is the float64 one, call module.float().",
    )
