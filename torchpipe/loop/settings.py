"""The settings that a run records unasked, for ``run.json`` and ``tp.diff``."""

import collections
import zlib
from typing import Any

import torch

from torchpipe.loop.runner import Runner
from torchpipe.optim.schedule import schedules_among
from torchpipe.state.entries import full_name, numbered


class RecordedSettings:
    """Make it when the Loop is built: the seed at that time is the one that made the model.

    Attributes:
        sweep: The run's place in a sweep, or None.
    """

    def __init__(self) -> None:
        self.sweep: dict[str, Any] | None = None
        self._seed = torch.initial_seed()
        self.note_start()

    def note_start(self) -> None:
        """Record the state of torch's generator. It also tells of numbers that were drawn after the seed was set."""
        self._random_state = f"{zlib.crc32(torch.get_rng_state().numpy().data):08x}"

    def entries(self, runner: Runner) -> dict[str, Any]:
        """The entries of the manifest. ``runner`` is prepared."""
        snapshot = runner.snapshot
        settings = {name: part for name, part in snapshot.describe().items() if name != "hparams"}
        counts: collections.Counter[str] = collections.Counter()
        for node in schedules_among(snapshot.nodes):
            if node.settings is not None:  # those of a `rate` function, or of the scheduler that a factory has made
                counts[name := full_name(node, "schedule")] += 1
                settings[numbered(name, counts[name])] = node.settings.describe()
        return {
            "seed": self._seed,
            "random_state": self._random_state,
            "limits": {"epochs": runner.run.epoch_limit, "updates": runner.run.update_limit},
            **({} if self.sweep is None else {"sweep": self.sweep}),
            "data": {name: dict(description.checksums) for name, description in snapshot.data.items()},
            "settings": settings,
        }
