"""The global random generators of the ranks, while a pass runs and between two passes."""

import contextlib
import hashlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from torchpipe.distributed import ranks
from torchpipe.distributed.mesh import Mesh
from torchpipe.utils import rng_state


class RandomNumbers:
    """Gives data-parallel ranks whose generators are equal their own numbers, for the length of a pass.

    Afterwards those generators are equal again, so that the script goes on to split its data alike on all ranks.

    Attributes:
        parted: The generators that were equal, by name. After a pass that was cut short, with this rank's own state.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.parted: dict[str, Any] = {}

    def begin_pass(self, device: torch.device) -> None:
        mesh, generators = self._mesh, _generators(device)
        _set(generators, {name: state for name, state in self.parted.items() if state is not None})
        if len(mesh.peers) > 1:
            box = [_get(generators, generators)]
            dist.broadcast_object_list(box, group=mesh.group(mesh.peers, torch.device("cpu")), group_src=0)
            _set(generators, box[0])
        own = {name: _digest(state) for name, state in _get(generators, generators).items()}
        of_ranks = ranks.gather((own, list(self.parted)))
        mesh.key = of_ranks[0][0]["torch"] % 2**62
        self.parted = dict.fromkeys(name for _, parted in of_ranks for name in parted)
        for name, generator in generators.items():
            digests = [of_ranks[rank][0].get(name) for rank in mesh.members]
            if len(set(digests)) < mesh.size:
                self.parted[name] = None
            if own[name] in digests[: mesh.rank]:
                seed = int(np.random.SeedSequence([own[name], mesh.rank]).generate_state(1)[0])
                (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)

    def end_pass(self, device: torch.device, is_cut: bool) -> None:
        if self.parted:
            generators = _generators(device)
            own = _get(generators, self.parted)
            _set(generators, ranks.share(own))
            self.parted = own if is_cut else {}

    @contextlib.contextmanager
    def shared(self, device: torch.device) -> Iterator[None]:
        """Rank 0's RNG state advances as a single process's would. The other ranks get their own back."""
        generators = _generators(device)
        own = _get(generators, generators)
        first = ranks.share(own)
        if self._mesh.rank == 0:
            yield
            return
        _set(generators, first)
        try:
            yield
        finally:
            _set(generators, own)


def _generators(device: torch.device) -> dict[str, Any]:
    """Of the GPUs' generators, only that of this rank's GPU."""
    generators = {"python": random, "numpy": np.random, "torch": torch.default_generator}
    return generators | ({"cuda": rng_state.cuda_generators()[device.index]} if device.type == "cuda" else {})


def _get(generators: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: rng_state.state_of(generators[name]) for name in names if name in generators}


def _set(generators: dict[str, Any], states: dict[str, Any]) -> None:
    for name in states.keys() & generators.keys():
        state = states[name]
        rng_state.set_state_of(generators[name], state.cpu() if isinstance(state, torch.Tensor) else state)


def _digest(state: Any) -> int:
    content = state.numpy().tobytes() if isinstance(state, torch.Tensor) else repr(state).encode()
    return int.from_bytes(hashlib.sha256(content).digest()[:16])
