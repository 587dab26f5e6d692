"""Recognising the datasets of Hugging Face's ``datasets`` package, without importing it."""

import sys
from typing import Any


def _is_a(value: Any, name: str) -> bool:
    kind = getattr(sys.modules.get("datasets"), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def is_dataset(value: Any) -> bool:
    return _is_a(value, "Dataset")


def gives_columns(dataset: Any) -> bool:
    """Whether ``dataset[rows]`` equals the rows read one by one. A ``set_transform`` may pad to the batch."""
    is_plain = type(dataset).__getitem__ is sys.modules["datasets"].Dataset.__getitem__
    kind = dataset.format["type"]
    if kind == "numpy":  # this format converts other dtypes in a column, but not in a single row
        kept = ("int64", "float32", "bool", "string", "large_string", "list")
        return is_plain and all(getattr(feature, "dtype", None) in kept for feature in dataset.features.values())
    return is_plain and kind in (None, "torch")


def is_stream(value: Any) -> bool:
    return _is_a(value, "IterableDataset")


def is_split_by_node(value: Any) -> bool:
    """Whether ``value`` is a stream that ``split_dataset_by_node`` has split among several ranks."""
    return is_stream(value) and getattr(getattr(value, "_distributed", None), "world_size", 1) > 1


def is_shuffled_stream(value: Any) -> bool:
    """Whether ``value`` is an IterableDataset with a shuffle buffer in any of its steps."""
    if not is_stream(value):
        return False
    steps = [value._ex_iterable]
    for step in steps:
        if type(step).__name__ == "BufferShuffledExamplesIterable":
            return True
        steps += getattr(step, "ex_iterables", ())
        steps += [step.ex_iterable] if hasattr(step, "ex_iterable") else []
    return False
