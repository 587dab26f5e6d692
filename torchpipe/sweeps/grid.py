"""The points of a sweep's grid, and the names that they have in folders and tables."""

import hashlib
import inspect
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torchpipe.data.cache_key import stable_hash
from torchpipe.utils.errors import PipelineError, whole_number
from torchpipe.utils.redaction import redact_mapping
from torchpipe.utils.reprs import short_repr

Grid = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]

_EXAMPLE = 'Write {"lr": [0.01, 0.1], "seed": range(3)}, or a list of points such as [{"lr": 0.01}, {"lr": 0.1}].'
_LONGEST_LABEL = 80
_LONGEST_NAME = 200  # bytes; most file systems allow 255


class Point(NamedTuple):
    """One member's place in a grid.

    Attributes:
        values: What the user gave, by key.
        labels: The same as numbers and strings, which are alike in every process.
    """

    values: dict[str, Any]
    labels: dict[str, Any]

    @property
    def title(self) -> str:
        return ", ".join(f"{key}={label}" for key, label in self.labels.items())

    @property
    def folder_name(self) -> str:
        """Such as ``fold=0,lr=0.01``. The order of the grid's keys makes no difference."""
        name = ",".join(f"{_escaped(key)}={_escaped(str(self.labels[key]))}" for key in sorted(self.labels))
        if len(encoded := name.encode()) <= _LONGEST_NAME:
            return name
        return f"{encoded[:_LONGEST_NAME].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:12]}"


def points_of(grid: Grid) -> list[Point]:
    """The points of a mapping's product, whose last key changes fastest, or those of a list of mappings."""
    given: Any = grid
    if isinstance(grid, Mapping):
        columns = [_choices(key, values) for key, values in grid.items()]
        given = [dict(zip(grid, values)) for values in itertools.product(*columns)]
    given = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, Mapping) for each in given):
        raise PipelineError(f"A grid is a mapping or a list of mappings, not {short_repr(grid)}.", _EXAMPLE)
    if not given or not all(given):
        raise PipelineError("The grid is empty, or has a point without a key.", _EXAMPLE)
    for values in given:
        if not all(isinstance(key, str) for key in values):
            raise PipelineError(f"A grid's keys are names of arguments, not {short_repr(list(values))}.", _EXAMPLE)
        if whole_number("A seed", values.get("seed", 0), least=0) >= 2**32:
            raise PipelineError(f"A seed must be below 2**32, not {values['seed']}.")
    points = [Point(dict(values), labels_of(values)) for values in given]
    _check_distinct(points)
    return points


def _choices(key: str, values: Any) -> list[Any]:
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise PipelineError(
            f"The grid needs a list of values for {key!r}.",
            f"For one value, write {{{key!r}: [{short_repr(values)}]}}.",
        )
    if not (choices := list(values)):
        raise PipelineError(f"The grid is empty, since it has no value for {key!r}.", "Give it one, or leave it out.")
    return choices


def _check_distinct(points: list[Point]) -> None:
    seen: dict[str, Point] = {}
    for point in points:
        # macOS and Windows ignore case, and Windows drops a last dot.
        if (earlier := seen.setdefault(point.folder_name.casefold().rstrip("."), point)) is not point:
            raise PipelineError(
                f"The points {short_repr(earlier.values)} and {short_repr(point.values)} would share a folder and "
                f"a name: {point.folder_name}.",
                'To repeat a run, add a "seed". For values that print alike, put names in the grid, and look the '
                "values up in build.",
            )


def labels_of(values: Mapping[str, Any]) -> dict[str, Any]:
    return redact_mapping({key: _label(value) for key, value in values.items()})


def default_labels(signature: inspect.Signature) -> dict[str, Any]:
    """The label that each key of a point has when it is left out. Data that is a default is not read."""
    defaults = {name: each.default for name, each in signature.parameters.items() if each.default is not each.empty}
    if defaults.setdefault("seed", 0) != 0:  # without the key, tp.seed and build would get different seeds
        del defaults["seed"]
    return labels_of({name: value for name, value in defaults.items() if _is_small(value)})


def _is_small(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return len(value) <= _LONGEST_LABEL and all(map(_is_small, value))
    return isinstance(value, (type(None), int, float, str, os.PathLike, type)) or inspect.isroutine(value)


def _label(value: Any) -> Any:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(name := getattr(value, "__name__", None), str):
        return name
    text = str(value)
    is_unfit = len(text) > _LONGEST_LABEL or re.search(r" at 0x|\.\.\.|\n", text) or isinstance(value, (set, frozenset))
    return f"{type(value).__name__}-{stable_hash(value, files=False, code=False)[:8]}" if is_unfit else text


def _escaped(text: str) -> str:
    """``text`` with ``%2F`` and the like for all that has a meaning in a path, a pattern or a shell."""
    return re.sub(r"[^\w.+-]", lambda found: f"%{found[0].encode(errors='surrogatepass').hex('%').upper()}", text)
