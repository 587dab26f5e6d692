"""A gradient scaler, as the updates that share it use it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchpipe.utils.gradients import gradients_of, parameters_of
from torchpipe.utils.sharding import mixing_with_plain_tensors
from torchpipe.utils.state_dicts import is_sharded


class Scaling:
    """Unscales each optimizer's gradients once, and updates the scaler once it has been used.

    Args:
        scaler: The user's GradScaler, or None.
        is_owned: Make a GradScaler, since a Step runs in fp16.

    Attributes:
        is_present: There is a scaler, or will be one once the device is known.
        is_used: The scaler has unscaled or stepped since its last update.
        if_stepped: The host's actions that wait to learn whether the latest step was dropped. None if that is known.
    """

    def __init__(self, scaler: torch.amp.GradScaler | None = None, is_owned: bool = False) -> None:
        self.scaler = scaler
        self.is_owned = is_owned
        self.is_present = is_owned or scaler is not None
        self.if_stepped: list[Callable[[], Any]] | None = None
        self.is_used = False
        self._unscaled: list[Optimizer] = []

    @property
    def is_enabled(self) -> bool:
        return self.scaler is not None and self.scaler.is_enabled()

    def bind(self, device: torch.device) -> None:
        if self.is_owned and self.scaler is None:
            self.scaler = torch.amp.GradScaler(device.type)
        if self.scaler is not None:
            # A scaler makes its tensors at its first loss, and a resumed accumulation may step before there is one.
            self.scaler.scale(torch.zeros((), device=device))

    def scale(self, loss: Tensor) -> Tensor:
        return loss if self.scaler is None else self.scaler.scale(loss)

    def unscale(self, optimizer: Optimizer) -> None:
        if self.scaler is not None and optimizer not in self._unscaled and gradients_of(parameters_of(optimizer)):
            self._unscaled.append(optimizer)
            with mixing_with_plain_tensors(parameters_of(optimizer)):
                self.scaler.unscale_(optimizer)
            self.is_used = True

    def flag_for(self, optimizer: Optimizer) -> Tensor | None:
        """The ``found_inf`` flag for a fused step, if the scaler's verdict can stay on the device."""
        return None

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> bool:
        """Step through the scaler. Returns False if the gradients overflowed, and the step was dropped."""
        assert self.scaler is not None
        if not gradients_of(parameters_of(optimizer)):  # which a scaler refuses
            optimizer.step(*args, **kwargs)
            return True
        if any(map(is_sharded, parameters_of(optimizer))):
            self.unscale(optimizer)
        self.is_used = True
        overflows = []
        was_blank = not optimizer.state
        # A scaler skips an ordinary optimizer's step. A fused optimizer gets its `found_inf` flag instead.
        with optimizer.register_step_post_hook(lambda o, *_: overflows.append(getattr(o, "found_inf", None))):
            self.scaler.step(optimizer, *args, **kwargs)
        # Reading the flag is the one host sync of an update with a scaler.
        stepped = bool(overflows) and not (overflows[0] is not None and overflows[0].item())
        if was_blank and not stepped:
            optimizer.state.clear()  # fused SGD has made its momentum buffers, and left them uninitialised
        return stepped

    def update(self) -> None:
        """Update the scale factor, if the scaler has been used."""
        if self.is_used and self.scaler is not None:
            self.is_used = False
            self._unscaled.clear()
            self.scaler.update()
