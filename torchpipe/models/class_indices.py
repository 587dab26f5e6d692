"""Convert class indices to one-hot tensors or to class names."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchpipe.utils.errors import PipelineError, whole_number
from torchpipe.utils.reprs import short_repr

Names = Sequence[str] | Mapping[int, str]


def names_by_index(argument: str, names: Any) -> dict[int, Any]:
    """Read the names of classes from a list or a mapping, whose keys may be strings of digits, as in JSON."""
    if not isinstance(names, str) and hasattr(names, "__len__"):
        pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
        with contextlib.suppress(ValueError):
            return {int(index): name for index, name in pairs}
    raise PipelineError(f"{argument} must be a list of names or a mapping from label to name, not {short_repr(names)}.")


def _as_indices(indices: Any) -> Tensor:
    tensor = torch.as_tensor(indices)
    if tensor.is_floating_point() and tensor.numel():
        raise TypeError(f"Class indices are integers, not {tensor.dtype}. For logits, take argmax(-1) first.")
    return tensor.long()


def one_hot(indices: Any, classes: int, *, dim: int = -1, dtype: torch.dtype = torch.float32) -> Tensor:
    """One-hot encode class indices along a new dimension ``dim``. The ignore index, -100, gives all zeros."""
    tensor = _as_indices(indices).unsqueeze(-1)
    hot = tensor == torch.arange(whole_number("classes", classes), device=tensor.device)
    invalid = tensor[~hot.any(-1, keepdim=True) & (tensor != -100)]
    if len(invalid):
        raise ValueError(f"The index {int(invalid[0])} is not one of the {classes} classes, which count from 0.")
    return hot.to(dtype).movedim(-1, dim)


def class_names(indices: Any, names: Names) -> Any:
    """Return the name of a class index, or nested lists of names in the shape of ``indices``.

    ``names`` is a list, such as ``ImageFolder.classes``, or a mapping, such as a Hugging Face ``config.id2label``.
    """
    table = names_by_index("The names of the classes", names)

    def look_up(index: Any) -> Any:
        if isinstance(index, list):
            return [look_up(item) for item in index]
        if index not in table:
            raise ValueError(f"The index {index} has no name among the {len(table)} given.")
        return table[index]

    return look_up(_as_indices(indices).tolist())
