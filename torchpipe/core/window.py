"""The micro-batches that make one optimizer step."""


class Window:
    """Weighs micro-batches as they come, without knowing the sizes of the later ones.

    Each is weighted by ``size / (unit * length)``, where ``unit`` is the size of the first. Even windows thus repeat
    the hand-written ``loss / accumulate`` bit for bit, and others need one correction when their total is known.

    Attributes:
        seen: The micro-batches so far.
        weight: The sum of their sizes.
        assumed: The total by which the gradients are divided as they stand.
    """

    def __init__(self, length: int = 1) -> None:
        self.length = length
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

    def add(self, size: float) -> bool:
        """Count a micro-batch, and say whether it is time to step."""
        if self.seen == self.length:
            self.set(1, size, size)
        else:
            self.set(self.seen + 1, self.unit or size, self.weight + size)
        return self.seen == self.length and self.weight > 0

    def correction(self) -> float:
        """The factor that turns the gradients into those of the one joined batch. The caller applies it."""
        factor = self.assumed / self.weight
        self.assumed = self.weight
        return factor
