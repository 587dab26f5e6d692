"""Reading a batch: where its targets are, how many samples it holds, and whether a list holds samples or fields."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchpipe.utils.nested import leaves, map_leaves, mover

IGNORED = -100
"""The label that torch's criteria and Hugging Face's models leave out."""


def is_array(value: Any) -> bool:
    return isinstance(value, (Tensor, np.ndarray)) and value.ndim > 0


def targets_of(batch: Any) -> Any:
    """The ``labels`` of a mapping, or the last of several fields. None if the batch shows no targets."""
    if isinstance(batch, (tuple, list)):
        return batch[-1] if len(batch) > 1 else None
    return batch.get("labels") if isinstance(batch, Mapping) else None


def are_tokens(value: Any) -> bool:
    """Whether it holds a row of ids for each sample."""
    return isinstance(value, Tensor) and value.ndim == 2 and value.dtype in (torch.int64, torch.int32)


def holds_tokens(batch: Any) -> bool:
    return any(map(are_tokens, leaves(batch)))


def why_no_targets(batch: Any) -> str:
    """How to give a batch the targets that it lacks."""
    if not isinstance(batch, Mapping):
        return 'Give batches as (inputs, targets), or as a mapping with "labels".'
    near = next((key for key in ("label", "label_ids", "target", "targets") if key in batch), None)
    if near is None:
        return f'The batch has the keys {list(batch)}. Add its targets as "labels".'
    return f'The batch has a column {near!r}, and targets must be called "labels". Rename it.'


def samples_in(batch: Any, counted: int | None = None) -> int:
    """How many samples a batch holds. ``counted`` went into it, of which a collate function may drop some."""
    kind = type(batch)
    if kind is tuple or kind is list or kind is dict:
        length = counted
        for field in batch.values() if kind is dict else batch:
            if type(field) is not Tensor or field.is_nested or not (shape := field.shape):
                break
            if length is None:
                length = shape[0]
            elif length != shape[0]:
                break
        else:
            if length is not None:
                return length  # nearly every batch: tensors of one length
    return _samples_in(batch, counted)


def _samples_in(batch: Any, counted: int | None) -> int:
    if counted is None:
        return _shown_by(batch)
    if not counted or (isinstance(batch, list) and len(batch) == counted):
        return counted  # 0 marks another process's batch, which only keeps this one in step
    targets = targets_of(batch)
    if targets is None and (is_array(batch) or (isinstance(batch, (tuple, list)) and len(batch) == 1)):
        targets = batch if is_array(batch) else batch[0]
    if is_array(targets) and counted not in targets.shape[:2]:
        return _shown_by(batch)
    if isinstance(targets, list) and isinstance(batch[0] if isinstance(batch, (tuple, list)) else targets, list):
        return len(targets) if holds_samples(targets) else counted  # such as (images, boxes)
    return counted


def _shown_by(batch: Any) -> int:
    if hasattr(batch, "num_graphs"):
        return int(batch.num_graphs)
    if isinstance(batch, list) and holds_samples(batch):
        return len(batch)
    parts = list(batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, (tuple, list)) else ())
    if (graphs := next((part for part in parts if hasattr(part, "num_graphs")), None)) is not None:
        return int(graphs.num_graphs)
    if is_array(targets := targets_of(batch)):
        return _by_targets([leaf for part in parts for leaf in leaves(part) if is_array(leaf)], targets, parts)
    if (array := next(filter(is_array, parts), None)) is not None:
        return len(array)
    lengths = [len(leaf) for leaf in leaves(batch) if is_array(leaf)]
    columns = [part for part in parts if isinstance(part, (tuple, list))]
    if columns and (len(set(lengths)) != 1 or any(part and isinstance(part[0], (Mapping, str)) for part in columns)):
        return len(columns[0])  # such as (images, targets), each a list with one entry per image
    return lengths[0] if lengths else 1


def _by_targets(arrays: list[Any], targets: Any, parts: list[Any]) -> int:
    """The targets' length, unless they are plainly not one for each sample."""
    inputs = next(filter(is_array, parts))
    lengths = [len(array) for array in arrays if array is not targets]
    if len(targets) in lengths or inputs is targets:
        return len(targets)
    if lengths.count(len(inputs)) > 1:
        return len(inputs)  # several fields agree, and the last is something else, such as a grid of times
    if targets.ndim == 1:
        is_flattened = any(math.prod(inputs.shape[:n]) == len(targets) for n in range(2, inputs.ndim + 1))
        return len(inputs) if is_flattened else len(targets)
    is_time_first = inputs.ndim == 3 and inputs.shape[1] == len(targets)
    return len(targets) if is_time_first else len(inputs)


def holds_samples(items: Sequence[Any], samples: int | None = None) -> bool | None:
    """Whether a list has an entry for each sample, or for each field, as DataLoader's ``[inputs, targets]`` has.

    Fields all have an entry for each sample, and samples are all of one kind. With the number of ``samples`` it is None
    where both readings fit. Without it, arrays of one length are fields.
    """
    if not items:
        return True
    first = items[0]
    if any(type(item) is not type(first) for item in items):
        return False if samples is None else len(items) == samples
    if isinstance(first, Mapping) and samples is None:
        return all(item.keys() == first.keys() for item in items)
    found = leaves(list(items))
    lengths = {len(leaf) if is_array(leaf) else None for leaf in found}
    if samples is None:
        is_pair = isinstance(first, (tuple, list)) and len({type(part) for part in first}) > 1
        return is_pair or len(lengths) > 1 or (lengths == {None} and not isinstance(first, (tuple, list)))
    if lengths != {samples}:
        return True
    if len(items) != samples:
        return False
    is_one_kind = len({repr([(leaf.shape, leaf.dtype) for leaf in leaves(item)]) for item in items}) == 1
    return None if is_one_kind else False


def batch_mover(device: torch.device, events: list[Any]) -> Callable[[Any], Any]:
    """The function that takes a whole batch to ``device``. Each copy from pinned memory adds an event to ``events``."""
    move = mover(device, lambda: events.append(torch.get_device_module(device).current_stream(device).record_event()))

    def move_batch(batch: Any) -> Any:
        if type(batch) is tuple or type(batch) is list:
            for field in batch:
                if type(field) is not Tensor or field.device != device:
                    break
            else:
                return batch  # nearly every batch: tensors that are there already
        return map_leaves(move, batch)

    return move_batch


def is_counted(labels: Tensor, ignore_index: int) -> Tensor:
    """Where labels are not ``ignore_index``. An unsigned type would wrap a negative one round."""
    return (labels if labels.is_signed() else labels.long()) != ignore_index
