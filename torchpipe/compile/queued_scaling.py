"""A gradient scaler inside the step's CUDA graph.

Only the host knows how to step a scheduler, so it has to learn whether a step was dropped. It reads the verdict one
batch late, when the GPU has the next batch's gradients to work on.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchpipe.compile import torch_private
from torchpipe.compile.queue import KernelQueue
from torchpipe.core.scaling import Scaling
from torchpipe.core.update import Update
from torchpipe.utils.gradients import gradients_of, parameters_of


class QueuedScaling(Scaling):
    """Does a GradScaler's work on the scaler's own tensors, for an update with one optimizer."""

    def __init__(self, update: Update, queue: KernelQueue) -> None:
        super().__init__(update.scaling.scaler, update.scaling.is_owned)
        self._update = update
        self._queue = queue
        self._found_inf = torch.zeros((), dtype=torch.float32, device=queue.device)
        self._on_host = torch.zeros((), dtype=torch.float32, device="cpu", pin_memory=self._found_inf.is_cuda)
        self._copied: Any = torch.cuda.Event() if self._found_inf.is_cuda else None

    def unscale(self, optimizer: Optimizer) -> None:
        scope = self._update.scope
        if not self.is_used and (gradients := gradients_of(parameters_of(optimizer))):
            scope.run.settle()
            self.is_used = True
            scope.launch(torch_private.unscale, gradients, torch_private.scaler_state(self.scaler)[0], self._found_inf)

    def flag_for(self, optimizer: Optimizer) -> Tensor | None:
        self.unscale(optimizer)
        scope = self._update.scope
        if not self.is_used or scope.queue is None:
            return None
        actions: list[Callable[[], Any]] = []
        self.if_stepped = actions
        scope.guard.hold = self._found_inf
        self._queue.after_flush.append(self._start_reading)
        scope.run.unsettled.append(lambda: self._settle(optimizer, actions))
        return self._found_inf

    def _start_reading(self) -> None:
        self._on_host.copy_(self._found_inf, non_blocking=True)
        if self._copied is not None:
            self._copied.record(torch.cuda.current_stream(self._found_inf.device))

    def _settle(self, optimizer: Optimizer, actions: list[Callable[[], Any]]) -> None:
        update, self.if_stepped = self._update, None
        if self._queue.after_flush:
            self._queue.flush()
        if self._copied is not None:
            self._copied.synchronize()
        if not self._on_host.item():
            for action in actions:
                action()
            return
        update.stepped.clear()
        update.scope.run.updates[optimizer] -= 1
        update.scope.run.skipped += 1
        update.scope.guard.restore_buffers(only_non_finite=True)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> bool:
        """For a step that no fused kernel takes, such as the first. This is a host sync."""
        self.unscale(optimizer)
        self._queue.flush()
        self._update.scope.guard.hold = None
        if self.is_used and self._found_inf.item():
            return False
        optimizer.step(*args, **kwargs)
        return True

    def update(self) -> None:
        if self.is_used and (scaler := self.scaler) is not None:
            self.is_used = False
            settings = scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()
            state = torch_private.scaler_state(scaler)
            self._update.scope.launch(torch_private.update_scale, *state, self._found_inf, *settings)
