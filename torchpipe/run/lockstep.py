"""What a pass does on several processes: the ranks agree between batches, and one that is out of data pads."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchpipe.core import ranks
from torchpipe.core.errors import warn
from torchpipe.core.nested import rebuild, to_device
from torchpipe.core.plan import Plan
from torchpipe.core.team import BETWEEN_BATCHES, Team, broadcast, talks_in_forward
from torchpipe.run.supervisor import Supervisor

_UNKNOWN = -1


class Lockstep:
    """The several-process side of one Pass."""

    def __init__(self, plan: Plan, supervisor: Supervisor) -> None:
        self.plan, self.supervisor = plan, supervisor
        self.team = plan.team = Team()
        where = plan.context
        where.module = self._unwrapped(where.module)
        # Plain evaluation needs no collective per batch: each rank works through its share alone.
        self.every_batch = where.training or talks_in_forward(where.module) or any(p.live._meets for p in plan.places)
        self.loaded_buffers: list[Tensor] | None = None
        self._has_data: list[float] = []
        if where.training and not plan.trains:
            warn(
                f"The chain of {where.name!r} holds no Backward, so no gradients are averaged between the processes. "
                "Train through tp.Backward and tp.Optimize."
            )

    def _unwrapped(self, module: Any) -> Any:
        """``module`` without a user's own DistributedDataParallel, which would reduce each gradient a second time."""
        if isinstance(module, nn.parallel.DistributedDataParallel):
            warn("torchpipe averages gradients itself, so it passes over this DistributedDataParallel. Leave it out.")
            return module.module
        if isinstance(module, (Mapping, tuple, list)):
            items = list(module.values() if isinstance(module, Mapping) else module)
            if any(isinstance(item, nn.parallel.DistributedDataParallel) for item in items):
                return rebuild(module, [self._unwrapped(item) for item in items])
        return module

    def agree(self, has_next: bool | None) -> None:
        """Share stops, signals and who has data, in one message."""
        supervisor, run = self.supervisor, self.plan.context._run
        if self.loaded_buffers is not None:
            for buffer, loaded in zip(self._buffers(), self.loaded_buffers):
                buffer.detach().copy_(loaded)
            self.loaded_buffers = None
        self.plan.context._padding = False
        rows = self._exchange(
            _UNKNOWN if has_next is None else has_next,
            run.stop_reason is not None,
            supervisor.signal,
            supervisor.timer_is_due(),
        )
        self._has_data, stops, signals, timers = map(list, zip(*rows))
        supervisor.agreed(signal=int(max(signals)), timer_due=bool(timers[0]))
        if any(stops):
            supervisor.agree_on_stop()

    def _exchange(self, *values: float) -> list[list[float]]:
        return self.team.exchange(BETWEEN_BATCHES, *values) or []

    def fill(self, item: tuple[Any, int | None] | None) -> tuple[Any, int | None] | None:
        """This rank's batch; or another's, to count for nothing, while only others have data; or None at the end."""
        if _UNKNOWN in self._has_data:
            self._has_data = [row[0] for row in self._exchange(item is not None)]
        if all(self._has_data) or not any(self._has_data):
            return item
        source = self._has_data.index(1)
        padding = ranks.share(
            to_device(item[0], torch.device("cpu")) if item and self.team.rank == source else None, source
        )
        if item is not None:
            return item
        self.plan.context._padding = True
        return padding, 0

    def end_pass(self, samples: int, empty: Callable[[], Exception]) -> int:
        """Leave all ranks with the same decisions and the same model. Returns the samples of all."""
        where = self.plan.context
        # A rank that skipped a place in the last batch lets the others pass it here.
        rows = self._exchange(samples, where.batch, where._run.stop_reason is not None)
        all_samples, batches, stops = map(sum, zip(*rows))
        if stops:
            self.supervisor.agree_on_stop()
        elif not batches:
            raise empty()
        if where.training:
            broadcast(self._buffers())  # each rank's running statistics have followed its own batches
        return int(all_samples)

    def share_summary(self, summary: dict[str, Any]) -> None:
        """Values logged per batch differ between ranks, and decisions are taken on the summary."""
        where = self.plan.context
        numbers = ranks.share({name: value for name, value in summary.items() if isinstance(value, float)})
        summary.update(numbers)
        where._run.logbook.round.update({f"{where.name}/{name}": value for name, value in numbers.items()})

    def _buffers(self) -> list[Tensor]:
        # Buffers outside the state dict are caches and masks, whose shapes may differ between ranks.
        stored = (value for module in self.plan.modules() for value in module.state_dict(keep_vars=True).values())
        return list(dict.fromkeys(v for v in stored if isinstance(v, Tensor) and not isinstance(v, nn.Parameter)))

    def own_buffers(self) -> list[Tensor] | None:
        """This rank's buffers while they differ from the others', within a training pass."""
        where = self.plan.context
        return self.loaded_buffers or (self._buffers() if where.training and where.batch else None)
