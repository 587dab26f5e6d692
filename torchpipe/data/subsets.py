"""Random splits of a source, such as into training and validation data."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from torchpipe.data.seeding import derive_key
from torchpipe.data.table import Table, is_array, is_indexed, is_sparse_matrix, is_table, map_columns
from torchpipe.utils.errors import PipelineError, whole_number


def split(source: Any, sizes: Sequence[float], *, seed: int = 0, stratify: Any = None) -> tuple[Any, ...]:
    """Split a source at random into parts that share no sample, the same way in every run and every process.

    Tensors, arrays, lists, and tuples or mappings of them give copies of the same kind. A Dataset gives Subsets.

    Args:
        source: Anything with a length that a Feed can batch.
        sizes: Fractions that add up to 1, or counts that add up to the length.
        seed: Chooses the split. The global generators are neither read nor changed.
        stratify: The class of each sample. Each part then gets its share of each class, to one or two samples.
    """
    if not (is_table(source) or is_indexed(source)):
        raise PipelineError(f"split needs a source with a length and indices, not a {type(source).__name__}.")
    # Only the lengths matter here, so a DataFrame's columns need no dtype in common.
    total = len(Table(map_columns(_row_numbers, source)) if is_table(source) else source)
    generator = torch.Generator().manual_seed(derive_key(whole_number("seed", seed, 0), 0))
    order = torch.randperm(total, generator=generator, device="cpu").numpy()
    counts = _counts(sizes, total)
    part_at = np.repeat(np.arange(len(counts)), counts)
    if stratify is not None:
        # The classes lie end to end, and each part's places are spread evenly over them.
        order = order[np.argsort(_class_numbers(stratify, order), kind="stable")]
        part_at = part_at[np.argsort(np.concatenate([(np.arange(n) + 0.5) / n for n in counts]), kind="stable")]
    # Sorted rows keep the source's order, and are read fastest from a disk.
    parts = [np.sort(order[part_at == number]) for number in range(len(counts))]
    if is_table(source):
        return tuple(map_columns(lambda column, rows=rows: _rows(column, rows), source) for rows in parts)  # type: ignore[misc]
    return tuple(_rows(source, rows) for rows in parts)


def _class_numbers(labels: Any, order: Any) -> list[int]:
    """A number for the class of each row in ``order``. Labels need not be sortable, and all NaNs are one class."""
    classes = np.asarray(labels.tolist() if hasattr(labels, "tolist") else labels, object)
    if classes.shape != order.shape:
        raise PipelineError(
            f"stratify= needs one class for each of {len(order)} samples, not the shape {classes.shape}."
        )
    found: dict[str, int] = {}
    return [found.setdefault(str(label), len(found)) for label in classes[order]]


def _row_numbers(column: Any) -> Any:
    return np.arange(column.shape[0] if is_array(column) else len(column))


def _counts(sizes: Any, total: int) -> list[int]:
    if not isinstance(sizes, Sequence) or not all(isinstance(size, numbers.Real) and not size < 0 for size in sizes):
        raise PipelineError(f"split needs a size for each part, such as [0.8, 0.2], not {sizes!r}.")
    if all(isinstance(size, numbers.Integral) for size in sizes) and sum(sizes) == total:
        return list(sizes)
    if not math.isclose(sum(sizes), 1):
        raise PipelineError(f"split's sizes add up to {sum(sizes)}. They must add up to 1, or to the length, {total}.")
    ends = [round(end * total) for end in itertools.accumulate(sizes)]
    return [end - start for start, end in zip([0, *ends], ends)]


def _rows(column: Any, rows: Any) -> Any:
    if is_sparse_matrix(column):
        return column.tocsr()[rows]
    if is_array(column):
        return getattr(column, "iloc", column)[rows]
    return [column[row] for row in rows] if isinstance(column, (list, tuple, range)) else Subset(column, rows.tolist())
