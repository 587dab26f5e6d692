"""Check and normalize the arguments that several detection classes share."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from torchpipe.utils.errors import PipelineError, whole_number

Size = int | tuple[int, int]
Features = Tensor | Sequence[Tensor] | Mapping[Any, Tensor]


def fraction(name: str, value: Any) -> float:
    """Return ``value``, which must lie between 0 and 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise PipelineError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def height_and_width(name: str, value: Any) -> tuple[int, int]:
    """Return ``(height, width)``, given that pair or the side of a square."""
    sides = value if isinstance(value, (tuple, list)) else (value, value)
    if len(sides) != 2:
        raise PipelineError(f"{name} must be one number or (height, width), not {value!r}.")
    return whole_number(name, sides[0]), whole_number(name, sides[1])


def one_per_map(name: str, values: Any, count: int) -> list[Any]:
    """Return ``values``, which must hold an entry for each of ``count`` feature maps."""
    if not hasattr(values, "__len__") or len(values) != count:
        raise PipelineError(f"{name} must have one entry for each of the {count} feature maps, but is {values!r}.")
    return list(values)


def feature_list(features: Features) -> list[Tensor]:
    """Return a backbone's feature maps as a list, given one tensor, a sequence or a mapping."""
    if isinstance(features, Tensor):
        return [features]
    return list(features.values() if isinstance(features, Mapping) else features)
