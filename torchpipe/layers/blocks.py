"""Blocks of a linear or convolutional layer, then batch norm, then an activation."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torchpipe.layers import style

Size = int | Sequence[int]

_CONV_AND_NORM = {1: (nn.Conv1d, nn.BatchNorm1d), 2: (nn.Conv2d, nn.BatchNorm2d), 3: (nn.Conv3d, nn.BatchNorm3d)}


class _Block(nn.Module):  # checkpoints store this class name
    def __init__(
        self, layer: type[nn.Module], norm: type[nn.Module], inputs: int, outputs: int, options: dict[str, Any]
    ) -> None:
        super().__init__()
        block_style = style.current().with_options({key: options.pop(key) for key in style.OPTIONS if key in options})
        options.setdefault("bias", not block_style.norm)  # batch norm would cancel a bias
        factory_kwargs = {key: options[key] for key in ("device", "dtype") if key in options}
        self.layer = layer(inputs, outputs, **options)
        self.norm = block_style.new_norm(norm, outputs, **factory_kwargs)
        self.activation = block_style.new_activation().to(**factory_kwargs)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.activation(self.norm(self.layer(x)))
        return out


class Linear(_Block):
    """``nn.Linear``, batch norm and an activation, as the children ``layer``, ``norm`` and ``activation``.

    ``options`` are those of :func:`defaults` and of ``nn.Linear``. By default the layer has a bias only if there is
    no batch norm. The input may have any number of dimensions, with the features last.
    """

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(nn.Linear, nn.BatchNorm1d, in_features, out_features, options)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer(x)
        # BatchNorm1d would normalize dimension 1 of (batch, tokens, features), so flatten the leading dimensions.
        x = self.norm(x) if x.dim() == 2 else self.norm(x.reshape(-1, x.shape[-1])).view_as(x)
        out: Tensor = self.activation(x)
        return out


def _per_dimension(size: Size, dimensions: int) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, Sequence) else (size,) * dimensions


def _kernel_span(kernel_size: Size, options: dict[str, Any], dimensions: int) -> list[int]:
    """The distance from a dilated kernel's first element to its last, in each dimension."""
    dilation = _per_dimension(options.get("dilation", 1), dimensions)
    return [gap * (taps - 1) for taps, gap in zip(_per_dimension(kernel_size, dimensions), dilation)]


class _ConvBlock(_Block):
    _dimensions: int

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size = 3, stride: Size = 1, **options: Any
    ) -> None:
        padding = tuple(span // 2 for span in _kernel_span(kernel_size, options, self._dimensions))
        options = {"kernel_size": kernel_size, "stride": stride, "padding": padding, **options}
        super().__init__(*_CONV_AND_NORM[self._dimensions], in_channels, out_channels, options)


class Conv1d(_ConvBlock):
    """:class:`Conv2d` for ``(batch, channels, length)``."""

    _dimensions = 1


class Conv2d(_ConvBlock):
    """``nn.Conv2d``, batch norm and an activation, as the children ``layer``, ``norm`` and ``activation``.

    ``options`` are those of :func:`defaults` and of ``nn.Conv2d``. With the default ``padding`` and an odd kernel, the
    output size is the input size divided by the stride. By default the layer has a bias only if there is no batch norm.
    """

    _dimensions = 2


class Conv3d(_ConvBlock):
    """:class:`Conv2d` for ``(batch, channels, depth, height, width)``."""

    _dimensions = 3


class Deconv2d(_Block):
    """:class:`Conv2d` with ``nn.ConvTranspose2d``. With the default ``padding`` it multiplies the size by the stride.

    The exception is an even kernel at stride 1, which gives one more row and column.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size = 3, stride: Size = 1, **options: Any
    ) -> None:
        if "padding" not in options:
            strides = _per_dimension(stride, 2)
            excess = [span + 1 - step for span, step in zip(_kernel_span(kernel_size, options, 2), strides)]
            # `padding` crops both sides. `output_padding` extends one side, and needs a stride above 1.
            padding = [max(0, (extra + (step > 1)) // 2) for extra, step in zip(excess, strides)]
            output_padding = [max(0, 2 * cropped - extra) for cropped, extra in zip(padding, excess)]
            options = {"padding": tuple(padding), "output_padding": tuple(output_padding), **options}
        options = {"kernel_size": kernel_size, "stride": stride, **options}
        super().__init__(nn.ConvTranspose2d, nn.BatchNorm2d, in_channels, out_channels, options)
