"""The Finding class, and the names for values, layers and operators that findings use."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from torchpipe.core.node import SKIP, Node
from torchpipe.core.outline import label_of
from torchpipe.utils.devices import named_roots
from torchpipe.utils.modules import layer_paths, plain_name, unwrap

_MOST_ITEMS = 6


@dataclasses.dataclass(frozen=True)
class Finding:
    """One mistake.

    Attributes:
        kind: A short, stable name for the kind of mistake, such as ``"no-gradient"``.
        part: The layer, parameter or operator at fault.
        problem: What is wrong with it.
        repair: What to do.

    The kinds are:

    - ``unregistered``: trainable layers or parameters in a plain container, or a layer's tensor that gets gradients but
      is no parameter and in no optimizer.
    - ``no-leaf``: a tensor computed once from a trainable one, as by ``Parameter(...).to(dtype)``.
    - ``built-in-forward``: a layer or parameter that each call builds anew.
    - ``dropout``: dropout that stays on in eval mode.
    - ``mixed-samples``: a sample's output depends on the rest of its batch.
    - ``no-gradient``, ``no-optimizer``: trainable parameters that get no gradient, or that nothing steps.
    - ``foreign-optimizer``: an optimizer built for another model, or before a layer was replaced.
    - ``foreign-model``: a Save, EarlyStop, EMA, Schedule or evaluation tied to nothing that is trained.
    - ``dtype``, ``device``: float64 values for a float32 model, or tensors on different devices.
    - ``batch-dimension``: a first layer that gets no batch or channel dimension.
    - ``batch-of-one``: a last batch of one sample, on which a batch norm cannot train.
    - ``softmax``: softmax before CrossEntropyLoss or NLLLoss, or sigmoid before BCEWithLogitsLoss.
    - ``label-range``, ``broadcast``: labels that the output has no class for, or targets that broadcast in the loss.
    - ``non-finite``: a NaN or infinite loss or gradient, with the call, data or weights that it came from.
    - ``leak``: something keeps earlier batches' autograd graphs.
    - ``unsaved``: the run changes a value that no checkpoint would hold. Without a run folder it is a note.
    - ``error``: any other exception, with the layer and the shapes that it got.
    """

    kind: str
    part: str
    problem: str
    repair: str

    def __str__(self) -> str:
        return f"{self.part}: {self.problem} {self.repair}"


class Diagnosed(Exception):
    """Ends a dry run that cannot go on, for a reason that is among the findings."""


def listing(names: Iterable[str], most: int = 4) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def name_of(node: Node[Any]) -> str:
    return f"{label_of(node)} in {node.scope.name!r}" if node.scope.name else label_of(node)


def variable_in(path: str) -> str:
    """The variable or attribute that a path from an operator leads to, without the index of any item in it."""
    return re.sub(r"(\[\d+\])+$", "", path).removeprefix(".fn").lstrip(".")


def layer_names(module: Any) -> dict[nn.Module, str]:
    """A name for each layer of what an Epoch was given, such as ``layer 'head.0' (Linear)``."""
    names: dict[nn.Module, str] = {}
    for layer, path in layer_paths(module).items():
        kind = type(unwrap(layer)).__name__
        names[layer] = f"layer {path!r} ({kind})" if path else f"the model ({kind})"
    return names


def parameter_names(module: Any) -> dict[Tensor, str]:
    """A name for each parameter of what an Epoch was given."""
    return {
        p: f"{key}.{plain_name(root, name)}".lstrip(".")
        for key, root in named_roots(module).items()
        for name, p in root.named_parameters()
    }


def shape_of(value: Any, depth: int = 0) -> str:
    """A value's types and shapes on one line, such as ``(float32[64, 10], int64[64])``."""
    if isinstance(value, (Tensor, np.ndarray)):
        where = "" if isinstance(value, np.ndarray) or value.is_cpu else f" on {value.device}"
        shape = "[nested]" if getattr(value, "is_nested", False) else list(value.shape)
        return f"{'ndarray ' * isinstance(value, np.ndarray)}{str(value.dtype).removeprefix('torch.')}{shape}{where}"
    if value is None or value is SKIP:
        return repr(value)
    if depth > 2 or not isinstance(value, (tuple, list, Mapping)):
        return type(value).__name__
    if isinstance(value, Mapping):
        brackets, items = "{}", [(f"{key}: ", item) for key, item in value.items()]
    else:
        labels = [f"{field}=" for field in getattr(value, "_fields", ())] or [""] * len(value)
        brackets, items = "[]" if isinstance(value, list) else "()", list(zip(labels, value))
    shown = [label + shape_of(item, depth + 1) for label, item in items[:_MOST_ITEMS]]
    more = [f"{len(items) - _MOST_ITEMS} more"] if len(items) > _MOST_ITEMS else []
    return brackets[0] + ", ".join(shown + more) + brackets[1]
