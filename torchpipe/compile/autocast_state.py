"""Restore the autocast and grad modes after an error. A trace has a call for each end of a ``with``, but no ``try``."""

import contextlib
from collections.abc import Iterator

import torch

_DEVICES = ("cpu", "cuda")


@contextlib.contextmanager
def restored_after_error() -> Iterator[None]:
    """If autocast stayed open, it would keep its 16-bit copies of the weights, and no model would learn any more."""
    autocast = {device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in _DEVICES}
    nesting, caches, has_grad = _autocast_nesting(), torch.is_autocast_cache_enabled(), torch.is_grad_enabled()
    try:
        yield
    except BaseException:
        for device, (is_enabled, dtype) in autocast.items():
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        for _ in range(_autocast_nesting() - nesting):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(caches)
        torch.set_grad_enabled(has_grad)
        raise


def _autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
