"""The micro-batches that make one optimizer step."""

from typing import NamedTuple

from torch import Tensor


class ItemCount(NamedTuple):
    """What a loss is a mean over.

    Attributes:
        terms: How many there are, going by shapes.
        counted: How much they count together, where some are ignored or weighted. It stays on its device.
        is_tokens: ``counted`` is a number of tokens.
    """

    terms: float
    counted: Tensor | None = None
    is_tokens: bool = False


class Accumulation:
    """Weighs micro-batches as they come, without knowing the sizes of the later ones.

    Each is weighted by ``size / (unit * length)``, where ``unit`` is the size of the first. Even windows thus repeat
    the hand-written ``loss / accumulate`` bit for bit, and others need one correction when their total is known.

    Attributes:
        seen: The micro-batches so far.
        weight: The sum of their sizes, in all processes.
        assumed: The total by which the gradients are divided as they stand.
        shortfall: How much less than their sizes this process's losses count, if that is only known on the device.
    """

    def __init__(self, length: int = 1) -> None:
        self.length = length
        self.shortfall: Tensor | None = None
        self.set(0, 0, 0)

    def set(self, seen: int, unit: float, weight: float) -> None:
        self.seen = seen
        self.unit = unit
        self.weight = weight
        self.assumed = unit * self.length

    @property
    def open(self) -> bool:
        """Whether gradients are waiting for more micro-batches."""
        return 0 < self.seen < self.length

    def add(self, size: float, shortfall: Tensor | None) -> bool:
        """Count a micro-batch, and say whether it is time to step."""
        if self.open:
            self.set(self.seen + 1, self.unit or size, self.weight + size)
            if shortfall is not None:
                self.shortfall = shortfall if self.shortfall is None else self.shortfall + shortfall
        else:
            self.set(1, size, size)
            self.shortfall = shortfall
        return self.seen == self.length and self.weight > 0

    def correction(self, shortfall: Tensor | None) -> float | Tensor:
        """The factor that turns the gradients into those of the one joined batch. The caller applies it.

        ``shortfall`` is that of all processes.
        """
        assumed = self.assumed
        self.assumed = self.weight
        self.shortfall = None
        if shortfall is None:
            return assumed / self.weight
        counted = self.weight - shortfall
        return (assumed / counted).where(counted > 0, 0)
