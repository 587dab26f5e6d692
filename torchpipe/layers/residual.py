"""The two blocks of a ResNet."""

from typing import Any

from torch import Tensor, nn

from torchpipe.layers import style
from torchpipe.layers.blocks import Conv2d, Size


class _Skipped(nn.Module):  # checkpoints store this class name
    """A body with a skip connection around it, followed by an activation."""

    def __init__(self, body: list[Conv2d], inputs: int, outputs: int, stride: Size) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        keeps_shape = inputs == outputs and stride in (1, (1, 1))
        self.shortcut = nn.Identity() if keeps_shape else Conv2d(inputs, outputs, 1, stride, activation=None)
        self.activation = style.current().new_activation()

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.activation(self.body(x) + self.shortcut(x))
        return out


def _checked_odd(kernel_size: int) -> int:
    if kernel_size % 2 == 0:
        raise ValueError(f"kernel_size must be odd for the body to keep the shortcut's size, not {kernel_size}.")
    return kernel_size


class Residual(_Skipped):
    """ResNet's basic block: two convolutions and a skip connection, which is a 1x1 convolution if the shape changes.

    ``out_channels`` defaults to ``in_channels``. ``options`` are those of :func:`defaults`.
    """

    def __init__(
        self, in_channels: int, out_channels: int | None = None, kernel_size: int = 3, stride: Size = 1, **options: Any
    ) -> None:
        outputs = in_channels if out_channels is None else out_channels
        with style.defaults(**options):
            body = [
                Conv2d(in_channels, outputs, _checked_odd(kernel_size), stride),
                Conv2d(outputs, outputs, kernel_size, activation=None),
            ]
            super().__init__(body, in_channels, outputs, stride)


class Bottleneck(_Skipped):
    """A :class:`Residual` that narrows to ``width`` channels with a 1x1 convolution, convolves, and widens again.

    ``width`` defaults to a quarter of ``out_channels``. The middle convolution has the stride.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        kernel_size: int = 3,
        stride: Size = 1,
        *,
        width: int | None = None,
        **options: Any,
    ) -> None:
        outputs = in_channels if out_channels is None else out_channels
        width = max(1, outputs // 4) if width is None else width
        with style.defaults(**options):
            body = [
                Conv2d(in_channels, width, 1),
                Conv2d(width, width, _checked_odd(kernel_size), stride),
                Conv2d(width, outputs, 1, activation=None),
            ]
            super().__init__(body, in_channels, outputs, stride)
