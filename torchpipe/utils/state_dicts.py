"""Finding the objects that have state."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any, Protocol, TypeGuard

from torchpipe.utils.reprs import HasCallRepr
from torchpipe.utils.rng_state import is_generator


class HasState(Protocol):
    """PyTorch's convention for state."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def has_state(value: object) -> TypeGuard[HasState]:
    """Whether ``value`` follows PyTorch's ``state_dict`` convention."""
    if isinstance(value, type):
        return False
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))


def objects_in(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that have state of their own, looking one level into tuples, lists and dicts."""
    found = {}
    for name, value in attributes.items():
        candidates = {name: value}
        if type(value) is dict:
            candidates |= {f"{name}.{key}": item for key, item in value.items()}
        elif type(value) in (tuple, list):
            candidates |= {f"{name}.{index}": item for index, item in enumerate(value)}
        for label, item in candidates.items():
            if isinstance(item, HasCallRepr):
                continue  # an operator is saved where it runs
            if inspect.ismethod(item):
                item = item.__self__  # as in `... ** swa.update_parameters`
            if has_state(item) or is_generator(item):
                found[label.lstrip("_")] = item
    return found


def is_sharded(value: Any) -> bool:
    """Whether ``value`` is a tensor that is spread over processes."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)
