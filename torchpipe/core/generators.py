"""The global random generators of Python, NumPy, torch and CUDA, as one storable value."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def get_state() -> dict[str, Any]:
    """The state of all global generators, in types that ``weights_only=True`` loads."""
    numpy_state: Any = np.random.get_state(legacy=False)
    words = numpy_state["state"]
    numpy_state["state"] = {key: np.asarray(value).tolist() for key, value in words.items()}
    state = {"python": random.getstate(), "numpy": numpy_state, "torch": torch.get_rng_state()}
    # Asking an idle CUDA for its state would start it.
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state_all()
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def set_state(state: dict[str, Any]) -> None:
    """Put back what ``get_state`` gave. State for a device that is not here is passed over."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Leave the global generators as the block found them."""
    state = get_state()
    try:
        yield
    finally:
        set_state(state)
