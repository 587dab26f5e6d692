"""Getting and setting RNG state: of one generator, and of the global generators of Python, NumPy, torch and CUDA."""

import contextlib
import ctypes
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

_MT19937_BYTES = 4 * (624 + 1)  # its words, and the position among them
_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def is_generator(value: Any) -> bool:
    """Whether ``value`` is a random generator with a state to keep."""
    return isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> Any:
    """The state of a generator, or of the module ``random`` or ``numpy.random``, in types that load safely."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    is_new_style = isinstance(generator, np.random.Generator)
    return _listed(generator.bit_generator.state if is_new_style else generator.get_state(legacy=False))


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _listed(part) for name, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def set_state_of(generator: Any, state: Any) -> None:
    """Set a generator to what ``state_of`` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def cuda_generators() -> list[torch.Generator]:
    """A generator for each GPU that shares its state with the default one. There are none before CUDA is initialized.

    Setting the default generator itself would make cuDNN seed the dropout of its RNNs again, with a host sync.
    """
    return [each.graphsafe_get_state() for each in torch.cuda.default_generators] if torch.cuda.is_initialized() else []


def reseed_cudnn_dropout() -> None:
    """Make cuDNN draw the dropout state of its RNNs from the default generators, at its next use."""
    for generator in torch.cuda.default_generators if torch.cuda.is_initialized() else ():
        generator.set_state(generator.get_state())


def get_state() -> dict[str, Any]:
    """The state of all global generators."""
    state = {"python": state_of(random), "numpy": state_of(np.random), "torch": torch.get_rng_state()}
    if generators := cuda_generators():
        state["cuda"] = [generator.get_state() for generator in generators]
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def set_state(state: dict[str, Any]) -> None:
    """Set what ``get_state`` returned. The state of a device that this machine lacks is skipped."""
    random.setstate(state["python"])
    _set_numpy_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for generator, saved in zip(cuda_generators(), state.get("cuda", ())):
        generator.set_state(saved)
    if "cuda" in state and not torch.cuda.is_initialized() and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])  # torch defers this
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])


def mark(device: torch.device, torch_only: bool = False) -> Callable[[], None]:
    """A function that puts the global generators back. It costs a few microseconds, and cannot be stored."""
    on_cpu, kind = torch.default_generator, device.type
    states: list[tuple[Any, Any]] = [(on_cpu.set_state, on_cpu.get_state())]
    if kind == "cuda":
        on_gpu = torch.cuda.default_generators[device.index].graphsafe_get_state()
        states.append((on_gpu.set_state, on_gpu.get_state()))
    elif kind == "mps":
        states.append((torch.mps.set_rng_state, torch.mps.get_rng_state()))
    if not torch_only:
        states += [(random.setstate, random.getstate()), (_set_numpy_state, _numpy_state())]
    return functools.partial(_set_each, states)


def _numpy_state() -> Any:
    """NumPy's global state. ``get_state`` takes 80 µs, and most batches draw nothing, so its answer is kept."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is np.random.MT19937:
        state = _numpy_state_for(ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES))
        if not state["has_gauss"]:  # a spare normal number lies outside those bytes
            return state
    return np.random.get_state(legacy=False)


@functools.lru_cache(maxsize=1)
def _numpy_state_for(_raw_state: bytes) -> Any:
    return np.random.get_state(legacy=False)


def _set_numpy_state(state: Any) -> None:
    _numpy_state_for.cache_clear()
    np.random.set_state(state)


def _set_each(states: list[tuple[Any, Any]]) -> None:
    for set_one, state in states:
        set_one(state)


def branch(number: int) -> None:
    """Reseed the global generators from torch's present state. Each ``number`` gives other random numbers."""
    drawn = int(torch.randint(2**62, (), device="cpu"))
    seed = int(np.random.SeedSequence([drawn, number]).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed ^ 1)  # it shares its algorithm with torch's generator, and would repeat those numbers
    torch.default_generator.manual_seed(seed)
    for generator in cuda_generators():
        generator.manual_seed(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Restore the global RNG state after the block."""
    state = get_state()
    try:
        yield
    finally:
        set_state(state)
        for generator in () if "cuda" in state else cuda_generators():  # the block has initialized CUDA
            generator.manual_seed(generator.initial_seed())
