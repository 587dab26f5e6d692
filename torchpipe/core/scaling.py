"""A gradient scaler, as the updates that share it use it."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class Scaling:
    """Unscales each optimizer once, and lets the scaler adapt once it has been used.

    Args:
        scaler: The user's GradScaler, or None.
        owned: Make one, since a Step runs in fp16.
    """

    def __init__(self, scaler: torch.amp.GradScaler | None = None, owned: bool = False) -> None:
        self.scaler = scaler
        self.owned = owned
        self.used = False
        self._unscaled: list[Optimizer] = []

    @property
    def present(self) -> bool:
        return self.owned or self.scaler is not None

    @property
    def enabled(self) -> bool:
        return self.scaler is not None and self.scaler.is_enabled()

    def bind(self, device: torch.device) -> None:
        if self.owned and self.scaler is None:
            self.scaler = torch.amp.GradScaler(device.type)
        # A scaler only makes its tensors at its first loss, and a loaded window may close before there is one.
        self.scale(torch.zeros((), device=device))

    def scale(self, loss: Tensor) -> Tensor:
        return loss if self.scaler is None else self.scaler.scale(loss)

    def unscale(self, optimizer: Optimizer) -> None:
        if self.scaler is not None and optimizer not in self._unscaled:
            self._unscaled.append(optimizer)
            self.scaler.unscale_(optimizer)
            self.used = True

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> bool:
        """Step through the scaler, and say whether the weights really moved."""
        assert self.scaler is not None
        self.used = True
        overflows = []
        was_blank = not optimizer.state
        # A scaler skips an ordinary optimizer's step, and hands a fused one its `found_inf` flag instead.
        with optimizer.register_step_post_hook(lambda o, *_: overflows.append(getattr(o, "found_inf", None))):
            self.scaler.step(optimizer, *args, **kwargs)
        # Reading the flag is the one host sync of an update with a scaler.
        stepped = bool(overflows) and not (overflows[0] is not None and overflows[0].item())
        if was_blank and not stepped:
            optimizer.state.clear()  # fused SGD has made its momentum buffers, and left them uninitialised
        return stepped

    def adapt(self) -> None:
        if self.used and self.scaler is not None:
            self.used = False
            self._unscaled.clear()
            self.scaler.update()
