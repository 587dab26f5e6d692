"""Finding the datasets that a dataset wraps, and calling their ``set_epoch``."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, Subset

_last_epochs: dict[int, int] = {}  # by the id of a dataset or sampler, which several Feeds may share


def with_wrapped(dataset: Any) -> list[Any]:
    """List a dataset, and the datasets inside a Subset, ConcatDataset, ChainDataset, ``pack`` or ``mix``."""
    children: Iterable[Any] = ()
    if isinstance(dataset, Subset):
        children = [dataset.dataset]
    elif isinstance(dataset, (ConcatDataset, ChainDataset)):
        children = dataset.datasets
    elif type(dataset).__module__ == "torchpipe.data.streams":
        children = getattr(dataset, "sources", ())
    return [dataset, *(inner for child in children for inner in with_wrapped(child))]


def call_set_epoch(targets: Iterable[Any], epoch: int, *, force: bool = True) -> bool:
    """Call ``set_epoch`` on each target that has it. True if any was called.

    With ``force=False``, skip a target whose last call from here had the same epoch.
    """
    called = False
    for identity, target in {id(target): target for target in targets}.items():
        if hasattr(target, "set_epoch") and (force or _last_epochs.get(identity) != epoch):
            target.set_epoch(epoch)
            _last_epochs[identity], called = epoch, True
    return called
