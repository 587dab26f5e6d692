"""A layer, then batch norm, then an activation."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torchpipe.layers import style

Size = int | Sequence[int]


class _Block(nn.Module):
    def __init__(
        self, layer: type[nn.Module], norm: type[nn.Module], inputs: int, outputs: int, options: dict[str, Any]
    ) -> None:
        super().__init__()
        chosen = style.current().changed({key: options.pop(key) for key in style.OPTIONS if key in options})
        options.setdefault("bias", not chosen.norm)  # batch norm would subtract it again
        placement = {key: options[key] for key in ("device", "dtype") if key in options}
        self.layer = layer(inputs, outputs, **options)
        self.norm = chosen.new_norm(norm, outputs, **placement)
        self.activation = chosen.new_activation().to(**placement)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.activation(self.norm(self.layer(x)))
        return out


class Linear(_Block):
    """``nn.Linear``, batch norm and an activation, as the children ``layer``, ``norm`` and ``activation``.

    ``options`` are those of :func:`defaults` and of ``nn.Linear``. There is a bias only without batch norm, unless
    ``bias`` says otherwise. The features are the last dimension, however many come before it.
    """

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(nn.Linear, nn.BatchNorm1d, in_features, out_features, options)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer(x)
        # BatchNorm1d would take the middle of (batch, tokens, features) for the features.
        out: Tensor = self.activation(
            self.norm(x) if x.dim() == 2 else self.norm(x.reshape(-1, x.shape[-1])).view_as(x)
        )
        return out


def _each(size: Size, dimensions: int) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, Sequence) else (size,) * dimensions


def _reach(kernel_size: Size, options: dict[str, Any], dimensions: int) -> list[int]:
    """How far a kernel's last tap lies from its first, in each dimension."""
    dilation = _each(options.get("dilation", 1), dimensions)
    return [gap * (taps - 1) for taps, gap in zip(_each(kernel_size, dimensions), dilation)]


def _convolution(kernel_size: Size, stride: Size, options: dict[str, Any], dimensions: int) -> dict[str, Any]:
    padding = tuple(reach // 2 for reach in _reach(kernel_size, options, dimensions))
    return {"kernel_size": kernel_size, "stride": stride, "padding": padding, **options}


class Conv1d(_Block):
    """:class:`Conv2d` for ``(batch, channels, length)``."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size = 3, stride: Size = 1, **options: Any
    ) -> None:
        options = _convolution(kernel_size, stride, options, 1)
        super().__init__(nn.Conv1d, nn.BatchNorm1d, in_channels, out_channels, options)


class Conv2d(_Block):
    """``nn.Conv2d``, batch norm and an activation, as the children ``layer``, ``norm`` and ``activation``.

    ``options`` are those of :func:`defaults` and of ``nn.Conv2d``. Unless ``padding`` is given, an odd kernel keeps
    the size, divided by the stride. There is a bias only without batch norm, unless ``bias`` says otherwise.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size = 3, stride: Size = 1, **options: Any
    ) -> None:
        options = _convolution(kernel_size, stride, options, 2)
        super().__init__(nn.Conv2d, nn.BatchNorm2d, in_channels, out_channels, options)


class Conv3d(_Block):
    """:class:`Conv2d` for ``(batch, channels, depth, height, width)``."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size = 3, stride: Size = 1, **options: Any
    ) -> None:
        options = _convolution(kernel_size, stride, options, 3)
        super().__init__(nn.Conv3d, nn.BatchNorm3d, in_channels, out_channels, options)


class Deconv2d(_Block):
    """:class:`Conv2d` with ``nn.ConvTranspose2d``. Unless ``padding`` is given, it multiplies the size by the stride.

    An even kernel at stride 1 cannot do that, and gives one more row and column.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size = 3, stride: Size = 1, **options: Any
    ) -> None:
        if "padding" not in options:
            strides = _each(stride, 2)
            excess = [reach + 1 - step for reach, step in zip(_reach(kernel_size, options, 2), strides)]
            # Padding crops both sides and output_padding gives one side back, but only with a stride.
            padding = [max(0, (extra + (step > 1)) // 2) for extra, step in zip(excess, strides)]
            returned = [max(0, 2 * cropped - extra) for cropped, extra in zip(padding, excess)]
            options = {"padding": tuple(padding), "output_padding": tuple(returned), **options}
        options = {"kernel_size": kernel_size, "stride": stride, **options}
        super().__init__(nn.ConvTranspose2d, nn.BatchNorm2d, in_channels, out_channels, options)
